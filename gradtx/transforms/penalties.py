"""Terms that pull the parameters towards a point or a set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Hyper,
    Role,
    Rule,
    Selector,
    Step,
    View,
    copied_like,
    finite_part,
    flag,
    hyper,
    required,
    selector_field,
)


class add_decayed_weights(Rule):
    """Adds `weight_decay * param` to the leaves that `mask` selects.

    Before Adam this is an L2 penalty; after it, decoupled decay. It must come before the learning
    rate, unless `after_lr=True`, which subtracts a decay that the rate does not scale.
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> decay = gtx.add_decayed_weights(0.05, gtx.weight_decay_mask())
    >>> tx = gtx.chain(gtx.scale_by_adam(), decay, gtx.scale_by_lr(1e-3))
    """

    weight_decay: Hyper = required(hyper(group=True, off=True))
    mask: Selector = selector_field()
    _: KW_ONLY
    after_lr: bool = flag()

    @property
    def role(self) -> Role:  # type: ignore[override]
        return "finish" if self.after_lr else "penalty"

    def apply(self, g: Tensor, x: View) -> Step:
        pull = x.param * x.weight_decay
        return g - pull if self.after_lr else g + pull, {}


class add_proximal_term(Rule):
    """Adds `mu * (param - anchor)`, the gradient of `mu / 2 * |param - anchor|^2`.

    The anchor starts as a copy of the parameters. `observe(anchor=...)` replaces it with a copy of
    a tree, module, state dict or torch-style groups; `anchor=None` turns the term off until the
    next one. Li et al., "Federated Optimization in Heterogeneous Networks", 2020.

    >>> tx = gtx.chain(gtx.add_proximal_term(0.01), gtx.sgd(0.1))
    >>> state = tx.observe(tx.init({"w": torch.ones(2)}), anchor={"w": torch.zeros(2)})
    """

    mu: Hyper = required(hyper(off=True))

    events = ("anchor",)
    outlasts_reset = True
    sparse = True
    role = "penalty"

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"anchor": param}

    def shared(self) -> Mapping[str, bool]:
        return {"on": True}

    def apply(self, g: Tensor, x: View) -> Step:
        return g + x.mu * x.on * (x.param - x.anchor), {}

    def hear(self, state: dict[str, Any], events: dict[str, Any]) -> dict[str, Any]:
        old, on = state.get("anchor", {}), events["anchor"] is not None
        changed: dict[str, Any] = {"on": torch.full_like(state["on"], on)}
        if old and not on:
            changed["anchor"] = dict.fromkeys(old)
        elif old:
            anchors = copied_like(events["anchor"], old, "the anchor")
            changed["anchor"] = {path: finite_part(anchor) for path, anchor in anchors.items()}
        return changed


class keep_params_nonnegative(Rule):
    """After the rate, stops each parameter at 0: `u = max(u, -p)`.

    >>> tx = gtx.chain(gtx.sgd(0.1), gtx.keep_params_nonnegative())
    """

    mask: Selector = selector_field()

    role = "constraint"

    def apply(self, g: Tensor, x: View) -> Step:
        return torch.where(x.param + g < 0, -x.param, g), {}


class l1_proximal_step(Rule):
    """After the rate, shrinks each parameter towards 0 by `lr * strength`, and stops it there.

    This is the proximal step of the penalty `strength * |p|_1`, and gives exact zeros. Beck and
    Teboulle, "A Fast Iterative Shrinkage-Thresholding Algorithm", 2009.

    >>> tx = gtx.chain(gtx.sgd(0.1), gtx.l1_proximal_step(1e-3, gtx.weight_decay_mask()))
    """

    strength: Hyper = required(hyper(off=True))
    mask: Selector = selector_field()

    role = "constraint"
    needs = ("rate",)

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"reach": x.rate * x.strength}

    def apply(self, g: Tensor, x: View) -> Step:
        moved = x.param + g
        return torch.where(moved.abs() > x.reach, g - moved.sign() * x.reach, -x.param), {}
