"""A stage's `Map`, unfused. The interpreter and the engine run it, a batch at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradtx.core.tensors.form import sharded_like
from gradtx.core.tensors.storage import SCALE, per_block
from gradtx.step import plan as p
from gradtx.step.checks import warn_of_waste
from gradtx.step.leaf import fitted
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.matrices import apply_to_matrices
from gradtx.step.whole.stacking import Busy, Results, for_each
from gradtx.step.whole.trees import apply_to_tree
from gradtx.step.whole.ways import Ways, busy_leaves, dealt, in_full_precision


def apply(
    frame: Frame, step: p.Map, members: Sequence[int]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    """The updates that a stage gives some leaves, and the entries of its state that change."""
    on, busy = step.on, busy_leaves(frame, step, members)
    if frame.is_shut(on):  # The gate has emitted zeros.
        return {leaf.index: update for leaf, update in busy}, {}
    if on.stage.tree_rule:
        return in_full_precision(frame.plan.device_types, lambda: apply_to_tree(frame, on, busy))
    return in_full_precision(frame.plan.device_types, lambda: _apply_to_each(frame, step, busy))


def _computed(step: p.Map, busy: Sequence[Busy]) -> dict[int, Results]:
    """For each leaf, what `apply` gives: the update under `None`, and slots by name."""
    on, stage, ways = step.on, step.on.stage, Ways(step, busy)

    def work(leaf: WholeLeaf, update: Tensor) -> Results:
        result, slots = leaf.computed(on, update)
        return dict([(None, result), *slots.items()])

    pairs = zip(ways.whole, for_each(step, work, ways.whole), strict=True)
    found = {leaf.index: results for (leaf, _), results in pairs}
    found.update({leaf.index: work(leaf, update) for (leaf, update), _ in ways.shards})
    for lanes, shared in ways.gathered.items():
        deal, own, hand = dealt(on, shared, lanes, to_all=False)
        for n, results in zip(own, for_each(step, work, list(own.values())), strict=True):
            for name, value in results.items():
                key = None if name is None else p.Slot(stage.name, str(name))
                what = str(name or "update")
                hand[n][key] = fitted(stage, what, own[n][0].path, value, hand[n][key])
        # Only a leaf's own rank knows which slots have changed, so they all come back.
        back = deal.returned(hand, [None, *[p.Slot(stage.name, name) for name in on.slots]])
        for n, tensors in back.items():
            found[shared[n][0].index] = {getattr(k, "name", None): t for k, t in tensors.items()}
    return found


def _apply_to_each(
    frame: Frame, step: p.Map, busy: Sequence[Busy]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    on, held = step.on, frame.state.get(step.on.stage.name, {})
    working = [(leaf, update) for leaf, update in busy if leaf.flag(on.works) is not False]
    found = (
        apply_to_matrices(on, working) if step.extent == "matrices" else _computed(step, working)
    )
    updates: dict[int, Tensor] = {}
    changed: dict[str, Any] = {}
    for leaf, entered in busy:
        if leaf.index not in found:
            updates[leaf.index] = leaf.zeros()
            continue
        results, param = found[leaf.index], frame.params[leaf.index]
        slots = leaf.kept(on, {k: v for k, v in results.items() if isinstance(k, str)})
        updates[leaf.index] = leaf.finished(on, results[None], entered)
        for name, value in slots.items():
            if name.endswith(SCALE):
                value = per_block(value)
            elif value is entered or value is param:  # The caller may go on to overwrite those.
                value = value.clone()
            changed.setdefault(name, {})[leaf.path] = sharded_like(value, held[name][leaf.path])
    if updates:
        warn_of_waste(frame.plan, on, frame.scalars, frame.names.values(), changed)
    return updates, changed
