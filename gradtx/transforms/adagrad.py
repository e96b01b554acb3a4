"""Dividing by a root of the sum of all squared gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY

from torch import Tensor

from gradtx.kit import (
    Descent,
    Hyper,
    Rule,
    Step,
    View,
    flag,
    hyper,
    is_zero,
    safe_div,
    safe_pow,
    safe_sqrt,
)


class scale_by_rss(Rule):
    """Adagrad's direction, as in `torch.optim.Adagrad`.

        s = s + g^2,  u = g / (sqrt(s) + eps) / (1 + (t - 1) lr_decay)

    `eps_in_sqrt` moves `eps` under the root, as Optax does. Duchi et al., "Adaptive Subgradient
    Methods for Online Learning and Stochastic Optimization", 2011.

    >>> tx = gtx.chain(gtx.scale_by_rss(), gtx.scale_by_lr(1e-2))
    """

    initial_accumulator_value: Hyper = hyper(0.0)
    eps: Hyper = hyper(1e-10, group=True)
    _: KW_ONLY
    lr_decay: Hyper = hyper(0.0, group=True)
    eps_in_sqrt: bool = flag()

    counts = True
    sparse = touched_rows_only = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        first = self.initial_accumulator_value
        return {"sum": first if isinstance(first, (int, float)) else 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        # A sum that is still 0 starts when its row is first touched, whichever step that is.
        total = x.sum + x.initial_accumulator_value * (x.sum == 0) + g * g
        size = safe_sqrt(total + x.eps) if self.eps_in_sqrt else safe_sqrt(total) + x.eps
        # With an eps of 0, the rows that a sparse gradient lacks would be 0 / 0.
        u = safe_div(g, size) if is_zero(self.eps) else g / size
        return u / (1 + (x.count - 1) * x.lr_decay), {"sum": total}


class scale_by_madgrad(Descent):
    """MADGRAD: dual averaging with a cube root, and momentum. It includes the rate.

        w = (lr + eps) sqrt(t),  s = s + w g,  v = v + w g^2
        p' = momentum p + (1 - momentum) (p_0 - s / (v^(1/3) + eps))

    Defazio and Jelassi, "Adaptivity without Compromise", 2021.

    >>> tx = gtx.scale_by_madgrad(1e-2)
    """

    momentum: Hyper = hyper(0.9, "[0, 1)", group=True)
    eps: Hyper = hyper(1e-6, group=True)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        return {"s": 0.0, "v": 0.0, "origin": param}

    def keeps_exact(self, slot: str) -> bool:
        # The weights are worked out from these. `origin`, as a copy of them, is exact anyway.
        return slot != "origin"

    def apply(self, g: Tensor, x: View) -> Step:
        w = (x.lr + x.eps) * x.count.sqrt()
        s, v = x.s + w * g, x.v + w * g * g
        target = x.origin - s / (safe_pow(v, 1 / 3) + x.eps)
        return (1 - x.momentum) * (target - x.param), {"s": s, "v": v}
