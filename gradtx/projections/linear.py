"""Sets given by an inner product with a tree `a`: a line, a hyperplane and a halfspace."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradtx.kit import ANY, is_sharded, safe_div
from gradtx.projections.point import Point

T = TypeVar("T")


def _direction(point: Point, a: Any) -> Tensor:
    parts = point.paired(a, "a")
    for path, part in parts.items():
        shape = tuple(point.leaves[path].shape)
        if not isinstance(part, Tensor) or part.shape != shape:
            got = f"shape {tuple(part.shape)}" if isinstance(part, Tensor) else repr(part)
            raise ValueError(
                f"{point.name}: a for {path!r} must be a tensor of shape {shape}; got {got}"
            )
        if part.is_complex() or is_sharded(part):
            raise ValueError(
                f"{point.name}: a for {path!r} cannot be complex or sharded; pass a whole real one"
            )
    return point.vector(parts)


def _moved(x: Tensor, a: Tensor, gap: Tensor) -> Tensor:
    """`x` moved along `a` until its inner product with `a` has grown by `gap`."""
    square = (a * a).sum()
    empty = (square == 0) & (gap != 0)
    return x + a * torch.where(empty, math.nan, safe_div(gap, square))


def projection_vector(x: T, a: Any) -> T:
    """The nearest multiple of the tree `a`: `a * <x, a> / <a, a>`, or zeros if `a` is zeros.

    >>> gtx.projection_vector(torch.tensor([3.0, 1.0]), torch.ones(2))
    tensor([2., 2.])
    """
    point = Point("projection_vector", x)
    along = _direction(point, a)
    factor = safe_div((point.vector() * along).sum(), (along * along).sum())
    new: T = point.from_vector(along * factor)
    return new


def projection_hyperplane(x: T, a: Any, b: float | Tensor) -> T:
    """The nearest tree `y` with `<a, y> = b`. NaN if there is none: `a` is zeros and `b` is not.

    >>> gtx.projection_hyperplane(torch.tensor([3.0, 1.0]), torch.ones(2), 0.0)
    tensor([ 1., -1.])
    """
    point = Point("projection_hyperplane", x)
    start, normal = point.vector(), _direction(point, a)
    gap = point.number(b, "b", ANY) - (start * normal).sum()
    new: T = point.from_vector(_moved(start, normal, gap))
    return new


def projection_halfspace(x: T, a: Any, b: float | Tensor) -> T:
    """The nearest tree `y` with `<a, y> <= b`. NaN if there is none: `a` is zeros and `b < 0`.

    >>> gtx.projection_halfspace(torch.tensor([3.0, 1.0]), torch.ones(2), 2.0)
    tensor([2., 0.])
    """
    point = Point("projection_halfspace", x)
    start, normal = point.vector(), _direction(point, a)
    gap = point.number(b, "b", "(-inf, inf]") - (start * normal).sum()
    new: T = point.from_vector(_moved(start, normal, gap.clamp(max=0)))
    return new
