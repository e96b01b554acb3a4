"""Stepping a sharded int8 slot whose scales all ranks have: see `scales.Fit`.

For the step, a tensor that this rank can work on alone is put in the state. If the rank has whole
blocks, that is their scales. If a shard cuts through blocks, it is the slot decoded to float32.
Afterwards the blocks' maxima are all-reduced, and the slot is encoded again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import sharded_like, to_local, working_dtype
from gradtx.core.tensors.scales import Fit, fit_of
from gradtx.core.tensors.shards import mesh_dims_of, own_part
from gradtx.core.tensors.storage import BLOCK, SCALE, decode, draws_for, to_int8, usable_scale
from gradtx.ranks import collectives as ranks
from gradtx.step import plan as p
from gradtx.step.scalars import OFFSET


class SharedScales(NamedTuple):
    """An int8 slot of one leaf, of which this rank has a shard and all the scales."""

    slot: p.Slot
    leaf: int
    fit: Fit

    @property
    def scales(self) -> p.Slot:
        return p.Slot(self.slot.stage, self.slot.name + SCALE)

    @property
    def replaced(self) -> p.Slot:
        """The tensor that another stands in for during the step."""
        return self.slot if self.fit == "cut" else self.scales


def shared_scales(plan: p.Plan, state: Mapping[str, Any]) -> list[SharedScales]:
    found = []
    for name, on in plan.stages.items():
        for key in [key.removesuffix(SCALE) for key in on.slots if key.endswith(SCALE)]:
            for i in on.places:
                path = plan.paths[i]
                if plan.forms[i].shard is None or path not in on.slots[key + SCALE]:
                    continue
                if (fit := fit_of(state[name][key][path])) != "own":
                    found.append(SharedScales(p.Slot(name, key), i, fit))
    return found


def _indices(levels: Tensor, width: int) -> Tensor:
    """For each run of `width` elements on this rank, the index of its first in the whole slot."""
    dims, shape, device = mesh_dims_of(levels), list(levels.shape), levels.device
    last = max([dim.axis or 0 for dim in dims])
    index = torch.zeros((), dtype=torch.int64, device=device)
    for axis, length in enumerate(shape[: last + 1]):
        splits = tuple([0 if dim.axis == axis else None for dim in dims])
        own = own_part(torch.arange(length, device=device), dims, splits)
        index = index[..., None] * length + own
    inner = math.prod(shape[last + 1 :])  # Behind each of those indices, elements follow in order.
    firsts = torch.arange(0, index.numel() * inner, width, device=device)
    return index.flatten()[firsts // inner] * inner + firsts % inner


class LocalSlot:
    """Its `tensor` stands in for `shared.replaced`, and the step may replace or overwrite it."""

    def __init__(self, plan: p.Plan, shared: SharedScales, levels: Tensor, scales: Tensor) -> None:
        self.shared, self.levels, self.scales = shared, levels, scales
        self._dtype, local = working_dtype(plan.forms[shared.leaf].dtype), to_local(levels)
        if shared.fit == "whole":
            self._blocks = _indices(levels, BLOCK) // BLOCK
            self.tensor = to_local(scales)[self._blocks]
        else:
            self._positions = _indices(levels, 1).view(local.shape)
            self._blocks = self._positions // BLOCK
            values = torch.empty_like(local, dtype=self._dtype).copy_(self._old_values())
            self.tensor = sharded_like(values, levels)

    def _old_values(self) -> Tensor:
        return decode(
            to_local(self.levels), lambda: to_local(self.scales)[self._blocks], self._dtype
        )

    def _by_block(self, sizes: Tensor) -> Tensor:
        zeros, sizes = torch.zeros_like(to_local(self.scales)), sizes.flatten().float()
        return zeros.scatter_reduce(0, self._blocks.flatten(), sizes, "amax")

    def maxima(self) -> Tensor:
        """What this rank knows of the new scales; and if blocks are cut, of which have changed."""
        own = to_local(self.tensor)
        if self.shared.fit == "whole":
            return self._by_block(own)
        return torch.cat([self._by_block(own.abs()), self._by_block(own != self._old_values())])

    def encoded(self, maxima: Tensor, offset: Tensor) -> dict[p.Slot, Tensor]:
        """This rank's part of what changes in the state, given all the ranks' maxima."""
        if self.shared.fit == "whole":
            return {self.shared.scales: maxima}
        largest, changed = maxima.chunk(2)
        draws = draws_for(moved(offset, maxima.device), self._positions.to(torch.int32))
        parts = to_int8(to_local(self.tensor), draws, lambda *_: largest[self._blocks])
        # To round again what no stage has changed would make a skipped step change the state.
        return {
            self.shared.slot: torch.where(
                changed[self._blocks] > 0, parts[""], to_local(self.levels)
            ),
            self.shared.scales: torch.where(
                changed > 0, usable_scale(largest), to_local(self.scales)
            ),
        }


def written_back(
    plan: p.Plan, slots: Sequence[LocalSlot], scalars: Mapping[p.Scalar, Tensor]
) -> Iterator[tuple[p.Slot, int, Tensor]]:
    """After a step, the new local values of slots and scales, each with its leaf."""
    maxima = [local.maxima() for local in slots]
    by_group: dict[object, list[int]] = {}
    for n, local in enumerate(slots):
        for dim in [dim for dim in mesh_dims_of(local.levels) if dim.axis is not None]:
            by_group.setdefault(dim.group, []).append(n)
    for group, places in by_group.items():
        joined = ranks.all_reduce(torch.cat([maxima[n] for n in places]), group, by_max=True)
        for n, own in zip(places, joined.split([len(maxima[n]) for n in places]), strict=True):
            maxima[n] = own
    for local, own in zip(slots, maxima, strict=True):
        (stage, _), leaf, _ = local.shared
        offset = scalars[p.Scalar(stage, OFFSET, "derived")][plan.stages[stage].places[leaf]]
        yield from [(slot, leaf, values) for slot, values in local.encoded(own, offset).items()]
