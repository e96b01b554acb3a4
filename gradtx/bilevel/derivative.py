"""Gives a minimizer its derivative in autograd's graph.

At a minimum `x`, the loss's gradient `g(x, args)` is zero whatever `args` are. So `dx = -H⁻¹ dg`,
where `H` is the Hessian and `dg` is the change that `args` alone make. Backward therefore hands
`-H⁻¹ cotangent` to `g`, and autograd takes it from there to `args`.

Products with `H` come from the graph of that same `g`. Backward never calls the loss, whose closure
may have changed by then, or may hold tensors of a `vmap` that has ended.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradtx.bilevel.inverse_hessian import Tolerances, inverse_hessian_product


def with_derivative(
    point: Tensor,
    value: Tensor,
    gradient_at: Callable[[Tensor], Tensor],
    start_size: Tensor,
    limits: Tolerances,
) -> Tensor:
    """`point`, a detached vector at which a loss has the `value`, with its implicit derivative."""
    point = _Tracked.apply(point, value, start_size)
    return _Minimizer.apply(point, gradient_at(point), start_size, limits)


def _batch_first(tensor: Tensor, axis: int | None, members: int) -> Tensor:
    return tensor.expand(members, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


class _ReverseOnly(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "implicit has no forward-mode derivative, as jvp, jacfwd and hessian need; use grad, "
            "vjp or jacrev, or differentiate through solve itself"
        )


class _Tracked(_ReverseOnly):
    """A copy of `point` that is tracked and batched by every transform that the `others` are.

    It stands for `requires_grad_()`, which torch.func forbids.
    """

    @staticmethod
    def forward(point: Tensor, *others: Tensor) -> Tensor:
        return point.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, None, None]:
        return None, None, None

    @staticmethod
    def vmap(info: Any, axes: Any, point: Tensor, *others: Tensor) -> tuple[Tensor, int]:
        return _Tracked.apply(_batch_first(point, axes[0], info.batch_size), *others), 0


class _Minimizer(_ReverseOnly):
    """A copy of `point`, whose cotangent goes through the inverse Hessian to `gradient`."""

    @staticmethod
    def forward(point: Tensor, gradient: Tensor, start_size: Tensor, limits: Tolerances) -> Tensor:
        return point.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.limits = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, Tensor, None, None]:
        (cotangent,), (point, gradient, start_size) = cotangents, ctx.saved_tensors
        with torch.no_grad():
            solved = inverse_hessian_product(cotangent, point, gradient, start_size, ctx.limits)
        return None, _FirstOrderOnly.apply(-solved, cotangent, point), None, None

    @staticmethod
    def vmap(
        info: Any,
        axes: Any,
        point: Tensor,
        gradient: Tensor,
        start_size: Tensor,
        limits: Tolerances,
    ) -> tuple[Tensor, int]:
        # `point` must stay the very tensor in the graph of `gradient`. Its batch is already first.
        gradient = _batch_first(gradient, axes[1], info.batch_size)
        start_size = _batch_first(start_size, axes[2], info.batch_size)
        return _Minimizer.apply(point, gradient, start_size, limits), 0


class _FirstOrderOnly(_ReverseOnly):
    """A copy of `result` that raises if it is differentiated by way of its `sources`.

    torch's `once_differentiable` would give zeros under torch.func.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> NoReturn:
        raise NotImplementedError(
            "implicit has no second derivative; detach the first one, or differentiate through "
            "solve itself"
        )
