"""Arithmetic on whole trees."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, eq
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradtx.core.rules.maths import Norm
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import cast, working_dtype
from gradtx.core.tensors.resharding import whole
from gradtx.core.torch_private import foreach, is_transformed
from gradtx.core.trees.leaves import flatten_tensors, is_trainable, leaves_of, pair, with_marks

T = TypeVar("T")


_form, _requires_grad = attrgetter("shape", "dtype"), attrgetter("requires_grad")
_PLAIN = {Tensor, nn.Parameter}


def _are_alike(olds: list[Any], steps: list[Any]) -> bool:
    """Whether these are plain tensors, in pairs of one shape and dtype."""
    plain = _PLAIN.issuperset(map(type, olds + steps))
    return plain and all(map(eq, map(_form, olds), map(_form, steps)))


def _sums(olds: list[Tensor], steps: list[Tensor]) -> Sequence[Tensor]:
    """In one call, unless that would join the leaves in autograd's graph."""
    if (
        is_transformed()
        or not olds
        or (torch.is_grad_enabled() and any(map(_requires_grad, olds + steps)))
        or not _PLAIN.issuperset(map(type, olds + steps))
    ):
        return [old + step for old, step in zip(olds, steps, strict=True)]
    return foreach("add")(olds, steps)


def _fits(update: Tensor, param: Tensor) -> bool:
    return is_trainable(param) and (param.is_complex() or not update.is_complex())


def apply_updates(params: T, updates: Any) -> T:
    """A new tree of `param + update`, in each parameter's dtype. `None` leaves a leaf as it is.

    >>> gtx.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
    {'w': tensor([1.5000, 0.0000])}
    """
    if not torch.compiler.is_compiling():
        olds, spec = leaves_of(params)
        steps, other = leaves_of(updates)
        if spec == other and _are_alike(olds, steps):
            news = _sums(olds, steps)
            return spec.unflatten(map(with_marks, news, olds) if any(map(vars, olds)) else news)

    flat, spec = flatten_tensors(params, "params")
    paired = {k: u for k, u in pair(updates, flat, "updates").items() if u is not None}
    olds, steps = [flat[path] for path in paired], list(paired.values())
    for path, param, update in zip(paired, olds, steps, strict=True):
        if update.shape != param.shape or not (update.dtype == param.dtype or _fits(update, param)):
            raise ValueError(
                f"the update of {path!r} is {update.dtype} of shape {tuple(update.shape)}, but the "
                f"parameter is {param.dtype} of shape {tuple(param.shape)}"
            )
    for path, old, new in zip(paired, olds, _sums(olds, steps), strict=True):
        flat[path] = with_marks(cast(new, old.dtype), old)
    return spec.unflatten(flat.values())  # type: ignore[return-value]


def incremental_update(new_tensors: T, old_tensors: Any, step_size: float | Tensor) -> T:
    """A new tree of `step_size new + (1 - step_size) old`, as for a target network.

    Leaves that are not floats, such as counters, take their new values, as infinite weights do.
    Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.

    >>> gtx.incremental_update({"w": torch.ones(1)}, {"w": torch.zeros(1)}, 0.25)
    {'w': tensor([0.2500])}
    """
    flat, spec = flatten_tensors(new_tensors, "new_tensors")
    if not isinstance(step_size, (int, float, Tensor)):
        raise TypeError(f"step_size must be a number or a 0-d tensor; got {step_size!r}")
    for path, old in pair(old_tensors, flat, "old_tensors", "new_tensors").items():
        new = flat[path]
        if old is None or not is_trainable(new):
            continue
        if old.shape != new.shape:
            raise ValueError(
                f"{path!r} has shape {tuple(new.shape)} in new_tensors, but {tuple(old.shape)} in "
                "old_tensors"
            )
        wide = torch.promote_types(torch.promote_types(old.dtype, new.dtype), torch.float32)
        weight = moved(step_size, new.device, wide) if isinstance(step_size, Tensor) else step_size
        start, end = cast(old, wide), cast(new, wide)
        moved_on = torch.where(end.isinf(), end, start.lerp(end, weight))
        flat[path] = with_marks(cast(moved_on, new.dtype), new)
    return spec.unflatten(flat.values())  # type: ignore[return-value]


def global_norm(tree: Any, p: float = 2.0) -> Tensor:
    """The `p`-norm of all the elements of a tree. Its derivative at zeros is 0.

    It is float64 if a leaf is, and else float32. Sharded leaves count whole, so every rank must
    call it.

    >>> gtx.global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0]), "c": None})
    tensor(5.)
    """
    if not p > 0:
        raise ValueError(f"global_norm: p must be in (0, inf]; got {p!r}")
    leaves = [leaf for leaf in flatten_tensors(tree, "the tree")[0].values() if leaf is not None]
    parts = []
    for leaf in [leaf for leaf in leaves if leaf.numel()]:
        leaf = leaf.abs() if leaf.is_complex() else leaf
        norm = Norm(cast(leaf, working_dtype(leaf.dtype)), p)
        part: Any = norm.terms(None).max() if norm.by_max else norm.terms(None).sum()
        parts.append(moved(whole(part), leaves[0].device))
    if not parts:
        return torch.zeros((), dtype=torch.float32)
    stacked = torch.stack(parts)
    return norm.finish(stacked.amax() if norm.by_max else stacked.sum())
