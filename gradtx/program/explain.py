"""A program in words."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Hashable, Iterable, Sequence

from tabulate import tabulate
from torch import Tensor

from gradtx.core.tensors.form import to_local
from gradtx.core.trees.leaves import is_trainable, listing
from gradtx.program.choice import Fused, backend_for, is_on_host
from gradtx.program.layout import state_layout
from gradtx.program.passes import Pass
from gradtx.program.program import Exchange, OnWholeLeaves, Program, Stretch
from gradtx.program.schedule import program_for
from gradtx.routing.route import Route
from gradtx.run.forecast import forecast_for, scope_for
from gradtx.run.gradients import with_gradient
from gradtx.run.memory import LeafMemory, leaf_memory
from gradtx.state.describe import Text
from gradtx.state.schema import State
from gradtx.step.plan import Plan, Reduce

_GOALS = {
    "measure": "measure for {}",
    "feed": "work out the input of {}",
    "step": "write parameters and state",
    "transform": "work out the new gradients",
}
_LANGUAGES = {"llvm": "LLVM", "triton": "Triton"}


class _Report:
    def __init__(
        self, program: Program, leaves: Sequence[LeafMemory], foreseen: Collection[Hashable]
    ) -> None:
        self._program, self._leaves, self._foreseen = program, leaves, foreseen
        self.rows: list[list[str]] = []
        self.notes: list[str] = []
        self.code: list[str] = []
        self.passes = 0
        self._whole: set[str] = set()

    def _names(self, stages: Iterable[str]) -> str:
        shown = [name for name in stages if not self._program.plan.stages[name].stage.hidden]
        return textwrap.fill(", ".join(shown) or "-", 48)

    def add_stretch(self, stretch: Stretch) -> None:
        reason = stretch.obstacle
        backend = "torch" if reason else self._program.scalars.name
        foreseen = {port.key in self._foreseen for port in stretch.tape.outputs}
        if self._program.kernels is None and True in foreseen:
            backend = "host, torch" if False in foreseen else "host"
        self.rows.append(["scalars", backend, "", self._names(stretch.stages)])
        self.notes += [f"Scalar work is not compiled: {reason}."] if reason else []
        self.code.append(f"Scalars:\n{stretch.tape!r}")

    def add_exchange(self, exchange: Exchange) -> None:
        self.rows.append(["sum over ranks", "torch", "", exchange.on.stage.name])

    def add_whole(self, whole: OnWholeLeaves) -> None:
        stage, measures = whole.step.on.stage, isinstance(whole.step, Reduce)
        if not stage.per_example:
            self.add_pass(whole.feed)
        matrices = whole.step.extent == "matrices"
        what = "measure on " if measures else "apply on "
        what += "matrices" if matrices else "whole leaves"
        what += f", in {len(whole.feeds)} batches" if len(whole.feeds) > 1 else ""
        self.rows.append([what, "interpreter", str(len(stage.members)), stage.name])
        self.notes += [] if matrices else [f"{stage.name} does not fuse: it {whole.reason}."]
        self._whole.update([] if measures or matrices else [stage.name])

    def add_pass(self, pass_: Pass) -> None:
        assignments = pass_.assign(self._leaves, ())[1]
        if not assignments:
            return
        self.passes += 1
        target = [] if pass_.on is None else [pass_.on.stage.name]
        title = textwrap.fill(f"pass {self.passes}: {_GOALS[pass_.goal].format(*target)}", 40)
        for kernels in [*filter(None, [self._program.kernels]), None]:
            own = [a for a in assignments if (a.obstacle is None) == (kernels is not None)]
            backend = "foreach" if kernels is None else kernels.name
            leaves = {assignment.leaf for assignment in own}
            stages = [
                s.name
                for s in pass_.stages
                if s.name not in self._whole and not leaves.isdisjoint(s.members)
            ]
            stages += target if pass_.goal == "measure" else []
            self.rows += [[title, backend, str(len(own)), self._names(stages)]] if own else []
            tapes = list({assignment.job.tape: None for assignment in own})
            self.code += [f"Pass {self.passes}, tape:\n{tape!r}" for tape in tapes]
            for code in kernels.code(tapes) if kernels and tapes else ():
                self.code.append(f"Pass {self.passes}, {_LANGUAGES[backend]}:\n{code}")
        reasons = list({a.obstacle: None for a in assignments if a.obstacle})
        self.notes += [f"Pass {self.passes} is not all on the kernel: {r}." for r in reasons[:4]]
        self.notes += [f"... and {len(reasons) - 4} more such reasons."] if reasons[4:] else []


def explain(
    route: Route,
    plan: Plan,
    fused: Fused,
    code: bool,
    state: State | None = None,
    grads: Sequence[Tensor | None] = (),
    in_place: bool = True,
) -> Text:
    """How a step runs while all gates are open. What is not given lies as its parameter does."""
    leaves, stages = route.leaves, [on.stage for on in plan.stages.values()]
    layout = state_layout(route, stages, state or {})
    backend = backend_for(fused, plan.device, [to_local(t) for t in leaves.tensors[:1]])
    outlook = None
    if not is_on_host(backend, plan.device):
        outlook = forecast_for(route, plan, scope_for(backend), fused is not False).outlook()
    program = program_for(
        route, plan, layout, backend, outlook, "step" if in_place else "transform"
    )
    params = [to_local(param.detach()) for param in leaves.tensors]
    held = [to_local(tensor) for tensor in layout.flatten(state)] if state else []
    memory = leaf_memory(params, layout, held)
    for i, param in enumerate(params):
        if is_trainable(param) and i not in leaves.dormant:
            grad = grads[i] if grads else None
            memory[i] = with_gradient(memory[i], param, param if grad is None else grad)

    report = _Report(program, memory, () if outlook is None else outlook.keys)
    waiting = [one for one in program.unfused if not any(one is x for x in program.instructions)]
    last = program.last.restricted(range(len(params)))  # With the leaves of the batches.
    for instruction in [*program.instructions, *waiting, last]:
        if isinstance(instruction, Stretch):
            report.add_stretch(instruction)
        elif isinstance(instruction, Exchange):
            report.add_exchange(instruction)
        elif isinstance(instruction, OnWholeLeaves):
            report.add_whole(instruction)
        else:
            report.add_pass(instruction)
    if len(program.batches) > 1:
        report.notes.append("Each batch is written as it ends.")
    if backend == "foreach":
        cause = "kernels need plain CPU tensors, or CUDA or ROCm tensors and fused=True"
        cause = "fused=False" if fused is False else cause
        report.notes.append(f"Nothing is compiled: {cause}.")
    called = [f"{name}.{hyper}" for name, on in plan.stages.items() for hyper in on.called]
    report.notes += [f"Python evaluates at each step: {listing(called)}."] if called else []

    table = tabulate(report.rows, ["work", "back end", "leaves", "stages"], disable_numparse=True)
    parts = [table, "\n".join(dict.fromkeys(report.notes))]
    parts += [f"Plan:\n{plan!r}", *dict.fromkeys(report.code)] if code else []
    return Text("\n\n".join(part for part in parts if part))
