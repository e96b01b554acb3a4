"""Works out on the host whatever depends on counts alone, while the state is on a device.

So the host knows, without a wait, that a gate is shut or that a decomposition is due, and it has
plain numbers for torch's multi-tensor operations.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.llvm import scalars as llvm
from gradtx.backends.table import ScalarStore
from gradtx.core.hyper import Adaptive, ScheduleRecord, as_scalar
from gradtx.core.tensors.device import CPU, is_capturing, scalar_device
from gradtx.core.torch_private import is_transformed
from gradtx.program.choice import Backend
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.run import memos
from gradtx.run.outlook import Outlook
from gradtx.run.recorder import building
from gradtx.run.scalar_tapes import ScalarRecording, example, inputs_of
from gradtx.run.tracing import Tracer
from gradtx.run.trial import Trial
from gradtx.state.schema import State
from gradtx.step import direct as interpreter, plan as p
from gradtx.step.arguments import numbers_for
from gradtx.step.scalars import per_label
from gradtx.step.whole.frame import PerLeaf

#: Gives the tensors in which a state keeps a stage's scalar.
Homes: TypeAlias = Callable[[p.StagePlan, p.Held], Sequence[Tensor]]
#: The scalars that come from Python.
Given: TypeAlias = "dict[p.Scalar, float | Sequence[float] | Tensor]"
#: What to work out: all that can be; what decides which work is done; or the next rates too.
Scope: TypeAlias = Literal["all", "decisions", "decisions and rates"]


def decides(stage: Stage) -> bool:
    """Whether the host has a use for some of a stage's flags."""
    return (stage.opens or bool(stage.branches_on)) and not stage.measures


def _needs_device(value: object) -> bool:
    """Whether a hyperparameter has a memory, or a tensor on a device, anywhere inside it."""
    if isinstance(value, ScheduleRecord):
        fields: Any = [getattr(value, name) for name in value._fields]
        return any(map(_needs_device, optree.tree_leaves(fields)))
    return isinstance(value, Adaptive) or (isinstance(value, Tensor) and not value.is_cpu)


def on_host(stage: Stage, name: str, label: str | None, step: float) -> float | Tensor | None:
    """A hyperparameter that Python evaluates, from a step on the host, if that can be done."""
    value = stage.hyper(name, label)
    if _needs_device(value):
        return None
    try:
        value = value(as_scalar(step + stage.spec(name).ahead, CPU)) if callable(value) else value
    except RuntimeError:  # A user's function may mix the step with a device's tensors.
        return None
    if isinstance(value, Tensor) and not value.is_cpu:
        return as_scalar(value, scalar_device(value.device))
    return as_scalar(value, CPU).item()


class Sight:
    """What the host knows at one step."""

    def __init__(
        self,
        outlook: Outlook,
        scalars: ScalarStore,
        given: Given,
        held: Mapping[p.Scalar, tuple[p.StagePlan, p.Held]],
    ) -> None:
        self.outlook, self._scalars, self.given, self._held = outlook, scalars, given, held

    def numbers(self, key: p.Scalar) -> Sequence[float] | None:
        return self.outlook.numbers(self._scalars, key)

    def remember(self, homes: Homes) -> None:
        """Call it with the next state, once that is written."""
        for key in [key for key in self.outlook.inputs if key in self._held]:
            numbers = self.numbers(key._replace(role="next"))
            if numbers is not None:
                memos.remember(homes(*self._held[key]), numbers)


class Forecast:
    """Make it under `building()`. With `compiled`, it uses LLVM."""

    def __init__(self, route: Route, plan: p.Plan, scope: Scope, compiled: bool) -> None:
        self._plan, self._compiled, stages = plan, compiled, plan.stages.values()
        self._inputs = inputs_of(route, plan)
        self._stages = [on for on in stages if scope != "decisions" or decides(on.stage)]
        self._held = {
            p.Scalar(on.stage.name, held.name, "held"): (on, held)
            for on in self._stages
            for held in on.held
            if held.keys
        }
        recorded = {on.stage.name for on in self._stages if not on.stage.measures}
        elsewhere = _results_of([on for on in stages if on.stage.name not in recorded])
        recording = ScalarRecording(plan)
        for key, like in {**self._inputs, **elsewhere}.items():
            recording.declare(key, like)
        tracer = Tracer(plan, recording.examples)
        for step in plan.steps:
            if isinstance(step, p.Commit) or step.on.stage.name not in recorded:
                continue
            if isinstance(step, p.Scalars):
                recording.record(step, {})
            elif scope == "all" and (trial := Trial(tracer, step)).obstacle is None:
                recording.record_formulas(trial.formulas)
        self._tape = recording.cut()

        unknown = {*elsewhere, *(k for k in self._inputs if k.stage and k.stage not in recorded)}
        for key, (on, held) in self._held.items():
            if held.name not in on.stage.tallies | on.stage.shared:
                unknown.add(key)  # A schedule's memory, which events may change at every step.
        self._never = frozenset(unknown)
        self._wanted = None if scope == "all" else _wanted(self._stages, recording.examples)
        self._outlooks: dict[frozenset[p.Scalar], Outlook] = {}

    def outlook(self, unknown: Collection[p.Scalar] = ()) -> Outlook:
        """For steps at which these inputs are tensors on a device."""
        key = frozenset(unknown)
        if key not in self._outlooks:
            with building():
                backend = llvm.Scalars() if self._compiled else eager.Scalars(CPU)
                arguments = self._plan, self._tape, self._inputs, key | self._never, self._wanted
                self._outlooks.setdefault(key, Outlook(*arguments, backend))
        return self._outlooks[key]

    def _can_follow(self, homes: Homes) -> bool:
        """Whether the host can keep up with the state. A graph's replays go on without it."""
        held = [homes(*where) for where in self._held.values()]
        if not is_capturing(self._plan.device):
            return all(map(memos.can_follow, held))
        for tensors in held:
            memos.mark_captured(tensors)
        return False

    def _called(
        self, on: p.StagePlan, name: str, homes: Homes, unknown: Collection[p.Scalar]
    ) -> Sequence[float] | Tensor:
        """A hyperparameter that Python evaluates: on the host, if that has the stage's step."""
        stage, clock = on.stage, p.Scalar(on.stage.name, "step", "held")
        steps: Sequence[float] = [0] * len(stage.labels)
        if clock in self._held:
            known = clock in self.outlook(unknown).keys
            steps = memos.recall(homes(*self._held[clock])) if known else ()
        found = [on_host(stage, name, *pair) for pair in zip(stage.labels, steps, strict=False)]
        numbers = [number for number in found if isinstance(number, float)]
        if len(numbers) == len(stage.labels):
            return numbers
        if found and all(value is not None for value in found):
            values = torch.stack([as_scalar(value, self._plan.device) for value in found])
            return values if stage.labelled else values[0]
        shared = [held for held in on.held if held.per != "leaf"]
        state = {k: t for held in shared for k, t in zip(held.keys, homes(on, held), strict=True)}
        return per_label(stage, name, state, self._plan.device)

    def look(
        self,
        homes: Homes,
        present: Sequence[bool],
        inputs: Mapping[str, Any],
        groups: Mapping[p.Scalar, Sequence[float] | Tensor],
    ) -> Sight:
        """Evaluate what comes from Python, and work out what follows from it and the state."""
        unknown = set() if self._can_follow(homes) else set(self._inputs)
        numbers: dict[p.Scalar, float | Sequence[float]] = {}

        def note(values: Mapping[p.Scalar, float | Sequence[float] | Tensor]) -> None:
            for key, value in values.items():
                if not isinstance(value, Tensor):
                    numbers[key] = value
                elif value.is_cpu:
                    numbers[key] = value.reshape(-1).tolist()
                else:
                    unknown.add(key)

        note(groups)
        given: Given = {}
        for on in [on for on in self._stages if on.listens]:
            own: Given = {**numbers_for(on.stage, inputs)}
            for name in on.called:
                own[p.Scalar(on.stage.name, name, "given")] = self._called(on, name, homes, unknown)
            note(own)
            given |= {key: numbers.get(key, value) for key, value in own.items()}
        outlook = self.outlook(unknown)
        for key in outlook.inputs:
            if key == p.present(""):
                numbers[key] = present
            elif key.role == "held":
                numbers[key] = memos.recall(homes(*self._held[key])) if key in self._held else ()
        return Sight(outlook, outlook.run(numbers), given, self._held)


def _results_of(stages: Sequence[p.StagePlan]) -> dict[p.Scalar, Tensor]:
    """Examples of what other stages may read of these."""
    found = {}
    for on in stages:
        name, members = on.stage.name, (len(on.places),)
        if on.stage.role == "rate":
            found[p.Scalar(name, "lr", "derived")] = example(members)
        if on.stage.opens:
            found[p.live(name)] = example((), torch.bool)
            found[p.present(name)] = found[p.active(name)] = example(members, torch.bool)
    return found


def _wanted(stages: Sequence[p.StagePlan], scalars: Collection[p.Scalar]) -> list[p.Scalar]:
    """The gates' flags, those that rules branch on, the next rates, and the steps of functions."""
    wanted = [key for key in scalars if key.role == "preview" or (key.role == "flag" and key.stage)]
    for on in stages:
        wanted += [p.Scalar(on.stage.name, name, "derived") for name in on.stage.branches_on]
        wanted += [p.Scalar(on.stage.name, "step", "held")] if on.called else []
    return wanted


def scope_for(backend: Backend) -> Scope:
    return "all" if backend == "foreach" else "decisions and rates"


def forecast_for(route: Route, plan: p.Plan, scope: Scope, compiled: bool) -> Forecast:
    def make() -> Forecast:
        with building():
            return Forecast(route, plan, scope, compiled)

    # The forecast keeps the plan, so the id stays its own.
    return route.derived(("forecast", id(plan), scope, compiled), make)


def foreseeing_update(
    route: Route,
    plan: p.Plan,
    grads: Sequence[Tensor | None],
    state: State,
    inputs: Mapping[str, Any],
) -> tuple[PerLeaf, State]:
    """The interpreter's update, with a forecast where that spares the device work or a wait."""
    arguments = plan, route.leaves.tensors, grads, state, inputs
    stages = [on.stage for on in plan.stages.values()]
    if plan.device.type == "cpu" or is_transformed() or not any(map(decides, stages)):
        return interpreter.update(*arguments)
    forecast = forecast_for(route, plan, "decisions", compiled=False)
    present = [grad is not None for grad in plan.stepped(grads)]
    sight = forecast.look(partial(interpreter.tensors_of, state), present, inputs, {})
    updates, state = interpreter.update(*arguments, sight.numbers)
    sight.remember(partial(interpreter.tensors_of, state))
    return updates, state
