"""A gate that skips the steps at which the gradient's norm jumps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from gradtx.combine.gates import _Skip
from gradtx.kit import Hyper, Norm, View, hyper, whole
from gradtx.transforms.spikes import NORM_STATISTICS, next_statistics, norm_limit


class skip_spikes(_Skip):
    """As `skip_nonfinite`, and also skips a step whose norm `n` is far above the recent ones.

        limit = mean + z_threshold sqrt(variance)
        skip if n > limit
        n' = min(n, limit)
        mean = decay mean + (1 - decay) n'
        variance = decay variance + (1 - decay) (n' - mean)^2

    The statistics, their warm-up and the metrics `grad_norm` and `grad_norm_limit` are as in
    `clip_spikes`. Each spike raises the limit a little, so norms that stay high, or often come
    back, pass in the end: a tenfold rise after at most 30 skips, with the defaults. Those match the
    skip-step optimizer of OLMo-core, which has a window of 128 steps, and also watches the loss.

    >>> tx = gtx.skip_spikes(gtx.adamw(1e-3))
    """

    z_threshold: Hyper = hyper(6.0, "(0, inf)")
    decay: Hyper = hyper(0.985, "(0, 1)")
    warmup_steps: int = whole(64)

    reports: ClassVar[Any] = (*_Skip.reports, "grad_norm", "grad_norm_limit")
    touched_rows_only = True
    optional = True

    def shared(self) -> Mapping[str, Any]:
        return {**super().shared(), **NORM_STATISTICS}

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"grad_norm": Norm(g)}

    def derive(self, x: View) -> dict[str, Tensor]:
        norm, limit = x.grad_norm, norm_limit(x, self.warmup_steps)
        return {
            **self._unless((norm > limit) | ~(norm < math.inf), x),
            "grad_norm_limit": limit,
            **next_statistics(x, norm.minimum(limit), self.warmup_steps),
        }
