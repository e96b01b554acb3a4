"""Which leaves one step of a plan works on, and whether on shards, gathered or as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from gradtx.core.tensors.shards import Lane, is_split
from gradtx.ranks.collectives import refuse_transforms
from gradtx.ranks.exchange import Deal, Hand
from gradtx.step import plan as p
from gradtx.step.whole.frame import Frame, WholeLeaf
from gradtx.step.whole.sharing import Gathered, Shard, lanes_for, needs_gathering, pieces_of
from gradtx.step.whole.stacking import Busy

T = TypeVar("T")


def busy_leaves(frame: Frame, step: p.Reduce | p.Map, members: Sequence[int]) -> list[Busy]:
    """Those of some leaves that a stage works on, each with its update so far."""
    on, found = step.on, []
    updates = frame.streams[p.APPLIED if step.extent == "matrices" else p.Updates(on.stage.index)]
    for i in members:
        leaf = WholeLeaf(frame, i)
        update = leaf.entering(on, updates[i])
        if update is not None:
            found.append((leaf, update))
    return found


def in_full_precision(kinds: Sequence[str], work: Callable[[], T]) -> T:
    """Autocast, on any of these kinds of device, would run a rule's matrix products in 16 bits."""
    for kind in kinds:
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return in_full_precision(kinds, work)
    return work()


class Ways:
    """Some leaves, sorted by how one step of a plan runs on them."""

    def __init__(self, step: p.Reduce | p.Map, busy: Sequence[Busy]) -> None:
        #: This rank works on the whole of them; or on its shards, each with their lanes.
        self.whole: list[Busy] = []
        self.shards: list[tuple[Busy, tuple[Lane, ...]]] = []
        #: They must be gathered, along these lanes.
        self.gathered: dict[tuple[Lane, ...], list[Busy]] = {}
        stage = step.on.stage
        for leaf, update in busy:
            if leaf.form.ranks == 1 and stage.replicas is None:
                self.whole.append((leaf, update))
            elif torch.compiler.is_compiling():  # No trial can be made there.
                if not stage.rule.elementwise:
                    refuse_transforms([update])
                self.whole.append((leaf, update))
            else:
                self._add(step, leaf, update)

    def _add(self, step: p.Reduce | p.Map, leaf: WholeLeaf, update: Tensor) -> None:
        lanes = lanes_for(step.on.stage, leaf.frame.params[leaf.index])
        if needs_gathering(step, leaf, update, lanes):
            self.gathered.setdefault(lanes, []).append((leaf, update))
        elif is_split(lanes):
            self.shards.append(((Shard(leaf.frame, leaf.index), update), lanes))
        else:
            self.whole.append((leaf, update))


def dealt(
    on: p.StagePlan, busy: Sequence[Busy], lanes: tuple[Lane, ...], to_all: bool
) -> tuple[Deal, dict[int, Busy], Hand]:
    """A deal of some leaves, those that it gives this rank, and their tensors."""
    deal = Deal(lanes, [pieces_of(leaf, on, update, lanes) for leaf, update in busy], to_all)
    hand, frame = deal.gathered(), busy[0][0].frame
    own: dict[int, Busy] = {
        n: (Gathered(frame, busy[n][0].index, tensors), tensors[None])
        for n, tensors in sorted(hand.items())
    }
    return deal, own, hand
