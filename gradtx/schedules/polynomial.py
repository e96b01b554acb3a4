"""Schedules that are powers of the step count."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, ScheduleRecord, hyper, whole
from gradtx.core.record import required
from gradtx.schedules.stretch import power, progress, steps


class constant_schedule(ScheduleRecord):
    """The same value at every step. Wherever a schedule goes, the plain number does too.

    >>> float(gtx.constant_schedule(0.5)(7))
    0.5
    """

    value: Hyper = required(hyper(within=ANY))

    def at(self, step: Tensor, x: Any) -> Tensor:
        return x.value  # type: ignore[no-any-return]


class linear_schedule(ScheduleRecord):
    """Goes in a straight line from `init_value` to `end_value`, and stays there.

    As in Optax, it stays at `init_value` if `transition_steps` is 0 or less, and a negative
    `transition_begin` counts as 0.

    >>> float(gtx.linear_schedule(1.0, 0.0, transition_steps=4)(1))
    0.75
    """

    init_value: Hyper = required(hyper(within=ANY))
    end_value: Hyper = required(hyper(within=ANY))
    transition_steps: int = required(steps())
    transition_begin: int = steps(0)

    def at(self, step: Tensor, x: Any) -> Tensor:
        done = progress(step, self.transition_begin, self.transition_steps)
        return x.init_value * (1 - done) + x.end_value * done  # type: ignore[no-any-return]


class polynomial_schedule(ScheduleRecord):
    """Goes from `init_value` to `end_value` along a power of the steps left, and stays there.

        end_value + (init_value - end_value) * (1 - done)^power

    `done` goes from 0 to 1 over `transition_steps`, with the edge cases of `linear_schedule`.

    >>> float(gtx.polynomial_schedule(1.0, 0.0, power=2, transition_steps=4)(2))
    0.25
    """

    init_value: Hyper = required(hyper(within=ANY))
    end_value: Hyper = required(hyper(within=ANY))
    power: Hyper = required(hyper())
    transition_steps: int = required(steps())
    transition_begin: int = steps(0)

    def at(self, step: Tensor, x: Any) -> Tensor:
        left = 1 - progress(step, self.transition_begin, self.transition_steps)
        return torch.lerp(x.end_value, x.init_value, power(left, x.power))


class noam_schedule(ScheduleRecord):
    """The Transformer's rate: a linear warm-up, then the inverse square root of the step.

        scale / sqrt(model_dim) * min(t^-0.5, t * warmup_steps^-1.5),  t = 1, 2, ...

    Vaswani et al., "Attention Is All You Need", 2017.

    >>> float(gtx.noam_schedule(model_dim=16, warmup_steps=4)(3))
    0.125
    """

    model_dim: int = required(whole())
    warmup_steps: int = required(whole())
    scale: Hyper = hyper(1.0)

    def at(self, step: Tensor, x: Any) -> Tensor:
        t = step + 1
        return x.scale * self.model_dim**-0.5 * t.rsqrt().minimum(t * self.warmup_steps**-1.5)
