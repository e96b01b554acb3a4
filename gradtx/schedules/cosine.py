"""Schedules shaped like a cosine."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, Schedule, hyper, whole
from gradtx.core.maths import safe_pow
from gradtx.schedules.polynomial import progress


def cosine_between(start: Tensor, end: Tensor, done: Tensor, exponent: Any = 1.0) -> Tensor:
    """Half a cosine wave from `start` to `end`, as `done` goes from 0 to 1."""
    return end + (start - end) * safe_pow((1 + torch.cos(math.pi * done)) / 2, exponent)


class cosine_decay_schedule(Schedule):
    """Falls along half a cosine from `init_value` to `alpha * init_value`, and stays there.

    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.

    >>> float(gtx.cosine_decay_schedule(1.0, decay_steps=100)(50))
    0.5
    """

    init_value: Hyper = hyper(within=ANY)
    decay_steps: int = whole()
    alpha: Hyper = hyper(0.0, ANY)
    exponent: Hyper = hyper(1.0, "(0, inf)")

    def at(self, step: Tensor, x: Any) -> Tensor:
        done = progress(step, 0, self.decay_steps)
        return cosine_between(x.init_value, x.alpha * x.init_value, done, x.exponent)


class warmup_cosine_decay_schedule(Schedule):
    """Rises in a line to `peak_value`, then falls along half a cosine to `end_value`.

    `decay_steps` is the length of the whole schedule, warm-up included.

    >>> float(gtx.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=10, decay_steps=110)(60))
    0.5
    """

    init_value: Hyper = hyper(within=ANY)
    peak_value: Hyper = hyper(within=ANY)
    warmup_steps: int = whole(least=0)
    decay_steps: int = whole()
    end_value: Hyper = hyper(0.0, ANY)
    exponent: Hyper = hyper(1.0, "(0, inf)")

    def validate(self) -> None:
        if self.decay_steps <= self.warmup_steps:
            raise ValueError(
                f"warmup_cosine_decay_schedule: decay_steps ({self.decay_steps}) includes the "
                f"warm-up, so it must exceed warmup_steps ({self.warmup_steps})"
            )

    def at(self, step: Tensor, x: Any) -> Tensor:
        rising = x.init_value.lerp(x.peak_value, progress(step, 0, self.warmup_steps))
        done = progress(step, self.warmup_steps, self.decay_steps - self.warmup_steps)
        falling = cosine_between(x.peak_value, x.end_value, done, x.exponent)
        return torch.where(step < self.warmup_steps, rising, falling)
