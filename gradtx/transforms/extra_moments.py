"""Rules that give Adam a further moment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradtx.kit import Hyper, Step, View, hyper
from gradtx.transforms.moments import Debiasing, averaged, averaged_square, debiased_root


class scale_by_adan(Debiasing):
    """Adan: moments of the gradient, of its change `d`, and of their look-ahead.

        m = b1 m + (1 - b1) g,  v = b2 v + (1 - b2) d,  n = b3 n + (1 - b3) (g + (1 - b2) d)^2
        u = (m^ + (1 - b2) v^) / (sqrt(n^ + eps_root) + eps)

    Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm", 2022.

    >>> tx = gtx.chain(gtx.scale_by_adan(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper, Hyper] = hyper((0.98, 0.92, 0.99), "[0, 1)", size=3, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    eps_root: Hyper = hyper(0.0)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, "n": 0.0, "last": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.0", "betas.1", "betas.2")

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2, b3), (c1, c2, c3) = x.betas, self.weights(x)
        change = torch.where(x.count == 1, 0.0, g - x.last)
        m, v = averaged(x.m, g, b1), averaged(x.v, change, b2)
        n = averaged_square(x.n, g + (1 - b2) * change, b3)
        u = (m / c1 + (1 - b2) / c2 * v) / (debiased_root(n, c3, x.eps_root) + x.eps)
        return u, {"m": m, "v": v, "n": n, "last": g}


class scale_by_ademamix(Debiasing):
    """AdEMAMix: Adam plus a slow average of the gradients.

        s = b3 s + (1 - b3) g,  u = (m^ + alpha s) / (sqrt(v^ + eps_root) + eps)

    Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", 2024.

    >>> tx = gtx.chain(gtx.scale_by_ademamix(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper, Hyper] = hyper((0.9, 0.999, 0.9999), "[0, 1)", size=3, group=True)
    alpha: Hyper = hyper(6.0)
    eps: Hyper = hyper(1e-8, group=True)
    eps_root: Hyper = hyper(0.0)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, "slow": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2, b3), (c1, c2) = x.betas, self.weights(x)
        m, v, slow = averaged(x.m, g, b1), averaged_square(x.v, g, b2), averaged(x.slow, g, b3)
        u = (m / c1 + x.alpha * slow) / (debiased_root(v, c2, x.eps_root) + x.eps)
        return u, {"m": m, "v": v, "slow": slow}


class scale_by_simplified_ademamix(Debiasing):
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

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.1",)

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), c2 = x.betas, self.weight(x, "betas.1")
        m, v = b1 * x.m + g, averaged_square(x.v, g, b2)
        u = (m + x.alpha * g) / (debiased_root(v, c2, x.eps_root) + x.eps)
        return u, {"m": m, "v": v}
