"""Momentum made nearly orthogonal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    ANY,
    Hyper,
    MatrixRule,
    Step,
    View,
    choice,
    flag,
    hyper,
    is_transformed,
    safe_div,
    safe_sqrt,
    whole,
)

NS_COEFFICIENTS = (3.4445, -4.775, 2.0315)
#: The best quintic for each iteration, for singular values from 0.001 to 1. The last one repeats.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
#: Polar Express divides by this, so that no rounding takes a singular value out of range.
_MARGIN = 1.01
#: With only AVX2, torch multiplies bfloat16 matrices up to 60 times slower than float32 ones.
_SLOW_BFLOAT16 = torch.backends.cpu.get_cpu_capability() != "AVX512"


def _polar_express(step: int) -> tuple[float, float, float]:
    if step >= len(_POLAR_EXPRESS) - 1:
        return _POLAR_EXPRESS[-1]
    a, b, c = _POLAR_EXPRESS[step]
    return a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5


def _factor(batch: Tensor) -> Tensor:
    """Matrices in the dtype that is quickest to multiply. Either way the sums are float32.

    Their order may differ, so small matrices are left to get the very bits of torch's Muon.
    """
    slow = _SLOW_BFLOAT16 and batch.is_cpu and batch.dtype is torch.bfloat16
    return batch.float() if slow and min(batch.shape[1:]) >= 64 else batch


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta base + alpha left right`, rounded to a narrow dtype only once."""
    dtype = base.dtype
    if isinstance(beta, Tensor):  # baddbmm takes only plain numbers.
        wide = torch.promote_types(dtype, torch.float32)
        return (base.to(wide) * beta + left.to(wide) @ right.to(wide) * alpha).to(dtype)
    base, left, right = _factor(base), _factor(left), _factor(right)
    if base.shape[0] == 1:  # A plain product is quicker than a batch of one.
        return torch.addmm(base[0], left[0], right[0], beta=beta, alpha=alpha)[None].to(dtype)
    return torch.baddbmm(base, left, right, beta=beta, alpha=alpha).to(dtype)


def _gram(batch: Tensor) -> Tensor:
    y = _factor(batch)
    return ((y[0] @ y[0].T)[None] if y.shape[0] == 1 else y @ y.mT).to(batch.dtype)


def _norms(batch: Tensor, dtype: torch.dtype) -> Tensor:
    if batch.requires_grad or is_transformed():  # torch's has no second derivative at 0.
        return safe_sqrt(batch.to(dtype).square().sum((1, 2), keepdim=True))
    return torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).to(dtype)


class scale_by_muon(MatrixRule):
    """The direction of `torch.optim.Muon`, for matrices laid out (out, in).

        m = momentum m + (1 - momentum) g
        X = m, or with nesterov, momentum m + (1 - momentum) g
        X = X / max(|X|, eps)
        X = a X + b (X X^T) X + c (X X^T)^2 X      (ns_steps times)
        u = X sqrt(max(1, out / in)), or with "match_rms_adamw", 0.2 X sqrt(max(out, in))

    `stacked`, `flattened` and `split` say how leaves are read as matrices, and `process_group`
    shares the work under DDP: see `MatrixRule`. Each matrix is scaled by its own shape.

    The iterations run in `ns_dtype`; `None` is float64 for a float64 leaf, else float32. In
    bfloat16 they are good to about 1%, and so are their derivatives and their agreement between
    plain, batched and compiled runs.
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    `ns_coefficients="polar_express"` takes other `(a, b, c)` at each iteration, which converge:
    Amsel et al., "The Polar Express: Optimal Matrix Sign Methods", 2025.

    >>> tx = gtx.chain(gtx.scale_by_muon(), gtx.scale_by_lr(0.02))
    """

    momentum: Hyper = hyper(0.95, group=True)
    nesterov: bool = flag(True)
    ns_coefficients: tuple[Hyper, Hyper, Hyper] | str = hyper(
        NS_COEFFICIENTS, ANY, size=3, words=("polar_express",)
    )
    eps: Hyper = hyper(1e-7)
    ns_steps: int = whole(5, least=0)
    adjust_lr_fn: str | None = choice(None, "original", "match_rms_adamw")
    _: KW_ONLY
    ns_dtype: torch.dtype | str | None = choice(torch.bfloat16, torch.float32, torch.float64, None)

    def accept(self, path: str, param: Tensor) -> None:
        if param.ndim < 2:
            raise ValueError(
                f"{type(self).__name__} cannot orthogonalize {path!r}, whose shape "
                f"{tuple(param.shape)} is not a matrix's; send it to another rule with "
                "muon(matrices=...) or partition()"
            )
        if self._does_all_in_apply() and (param.ndim > 2 or self.split):
            raise ValueError(
                f"{type(self).__name__} overrides apply, which takes {path!r} as one plain matrix; "
                "for other layouts, override apply_to_matrices too"
            )

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        m = x.m.lerp(g, 1 - x.momentum)
        update = g.lerp(m, x.momentum) if self.nesterov else m
        if self._does_all_in_apply() and g.numel():
            update = self._direction(update.to(self._iterations_dtype() or g.dtype)[None], x)[0]
        return update, {"m": m}

    def apply_to_matrices(self, batch: Tensor, x: View) -> Step:
        return batch if self._does_all_in_apply() else self._direction(batch, x), {}

    def batch_dtype(self) -> torch.dtype | None:
        return None if self._does_all_in_apply() else self._iterations_dtype()

    def _does_all_in_apply(self) -> bool:
        """A subclass that overrides only `apply` expects the finished direction of `super()`."""
        own, base = type(self), scale_by_muon
        return own.apply is not base.apply and own.apply_to_matrices is base.apply_to_matrices

    def _iterations_dtype(self) -> torch.dtype | None:
        return self.ns_dtype if isinstance(self.ns_dtype, torch.dtype) else None

    def _direction(self, batch: Tensor, x: View) -> Tensor:
        (_, rows, columns), update = batch.shape, self._orthogonalized(batch, x)
        if self.adjust_lr_fn == "match_rms_adamw":
            return update.mul_(0.2 * max(rows, columns) ** 0.5)
        return update.mul_((rows / columns) ** 0.5) if rows > columns else update

    def _coefficients(self, step: int, x: View) -> tuple[Any, ...]:
        if isinstance(self.ns_coefficients, str):
            return _polar_express(step)
        plain = all(type(value) in (int, float) for value in self.ns_coefficients)
        return self.ns_coefficients if plain else x.ns_coefficients

    def _orthogonalized(self, batch: Tensor, x: View) -> Tensor:
        """A new tensor, in the dtype of the arithmetic, which is that of the scalars."""
        norms, express = _norms(batch, x.eps.dtype), isinstance(self.ns_coefficients, str)
        y = batch / (norms * _MARGIN + x.eps if express else norms.maximum(x.eps)).to(batch.dtype)
        tall = batch.shape[1] > batch.shape[2]  # The Gram matrix is taken on the shorter side.
        for step in range(self.ns_steps):
            (a, b, c), gram = self._coefficients(step, x), _gram(y.mT if tall else y)
            terms = _add_product(gram, gram, gram, b, c)
            y = _add_product(y, y, terms, a, 1) if tall else _add_product(y, terms, y, a, 1)
        return y.to(x.eps.dtype)


class scale_by_normuon(scale_by_muon):
    """Muon, whose rows are then evened out by a second moment for each. `X` is `scale_by_muon`'s.

        v = beta2 v + (1 - beta2) mean(X^2 over each row)
        Y = X / (sqrt(v) + row_eps)
        u = 0.2 Y / rms(Y)

    So AdamW's rate suits it. With `adjust_lr_fn="original"`, `u` has the norm of Muon's instead.
    Li et al., "NorMuon: Making Muon more efficient and scalable", 2025.

    >>> tx = gtx.chain(gtx.scale_by_normuon(), gtx.scale_by_lr(1e-3))
    """

    _: KW_ONLY
    beta2: Hyper = hyper(0.95, "[0, 1)")
    row_eps: Hyper = hyper(1e-10)

    def row_slots(self) -> Mapping[str, float]:
        return {"v": 0.0}

    def apply_to_matrices(self, batch: Tensor, x: View) -> Step:
        (_, rows, columns), update = batch.shape, self._orthogonalized(batch, x)
        squares = update.square().mean(2, keepdim=True)
        v = x.v.lerp(squares, 1 - x.beta2)
        factors = safe_div(torch.ones_like(v), safe_sqrt(v) + x.row_eps)
        rms = safe_sqrt((squares * factors * factors).mean(1, keepdim=True))
        target = torch.full_like(rms, 0.2)
        if self.adjust_lr_fn == "original":
            target = safe_sqrt(squares.mean(1, keepdim=True)) * max(1.0, rows / columns) ** 0.5
        return update * (factors * safe_div(target, rms)), {"v": v}
