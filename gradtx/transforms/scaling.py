"""Multiplying the updates by a number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, hyper
from gradtx.core.rule import Rule, Step
from gradtx.core.select import Labels, labels_field


class scale_by_lr(Rule):
    """Multiplies by `-lr`: the one place where a gradient becomes a step downhill.

    With `labels`, `lr` may be `{label: value}`. The last rate applied is the metric `lr`.

    >>> towers = gtx.label({"head": "head.*"}, default="body")
    >>> tx = gtx.scale_by_lr({"head": 1e-3, "body": 1e-5}, towers)
    """

    lr: Hyper | Mapping[str, Hyper] = hyper(group=True)
    labels: Labels = labels_field(None)

    reports = ("lr",)
    sparse = True
    _role = "rate"

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"factor": -x.lr}

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.factor, {}


class scale(Rule):
    """Multiplies by `step_size`, which may be negative. First in a chain, -1 makes it maximize.

    >>> tx = gtx.chain(gtx.scale(-1.0), gtx.adam(1e-3))
    """

    step_size: Hyper = hyper(within=ANY)

    sparse = True

    def _placement(self) -> str | None:
        return None if isinstance(self.step_size, (int, float)) and self.step_size > 0 else "signed"

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.step_size, {}
