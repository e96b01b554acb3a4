"""Rules that set their rate from the loss, which they take as the input `loss`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.kit import (
    ANY,
    Descent,
    Hyper,
    Selector,
    Step,
    Sum,
    View,
    choice,
    flag,
    hyper,
    is_scheduled,
    safe_div,
    selector_field,
)
from gradtx.transforms.moments import (
    UNKNOWN,
    Debiasing,
    as_divisor,
    averaged,
    averaged_square,
    debiased_root,
    known_weight,
    unknown_like,
    weight_key,
)

# A squared norm below this gives no step.
_TINY = 2.0**-52
_MODEL_WEIGHT = weight_key("betas.0")


def _ratio(gap: Tensor, square: Tensor) -> Tensor:
    return safe_div(gap, torch.where(square <= _TINY, 0.0, square))


class scale_by_polyak(Descent):
    """Polyak's step, up to the rate `lr`: `u = -g min((loss - f_min) / (|g|^2 + eps), lr)`.

    `variant="sps+"` takes no step where the loss is below `f_min`. Loizou et al., "Stochastic
    Polyak Step-size for SGD", 2021.

    >>> tx, p = gtx.scale_by_polyak(1.0), torch.ones(1)
    >>> tx.update(2 * p, tx.init(p), p, loss=1.0)[0]
    tensor([-0.5000])
    """

    f_min: Hyper = hyper(0.0, ANY)
    eps: Hyper = hyper(0.0)
    variant: str = choice("sps", "sps+")
    _: KW_ONLY
    process_group: Any = None

    inputs: ClassVar = {"loss": None}
    sparse = True

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        return {"square": Sum(g * g)}

    def derive(self, x: View) -> dict[str, Tensor]:
        gap = (x.loss - x.f_min).clamp(min=0 if self.variant == "sps+" else -math.inf)
        return {"factor": -_ratio(gap, x.square + x.eps).minimum(x.lr)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class _Momo(Descent):
    _: KW_ONLY
    lower_bound: Hyper = hyper(0.0, ANY)
    weight_decay: Hyper = hyper(0.0, group=True)
    decay_mask: Selector = selector_field()
    adapt_lower_bound: bool = flag()
    process_group: Any = None

    inputs: ClassVar = {"loss": None}
    clocked = True

    def shared(self) -> Mapping[str, float]:
        return {"mean_loss": 0.0, "mean_inner": 0.0, "above_bound": 0.0}

    def moments(self, g: Tensor, x: View) -> Step:
        """The direction, and the slots, among them the mean gradient `m`."""
        raise NotImplementedError

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        direction, slots = self.moments(g, x)
        m = slots["m"]
        return {"inner": Sum(g * x.param), "at": Sum(m * x.param), "square": Sum(m * direction)}

    def derive(self, x: View) -> dict[str, Tensor]:
        loss, inner = x.mean_loss.lerp(x.loss, x.w1), x.mean_inner.lerp(x.inner, x.w1)
        grow, bound = 1 + x.lr * x.weight_decay, x.lower_bound + x.above_bound
        model = grow * (loss - inner) + x.at
        if self.adapt_lower_bound:
            halved = (model / (2 * grow * x.c1)).maximum(x.lower_bound)
            bound = torch.where(model < grow * x.c1 * bound, halved, bound)
        tau = _ratio((model - grow * x.c1 * bound).clamp(min=0), x.square).minimum(x.lr / x.c1)
        scalars = {**super().derive(x), "mean_loss": loss, "mean_inner": inner, "of_m": -tau}
        if self.adapt_lower_bound:
            reached = (loss + x.at - inner - tau * x.square / 2) / x.c1
            scalars["above_bound"] = (reached - x.lower_bound).clamp(min=0)
        return {**scalars, "of_p": (1 / grow - 1) * x.decay_mask}

    def apply(self, g: Tensor, x: View) -> Step:
        direction, slots = self.moments(g, x)
        return direction * x.of_m + x.param * x.of_p, slots


class scale_by_momo(_Momo):
    """Momentum with Polyak's step for a running linear model `h` of the loss, up to the rate `lr`.

        u = -m min(lr, max(h - lower_bound, 0) / |m|^2)

    It includes the rate and a proximal decay. `adapt_lower_bound` estimates the bound as it goes.
    Schaipp et al., "MoMo: Momentum Models for Adaptive Learning Rates", 2023.

    >>> tx = gtx.scale_by_momo(1.0)
    """

    beta: Hyper = hyper(0.9, "[0, 1)")

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0}

    def prepare(self, x: View) -> dict[str, Tensor]:
        return {"w1": torch.where(x.step == 0, 1.0, 1 - x.beta), "c1": torch.ones_like(x.step)}

    def moments(self, g: Tensor, x: View) -> Step:
        m = averaged(x.m, g, 1 - x.w1)
        return m, {"m": m}


class scale_by_momo_adam(_Momo, Debiasing):
    """As `scale_by_momo`, in the metric of Adam's second moment, with its bias corrections.

    Schaipp et al., "MoMo: Momentum Models for Adaptive Learning Rates", 2023.

    >>> tx = gtx.scale_by_momo_adam(1e-2)
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2)
    eps: Hyper = hyper(1e-8, group=True)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.1",)

    def shared(self) -> Mapping[str, float]:
        # The model of the loss spans all leaves, so its weight goes by the stage's own count.
        followed = {_MODEL_WEIGHT: UNKNOWN} if is_scheduled(self.betas[0]) else {}
        return {**super().shared(), **followed}

    def upgraded(self, held: dict[str, Any]) -> dict[str, Any]:
        held = super().upgraded(held)
        if _MODEL_WEIGHT in self.shared() and _MODEL_WEIGHT not in held and "step" in held:
            return {**held, _MODEL_WEIGHT: unknown_like(held["step"])}
        return held

    def prepare(self, x: View) -> dict[str, Tensor]:
        b1 = x.betas[0]
        if is_scheduled(self.betas[0]):
            weight = b1 * known_weight(getattr(x, _MODEL_WEIGHT), b1, x.step) + (1 - b1)
        else:
            weight = 1 - b1 ** (x.step + 1)
        c1, c2 = as_divisor(weight), as_divisor(self.next_weight(x, "betas.1"))
        return {"w1": 1 - b1, "weight": weight, "c1": c1, "c2": c2}

    def derive(self, x: View) -> dict[str, Tensor]:
        followed = {_MODEL_WEIGHT: x.weight} if is_scheduled(self.betas[0]) else {}
        return {**super().derive(x), **followed}

    def moments(self, g: Tensor, x: View) -> Step:
        b1, b2 = x.betas
        m, v = averaged(x.m, g, b1), averaged_square(x.v, g, b2)
        return m / (debiased_root(v, x.c2) + x.eps), {"m": m, "v": v}
