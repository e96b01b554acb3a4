"""The simplex, and the balls and spheres of a norm over all the elements of a tree."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from gradtx.kit import from_local, moved, safe_div, safe_sqrt, scalar_device, working
from gradtx.projections.point import Point

T = TypeVar("T")


def _onto_simplex(x: Tensor, total: Tensor) -> Tensor:
    """`max(x - level, 0)`, at the level where that sums to `total`."""
    if not x.numel():
        return x
    # The result ignores a common shift, and a large one would round `total` away.
    x = x - x.detach().amax()
    # Sorting only finds which elements stay. Derivatives come from the closed form on those.
    ordered = x.detach().sort(descending=True).values
    counts = torch.arange(1, len(x) + 1, dtype=x.dtype, device=x.device)
    dropped = (x <= ((ordered.cumsum(0) - total.detach()) / counts).amax()) & (x < 0)
    level = (torch.where(dropped, 0.0, x).sum() - total) / (~dropped).sum()
    return torch.where(dropped, 0.0, x - level).clamp(min=0)


def _onto_l1_sphere(x: Tensor, radius: Tensor) -> Tensor:
    # A 0 counts as positive: from inside the sphere it has to grow with the rest.
    size = _onto_simplex(torch.where(x < 0, -x, x), radius)
    return torch.where(x < 0, -size, size)


def _l2_norm(point: Point) -> Tensor:
    squares = torch.zeros((), dtype=torch.float64, device=point.device)
    for leaf in point.leaves.values():
        wide = moved(working(leaf), scalar_device(leaf.device), torch.float64)
        squares = squares + moved(wide.square().sum(), point.device)
    return safe_sqrt(squares)


def _scaled(point: Point, factor: Tensor) -> dict[str, Tensor]:
    parts = {}
    for path, leaf in point.leaves.items():
        x = working(leaf)
        parts[path] = from_local(x * moved(factor, x.device, x.dtype), leaf)
    return parts


def projection_simplex(tree: T, scale: float | Tensor = 1) -> T:
    """The nearest tree with `x >= 0` whose elements, over all leaves, sum to `scale`.

    Duchi et al., "Efficient Projections onto the l1-Ball for Learning in High Dimensions", 2008.

    >>> gtx.projection_simplex(torch.tensor([1.0, 0.5, -1.0]))
    tensor([0.7500, 0.2500, 0.0000])
    """
    point = Point("projection_simplex", tree)
    total = point.number(scale, "scale", "[0, inf)")
    new: T = point.from_vector(_onto_simplex(point.vector(), total))
    return new


def projection_l1_sphere(tree: T, scale: float | Tensor = 1) -> T:
    """The nearest tree whose absolute values sum to `scale`. A 0 that must move becomes positive.

    >>> gtx.projection_l1_sphere(torch.tensor([-0.5, 0.0]))
    tensor([-0.7500,  0.2500])
    """
    point = Point("projection_l1_sphere", tree)
    radius = point.number(scale, "scale", "[0, inf)")
    new: T = point.from_vector(_onto_l1_sphere(point.vector(), radius))
    return new


def projection_l1_ball(tree: T, scale: float | Tensor = 1) -> T:
    """The nearest tree whose absolute values sum to `scale` or less.

    >>> gtx.projection_l1_ball(torch.tensor([-1.0, 0.5, 0.125]))
    tensor([-0.7500,  0.2500,  0.0000])
    """
    point = Point("projection_l1_ball", tree)
    x, radius = point.vector(), point.number(scale, "scale", "[0, inf]")
    inside = x.abs().sum() <= radius
    shrunk = _onto_l1_sphere(x, torch.where(inside, 0.0, radius))
    new: T = point.from_vector(torch.where(inside, x, shrunk))
    return new


def projection_l2_sphere(tree: T, scale: float | Tensor = 1) -> T:
    """The nearest tree whose 2-norm, over all leaves, is `scale`.

    The whole sphere is equally near to zeros; they go to the point whose elements are all equal.

    >>> gtx.projection_l2_sphere(torch.tensor([0.3, 0.4]))
    tensor([0.6000, 0.8000])
    """
    point = Point("projection_l2_sphere", tree, complex_=True)
    norm, radius = _l2_norm(point), point.number(scale, "scale", "[0, inf)")
    even = torch.where(norm == 0, radius * max(point.size, 1) ** -0.5, 0.0)
    parts = _scaled(point, safe_div(radius, norm))
    new: T = point.tree({path: x + moved(even, x.device, x.dtype) for path, x in parts.items()})
    return new


def projection_l2_ball(tree: T, scale: float | Tensor = 1) -> T:
    """The nearest tree whose 2-norm, over all leaves, is `scale` or less.

    >>> gtx.projection_l2_ball([torch.tensor(3.0), torch.tensor(4.0)])
    [tensor(0.6000), tensor(0.8000)]
    """
    point = Point("projection_l2_ball", tree, complex_=True)
    norm, radius = _l2_norm(point), point.number(scale, "scale", "[0, inf]")
    inside = norm <= radius
    factor = torch.where(inside, 1.0, radius) / torch.where(inside, 1.0, norm)
    new: T = point.tree(_scaled(point, factor))
    return new
