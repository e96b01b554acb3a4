"""Builds a plan's program: records its scalar work, and finds out which stages fuse."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.llvm import launch as llvm_launch, scalars as llvm_scalars
from gradtx.backends.table import Kernels, ScalarBackend, Start
from gradtx.backends.triton import launch as triton_launch, scalars as triton_scalars
from gradtx.core.rules.maths import Sum
from gradtx.program.batching import in_batches
from gradtx.program.choice import Backend
from gradtx.program.layout import (
    PATTERN,
    POSITIONS,
    RESULT,
    StateLayout,
    TableLayout,
    Temporary,
    result_of,
)
from gradtx.program.passes import Goal, Pass
from gradtx.program.program import Exchange, Instruction, OnWholeLeaves, Program, Stretch
from gradtx.routing.route import Route
from gradtx.routing.routes import Recent
from gradtx.run.outlook import Outlook
from gradtx.run.recorder import building
from gradtx.run.scalar_tapes import ScalarRecording, example, inputs_of
from gradtx.run.sparse import can_go_by_rows
from gradtx.run.tracing import ALONG_AXES, Ending, Tracer, fed_to
from gradtx.run.trial import Trial
from gradtx.step import plan as p
from gradtx.step.checks import warn_of_waste
from gradtx.step.example import probe
from gradtx.step.leaf import part_key


def program_for(
    route: Route,
    plan: p.Plan,
    state: StateLayout,
    backend: Backend,
    outlook: Outlook | None,
    ending: Ending,
) -> Program:
    """The program of one of a route's plans.

    Args:
        outlook: What the host works out at each step, if the scalars are on a device.
    """
    # Triton works out all the scalars in one launch, whatever the host knows.
    foreseen = outlook.keys if outlook is not None and backend == "foreach" else frozenset()

    def make() -> Program:
        with building():
            backends = _backends(backend, plan.device, foreseen)
            return _Builder(route, plan, state, *backends).program(ending)

    # The program keeps the plan, so the id stays its own.
    return route.derived(("program", id(plan), state, backend, foreseen, ending), make)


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
        self._self_contained = True
        self._positioned: set[int] = set()
        #: The leaves for which some stage does more than to scale the updates.
        self._reworked: set[int] = set()
        #: The stages that take statistics along axes.
        self._along: set[str] = set()
        self._parts: dict[tuple[str, str], list[p.Scalar]] = {}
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
                if step.action == "derive" and step.on.stage.watches:
                    warn_of_waste(plan, step.on, self._scalars.examples)

    def _declare(self, key: p.Scalar, like: Tensor, start: Start) -> None:
        self._scalars.declare(key, like)
        self._backend.declare(key, like, start)

    def _end_stretch(self) -> None:
        tape, stages, self._stages = self._scalars.cut(), tuple(self._stages), {}
        self._self_contained &= not tape.captured
        if tape.outputs:
            self._instructions.append(Stretch(stages, tape, *self._backend.routine(tape)))

    def _pass(self, goal: Goal, step: p.Reduce | p.Map | None) -> Pass:
        return Pass(goal, step, self._tracer, self._layout, self._kernels)

    def _tried(self, step: p.Reduce | p.Map) -> Trial:
        trial = Trial(self._tracer, step)
        self._self_contained &= trial.obstacle is None and not trial.captures
        self._reworked.update(() if trial.scales else step.on.places)
        if trial.obstacle is None:
            self._scalars.record_formulas(trial.formulas)
            self._written.update(trial.written)
            self._positioned.update(step.on.places if trial.reads_positions else ())
        return trial

    def _add_reduce(self, step: p.Reduce) -> Mapping[str, Sum]:
        on, trial = step.on, self._tried(step)
        self._end_stretch()
        stats = trial.stats
        if trial.obstacle is not None or not on.places:
            found = probe(self._scalars.plan, step, self._scalars.examples)
            stats = {name: stat for name, stat in found.items() if not stat.is_along_axes}
            self._along.update([on.stage.name] if len(stats) < len(found) else [])
        for name in stats:
            part = part_key(on.stage, name, self._scalars.examples)
            self._declare(part, example((len(on.places),)), "zeros")
            self._parts.setdefault((on.stage.name, step.method), []).append(part)
        if trial.obstacle is None:
            self._instructions.append(self._pass("measure", step))
        else:
            self._add_whole(step, trial.obstacle)
        return stats

    def _add_map(self, step: p.Map) -> None:
        """One that fuses adds nothing here: it is part of every later pass."""
        stage, trial = step.on.stage, self._tried(step)
        if trial.obstacle is not None:
            self._end_stretch()
            self._add_whole(step, trial.obstacle)
            self._tracer.whole.update([] if step.extent == "matrices" else [stage.name])
            self._layout.add(result_of(step), step.on.places)
            keys = self._layout.state.keys_of(stage.name)
            self._written.update(p.Slot(stage.name, key) for key in keys)
        elif stage.members:
            written = [slot.name for slot in trial.written]
            warn_of_waste(self._plan, step.on, self._scalars.examples, trial.scalars_read, written)

    def _add_whole(self, step: p.Reduce | p.Map, reason: str) -> None:
        for operand in fed_to(step):
            self._layout.add(Temporary(step.on.stage.name, operand), step.on.places)
        if step.on.stage.name in self._along and step.extent in ("elements", "blocks"):
            reason = ALONG_AXES  # Rather than whatever followed from that.
        self._instructions.append(OnWholeLeaves(step, self._pass("feed", step), reason))

    def _homes(self, on: p.StagePlan, held: p.Held) -> list[int]:
        """The places in the table of the tensors that keep a scalar."""
        start, state = self._layout.state_start, self._layout.state
        return list(state.tensors_of(range(start, start + state.size), on, held))

    def _adds(self, i: int) -> bool:
        """A 16-bit parameter does not, since its update would be rounded twice."""
        return i not in self._reworked and self._plan.forms[i].dtype.to_real().itemsize >= 4

    def program(self, ending: Ending) -> Program:
        in_place = ending == "step"
        plan, layout, stages = self._plan, self._layout, self._plan.stages.values()
        patterned = [i for on in stages if p.STORED in on.operands.values() for i in on.places]
        layout.add(PATTERN, patterned)
        instructions, batches, last, unfused = in_batches(
            plan, self._instructions, self._pass(ending, None)
        )
        by_rows = can_go_by_rows(plan, {one.step.on.stage.name for one in unfused})
        layout.add(POSITIONS, sorted(by_rows & self._positioned))
        for on in stages:
            for name in on.stage.inputs_of("tree"):
                layout.add(Temporary("", p.Given(on.stage.name, name)), on.places)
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
            by_rows={i: in_place and self._adds(i) for i in by_rows},
            positioned=self._positioned,
            parts=self._parts,
            load=self._backend.loader(homes),
            instructions=instructions,
            batches=batches,
            last=last,
            unfused=unfused,
            # For wrap, users' code runs before the state is written, and addresses may change.
            store=(self._backend if ending in ("step", "update") else eager).storer(changed),
            changed=list(changed.values()),
            stored=[place for places in changed.values() for place in places],
            written=self._written,
            ending=ending,
            self_contained=self._self_contained,
            work=Recent(16),
        )
