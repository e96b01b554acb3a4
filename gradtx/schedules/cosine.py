"""Schedules shaped like a cosine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, ScheduleRecord, hyper, whole
from gradtx.core.record import cleaned, required
from gradtx.schedules.piecewise import join_schedules
from gradtx.schedules.stretch import after_warmup, cosine_between, listed, progress


class cosine_decay_schedule(ScheduleRecord):
    """Falls along half a cosine from `init_value` to `alpha * init_value`, and stays there.

    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.

    >>> float(gtx.cosine_decay_schedule(1.0, decay_steps=100)(50))
    0.5
    """

    init_value: Hyper = required(hyper(within=ANY))
    decay_steps: int = required(whole())
    alpha: Hyper = hyper(0.0, ANY)
    exponent: Hyper = hyper(1.0)

    def at(self, step: Tensor, x: Any) -> Tensor:
        done = progress(step, 0, self.decay_steps)
        return cosine_between(x.init_value, x.alpha * x.init_value, done, x.exponent)


class warmup_cosine_decay_schedule(ScheduleRecord):
    """Rises in a line to `peak_value`, then falls along half a cosine to `end_value`.

    `decay_steps` is the length of the whole schedule, warm-up included.

    >>> float(gtx.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=10, decay_steps=110)(60))
    0.5
    """

    init_value: Hyper = required(hyper(within=ANY))
    peak_value: Hyper = required(hyper(within=ANY))
    warmup_steps: int = required(whole(least=0))
    decay_steps: int = required(whole())
    end_value: Hyper = hyper(0.0, ANY)
    exponent: Hyper = hyper(1.0)

    def validate(self) -> None:
        if self.decay_steps <= self.warmup_steps:
            raise ValueError(
                f"warmup_cosine_decay_schedule: decay_steps ({self.decay_steps}) includes the "
                f"warm-up, so it must exceed warmup_steps ({self.warmup_steps})"
            )

    def at(self, step: Tensor, x: Any) -> Tensor:
        done = progress(step, self.warmup_steps, self.decay_steps - self.warmup_steps)
        falling = cosine_between(x.peak_value, x.end_value, done, x.exponent)
        return after_warmup(step, x, self.warmup_steps, falling)


def _clean_cycles(value: Any, where: str) -> tuple[dict[str, Any], ...]:
    cycles = listed(value, where)
    if not cycles or not all(isinstance(cycle, Mapping) for cycle in cycles):
        raise ValueError(
            f"{where} must be one or more dicts of the arguments of warmup_cosine_decay_schedule; "
            f"got {value!r}"
        )
    return tuple(dict(cycle) for cycle in cycles)


class sgdr_schedule(ScheduleRecord):
    """Warm restarts: one `warmup_cosine_decay_schedule` after another, each given as a dict.

    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.

    >>> cycle = dict(init_value=0.0, peak_value=1.0, warmup_steps=2, decay_steps=10)
    >>> float(gtx.sgdr_schedule([cycle, cycle])(11))
    0.5
    """

    cosine_kwargs: Sequence[Mapping[str, Any]] = required(cleaned(_clean_cycles))

    def validate(self) -> None:
        self._cycles()

    def _cycles(self) -> join_schedules:
        cycles, starts = [], [0]
        for i, arguments in enumerate(self.cosine_kwargs):
            try:
                cycles.append(warmup_cosine_decay_schedule(**arguments))
            except (TypeError, ValueError) as error:
                raise type(error)(f"sgdr_schedule: cosine_kwargs[{i}]: {error}") from None
            starts.append(starts[-1] + cycles[-1].decay_steps)
        return join_schedules(cycles, starts[1:-1])

    def at(self, step: Tensor, x: Any) -> Tensor:
        return self._cycles()(step)
