"""Weights that come from outside, in whatever form, paired with a chain's leaves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradtx.core.tensors.form import is_blank, is_sharded
from gradtx.core.tensors.resharding import placed_like
from gradtx.core.trees.leaves import Flat, flatten, listing, nearest
from gradtx.core.trees.names import named_tensors, unwrapped


def as_groups(weights: Any) -> list[list[Any]] | None:
    """The parameters of each group, if `weights` is torch-style groups or one flat sequence."""
    if not isinstance(weights, (list, tuple)) or hasattr(weights, "_fields") or not weights:
        return None
    if not all(isinstance(group, Mapping) and "params" in group for group in weights):
        flat = all(isinstance(item, Tensor) or _is_named(item) for item in weights)
        return [list(weights)] if flat else None
    groups = []
    for group in weights:
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        names = group.get("param_names")
        groups.append(list(zip(names, params, strict=True)) if names else params)
    return groups


def _is_named(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def read(weights: Any, what: str) -> dict[str, Any] | list[list[Tensor]]:
    """A module, state dict, tree or groups: by name where it has names, else as lists."""
    if isinstance(weights, nn.Module):
        found = {**dict(weights.named_parameters(remove_duplicate=False))}
        return {k: p.detach() for k, p in {**dict(named_tensors(weights)), **found}.items()}
    weights = list(weights) if isinstance(weights, Iterator) else weights
    if isinstance(weights, list):  # Federated servers send lists of NumPy arrays.
        weights = [torch.as_tensor(w) if hasattr(w, "__array__") else w for w in weights]
    groups = as_groups(weights)
    if groups is None:
        return flatten(dict(weights) if isinstance(weights, Mapping) else weights, what)[0]
    items = [item for group in groups for item in group]
    return dict(items) if all(map(_is_named, items)) else groups


def by_path(weights: Any, paths: Sequence[str], what: str) -> dict[str, Tensor]:
    """The tensor for each path. Entries with other names, such as buffers, are ignored."""
    found = read(weights, what)
    if isinstance(found, list):
        tensors = [tensor for group in found for tensor in group]
        found = flatten(weights, what)[0] if isinstance(weights, (list, tuple)) else {}
        if not all(isinstance(found.get(path), Tensor) for path in paths):
            if len(tensors) != len(paths):
                raise ValueError(
                    f"{what} has {len(tensors)} tensors without names, but the stage has "
                    f"{len(paths)} leaves; pass a module or a dict by name"
                )
            found = dict(zip(paths, tensors, strict=True))
    if not all(path in found for path in paths):
        bare = dict(zip(unwrapped(list(found)), found.values(), strict=True))
        pairs = zip(paths, unwrapped(paths), strict=True)
        found = {**{path: bare[name] for path, name in pairs if name in bare}, **found}
    missing = [path for path in paths if not isinstance(found.get(path), Tensor)]
    if missing and missing[0] in found:
        raise ValueError(f"{what} has no tensor for {missing[0]!r}, but {found[missing[0]]!r}")
    if missing:
        raise ValueError(
            f"{what} has no tensor for {listing(missing)}; nearest: "
            f"{nearest(missing[0], list(found))}"
        )
    return {path: found[path] for path in paths}


def copied_like(weights: Any, like: Flat, what: str) -> Flat:
    """Copies of weights in any form, each laid out like the slot with its path."""
    given = by_path(weights, list(like), what)
    return {path: _copy_as(given[path], old, f"{what} of {path!r}") for path, old in like.items()}


def _copy_as(given: Tensor, old: Tensor, what: str) -> Tensor:
    given = torch.view_as_real(given.resolve_conj()) if given.is_complex() else given
    if given.shape != old.shape:
        raise ValueError(
            f"{what} has shape {tuple(given.shape)}, but the parameter has shape {tuple(old.shape)}"
        )
    if is_sharded(given) or is_sharded(old):
        given = placed_like(given, old)
    given = given.to(old.device, old.dtype)
    # With the old strides, on which a compiled step depends.
    return given.clone() if is_blank(old) else torch.zeros_like(old) + given
