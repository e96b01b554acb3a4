"""A stage's `Reduce`, unfused. The interpreter and the engine run it, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.shards import Lane
from gradtx.step import plan as p
from gradtx.step.example import without_values
from gradtx.step.whole import axes
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.stacking import Busy, Results, for_each
from gradtx.step.whole.ways import Ways, busy_leaves, dealt, in_full_precision


class _Shelf:
    """Keeps small tensors in one that grows, if it `packs`.

    Each that outlived its batch would pin a block that the batch has freed, and on the CPU the
    process could grow by several times the parameters' bytes.
    """

    def __init__(self, packs: bool) -> None:
        self._packs = packs
        self._loose: list[Tensor] = []
        self._spans: list[tuple[Hashable, int, tuple[int, ...]]] = []
        self._packed: dict[Hashable, tuple[Tensor, int]] = {}

    def put(self, tensor: Tensor) -> None:
        if not self._packs:
            self._loose.append(tensor)
            return
        kind = tensor.dtype, tensor.device
        packed, start = self._packed.get(kind) or (tensor.new_empty(0), 0)
        end = start + tensor.numel()
        if end > len(packed):
            packed = torch.cat([packed, packed.new_empty(end)])
        packed[start:end] = tensor.flatten()
        self._packed[kind] = packed, end
        self._spans.append((kind, start, tuple(tensor.shape)))

    def tensors(self) -> list[Tensor]:
        """All that have been put, in order."""
        return self._loose + [
            self._packed[kind][0][start : start + math.prod(shape)].view(shape)
            for kind, start, shape in self._spans
        ]


class _Found(NamedTuple):
    """What one leaf's part of a statistic is."""

    name: str
    stat: Sum
    #: None if it is a scalar.
    span: axes.Span | None
    leaf: int = 0
    lanes: Sequence[Lane] = ()
    gathered: bool = False


class _Measurement:
    """One `Reduce`, as its batches come."""

    def __init__(self, frame: Frame, step: p.Reduce) -> None:
        self._frame, self._step = frame, step
        self.found: list[_Found] = []
        self.parts = _Shelf(packs=frame.stacks and frame.plan.device.type == "cpu")
        self._kinds: dict[Hashable, _Found] = {}

    def _measure(self, leaf: WholeLeaf, update: Tensor) -> Results:
        """The parts of a leaf, or of a stack of them, by keys that `_kinds` explains."""
        results: Results = {}
        for name, (stat, terms) in leaf.measure(self._step, update).items():
            span = None
            if stat.is_along_axes:
                what = f"{self._step.on.stage.name}: {name!r} of {leaf.path!r}"
                span = axes.span_of(stat, leaf.form.real_shape, what)
                part = axes.part_of(span, terms, update.shape, stat.by_max)
            else:
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
            key = name, leaf.index
            results[key], self._kinds[key] = part, _Found(name, without_values(stat), span)
        return results

    def _note(self, i: int, results: Results, lanes: Sequence[Lane], gathered: bool) -> None:
        for key, part in results.items():
            self.found.append(self._kinds[key]._replace(leaf=i, lanes=lanes, gathered=gathered))
            self.parts.put(part)

    def add(self, members: Sequence[int]) -> None:
        step = self._step
        ways = Ways(step, busy_leaves(self._frame, step, members))
        groups: list[tuple[list[Busy], tuple[Lane, ...]]] = [(ways.whole, ())]
        for lanes, busy in ways.gathered.items():
            groups.append((list(dealt(step.on, busy, lanes, to_all=True)[1].values()), lanes))
        for busy, lanes in groups:
            for (leaf, _), results in zip(busy, for_each(step, self._measure, busy), strict=True):
                self._note(leaf.index, results, lanes, len(lanes) > 0)
        for (leaf, update), lanes in ways.shards:
            self._note(leaf.index, self._measure(leaf, update), lanes, False)


def reduce(
    frame: Frame, step: p.Reduce, batches: Iterable[Sequence[int]]
) -> dict[str, tuple[Sum, Tensor]]:
    """Each scalar statistic that some leaf adds to, with a vector of the members' parts.

    Those along axes are completed here, and go in the frame.
    """
    plan, stage, measurement = frame.plan, step.on.stage, _Measurement(frame, step)
    for members in () if frame.is_shut(step.on) else batches:
        in_full_precision(plan.device_types, partial(measurement.add, members))
    stats: dict[str, Sum] = {}
    parts: dict[str, dict[int, Tensor]] = {}
    along: dict[tuple[str, int], axes.Part] = {}
    for found, part in zip(measurement.found, measurement.parts.tensors(), strict=True):
        name, stat, span, i, lanes, gathered = found
        if span is not None:
            along[name, i] = axes.Part(stat, span, part, lanes, gathered)
            continue
        # The ranks' parts are added up later, so only one may count a gathered leaf.
        repeats = gathered and any([lane.rank for lane in lanes if lane.axis is not None])
        stats[name] = stat
        parts.setdefault(name, {})[i] = torch.zeros_like(part) if repeats else part
    for (name, i), statistic in zip(along, axes.completed(list(along.values())), strict=True):
        frame.statistics.setdefault((stage.name, i), {})[name] = statistic
    return {
        name: (stat, _as_vector([parts[name].get(i) for i in stage.members], plan.device))
        for name, stat in stats.items()
    }


def _as_vector(parts: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Single numbers, or zeros for None, in float64. Those that lie together go in one copy."""
    given = [part for part in parts if part is not None]
    if any([(part.device, part.dtype) != (given[0].device, given[0].dtype) for part in given]):
        parts = [None if part is None else moved(part, device, torch.float64) for part in parts]
        given = [part for part in parts if part is not None]
    zero = given[0].new_zeros(())
    stacked = torch.stack([zero if part is None else part for part in parts])
    return moved(stacked, device, torch.float64)
