"""Adam and its close relatives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import Hyper, Rule, Step, View, flag, hyper, is_zero, safe_sqrt


def debiased(moment: Tensor, beta: Tensor, count: Tensor) -> Tensor:
    """A moment that started at 0, as if it had not."""
    return moment / (1 - beta**count)


def adam_direction(m: Tensor, v: Tensor, count: Tensor, x: View) -> Tensor:
    """Plain Adam's direction from its moments, for rules that take it in another basis."""
    b1, b2 = x.betas
    return debiased(m, b1, count) / (safe_sqrt(debiased(v, b2, count)) + x.eps)


def adam_step(g: Tensor, x: View) -> Step:
    """The same from the gradient, with the next moments."""
    b1, b2 = x.betas
    m, v = x.m.lerp(g, 1 - b1), x.v.lerp(g * g, 1 - b2)
    return adam_direction(m, v, x.count, x), {"m": m, "v": v}


def looking_ahead(m: Tensor, g: Tensor, b1: Tensor, count: Tensor) -> Tensor:
    """Nesterov's first moment, corrected for bias."""
    return b1 * debiased(m, b1, count + 1) + (1 - b1) * debiased(g, b1, count)


class scale_by_adam(Rule):
    """Adam's direction, as in `torch.optim.Adam`.

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        u = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    With `amsgrad`, the largest `v` so far stands in the root; `max_after_correction` takes the
    largest corrected one, as Optax does. `eps_root` is added under the root. `nesterov` looks one
    step ahead with a constant `b1`, as Optax's NAdam does.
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

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, **({"v_max": 0.0} if self.amsgrad else {})}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), t = x.betas, x.count
        m, v = x.m.lerp(g, 1 - b1), x.v.lerp(g * g, 1 - b2)
        slots = {"m": m, "v": v}
        m_hat = looking_ahead(m, g, b1, t) if self.nesterov else m / (1 - b1**t)
        if self.amsgrad and not self.max_after_correction:
            v = slots["v_max"] = x.v_max.maximum(v)
        v_hat = v / (1 - b2**t)
        if self.amsgrad and self.max_after_correction:
            v_hat = slots["v_max"] = x.v_max.maximum(v_hat)
        if not is_zero(self.eps_root):
            v_hat = v_hat + x.eps_root
        return m_hat / (safe_sqrt(v_hat) + self._eps(x)), slots

    def _eps(self, x: View) -> Tensor:
        return x.eps


class scale_by_radam(Rule):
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

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), t = x.betas, x.count
        m, v = x.m.lerp(g, 1 - b1), x.v.lerp(g * g, 1 - b2)
        rho_max = 2 / (1 - b2) - 1
        rho = rho_max - 2 * t * b2**t / (1 - b2**t)
        trusted = rho > x.threshold
        # Where r is not used, any values do that keep it and its derivatives finite.
        rho, rho_max = torch.where(trusted, rho, 5.0), torch.where(trusted, rho_max, 5.0)
        r = ((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho)).sqrt()
        root = (1 - b2**t).sqrt()
        eps = x.eps * root if self.eps_after_correction else x.eps
        # Until v is trusted this is 1, without a choice for each element.
        size = safe_sqrt(v) * trusted.to(g.dtype) + torch.where(trusted, eps, 1.0)
        return m / (1 - b1**t) * torch.where(trusted, r * root, 1.0) / size, {"m": m, "v": v}
