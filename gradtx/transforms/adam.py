"""Adam and its close relatives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import Hyper, Step, View, flag, hyper, is_zero, safe_sqrt
from gradtx.transforms.moments import Debiasing, averaged, averaged_square


def adam_direction(m: Tensor, v: Tensor, c1: Tensor, c2: Tensor, eps: Tensor) -> Tensor:
    """`(m / c1) / (sqrt(v / c2) + eps)`, with the corrections moved onto the scalars."""
    root = c2.sqrt()
    return m / (c1 / root) / (safe_sqrt(v) + eps * root)


def adam_step(rule: Debiasing, g: Tensor, x: View) -> Step:
    """Plain Adam's direction and next moments, for rules that take it in another basis."""
    (b1, b2), (c1, c2) = x.betas, rule.weights(x)
    m, v = averaged(x.m, g, b1), averaged_square(x.v, g, b2)
    return adam_direction(m, v, c1, c2, x.eps), {"m": m, "v": v}


def looking_ahead(m: Tensor, g: Tensor, b1: Tensor, c1: Tensor) -> Tensor:
    """Nesterov's first moment, corrected for bias. `c1` is the weight of `m`."""
    return m * (b1 / (b1 * c1 + (1 - b1))) + g * ((1 - b1) / c1)


class scale_by_adam(Debiasing):
    """Adam's direction, as in `torch.optim.Adam`.

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        u = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    With `amsgrad`, the largest `v` so far stands in the root; `max_after_correction` takes the
    largest corrected one, as Optax does. `eps_root` is added under the root. `nesterov` looks one
    step ahead with a constant `b1`, as Optax's NAdam does. Where the chain has a schedule for a
    beta, `b^t` is the product of its values so far.
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx = gtx.chain(gtx.scale_by_adam(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    _: KW_ONLY
    amsgrad: bool = flag()
    max_after_correction: bool = flag()
    eps_root: Hyper = hyper(0.0)
    nesterov: bool = flag()

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, **({"v_max": 0.0} if self.amsgrad else {})}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), (c1, c2) = x.betas, self.weights(x)
        m, v = averaged(x.m, g, b1), averaged_square(x.v, g, b2)
        slots, eps = {"m": m, "v": v}, self._eps(x, c2)
        if self.nesterov:
            m, c1 = looking_ahead(m, g, b1, c1), torch.ones_like(c1)
        if self.amsgrad:
            if self.max_after_correction:
                v, c2 = v / c2, torch.ones_like(c2)
            v = slots["v_max"] = x.v_max.maximum(v)
        if not is_zero(self.eps_root):
            v = v + x.eps_root * c2
        return adam_direction(m, v, c1, c2, eps), slots

    def _eps(self, x: View, c2: Tensor) -> Tensor:
        return x.eps


class scale_by_radam(Debiasing):
    """Rectified Adam, as in `torch.optim.RAdam`: momentum alone until `v` can be trusted.

        rho = rho_max - 2 t b2^t / (1 - b2^t),  rho_max = 2 / (1 - b2) - 1
        r = sqrt((rho - 4) (rho - 2) rho_max / ((rho_max - 4) (rho_max - 2) rho))
        u = m^ r sqrt(1 - b2^t) / (sqrt(v) + eps) if rho > threshold, else m^

    `eps_after_correction` adds `eps` to the corrected root instead, as Optax does.
    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    >>> tx = gtx.chain(gtx.scale_by_radam(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    _: KW_ONLY
    threshold: Hyper = hyper(5.0, "[4, inf)")
    eps_after_correction: bool = flag()

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), (c1, c2), t = x.betas, self.weights(x), x.count
        m, v = averaged(x.m, g, b1), averaged_square(x.v, g, b2)
        rho_max = 2 / (1 - b2) - 1
        rho = rho_max - 2 * t * b2**t / (1 - b2**t)
        trusted = rho > x.threshold
        # Where r is not used, any values do that keep it and its derivatives finite.
        rho, rho_max = torch.where(trusted, rho, 5.0), torch.where(trusted, rho_max, 5.0)
        r = ((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho)).sqrt()
        root = c2.sqrt()
        eps = x.eps * root if self.eps_after_correction else x.eps
        # Until v is trusted this is 1, without a choice for each element. v may be infinite.
        size = safe_sqrt(v).minimum(torch.where(trusted, math.inf, 0.0))
        size = size + torch.where(trusted, eps, 1.0)
        return m * (torch.where(trusted, r * root, 1.0) / c1) / size, {"m": m, "v": v}
