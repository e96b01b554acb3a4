"""Wrappers that decide whether their transform steps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.combine.per_example import accumulating_examples
from gradtx.kit import Gate, Hyper, Input, Norm, Step, Sum, Transform, View, hyper, required, whole

#: In a skipping gate's state: how many of the last steps it has skipped.
CONSECUTIVE = "consecutive_skips"


class accumulate(Gate):
    """Steps `tx` on the mean of `every` gradients, and emits zeros in between.

    The input `weight=` weights a gradient in the mean, for example by its number of tokens.
    `flush=True` ends the window early. A missing gradient counts as zeros in the mean, and a leaf
    with none in the whole window is skipped. `tx`'s schedules count applied updates.
    Around a chain that starts with a per-example stage, such as `dpsgd`, it takes the mean over
    all the window's examples, and noise is added once.

    >>> tx = gtx.accumulate(gtx.adamw(1e-3), every=4)
    """

    every: int = required(whole())

    inputs: ClassVar = {"weight": Input(1.0, within="[0, inf)"), "flush": False}
    sparse = True
    missing_is_zero = True

    def runs_as(self) -> Transform | None:
        return accumulating_examples(self.tx, self.every)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"sum": 0.0}

    def tallies(self) -> Mapping[str, bool]:
        return {"seen": False}

    def shared(self) -> Mapping[str, float | int]:
        return {"taken": 0, "weight_sum": 0.0}

    def derive(self, x: View) -> dict[str, Tensor]:
        # A flush without gradients only ends the window: it is not one more batch in the mean.
        bare_flush = x.flush & ~x.any_present
        weight_sum = x.weight_sum + torch.where(bare_flush, 0.0, x.weight)
        done, seen = x.flush | (x.taken + 1 >= self.every), x.seen | x.present
        return {
            "open": done & (weight_sum > 0),
            "present": seen,
            "done": done,
            "share": 1 / torch.where(weight_sum > 0, weight_sum, 1.0),
            "seen": seen & ~done,
            "taken": torch.where(done, 0, x.taken + 1),
            "weight_sum": torch.where(done, 0.0, weight_sum),
        }

    def apply(self, g: Tensor, x: View) -> Step:
        # Multiplying by 0 would not remove a NaN, here or below.
        total = x.sum + torch.where(x.weight == 0, 0.0, g) * x.weight
        return total * x.share, {"sum": torch.where(x.done, 0.0, total)}


class _Skip(Gate):
    _: KW_ONLY
    process_group: Any = None
    max_consecutive_skips: int | None = whole(100, least=0, optional=True)

    reports = ("skipped_steps",)
    sparse = True

    def shared(self) -> Mapping[str, int]:
        return {"skipped_steps": 0, CONSECUTIVE: 0}

    def _unless(self, skip: Tensor, x: View) -> dict[str, Tensor]:
        run = torch.where(skip, x.consecutive_skips + 1, 0)
        return {"open": ~skip, "skipped_steps": x.skipped_steps + skip, CONSECUTIVE: run}

    def alarms(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        most = self.max_consecutive_skips
        if most is None:
            return {}
        message = (
            f"{type(self).__name__} has skipped more than {most} steps in a row, so training has "
            "stopped. Call inspect() after backward to see where the gradients go wrong, or raise "
            "max_consecutive_skips"
        )
        return {message: state[CONSECUTIVE] > most}

    def upgraded(self, held: dict[str, Any]) -> dict[str, Any]:
        if CONSECUTIVE in held or "skipped_steps" not in held:
            return held
        return {**held, CONSECUTIVE: torch.zeros_like(held["skipped_steps"])}


class skip_nonfinite(_Skip):
    """Skips a step whose gradients hold a NaN or inf: no parameter or state of `tx` changes.

    The metric `skipped_steps` counts them, and `tx`'s metrics are those of the skipped step. Only
    a norm of the finished update is 0 then, as is one after a stage on matrices or of your own.
    Around `accumulate` it drops one micro-batch; inside, the whole window. Where ranks hold
    different leaves, pass their `process_group`.

    After more than `max_consecutive_skips` in a row the step raises; None never does. Off the CPU
    that may be up to 31 steps late. Under `vmap`, where other members may be well, nothing raises.

    >>> tx = gtx.skip_nonfinite(gtx.adamw(1e-3))
    """

    touched_rows_only = True

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"largest": Norm(g, math.inf)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return self._unless(~(x.largest < math.inf), x)


class skip_large_updates(_Skip):
    """As `skip_nonfinite`, and also skips a step whose squared norm reaches `max_squared_norm`.

    >>> tx = gtx.skip_large_updates(gtx.adamw(1e-3), max_squared_norm=1e4)
    """

    max_squared_norm: Hyper = required(hyper(within="[0, inf]"))

    touched_rows_only = True

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        return {"square": Sum(g * g)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return self._unless(~(x.square < x.max_squared_norm), x)
