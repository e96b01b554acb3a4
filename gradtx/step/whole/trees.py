"""Runs a rule that takes whole trees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.view import View
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import from_local, to_local, unwrapped
from gradtx.core.trees.leaves import Flat, listing
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.arguments import objects_for
from gradtx.step.checks import OverwriteGuard, fitted, needs_params
from gradtx.step.scalars import named
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.sharing import LeafUpdate


class WithoutParams(Mapping[str, Tensor]):
    """In place of the parameters, if `update` was given none. It has only their paths."""

    def __init__(self, stage: Stage, paths: list[str]) -> None:
        self._stage, self._paths = stage, paths

    def __getitem__(self, path: str) -> Tensor:
        raise needs_params(self._stage)

    def __contains__(self, path: object) -> bool:
        return path in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _tree_view(frame: Frame, on: p.StagePlan, entering: Mapping[str, WholeLeaf]) -> View:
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
        if name == "params" and not plan.has_params:
            return WithoutParams(stage, [plan.paths[i] for i in stage.members])
        if name == "params":
            return {plan.paths[i]: _whole(WholeLeaf(frame, i)) for i in stage.members}
        if name in on.tensors:
            call = p.MethodCall(on, "apply")
            return {
                path: from_local(leaf.lookup(call, name), frame.params[leaf.index])
                for path, leaf in entering.items()
            }
        scalar = named(frame.scalars, stage.name, name, p.AFTER_MEASURE)
        if scalar is None:
            return objects.get(name)
        if frame.branches_on(scalar):
            return frame.on_host(scalar)
        return moved(frame.scalars[scalar], plan.device)

    return stage.view(lookup)


def _whole(leaf: WholeLeaf) -> Tensor:
    """A parameter, or its master, in 32 bits at least. It is complex or sharded if the leaf is."""
    param = unwrapped(leaf.frame.params[leaf.index])
    if leaf.index in leaf.plan.masters:
        return from_local(leaf.param(), param)
    return param.to(torch.promote_types(param.dtype, torch.float32))


def _called(
    frame: Frame, on: p.StagePlan, grads: Flat, held: dict[str, Any], params: Flat, x: View
) -> tuple[Mapping[str, Tensor | None], Mapping[str, Any]]:
    stage, rule, guard = on.stage, on.stage.tree_rule, OverwriteGuard(on.stage, "update", None)
    assert rule is not None
    is_guarded = torch.compiler.is_dynamo_compiling() or not stage.is_built_in

    def given(what: str, entry: Any) -> Any:
        if isinstance(entry, dict):
            return {path: given(f"{what} of {path!r}", tensor) for path, tensor in entry.items()}
        return guard.given(what, entry) if is_guarded else entry

    state = {name: given(f"the state's {name!r}", entry) for name, entry in held.items()}
    # The built-in rules on examples take only the parameters' shapes.
    if frame.plan.has_params or (stage.per_example and stage.vouched):
        shown = given("the parameter", params)
    else:
        shown = WithoutParams(stage, list(params))
    result = rule.update_tree(given("the gradient", grads), state, shown, x)
    guard.check()
    return result


def apply_to_tree(
    frame: Frame, on: p.StagePlan, entering: Sequence[LeafUpdate]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    stage, rule = on.stage, on.stage.tree_rule
    if not entering or rule is None:
        return {}, {}
    leaves = {leaf.path: leaf for leaf, _ in entering}
    grads = {leaf.path: from_local(g, frame.params[leaf.index]) for leaf, g in entering}
    if stage.per_example:  # The zeros that stand for a missing gradient have no examples.
        given = frame.streams[p.Updates(stage.index)]
        grads = {path: g for path, g in grads.items() if given[leaves[path].index] is not None}
    params = {path: _whole(leaf) for path, leaf in leaves.items()}
    held = frame.state.get(stage.name, {})
    results, after = _called(frame, on, grads, held, params, _tree_view(frame, on, leaves))
    added = [name for name in after if name not in held and after[name] != {}]
    if added:
        raise ValueError(f"{rule!r}: update returned {listing(added)}, which init did not")

    updates = {}
    for leaf, entered in entering:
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
