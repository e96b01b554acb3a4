"""A program in words."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Sequence

from tabulate import tabulate
from torch import Tensor

from gradtx.core.tensors.form import to_local
from gradtx.core.trees.leaves import is_trainable, listing
from gradtx.program.choice import Target
from gradtx.program.layout import LeafLayout, state_layout
from gradtx.program.passes import Pass
from gradtx.program.program import DirectCall, Measuring, Program, ScalarWork
from gradtx.program.schedule import program_for
from gradtx.recording.retracing import Graphs
from gradtx.routing.route import Route
from gradtx.run.memory import leaf_layouts, with_gradient
from gradtx.state.describe import Text
from gradtx.state.schema import State

_GOALS = {
    "measure": "measure for {}",
    "feed": "work out the input of {}",
    "step": "write parameters and state",
    "transform": "work out the new gradients",
}
_LANGUAGES = {"llvm": "LLVM", "triton": "Triton"}


class _Report:
    def __init__(self, program: Program, leaves: Sequence[LeafLayout]) -> None:
        self._program, self._leaves = program, leaves
        self.rows: list[list[str]] = []
        self.notes: list[str] = []
        self.code: list[str] = []
        self._passes = 0
        self._opaque: set[str] = set()

    def _names(self, stages: Iterable[str]) -> str:
        shown = [name for name in stages if not self._program.plan.stages[name].stage.hidden]
        return textwrap.fill(", ".join(shown) or "-", 48)

    def add_scalars(self, work: ScalarWork, backend: str) -> None:
        self.rows.append(
            ["scalars", "torch" if work.obstacle else backend, "", self._names(work.stages)]
        )
        if work.obstacle:
            self.notes.append(f"Scalar work is not compiled: {work.obstacle}.")
        self.code.append(f"Scalars:\n{work.graph!r}")

    def add_call(self, direct: DirectCall) -> None:
        call, stage = direct.call, direct.call.on.stage
        if not stage.per_example:
            self.add_pass(direct.feed)
        what = "measure on " if call.measures else "apply on "
        what += "matrices" if call.on_matrices else "whole leaves"
        if len(direct.feeds) > 1:
            what += f", in {len(direct.feeds)} batches"
        self.rows.append([what, "torch", str(len(stage.members)), stage.name])
        if not call.on_matrices:
            self.notes.append(f"{stage.name} does not fuse: it {direct.opaque.reason}.")
        if call.method == "apply":
            self._opaque.add(stage.name)

    def _stages_in(self, pass_: Pass, leaves: set[int]) -> list[str]:
        stages = [on.stage for on in self._program.plan.stages.values()]
        if pass_.call is not None:
            end = pass_.call.on.stage.index + pass_.call.on_matrices
            stages = [stage for stage in stages if stage.index < end]
        stages = [stage for stage in stages if not (stage.watches or stage.name in self._opaque)]
        names = [stage.name for stage in stages if not leaves.isdisjoint(stage.members)]
        return (
            [*names, pass_.call.on.stage.name] if pass_.call and pass_.goal == "measure" else names
        )

    def add_pass(self, pass_: Pass) -> None:
        opened = pass_.known_flags([b"\1"] * len(pass_.flags))
        works = [pass_.work_on(self._leaves[i], opened.get(i, ())) for i in pass_.leaves]
        jobs = [(work.leaf, *one) for work in works for one in work.jobs]
        if not jobs:
            return
        self._passes += 1
        number, goal = self._passes, _GOALS[pass_.goal]
        goal = goal if pass_.call is None else goal.format(pass_.call.on.stage.name)
        for kernels in dict.fromkeys([self._program.kernels, None]):
            own = [(i, job) for i, job, reason in jobs if (reason is None) == (kernels is not None)]
            if not own:
                continue
            backend = "foreach" if kernels is None else kernels.name
            leaves = {i for i, _ in own}
            stages = self._names(self._stages_in(pass_, leaves))
            self.rows.append(
                [textwrap.fill(f"pass {number}: {goal}", 40), backend, str(len(leaves)), stages]
            )
            graphs = list(dict.fromkeys([job.graph for _, job in own]))
            self.code += [f"Pass {number}, graph:\n{graph!r}" for graph in graphs]
            if kernels is not None:
                texts = kernels.code([job for _, job in own])
                self.code += [f"Pass {number}, {_LANGUAGES[backend]}:\n{text}" for text in texts]
        reasons = list(dict.fromkeys([reason for _, _, reason in jobs if reason]))
        self.notes += [f"Pass {number} is not all on the kernel: {r}." for r in reasons[:4]]
        if len(reasons) > 4:
            self.notes.append(f"... and {len(reasons) - 4} more such reasons.")


def explain(
    route: Route,
    graphs: Graphs,
    target_of: Callable[[Sequence[Tensor]], Target],
    code: bool,
    state: State | None = None,
    grads: Sequence[Tensor | None] = (),
    in_place: bool = True,
) -> Text:
    """How a step runs while all gates are open. What is not given lies as its parameter does."""
    leaves, plan = route.leaves, graphs.plan
    layout = state_layout(route, [on.stage for on in plan.stages.values()], state or {})
    params = [to_local(param.detach()) for param in leaves.tensors]
    target, graph = target_of(params[:1]), graphs.current(route).graph
    program = program_for(route, graph, layout, target, "step" if in_place else "transform")
    held = [to_local(tensor) for tensor in layout.flatten(state)] if state else []
    layouts = leaf_layouts(params, layout, held)
    for i, param in enumerate(params):
        if is_trainable(param) and i not in leaves.dormant:
            grad = grads[i] if grads else None
            layouts[i] = with_gradient(layouts[i], param, param if grad is None else grad)

    report = _Report(program, layouts)
    if program.host is not None:
        report.add_scalars(program.host.work, "host")
    put_off = [one for one in program.calls if not any(one is task for task in program.tasks)]
    for task in [*program.tasks, *put_off]:
        if isinstance(task, ScalarWork):
            report.add_scalars(task, program.scalars.backend.name)
        elif isinstance(task, Measuring):
            report.add_pass(task.pass_)
        elif isinstance(task, DirectCall):
            report.add_call(task)
        else:
            report.rows.append(["sum over ranks", "torch", "", task.op.on.stage.name])
    report.add_pass(program.last.restricted(range(len(params))))  # With the batches' leaves.
    if len(program.batches) > 1:
        report.notes.append("Each batch is written as it ends.")
    if target.backend == "foreach":
        report.notes.append(
            "Nothing is compiled: kernels need plain CPU tensors and no fused=False, or CUDA or "
            "ROCm tensors and fused=True."
        )
    if called := [f"{name}.{hyper}" for name, on in plan.stages.items() for hyper in on.called]:
        report.notes.append(f"Python evaluates at each step: {listing(called)}.")
    if traced := list(dict.fromkeys([call.key[0] for call in graph.traced if call.again])):
        report.notes.append(f"Traced again at each step, without trace_once: {listing(traced)}.")

    table = tabulate(report.rows, ["work", "back end", "leaves", "stages"], disable_numparse=True)
    parts = [
        table,
        "\n".join(dict.fromkeys(report.notes)),
        *dict.fromkeys(report.code if code else ()),
    ]
    return Text("\n\n".join(part for part in parts if part))
