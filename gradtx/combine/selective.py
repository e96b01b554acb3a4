"""Wrappers that apply their transform only in part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from gradtx.kit import (
    Follower,
    Gate,
    Hyper,
    Step,
    Sum,
    Transform,
    View,
    hyper,
    rules_of,
    safe_div,
)


class cautious(Follower):
    """Zeroes the elements of `tx`'s update that go against the gradient, and scales up the rest.

    The factor is one over the share of each leaf that is kept, or over `eps` if that is larger.
    Around `scale_by_adam` alone it leaves decay out, as the paper does. Liang et al., "Cautious
    Optimizers", 2024.

    >>> direction = gtx.cautious(gtx.scale_by_adam())
    >>> tx = gtx.chain(direction, gtx.add_decayed_weights(0.1), gtx.scale_by_lr(1e-3))
    """

    eps: Hyper = hyper(1e-3, "(0, 1]")

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 1.0

    def prepare(self, x: View) -> dict[str, Tensor]:
        return {"sense": 1 - 2 * x.flipped.to(torch.float64)}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        return {"kept": Sum(self._kept(g, x), per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"boost": 1 / safe_div(x.kept, x.size).maximum(x.eps)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * self._kept(g, x) * x.boost, {}

    def _kept(self, g: Tensor, x: View) -> Tensor:
        return (g.sign() * x.grad * x.sense > 0).to(g.dtype)


class conditionally_mask(Gate):
    """Steps `tx` when `when(step)` and the input `condition=` are both true; else emits zeros.

    `when` gets the number of calls so far, as a 0-d tensor. `tx`'s own schedules count its steps.

    >>> tx = gtx.conditionally_mask(gtx.adam(1e-3), lambda step: step % 5 == 0)
    """

    when: Hyper = hyper(1.0)

    inputs: ClassVar = {"condition": True}
    sparse = touched_rows_only = True

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"open": (x.when != 0) & x.condition}


class conditionally_transform(Follower):
    """As `conditionally_mask`, but on the other steps the updates pass through unchanged.

    >>> early_clip = gtx.conditionally_transform(gtx.clip(1.0), lambda step: step < 100)
    >>> tx = gtx.chain(early_clip, gtx.adam(1e-3))
    """

    when: Hyper = hyper(1.0)

    inputs: ClassVar = {"condition": True}
    sparse = touched_rows_only = True
    role = "fallback"

    def runs_after(self) -> Transform:
        if any(rule.role == "rate" for rule in rules_of(self.tx)):
            raise ValueError(
                "conditionally_transform holds a learning rate, so on the other steps the gradient "
                "would be added as it is; move the rate after it, or use conditionally_mask"
            )
        return conditionally_mask(self.tx, self.when)

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"ran": (x.when != 0) & x.condition}

    def apply(self, g: Tensor, x: View) -> Step:
        return torch.where(x.ran, g, x.grad), {}
