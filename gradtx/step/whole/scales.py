"""Steps the int8 slots whose scales all ranks have: see `scales.Fit`.

For the length of a step, the state lends something that a rank can work on alone. If the rank has
whole blocks, that is their scales. If blocks are cut, it is the slot's values in float32. Then one
collective for each lane tells every rank the new scales.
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
from gradtx.core.tensors.shards import lanes_of, own_part
from gradtx.core.tensors.storage import BLOCK, SCALE, decode, draws_for, to_int8, usable_scale
from gradtx.ranks import collectives as ranks
from gradtx.step import plan as p
from gradtx.step.scalars import OFFSET


class Debt(NamedTuple):
    """An int8 slot of one leaf that needs a loan."""

    slot: p.Slot
    leaf: int
    fit: Fit

    @property
    def scales(self) -> p.Slot:
        return p.Slot(self.slot.stage, self.slot.name + SCALE)

    @property
    def lent(self) -> p.Slot:
        """The tensor that the loan stands in for."""
        return self.slot if self.fit == "cut" else self.scales


def debts_of(plan: p.Plan, state: Mapping[str, Any]) -> Iterator[Debt]:
    for name, on in plan.stages.items():
        for key in [key.removesuffix(SCALE) for key in on.slots if key.endswith(SCALE)]:
            for i in [i for i in on.places if plan.forms[i].shard is not None]:
                levels = state[name][key].get(plan.paths[i])
                if plan.paths[i] in on.slots[key + SCALE] and (fit := fit_of(levels)) != "own":
                    yield Debt(p.Slot(name, key), i, fit)


def _indices(levels: Tensor, width: int) -> Tensor:
    """For each run of `width` elements on this rank, the index of its first in the whole slot."""
    lanes, shape, device = lanes_of(levels), list(levels.shape), levels.device
    last = max([lane.axis or 0 for lane in lanes])
    index = torch.zeros((), dtype=torch.int64, device=device)
    for axis, length in enumerate(shape[: last + 1]):
        splits = tuple([0 if lane.axis == axis else None for lane in lanes])
        own = own_part(torch.arange(length, device=device), lanes, splits)
        index = index[..., None] * length + own
    inner = math.prod(shape[last + 1 :])  # Behind each of those indices, elements follow in order.
    firsts = torch.arange(0, index.numel() * inner, width, device=device)
    return index.flatten()[firsts // inner] * inner + firsts % inner


class Loan:
    """Its `tensor` takes the place of `debt.lent`, and the step may replace or overwrite it."""

    def __init__(self, plan: p.Plan, debt: Debt, levels: Tensor, scales: Tensor) -> None:
        self.debt, self.levels, self.scales = debt, levels, scales
        self._dtype, local = working_dtype(plan.forms[debt.leaf].dtype), to_local(levels)
        if debt.fit == "whole":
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

    def news(self) -> Tensor:
        """What this rank knows of the new scales; and if blocks are cut, of which have changed."""
        own = to_local(self.tensor)
        if self.debt.fit == "whole":
            return self._by_block(own)
        return torch.cat([self._by_block(own.abs()), self._by_block(own != self._old_values())])

    def repaid(self, news: Tensor, offset: Tensor) -> dict[p.Slot, Tensor]:
        """This rank's part of what changes in the state, given all the ranks' news."""
        if self.debt.fit == "whole":
            return {self.debt.scales: news}
        largest, changed = news.chunk(2)
        draws = draws_for(moved(offset, news.device), self._positions.to(torch.int32))
        parts = to_int8(to_local(self.tensor), draws, lambda *_: largest[self._blocks])
        # To round again what no stage has changed would make a skipped step change the state.
        return {
            self.debt.slot: torch.where(
                changed[self._blocks] > 0, parts[""], to_local(self.levels)
            ),
            self.debt.scales: torch.where(
                changed > 0, usable_scale(largest), to_local(self.scales)
            ),
        }


def repaid(
    plan: p.Plan, loans: Sequence[Loan], scalars: Mapping[p.Scalar, Tensor]
) -> Iterator[tuple[p.Slot, int, Tensor]]:
    """After a step, the new local values of slots and scales, each with its leaf."""
    news = [loan.news() for loan in loans]
    shared: dict[object, list[int]] = {}
    for n, loan in enumerate(loans):
        for lane in [lane for lane in lanes_of(loan.levels) if lane.axis is not None]:
            shared.setdefault(lane.group, []).append(n)
    for group, places in shared.items():
        joined = ranks.all_reduce(torch.cat([news[n] for n in places]), group, by_max=True)
        for n, own in zip(places, joined.split([len(news[n]) for n in places]), strict=True):
            news[n] = own
    for loan, own in zip(loans, news, strict=True):
        (stage, _), leaf, _ = loan.debt
        offset = scalars[p.Scalar(stage, OFFSET, "derived")][plan.stages[stage].places[leaf]]
        yield from [(slot, leaf, values) for slot, values in loan.repaid(own, offset).items()]
