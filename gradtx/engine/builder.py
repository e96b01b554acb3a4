"""Builds a plan's program: records its scalar work, and finds out which stages fuse."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import islice

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.llvm.launch import Kernels
from gradtx.backends.llvm.scalars import CompiledScalars
from gradtx.backends.table import ScalarBackend
from gradtx.core.form import working_dtype
from gradtx.core.maths import Sum
from gradtx.engine.layout import PATTERN, RESULT, StateLayout, TableLayout, Temporary
from gradtx.engine.passes import Goal, Pass
from gradtx.engine.program import Exchange, Instruction, OnWholeLeaves, Program, Stretch
from gradtx.engine.recorder import ImpureRule, Recorder, building
from gradtx.engine.tracing import Situation, StandIn, Tracer, fed_to
from gradtx.plan import plan as p
from gradtx.plan.cache import Recent
from gradtx.plan.route import Route
from gradtx.plan.scalars import StageScalars
from gradtx.plan.stage import whole_leaves_only
from gradtx.plan.state import expected, scalar_dtype
from gradtx.plan.watch import NotElementwise, ReadsValues, Watch
from gradtx.plan.whole import probe, without_values

_DECLARED = {"leaves": "declares elementwise = False", "tree": "takes whole trees"}


def program_for(
    route: Route, plan: p.Plan, state: StateLayout, compiled: bool, in_place: bool
) -> Program:
    """The program of one of a route's plans.

    Args:
        compiled: Use LLVM where it can be.
        in_place: End by stepping the parameters, rather than by handing back updates.
    """

    def make() -> Program:
        with building():
            return _Builder(route, plan, state, compiled).program(in_place)

    # The program keeps the plan, so the id stays its own.
    return route.derived(("program", id(plan), state, compiled, in_place), make)


class _ScalarRecording:
    """Runs a plan's scalar steps on examples, and cuts what they do into stretches."""

    def __init__(self, plan: p.Plan, backend: ScalarBackend) -> None:
        self._plan, self._backend = plan, backend
        #: A tensor like each scalar so far.
        self.examples: dict[p.Scalar, Tensor] = {}
        self._keys: dict[int, Hashable] = {}
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._recorder = Recorder(elementwise=False, scalars=self._keys)
        self._stages: dict[str, None] = {}
        self._known = len(self.examples)

    def _newest(self) -> dict[p.Scalar, Tensor]:
        newest = islice(reversed(self.examples.items()), len(self.examples) - self._known)
        return dict(reversed(list(newest)))

    def declare(
        self, key: p.Scalar, shape: tuple[int, ...], dtype: torch.dtype = torch.float64
    ) -> None:
        """Between stretches: a scalar that comes from elsewhere."""
        example = self.examples[key] = torch.ones(shape, dtype=dtype, device=self._plan.device)
        self._keys[id(example)], self._known = key, len(self.examples)
        self._backend.declare(key, example, steady=key.role in ("flag", "group"))

    def declare_totals(self, on: p.StagePlan, stats: Mapping[str, Sum]) -> None:
        """Between stretches: the statistics that an exchange will bring."""
        StageScalars(self._plan, on, self.examples).total(stats)
        for key, value in self._newest().items():
            self.declare(key, tuple(value.shape), value.dtype)

    def record(self, step: p.Scalars, stats: Mapping[str, Sum]) -> None:
        name = step.on.stage.name
        self._recorder.author, self._stages[name] = f"{name}.{step.action}", None
        try:
            with Watch(), self._recorder.recording():
                StageScalars(self._plan, step.on, self.examples).run(step, stats)
        except ReadsValues as error:
            raise ValueError(
                f"{self._recorder.author} {error}; use torch.where, so that it can fuse and run "
                "under vmap"
            ) from None

    def cut(self) -> list[Stretch]:
        """The work since the last cut, if there was any."""
        results, stages = self._newest(), tuple(self._stages)
        tape = self._recorder.finish({key: (value, "scalar") for key, value in results.items()})
        for key, value in results.items():
            self._keys.setdefault(id(value), key)
        self._begin_stretch()
        return [Stretch(stages, tape, *self._backend.routine(tape))] if results else []


class _Builder:
    def __init__(self, route: Route, plan: p.Plan, state: StateLayout, compiled: bool) -> None:
        self._plan, self._layout = plan, TableLayout(len(plan.paths), state)
        self._backend: ScalarBackend = eager.EagerScalars()
        self._kernels = None
        if compiled:
            self._backend = backend = CompiledScalars()
            self._kernels = Kernels(backend.layout)
        self._scalars = _ScalarRecording(plan, self._backend)
        self._tracer = Tracer(plan, self._scalars.examples)
        self._instructions: list[Instruction] = []
        self._written: set[p.Slot] = set()

        self._scalars.declare(p.present(""), (len(plan.paths),), torch.bool)
        for on in plan.stages.values():
            self._declare_inputs(route, on)
        stats: Mapping[str, Sum] = {}
        for step in plan.steps:
            if isinstance(step, p.Commit):
                self._instructions += self._scalars.cut()
            elif isinstance(step, p.Map):
                self._add_map(step)
            elif isinstance(step, p.Reduce):
                stats = self._add_reduce(step)
            elif step.action == "exchange":
                self._scalars.declare_totals(step.on, stats)
                self._instructions.append(Exchange(step.on, stats))
            else:
                self._scalars.record(step, stats)

    def _declare_inputs(self, route: Route, on: p.StagePlan) -> None:
        stage, declare = on.stage, self._scalars.declare
        shape: tuple[int, ...]
        for held in on.held:
            if held.per == "leaf" or not held.keys:
                shape, dtype = (), scalar_dtype((stage.tallies | stage.shared)[held.name])
            else:
                shape, dtype = expected(route, stage)[held.keys[0]]
            shape = shape if held.per == "stage" else (len(held.keys), *shape)
            declare(p.Scalar(stage.name, held.name, "held"), shape, dtype)
        for name in stage.rule.inputs:
            declare(p.Scalar(stage.name, name, "given"), ())
        for name, source, override in on.hyperparameters:
            if source == "called":
                shape = (len(stage.labels),) if stage.labelled else ()
                declare(p.Scalar(stage.name, name, "given"), shape)
            if override is not None:
                declare(p.Scalar(stage.name, name, "group"), (max(override.places) + 1,))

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
                situation = Situation(working_dtype(forms[i].dtype), True, (), frozenset())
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
        self._instructions += self._scalars.cut()
        reason = self._why_whole(step, stats)
        if reason is not None or not on.places:
            probed = probe(self._plan, on, self._scalars.examples)
            stats = {name: without_values(stat) for name, stat in probed.items()}
        for name in stats:
            self._scalars.declare(p.Scalar(on.stage.name, name, "part"), (len(on.places),))
        if reason is None:
            self._instructions.append(self._pass("measure", on))
        else:
            self._add_whole(step, reason)
        return stats

    def _add_map(self, step: p.Map) -> None:
        """One that fuses adds nothing here: it is part of every later pass."""
        reason, name = self._why_whole(step, {}), step.on.stage.name
        if reason is not None:
            self._instructions += self._scalars.cut()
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
            listening=[on for on in stages if on.called or on.stage.rule._takes()],
            calls_users=any(on.called for on in stages),
            patterned=patterned,
            load=self._backend.loader(homes),
            instructions=self._instructions,
            last=self._pass("step" if in_place else "transform", None),
            # Out of place, users' code runs before the state is written, and addresses may change.
            store=self._backend.storer(changed) if in_place else eager.storer(changed),
            stored=[place for places in changed.values() for place in places],
            written=self._written,
            reads_flags=plan.device.type == "cpu" or not in_place,
            work=Recent(16),
        )
