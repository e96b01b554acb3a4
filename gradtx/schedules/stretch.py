"""Stretches of steps: how one is declared, and the curves that cross it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gradtx.core.record import cleaned


def as_steps(value: Any, where: str) -> int:
    """A whole number of either sign."""
    exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not exact:
        raise ValueError(f"{where} must be a whole number of steps; got {value!r}")
    return int(value)


def steps(default: Any = MISSING) -> Any:
    """Declare a count of steps that may be negative, as `total - warmup` is in a short run."""
    return cleaned(as_steps, default)


def listed(value: Any, where: str) -> tuple[Any, ...]:
    """A copy of a list, which may be OmegaConf's."""
    if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable):
        raise TypeError(f"{where} must be a list; got {value!r}")
    return tuple(value)


def progress(step: Tensor, begin: float, length: float) -> Tensor:
    """How far `step` is through a stretch of steps, from 0 to 1. An empty one never starts."""
    return ((step - max(begin, 0)) / length).clamp(0, 1) if length > 0 else step * 0


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """`base ** exponent` for an exponent of 0 or more, with finite derivatives in both at 0."""
    zero = base == 0
    return torch.where(zero & (exponent != 0), 0.0, torch.where(zero, 1.0, base) ** exponent)


def cosine_between(
    start: Tensor, end: Tensor, done: Tensor, exponent: Tensor | None = None
) -> Tensor:
    """Half a cosine wave from `start` to `end`, as `done` goes from 0 to 1."""
    left = (1 + torch.cos(math.pi * done)) / 2
    return end + (start - end) * (left if exponent is None else power(left, exponent))


def after_warmup(step: Tensor, x: Any, warmup_steps: int, later: Tensor) -> Tensor:
    """A line from `x.init_value` to `x.peak_value`, and `later` once the warm-up is over."""
    rising = x.init_value.lerp(x.peak_value, progress(step, 0, warmup_steps))
    return torch.where(step < warmup_steps, rising, later)
