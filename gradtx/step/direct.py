"""Runs a Plan plainly: step by step, on whole leaves, out of place.

It serves `tx.update` under grad, vmap and compile. The engine is tested against it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import as_scalar
from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import moved, tensor_on
from gradtx.core.tensors.form import dense_gradient, from_local, pattern_of, sharded_like, working
from gradtx.core.torch_private import is_transformed
from gradtx.state.schema import State, copy_containers
from gradtx.step import plan as p
from gradtx.step.arguments import numbers_for, trees_for
from gradtx.step.checks import on_trial, warn_of_waste
from gradtx.step.example import probe
from gradtx.step.leaf import part_key
from gradtx.step.scalars import ScalarValues, StageScalars, held_value, per_label
from gradtx.step.whole.apply import apply
from gradtx.step.whole.batches import batches_of
from gradtx.step.whole.frame import Frame, PerLeaf
from gradtx.step.whole.reduce import reduce
from gradtx.step.whole.scales import Loan, debts_of, repaid


def _home(state: State, on: p.StagePlan, held: p.Held) -> dict[str, Tensor]:
    own = state.get(on.stage.name, {})
    return own.get(held.name, {}) if held.per == "leaf" else own


def tensors_of(state: State, on: p.StagePlan, held: p.Held) -> list[Tensor]:
    """The tensors in which a state keeps a scalar."""
    home = _home(state, on, held)
    return [home[key] for key in held.keys]


def load(plan: p.Plan, on: p.StagePlan, state: State) -> ScalarValues:
    """A stage's tallies and shared values."""
    stage, scalars = on.stage, {}
    for held in on.held:
        value = held_value(stage, held, tensors_of(state, on, held), plan.device)
        scalars[p.Scalar(stage.name, held.name, "held")] = value
    return scalars


def given(
    plan: p.Plan, on: p.StagePlan, state: State, inputs: Mapping[str, Any]
) -> dict[p.Scalar, float | Tensor]:
    """The scalars of a stage that come from Python: inputs, tensors and users' schedules."""
    stage, values = on.stage, numbers_for(on.stage, inputs)
    for name in on.called:
        value = per_label(stage, name, state.get(stage.name, {}), plan.device)
        values[p.Scalar(stage.name, name, "given")] = value
    return values


def _store(on: p.StagePlan, scalars: ScalarValues, state: State) -> None:
    for held in on.held:
        value = scalars.get(p.Scalar(on.stage.name, held.name, "next"))
        if value is None:
            continue
        home = _home(state, on, held)
        if held.per == "stage" and held.name in on.stage.reports.values():
            value = value.clone()  # A reported hyperparameter may be the caller's own tensor.
        for key, part in zip(
            held.keys, [value] if held.per == "stage" else value.unbind(), strict=True
        ):
            home[key] = _like(part, home[key])


def _like(value: Tensor, old: Tensor) -> Tensor:
    """`value`, batched and strided as `old` is, so that a compiled step need not compile again."""
    # The compiler would drop a clone or an added zero, and return a view.
    return torch.where(old == 0, value, value) if torch.compiler.is_compiling() else value


def _known(
    scalars: ScalarValues, sources: Sequence[Tensor | None], foreseen: p.Known | None
) -> p.Known:
    def known(scalar: p.Scalar) -> Sequence[float] | None:
        if is_transformed() or scalar not in scalars:
            return None
        value, numbers = scalars[scalar], None if foreseen is None else foreseen(scalar)
        if value.is_cpu and type(value) is Tensor:
            numbers = value.reshape(-1).tolist()
        if scalar.role == "flag" and numbers and not all(numbers) and torch.is_grad_enabled():
            # What a shut gate emits must stay in the graph of all that it could have depended on.
            tensors = [*scalars.values(), *[t for t in sources if t is not None]]
            return None if any([tensor.requires_grad for tensor in tensors]) else numbers
        return numbers

    return known


def _with_loans(plan: p.Plan, state: State) -> tuple[State, list[Loan]]:
    debts, loans = list(debts_of(plan, state)), []
    lent = copy_containers(state) if debts else state
    for debt in debts:
        held, path = state[debt.slot.stage], plan.paths[debt.leaf]
        loans.append(Loan(plan, debt, held[debt.slot.name][path], held[debt.scales.name][path]))
        lent[debt.slot.stage][debt.lent.name][path] = loans[-1].tensor
    return lent, loans


class _Update:
    """One pure update in progress."""

    def __init__(
        self,
        plan: p.Plan,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        state: State,
        inputs: Mapping[str, Any],
        foreseen: p.Known | None,
    ) -> None:
        self._plan, pairs = plan, list(zip(grads, params, strict=True))
        #: Each leaf's update so far, and the next state so far.
        self.updates = [None if g is None else working(dense_gradient(g, t)) for g, t in pairs]
        state, self._loans = _with_loans(plan, state)
        self.state = copy_containers(state)
        self._scalars: ScalarValues = {}
        self._stats: dict[str, Sum] = {}
        trees: dict[p.Given, dict[int, Tensor]] = {}
        for on in plan.stages.values():
            trees.update(trees_for(plan, on.stage, inputs, params, grads))
        sources = [*params, *grads, *[t for tree in trees.values() for t in tree.values()]]
        known = _known(self._scalars, sources, foreseen)
        self._frame = Frame(plan, params, state, self._scalars, inputs, known)
        self._frame.streams.update(trees.items())
        self._frame.streams[p.APPLIED] = self.updates
        if any([g is None for g in grads]):
            flags = [g is not None for g in grads]
            self._scalars[p.present("")] = tensor_on(plan.device, flags, torch.bool)
        read = [operand for on in plan.stages.values() for operand in on.operands.values()]
        if any([operand is p.STORED for operand in read]):
            self._frame.streams[p.STORED] = [
                None if g is None else pattern_of(g, t) for g, t in pairs
            ]
        self._taps = sorted({o.before for o in read if isinstance(o, p.Updates)})

    def run(self, step: p.PlanStep) -> None:
        if isinstance(step, p.Commit):
            for on in self._plan.stages.values():
                _store(on, self._scalars, self.state)
            if self._loans:
                self._repay()
        elif isinstance(step, p.Reduce):
            self._reduce(step)
        elif isinstance(step, p.Map):
            self._map(step)
        else:
            if step.action == "prepare":
                self._enter(step.on)
            stage = step.on.stage
            scalars = StageScalars(
                self._plan, step.on, self._scalars, partial(on_trial, stage, None)
            )
            scalars.run(step, self._stats, self._frame.params)
            if step.action == "derive" and stage.watches:
                warn_of_waste(self._plan, step.on, self._scalars)

    def _repay(self) -> None:
        plan = self._plan
        for loan in self._loans:
            debt, path = loan.debt, plan.paths[loan.debt.leaf]
            home = self.state[debt.slot.stage][debt.lent.name]
            loan.tensor, home[path] = home[path], loan.levels if debt.fit == "cut" else loan.scales
        for (stage, name), i, values in repaid(plan, self._loans, self._scalars):
            home = self.state[stage][name]
            home[plan.paths[i]] = sharded_like(values, home[plan.paths[i]])

    def _enter(self, on: p.StagePlan) -> None:
        """Fetch what a stage reads, and keep the updates so far if a later stage taps them."""
        plan, frame, index = self._plan, self._frame, on.stage.index
        frame.streams[p.Updates(index)] = self.updates
        while self._taps and self._taps[0] <= index:
            frame.streams[p.Updates(self._taps.pop(0))] = list(self.updates)
        self._scalars.update(load(plan, on, frame.state))
        for scalar, value in given(plan, on, frame.state, frame.inputs).items():
            tensor = value if isinstance(value, Tensor) else as_scalar(value, plan.device)
            self._scalars[scalar] = moved(tensor, plan.device)

    def _batches(self, on: p.StagePlan) -> Sequence[Sequence[int]]:
        """All results are kept anyway, so only what goes between ranks is bounded."""
        stage, forms = on.stage, self._plan.forms
        shared = stage.replicas is not None or any([forms[i].ranks > 1 for i in stage.members])
        if not shared or stage.tree_rule or torch.compiler.is_compiling():
            return [stage.members]
        return batches_of(self._plan, stage.members)

    def _reduce(self, step: p.Reduce) -> None:
        plan, on = self._plan, step.on
        found = reduce(self._frame, step, self._batches(on))
        if not found:
            nothing = torch.zeros(len(on.places), dtype=torch.float64, device=plan.device)
            stats = probe(plan, step, self._scalars).items()
            found = {name: (stat, nothing) for name, stat in stats if not stat.is_along_axes}
        self._stats = {name: stat for name, (stat, _) in found.items()}
        for name, (_, parts) in found.items():
            self._scalars[part_key(on.stage, name, self._scalars)] = parts

    def _map(self, step: p.Map) -> None:
        for members in self._batches(step.on):
            results, changed = apply(self._frame, step, members)
            for i, result in results.items():
                if self.updates[i] is not None or not step.on.stage.follows_missing:
                    self.updates[i] = result
            for name, entry in changed.items():
                held = self.state[step.on.stage.name]
                held[name] = {**held[name], **entry} if isinstance(entry, dict) else entry


def update(
    plan: p.Plan,
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    state: State,
    inputs: Mapping[str, Any],
    foreseen: p.Known | None = None,
) -> tuple[PerLeaf, State]:
    """Each leaf's update, and the next state. The arguments must have been checked.

    `foreseen` has what the host knows of scalars that are on another device.
    """
    progress = _Update(plan, params, plan.stepped(grads), state, inputs, foreseen)
    for step in plan.steps:
        progress.run(step)
    updates = [
        None if u is None or i in plan.frozen else from_local(u, params[i])
        for i, u in enumerate(progress.updates)
    ]
    return updates, progress.state
