"""Measuring the next step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gradtx.core.select import Labels, assign, clean_labels
from gradtx.core.tensors.form import to_local
from gradtx.core.trees.leaves import Leaves
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.inspection.report import GRADIENT, NEXT_WEIGHTS, WEIGHTS, Inspection, NonFinite
from gradtx.inspection.sizes import Size, joined, over_ranks, size_of
from gradtx.inspection.step import Output, StepByBatches
from gradtx.routing.stage import Stage
from gradtx.state.schema import State
from gradtx.step import plan as p
from gradtx.step.skips import all_shut
from gradtx.step.whole.frame import WholeLeaf

#: A 16-bit leaf is named if more than this share of its update's elements would be lost.
_MOSTLY = 0.5


class _Key(NamedTuple):
    """What is measured of each leaf."""

    #: The "step" is the update before any rounding. Of the elements that it changes, `lost` has
    #: 1 for those that stay as they are.
    kind: Literal["output", "state", "step", "lost"]
    stage: str = ""


class _Measurements:
    def __init__(self, plan: p.Plan) -> None:
        stages = [on.stage for on in plan.stages.values() if not on.stage.hidden]
        #: In the order of their work.
        self.places = [WEIGHTS, GRADIENT, *[stage.name for stage in stages], NEXT_WEIGHTS]
        keys = [_Key(kind, place) for place in self.places for kind in ("output", "state")]  # type: ignore[arg-type]
        self.sizes: dict[_Key, dict[int, Size]] = {
            key: {} for key in [*keys, _Key("step"), _Key("lost")]
        }
        #: Gradients by example are no step's, and their noise is yet to come.
        self._by_example = {i for stage in stages if stage.per_example for i in stage.members}

    def note_output(self, stage: Stage | None, leaf: WholeLeaf, output: Output) -> None:
        i = leaf.index
        if (i in self._by_example and stage is None) or (stage is not None and stage.hidden):
            return
        name, weights = GRADIENT if stage is None else stage.name, leaf.stored(p.PARAM)
        size = self.sizes[_Key("output", name)][i] = size_of(output.update)
        if stage is None or stage.role != "final":
            self.sizes[_Key("step")][i] = size
        state = [to_local(tensor) for tensor in output.state if tensor.is_floating_point()]
        self.sizes[_Key("state", name)][i] = joined([_size_beside(t, weights) for t in state])

    def note_step(self, leaf: WholeLeaf, update: Tensor, is_added: bool) -> None:
        i, weights = leaf.index, leaf.stored(p.PARAM)
        self.sizes[_Key("output", WEIGHTS)][i] = _size_beside(leaf.param(), weights)
        if not is_added:
            return
        stepped = (weights + update).to(weights.dtype)
        self.sizes[_Key("output", NEXT_WEIGHTS)][i] = _size_beside(stepped, weights)
        if weights.dtype.itemsize == 2:
            moving = (update != 0) & weights.isfinite()
            lost = float((moving & (stepped == weights)).sum())
            self.sizes[_Key("lost")][i] = Size(0.0, lost, float(moving.sum()))


def _size_beside(values: Tensor, weights: Tensor) -> Size:
    """With 0 wherever a weight is infinite, as those of a mask are meant to be."""
    if values.shape == weights.shape:
        values = torch.where(weights.isinf(), 0.0, values)
    return size_of(values.to(torch.promote_types(values.dtype, torch.float32)))


def _first_nonfinite(
    sizes: Mapping[_Key, Mapping[int, Size]], paths: Sequence[str]
) -> NonFinite | None:
    for (kind, stage), own in sizes.items():
        for i, size in own.items():
            if kind in ("output", "state") and not math.isfinite(size.largest):
                return NonFinite(stage, paths[i], in_state=kind == "state")
    return None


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
    step.run()
    for leaf, update in step.watch(found.note_output):
        found.note_step(leaf, update, is_added)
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
    gates = [name for name, on in plan.stages.items() if on.stage.opens]
    return Inspection(
        rms={place: {row: size.rms for row, size in own.items()} for place, own in shown.items()},
        largest={place: {row: s.largest for row, s in own.items()} for place, own in shown.items()},
        update_to_weight={row: _ratio(s, weights_by_row[row]) for row, s in steps_by_row.items()},
        total_update_to_weight=(
            _ratio(joined(steps.values()), joined(weights.values())) if is_added else None
        ),
        first_nonfinite=_first_nonfinite(sizes, plan.paths),
        lost={plan.paths[i]: share for i, share in lost.items() if share > _MOSTLY},
        held_back_by=next((gate for gate in gates if not step.scalars[p.live(gate)].any()), None),
    )
