"""Dividing by a running root of the squared gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.core.hyper import Hyper, flag, hyper, is_zero
from gradtx.core.maths import safe_sqrt
from gradtx.core.rule import Step


class scale_by_rms(Rule):
    """RMSprop's direction, as in `torch.optim.RMSprop`.

        v = alpha v + (1 - alpha) g^2
        u = g / (sqrt(v) + eps)

    `centered` takes the square of the mean gradient off `v`. `eps_in_sqrt` moves `eps` under the
    root, as Optax does, whose `bias_correction` and `initial_scale` (of `v`) are here too.
    Tieleman and Hinton, "Neural Networks for Machine Learning", 6.5, 2012.

    >>> tx = gtx.chain(gtx.scale_by_rms(0.9), gtx.scale_by_lr(1e-3))
    """

    alpha: Hyper = hyper(0.99, "[0, 1]", group=True)
    eps: Hyper = hyper(1e-8, group=True)
    _: KW_ONLY
    centered: bool = flag()
    eps_in_sqrt: bool = flag()
    bias_correction: bool = flag()
    initial_scale: Hyper = hyper(0.0)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"v": 0.0, **({"m": 0.0} if self.centered else {})}

    def derive(self, x: Any) -> dict[str, Tensor]:
        scalars = {"w": 1 - x.alpha}
        if self.bias_correction:
            scalars["correction"] = 1 / (1 - x.alpha**x.count)
        if not is_zero(self.initial_scale):
            scalars["start"] = x.initial_scale * (x.count == 1)
        return scalars

    def apply(self, g: Tensor, x: Any) -> Step:
        v = (x.v if is_zero(self.initial_scale) else x.v + x.start).lerp(g * g, x.w)
        slots = {"v": v}
        v = v * x.correction if self.bias_correction else v
        if self.centered:
            m = slots["m"] = x.m.lerp(g, x.w)
            m = m * x.correction if self.bias_correction else m
            v = (v - m * m).clamp(min=0)  # Rounding can take a variance of 0 below it.
        return g / (safe_sqrt(v + x.eps) if self.eps_in_sqrt else safe_sqrt(v) + x.eps), slots


class scale_by_adadelta(Rule):
    """Adadelta's direction, as in `torch.optim.Adadelta`.

        v = rho v + (1 - rho) g^2
        u = g sqrt(d + eps) / sqrt(v + eps)
        d = rho d + (1 - rho) u^2

    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

    >>> tx = gtx.chain(gtx.scale_by_adadelta(), gtx.scale_by_lr(1.0))
    """

    rho: Hyper = hyper(0.9, "[0, 1]", group=True)
    eps: Hyper = hyper(1e-6, group=True)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"v": 0.0, "d": 0.0}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"w": 1 - x.rho}

    def apply(self, g: Tensor, x: Any) -> Step:
        v = x.v.lerp(g * g, x.w)
        u = g * safe_sqrt((x.d + x.eps) / (v + x.eps))
        return u, {"v": v, "d": x.d.lerp(u * u, x.w)}
