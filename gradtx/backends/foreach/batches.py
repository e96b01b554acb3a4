"""Leaves go in batches of bounded size, and a large leaf in pieces. So temporaries are bounded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import Job, ScalarEntry
from gradtx.core.tensors import storage
from gradtx.core.tensors.device import Resident
from gradtx.core.tensors.storage import BLOCK, blocks_for


class Piece(NamedTuple):
    """Some elements of a job's leaf, which follow each other in the order of `job.axes`."""

    job: Job
    #: What cuts them from the leaf, or None for all.
    cut: tuple[int | slice, ...] | None
    start: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_reordered(self) -> bool:
        return self.job.axes is not None and self.job.axes != tuple(range(len(self.job.axes)))


def _pieces(piece: Piece, most: int, multiple: int) -> Iterator[Piece]:
    """Cut along the leading axes, at multiples of `multiple` elements."""
    job, cut, start, shape = piece
    if piece.size <= most:
        yield piece
        return
    row = math.prod(shape[1:])
    if row > most and not row % multiple:
        for n in range(shape[0]):
            one = Piece(job, (*(cut or ()), n), start + n * row, shape[1:])
            yield from _pieces(one, most, multiple)
        return
    least = multiple // math.gcd(row, multiple)
    rows = max(most // row // least, 1) * least
    for n in range(0, shape[0], rows):
        taken = (min(rows, shape[0] - n), *shape[1:])
        yield Piece(job, (*(cut or ()), slice(n, n + rows)), start + n * row, taken)


class Batch:
    """Pieces that one graph runs on together.

    Their elements are either a list of parts, for multi-tensor operations, or one *flat* tensor,
    for all others. This class has a single piece, which is both, so nothing is copied.
    """

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self.pieces, self.device = pieces, device
        #: For each of the graph's ports and each piece: a place in the table, or in a scalar.
        self.places: list[Any] = [
            [place.place if isinstance(place, ScalarEntry) else place for place in column]
            for column in zip(*[piece.job.places for piece in pieces], strict=True)
        ]
        self._flat_shape = pieces[0].shape
        self._orders = [(n, p.job.axes or ()) for n, p in enumerate(pieces) if p.is_reordered]
        self._cuts = [(n, p.cut) for n, p in enumerate(pieces) if p.cut is not None]

    def parts(self, tensors: Sequence[Tensor], port: int) -> list[Tensor]:
        found = list(map(tensors.__getitem__, self.places[port]))
        for n, axes in self._orders:
            found[n] = found[n].permute(axes)
        for n, cut in self._cuts:
            found[n] = found[n][cut]
        return found

    def blocks(self, tensors: Sequence[Tensor], port: int) -> list[Tensor]:
        """Of a port with one number for each block."""
        return [
            tensors[place][piece.start // BLOCK : blocks_for(piece.start + piece.size)]
            for place, piece in zip(self.places[port], self.pieces, strict=True)
        ]

    def empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(self._flat_shape, dtype=dtype, device=self.device)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def split(self, flat: Tensor) -> list[Tensor]:
        return [flat]

    def entries(self, vector: Tensor, port: int) -> Tensor:
        """The pieces' entries of a scalar."""
        return vector[self.places[port][0]]

    def spread(self, numbers: Tensor) -> Tensor:
        """One number for all pieces, or one for each, as a flat tensor."""
        return numbers.expand(self._flat_shape)

    def positions(self) -> Tensor:
        piece = self.pieces[0]
        end = piece.start + piece.size
        flat = torch.arange(piece.start, end, dtype=torch.int32, device=self.device)
        return flat.view(piece.shape)

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        return storage.per_element(blocks[0], self.pieces[0].shape)

    def to_blocks(self, flat: Tensor) -> Sequence[Tensor]:
        return [storage.per_block(flat)]

    def across(self, flat: Tensor, width: int, by_max: bool) -> Tensor:
        return storage.across(flat, width, by_max)


class _Several(Batch):
    """In its flat tensors, each piece is padded to a multiple of `multiple` elements."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device, multiple: int) -> None:
        super().__init__(pieces, device)
        self._sizes = [piece.size for piece in pieces]
        self._pads = [-size % multiple for size in self._sizes]
        padded = [size + pad for size, pad in zip(self._sizes, self._pads, strict=True)]
        *starts, self._total = accumulate(padded, initial=0)
        self._flat_shape = (self._total,)
        placed = list(zip(pieces, starts, strict=True))
        self._padded = self._resident(padded)
        self._shifts = self._resident([piece.start - start for piece, start in placed])
        self._ends = self._resident([start + piece.size for piece, start in placed])
        self._entries: dict[int, Resident] = {}

    def _resident(self, numbers: Sequence[int]) -> Resident:
        return Resident(torch.tensor(numbers, dtype=torch.int32, device="cpu"), self.device)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        flat = [part.reshape(-1) for part in parts]
        if any(self._pads):
            zeros = flat[0].new_zeros(BLOCK)
            flat = [t for part, n in zip(flat, self._pads, strict=True) for t in (part, zeros[:n])]
        return torch.cat(flat)

    def split(self, flat: Tensor) -> list[Tensor]:
        lengths = [n for pair in zip(self._sizes, self._pads, strict=True) for n in pair]
        parts = flat.split(lengths)[::2]
        return [part.view(piece.shape) for part, piece in zip(parts, self.pieces, strict=True)]

    def entries(self, vector: Tensor, port: int) -> Tensor:
        if port not in self._entries:
            self._entries[port] = self._resident(self.places[port])
        return vector.index_select(0, self._entries[port].get())

    def spread(self, numbers: Tensor) -> Tensor:
        if not numbers.ndim:
            return numbers.expand(self._total).contiguous()
        return numbers.repeat_interleave(self._padded.get(), output_size=self._total)

    def _indices(self) -> Tensor:
        return torch.arange(self._total, dtype=torch.int32, device=self.device)

    def positions(self) -> Tensor:
        return self._indices() + self.spread(self._shifts.get())

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        return storage.per_element(torch.cat(list(blocks)), (self._total,))

    def to_blocks(self, flat: Tensor) -> Sequence[Tensor]:
        return storage.per_block(flat).split(list(map(blocks_for, self._sizes)))

    def across(self, flat: Tensor, width: int, by_max: bool) -> Tensor:
        if any(self._pads):
            flat = torch.where(self._indices() < self.spread(self._ends.get()), flat, 0)
        return storage.across(flat, width, by_max)


def batches(jobs: Sequence[Job], device: torch.device, most: int) -> Iterator[Batch]:
    """The jobs of one graph, with at most `most` elements in a batch."""
    graph = jobs[0].graph
    widths = [node.args[1] for node in graph.nodes if node.name == "across"]
    multiple = max([1, *widths, *(BLOCK for port in graph.ports if port.access == "block")])

    def batch_of(pieces: Sequence[Piece]) -> Batch:
        return _Several(pieces, device, multiple) if pieces[1:] else Batch(pieces, device)

    waiting: list[Piece] = []
    size = 0
    for job in jobs:
        shape = job.shape if job.axes is None else tuple([job.shape[axis] for axis in job.axes])
        for piece in _pieces(Piece(job, None, 0, shape), most, multiple):
            if job.axes is None:  # It would take all the others off torch's fast path.
                yield batch_of([piece])
                continue
            if waiting and size + piece.size > most:
                yield batch_of(waiting)
                waiting, size = [], 0
            waiting.append(piece)
            size += piece.size
    if waiting:
        yield batch_of(waiting)
