"""Calling a rule's `apply` on a batch of leaves, and keeping what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradtx.core.tensors.form import sharded_like
from gradtx.core.tensors.storage import SCALE, per_block
from gradtx.step import plan as p
from gradtx.step.checks import fitted
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.matrices import apply_to_matrices
from gradtx.step.whole.sharing import ByPlacement, LeafUpdate, gather, in_full_precision, leaves_for
from gradtx.step.whole.stacking import Outputs, for_each
from gradtx.step.whole.trees import apply_to_tree


def apply(
    frame: Frame, call: p.MethodCall, members: Sequence[int]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    """The updates that a stage gives some leaves, and the entries of its state that change."""
    on, entering = call.on, leaves_for(frame, call, members)
    if frame.is_shut(on):  # Those are zeros.
        return {leaf.index: update for leaf, update in entering}, {}
    if on.stage.tree_rule:
        return in_full_precision(
            frame.plan.device_types, lambda: apply_to_tree(frame, on, entering)
        )
    return in_full_precision(frame.plan.device_types, lambda: _apply_to_each(frame, call, entering))


def _computed(call: p.MethodCall, entering: Sequence[LeafUpdate]) -> dict[int, Outputs]:
    """For each leaf, what `apply` gives: the update under `None`, and slots by name."""
    on, stage, placed = call.on, call.on.stage, ByPlacement(call, entering)

    def work(leaf: WholeLeaf, update: Tensor) -> Outputs:
        result, slots = leaf.applied(on, update)
        return dict([(None, result), *slots.items()])

    pairs = zip(placed.whole, for_each(call, work, placed.whole), strict=True)
    found = {leaf.index: results for (leaf, _), results in pairs}
    found.update({leaf.index: work(leaf, update) for (leaf, update), _ in placed.shards})
    for dims, shared in placed.gathered.items():
        exchange, own, gathered = gather(on, shared, dims, to_all=False)
        for n, results in zip(own, for_each(call, work, list(own.values())), strict=True):
            for name, value in results.items():
                key = None if name is None else p.Slot(stage.name, str(name))
                what = str(name or "update")
                gathered[n][key] = fitted(stage, what, own[n][0].path, value, gathered[n][key])
        # Only a leaf's own rank knows which slots have changed, so they all come back.
        back = exchange.returned(gathered, [None, *[p.Slot(stage.name, name) for name in on.slots]])
        for n, tensors in back.items():
            found[shared[n][0].index] = {getattr(k, "name", None): t for k, t in tensors.items()}
    return found


def _apply_to_each(
    frame: Frame, call: p.MethodCall, entering: Sequence[LeafUpdate]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    on, held = call.on, frame.state.get(call.on.stage.name, {})
    working = [(leaf, u) for leaf, u in entering if leaf.flag(on.computes(leaf.index)) is not False]
    found = apply_to_matrices(on, working) if call.on_matrices else _computed(call, working)
    updates: dict[int, Tensor] = {}
    changed: dict[str, Any] = {}
    for leaf, entered in entering:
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
    frame.applied.setdefault(on.stage.name, set()).update(found)
    frame.written.setdefault(on.stage.name, set()).update(changed)
    return updates, changed
