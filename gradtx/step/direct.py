"""Running a step directly: one stage after another, on the real tensors, out of place.

These are ordinary torch operations, so `grad`, `vmap` and `torch.compile` can follow them. The
tests compare every program with this.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import as_scalar
from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import CPU, is_capturing, moved, tensor_on
from gradtx.core.tensors.form import from_local, pattern_of, sharded_like, working
from gradtx.core.tensors.resharding import dense_gradient
from gradtx.core.torch_private import is_transformed, under_mode
from gradtx.state.schema import State, copy_containers
from gradtx.step import plan as p
from gradtx.step.arguments import numbers_for, trees_for
from gradtx.step.checks import OverwriteGuard
from gradtx.step.definition import StepDefinition
from gradtx.step.example import statistics_of
from gradtx.step.modes import PerLeafValues
from gradtx.step.scalars import Collective, ScalarResults, StageScalars, per_label, stored_value
from gradtx.step.skips import all_shut, for_metrics
from gradtx.step.whole.apply import apply
from gradtx.step.whole.batches import batches_of
from gradtx.step.whole.frame import Frame, PerLeaf, Stream, WholeLeaf
from gradtx.step.whole.measure import measure
from gradtx.step.whole.scales import LocalSlot, shared_scales, written_back


def _home(state: State, on: p.StagePlan, stored: p.StoredScalar) -> dict[str, Tensor]:
    own = state.get(on.stage.name, {})
    return own.get(stored.name, {}) if stored.per == "leaf" else own


def load(on: p.StagePlan, state: State, device: torch.device) -> dict[p.Scalar, Tensor]:
    """A stage's tallies and shared values."""
    scalars = {}
    for stored in on.stored:
        tensors = [_home(state, on, stored)[key] for key in stored.keys]
        value = stored_value(on.stage, stored, tensors, device)
        scalars[p.Scalar(on.stage.name, stored.name, "held")] = value
    return scalars


def _like(value: Tensor, old: Tensor) -> Tensor:
    """`value`, batched and strided as `old` is, so that a compiled step need not compile again."""
    if not torch.compiler.is_compiling():
        return value
    # The compiler would drop a clone or an added zero, and return a view.
    return torch.where(moved(old, value.device) == 0, value, value)


def _host_numbers(
    scalars: Mapping[p.Scalar, Tensor], sources: Sequence[Tensor | None]
) -> p.HostNumbers:
    def numbers_of(scalar: p.Scalar) -> Sequence[float] | None:
        value = scalars.get(scalar)
        if is_transformed() or type(value) is not Tensor or not value.is_cpu:
            return None
        numbers = value.reshape(-1).tolist()
        if scalar.phase == "flag" and not all(numbers) and torch.is_grad_enabled():
            # What a shut gate emits must stay in the graph of all that it could have depended on.
            tensors = [*scalars.values(), *[t for t in sources if t is not None]]
            return None if any([tensor.requires_grad for tensor in tensors]) else numbers
        return numbers

    return numbers_of


def _with_local_slots(plan: p.Plan, state: State) -> tuple[State, list[LocalSlot]]:
    shared, slots = shared_scales(plan, state), []
    local = copy_containers(state) if shared else state
    for one in shared:
        held, path = state[one.slot.stage], plan.paths[one.leaf]
        slots.append(LocalSlot(plan, one, held[one.slot.name][path], held[one.scales.name][path]))
        local[one.slot.stage][one.replaced.name][path] = slots[-1].tensor
    return local, slots


class DirectStep(StepDefinition):
    """One step on real tensors. `groups` has the hyperparameters that the plan overrides."""

    def __init__(
        self,
        plan: p.Plan,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        state: State,
        inputs: Mapping[str, Any],
        groups: p.GroupValues,
    ) -> None:
        super().__init__(plan)
        self._groups = groups
        state, self._local_slots = _with_local_slots(plan, state)
        #: The next state so far.
        self.state = copy_containers(state)
        trees: dict[p.TreeInput, dict[int, Tensor]] = {}
        for on in plan.stages.values():
            trees.update(trees_for(plan, on.stage, inputs, params, grads))
        sources = [*params, *grads, *[t for tree in trees.values() for t in tree.values()]]
        known = _host_numbers(self.scalars, sources)
        self.frame = Frame(plan, params, state, self.scalars, self.arrays, inputs, known)
        self.frame.streams.update(trees.items())
        #: Whether counts may live on the CPU, though the leaves are on a device.
        self._uses_host = not (plan.device == CPU or is_transformed() or is_capturing(plan.device))
        if any([g is None for g in grads]):
            flags, device = [g is not None for g in grads], CPU if self._uses_host else plan.device
            self.scalars[p.present("")] = tensor_on(device, flags, torch.bool)
        read = [key for on in plan.stages.values() for key in on.tensors.values()]
        self.reads_pattern = any([key is p.PATTERN for key in read])
        #: The indices of the stages whose incoming updates a later stage reads.
        self.taps = sorted({key.before for key in read if isinstance(key, p.Updates)})
        self.take_gradients(grads)

    def take_gradients(self, grads: Sequence[Tensor | None]) -> None:
        pairs, streams = list(zip(grads, self.frame.params, strict=True)), self.frame.streams
        #: Each leaf's update so far.
        self.updates = [None if g is None else working(dense_gradient(g, t)) for g, t in pairs]
        streams[p.APPLIED] = self.updates
        if self.reads_pattern:
            streams[p.PATTERN] = [None if g is None else pattern_of(g, t) for g, t in pairs]

    def show_updates(self, on: p.StagePlan) -> None:
        """Put the updates that enter a stage in the frame."""
        streams, index = self.frame.streams, on.stage.index
        streams[p.Updates(index)] = self.updates
        while self.taps and self.taps[0] <= index:
            streams[p.Updates(self.taps.pop(0))] = list(self.updates)

    def _device_for(self, on: p.StagePlan, given: Mapping[p.Scalar, Any]) -> torch.device:
        """The CPU, if a stage's scalars follow from nothing that is on the device."""
        stage = on.stage
        # gradtx's rules that branch give a user's function only leaves, never their scalars.
        is_known = stage.is_built_in or (stage.vouched and bool(stage.branches_on))
        if not self._uses_host or stage.measures or on.called or not is_known:
            return self.plan.device
        flags = [p.live(stage.level), p.present(stage.level)]
        read = [value for key, value in self.scalars.items() if key in flags or key.name == "lr"]
        tensors = [value for value in (*read, *given.values()) if isinstance(value, Tensor)]
        return CPU if all([tensor.is_cpu for tensor in tensors]) else self.plan.device

    def enter(self, on: p.StagePlan) -> torch.device:
        frame, stage = self.frame, on.stage
        self.show_updates(on)
        given = numbers_for(stage, frame.inputs)
        for key, values in self._groups.items():
            if key.stage == stage.name:
                is_tensor = isinstance(values, Tensor)
                given[key] = values if is_tensor else tensor_on(CPU, values, torch.float64)  # type: ignore[arg-type,assignment]
        device = self._device_for(on, given)
        self.scalars.update(load(on, frame.state, device))
        for name in on.called:
            value = per_label(stage, name, frame.state.get(stage.name, {}), device)
            given[p.Scalar(stage.name, name, "given")] = value
        for key, number in given.items():
            is_tensor = isinstance(number, Tensor)
            self.scalars[key] = moved(number, device) if is_tensor else as_scalar(number, device)  # type: ignore[arg-type]
        return device

    def call_on_scalars(self, work: StageScalars, method: str) -> ScalarResults:
        stage = work.on.stage
        if stage.vouched:  # Its only arrays are those that it declares.
            values = work.evaluate(method, work.lookup)
            return ScalarResults(values, [name for name in values if not stage.shares_array(name)])
        guard, per_leaf = OverwriteGuard(stage, method, None), PerLeafValues()

        def lookup(name: str) -> Any:
            found = guard.given(f"x.{name}", work.lookup(name))
            if isinstance(found, Tensor):
                return per_leaf.mark(found) if work.is_per_leaf(name, found) else found
            return None if found is None else lambda value: total(found(value))

        def total(value: Tensor) -> Tensor:
            return per_leaf.mark(value) if value.ndim else value

        values = under_mode(per_leaf, work.evaluate, method, lookup)
        guard.check()
        return ScalarResults(
            values, [k for k, value in values.items() if per_leaf.is_marked(value)]
        )

    def batches(self, on: p.StagePlan) -> Iterable[Sequence[int]]:
        """All results are kept anyway, so only what goes between ranks is bounded."""
        stage, forms = on.stage, self.plan.forms
        shared = stage.replicas is not None or any([forms[i].ranks > 1 for i in stage.members])
        if not shared or stage.tree_rule or torch.compiler.is_compiling():
            return [stage.members]
        return batches_of(self.plan, stage.members)

    def measure(self, call: p.MethodCall) -> Mapping[str, Sum]:
        plan, on = self.plan, call.on
        found = measure(self.frame, call, self.batches(on))
        measured = [i for i in on.places if self.updates[i] is not None]
        if len(measured) < len(on.places) or not found:  # The others may have further statistics.
            nothing = torch.zeros(len(on.places), dtype=torch.float64, device=plan.device)
            for name, stat in statistics_of(plan, call, self.scalars, self.arrays).items():
                if name not in found and not stat.is_along_axes:
                    found[name] = stat, nothing
        for name, (_, parts) in found.items():
            self.add_parts(call, name, parts)
        return {name: stat for name, (stat, _) in found.items()}

    def across_ranks(self, on: p.StagePlan, collective: Collective, values: Tensor) -> Tensor:
        return collective(values, self.frame.params)

    def applied(
        self, call: p.MethodCall, members: Sequence[int], entering: Stream
    ) -> tuple[dict[int, Tensor], dict[str, Any]]:
        """The updates that some leaves go on with, and the entries of the state that change."""
        stage = call.on.stage
        results, changed = apply(self.frame, call, members)
        if stage.tree_rule:
            results = {i: WholeLeaf(self.frame, i).after_tree_rule(u) for i, u in results.items()}
        if stage.follows_missing:
            results = {i: update for i, update in results.items() if entering[i] is not None}
        return results, changed

    def apply(self, call: p.MethodCall) -> None:
        stage = call.on.stage
        for members in self.batches(call.on):
            results, changed = self.applied(call, members, self.updates)
            for i, result in results.items():
                self.updates[i] = result
            for name, entry in changed.items():
                held = self.state[stage.name]
                held[name] = {**held[name], **entry} if isinstance(entry, dict) else entry

    def leave(self, on: p.StagePlan) -> None:
        stage = on.stage
        if not stage.vouched:
            self.frame.check_use(on)
        for stored in on.stored:
            self._store(on, stored)

    def _store(self, on: p.StagePlan, stored: p.StoredScalar) -> None:
        key, home = p.Scalar(on.stage.name, stored.name, "next"), _home(self.state, on, stored)
        held = self.scalars[p.Scalar(on.stage.name, stored.name, "held")]
        if key not in self.scalars and all([home[k].device == held.device for k in stored.keys]):
            return
        value = self.scalars.get(key, held)
        if stored.per == "stage" and stored.name in on.stage.reports.values():
            value = value.clone()  # A reported hyperparameter may be the caller's own tensor.
        parts = [value] if stored.per == "stage" else value.unbind()
        for name, part in zip(stored.keys, parts, strict=True):
            home[name] = _like(part, home[name])

    def has_stepped(self, plan: p.Plan) -> bool:
        """Whether the host knows that all the gates of a plan were open."""
        gates = [name for name, on in plan.stages.items() if on.stage.opens]
        return all([all(self.frame.numbers(p.live(gate)) or [False]) for gate in gates])

    def take_metrics(self, other: DirectStep) -> None:
        """Where a gate has skipped this step, take those of one that went on past it."""
        for name, on in other.plan.stages.items():
            if not (on.on_skip.runs and on.stage.level):
                continue
            own, live = self.state.get(name, {}), self.scalars[p.live(on.stage.level)].all()
            reports = [one for one in on.stored if one.name in on.stage.only_reported]
            for key in [key for one in reports for key in one.keys]:
                value = other.state[name][key].detach()
                own[key] = torch.where(
                    moved(live, value.device), moved(own[key], value.device), value
                )

    def write_back_slots(self) -> None:
        plan = self.plan
        for local in self._local_slots:
            one, path = local.shared, plan.paths[local.shared.leaf]
            home = self.state[one.slot.stage][one.replaced.name]
            local.tensor, home[path] = (
                home[path],
                local.levels if one.fit == "cut" else local.scales,
            )
        for (stage, name), i, values in written_back(plan, self._local_slots, self.scalars):
            home = self.state[stage][name]
            home[plan.paths[i]] = sharded_like(values, home[plan.paths[i]])


def update(
    plan: p.Plan,
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    state: State,
    inputs: Mapping[str, Any],
) -> tuple[PerLeaf, State]:
    """Each leaf's update, and the next state. The arguments must have been checked."""
    grads, watching = plan.stepped(grads), for_metrics(plan)
    # The updates of a skipped step must not go on: their NaN would spoil the derivatives.
    shut = plan if watching is None else all_shut(plan)
    step = DirectStep(shut, params, grads, state, inputs, {})
    step.run()
    step.write_back_slots()
    if watching is not None and not step.has_stepped(watching):
        with torch.no_grad():
            again = DirectStep(watching, params, grads, state, inputs, {})
            again.run()
        step.take_metrics(again)
    updates = [
        None if u is None or i in plan.frozen else from_local(u, params[i])
        for i, u in enumerate(step.updates)
    ]
    return updates, step.state
