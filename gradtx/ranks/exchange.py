"""Deals work on whole tensors to the ranks that share them, and brings the results back.

Each item goes to one rank. There is one all-to-all each way for each lane, however many items.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.tensors.form import cast
from gradtx.core.tensors.shards import Lane, Splits
from gradtx.ranks.collectives import refuse_transforms


class Piece(NamedTuple):
    """This rank's part of a tensor."""

    local: Tensor
    shape: tuple[int, ...]
    splits: Splits


#: The tensors that one piece of work needs. The first tells how much work it is.
Item: TypeAlias = "Mapping[Hashable, Piece]"
#: Some tensors of each of some items, by the items' places.
Hand: TypeAlias = "dict[int, dict[Hashable, Tensor]]"
#: A tensor of an item, by the item's place and its key there.
_Card: TypeAlias = "tuple[int, Hashable]"


def _owners(lanes: Sequence[Lane], items: Sequence[Item]) -> list[tuple[int, ...]]:
    """For each item, a rank along each lane. The largest go first, to whoever has least."""
    loads = dict.fromkeys(itertools.product(*[range(lane.size) for lane in lanes]), 0)
    sizes = [math.prod(next(iter(item.values())).shape) for item in items]
    owners = {}
    for n in sorted(range(len(items)), key=sizes.__getitem__, reverse=True):
        owners[n] = min(loads, key=loads.__getitem__)
        loads[owners[n]] += sizes[n]
    return [owners[n] for n in range(len(items))]


class Deal:
    """All the ranks of the lanes must make one, with the same items, and make the same calls.

    Args:
        to_all: Every rank gets every item, so there is nothing to bring back.
    """

    def __init__(self, lanes: Sequence[Lane], items: Sequence[Item], to_all: bool = False) -> None:
        self._lanes, self._items = lanes, items
        self._owners = None if to_all else _owners(lanes, items)
        self._dtypes = {
            (n, key): piece.local.dtype
            for n, item in enumerate(items)
            for key, piece in item.items()
        }
        if lanes:
            refuse_transforms([piece.local for item in items for piece in item.values()])

    def _is_owner(self, n: int, depth: int, rank: int) -> bool:
        return self._owners is None or self._owners[n][depth] == rank

    def _shape(self, card: _Card, depth: int, rank: int) -> list[int]:
        """The shape of a tensor's part on a rank of one lane, before later lanes split it."""
        piece = self._items[card[0]][card[1]]
        shape = list(piece.shape)
        for n, (lane, axis) in enumerate(zip(self._lanes[: depth + 1], piece.splits, strict=False)):
            if axis is not None:
                shape[axis] = lane.span(shape[axis], rank if n == depth else lane.rank)[1]
        return shape

    def _axis(self, card: _Card, depth: int) -> int | None:
        return self._items[card[0]][card[1]].splits[depth]

    def _exchange(
        self,
        lane: Lane,
        cards: Sequence[_Card],
        sent: Sequence[Mapping[_Card, Tensor]],
        awaited: Sequence[Mapping[_Card, list[int]]],
    ) -> list[dict[_Card, Tensor]]:
        """What each rank sends here, given the shapes. All the ranks know of all the `cards`."""
        kinds = {(n, k): (self._dtypes[n, k], self._items[n][k].local.device) for n, k in cards}
        got: list[dict[_Card, Tensor]] = [{} for _ in awaited]
        for kind in dict.fromkeys(kinds.values()):
            out = [
                [t.reshape(-1) for card, t in own.items() if kinds[card] == kind] for own in sent
            ]
            shapes = [{c: shape for c, shape in own.items() if kinds[c] == kind} for own in awaited]
            sizes = [[math.prod(shape) for shape in own.values()] for own in shapes]
            totals = [sum(own) for own in sizes]
            inbox = torch.empty(sum(totals), dtype=kind[0], device=kind[1])
            outbox = torch.cat([inbox[:0], *itertools.chain(*out)])
            lengths = [sum(map(len, own)) for own in out]
            dist.all_to_all_single(inbox, outbox, totals, lengths, lane.group)
            parts = iter(inbox.split(list(itertools.chain(*sizes)) or [0]))
            for received, own in zip(got, shapes, strict=True):
                received.update({card: next(parts).view(shape) for card, shape in own.items()})
        return got

    def gathered(self) -> Hand:
        """This rank's items, whole."""
        held = {
            (n, key): piece.local
            for n, item in enumerate(self._items)
            for key, piece in item.items()
        }
        for depth, lane in reversed(list(enumerate(self._lanes))):
            ranks, split = range(lane.size), [c for c in held if self._axis(c, depth) is not None]
            sent = [{c: held[c] for c in split if self._is_owner(c[0], depth, k)} for k in ranks]
            own = sent[lane.rank]
            awaited = [{card: self._shape(card, depth, k) for card in own} for k in ranks]
            got = self._exchange(lane, split, sent, awaited)
            held = {c: t for c, t in held.items() if self._is_owner(c[0], depth, lane.rank)}
            for card in own:
                held[card] = torch.cat([parts[card] for parts in got], self._axis(card, depth) or 0)
        return _by_item(held)

    def returned(
        self, results: Hand, keys: Collection[Hashable], dtypes: Sequence[torch.dtype] = ()
    ) -> Hand:
        """This rank's part of every item's results, which replace the tensors with these keys.

        They keep those tensors' dtypes, unless `dtypes` has one for each item.
        """
        cards = [(n, key) for n, item in enumerate(self._items) for key in item if key in keys]
        self._dtypes.update({card: dtypes[card[0]] for card in cards} if dtypes else {})
        held = {(n, k): cast(results[n][k], self._dtypes[n, k]) for n, k in cards if n in results}
        for depth, lane in enumerate(self._lanes):
            later = list(enumerate(self._lanes))[depth + 1 :]
            here = [c for c in cards if all(self._is_owner(c[0], n, one.rank) for n, one in later)]
            ranks = range(lane.size)
            sent = [
                {c: lane.part(held[c], self._axis(c, depth), k) for c in here if c in held}
                for k in ranks
            ]
            awaited = [
                {
                    c: self._shape(c, depth, lane.rank)
                    for c in here
                    if self._is_owner(c[0], depth, k)
                }
                for k in ranks
            ]
            got = self._exchange(lane, here, sent, awaited)
            held = {card: tensor for parts in got for card, tensor in parts.items()}
        return _by_item(held)


def _by_item(held: Mapping[_Card, Tensor]) -> Hand:
    hand: Hand = {}
    for (n, key), tensor in held.items():
        hand.setdefault(n, {})[key] = tensor
    return hand
