"""Adam and its close relatives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.core.hyper import Hyper, flag, hyper, is_zero
from gradtx.core.maths import safe_sqrt
from gradtx.core.rule import Step


def moment_weights(x: Any) -> dict[str, Tensor]:
    """For the nth beta: `wn`, the weight of a new value, and `cn`, the bias correction."""
    weights = {f"w{n}": 1 - beta for n, beta in enumerate(x.betas, 1)}
    return {**weights, **{f"c{n}": 1 - beta**x.count for n, beta in enumerate(x.betas, 1)}}


def adam_scalars(x: Any, count: Tensor) -> dict[str, Tensor]:
    """Adam's weights, with both bias corrections moved into `gain` and `floor`."""
    b1, b2 = x.betas
    c1, c2 = 1 - b1**count, 1 - b2**count
    root = c2.sqrt()
    return {
        "w1": 1 - b1,
        "w2": 1 - b2,
        "c1": c1,
        "c2": c2,
        "gain": root / c1,
        "floor": x.eps * root,
    }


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
    _torch_flags = ("amsgrad",)
    _torch_slots: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}

    @property
    def _torch_class(self) -> str | None:  # type: ignore[override]
        plain = is_zero(self.eps_root) and not (self.nesterov or self.max_after_correction)
        return "Adam" if plain else None

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, **({"v_max": 0.0} if self.amsgrad else {})}

    def derive(self, x: Any) -> dict[str, Tensor]:
        scalars, b1 = adam_scalars(x, x.count), x.betas[0]
        if self.nesterov:
            scalars["ahead"] = b1 * scalars["c1"] / (1 - b1 ** (x.count + 1))
        return scalars

    def apply(self, g: Tensor, x: Any) -> Step:
        m, v = x.m.lerp(g, x.w1), x.v.lerp(g * g, x.w2)
        slots = {"m": m, "v": v}
        if self.amsgrad:
            slots["v_max"] = x.v_max.maximum(v / x.c2 if self.max_after_correction else v)
            v = slots["v_max"] * x.c2 if self.max_after_correction else slots["v_max"]
        if self.nesterov:
            m = m * x.ahead + g * x.w1
        v = v if is_zero(self.eps_root) else v + x.eps_root * x.c2
        return m / (safe_sqrt(v) + x.floor) * x.gain, slots


#: Plain Adam's step, for rules that take it in another basis, from `adam_scalars`.
adam_step = scale_by_adam().apply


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

    def derive(self, x: Any) -> dict[str, Tensor]:
        (b1, b2), t = x.betas, x.count
        most = 2 / (1 - b2) - 1
        rho = most - 2 * t * b2**t / (1 - b2**t)
        trusted, root = rho > x.threshold, (1 - b2**t).sqrt()
        rho, most = torch.where(trusted, rho, 5.0), torch.where(trusted, most, 5.0)
        r = ((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho)).sqrt()
        floor = x.eps * root if self.eps_after_correction else x.eps
        return {
            **{"w1": 1 - b1, "w2": 1 - b2, "adaptive": trusted.to(t.dtype)},
            "gain": torch.where(trusted, r * root, 1.0) / (1 - b1**t),
            "floor": torch.where(trusted, floor, 1.0),
        }

    def apply(self, g: Tensor, x: Any) -> Step:
        m, v = x.m.lerp(g, x.w1), x.v.lerp(g * g, x.w2)
        return m / (x.floor + safe_sqrt(v) * x.adaptive) * x.gain, {"m": m, "v": v}
