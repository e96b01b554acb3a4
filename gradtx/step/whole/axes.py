"""Statistics along some axes of a leaf: each rank's part of one, and the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum, reduced
from gradtx.core.tensors.shards import MeshDim, aligned_splits, own_part
from gradtx.ranks import collectives as ranks
from gradtx.step.whole.frame import AxisStatistic


class Axes(NamedTuple):
    """What a statistic runs over, in one leaf."""

    #: The shape of the whole leaf, and the axes that go. Those of length 1 are always among them.
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    blocks: tuple[int, ...] | None

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple([1 if axis in self.axes else n for axis, n in enumerate(self.shape)])


def span_of(stat: Sum, shape: tuple[int, ...], what: str) -> Axes:
    rank = len(shape)
    given = range(1, rank) if stat.axis is None else stat.axis
    axes = [axis + rank if axis < 0 else axis for axis in given]
    if len(set(axes)) < len(axes) or not all([0 <= axis < rank for axis in axes]):
        raise ValueError(f"{what}: axis={stat.axis} does not name distinct axes of shape {shape}")
    blocks = stat.blocks
    if blocks is not None and (not rank or 0 in axes or sum(blocks) != shape[0]):
        raise ValueError(
            f"{what}: blocks={blocks} must add up to the first axis of shape {shape}, which must "
            "not be in axis="
        )
    gone = [axis for axis, n in enumerate(shape) if axis in axes or n == 1]
    return Axes(shape, tuple(gone), None if 0 in gone else blocks)


def part_of(span: Axes, terms: Tensor, local: Sequence[int], by_max: bool) -> Tensor:
    """The terms of a leaf or shard of the shape `local`, combined along the axes."""
    terms = terms.expand(local)
    if terms.numel() and not torch.compiler.is_compiling():
        # A term that is repeated along an axis need be read only once.
        repeated = [axis for axis in span.axes if terms.stride(axis) == 0 and local[axis] > 1]
        for axis in repeated:
            terms = terms.narrow(axis, 0, 1)
        if repeated and not by_max:
            terms = terms * math.prod([local[axis] for axis in repeated])
    return reduced(terms, span.axes, by_max)


class AxisPart(NamedTuple):
    """This rank's part of one leaf's statistic."""

    stat: Sum
    span: Axes
    values: Tensor
    #: The dims that split the leaf; and whether it has been gathered along them.
    dims: Sequence[MeshDim] = ()
    gathered: bool = False

    def rows_of_blocks(self) -> list[int]:
        """How many rows of each block there are here."""
        start, length = 0, self.span.shape[0]
        for dim in [dim for dim in self.dims if dim.axis == 0 and not self.gathered]:
            offset, length = dim.span(length, dim.rank)
            start += offset
        ends = itertools.accumulate(self.span.blocks or (), initial=0)
        clipped = [min(max(end, start), start + length) for end in ends]
        return [b - a for a, b in itertools.pairwise(clipped)]

    def by_block(self) -> Tensor:
        if self.span.blocks is None:
            return self.values
        blocks = self.values.split(self.rows_of_blocks())
        return torch.cat([reduced(block, (0,), self.stat.by_max) for block in blocks])

    def crossed(self) -> list[MeshDim]:
        """The dims whose ranks have other terms of the same totals."""
        axes = (*self.span.axes, *([0] if self.span.blocks else []))
        return [] if self.gathered else [dim for dim in self.dims if dim.axis in axes]

    def finished(self, totals: Tensor) -> AxisStatistic:
        values = self.stat.finish(totals)
        if self.span.blocks is not None:
            pairs = zip(values.unbind(), self.rows_of_blocks(), strict=True)
            values = torch.cat([value.expand(rows, *value.shape) for value, rows in pairs])
        if self.gathered:
            values = own_part(values, self.dims, aligned_splits(self.dims, self.span.kept))
        return AxisStatistic(values, self.span.kept)


def completed(parts: Sequence[AxisPart]) -> list[AxisStatistic]:
    """The statistics, with one collective for each dim and kind, whatever the number of leaves."""
    totals = [part.by_block() for part in parts]
    shared: dict[tuple[object, bool, torch.dtype], list[int]] = {}
    for n, part in enumerate(parts):
        for dim in part.crossed():
            shared.setdefault((dim.group, part.stat.by_max, totals[n].dtype), []).append(n)
    for (group, by_max, _), places in shared.items():
        joined = ranks.all_reduce(torch.cat([totals[n].flatten() for n in places]), group, by_max)
        for n, own in zip(places, joined.split([totals[n].numel() for n in places]), strict=True):
            totals[n] = own.view(totals[n].shape)
    return [part.finished(total) for part, total in zip(parts, totals, strict=True)]
