"""Rules that set their own rate from how far the parameters have come."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Descent,
    Hyper,
    Norm,
    Rule,
    Selector,
    Step,
    Sum,
    View,
    cleaned,
    flag,
    hyper,
    safe_div,
    safe_sqrt,
    selector_field,
)
from gradtx.transforms.moments import Debiasing, as_divisor, averaged, averaged_square


def _clean_init_step(value: Any, where: str) -> tuple[str, float]:
    kinds = ("heuristic", "distance", "learning_rate")
    if not (isinstance(value, Sequence) and len(value) == 2 and value[0] in kinds and value[1] > 0):
        raise ValueError(f"{where} must be (one of {kinds}, a positive number); got {value!r}")
    return value[0], value[1]


class scale_by_dog(Rule):
    """Distance over gradients: `u = g r / sqrt(sum of |g|^2 so far + eps)`.

    `r` is the farthest that the parameters have been from their start. `init_step` gives its first
    value as `("distance", r)` or `("heuristic", c)` for `c (1 + |p|)`, or the first factor itself
    as `("learning_rate", f)`. Ivgi et al., "DoG is SGD's Best Friend", 2023.

    >>> tx = gtx.chain(gtx.scale_by_dog(), gtx.scale_by_lr(1.0))
    """

    init_step: tuple[str, float] = cleaned(_clean_init_step, ("heuristic", 1e-6))
    eps: Hyper = hyper(1e-8)
    _: KW_ONLY
    process_group: Any = None

    clocked = True
    needs = ("tiny_steps",)

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"origin": param}

    def shared(self) -> Mapping[str, float]:
        return {"farthest": 0.0, "squares": 0.0}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        return {"square": Sum(g * g), "distance": Norm(x.param - x.origin), "start": Norm(x.origin)}

    def derive(self, x: View) -> dict[str, Tensor]:
        kind, value = self.init_step
        least = value * {"heuristic": 1 + x.start, "distance": 1, "learning_rate": 0}[kind]
        farthest = torch.where(x.farthest == 0, least, x.farthest).maximum(x.distance)
        squares = x.squares + x.square
        factor = safe_div(farthest, safe_sqrt(squares + x.eps))
        factor = torch.where(x.step == 0, value, factor) if kind == "learning_rate" else factor
        return {"farthest": farthest, "squares": squares, "factor": factor}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class scale_by_dowg(Rule):
    """Distance over weighted gradients: `v = v + r^2 |g|^2`, `u = g r^2 / (sqrt(v) + eps)`.

    `r` is the farthest that the parameters have been from their start, and `r^2` starts at
    `init_estim_sq_dist`, or else `eps`. Khaled et al., "DoWG Unleashed", 2023.

    >>> tx = gtx.chain(gtx.scale_by_dowg(), gtx.scale_by_lr(1.0))
    """

    init_estim_sq_dist: Hyper | None = hyper(None, none=0.0)
    eps: Hyper = hyper(1e-4)
    _: KW_ONLY
    process_group: Any = None

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"origin": param}

    def shared(self) -> Mapping[str, float]:
        return {"farthest": 0.0, "v": 0.0}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        moved = x.param - x.origin
        return {"square": Sum(g * g), "moved": Sum(moved * moved)}

    def derive(self, x: View) -> dict[str, Tensor]:
        least = x.eps if self.init_estim_sq_dist is None else x.init_estim_sq_dist
        farthest = torch.where(x.farthest == 0, least, x.farthest).maximum(x.moved)
        v = x.v + farthest * x.square
        return {"farthest": farthest, "v": v, "factor": safe_div(farthest, safe_sqrt(v) + x.eps)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class _EstimatesDistance(Debiasing, Descent):
    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2)
    _: KW_ONLY
    eps: Hyper = hyper(1e-8, group=True)
    estim_lr0: Hyper = hyper(1e-6, "(0, inf)")
    weight_decay: Hyper = hyper(0.0, group=True)
    decay_mask: Selector = selector_field()
    process_group: Any = None

    reports = ("lr", "estim_lr")

    def shared(self) -> Mapping[str, float]:
        return {"estim_lr": 0.0, "numerator": 0.0}

    def prepare(self, x: View) -> dict[str, Tensor]:
        c1, c2 = [as_divisor(self.next_weight(x, decay)) for decay in self.debiased()]
        d = torch.where(x.estim_lr == 0, x.estim_lr0, x.estim_lr)
        pace = d * x.lr * c2.sqrt() / c1
        return {"d": d, "pace": pace, "decay": x.weight_decay * x.decay_mask}


class scale_by_dadapt_adamw(_EstimatesDistance):
    """AdamW whose rate is `lr` times `d`, a growing bound on the distance to the solution.

        a = d lr sqrt(1 - b2^t) / (1 - b1^t),  q = sqrt(b2),  s = q s + (1 - q) a g
        r = q r + (1 - q) a <g, s / (sqrt(v) + eps)>,  d = max(d, r / ((1 - q) |s|_1))

    It includes the rate and the decay; `d` is the metric `estim_lr`. Defazio and Mishchenko,
    "Learning-Rate-Free Learning by D-Adaptation", 2023.

    >>> tx = gtx.scale_by_dadapt_adamw(1.0)
    """

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0, "s": 0.0}

    def prepare(self, x: View) -> dict[str, Tensor]:
        return {**super().prepare(x), "w3": 1 - safe_sqrt(x.betas[1])}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        along = x.s / (safe_sqrt(x.v) + x.eps) * g * x.pace
        return {"along": Sum(along), "length": Norm(self._next_s(g, x), 1)}

    def _next_s(self, g: Tensor, x: View) -> Tensor:
        return averaged(x.s, g * x.pace, 1 - x.w3)

    def derive(self, x: View) -> dict[str, Tensor]:
        r = x.numerator.lerp(x.along, x.w3)
        d = x.d.maximum(safe_div(r, x.w3 * x.length))
        return {**super().derive(x), "numerator": r, "estim_lr": d}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), s = x.betas, self._next_s(g, x)
        m, v = averaged(x.m, g * x.pace, b1), averaged_square(x.v, g, b2)
        return -m / (safe_sqrt(v) + x.eps) - x.param * x.decay * x.pace, {"m": m, "v": v, "s": s}


class scale_by_prodigy(_EstimatesDistance):
    """Prodigy: AdamW on `d g` with the rate `a`, where `d` bounds the distance to the solution.

        a = d lr sqrt(1 - b2^t) / (1 - b1^t),  s = b3 s + a d g / d0
        r = b3 r + a d <g, p_0 - p> / d0,  d = max(d, estim_lr_coef r / |s|_1)

    `beta3` defaults to `sqrt(b2)`, and `safeguard_warmup` puts `d` for `a` in `s`. It includes the
    rate and the decay; `d` is the metric `estim_lr`. Mishchenko and Defazio, "Prodigy: An
    Expeditiously Adaptive Parameter-Free Learner", 2023.

    >>> tx = gtx.scale_by_prodigy(1.0)
    """

    _: KW_ONLY
    beta3: Hyper | None = hyper(None, "[0, 1)", none=0.0)
    estim_lr_coef: Hyper = hyper(1.0)
    safeguard_warmup: bool = flag()

    needs = ("tiny_steps",)

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        return {"m": 0.0, "v": 0.0, "s": 0.0, "origin": param}

    def prepare(self, x: View) -> dict[str, Tensor]:
        known = super().prepare(x)
        growth = known["d"] / x.estim_lr0
        b3 = safe_sqrt(x.betas[1]) if self.beta3 is None else x.beta3
        into_s = growth * known["d" if self.safeguard_warmup else "pace"]
        return {**known, "b3": b3, "into_s": into_s, "into_r": growth * known["pace"]}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        along = g * (x.origin - x.param) * x.into_r
        return {"along": Sum(along), "length": Norm(x.s * x.b3 + g * x.into_s, 1)}

    def derive(self, x: View) -> dict[str, Tensor]:
        r = x.b3 * x.numerator + x.along
        d = x.d.maximum(x.estim_lr_coef * safe_div(r, x.length))
        return {**super().derive(x), "numerator": r, "estim_lr": d, "floor": d * x.eps}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), scaled = x.betas, g * x.d
        m, v = averaged(x.m, scaled, b1), averaged_square(x.v, scaled, b2)
        u = (m / (safe_sqrt(v) + x.floor) + x.param * x.decay) * -x.pace
        return u, {"m": m, "v": v, "s": x.s * x.b3 + g * x.into_s}


class scale_by_cocob(Descent):
    """COCOB: each element bets a share of its winnings. It includes the rate, which scales `g`.

        L = max(L, |g|),  G = G + |g|,  R = max(R - g (p - p_0), 0),  C = C - g
        p' = p_0 + C (L + R) / (L max(G + L, alpha L))

    `L` starts at `eps`. Orabona and Tommasi, "Training Deep Networks without Learning Rates Through
    Coin Betting", 2017.

    >>> tx = gtx.scale_by_cocob(1.0)
    """

    alpha: Hyper = hyper(100.0)
    eps: Hyper = hyper(1e-8, "(0, inf)", group=True)

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        return {"largest": 0.0, "sizes": 0.0, "reward": 0.0, "sum": 0.0, "origin": param}

    def keeps_exact(self, slot: str) -> bool:
        # The weights are worked out from these. `origin`, as a copy of them, is exact anyway.
        return slot != "origin"

    def apply(self, g: Tensor, x: View) -> Step:
        g, moved = g * x.lr, x.param - x.origin
        largest, sizes = x.largest.maximum(x.eps).maximum(g.abs()), x.sizes + g.abs()
        reward, total = (x.reward - g * moved).clamp(min=0), x.sum - g
        bet = total / (largest * (sizes + largest).maximum(largest * x.alpha)) * (largest + reward)
        return bet - moved, {"largest": largest, "sizes": sizes, "reward": reward, "sum": total}
