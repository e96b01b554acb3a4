"""Schedules for runs whose length is not fixed in advance: a warm-up, then a level or slow fall."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, ScheduleRecord, choice, hyper, whole
from gradtx.core.record import required
from gradtx.core.rules.maths import safe_sqrt
from gradtx.schedules.stretch import after_warmup, cosine_between, progress


class warmup_constant_schedule(ScheduleRecord):
    """Rises in a line to `peak_value`, and stays there.

    With no `warmup_steps` it starts at `peak_value`. Optax's would stay at `init_value` for good.

    >>> float(gtx.warmup_constant_schedule(0.0, 1.0, warmup_steps=4)(1))
    0.25
    """

    init_value: Hyper = required(hyper(within=ANY))
    peak_value: Hyper = required(hyper(within=ANY))
    warmup_steps: int = required(whole(least=0))

    def at(self, step: Tensor, x: Any) -> Tensor:
        return after_warmup(step, x, self.warmup_steps, x.peak_value)


class warmup_stable_decay_schedule(ScheduleRecord):
    """Rises in a line to `peak_value`, holds it, then falls to `end_value` and stays there.

    The three counts are the lengths of the three phases. As `done` goes from 0 to 1 in the last,
    the share of the fall that is left is `1 - done`, `(1 + cos(pi * done)) / 2` or
    `1 - sqrt(done)`, by `decay_type`. Hu et al., "MiniCPM", 2024; Hägele et al., "Scaling Laws and
    Compute-Optimal Training Beyond Fixed Training Durations", 2024.

    >>> float(gtx.warmup_stable_decay_schedule(0.0, 1.0, 10, 70, cooldown_steps=20)(90))
    0.5
    """

    init_value: Hyper = required(hyper(within=ANY))
    peak_value: Hyper = required(hyper(within=ANY))
    warmup_steps: int = required(whole(least=0))
    stable_steps: int = required(whole(least=0))
    # Not `decay_steps`, which in the cosine schedules is the length of all the phases together.
    cooldown_steps: int = required(whole())
    end_value: Hyper = hyper(0.0, ANY)
    decay_type: str = choice("linear", "cosine", "1-sqrt")

    def at(self, step: Tensor, x: Any) -> Tensor:
        done = progress(step, self.warmup_steps + self.stable_steps, self.cooldown_steps)
        if self.decay_type == "cosine":
            falling = cosine_between(x.peak_value, x.end_value, done)
        else:
            done = safe_sqrt(done) if self.decay_type == "1-sqrt" else done
            falling = torch.lerp(x.peak_value, x.end_value, done)
        return after_warmup(step, x, self.warmup_steps, falling)


class inverse_sqrt_schedule(ScheduleRecord):
    """Rises in a line to `peak_value`, then falls as the inverse square root of the step.

        peak_value / sqrt(1 + (step - warmup_steps) / timescale)

    `timescale` is by default `warmup_steps`, or 1 with no warm-up, which makes this
    `peak_value * sqrt(warmup_steps / step)`. Zhai et al., "Scaling Vision Transformers", 2022.

    >>> float(gtx.inverse_sqrt_schedule(0.0, 1.0, warmup_steps=100)(400))
    0.5
    """

    init_value: Hyper = required(hyper(within=ANY))
    peak_value: Hyper = required(hyper(within=ANY))
    warmup_steps: int = required(whole(least=0))
    timescale: int | None = whole(None)

    def at(self, step: Tensor, x: Any) -> Tensor:
        timescale = self.timescale or self.warmup_steps or 1
        falling = x.peak_value / (1 + (step - self.warmup_steps).clamp(min=0) / timescale).sqrt()
        return after_warmup(step, x, self.warmup_steps, falling)
