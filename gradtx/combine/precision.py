"""Keeping state and parameters in few bits."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.kit import (
    Rule,
    Seed,
    Step,
    View,
    dither,
    dither_offset,
    rounded,
    seed_field,
    store_state,
)

# Released pickles look for `store_state` here.
__all__ = ["round_stochastically", "store_state"]


class round_stochastically(Rule):
    """Last in a chain, rounds 16-bit parameters up or down at random, so that the mean is exact.

    Rounding to the nearest would drop every update below half the gap between two values, which
    for a bfloat16 weight of 1 is 0.002. Gupta et al., "Deep Learning with Limited Numerical
    Precision", 2015.

    >>> tx = gtx.chain(gtx.adamw(1e-4), gtx.round_stochastically())
    """

    seed: Seed = seed_field()

    role = "final"
    clocked = True
    sparse = touched_rows_only = True

    def covers(self, path: str, param: Tensor) -> bool:
        return param.dtype in (torch.bfloat16, torch.float16)

    def constants(self, path: str, param: Tensor) -> Mapping[str, float]:
        limits = torch.finfo(param.dtype)
        return {"eps": limits.eps, "tiny": max(limits.tiny, 2.0**-100)}

    def shared(self) -> Mapping[str, Seed]:
        return {"seed": self.seed}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"offset": dither_offset(x.seed, x.step, x.salt)}

    def apply(self, g: Tensor, x: View) -> Step:
        return rounded(x.param + g, dither(x.offset, x.position), x.eps, x.tiny) - x.param, {}
