"""Schedules that change by a constant factor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, ScheduleRecord, flag, hyper, whole
from gradtx.core.record import required
from gradtx.schedules.stretch import after_warmup, steps


def _decayed(
    given: exponential_decay | warmup_exponential_decay_schedule,
    start: Tensor,
    step: Tensor,
    x: Any,
) -> Tensor:
    if given.transition_steps <= 0:
        return start
    periods = (step - max(given.transition_begin, 0)).clamp(min=0) / given.transition_steps
    periods = periods.floor() if given.staircase else periods
    off = x.decay_rate == 0
    rate = torch.where(off, 1.0, x.decay_rate)
    value: Tensor = start * rate**periods
    if given.end_value is None:
        return value
    past = ~off & torch.where(rate < 1, value < x.end_value, value > x.end_value)
    # Growth that has overflowed behind the bound would put NaN in the derivatives.
    return torch.where(past, x.end_value, start * rate ** torch.where(past, 0.0, periods))


class exponential_decay(ScheduleRecord):
    """Changes by a factor of `decay_rate` every `transition_steps`.

        init_value * decay_rate^(max(step - transition_begin, 0) / transition_steps)

    `staircase` rounds the exponent down. `end_value` is a floor if `decay_rate` is below 1, and a
    ceiling otherwise. As in Optax, it stays at `init_value` if `decay_rate` is 0 or
    `transition_steps` is 0 or less, and a negative `transition_begin` counts as 0.

    >>> float(gtx.exponential_decay(1.0, transition_steps=10, decay_rate=0.5)(20))
    0.25
    """

    init_value: Hyper = required(hyper(within=ANY))
    transition_steps: int = required(steps())
    decay_rate: Hyper = required(hyper())
    transition_begin: int = steps(0)
    staircase: bool = flag()
    end_value: Hyper | None = hyper(None, ANY, none=math.nan)

    def at(self, step: Tensor, x: Any) -> Tensor:
        return _decayed(self, x.init_value, step, x)


class warmup_exponential_decay_schedule(ScheduleRecord):
    """Rises in a line to `peak_value`, then follows `exponential_decay`.

    `transition_begin` counts from the end of the warm-up.

    >>> float(gtx.warmup_exponential_decay_schedule(0.0, 1.0, 5, 10, decay_rate=0.5)(25))
    0.25
    """

    init_value: Hyper = required(hyper(within=ANY))
    peak_value: Hyper = required(hyper(within=ANY))
    warmup_steps: int = required(whole(least=0))
    transition_steps: int = required(steps())
    decay_rate: Hyper = required(hyper())
    transition_begin: int = steps(0)
    staircase: bool = flag()
    end_value: Hyper | None = hyper(None, ANY, none=math.nan)

    def at(self, step: Tensor, x: Any) -> Tensor:
        falling = _decayed(self, x.peak_value, step - self.warmup_steps, x)
        return after_warmup(step, x, self.warmup_steps, falling)
