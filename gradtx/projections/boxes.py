"""Sets that bound each element on its own."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradtx.kit import is_sharded, is_transformed, moved, sharded_like, working, working_dtype
from gradtx.projections.point import Point

T = TypeVar("T")


def _bounds(point: Point, given: Any, what: str) -> dict[str, Any]:
    """Each leaf's bound: a float, a tensor that broadcasts to it, or None."""
    shared = given is None or isinstance(given, (Real, Tensor))
    bounds = {path: given for path in point.leaves} if shared else point.paired(given, what)
    return {path: _bound(point, path, bound, what) for path, bound in bounds.items()}


def _bound(point: Point, path: str, bound: Any, what: str) -> Any:
    leaf, where = point.leaves[path], f"{point.name}: {what} for {path!r}"
    if bound is None:
        return None
    if isinstance(bound, Real) and not math.isnan(bound):
        return float(bound)
    if not isinstance(bound, Tensor) or bound.is_complex():
        raise TypeError(f"{where} must be a number, a real tensor or None; got {bound!r}")
    sizes = zip(bound.shape[::-1], leaf.shape[::-1], strict=False)
    if bound.ndim > leaf.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"{where} has shape {tuple(bound.shape)}, which does not broadcast to the leaf's, "
            f"{tuple(leaf.shape)}"
        )
    if is_sharded(bound) or (is_sharded(leaf) and bound.ndim):
        raise ValueError(f"{where} cannot vary within a sharded leaf; give one number for it")
    return moved(bound, leaf.device, working_dtype(leaf.dtype))


def _is_empty(lower: Any, upper: Any) -> bool:
    """Whether the bounds cross, where that can be seen without waiting for a device."""
    if lower is None or upper is None:
        return False
    tensors = [bound for bound in (lower, upper) if isinstance(bound, Tensor)]
    if not tensors:
        return bool(lower > upper)
    return not is_transformed() and tensors[0].is_cpu and bool(torch.any(lower > upper))


def _clamped(point: Point, lowers: dict[str, Any], uppers: dict[str, Any]) -> Any:
    parts = {}
    for path, leaf in point.leaves.items():
        lower, upper, x = lowers[path], uppers[path], working(leaf)
        if _is_empty(lower, upper):
            raise ValueError(
                f"{point.name}: the lower bound of {path!r} is above the upper, so the set is empty"
            )
        x = x.clamp(min=-math.inf if lower is None else lower)
        parts[path] = sharded_like(x if upper is None else x.clamp(max=upper), leaf)
    return point.tree(parts)


def projection_box(tree: T, lower: Any, upper: Any) -> T:
    """The nearest tree with `lower <= x <= upper`.

    A bound is a number, a tensor that broadcasts to the leaves, `None` for no bound, or a tree of
    those.

    >>> gtx.projection_box({"w": torch.tensor([-2.0, 0.5, 2.0])}, -1.0, {"w": 1.5})
    {'w': tensor([-1.0000,  0.5000,  1.5000])}
    """
    point = Point("projection_box", tree, sharded=True)
    new: T = _clamped(point, _bounds(point, lower, "lower"), _bounds(point, upper, "upper"))
    return new


def projection_non_negative(tree: T) -> T:
    """The nearest tree with `x >= 0`.

    >>> gtx.projection_non_negative(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    point = Point("projection_non_negative", tree, sharded=True)
    new: T = _clamped(point, _bounds(point, 0.0, "lower"), _bounds(point, None, "upper"))
    return new


def projection_hypercube(tree: T, scale: Any = 1) -> T:
    """The nearest tree with `0 <= x <= scale`. `scale` is a bound as in `projection_box`.

    >>> gtx.projection_hypercube(torch.tensor([-1.0, 2.0]))
    tensor([0., 1.])
    """
    point = Point("projection_hypercube", tree, sharded=True)
    new: T = _clamped(point, _bounds(point, 0.0, "lower"), _bounds(point, scale, "scale"))
    return new


def projection_linf_ball(tree: T, scale: Any = 1) -> T:
    """The nearest tree with `abs(x) <= scale`. `scale` is a bound as in `projection_box`.

    >>> gtx.projection_linf_ball(torch.tensor([-3.0, 0.0]), 2.0)
    tensor([-2.,  0.])
    """
    point = Point("projection_linf_ball", tree, sharded=True)
    uppers = _bounds(point, scale, "scale")
    new: T = _clamped(point, {k: None if b is None else -b for k, b in uppers.items()}, uppers)
    return new
