"""Sends work on whole tensors to the ranks that share them, and brings the results back.

Each item goes to one rank. There is one all-to-all each way for each mesh dimension, in all.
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
from gradtx.core.tensors.shards import MeshDim, Splits
from gradtx.ranks.collectives import carrier, refuse_transforms


class LocalPart(NamedTuple):
    """This rank's part of a tensor."""

    local: Tensor
    shape: tuple[int, ...]
    splits: Splits


#: The tensors that one piece of work needs. The first tells how much work it is.
Item: TypeAlias = "Mapping[Hashable, LocalPart]"
#: Some tensors of each of some items, by the items' places.
Gathered: TypeAlias = "dict[int, dict[Hashable, Tensor]]"
#: A tensor of an item, by the item's place and its key there.
_Key: TypeAlias = "tuple[int, Hashable]"


def _owners(dims: Sequence[MeshDim], items: Sequence[Item]) -> list[tuple[int, ...]]:
    """For each item, a rank along each dim. The largest go first, to whoever has least."""
    loads = dict.fromkeys(itertools.product(*[range(dim.size) for dim in dims]), 0)
    sizes = [math.prod(next(iter(item.values())).shape) for item in items]
    owners = {}
    for n in sorted(range(len(items)), key=sizes.__getitem__, reverse=True):
        owners[n] = min(loads, key=loads.__getitem__)
        loads[owners[n]] += sizes[n]
    return [owners[n] for n in range(len(items))]


class Exchange:
    """All the ranks of the dims must make one, with the same items, and make the same calls.

    Args:
        to_all: Every rank gets every item, so there is nothing to bring back.
    """

    def __init__(
        self, dims: Sequence[MeshDim], items: Sequence[Item], to_all: bool = False
    ) -> None:
        self._lanes, self._items = dims, items
        self._owners = None if to_all else _owners(dims, items)
        self._dtypes = {
            (n, key): piece.local.dtype
            for n, item in enumerate(items)
            for key, piece in item.items()
        }
        if dims:
            refuse_transforms([piece.local for item in items for piece in item.values()])

    def _is_owner(self, n: int, depth: int, rank: int) -> bool:
        return self._owners is None or self._owners[n][depth] == rank

    def _shape(self, entry: _Key, depth: int, rank: int) -> list[int]:
        """The shape of a tensor's part on a rank of one dim, before later dims split it."""
        piece = self._items[entry[0]][entry[1]]
        shape = list(piece.shape)
        for n, (dim, axis) in enumerate(zip(self._lanes[: depth + 1], piece.splits, strict=False)):
            if axis is not None:
                shape[axis] = dim.span(shape[axis], rank if n == depth else dim.rank)[1]
        return shape

    def _axis(self, entry: _Key, depth: int) -> int | None:
        return self._items[entry[0]][entry[1]].splits[depth]

    def _exchange(
        self,
        dim: MeshDim,
        entries: Sequence[_Key],
        sent: Sequence[Mapping[_Key, Tensor]],
        awaited: Sequence[Mapping[_Key, list[int]]],
    ) -> list[dict[_Key, Tensor]]:
        """What each rank sends here, given the shapes. All the ranks know of all the `entries`."""
        kinds = {(n, k): (self._dtypes[n, k], self._items[n][k].local.device) for n, k in entries}
        got: list[dict[_Key, Tensor]] = [{} for _ in awaited]
        for kind in dict.fromkeys(kinds.values()):
            out = [
                [t.reshape(-1) for entry, t in own.items() if kinds[entry] == kind] for own in sent
            ]
            shapes = [{c: shape for c, shape in own.items() if kinds[c] == kind} for own in awaited]
            sizes = [[math.prod(shape) for shape in own.values()] for own in shapes]
            totals = [sum(own) for own in sizes]
            dtype, device = kind
            outbox = torch.cat([torch.empty(0, dtype=dtype, device=device), *itertools.chain(*out)])
            outbox = outbox.to(carrier(dim.group, device))
            inbox = outbox.new_empty(sum(totals))
            lengths = [sum(map(len, own)) for own in out]
            dist.all_to_all_single(inbox, outbox, totals, lengths, dim.group)
            parts = iter(inbox.to(device).split(list(itertools.chain(*sizes)) or [0]))
            for received, own in zip(got, shapes, strict=True):
                received.update({entry: next(parts).view(shape) for entry, shape in own.items()})
        return got

    def gathered(self) -> Gathered:
        """This rank's items, whole."""
        held = {
            (n, key): piece.local
            for n, item in enumerate(self._items)
            for key, piece in item.items()
        }
        for depth, dim in reversed(list(enumerate(self._lanes))):
            ranks, split = range(dim.size), [c for c in held if self._axis(c, depth) is not None]
            sent = [{c: held[c] for c in split if self._is_owner(c[0], depth, k)} for k in ranks]
            own = sent[dim.rank]
            awaited = [{entry: self._shape(entry, depth, k) for entry in own} for k in ranks]
            got = self._exchange(dim, split, sent, awaited)
            held = {c: t for c, t in held.items() if self._is_owner(c[0], depth, dim.rank)}
            for entry in own:
                held[entry] = torch.cat(
                    [parts[entry] for parts in got], self._axis(entry, depth) or 0
                )
        return _by_item(held)

    def returned(
        self, results: Gathered, keys: Collection[Hashable], dtypes: Sequence[torch.dtype] = ()
    ) -> Gathered:
        """This rank's part of every item's results, which replace the tensors with these keys.

        They keep those tensors' dtypes, unless `dtypes` has one for each item.
        """
        entries = [(n, key) for n, item in enumerate(self._items) for key in item if key in keys]
        if dtypes:
            self._dtypes.update({entry: dtypes[entry[0]] for entry in entries})
        held = {(n, k): cast(results[n][k], self._dtypes[n, k]) for n, k in entries if n in results}
        for depth, dim in enumerate(self._lanes):
            later = list(enumerate(self._lanes))[depth + 1 :]
            here = [
                c for c in entries if all(self._is_owner(c[0], n, one.rank) for n, one in later)
            ]
            ranks = range(dim.size)
            sent = [
                {c: dim.part(held[c], self._axis(c, depth), k) for c in here if c in held}
                for k in ranks
            ]
            awaited = [
                {c: self._shape(c, depth, dim.rank) for c in here if self._is_owner(c[0], depth, k)}
                for k in ranks
            ]
            got = self._exchange(dim, here, sent, awaited)
            held = {entry: tensor for parts in got for entry, tensor in parts.items()}
        return _by_item(held)


def _by_item(held: Mapping[_Key, Tensor]) -> Gathered:
    gathered: Gathered = {}
    for (n, key), tensor in held.items():
        gathered.setdefault(n, {})[key] = tensor
    return gathered
