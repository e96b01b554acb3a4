"""A program: a plan's steps, grouped into stretches of scalar work and passes over the leaves.

It holds no tensor of a model, so all optimizers with the same plan share it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.llvm.launch import Kernels
from gradtx.backends.llvm.scalars import CompiledScalars
from gradtx.backends.table import Routine, ScalarBackend, ScalarStore
from gradtx.core.form import working_dtype
from gradtx.core.maths import Sum
from gradtx.core.tape import Tape
from gradtx.engine.layout import StateLayout, TableLayout, Temporary
from gradtx.engine.passes import Pass, Work
from gradtx.engine.recorder import ImpureRule, Recorder
from gradtx.engine.tracing import PATTERN, RESULT, Situation, StandIn, Tracer, building, fed_to
from gradtx.plan import plan as p
from gradtx.plan.cache import Recent
from gradtx.plan.interpreter import probe, without_values
from gradtx.plan.route import Route
from gradtx.plan.scalars import StageScalars
from gradtx.plan.stage import whole_leaves_only
from gradtx.plan.state import expected, scalar_dtype
from gradtx.plan.watch import NotElementwise, ReadsValues, Watch


class Stretch(NamedTuple):
    """The scalar work between two passes."""

    stages: tuple[str, ...]
    tape: Tape
    run: Routine
    backend: str


class Exchange(NamedTuple):
    """Statistics that need other ranks."""

    on: p.StagePlan
    stats: Mapping[str, Sum]


class OnWholeLeaves(NamedTuple):
    """A step that the interpreter runs, after a pass that works out its input."""

    step: p.Reduce | p.Map
    feed: Pass
    reason: str


#: The values of the hyperparameters that parameter groups set. To change one, pass a new mapping.
GroupValues = Mapping[p.Scalar, Sequence[float] | Tensor]
Instruction = Stretch | Exchange | Pass | OnWholeLeaves


class Program:
    """All that the engine works out from a plan.

    Args:
        compiled: Use LLVM where it can be.
        in_place: End by stepping the parameters, rather than by handing back updates.
    """

    def __init__(
        self, route: Route, plan: p.Plan, state: StateLayout, compiled: bool, in_place: bool
    ) -> None:
        self.plan, self.layout = plan, TableLayout(len(plan.paths), state)
        self.scalars: ScalarBackend = CompiledScalars() if compiled else eager.EagerScalars()
        self.kernels = (
            Kernels(self.scalars.layout) if isinstance(self.scalars, CompiledScalars) else None
        )
        self.instructions: list[Instruction] = []
        #: The slots that some step overwrites.
        self.written: set[p.Slot] = set()
        #: The stages with scalars that come from Python; and whether users' code computes any.
        stages = plan.stages.values()
        calling = [on for on in stages if any(h.source == "called" for h in on.hyperparameters)]
        self.calls_users = bool(calling)
        names = {on.stage.name for on in calling}
        self.listening = [on for on in stages if on.stage.rule._takes() or on.stage.name in names]
        #: Whether the host reads the gates' flags, for which it would wait on an accelerator.
        self.reads_flags = plan.device.type == "cpu" or not in_place
        #: For each way that the leaves' memory has been, the work of each pass.
        self.work: Recent[Recent[Work]] = Recent(16)

        self._examples: dict[p.Scalar, Tensor] = {}
        self._keys: dict[int, Hashable] = {}
        self._tracer = Tracer(plan, self._examples)
        self._recorder, self._recorded = Recorder(False, self._keys), dict[str, None]()
        self._declare(p.present(""), (len(plan.paths),), torch.bool)
        for on in stages:
            self._declare_inputs(route, on)
        self._known = len(self._examples)
        self._add_steps()
        self.last = self._pass("step" if in_place else "transform", None)
        self._add_temporaries(in_place)

        homes = {key: places for on in stages for key, places in self._homes(on).items() if places}
        changed = {key._replace(role="next"): places for key, places in homes.items()}
        changed = {key: places for key, places in changed.items() if key in self._examples}
        self.load = self.scalars.loader(homes)
        # Out of place, users' code runs before the state is written, so addresses can't be trusted.
        self.store = self.scalars.storer(changed) if in_place else eager.storer(changed)
        self.stored = [place for places in changed.values() for place in places]

    def first_scalars(self, present: bytes, groups: GroupValues) -> ScalarStore:
        """The scalars that steps start with, while these leaves have gradients."""
        values = {key: values for key, values in groups.items() if key.stage in self.plan.stages}
        return self.scalars.new_store({p.present(""): list(map(bool, present)), **values})

    def _declare(
        self, key: p.Scalar, shape: tuple[int, ...], dtype: torch.dtype = torch.float64
    ) -> None:
        example = self._examples[key] = torch.ones(shape, dtype=dtype, device=self.plan.device)
        self._keys[id(example)] = key
        self.scalars.declare(key, example, steady=key.role in ("flag", "group"))

    def _declare_inputs(self, route: Route, on: p.StagePlan) -> None:
        stage, forms = on.stage, expected(route, on.stage)
        shape: tuple[int, ...]
        for held in on.held:
            if held.per == "leaf" or not held.keys:
                shape, dtype = (), scalar_dtype((stage.tallies | stage.shared)[held.name])
            else:
                shape, dtype = forms[held.keys[0]]
            shape = shape if held.per == "stage" else (len(held.keys), *shape)
            self._declare(p.Scalar(stage.name, held.name, "held"), shape, dtype)
        for name in stage.rule.inputs:
            self._declare(p.Scalar(stage.name, name, "given"), ())
        for name, source, override in on.hyperparameters:
            if source == "called":
                shape = (len(stage.labels),) if stage.labelled else ()
                self._declare(p.Scalar(stage.name, name, "given"), shape)
            if override is not None:
                self._declare(p.Scalar(stage.name, name, "group"), (max(override.places) + 1,))

    def _homes(self, on: p.StagePlan) -> dict[p.Scalar, list[int]]:
        """The places in the table of the tensors that keep each of a stage's scalars."""
        name, layout, homes = on.stage.name, self.layout, {}
        for held in on.held:
            if held.per == "leaf":
                places = [layout.place(p.Slot(name, held.name), i) for i in on.places]
            else:
                places = [
                    layout.state_start + layout.state.column(name, key).start for key in held.keys
                ]
            homes[p.Scalar(name, held.name, "held")] = places
        return homes

    def _add_steps(self) -> None:
        stats: Mapping[str, Sum] = {}
        for step in self.plan.steps:
            if isinstance(step, p.Commit):
                self._end_stretch()
            elif isinstance(step, p.Map):
                self._add_map(step)
            elif isinstance(step, p.Reduce):
                stats = self._add_reduce(step)
            elif step.action == "exchange":
                self._add_exchange(step.on, stats)
            else:
                self._record(step, stats)

    def _record(self, step: p.Scalars, stats: Mapping[str, Sum]) -> None:
        work, name = StageScalars(self.plan, step.on, self._examples), step.on.stage.name
        self._recorder.author, self._recorded[name] = f"{name}.{step.action}", None
        try:
            with Watch(), self._recorder.recording():
                work.total(stats) if step.action == "total" else getattr(work, step.action)()
        except ReadsValues as error:
            raise ValueError(
                f"{self._recorder.author} {error}; use torch.where, so that it can fuse and run "
                "under vmap"
            ) from None

    def _new_examples(self) -> dict[p.Scalar, Tensor]:
        """The scalars that have been set since the last call."""
        newest = zip(
            reversed(self._examples.items()), range(len(self._examples) - self._known), strict=False
        )
        self._known = len(self._examples)
        return dict(reversed([item for item, _ in newest]))

    def _end_stretch(self) -> None:
        results = self._new_examples()
        if results:
            tape = self._recorder.finish({key: (value, "scalar") for key, value in results.items()})
            self.instructions.append(
                Stretch(tuple(self._recorded), tape, *self.scalars.routine(tape))
            )
        for key, value in results.items():
            self._keys.setdefault(id(value), key)
        self._recorder, self._recorded = Recorder(False, self._keys), {}

    def _add_exchange(self, on: p.StagePlan, stats: Mapping[str, Sum]) -> None:
        StageScalars(self.plan, on, self._examples).total(stats)
        for key, value in self._new_examples().items():
            self._declare(key, tuple(value.shape), value.dtype)
        self.instructions.append(Exchange(on, stats))

    def _pass(
        self, goal: Literal["measure", "feed", "step", "transform"], on: p.StagePlan | None
    ) -> Pass:
        return Pass(goal, on, self._tracer, self.layout, self.kernels)

    def _try(self, step: p.Reduce | p.Map) -> tuple[str | None, dict[str, Sum]]:
        """Why a step needs whole leaves, if it does; and else what it measures."""
        stage, forms = step.on.stage, self.plan.forms
        if step.extent in ("leaves", "tree"):
            return (
                "takes whole trees" if step.extent == "tree" else "declares elementwise = False",
                {},
            )
        stats: dict[str, Sum] = {}

        def attempt(leaf: StandIn) -> None:
            stats.update(leaf.try_alone(step))
            self.written.update(leaf.slots)

        tried: dict[Hashable, None] = {}
        try:
            for i in stage.members:
                situation = Situation(working_dtype(forms[i].dtype), True, (), frozenset())
                self._tracer.traced(i, situation, tried, attempt)
        except ImpureRule:
            raise
        except Exception as error:  # If the fault is the rule's own, whole leaves will show it.
            for i in [
                i for i in stage.members if forms[i].shard and isinstance(error, NotElementwise)
            ]:
                raise whole_leaves_only(stage, self.plan.paths[i], "sharded") from error
            return str(error) if isinstance(
                error, NotElementwise
            ) else f"cannot be traced: {error!r}", {}
        return None, stats

    def _add_reduce(self, step: p.Reduce) -> Mapping[str, Sum]:
        on = step.on
        self._end_stretch()
        reason, stats = self._try(step)
        if reason is not None or not on.places:
            stats = {
                k: without_values(stat) for k, stat in probe(self.plan, on, self._examples).items()
            }
        for name in stats:
            self._declare(p.Scalar(on.stage.name, name, "part"), (len(on.places),))
        self._known = len(self._examples)
        if reason is None:
            self.instructions.append(self._pass("measure", on))
        else:
            self._add_whole(step, reason)
        return stats

    def _add_map(self, step: p.Map) -> None:
        reason, name = self._try(step)[0], step.on.stage.name
        if reason is not None:
            self._end_stretch()
            self._add_whole(step, reason)
            self._tracer.whole[name] = reason
            self.layout.add(Temporary(name, None), step.on.places)
            self.written.update(p.Slot(name, key) for key in self.layout.state.keys_of(name))

    def _add_whole(self, step: p.Reduce | p.Map, reason: str) -> None:
        for operand in fed_to(step.on):
            self.layout.add(Temporary(step.on.stage.name, operand), step.on.places)
        self.instructions.append(OnWholeLeaves(step, self._pass("feed", step.on), reason))

    def _add_temporaries(self, in_place: bool) -> None:
        stages = self.plan.stages.values()
        #: The leaves for which a stage asks which elements a sparse gradient stores.
        self.patterned = [i for on in stages if p.STORED in on.operands.values() for i in on.places]
        self.layout.add(PATTERN, self.patterned)
        if not in_place:
            self.layout.add(RESULT, range(len(self.plan.paths)))
            for on in stages:
                for name in on.slots:
                    self.layout.add(Temporary("", p.Slot(on.stage.name, name)), on.places)


def program_for(
    route: Route, plan: p.Plan, state: StateLayout, compiled: bool, in_place: bool
) -> Program:
    def make() -> Program:
        with building():
            return Program(route, plan, state, compiled, in_place)

    # The route keeps the plan, so its id stays its own.
    return route.derived(("program", id(plan), state, compiled, in_place), make)
