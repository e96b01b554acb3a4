"""The state of a leaf whose rows have been pruned, added or reordered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.core.tensors.form import leaf_form
from gradtx.core.tensors.resharding import placed_like, whole
from gradtx.core.tensors.scales import as_values
from gradtx.core.tensors.storage import SCALE
from gradtx.core.trees.leaves import NAMESPACE, Leaves, nearest, paths_of
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.schema import initial_of_tree, initial_per_leaf
from gradtx.state.slots import slots_for

#: For each new row, the old one that it goes on from, or -1. With None, the leading rows stay.
Rows: TypeAlias = "Tensor | None"


class NoSuchRow(ValueError):
    """A new row is to go on from one that the old state lacks."""


def clean_rows(rows: Sequence[int] | Tensor | None, path: str, param: Tensor) -> Rows:
    """The rows of one leaf as a tensor on the CPU. A mask of the old rows to keep will do."""
    if rows is None:
        return None
    if isinstance(rows, (slice, str, set)):
        raise TypeError(f"the rows of {path!r} must be a list or tensor of numbers; got {rows!r}")
    index = torch.as_tensor(rows, device="cpu")
    index = index.nonzero().flatten() if index.dtype is torch.bool and index.ndim == 1 else index
    if index.ndim != 1 or (index.numel() and (index.is_floating_point() or index.min() < -1)):
        raise ValueError(
            f"the rows of {path!r} must be a list of old rows' numbers, with -1 for a fresh row; "
            f"got {rows!r}"
        )
    if param.shape[:1] != index.shape:
        raise ValueError(
            f"rows has {len(index)} entries, but {path!r} now has the shape {tuple(param.shape)}; "
            "give one for each new row"
        )
    return index.to(torch.int64)


def rows_by_path(rows: Any, leaves: Leaves) -> dict[str, Rows]:
    """The argument `rows` of `carry_over`: dicts that lead to leaves, or a lone leaf's rows."""
    if rows is None:
        return {}
    if not isinstance(rows, Mapping) and len(leaves) != 1:
        raise TypeError("rows must say which leaf they are for, as in rows={'embed.weight': rows}")
    tree: Any = dict(rows) if isinstance(rows, Mapping) else {leaves.paths[0]: rows}
    found: list[Any]
    found, spec = optree.tree_flatten(
        tree, lambda node: not isinstance(node, dict), none_is_leaf=True, namespace=NAMESPACE
    )
    params, cleaned = dict(zip(leaves.paths, leaves.tensors, strict=True)), {}
    for path, given in zip(paths_of(spec), found, strict=True):
        if path not in params:
            raise ValueError(
                f"rows has {path!r}, which params lack; nearest: {nearest(path, leaves.paths)}"
            )
        cleaned[path] = clean_rows(given, path, params[path])
    return cleaned


def rows_moved(old: Tensor, fresh: Tensor, axis: int, rows: Rows, path: str) -> Tensor:
    """`fresh`, overwritten along one axis with the rows of `old` that go on."""
    had = old.shape[axis]
    if rows is None:
        rows = torch.arange(min(had, fresh.shape[axis]), device="cpu")
    if len(rows) and rows.max() >= had:
        raise NoSuchRow(f"rows has {int(rows.max())}, but {path!r} had only {had} rows")
    kept = (rows >= 0).nonzero().flatten()
    old, full = whole(old), whole(fresh)
    values = old.index_select(axis, rows[kept].to(old.device)).to(full)
    full.index_copy_(axis, kept.to(full.device), values)
    return placed_like(full, fresh)


def _shape_with(route: Route, stage: Stage, name: str, i: int, rows: int) -> tuple[int, ...]:
    """The shape that a slot would have if its leaf had this many rows."""
    leaves = route.leaves
    shape = torch.Size([rows, *leaves.forms[i].shape[1:]])
    if stage.tree_rule is None:
        forms = slots_for(stage, i, leaf_form(leaves.tensors[i])._replace(shape=shape)).forms
        return forms[name][0] if name in forms else ()
    params = {leaves.paths[k]: leaves.tensors[k].detach() for k in stage.members}
    params[leaves.paths[i]] = params[leaves.paths[i]].new_zeros(shape)
    return tuple(initial_of_tree(stage.tree_rule, params)[name][leaves.paths[i]].shape)


def with_rows(
    route: Route, stage: Stage, name: str, i: int, old: Tensor, rows: Rows
) -> Tensor | None:
    """A slot's values for the leaf's new rows, or None if they cannot be told from the old ones.

    The slot's axis of rows is the one that grows with the leaf. A column statistic has none. A
    preconditioner has two, and does not survive a change of rows.
    """
    path, param = route.leaves.paths[i], route.leaves.tensors[i]
    if not param.ndim:
        return old
    first: dict[str, Any] = initial_per_leaf(
        route, stage, stage.members if stage.tree_rule else [i]
    )
    fresh, count = as_values(first[name][path], first.get(name + SCALE, {}).get(path)), len(param)
    # Fewer rows and more, because a rule may lay out its slots by which side is the longer.
    growing = set()
    for other in (count - 1 if count > 1 else 3, count + 1):
        shape = _shape_with(route, stage, name, i, other)
        if len(shape) == fresh.ndim:
            growing.add(tuple([k for k, size in enumerate(shape) if size != fresh.shape[k]]))
    if len(growing) != 1 or len(axes := growing.pop()) > 1 or old.ndim != fresh.ndim:
        return None
    if not axes:
        return old
    others = [k for k in range(old.ndim) if k != axes[0]]
    if fresh.shape[axes[0]] != count or any(old.shape[k] != fresh.shape[k] for k in others):
        return None
    return rows_moved(old, fresh, axes[0], rows, path)
