"""Adam in a subspace of the gradients, and the upkeep of a basis that is renewed now and then."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradtx.kit import (
    ANY,
    Hyper,
    Rule,
    Step,
    View,
    hyper,
    is_transformed,
    moved,
    replicas_field,
    scalar_device,
    whole,
)
from gradtx.transforms.adam import adam_step
from gradtx.transforms.moments import Debiasing


class _NoDerivative(torch.autograd.Function):
    """The identity, which raises if a derivative does reach it. `detach` would give a wrong one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, rule: str) -> Tensor:
        return matrix.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rule = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(
            f"{ctx.rule} cannot be differentiated: its matrix decomposition has no derivative "
            "where the spectrum has a repeated value, as that of a low-rank gradient does. Detach "
            "the gradients that it gets, or use a rule with none, such as muon or adam"
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _NoDerivative.backward(ctx)


def decomposed(rule: Rule, matrix: Tensor, decompose: Callable[[Tensor], Tensor]) -> Tensor:
    """`decompose(matrix)`, in float64, where it converges more surely. Refuses derivatives."""
    if matrix.requires_grad or is_transformed():
        matrix = _NoDerivative.apply(matrix, type(rule).__name__)
    # LAPACK raises on NaN, even on a step that skip_nonfinite is about to discard.
    finite = matrix.isfinite().all()
    wide = moved(torch.where(finite, matrix, 0.0), scalar_device(matrix.device), torch.float64)
    result = moved(decompose(wide), matrix.device, matrix.dtype)
    # Row-major like the first state, or a compiled step would compile again.
    return torch.where(finite, result, torch.nan).contiguous()


def when(due: Tensor, renew: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """One of two results, by a flag among the rule's `branches_on`. Only that one is computed."""
    if due.is_cpu and not is_transformed():
        return renew() if due else otherwise()
    renewed = renew()
    return torch.where(moved(due, renewed.device), renewed, otherwise())


class scale_by_galore(Debiasing):
    """Adam on each matrix's projection onto its gradient's top `rank` singular vectors.

        P = the first left singular vectors of g      (at first, then every update_proj_gap steps)
        u = scale P adam(P^T g)

    As in Optax, `P` spans the longer side, so a wide matrix is transposed first, and other leaves
    get plain Adam, without `scale`. The moments outlive each `P`, so a new vector takes the sign
    that agrees with the one it replaces. A derivative through `P` is refused. Under DDP, the
    replicas in `process_group` share the work.
    Zhao et al., "GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection", 2024.

    >>> tx = gtx.chain(gtx.scale_by_galore(rank=8), gtx.scale_by_lr(1e-3))
    """

    rank: int = whole(128)
    update_proj_gap: int = whole(200)
    scale: Hyper = hyper(1.0, ANY)
    _: KW_ONLY
    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    process_group: Any = replicas_field()

    elementwise = False
    shares_work = True
    branches_on = ("due",)

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        if param.ndim != 2 or not param.numel():
            return {"m": 0.0, "v": 0.0}
        short, long = min(param.shape), max(param.shape)
        rank = min(self.rank, short)
        moment = param.new_zeros(rank, short)
        # The basis is P^T, the order in which LAPACK returns it.
        return {"m": moment, "v": moment, "basis": param.new_zeros(rank, long)}

    def keeps_exact(self, slot: str) -> bool:
        return slot == "basis"

    def derive(self, x: View) -> dict[str, Tensor]:
        return {**super().derive(x), "due": (x.count - 1) % self.update_proj_gap == 0}

    def apply(self, g: Tensor, x: View) -> Step:
        if g.ndim != 2 or not g.numel():
            return adam_step(self, g, x)
        wide = g.shape[0] < g.shape[1]
        tall = g.T if wide else g
        basis = when(x.due, lambda: self._renewed(tall, x.basis), lambda: x.basis)
        small, slots = adam_step(self, basis @ tall, x)
        small = small * x.scale
        return small.T @ basis if wide else basis.T @ small, {**slots, "basis": basis}

    def _renewed(self, tall: Tensor, old: Tensor) -> Tensor:
        def top(matrix: Tensor) -> Any:
            return torch.linalg.svd(matrix, full_matrices=False).U.T[: len(old)]

        new = decomposed(self, tall, top)
        return torch.where((new * old).sum(1, keepdim=True) < 0, -new, new)
