"""Runs a rule that takes whole trees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.view import View
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import from_local, to_local
from gradtx.core.trees.leaves import listing
from gradtx.step import plan as p
from gradtx.step.arguments import objects_for
from gradtx.step.leaf import fitted
from gradtx.step.scalars import named
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.stacking import Busy


def _tree_view(frame: Frame, on: p.StagePlan, busy: Mapping[str, WholeLeaf]) -> View:
    """The `x` of `update_tree`. What has a tensor for each leaf is a flat dict there."""
    stage, plan = on.stage, frame.plan
    objects = objects_for(plan, stage, frame.inputs)

    def lookup(name: str) -> Any:
        if name == "inputs":
            return objects
        if name == "pure":
            return frame.pure
        if name == "paths":
            return [plan.paths[i] for i in stage.members]
        if name == "params":
            return {plan.paths[i]: _whole(WholeLeaf(frame, i)) for i in stage.members}
        if name in on.operands:
            return {
                path: from_local(getattr(leaf.view(on), name), frame.params[leaf.index])
                for path, leaf in busy.items()
            }
        scalar = named(frame.scalars, stage.name, name, p.AFTER_MEASURE)
        if scalar is None:
            return objects.get(name)
        return frame.on_host(scalar) if frame.branches_on(scalar) else frame.scalars[scalar]

    return stage.view(lookup)


def _whole(leaf: WholeLeaf) -> Tensor:
    """A parameter, or its master, in 32 bits at least. It is complex or sharded if the leaf is."""
    param = leaf.frame.params[leaf.index]
    if leaf.index in leaf.plan.masters:
        return from_local(leaf.param(), param)
    return param.to(torch.promote_types(param.dtype, torch.float32))


def apply_to_tree(
    frame: Frame, on: p.StagePlan, busy: Sequence[Busy]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    stage, rule = on.stage, on.stage.tree_rule
    if not busy or rule is None:
        return {}, {}
    leaves = {leaf.path: leaf for leaf, _ in busy}
    grads = {leaf.path: from_local(g, frame.params[leaf.index]) for leaf, g in busy}
    if stage.per_example:  # The zeros that stand for a missing gradient have no examples.
        given = frame.streams[p.Updates(stage.index)]
        grads = {path: g for path, g in grads.items() if given[leaves[path].index] is not None}
    params = {path: _whole(leaf) for path, leaf in leaves.items()}
    held = frame.state.get(stage.name, {})
    state = {name: dict(e) if isinstance(e, dict) else e for name, e in held.items()}
    results, after = rule.update_tree(grads, state, params, _tree_view(frame, on, leaves))
    added = [name for name in after if name not in held and after[name] != {}]
    if added:
        raise ValueError(f"{rule!r}: update returned {listing(added)}, which init did not")

    updates = {}
    for leaf, entered in busy:
        like = params[leaf.path] if stage.per_example else entered
        result = results.get(leaf.path, "nothing")
        if result is None:
            result = leaf.zeros()
        updates[leaf.index] = leaf.finished(
            on, to_local(result) if isinstance(result, Tensor) else result, like
        )

    gate = p.live(stage.level)  # If the host knows it, it is open.
    live = frame.scalars.get(gate) if stage.level and frame.numbers(gate) is None else None
    changed: dict[str, Any] = {}
    for name in [name for name in held if name in after and name not in stage.shared]:
        entry = held[name]
        if not isinstance(entry, dict):
            value = fitted(stage, name, None, after[name], entry)
            if live is not None:
                value = torch.where(moved(live, entry.device), value, entry)
            changed[name] = value
            continue
        changed[name] = {}
        for path in [path for path in entry if path in leaves]:
            value = fitted(stage, name, path, after[name].get(path), entry[path])
            value = value.clone() if value is grads.get(path) or value is params[path] else value
            changed[name][path] = leaves[path].gated(on.works, value, entry[path])
    return updates, changed
