"""A limit on the gradient's norm that follows its running mean and variance."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import Hyper, Norm, Rule, Step, View, hyper, safe_div, safe_sqrt, whole
from gradtx.transforms.clipping import shrink_to

#: The shared state of the statistics. `seen` counts the norms that have gone into them.
NORM_STATISTICS: Mapping[str, float | int] = {"mean": 0.0, "variance": 0.0, "seen": 0}
# As a share of the mean. With no deviation at all, the limit could never rise.
_LEAST_DEVIATION = 0.01
# The warm-up has no limit yet, so a norm counts as at most this many times the mean.
_WARMUP_CAP = 10.0


def margin(x: View) -> Tensor:
    """How far above the mean a norm may be."""
    return x.z_threshold * safe_sqrt(x.variance).maximum(_LEAST_DEVIATION * x.mean)


def norm_limit(x: View, warmup_steps: int) -> Tensor:
    """The largest norm that is no spike."""
    return torch.where(x.seen < warmup_steps, math.inf, x.mean + margin(x))


def next_statistics(x: View, norm: Tensor, warmup_steps: int) -> dict[str, Tensor]:
    """The statistics after a step whose `grad_norm` counts as `norm`."""
    telling = (x.grad_norm > 0) & (x.grad_norm < math.inf)
    norm, warming = torch.where(telling, norm, 0.0), x.seen < warmup_steps
    # Only the second norm can show that the first was a spike.
    before = torch.where(warming & (x.seen == 1), x.mean.minimum(_WARMUP_CAP * norm), x.mean)
    norm = torch.where(warming & (x.seen > 0), norm.minimum(_WARMUP_CAP * before), norm)
    weight = torch.where(warming, 1 / (x.seen + 1).to(norm.dtype), 1 - x.decay)
    mean = before + weight * (norm - before)
    # In the warm-up this is Welford's update, which gives the plain variance of the norms so far.
    square = (norm - mean) * (norm - torch.where(warming, before, mean))
    return {
        "mean": torch.where(telling, mean, x.mean),
        "variance": torch.where(telling, x.variance + weight * (square - x.variance), x.variance),
        "seen": x.seen + telling,
    }


class clip_spikes(Rule):
    """ZClip: scales down a gradient whose norm `n` is far above that of the recent ones.

        z = (n - mean) / sqrt(variance)
        n' = mean + sqrt(variance) z_threshold^2 / z  if z > z_threshold, else n
        u = g n' / n
        mean = decay mean + (1 - decay) n'
        variance = decay variance + (1 - decay) (n' - mean)^2

    So the larger a spike, the nearer to the mean it ends. The first `warmup_steps` are not clipped,
    and start the statistics with their plain mean and variance. The metric `grad_norm` is `n`, and
    `grad_norm_limit` the norm above which this step was a spike. Where ranks hold different leaves,
    pass their `process_group`. A NaN or inf passes on, as from `clip_by_global_norm`: to drop that
    step, add `skip_nonfinite`.

    Beyond the paper, so that the statistics neither stick nor take harm: a spike that follows
    another counts in them as the limit, which so follows a lasting rise, a tenfold one within 100
    steps by default; the deviation is at least 1% of the mean; in the warm-up a norm counts as at
    most 10 times the mean; and one that is 0 or not finite does not count.
    Kumar et al., "ZClip: Adaptive Spike Mitigation for LLM Pre-Training", 2025.

    >>> tx = gtx.chain(gtx.clip_spikes(), gtx.adamw(1e-3))
    """

    z_threshold: Hyper = hyper(2.5, "(0, inf)")
    decay: Hyper = hyper(0.97, "(0, 1)")
    warmup_steps: int = whole(25)
    _: KW_ONLY
    process_group: Any = None

    reports = ("grad_norm", "grad_norm_limit")
    sparse = touched_rows_only = True
    role = "clip"
    optional = True

    def shared(self) -> Mapping[str, float | int | bool]:
        return {**NORM_STATISTICS, "spiked": False}

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"grad_norm": Norm(g)}

    def derive(self, x: View) -> dict[str, Tensor]:
        norm, limit = x.grad_norm, norm_limit(x, self.warmup_steps)
        spike = norm > limit
        clipped = torch.where(spike, x.mean + safe_div(margin(x) ** 2, norm - x.mean), norm)
        counted = torch.where(spike & x.spiked, limit, clipped)
        return {
            "factor": shrink_to(clipped, norm),
            "grad_norm_limit": limit,
            "spiked": torch.where(norm > 0, spike, x.spiked),
            **next_statistics(x, counted, self.warmup_steps),
        }

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}
