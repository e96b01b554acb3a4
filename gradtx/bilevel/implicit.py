"""`implicit`: a solver's result, differentiated by the implicit function theorem."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradtx.bilevel.conjugate_gradients import length
from gradtx.bilevel.derivative import with_derivative
from gradtx.bilevel.inverse_hessian import Tolerances
from gradtx.bilevel.solving import solve_detached
from gradtx.core.torch_private import is_differentiated, requires_grad_at_any_level
from gradtx.core.trees.leaves import detach, flatten, is_trainable, with_marks

T = TypeVar("T")


def implicit(
    loss: Callable[..., Tensor],
    solve: Callable[..., T],
    *,
    tol: float = 1e-3,
    cg_tol: float | None = None,
    cg_steps: int = 1000,
) -> Callable[..., T]:
    """A function like `solve(params, *args)`, with an implicit derivative with respect to `args`.

    `solve` minimizes `loss(params, *args)` in any way, from a detached copy of `params`. Its steps
    are not recorded. The derivative of its result `x` is `-H⁻¹ ∂²loss/∂x∂args`, where conjugate
    gradients invert the Hessian `H`. If `x` is not a minimum or they fail, backward raises, or
    under `vmap` gives NaN for that member.
    Blondel et al., "Efficient and Modular Implicit Differentiation", 2022.

    It works under autograd, `grad`, `vjp`, `jacrev` and `vmap`. torch refuses it under
    non-reentrant `checkpoint`, `is_grads_batched` and `vectorize=True`; use `jacrev` for the last
    two. `params` and `args` are any pytrees. `params` gets no gradient, so for iMAML pass the same
    weights in `args` too. Under `vmap`, a `solve` that fails on the whole batch is run again for
    each member, and then must not close over batched tensors. With its checks, backward usually
    solves three linear systems, at one Hessian-vector product a step.

    Args:
        tol: The most that a Newton step may move `x`, over its norm. `math.inf` skips this check.
        cg_tol: The relative residual at which conjugate gradients stop. By default it is 2e-5 in
            float32 and 4e-11 in float64.
        cg_steps: The most steps that they may take for one linear system.

    >>> def loss(w, decay):
    ...     return (w - 1) ** 2 + decay * w**2
    >>> fit = gtx.implicit(loss, lambda w, decay: 1 / (1 + decay))
    >>> torch.func.grad(fit, argnums=1)(torch.tensor(0.0), torch.tensor(1.0))
    tensor(-0.2500)
    """
    if not tol > 0:
        raise ValueError(f"implicit: tol must be in (0, inf]; got {tol!r}")
    if cg_tol is not None and not 0 < cg_tol < 1:
        raise ValueError(f"implicit: cg_tol must be in (0, 1); got {cg_tol!r}")
    if not isinstance(cg_steps, int) or cg_steps < 1:
        raise ValueError(f"implicit: cg_steps must be a positive integer; got {cg_steps!r}")

    @functools.wraps(solve, updated=())
    def minimize(params: Any, *args: Any) -> T:
        start = _Unknowns(detach(params), "params")
        if start.leaves:
            _refuse_hidden_inputs(loss(start.tree, *detach(args)))
        solution = _Unknowns(solve_detached(solve, params, args), "the result of solve")
        if not solution.leaves:
            raise TypeError(
                "implicit: solve must return the minimizer, as a tensor or a tree of tensors; got "
                f"a {type(solution.tree).__name__} without a floating-point element"
            )
        value = loss(solution.tree, *args)
        if not is_differentiated(value):
            return solution.tree

        def loss_at(vector: Tensor, *args: Any) -> Tensor:
            return loss(solution.from_vector(vector), *args)

        def gradient_at(vector: Tensor) -> Tensor:
            return torch.func.grad(loss_at)(vector, *args)

        point = solution.as_vector()
        start_size = length(start.as_vector()).to(point) if start.leaves else point.new_zeros(1)
        eps = max(torch.finfo(leaf.dtype).eps for leaf in solution.leaves.values())
        limits = Tolerances(tol, cg_tol, cg_steps, eps)
        return solution.from_vector(with_derivative(point, value, gradient_at, start_size, limits))

    return minimize


def _refuse_hidden_inputs(value: Tensor) -> None:
    """Check a loss of detached inputs. The solver would record its steps, or add to `.grad`."""
    if not isinstance(value, Tensor) or value.ndim:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"implicit: loss must return a 0-d tensor; got {got}")
    if requires_grad_at_any_level(value):
        raise ValueError(
            "implicit: loss uses a tensor that requires grad and is not a leaf of params or args, "
            "such as one that it closes over or a module's own weight; pass it in args to get its "
            "gradient, or else detach it"
        )


class _Unknowns:
    """The leaves of a tree that a solver can move, and their elements as one vector."""

    def __init__(self, tree: Any, what: str) -> None:
        self.tree = tree
        self._flat, self._structure = flatten(tree, what)
        self.leaves: dict[str, Tensor] = {
            path: leaf
            for path, leaf in self._flat.items()
            if isinstance(leaf, Tensor) and is_trainable(leaf) and leaf.numel()
        }
        for path, leaf in self.leaves.items():
            if leaf.dtype not in (torch.float32, torch.float64):
                where = f"{what} at {path!r}" if path else what
                raise TypeError(
                    f"implicit: {where} is {leaf.dtype}, but conjugate gradients need float32 or "
                    "float64; convert it, with view_as_real if it is complex"
                )

    def as_vector(self) -> Tensor:
        device = next(iter(self.leaves.values())).device
        return torch.cat([leaf.reshape(-1).to(device) for leaf in self.leaves.values()])

    def from_vector(self, vector: Tensor) -> Any:
        flat = dict(self._flat)
        parts = vector.split([leaf.numel() for leaf in self.leaves.values()])
        for (path, leaf), part in zip(self.leaves.items(), parts, strict=True):
            # A copy, since autograd forbids changing one of several views in place.
            flat[path] = with_marks(part.reshape(leaf.shape).to(leaf, copy=True), leaf)
        return self._structure.unflatten(flat.values())
