"""Conjugate gradients. Vectors lie along the last axis, and any other axes are separate systems."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.torch_private import any_under_vmap

#: Multiplies a vector by a matrix `A`, which should be symmetric and positive definite.
Product = Callable[[Tensor], Tensor]
_MOST_CORRECTIONS = 4


class LinearSolution(NamedTuple):
    x: Tensor
    #: A direction had a curvature of zero or less.
    indefinite: Tensor
    converged: Tensor


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _or_one(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1, divisor)


def length(vector: Tensor) -> Tensor:
    """The Euclidean norm, also where the squares would overflow or underflow."""
    largest = _or_one(vector.abs().amax(-1, keepdim=True))
    return largest * torch.linalg.vector_norm(vector / largest, dim=-1, keepdim=True)


def curvature_along(product: Product, vector: Tensor) -> Tensor:
    """The Rayleigh quotient, or 0 for a zero vector."""
    unit = vector / _or_one(length(vector))
    return _dot(unit, product(unit))


def conjugate_gradients(product: Product, b: Tensor, tol: float, steps: int) -> LinearSolution:
    """Solve `A x = b` to a relative residual of `tol`."""
    size = length(b)
    b = b / _or_one(size)  # So that neither the tolerance nor underflow depends on its scale.
    x, residual, direction = torch.zeros_like(b), b, b
    square = _dot(residual, residual)
    indefinite = torch.zeros_like(square, dtype=torch.bool)

    for _ in range(steps):
        # A system that has finished, or failed, stands still while the others go on.
        active = (square > tol**2) & ~indefinite
        if not any_under_vmap(active):
            break
        unit = torch.where(active, direction / length(direction), 0)
        image = product(unit)
        curvature = _dot(unit, image)
        indefinite = indefinite | (active & (curvature <= 0))
        active = active & ~indefinite
        distance = _dot(unit, residual) / curvature
        x = torch.where(active, x + distance * unit, x)
        residual = torch.where(active, residual - distance * image, residual)
        previous, square = square, _dot(residual, residual)
        direction = residual + square / previous * direction

    return LinearSolution(x * size, indefinite, square <= tol**2)


def refined(
    solve: Callable[[Tensor], LinearSolution], product: Product, b: Tensor, accuracy: float
) -> LinearSolution:
    """Solve, then solve for the true residual, until that corrects `x` by less than `accuracy`.

    A small residual alone proves little: it can hide a large error along a flat direction, and the
    one that conjugate gradients carry along drifts from the true one.
    """
    x, indefinite, converged = solve(b)
    settled = torch.zeros_like(converged)
    for _ in range(_MOST_CORRECTIONS):
        active = converged & ~settled
        if not any_under_vmap(active):
            break
        correction = solve(torch.where(active, b - product(x), 0))
        x = x + correction.x
        indefinite, converged = indefinite | correction.indefinite, converged & correction.converged
        settled = length(correction.x) <= accuracy * length(x)
    return LinearSolution(x, indefinite, converged & settled)
