"""Limiting the size of the updates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import Hyper, Labels, Norm, Rule, Step, View, cleaned, hyper, labels_field, required


def _clean_norm_type(value: Any, where: str) -> float:
    value = math.inf if value == "inf" else value  # As torch's clip takes it.
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{where} must be a plain number in (0, inf]; got {value!r}")
    return float(value)


def shrink_to(limit: Tensor, size: Tensor) -> Tensor:
    """`min(1, limit / size)`, with finite derivatives where the size is 0 or the limit inf."""
    keep = (size <= limit) | (limit == math.inf)
    return torch.where(keep, 1.0, limit) / torch.where(keep, 1.0, size)


class _ClipByNorm(Rule):
    max_norm: Hyper | Mapping[str, Hyper | None] | None = required(
        hyper(within="[0, inf]", none=math.inf)
    )
    _: KW_ONLY
    norm_type: float = cleaned(_clean_norm_type, 2.0)
    eps: Hyper = hyper(1e-6)
    process_group: Any = None

    reports = ("grad_norm",)
    sparse = touched_rows_only = True
    role = "clip"

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"grad_norm": Norm(g, self.norm_type)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"factor": shrink_to(x.max_norm, x.grad_norm + x.eps)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class clip_by_global_norm(_ClipByNorm):
    """Scales all leaves by `min(1, max_norm / (norm + eps))`, as `clip_grad_norm_` does.

    The norm before clipping is the metric `grad_norm`. A `max_norm` of `None` only measures.
    Sharded leaves count whole. Where ranks hold different leaves, pass their `process_group`.
    Pascanu et al., "On the difficulty of training recurrent neural networks", 2013.

    >>> tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(1e-3))
    """


class clip_by_group_norm(_ClipByNorm):
    """As `clip_by_global_norm`, with one norm for each label.

    `max_norm` may be `{label: value or None}`, where `None` leaves that group unclipped. The norms
    before clipping are the metrics `grad_norm/<label>`.

    >>> parts = gtx.label({"backbone": "backbone.*"}, default="head")
    >>> tx = gtx.clip_by_group_norm({"backbone": 1.0, "head": None}, parts)
    """

    labels: Labels = required(labels_field())

    def validate(self) -> None:
        if self.labels is None:
            raise TypeError("clip_by_group_norm needs labels; for one norm use clip_by_global_norm")


class clip(Rule):
    """Clips each element to `[-max_delta, max_delta]`, as `clip_grad_value_` does.

    >>> tx = gtx.chain(gtx.clip(1.0), gtx.sgd(0.1))
    """

    max_delta: Hyper = required(hyper(within="[0, inf]"))

    sparse = touched_rows_only = True
    role = "clip"

    def apply(self, g: Tensor, x: View) -> Step:
        return g.minimum(x.max_delta).maximum(-x.max_delta), {}


class clip_by_block_rms(Rule):
    """Scales each leaf down so that its root mean square is at most `threshold`.

    Shazeer and Stern, "Adafactor", 2018, section 6.

    >>> tx = gtx.chain(gtx.scale_by_adam(), gtx.clip_by_block_rms(1.0), gtx.scale_by_lr(1e-3))
    """

    threshold: Hyper = required(hyper(within="[0, inf]"))

    sparse = touched_rows_only = True
    role = "clip"

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"norm": Norm(g, per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"factor": shrink_to(x.threshold, x.norm / x.size.clamp(min=1).sqrt())}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class zero_nans(Rule):
    """Replaces each NaN with 0. To drop the whole step instead, use `skip_nonfinite`.

    >>> tx = gtx.chain(gtx.zero_nans(), gtx.sgd(0.1))
    """

    sparse = touched_rows_only = True
    role = "clip"

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 1.0

    def apply(self, g: Tensor, x: View) -> Step:
        return torch.where(g.isnan(), 0.0, g), {}
