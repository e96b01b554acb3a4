"""Measuring the next step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gradtx.core.select import Labels, assign, clean_labels
from gradtx.core.tensors.device import same_random_state
from gradtx.core.tensors.form import to_local
from gradtx.core.trees.leaves import Leaves
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.inspection.report import GRADIENT, NEXT_WEIGHTS, WEIGHTS, Inspection, NonFinite
from gradtx.inspection.sizes import Size, joined, over_ranks, size_of
from gradtx.inspection.step import Output, StepByBatches
from gradtx.routing.stage import Stage, bypassed_gates
from gradtx.state.schema import State
from gradtx.step import plan as p
from gradtx.step.skips import all_shut
from gradtx.step.whole.frame import WholeLeaf

#: A 16-bit leaf is named if more than this share of its update's elements would be lost.
_MOSTLY = 0.5


class _Key(NamedTuple):
    """What is measured of each leaf."""

    #: The "step" is the update before any rounding. For "lost" and "infinite", each such element
    #: counts as 1; "lost" has only the elements that the step should change.
    kind: Literal["output", "state", "step", "lost", "infinite"]
    stage: str = ""


class _Measurements:
    def __init__(self, plan: p.Plan) -> None:
        stages = [on.stage for on in plan.stages.values() if not on.stage.hidden]
        #: In the order of their work.
        self.places = [WEIGHTS, GRADIENT, *[stage.name for stage in stages], NEXT_WEIGHTS]
        keys = [key for at in self.places for key in (_Key("output", at), _Key("state", at))]
        keys += [_Key("step"), _Key("lost"), _Key("infinite")]
        self.sizes: dict[_Key, dict[int, Size]] = {key: {} for key in keys}
        #: Gradients by example are no step's, and their noise is yet to come.
        self._by_example = {i for stage in stages if stage.per_example for i in stage.members}

    def note_output(self, stage: Stage | None, leaf: WholeLeaf, output: Output) -> None:
        i, weights = leaf.index, leaf.stored(p.PARAM)
        if stage is not None and output.entered is not None:
            stays = output.update == 0
            for slot, values in output.state.items():
                stays &= to_local(values) == leaf.stored(p.Slot(stage.name, slot))
            self._note_lost(i, output.entered, stays, weights)
        if stage.hidden if stage is not None else i in self._by_example:
            return
        name = GRADIENT if stage is None else stage.name
        size = self.sizes[_Key("output", name)][i] = size_of(output.update)
        if stage is None or stage.role != "final":
            self.sizes[_Key("step")][i] = size
        state = [to_local(t) for t in output.state.values() if t.is_floating_point()]
        self.sizes[_Key("state", name)][i] = joined([_size_beside(t, weights) for t in state])

    def note_step(self, leaf: WholeLeaf, update: Tensor, is_added: bool) -> None:
        i, weights = leaf.index, leaf.stored(p.PARAM)
        self.sizes[_Key("output", WEIGHTS)][i] = _size_beside(leaf.param(), weights)
        self.sizes[_Key("infinite")][i] = Size(0.0, float(weights.isinf().sum()), weights.numel())
        if not is_added:
            return
        stepped = (weights + update).to(weights.dtype)
        self.sizes[_Key("output", NEXT_WEIGHTS)][i] = _size_beside(stepped, weights)
        if weights.dtype.itemsize == 2 and i not in leaf.plan.masters:
            self._note_lost(i, update, stepped == weights, weights)

    def _note_lost(self, i: int, update: Tensor, stays: Tensor, weights: Tensor) -> None:
        moving = (update != 0) & weights.isfinite()
        self.sizes[_Key("lost")][i] = Size(0.0, float((moving & stays).sum()), float(moving.sum()))

    def note_scalars(self, on: p.StagePlan, scalars: Mapping[p.Scalar, Tensor]) -> None:
        """Mark the leaves for which a stage's next tallies or shared values are not finite."""
        stage, sizes = on.stage, self.sizes.get(_Key("state", on.stage.name), {})
        for name, first in (stage.tallies | stage.own_shared).items():
            values = scalars.get(p.Scalar(stage.name, name, "next"))
            if values is None or (isinstance(first, float) and math.isinf(first)):
                continue
            finite = values.isfinite()
            if name not in stage.tallies:
                finite = finite.all().expand(len(stage.members))
            for i, is_finite in zip(stage.members, finite.tolist(), strict=True):
                if i in sizes and not is_finite:
                    sizes[i] = Size(math.inf, math.inf, 1)


def _size_beside(values: Tensor, weights: Tensor) -> Size:
    """With 0 wherever a weight is infinite, as those of a mask are meant to be."""
    if values.shape == weights.shape:
        values = torch.where(weights.isinf(), 0.0, values)
    return size_of(values.to(torch.promote_types(values.dtype, torch.float32)))


def _first_nonfinite(
    sizes: Mapping[_Key, Mapping[int, Size]], paths: Sequence[str]
) -> NonFinite | None:
    gradients = {i: size.largest for i, size in sizes[_Key("output", GRADIENT)].items()}
    for (kind, stage), own in sizes.items():
        found = [i for i, size in own.items() if not math.isfinite(size.largest)]
        if found and kind == "output":
            return NonFinite(stage, paths[found[0]])
        if found and kind == "state":  # A value that the leaves share marks them all.
            return NonFinite(stage, paths[max(found, key=lambda i: gradients.get(i, 0.0))], True)
    return None


def _held_back_by(step: StepByBatches) -> str | None:
    stages = [on.stage for on in step.plan.stages.values()]
    bypassed = bypassed_gates(stages)
    gates = [stage.name for stage in stages if stage.opens and stage.name not in bypassed]
    return next((gate for gate in gates if not step.scalars[p.live(gate)].any()), None)


def _by_row(sizes: Mapping[int, Size], rows: Mapping[int, str]) -> dict[str, Size]:
    parts: dict[str, list[Size]] = {}
    for i, size in sizes.items():
        parts.setdefault(rows[i], []).append(size)
    return {row: joined(own) for row, own in parts.items()}


def _ratio(update: Size, weights: Size) -> float:
    if not weights.squares:
        return update.squares and update.squares * math.inf
    return math.sqrt(update.squares / weights.squares)


def rows_for(by: Labels, leaves: Leaves, plan: p.Plan) -> dict[int, str]:
    """The label of each leaf that some stage has, or its path. `leaves` must be no route's."""
    stages = [on.stage for on in plan.stages.values()]
    members = sorted({i for stage in stages if not stage.hidden for i in stage.members})
    if by is None:
        return {i: plan.paths[i] for i in members}
    rows = assign(clean_labels(by, "inspect: by"), leaves, members)
    refuse_nameless(leaves.wanting_names)
    return rows


class NextStep(NamedTuple):
    """The arguments of a step, once they have been checked."""

    plan: p.Plan
    params: Sequence[Tensor]
    grads: Sequence[Tensor | None]
    state: State
    inputs: Mapping[str, Any]
    groups: p.GroupValues


@torch.no_grad()
def inspect(given: NextStep, rows: Mapping[int, str], is_added: bool = True) -> Inspection:
    """Unless the chain's result `is_added` to the weights, it goes to another optimizer."""
    plan, grads = all_shut(given.plan), given.plan.stepped(given.grads)
    step, found = StepByBatches(*given._replace(plan=plan, grads=grads)), _Measurements(plan)
    with same_random_state(given.params):
        step.run()
        for leaf, update in step.watch(found.note_output):
            found.note_step(leaf, update, is_added)
    for on in plan.stages.values():
        found.note_scalars(on, step.scalars)
    own = {key: {i: s for i, s in sizes.items() if i in rows} for key, sizes in found.sizes.items()}
    sizes = over_ranks(own, given.params)

    shown = {place: _by_row(sizes[_Key("output", place)], rows) for place in found.places[:-1]}
    shown = {place: own for place, own in shown.items() if own}
    weights = sizes[_Key("output", WEIGHTS)]
    steps = {i: size for i, size in sizes[_Key("step")].items() if is_added and i in weights}
    steps_by_row, weights_by_row = _by_row(steps, rows), _by_row(weights, rows)
    lost = {
        i: size.squares / size.elements for i, size in sizes[_Key("lost")].items() if size.elements
    }
    return Inspection(
        rms={place: {row: size.rms for row, size in own.items()} for place, own in shown.items()},
        largest={place: {row: s.largest for row, s in own.items()} for place, own in shown.items()},
        update_to_weight={row: _ratio(s, weights_by_row[row]) for row, s in steps_by_row.items()},
        total_update_to_weight=(
            _ratio(joined(steps.values()), joined(weights.values())) if is_added else None
        ),
        first_nonfinite=_first_nonfinite(sizes, plan.paths),
        infinite=[plan.paths[i] for i, size in sizes[_Key("infinite")].items() if size.squares],
        lost={plan.paths[i]: share for i, share in lost.items() if share > _MOSTLY},
        held_back_by=_held_back_by(step),
    )
