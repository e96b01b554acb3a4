"""Momentum made nearly orthogonal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import ANY, Hyper, Rule, Step, View, choice, flag, hyper, safe_sqrt, whole

NS_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta base + alpha left right`, rounded to a narrow dtype only once."""
    if not isinstance(beta, Tensor):
        return torch.addmm(base, left, right, beta=beta, alpha=alpha)
    wide = torch.promote_types(base.dtype, torch.float32)  # addmm takes only plain numbers.
    return (base.to(wide) * beta + left.to(wide) @ right.to(wide) * alpha).to(base.dtype)


class scale_by_muon(Rule):
    """The direction of `torch.optim.Muon`, for matrices laid out (out, in).

        m = momentum m + (1 - momentum) g
        X = m, or with nesterov, momentum m + (1 - momentum) g
        X = X / max(|X|, eps)
        X = a X + b (X X^T) X + c (X X^T)^2 X      (ns_steps times)
        u = X sqrt(max(1, out / in)), or with "match_rms_adamw", 0.2 X sqrt(max(out, in))

    The iterations run in `ns_dtype`; `None` is float64 for a float64 leaf, else float32. In
    bfloat16 they are good to about 1%, and so are their derivatives and their agreement between
    plain, batched and compiled runs.
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    >>> tx = gtx.chain(gtx.scale_by_muon(), gtx.scale_by_lr(0.02))
    """

    momentum: Hyper = hyper(0.95, group=True)
    nesterov: bool = flag(True)
    ns_coefficients: tuple[Hyper, Hyper, Hyper] = hyper(NS_COEFFICIENTS, ANY, size=3)
    eps: Hyper = hyper(1e-7)
    ns_steps: int = whole(5, least=0)
    adjust_lr_fn: str | None = choice(None, "original", "match_rms_adamw")
    _: KW_ONLY
    ns_dtype: torch.dtype | str | None = choice(torch.bfloat16, torch.float32, torch.float64, None)

    elementwise = False

    def accept(self, path: str, param: Tensor) -> None:
        if param.ndim != 2:
            raise ValueError(
                f"scale_by_muon cannot orthogonalize {path!r}, whose shape {tuple(param.shape)} is "
                "not a matrix's; send it to another rule with muon(matrices=...) or partition()"
            )

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        if not g.numel():
            return g, {}
        m = x.m.lerp(g, 1 - x.momentum)
        direction = g.lerp(m, x.momentum) if self.nesterov else m
        rows, columns = g.shape
        # The Gram matrix is taken on the shorter side.
        if rows > columns:
            update = self._orthogonalized(direction.T, x).T.contiguous()
        else:
            update = self._orthogonalized(direction, x)
        if self.adjust_lr_fn == "match_rms_adamw":
            return update * (0.2 * max(rows, columns) ** 0.5), {"m": m}
        return update * max(1.0, rows / columns) ** 0.5, {"m": m}

    def _orthogonalized(self, matrix: Tensor, x: View) -> Tensor:
        plain = all(isinstance(value, (int, float)) for value in self.ns_coefficients)
        a, b, c = self.ns_coefficients if plain else x.ns_coefficients
        y = matrix.to(self.ns_dtype if isinstance(self.ns_dtype, torch.dtype) else matrix.dtype)
        norm = safe_sqrt(y.to(matrix.dtype).square().sum()).maximum(x.eps)
        y = y / norm.to(y.dtype)
        for _ in range(self.ns_steps):
            gram = y @ y.T
            y = _add_product(y, _add_product(gram, gram, gram, b, c), y, a, 1)
        return y.to(matrix.dtype)
