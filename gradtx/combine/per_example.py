"""Accumulation of per-example gradients: each micro-batch is clipped, and noise is added once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    Follower,
    Gate,
    Input,
    Transform,
    TreeRule,
    View,
    all_reduce,
    chain,
    freeze,
    is_transformed,
    moved,
    replace,
    store_state,
    value_at,
)
from gradtx.transforms.noise import (
    as_leaves,
    as_vector,
    clip_per_example,
    differentially_private_aggregate,
    examples_in,
)

_AGGREGATES = (clip_per_example, differentially_private_aggregate)


class accumulate_per_example(Gate, TreeRule):
    """The stage that `accumulate` runs as, in place of itself and of its chain's `aggregate`."""

    every: int
    aggregate: clip_per_example

    role = "clip"
    per_example = True
    missing_is_zero = True
    inputs: ClassVar = {"weight": Input(None, "object"), "flush": False}
    branches_on = ("open", "flush")
    lasting = ("draws", "windows")

    @property
    def private(self) -> bool:  # type: ignore[override]
        return self.aggregate.private

    def accept(self, path: str, param: Tensor) -> None:
        self.aggregate.accept(path, param)

    def shared(self) -> Mapping[str, int]:
        return {"taken": 0, "windows": 0}

    def start(self, params: Flat) -> Mapping[str, Tensor | Flat]:
        like = next(iter(params.values()), torch.empty(0, device="cpu"))
        return {
            **self.aggregate.start(params),
            "sum": {path: torch.zeros_like(param) for path, param in params.items()},
            "examples": like.new_zeros((), dtype=torch.int64),
            "largest_clip": like.new_zeros(()),
        }

    def derive(self, x: View) -> dict[str, Tensor]:
        done = opens = x.flush | (x.taken + 1 >= self.every)
        if self.aggregate.expected_batch_size is None:  # Otherwise an empty batch is a step too.
            opens = done & ((x.taken > 0) | x.present.any())
        return {
            "open": opens,
            "present": torch.ones_like(x.present),
            "taken": torch.where(done, 0, x.taken + 1),
            "windows": x.windows + opens,
            "window": x.windows.to(torch.float64),
        }

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, dict[str, Any]]:
        aggregate, device = self.aggregate, x.window.device
        self._check(grads, x)
        # Schedules count windows, as those of all the stages inside `accumulate` do.
        clip, opens = value_at(aggregate.l2_norm_clip, x.window), moved(x.open, device)
        # A tensor may change within a window, and the noise must cover every micro-batch.
        largest = torch.maximum(moved(state["largest_clip"], device, torch.float64), clip)
        total = aggregate.clipped_sum(grads, params, clip)
        after: dict[str, Any] = {}
        if isinstance(aggregate, differentially_private_aggregate) and (is_transformed() or x.open):
            deviation = opens * largest * value_at(aggregate.noise_multiplier, x.window)
            total = aggregate.with_noise(total, deviation, state["draws"], pure=x.pure)
            after["draws"] = moved(state["draws"], device) + opens
        only_flushes = not grads and (is_transformed() or bool(x.flush))
        total, examples = aggregate.over_ranks(total, examples_in(grads), only_flushes)
        total = total + as_vector(state["sum"], device)
        count = moved(state["examples"], device) + examples
        mean = total / (aggregate.expected_batch_size or count.clamp(min=1))
        after |= {
            "sum": as_leaves(torch.where(opens, 0.0, total), params),
            "examples": torch.where(opens, 0, count),
            "largest_clip": torch.where(opens, 0.0, largest),
        }
        return as_leaves(mean, params), after

    def _check(self, grads: Flat, x: View) -> None:
        weight, group = x.inputs["weight"], self.aggregate.process_group
        if weight is not None and weight != examples_in(grads):
            raise ValueError(
                f"accumulate counts each of these {examples_in(grads)} examples once, so it cannot "
                f"take weight={weight!r}; leave it out"
            )
        if group is None:
            return
        opening = all_reduce(moved(x.open, x.window.device, torch.float64), group, by_max=False)
        if opening.item() not in (0, group.size()):
            raise RuntimeError(
                "accumulate would end its window on some ranks only; give every rank the same "
                "flush=, and a rank without examples gradients whose leading axis is 0"
            )


class _Split(NamedTuple):
    """A transform that starts with a per-example stage, taken apart."""

    freezes: list[Transform]
    aggregate: clip_per_example
    rest: Transform


def _split(tx: Transform) -> _Split | None:
    # Not a user's subclass, whose own `update_tree` would never be called.
    if isinstance(tx, clip_per_example) and type(tx) in _AGGREGATES:
        return _Split([], tx, chain())
    if isinstance(tx, (Follower, store_state)) and (inner := _split(tx.tx)) is not None:
        return _Split(inner.freezes, inner.aggregate, replace(tx, tx=inner.rest))
    if not (isinstance(tx, chain) and tx.txs):
        return None
    first, others = tx.txs[0], tx.txs[1:]
    if isinstance(first, freeze) and (inner := _split(chain(*others))) is not None:
        return _Split([first, *inner.freezes], inner.aggregate, inner.rest)
    if (inner := _split(first)) is not None:
        return _Split(inner.freezes, inner.aggregate, chain(inner.rest, *others))
    return None


def accumulating_examples(tx: Transform, every: int) -> Transform | None:
    """What `accumulate(tx, every)` runs as, if `tx` starts with a per-example stage."""
    if (parts := _split(tx)) is None:
        return None
    return chain(*parts.freezes, accumulate_per_example(parts.rest, every, parts.aggregate))
