"""Leaves go in batches of bounded size, and a large leaf in pieces. So temporaries are bounded."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import Job, ScalarEntry
from gradtx.backends.walks import walk_of
from gradtx.core.rules.maths import reduced
from gradtx.core.tensors import storage
from gradtx.core.tensors.device import Resident
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.noise import positions_from
from gradtx.core.tensors.storage import BLOCK, blocks_for
from gradtx.core.torch_private import foreach

#: A batch with more elements pads its pieces to long rows. A smaller one spares the calls.
_PADDED_FROM = 1 << 20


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


def _join(totals: list[Tensor], more: Sequence[Tensor], by_max: bool) -> None:
    foreach("maximum_" if by_max else "add_")(totals, more)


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
        #: If any port is strided, all the pieces are alike in that, and in their shape.
        self._job = pieces[0].job

    def _shaped(self, tensors: Sequence[Tensor], port: int) -> list[Tensor]:
        found, strided = list(map(tensors.__getitem__, self.places[port])), self._job.strided[port]
        if strided is None or found[0].shape == strided.shape:
            return found
        return [tensor.view(strided.shape) for tensor in found]

    def _taken(self, found: list[Tensor]) -> list[Tensor]:
        """The pieces, of tensors that have their jobs' shapes."""
        for n, axes in self._orders:
            found[n] = found[n].permute(axes)
        for n, cut in self._cuts:
            found[n] = found[n][cut]
        return found

    def parts(self, tensors: Sequence[Tensor], port: int) -> list[Tensor]:
        return self._taken(self._shaped(tensors, port))

    def is_repeated(self, port: int) -> bool:
        """Whether a port has length 1 along some of the job's longer axes."""
        strided = self._job.strided[port]
        return strided is not None and strided.shape != self._job.shape

    def repeated(self, tensors: Sequence[Tensor], port: int) -> Tensor:
        """Such a port as a flat tensor."""
        return self._taken([self._shaped(tensors, port)[0].expand(self._job.shape)])[0]

    def add_totals(self, tensors: Sequence[Tensor], port: int, terms: Tensor, by_max: bool) -> None:
        """Add some flat terms to a port's totals along axes."""
        totals = self.repeated(tensors, port)
        axes = [axis for axis in range(totals.ndim) if totals.stride(axis) == 0]
        for axis in axes:
            totals = totals.narrow(axis, 0, 1)
        _join([totals], [reduced(terms, axes, by_max)], by_max)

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
        return positions_from(piece.start, piece.size, self.device).view(piece.shape)

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        return storage.per_element(blocks[0], self.pieces[0].shape)

    def to_blocks(self, flat: Tensor) -> Sequence[Tensor]:
        return [storage.per_block(flat)]

    def across(self, flat: Tensor, width: int, by_max: bool) -> Tensor:
        return storage.across(flat, width, by_max)


class _Several(Batch):
    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        super().__init__(pieces, device)
        self._entries: dict[int, Resident] = {}

    def _resident(self, numbers: Sequence[int]) -> Resident:
        """As int32, in which positions wrap around."""
        wide = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return Resident(wide.to(torch.int32), self.device)

    def entries(self, vector: Tensor, port: int) -> Tensor:
        if port not in self._entries:
            self._entries[port] = self._resident(self.places[port])
        return vector.index_select(0, self._entries[port].get())


class _Stacked(_Several):
    """Whole leaves of one shape, with reduced tensors. Its flat tensors are stacks of them."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        super().__init__(pieces, device)
        self._flat_shape = len(pieces), *pieces[0].shape

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts))

    def split(self, flat: Tensor) -> list[Tensor]:
        return list(flat.contiguous().unbind())

    def spread(self, numbers: Tensor) -> Tensor:
        return numbers.view(-1, *[1] * len(self.pieces[0].shape)).expand(self._flat_shape)

    def repeated(self, tensors: Sequence[Tensor], port: int) -> Tensor:
        return self.joined(self.parts(tensors, port)).expand(self._flat_shape)

    def add_totals(self, tensors: Sequence[Tensor], port: int, terms: Tensor, by_max: bool) -> None:
        totals = self.parts(tensors, port)
        axes = [1 + axis for axis, n in enumerate(totals[0].shape) if n == 1]
        _join(totals, cast(reduced(terms, axes, by_max), totals[0].dtype).unbind(), by_max)


class _InRows(_Several):
    """Its flat tensors are matrices, in which each piece is padded to whole rows.

    So what is the same along a row, as a leaf's scalar or a block's scale is, takes no memory.
    """

    def __init__(self, pieces: Sequence[Piece], device: torch.device, multiple: int) -> None:
        super().__init__(pieces, device)
        self._sizes = [piece.size for piece in pieces]
        if sum(self._sizes) > _PADDED_FROM:
            multiple = BLOCK
        self._pads = [-size % multiple for size in self._sizes]
        padded = [size + pad for size, pad in zip(self._sizes, self._pads, strict=True)]
        *starts, self._total = accumulate(padded, initial=0)
        self._width = math.gcd(BLOCK, *padded)
        self._flat_shape = self._total // self._width, self._width
        placed = list(zip(pieces, starts, strict=True))
        self._first_rows = self._resident([start // self._width for start in starts[1:]])
        self._shifts = self._resident([piece.start - start for piece, start in placed])
        self._ends = self._resident([start + piece.size for piece, start in placed])

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        flat = [part.reshape(-1) for part in parts]
        if any(self._pads):
            zeros = flat[0].new_zeros(BLOCK)
            flat = [t for part, n in zip(flat, self._pads, strict=True) for t in (part, zeros[:n])]
        return (torch.cat(flat) if flat[1:] else flat[0]).view(self._flat_shape)

    def split(self, flat: Tensor) -> list[Tensor]:
        lengths = [n for pair in zip(self._sizes, self._pads, strict=True) for n in pair]
        parts = flat.contiguous().view(-1).split(lengths)[::2]
        return [part.view(piece.shape) for part, piece in zip(parts, self.pieces, strict=True)]

    def _range(self, end: int, step: int = 1) -> Tensor:
        return torch.arange(0, end, step, dtype=torch.int32, device=self.device)

    def _by_row(self, numbers: Tensor) -> Tensor:
        """From one number for each piece, a column."""
        rows, firsts = self._range(self._flat_shape[0]), self._first_rows.get()
        pieces = torch.bucketize(rows, firsts, out_int32=True, right=True)
        return numbers.index_select(0, pieces)[:, None]

    def spread(self, numbers: Tensor) -> Tensor:
        return (self._by_row(numbers) if numbers.ndim else numbers).expand(self._flat_shape)

    def _row_starts(self) -> Tensor:
        return self._range(self._total, self._width)[:, None]

    def positions(self) -> Tensor:
        return self._row_starts() + self._by_row(self._shifts.get()) + self._range(self._width)

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(blocks))[:, None].expand(self._flat_shape)

    def to_blocks(self, flat: Tensor) -> Sequence[Tensor]:
        return flat[:, 0].contiguous().split(list(map(blocks_for, self._sizes)))

    def across(self, flat: Tensor, width: int, by_max: bool) -> Tensor:
        if any(self._pads):
            left = self._by_row(self._ends.get()) - self._row_starts()
            flat = torch.where(self._range(self._width) < left, flat, 0)
        if width != self._width:
            return storage.across(flat, width, by_max)
        return reduced(flat, [1], by_max).expand(self._flat_shape)


def _in_its_order(job: Job) -> Job:
    """Without an order, if that is not the one of all its tensors that have its shape."""
    for strided in filter(None, job.strided):
        walk = walk_of(job, strided, job.axes or ())
        if strided.shape == job.shape and (len(walk) > 1 or walk[0].stride != 1):
            return job._replace(axes=None)
    return job


def batches(jobs: Sequence[Job], device: torch.device, most: int) -> Iterator[Batch]:
    """The jobs of one graph, with at most `most` elements in a batch."""
    alike: dict[Hashable, list[Job]] = {}
    for job in jobs:
        if any(job.strided):
            job = _in_its_order(job)
        key = (job.shape, job.axes, job.strided) if any(job.strided) else None
        alike.setdefault(key, []).append(job)
    for own in alike.values():
        yield from _batches(own, device, most)


def _batches(jobs: Sequence[Job], device: torch.device, most: int) -> Iterator[Batch]:
    graph = jobs[0].graph
    widths = [node.args[1] for node in graph.nodes if node.name == "across"]
    multiple = max([1, *widths, *(BLOCK for port in graph.ports if port.access == "block")])
    has_positions = any([port.access == "position" for port in graph.inputs])

    def batch_of(pieces: Sequence[Piece]) -> Batch:
        job = pieces[0].job
        if job.axes is None or any(job.strided):
            return _Stacked(pieces, device) if pieces[1:] else Batch(pieces, device)
        # Even one piece gains by rows, if it has a scale for each.
        if pieces[1:] or (multiple == BLOCK and pieces[0].size < 2**31):
            return _InRows(pieces, device, multiple)
        return Batch(pieces, device)

    waiting: list[Piece] = []
    size = 0
    for job in jobs:
        shape = job.shape if job.axes is None else tuple([job.shape[axis] for axis in job.axes])
        for piece in _pieces(Piece(job, None, 0, shape), most, multiple):
            stacks = piece.cut is None and multiple == 1 and not has_positions
            # Without an order, it would take all the others off torch's fast path.
            if job.axes is None or (any(job.strided) and not stacks):
                yield batch_of([piece])
                continue
            if waiting and size + piece.size > most:
                yield batch_of(waiting)
                waiting, size = [], 0
            waiting.append(piece)
            size += piece.size
    if waiting:
        yield batch_of(waiting)
