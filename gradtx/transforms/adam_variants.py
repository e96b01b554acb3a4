"""Rules that change one of Adam's two moments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Hyper,
    Norm,
    Rule,
    Selector,
    Step,
    Sum,
    View,
    flag,
    hyper,
    safe_sqrt,
    selector_field,
    vouch_for,
)
from gradtx.transforms.adam import adam_step, looking_ahead, scale_by_adam
from gradtx.transforms.moments import (
    Debiasing,
    as_divisor,
    averaged,
    averaged_square,
    debiased_root,
)


class scale_by_adamax(Debiasing):
    """Adam with the infinity norm, as in `torch.optim.Adamax`.

        m = b1 m + (1 - b1) g,  v = max(b2 v, |g| + eps),  u = m / ((1 - b1^t) v)

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.

    >>> tx = gtx.chain(gtx.scale_by_adamax(), gtx.scale_by_lr(2e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.0",)

    def apply(self, g: Tensor, x: View) -> Step:
        b1, b2 = x.betas
        m, v = averaged(x.m, g, b1), (b2 * x.v).maximum(g.abs() + x.eps)
        return m / self.weight(x, "betas.0") / v, {"m": m, "v": v}


class scale_by_nadam(Debiasing):
    """Adam with Nesterov momentum that warms up, as in `torch.optim.NAdam`.

        mu_t = b1 (1 - 0.96^(t momentum_decay) / 2),  P_t = mu_1 ... mu_t
        u = (mu_(t+1) m / (1 - P_(t+1)) + (1 - mu_t) g / (1 - P_t)) / (sqrt(v^) + eps)

    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    >>> tx = gtx.chain(gtx.scale_by_nadam(), gtx.scale_by_lr(2e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    momentum_decay: Hyper = hyper(4e-3, "[0, inf]", group=True)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.1",)

    def tallies(self) -> Mapping[str, float]:
        return {**super().tallies(), "product": 1.0}

    def derive(self, x: View) -> dict[str, Tensor]:
        b1, t = x.betas[0], x.count
        mu, mu_next = [b1 * (1 - 0.96 ** (n * x.momentum_decay) / 2) for n in (t, t + 1)]
        return {**super().derive(x), "mu": mu, "mu_next": mu_next, "product": x.product * mu}

    def apply(self, g: Tensor, x: View) -> Step:
        b1, b2 = x.betas
        m, v = averaged(x.m, g, b1), averaged_square(x.v, g, b2)
        m_hat = x.mu_next / (1 - x.product * x.mu_next) * m + (1 - x.mu) / (1 - x.product) * g
        return m_hat / (debiased_root(v, self.weight(x, "betas.1")) + x.eps), {"m": m, "v": v}


class scale_by_sparse_adam(scale_by_adam):
    """Adam on only the elements that have a gradient, as in `torch.optim.SparseAdam`.

    Those are the ones that a sparse gradient stores, or that are not 0 in a dense one. The others
    keep their moments and get no update. `eps` is added to the root before bias correction.
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx = gtx.chain(gtx.scale_by_sparse_adam(), gtx.scale_by_lr(1e-3))
    """

    sparse = touched_rows_only = True
    needs = ("pattern",)

    def _eps(self, x: View, c2: Tensor) -> Tensor:
        return x.eps / c2.sqrt()

    def apply(self, g: Tensor, x: View) -> Step:
        touched, (u, slots) = (g != 0) | (x.pattern != 0), super().apply(g, x)
        slots = {name: torch.where(touched, new, getattr(x, name)) for name, new in slots.items()}
        return torch.where(touched, u, 0.0), slots


class scale_by_belief(Debiasing):
    """AdaBelief: Adam with the variance of the gradient about its mean.

        v = b2 v + (1 - b2) (g - m)^2 + eps_root,  u = m^ / (sqrt(v^) + eps)

    Zhuang et al., "AdaBelief Optimizer", 2020.

    >>> tx = gtx.chain(gtx.scale_by_belief(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-16, group=True)
    eps_root: Hyper = hyper(1e-16)
    _: KW_ONLY
    nesterov: bool = flag()

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), (c1, c2) = x.betas, self.weights(x)
        m = averaged(x.m, g, b1)
        v = averaged_square(x.v, g - m, b2) + x.eps_root
        m_hat = looking_ahead(m, g, b1, c1) if self.nesterov else m / c1
        return m_hat / (debiased_root(v, c2) + x.eps), {"m": m, "v": v}


class scale_by_acprop(Debiasing):
    """ACProp: the gradient over the centred second moment of the steps before it.

        u = g / (sqrt(v^) + eps)
        then  v = b2 v + (1 - b2) (g - m)^2 + eps_root,  m = b1 m + (1 - b1) g

    The first step takes `v^` as 1. Zhuang et al., "Momentum Centering and Asynchronous Update for
    Adaptive Gradient Methods", 2021.

    >>> tx = gtx.chain(gtx.scale_by_acprop(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-16, group=True)
    eps_root: Hyper = hyper(1e-16)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.1",)

    def derive(self, x: View) -> dict[str, Tensor]:
        return {**super().derive(x), "c2": as_divisor(self.last_weight(x, "betas.1"))}

    def apply(self, g: Tensor, x: View) -> Step:
        b1, b2 = x.betas
        root = torch.where(x.count == 1, 1.0, debiased_root(x.v, x.c2))
        v = averaged_square(x.v, g - x.m, b2) + x.eps_root
        return g / (root + x.eps), {"m": averaged(x.m, g, b1), "v": v}


class scale_by_yogi(Debiasing):
    """Yogi: Adam with a second moment that moves by bounded steps.

        v = v - (1 - b2) sign(v - g^2) g^2,  u = m^ / (sqrt(v^ + eps_root) + eps)

    Zaheer et al., "Adaptive Methods for Nonconvex Optimization", 2018.

    >>> tx = gtx.chain(gtx.scale_by_yogi(), gtx.scale_by_lr(1e-2))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-3, group=True)
    eps_root: Hyper = hyper(0.0)
    initial_accumulator_value: Hyper = hyper(1e-6)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), (c1, c2) = x.betas, self.weights(x)
        m, v = averaged(x.m, g, b1), x.v + x.initial_accumulator_value * (x.count == 1)
        v = v - (1 - b2) * (v - g * g).sign() * g * g
        u = m / c1 / (debiased_root(v, c2, x.eps_root) + x.eps)
        return u, {"m": m, "v": v}


@vouch_for
def fourth_root(step: Tensor) -> Tensor:
    return step**0.25


class scale_by_adopt(Rule):
    """ADOPT: momentum of the gradient over the second moment of the steps before it.

        m = b1 m + (1 - b1) clip(g / max(sqrt(v), eps), clip_value_fn(t - 1))
        then  v = b2 v + (1 - b2) g^2

    The first step only sets `v`. `clip_value_fn` gets a tensor of counts. Taniguchi et al., "ADOPT:
    Modified Adam Can Converge with Any Beta2 with the Optimal Rate", 2024.

    >>> tx = gtx.chain(gtx.scale_by_adopt(), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.9999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-6, group=True)
    _: KW_ONLY
    nesterov: bool = flag()
    use_clipping: bool = flag(True)
    clip_value_fn: Callable[[Tensor], Any] = fourth_root

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def derive(self, x: View) -> dict[str, Tensor]:
        if not self.use_clipping:
            return {}
        return {"limit": torch.zeros_like(x.count) + self.clip_value_fn(x.count - 1)}

    def apply(self, g: Tensor, x: View) -> Step:
        first, (b1, b2) = x.count == 1, x.betas
        w1 = torch.where(first, 0.0, 1 - b1)
        ratio = g / safe_sqrt(x.v).maximum(x.eps)
        ratio = ratio.minimum(x.limit).maximum(-x.limit) if self.use_clipping else ratio
        m, v = x.m.lerp(ratio, w1), averaged_square(x.v, g, torch.where(first, 0.0, b2))
        return m.lerp(ratio, w1) if self.nesterov else m, {"m": m, "v": v}


class scale_by_novograd(Rule):
    """NovoGrad: momentum of the gradient over a running norm of its leaf, with decay inside.

        v = b2 v + (1 - b2) |g|^2  (first: |g|^2)
        u = m = b1 m + g / (sqrt(v + eps_root) + eps) + weight_decay p

    Ginsburg et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments", 2019.

    >>> tx = gtx.chain(gtx.scale_by_novograd(), gtx.scale_by_lr(1e-2))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.25), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    eps_root: Hyper = hyper(0.0)
    weight_decay: Hyper = hyper(0.0, group=True)
    decay_mask: Selector = selector_field()

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0}

    def tallies(self) -> Mapping[str, float]:
        return {"v": 0.0}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        return {"square": Sum(g * g, per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"v": torch.where(x.count == 1, x.square, averaged(x.v, x.square, x.betas[1]))}

    def apply(self, g: Tensor, x: View) -> Step:
        normalised = g / (safe_sqrt(x.v + x.eps_root) + x.eps)
        m = x.betas[0] * x.m + normalised + x.weight_decay * x.decay_mask * x.param
        return m, {"m": m}


class scale_by_stable_adamw(Debiasing):
    """AdamW's direction and decay, scaled down for a leaf whose gradient has outgrown `v`.

        rms = sqrt(mean(g^2 / max(v^, eps^2)))      # over the leaf
        u = (m^ / (sqrt(v^) + eps) + weight_decay p) / max(1, rms)

    `m^` and `v^` are Adam's corrected moments, with this gradient in them. Only the leaves in
    `decay_mask` decay. Wortsman et al., "Stable and low-precision training for large-scale
    vision-language models", 2023, Algorithm 2.

    >>> tx = gtx.chain(gtx.scale_by_stable_adamw(weight_decay=0.1), gtx.scale_by_lr(1e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.99), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-6, group=True)
    weight_decay: Hyper = hyper(0.0, group=True)
    _: KW_ONLY
    decay_mask: Selector = selector_field()

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def prepare(self, x: View) -> dict[str, Tensor]:
        return {"c2": as_divisor(self.next_weight(x, "betas.1"))}

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        root = debiased_root(averaged_square(x.v, g, x.betas[1]), x.c2)
        return {"norm": Norm(g / root.maximum(x.eps), per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        rms = x.norm / x.size.clamp(min=1).sqrt()
        return {**super().derive(x), "factor": 1 / rms.clamp(min=1)}

    def apply(self, g: Tensor, x: View) -> Step:
        direction, slots = adam_step(self, g, x)
        return (direction + x.weight_decay * x.decay_mask * x.param) * x.factor, slots
