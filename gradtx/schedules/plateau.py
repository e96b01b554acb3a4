"""A rate that falls when a metric stops improving."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import Adaptive, Hyper, as_scalar, choice, hyper, value_at, whole
from gradtx.core.record import required


class reduce_on_plateau(Adaptive):
    """Goes wherever a rate goes, around a number or a schedule. `observe(metric=...)` moves it.

    It follows torch's `ReduceLROnPlateau`: after more than `patience` reports without improvement
    the rate is multiplied by `factor`, down to `min_lr`, and a cut of `eps` or less is ignored.
    Unlike torch's, `threshold` is relative to `abs(best)`, so a negative metric works too.

    >>> tx = gtx.sgd(gtx.reduce_on_plateau(1.0, factor=0.5, patience=0))
    >>> params = torch.zeros(1)
    >>> state = tx.observe(tx.observe(tx.init(params), metric=3.0), metric=3.0)
    >>> tx.update(torch.ones(1), state, params)[0]
    tensor([-0.5000])
    """

    lr: Hyper = required(hyper())
    _: KW_ONLY
    factor: Hyper = hyper(0.1, "(0, 1)")
    patience: int = whole(10, least=0)
    mode: str = choice("min", "max")
    threshold: Hyper = hyper(1e-4, "[0, 1)")
    cooldown: int = whole(0, least=0)
    min_lr: Hyper = hyper(0.0)
    eps: Hyper = hyper(1e-8)

    events = ("metric",)

    def start(self) -> dict[str, float | int]:
        best = math.inf if self.mode == "min" else -math.inf
        return {"scale": 1.0, "best": best, "bad": 0, "cooldown": 0}

    def _rate(self, step: Tensor, scale: Tensor) -> Tensor:
        base = value_at(self.lr, step)
        # A warm-up that is still below min_lr is not lifted to it.
        floor = base.minimum(value_at(self.min_lr, step))
        return torch.where(base * scale >= floor, base * scale, floor)

    def at(self, step: Tensor, memory: dict[str, Tensor]) -> Tensor:
        return self._rate(step, memory["scale"])

    def hear(
        self, step: Tensor, memory: dict[str, Tensor], events: dict[str, Any]
    ) -> dict[str, Tensor]:
        metric = as_scalar(events["metric"], step.device, "the metric").detach()
        sign, scale = 1 if self.mode == "min" else -1, memory["scale"]
        best = sign * memory["best"]
        improved = sign * metric < best * (1 - value_at(self.threshold, step) * best.sign())
        cooling = memory["cooldown"] > 0
        bad = torch.where(improved | cooling, 0, memory["bad"] + 1)
        due, lower = bad > self.patience, scale * value_at(self.factor, step)
        matters = self._rate(step, scale) - self._rate(step, lower) > value_at(self.eps, step)
        return {
            "scale": torch.where(due & matters, lower, scale),
            "best": torch.where(improved, metric, memory["best"]),
            "bad": torch.where(due, 0, bad),
            "cooldown": torch.where(due, self.cooldown, (memory["cooldown"] - 1).clamp(min=0)),
        }
