"""Builds a plan's program: records its scalar work, and finds out which stages fuse."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.llvm import launch as llvm_launch, scalars as llvm_scalars
from gradtx.backends.table import Kernels, ScalarBackend, Start
from gradtx.backends.triton import launch as triton_launch, scalars as triton_scalars
from gradtx.core.form import working_dtype
from gradtx.core.maths import Sum
from gradtx.engine.choice import Backend
from gradtx.engine.layout import PATTERN, RESULT, StateLayout, TableLayout, Temporary
from gradtx.engine.outlook import Outlook
from gradtx.engine.passes import Goal, Pass
from gradtx.engine.program import Exchange, Instruction, OnWholeLeaves, Program, Stretch
from gradtx.engine.recorder import ImpureRule, building
from gradtx.engine.scalar_tapes import ScalarRecording, example, inputs_of
from gradtx.engine.tracing import Situation, StandIn, Tracer, fed_to
from gradtx.plan import plan as p
from gradtx.plan.cache import Recent
from gradtx.plan.route import Route
from gradtx.plan.stage import whole_leaves_only
from gradtx.plan.watch import NotElementwise
from gradtx.plan.whole import probe

_DECLARED = {"leaves": "declares elementwise = False", "tree": "takes whole trees"}


def program_for(
    route: Route,
    plan: p.Plan,
    state: StateLayout,
    backend: Backend,
    outlook: Outlook | None,
    in_place: bool,
) -> Program:
    """The program of one of a route's plans.

    Args:
        outlook: What the host works out at each step, if the scalars are on a device.
        in_place: End by stepping the parameters, rather than by handing back updates.
    """
    # Triton works out all the scalars in one launch, whatever the host knows.
    foreseen = outlook.keys if outlook is not None and backend == "foreach" else frozenset()

    def make() -> Program:
        with building():
            backends = _backends(backend, plan.device, foreseen)
            return _Builder(route, plan, state, *backends).program(in_place)

    # The program keeps the plan, so the id stays its own.
    return route.derived(("program", id(plan), state, backend, foreseen, in_place), make)


def _backends(
    backend: Backend, device: torch.device, foreseen: frozenset[Hashable]
) -> tuple[ScalarBackend, Kernels | None]:
    if backend == "llvm":
        on_cpu = llvm_scalars.Scalars()
        return on_cpu, llvm_launch.Kernels(on_cpu.layout)
    if backend == "triton":
        on_gpu = triton_scalars.Scalars(device)
        return on_gpu, triton_launch.Kernels(on_gpu.layout, device)
    return eager.Scalars(device, foreseen), None


class _Builder:
    def __init__(
        self,
        route: Route,
        plan: p.Plan,
        state: StateLayout,
        backend: ScalarBackend,
        kernels: Kernels | None,
    ) -> None:
        self._plan, self._layout = plan, TableLayout(len(plan.paths), state)
        self._backend, self._kernels = backend, kernels
        self._scalars = ScalarRecording(plan)
        self._tracer = Tracer(plan, self._scalars.examples)
        self._instructions: list[Instruction] = []
        self._written: set[p.Slot] = set()
        #: The stages of the scalar work since the last stretch.
        self._stages: dict[str, None] = {}

        for key, like in inputs_of(route, plan).items():
            steady = key.role in ("flag", "group")
            self._declare(key, like, "steady" if steady else "set" if like.numel() else "zeros")
        stats: Mapping[str, Sum] = {}
        for step in plan.steps:
            if isinstance(step, p.Commit):
                self._end_stretch()
            elif isinstance(step, p.Map):
                self._add_map(step)
            elif isinstance(step, p.Reduce):
                stats = self._add_reduce(step)
            elif step.action == "exchange":
                for key, like in self._scalars.totals(step.on, stats).items():
                    self._declare(key, like, "set")
                self._instructions.append(Exchange(step.on, stats))
            else:
                self._scalars.record(step, stats)
                self._stages[step.on.stage.name] = None

    def _declare(self, key: p.Scalar, like: Tensor, start: Start) -> None:
        self._scalars.declare(key, like)
        self._backend.declare(key, like, start)

    def _end_stretch(self) -> None:
        tape, stages, self._stages = self._scalars.cut(), tuple(self._stages), {}
        if tape.outputs:
            self._instructions.append(Stretch(stages, tape, *self._backend.routine(tape)))

    def _pass(self, goal: Goal, on: p.StagePlan | None) -> Pass:
        return Pass(goal, on, self._tracer, self._layout, self._kernels)

    def _why_whole(self, step: p.Reduce | p.Map, stats: dict[str, Sum]) -> str | None:
        """Why a step needs whole leaves, if it does. Otherwise `stats` gets what it measures."""
        if step.extent in _DECLARED:
            return _DECLARED[step.extent]
        stage, forms = step.on.stage, self._plan.forms

        def attempt(leaf: StandIn) -> None:
            stats.update(leaf.try_alone(step))
            self._written.update(leaf.slots)

        tried: dict[Hashable, None] = {}
        try:
            for i in stage.members:
                situation = Situation(
                    working_dtype(forms[i].dtype), True, (), frozenset(), frozenset()
                )
                self._tracer.traced(i, situation, tried, attempt)
        except ImpureRule:
            raise
        except NotElementwise as error:
            if forms[i].shard:
                raise whole_leaves_only(stage, self._plan.paths[i], "sharded") from error
            return str(error)
        except Exception as error:  # If the fault is the rule's own, whole leaves will show it.
            return f"cannot run on a stand-in ({error!r})"
        return None

    def _add_reduce(self, step: p.Reduce) -> Mapping[str, Sum]:
        on, stats = step.on, dict[str, Sum]()
        self._end_stretch()
        reason = self._why_whole(step, stats)
        if reason is not None or not on.places:
            stats = probe(self._scalars.plan, on, self._scalars.examples)
        for name in stats:
            self._declare(
                p.Scalar(on.stage.name, name, "part"), example((len(on.places),)), "zeros"
            )
        if reason is None:
            self._instructions.append(self._pass("measure", on))
        else:
            self._add_whole(step, reason)
        return stats

    def _add_map(self, step: p.Map) -> None:
        """One that fuses adds nothing here: it is part of every later pass."""
        reason, name = self._why_whole(step, {}), step.on.stage.name
        if reason is not None:
            self._end_stretch()
            self._add_whole(step, reason)
            self._tracer.whole.add(name)
            self._layout.add(Temporary(name, None), step.on.places)
            self._written.update(p.Slot(name, key) for key in self._layout.state.keys_of(name))

    def _add_whole(self, step: p.Reduce | p.Map, reason: str) -> None:
        for operand in fed_to(step.on):
            self._layout.add(Temporary(step.on.stage.name, operand), step.on.places)
        self._instructions.append(OnWholeLeaves(step, self._pass("feed", step.on), reason))

    def _homes(self, on: p.StagePlan, held: p.Held) -> list[int]:
        """The places in the table of the tensors that keep a scalar."""
        name, layout = on.stage.name, self._layout
        if held.per == "leaf":
            return [layout.place(p.Slot(name, held.name), i) for i in on.places]
        return [layout.state_start + layout.state.column(name, key).start for key in held.keys]

    def program(self, in_place: bool) -> Program:
        plan, layout, stages = self._plan, self._layout, self._plan.stages.values()
        patterned = [i for on in stages if p.STORED in on.operands.values() for i in on.places]
        layout.add(PATTERN, patterned)
        if not in_place:
            layout.add(RESULT, range(len(plan.paths)))
            for on in stages:
                for name in on.slots:
                    layout.add(Temporary("", p.Slot(on.stage.name, name)), on.places)

        homes = {
            p.Scalar(on.stage.name, held.name, "held"): self._homes(on, held)
            for on in stages
            for held in on.held
            if held.keys
        }
        changed = {key._replace(role="next"): places for key, places in homes.items()}
        changed = {key: places for key, places in changed.items() if key in self._scalars.examples}
        return Program(
            plan=plan,
            layout=layout,
            scalars=self._backend,
            kernels=self._kernels,
            listening=[on for on in stages if on.listens],
            calls_users=any(on.called for on in stages),
            patterned=patterned,
            load=self._backend.loader(homes),
            instructions=self._instructions,
            last=self._pass("step" if in_place else "transform", None),
            # Out of place, users' code runs before the state is written, and addresses may change.
            store=self._backend.storer(changed) if in_place else eager.storer(changed),
            stored=[place for places in changed.values() for place in places],
            written=self._written,
            in_place=in_place,
            work=Recent(16),
        )
