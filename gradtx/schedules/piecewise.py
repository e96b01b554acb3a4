"""Schedules made of pieces that meet at given steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import ANY, Adaptive, Hyper, ScheduleRecord, Spec, hyper, value_at
from gradtx.core.record import cleaned, required
from gradtx.schedules.stretch import as_steps, cosine_between, listed, progress

_SCALE, _VALUE = Spec(), Spec(ANY)


def _one(spec: Spec, value: Any, where: str) -> Any:
    if isinstance(value, Adaptive):
        raise TypeError(f"{where}: {type(value).__name__} goes around a schedule, not inside one")
    if isinstance(value, Mapping):
        raise TypeError(f"{where} must be a number, a 0-d tensor or a schedule; got {value!r}")
    return spec.clean(value, where)


def _boundary(value: Any, where: str) -> int:
    # The keys of a JSON object are always text.
    step = as_steps(int(value) if isinstance(value, str) and value.isdecimal() else value, where)
    if step < 0:
        raise ValueError(f"{where} must be step 0 or later; got {step}")
    return step


def _clean_scales(value: Any, where: str) -> dict[int, Any] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{where} must be a dict of {{step: scale}}; got {value!r}")
    scales = {}
    for key, scale in value.items():
        step = _boundary(key, f"{where}: each key")
        if step in scales:
            raise ValueError(f"{where} has step {step} twice; keep one")
        scales[step] = _one(_SCALE, scale, f"{where}[{step}]")
    return {step: scales[step] for step in sorted(scales)}


def _clean_kind(value: Any, where: str) -> Any:
    if value not in ("linear", "cosine"):
        raise ValueError(f"{where} must be 'linear' or 'cosine'; got {value!r}")
    return value


def _clean_schedules(value: Any, where: str) -> tuple[Any, ...]:
    return tuple(_one(_VALUE, one, f"{where}[{i}]") for i, one in enumerate(listed(value, where)))


def _clean_boundaries(value: Any, where: str) -> tuple[int, ...]:
    found = [_boundary(one, f"{where}[{i}]") for i, one in enumerate(listed(value, where))]
    if found != sorted(found):
        raise ValueError(f"{where} count from step 0, so they must not decrease; got {found}")
    return tuple(found)


def interpolated(kind: str, step: Tensor, start: Tensor, scales: Mapping[int, Any]) -> Tensor:
    """The curve that leaves `start` at step 0, and has changed by each scale at its step."""
    value, begin = start, 0
    for boundary, scale in scales.items():
        end, done = start * value_at(scale, step), progress(step, begin, boundary - begin)
        piece = cosine_between(start, end, done) if kind == "cosine" else start.lerp(end, done)
        value = torch.where(step < begin, value, piece)
        start, begin = end, boundary
    return torch.where(step < begin, value, start)


class piecewise_constant_schedule(ScheduleRecord):
    """`init_value` times the scale of every boundary reached so far, as in torch's `MultiStepLR`.

    >>> float(gtx.piecewise_constant_schedule(1.0, {10: 0.5, 20: 0.5})(20))
    0.25
    """

    init_value: Hyper = required(hyper(within=ANY))
    boundaries_and_scales: Mapping[int, Hyper] | None = cleaned(_clean_scales, None)

    def at(self, step: Tensor, x: Any) -> Tensor:
        value: Tensor = x.init_value
        for boundary, scale in (self.boundaries_and_scales or {}).items():
            value = torch.where(step < boundary, value, value * value_at(scale, step))
        return value


class piecewise_interpolate_schedule(ScheduleRecord):
    """Meets `piecewise_constant_schedule` at each boundary, by way of lines or half cosines.

    >>> float(gtx.piecewise_interpolate_schedule("linear", 1.0, {10: 3.0, 20: 0.5})(5))
    2.0
    """

    interpolate_type: str = required(cleaned(_clean_kind))
    init_value: Hyper = required(hyper(within=ANY))
    boundaries_and_scales: Mapping[int, Hyper] | None = cleaned(_clean_scales, None)

    def at(self, step: Tensor, x: Any) -> Tensor:
        scales = self.boundaries_and_scales or {}
        return interpolated(self.interpolate_type, step, x.init_value, scales)


class join_schedules(ScheduleRecord):
    """One schedule after another. Each takes over at its boundary, and counts from 0 there.

    A number or 0-d tensor stands for a constant schedule.

    >>> float(gtx.join_schedules([1.0, gtx.linear_schedule(1.0, 0.0, 4)], boundaries=[10])(11))
    0.75
    """

    schedules: Sequence[Hyper] = required(cleaned(_clean_schedules))
    boundaries: Sequence[int] = required(cleaned(_clean_boundaries))

    def validate(self) -> None:
        if len(self.boundaries) != len(self.schedules) - 1:
            raise ValueError(
                f"join_schedules: got {len(self.schedules)} schedules and {len(self.boundaries)} "
                "boundaries; give one boundary for each schedule after the first"
            )

    def at(self, step: Tensor, x: Any) -> Tensor:
        value = step
        begins, ends = (0, *self.boundaries), (*self.boundaries, None)
        for i, (schedule, begin, end) in enumerate(zip(self.schedules, begins, ends, strict=True)):
            # Outside its own steps a piece may be NaN, which `where` would let into derivatives.
            own = (step - begin).clamp(min=0)
            piece = value_at(schedule, own if end is None else torch.where(step < end, own, 0.0))
            value = torch.where(step < begin, value, piece) if i else piece
        return value
