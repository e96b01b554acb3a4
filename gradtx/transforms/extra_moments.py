"""Rules that give Adam a further moment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.maths import safe_sqrt
from gradtx.core.rule import Step
from gradtx.transforms.adam import moment_weights


class scale_by_adan(Rule):
    """Adan: moments of the gradient, of its change `d`, and of their look-ahead.

        m = b1 m + (1 - b1) g,  v = b2 v + (1 - b2) d,  n = b3 n + (1 - b3) (g + (1 - b2) d)^2
        u = (m^ + (1 - b2) v^) / (sqrt(n^ + eps_root) + eps)

    Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm", 2022.

    >>> tx = gtx.chain(gtx.scale_by_adan(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper, Hyper] = hyper((0.98, 0.92, 0.99), "[0, 1)", size=3, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    eps_root: Hyper = hyper(0.0)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, "n": 0.0, "last": 0.0}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {**moment_weights(x), "first": x.count == 1}

    def apply(self, g: Tensor, x: Any) -> Step:
        change = torch.where(x.first, 0.0, g - x.last)
        m, v, ahead = x.m.lerp(g, x.w1), x.v.lerp(change, x.w2), g + change * x.w2
        n = x.n.lerp(ahead * ahead, x.w3)
        u = (m / x.c1 + v / x.c2 * x.w2) / (safe_sqrt(n / x.c3 + x.eps_root) + x.eps)
        return u, {"m": m, "v": v, "n": n, "last": g}


class scale_by_ademamix(Rule):
    """AdEMAMix: Adam plus a slow average of the gradients.

        s = b3 s + (1 - b3) g,  u = (m^ + alpha s) / (sqrt(v^ + eps_root) + eps)

    Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", 2024.

    >>> tx = gtx.chain(gtx.scale_by_ademamix(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper, Hyper] = hyper((0.9, 0.999, 0.9999), "[0, 1)", size=3, group=True)
    alpha: Hyper = hyper(6.0)
    eps: Hyper = hyper(1e-8, group=True)
    eps_root: Hyper = hyper(0.0)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, "slow": 0.0}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return moment_weights(x)

    def apply(self, g: Tensor, x: Any) -> Step:
        m, v, slow = x.m.lerp(g, x.w1), x.v.lerp(g * g, x.w2), x.slow.lerp(g, x.w3)
        u = (m / x.c1 + slow * x.alpha) / (safe_sqrt(v / x.c2 + x.eps_root) + x.eps)
        return u, {"m": m, "v": v, "slow": slow}


class scale_by_simplified_ademamix(Rule):
    """AdEMAMix with one momentum, which is a sum rather than an average.

        m = b1 m + g,  u = (m + alpha g) / (sqrt(v^ + eps_root) + eps)

    Morwani et al., "Connections between Schedule-Free Optimizers, AdEMAMix, and Accelerated SGD
    Variants", 2025.

    >>> tx = gtx.chain(gtx.scale_by_simplified_ademamix(), gtx.scale_by_lr(1e-5))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.99, 0.95), "[0, 1)", size=2, group=True)
    alpha: Hyper = hyper(0.0)
    eps: Hyper = hyper(1e-8, group=True)
    eps_root: Hyper = hyper(0.0)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return moment_weights(x)

    def apply(self, g: Tensor, x: Any) -> Step:
        m, v = g + x.m * x.betas[0], x.v.lerp(g * g, x.w2)
        return (m + g * x.alpha) / (safe_sqrt(v / x.c2 + x.eps_root) + x.eps), {"m": m, "v": v}
