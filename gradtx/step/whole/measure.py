"""Calling a rule's `measure` on batches of leaves, and adding up each leaf's terms."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.shards import MeshDim
from gradtx.step import plan as p
from gradtx.step.traces import without_values
from gradtx.step.whole import axes
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.sharing import ByPlacement, LeafUpdate, gather, in_full_precision, leaves_for
from gradtx.step.whole.stacking import Outputs, for_each


class _Packed:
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
    span: axes.Axes | None
    leaf: int = 0
    dims: Sequence[MeshDim] = ()
    gathered: bool = False


class _Measurement:
    """One method's results, as its batches come."""

    def __init__(self, frame: Frame, call: p.MethodCall) -> None:
        self._frame, self._call = frame, call
        self.found: list[_Found] = []
        self.parts = _Packed(packs=frame.stacks is not None and frame.plan.device.type == "cpu")
        self._kinds: dict[Hashable, _Found] = {}

    def _measure(self, leaf: WholeLeaf, update: Tensor) -> Outputs:
        """The parts of a leaf, or of a stack of them, by keys that `_kinds` explains."""
        results: Outputs = {}
        found = leaf.call(self._call, update)
        for name, stat in found.statistics.items():
            terms, span = found.tensors[name], None
            if stat.is_along_axes:
                what = f"{self._call.on.stage.name}: {name!r} of {leaf.path!r}"
                span = axes.span_of(stat, leaf.form.real_shape, what)
                part = axes.part_of(span, terms, update.shape, stat.by_max)
            else:
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
            key = name, leaf.index
            results[key], self._kinds[key] = part, _Found(name, without_values(stat), span)
        return results

    def _note(self, i: int, results: Outputs, dims: Sequence[MeshDim], gathered: bool) -> None:
        for key, part in results.items():
            self.found.append(self._kinds[key]._replace(leaf=i, dims=dims, gathered=gathered))
            self.parts.put(part)

    def add(self, members: Sequence[int]) -> None:
        call = self._call
        placed = ByPlacement(call, leaves_for(self._frame, call, members))
        groups: list[tuple[list[LeafUpdate], tuple[MeshDim, ...]]] = [(placed.whole, ())]
        for dims, entering in placed.gathered.items():
            groups.append((list(gather(call.on, entering, dims, to_all=True)[1].values()), dims))
        for entering, dims in groups:
            for (leaf, _), results in zip(
                entering, for_each(call, self._measure, entering), strict=True
            ):
                self._note(leaf.index, results, dims, len(dims) > 0)
        for (leaf, update), dims in placed.shards:
            self._note(leaf.index, self._measure(leaf, update), dims, False)


def measure(
    frame: Frame, call: p.MethodCall, batches: Iterable[Sequence[int]]
) -> dict[str, tuple[Sum, Tensor]]:
    """Each scalar statistic that some leaf adds to, with a vector of the members' parts.

    Those along axes are completed here, and go in the frame.
    """
    plan, stage, measurement = frame.plan, call.on.stage, _Measurement(frame, call)
    if frame.is_shut(call.on):
        return {}
    for members in batches:
        in_full_precision(plan.device_types, partial(measurement.add, members))
    stats: dict[str, Sum] = {}
    parts: dict[str, dict[int, Tensor]] = {}
    along: dict[tuple[str, int], axes.AxisPart] = {}
    for found, part in zip(measurement.found, measurement.parts.tensors(), strict=True):
        name, stat, span, i, dims, gathered = found
        if span is not None:
            along[name, i] = axes.AxisPart(stat, span, part, dims, gathered)
            continue
        # The ranks' parts are added up later, so only one may count a gathered leaf.
        repeats = gathered and any([dim.rank for dim in dims if dim.axis is not None])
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
