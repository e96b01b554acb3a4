"""The linear solve of an implicit gradient, and the checks that it may be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtx.bilevel.conjugate_gradients import (
    LinearSolution,
    Product,
    conjugate_gradients,
    curvature_along,
    length,
    refined,
)
from gradtx.core.torch_private import is_vmapped


@dataclass(frozen=True)
class Tolerances:
    """The options of `implicit`, and the precision of the solution's coarsest leaf."""

    tol: float
    cg_tol: float | None
    cg_steps: int
    eps: float


def inverse_hessian_product(
    vector: Tensor, point: Tensor, gradient: Tensor, start_size: Tensor, limits: Tolerances
) -> Tensor:
    """`H⁻¹ vector`, where `H` is the derivative of `gradient` by `point` in autograd's graph.

    It raises if `point` is not a minimum, or if the solve fails. In a batch it gives NaN for
    each such member instead.
    """
    may_raise = point.ndim == 1 and not is_vmapped()
    cg_tol = limits.eps ** (2 / 3) if limits.cg_tol is None else limits.cg_tol

    def product(direction: Tensor) -> Tensor:
        image = None
        if gradient.requires_grad:
            (image,) = torch.autograd.grad(
                gradient, point, direction, retain_graph=True, allow_unused=True
            )
        return torch.zeros_like(direction) if image is None else image

    def solve(b: Tensor) -> LinearSolution:
        return conjugate_gradients(product, b, cg_tol, limits.cg_steps)

    trusted = (point.isfinite() & gradient.isfinite()).all(-1, keepdim=True)
    if may_raise and not trusted:
        raise RuntimeError(
            "implicit: solve did not converge: its result, or the gradient of loss there, has a "
            "NaN or inf; lower the solver's rate, or check its inputs"
        )

    if limits.tol < math.inf:
        # A Newton step estimates the distance to the minimum. Unlike the gradient's norm, it does
        # not depend on the scale of the loss, and is not small just because the loss is flat.
        newton = solve(gradient)
        # A minimum at zero has no size of its own, so the start's sets a floor.
        distance = _relative_size(newton.x, point, limits.tol * start_size, product)
        far = distance > limits.tol
        if may_raise and far and not newton.indefinite:
            raise _stopped_early(float(distance), limits.tol)
        if may_raise and not newton.converged:
            raise _not_solved(newton, cg_tol, limits.cg_steps)
        trusted = trusted & newton.converged & ~far

    solution = refined(solve, product, vector, max(cg_tol, limits.eps ** (1 / 3)))
    # An overflow from further on is passed along, since a GradScaler waits for it.
    if may_raise and not solution.converged and vector.isfinite().all():
        raise _not_solved(solution, cg_tol, limits.cg_steps)
    return torch.where(trusted & solution.converged, solution.x, math.nan)


def _relative_size(step: Tensor, point: Tensor, floor: Tensor, product: Product) -> Tensor:
    """`|step| / |point|`, in the Euclidean norm or in the Hessian's, whichever gives more.

    The Hessian's norm does not depend on units, so small parameters cannot hide behind large ones.
    """
    along_step, along_point = curvature_along(product, step), curvature_along(product, point)
    stiffer = torch.where(along_point > 0, along_step / along_point, 1).clamp(min=1)
    return stiffer.sqrt() * length(step) / torch.maximum(length(point), floor)


def _stopped_early(distance: float, tol: float) -> RuntimeError:
    return RuntimeError(
        "implicit: solve did not converge to a stationary point of loss: a Newton step would move "
        f"its result by {distance:.2g} of its norm, and tol is {tol:g}; give solve more steps, "
        "check that it minimizes this same loss without constraints, or raise tol to accept a "
        "rougher gradient"
    )


def _not_solved(solution: LinearSolution, cg_tol: float, cg_steps: int) -> RuntimeError:
    if solution.indefinite:
        return RuntimeError(
            "implicit: conjugate gradients met zero or negative curvature, so solve did not "
            "converge to a strict minimum of loss; give solve more steps, or add an L2 or proximal "
            "term that covers every leaf"
        )
    if not solution.x.isfinite().all():
        return RuntimeError(
            "implicit: conjugate gradients did not converge, since the Hessian of loss or its "
            "inverse is not finite at the solution; smooth the loss there, or add an L2 term"
        )
    return RuntimeError(
        f"implicit: conjugate gradients did not converge with cg_steps={cg_steps} and "
        f"cg_tol={cg_tol:.2g}; raise cg_steps, use float64, or improve the loss's conditioning by "
        "rescaling or with an L2 term"
    )
