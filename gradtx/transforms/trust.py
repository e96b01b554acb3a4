"""Steps in proportion to the size of each leaf."""

from __future__ import annotations

from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import (
    Descent,
    Hyper,
    Norm,
    Rule,
    Selector,
    Step,
    View,
    hyper,
    safe_div,
    selector_field,
)


class scale_by_trust_ratio(Rule):
    """Gives each leaf's update a norm in proportion to its parameter's.

        u = g trust_coefficient max(|p|, min_norm) / (max(|g|, min_norm) + eps)

    Where either norm is 0, `u = g`. You et al., "Large Batch Optimization for Deep Learning", 2020.

    >>> tx = gtx.chain(gtx.scale_by_adam(), gtx.scale_by_trust_ratio(), gtx.scale_by_lr(1e-2))
    """

    min_norm: Hyper = hyper(0.0)
    trust_coefficient: Hyper = hyper(1.0)
    eps: Hyper = hyper(0.0)
    _: KW_ONLY
    mask: Selector = selector_field()

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"update": Norm(g, per_leaf=True), "weight": Norm(x.param, per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        update, weight = x.update.maximum(x.min_norm), x.weight.maximum(x.min_norm)
        ratio = safe_div(x.trust_coefficient * weight, update + x.eps)
        return {"ratio": torch.where((update == 0) | (weight == 0), 1.0, ratio)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.ratio, {}


class scale_by_fromage(Descent):
    """Fromage's step, which follows `scale_by_trust_ratio`. It includes the rate.

        p' = (p - lr g) / sqrt(1 + lr^2)

    Bernstein et al., "On the distance between two neural networks and the stability of learning",
    2020.

    >>> tx = gtx.chain(gtx.scale_by_trust_ratio(1e-6), gtx.scale_by_fromage(1e-2))
    """

    def apply(self, g: Tensor, x: View) -> Step:
        shrink = (1 + x.lr * x.lr).rsqrt()
        return (shrink - 1) * x.param - x.lr * shrink * g, {}
