"""Schedules that are powers of the step count."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, Schedule, hyper, whole


def progress(step: Tensor, begin: float, length: float) -> Tensor:
    """How far `step` is through a stretch of steps, from 0 to 1. An empty one never starts."""
    return ((step - begin) / length).clamp(0, 1) if length > 0 else step * 0


class linear_schedule(Schedule):
    """Goes in a straight line from `init_value` to `end_value`, and stays there.

    With no `transition_steps` it stays at `init_value`, as Optax's does.

    >>> float(gtx.linear_schedule(1.0, 0.0, transition_steps=4)(1))
    0.75
    """

    init_value: Hyper = hyper(within=ANY)
    end_value: Hyper = hyper(within=ANY)
    transition_steps: int = whole(least=0)
    transition_begin: int = whole(0, least=0)

    def at(self, step: Tensor, x: Any) -> Tensor:
        done = progress(step, self.transition_begin, self.transition_steps)
        return x.init_value * (1 - done) + x.end_value * done  # type: ignore[no-any-return]


class noam_schedule(Schedule):
    """The Transformer's rate: a linear warm-up, then the inverse square root of the step.

        scale / sqrt(model_dim) * min(t^-0.5, t * warmup_steps^-1.5),  t = 1, 2, ...

    Vaswani et al., "Attention Is All You Need", 2017.

    >>> float(gtx.noam_schedule(model_dim=16, warmup_steps=4)(3))
    0.125
    """

    model_dim: int = whole()
    warmup_steps: int = whole()
    scale: Hyper = hyper(1.0)

    def at(self, step: Tensor, x: Any) -> Tensor:
        t = step + 1
        return x.scale * self.model_dim**-0.5 * t.rsqrt().minimum(t * self.warmup_steps**-1.5)
