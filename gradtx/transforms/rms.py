"""Dividing by a running root of the squared gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import Hyper, Rule, Step, View, flag, hyper, is_zero, safe_sqrt
from gradtx.transforms.moments import Debiasing, as_divisor, averaged_square, debiased_root


class scale_by_rms(Debiasing):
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

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"v": 0.0, **({"m": 0.0} if self.centered else {})}

    def debiased(self) -> Sequence[str]:
        return ("alpha",) if self.bias_correction else ()

    def keeps_exact(self, slot: str) -> bool:
        return self.centered  # The variance is a small difference of the two.

    def apply(self, g: Tensor, x: View) -> Step:
        v = x.v if is_zero(self.initial_scale) else x.v + x.initial_scale * (x.count == 1)
        v = averaged_square(v, g, x.alpha)
        slots = {"v": v}
        weight = as_divisor(self.weight(x, "alpha")) if self.bias_correction else None
        if self.centered:
            m = slots["m"] = x.m.lerp(g, 1 - x.alpha)
            square = m * (m if weight is None else m / weight)
            # Both terms may overflow, and rounding can take a variance of 0 below it.
            v = (v - square.clamp(max=torch.finfo(g.dtype).max)).clamp(min=0)
        if weight is not None:
            root = debiased_root(v, weight, x.eps if self.eps_in_sqrt else None)
        else:
            root = safe_sqrt(v + x.eps if self.eps_in_sqrt else v)
        return g / (root if self.eps_in_sqrt else root + x.eps), slots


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

    def apply(self, g: Tensor, x: View) -> Step:
        v = averaged_square(x.v, g, x.rho)
        u = safe_sqrt(x.d + x.eps) / safe_sqrt(v + x.eps) * g
        return u, {"v": v, "d": averaged_square(x.d, u, x.rho)}
