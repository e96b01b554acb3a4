"""Wrappers that keep a second set of weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Follower,
    Hyper,
    Norm,
    Step,
    Sum,
    View,
    flag,
    hyper,
    required,
    safe_div,
    safe_pow,
    safe_sqrt,
    whole,
)
from gradtx.transforms.moments import Debiasing


class lookahead(Follower):
    """Every `sync_period` steps of `tx`, moves slow weights towards the parameters, and resets.

        slow = slow + slow_step_size (p - slow),  p = slow

    Each leaf counts its own steps, so one that misses a gradient synchronises later.
    With `evaluate_slow`, `eval_params` and `eval()` give the slow weights, as Optax evaluates.
    Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back", 2019.

    >>> tx = gtx.lookahead(gtx.adamw(1e-3), sync_period=5, slow_step_size=0.5)
    """

    sync_period: int = whole(5)
    slow_step_size: Hyper = hyper(0.5, "[0, 1]")
    _: KW_ONLY
    evaluate_slow: bool = flag()

    counts = True
    role = "finish"

    @property
    def evaluates(self) -> bool:
        return self.evaluate_slow

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"slow": param}

    def apply(self, g: Tensor, x: View) -> Step:
        sync, slow = x.count % self.sync_period == 0, x.slow.lerp(x.param + g, x.slow_step_size)
        return torch.where(sync, slow - x.param, g), {"slow": torch.where(sync, slow, x.slow)}

    def evaluated(self, x: View) -> Tensor:
        return x.slow


class average_params(Debiasing, Follower):
    """Keeps an average of the parameters after the updates of `tx`, for `eval_params` and `eval()`.

    Counting from 1, the samples are the weights after update `start + every`, `start + 2 every`
    and so on. Until a leaf has had a sample, its evaluation weights are its live ones. Polyak and
    Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.

    Updates are counted as for a schedule: from the start of the run, also after `reset_state` and
    `set_chain`, and without those that a gate holds back. A leaf without a gradient is sampled
    too, as in `AveragedModel`. One that joins late has the samples from then on. One that `only=`
    leaves out of a sample takes it at its next update.

    Args:
        decay: What each sample leaves of the earlier ones. The average is bias-corrected, and with
            `None` it is the plain mean. A schedule is read at the update that is sampled.
        start: How many updates pass before averaging begins.
        every: The number of updates from one sample to the next.
        use_buffers: Average the module's floating buffers too, such as BatchNorm's statistics, in
            float32 at least. It needs an `Optimizer` that has the module and all its trained
            parameters; a pickle of that then holds the module. A buffer is found by its name at
            each step, so it may be replaced or cast. It starts afresh if its shape changes, or
            `reset_state` takes all its module's parameters. Infinite values, as in a mask, stay
            live. So do buffers that are integers, 8-bit, non-persistent, sparse or expanded. With
            `tx.update`, put the buffers in `params` instead, with `None` for their gradients.

    >>> tx = gtx.average_params(gtx.adamw(1e-3), decay=0.999)
    >>> swa = gtx.average_params(gtx.sgd(0.05), None, start=7500, every=100, use_buffers=True)
    """

    decay: Hyper | None = hyper(0.999, "[0, 1)", none=0.0)
    _: KW_ONLY
    start: int = whole(0, least=0)
    every: int = whole(1)
    use_buffers: bool = flag()

    role = "final"
    missing_is_zero = True
    lasting = ("step",)

    @property
    def clocked(self) -> bool:  # type: ignore[override]
        """Without these options each update is a sample, which takes no further state."""
        return self.start > 0 or self.every > 1 or self.use_buffers

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("buffers",) if self.use_buffers else ()

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"average": param}

    def tallies(self) -> Mapping[str, float]:
        """`count` has a leaf's samples, and `last` the number of its last update, or 0."""
        return {**super().tallies(), **({"last": 0} if self.every > 1 else {})}

    def debiased(self) -> Sequence[str]:
        return ("decay",)

    def _samples_after(self, updates: Tensor) -> Tensor:
        return ((updates - self.start).clamp(min=0) / self.every).floor()

    def _with_sample(self, x: View) -> dict[str, Tensor]:
        """The share `w` of a new sample in the average, and the tallies that then change."""
        if self.decay is None:
            return {"w": 1 / x.count}
        return {**super().derive(x), "w": safe_div(1 - x.decay, self.next_weight(x, "decay"))}

    def derive(self, x: View) -> dict[str, Tensor]:
        if not self.clocked:
            return self._with_sample(x)
        before, now, last = x.step, x.step + 1, {}
        if self.every > 1:
            before, last = torch.where(x.last > 0, x.last.to(now.dtype), before), {"last": now}
        is_sample = self._samples_after(now) > self._samples_after(before)
        sampled = {**self._with_sample(x), "count": x.count}
        # Until its first sample, the average follows the weights.
        passed = {"w": (x.count == 1).to(now.dtype), "count": x.count - 1}
        passed |= {name: getattr(x, name) for name in sampled if name not in passed}
        return {k: torch.where(is_sample, sampled[k], passed[k]) for k in sampled} | last

    def apply(self, g: Tensor, x: View) -> Step:
        weights = x.param + g
        average = x.average.lerp(weights, x.w)
        if self.clocked:
            # An element's average starts again after an infinity, with which a buffer may begin.
            average = torch.where(_is_finite(x.average), average, weights)
            average = torch.where(x.stored_param.isinf(), math.inf, average)
            average = torch.where(x.w > 0, average, x.average)
        return g, {"average": average}

    def evaluated(self, x: View) -> Tensor:
        if not self.clocked:
            return x.average
        return torch.where((x.count > 0) & _is_finite(x.average), x.average, x.param)


def _is_finite(values: Tensor) -> Tensor:
    return values.abs() < math.inf


class schedule_free(Follower):
    """Trains at a point `y` between the iterates `z` of `tx` and their average `x`.

        z = z + u,  x = (1 - c) x + c z,  y = b1 x + (1 - b1) z

    `c` weights each step by the largest `lr` so far to the `weight_lr_power`; pass the rate that
    `tx` has. `tx` should have no momentum. Evaluate at `x`, by `eval_params` or the adapter's
    `eval()`. Defazio et al., "The Road Less Scheduled", 2024.

    >>> tx = gtx.schedule_free(gtx.sgd(0.5), 0.5)
    """

    # Ahead as in Optax, so that a warm-up from 0 gives its first step a weight.
    lr: Hyper = required(hyper(group=True, ahead=1))
    b1: Hyper = hyper(0.9, "(0, 1]")
    weight_lr_power: Hyper = hyper(2.0)

    role = "finish"

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"z": param}

    def tallies(self) -> Mapping[str, float]:
        return {"max_lr": 0.0, "weights": 0.0, "mix": 1.0}

    def derive(self, x: View) -> dict[str, Tensor]:
        max_lr = torch.where(x.lr >= x.max_lr, x.lr, x.max_lr)
        weight = torch.where(x.weight_lr_power == 0, 1.0, safe_pow(max_lr, x.weight_lr_power))
        c = safe_div(weight, x.weights + weight)
        # In terms of z - y, which is small, rather than of x, which would lose digits.
        of_gap, of_u = 1 - (1 - c) * x.b1 / x.mix, 1 - x.b1 * (1 - c)
        return {
            "max_lr": max_lr,
            "weights": x.weights + weight,
            "mix": x.b1,
            "of_gap": of_gap,
            "of_u": of_u,
        }

    def apply(self, g: Tensor, x: View) -> Step:
        return (x.z - x.param) * x.of_gap + g * x.of_u, {"z": x.z + g}

    def evaluated(self, x: View) -> Tensor:
        return x.z + (x.param - x.z) / x.mix


class mechanize(Follower):
    """Learns a scale `s` for the sum of `tx`'s updates, `p = p_0 + s sum(u)`. Give `tx` the rate 1.

    `s` is the sum of `num_betas` bettors, with memories from 10 to `10^num_betas` steps.
    Cutkosky et al., "Mechanic: A Learning Rate Tuner", 2023.

    >>> tx = gtx.mechanize(gtx.adam(1.0))
    """

    weight_decay: Hyper = hyper(1e-2)
    eps: Hyper = hyper(1e-8)
    s_init: Hyper = hyper(1e-6, "(0, inf)")
    num_betas: int = whole(6)
    _: KW_ONLY
    process_group: Any = None

    clocked = True
    needs = ("tiny_steps",)
    role = "finish"

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"origin": param}

    def shared(self) -> Mapping[str, Tensor]:
        return {k: torch.zeros(self.num_betas, dtype=torch.float64, device="cpu") for k in "smvr"}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        back = x.origin - x.param
        along = {"g_back": Sum(x.grad * back), "p_back": Sum(x.param * back)}
        return {**along, "g_norm": Norm(x.grad), "p_norm": Norm(x.param)}

    def derive(self, x: View) -> dict[str, Tensor]:
        bets = torch.where(x.step == 0, x.s_init, x.s)
        old = bets.sum() + x.eps
        pull = x.weight_decay * bets.sum() * x.g_norm / (x.p_norm + x.eps)
        h = (x.g_back + pull * x.p_back) / old
        betas = 1 - 0.1 ** torch.arange(1, self.num_betas + 1, dtype=h.dtype, device=h.device)
        m, v = (betas * x.m).maximum(h.abs() + x.eps), betas**2 * x.v + h * h
        r = betas * x.r + h.minimum(x.m).maximum(-x.m) * bets
        s = (x.s_init / self.num_betas * m + r.clamp(min=0)) / (safe_sqrt(v) + x.eps)
        return {"s": s, "m": m, "v": v, "r": r, "of_u": s.sum(), "of_moved": s.sum() / old - 1}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.of_u + (x.param - x.origin) * x.of_moved, {}
