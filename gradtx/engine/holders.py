"""The memory that passes run on: a large leaf where it is, or small leaves in a pack."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gradtx.core.form import bare, is_blank
from gradtx.core.state import State
from gradtx.core.storage import ROW, SCALE, rows_for
from gradtx.core.torch_private import copy_each
from gradtx.core.tree import Leaves
from gradtx.engine.layout import (
    BASE,
    FILL,
    FIRST,
    OWNER,
    PARAM,
    ROWS,
    Kind,
    Limits,
    is_dense,
    rehome,
    same_order,
    window,
)


class Pool:
    """Buffers that all pieces share, because each is constant or used by one piece at a time."""

    def __init__(self) -> None:
        self._buffers: dict[Any, Tensor] = {}

    def get(self, name: Any, shape: Sequence[int], fill: int, **options: Any) -> Tensor:
        key = (name, fill, tuple(shape[1:]), *options.values())
        if key not in self._buffers or len(self._buffers[key]) < shape[0]:
            self._buffers[key] = torch.full(shape, fill, **options)
        return self._buffers[key][: shape[0]]

    def counting(self, length: int, device: torch.device) -> Tensor:
        if len(self._buffers.get(device, ())) < length:
            self._buffers[device] = torch.arange(length, dtype=torch.int32, device=device)
        return self._buffers[device][:length]


class Piece:
    """The rows of one call."""

    def __init__(self, start: int, rows: int, leaf: int | None, padded: bool) -> None:
        self.start, self.rows, self.leaf, self.padded = start, rows, leaf, padded
        self.tensors: dict[Any, Tensor] = {}
        #: Where its partial sums go: one cell if it has one leaf, else one for each row.
        self.cell = 0

    def cut(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.start + self.rows]


class Holder:
    """Some leaves of one kind, cut into pieces."""

    pieces: list[Piece]
    #: How many cells of partial sums each member has.
    cells: list[int]

    def __init__(self, kind: Kind, members: list[int], leaves: Leaves, state: State) -> None:
        self.kind, self.members = kind, members
        self.params = [bare(leaves.tensors[i]) for i in members]
        self.slots = {
            ("slot", stage, name): [state[stage][name][leaves.paths[i]] for i in members]
            for stage, names in kind.slots.items()
            for name in names
        }
        #: Copies of parameters that the pieces work on, as (member, copy, original).
        self.staged: list[tuple[int, Tensor, Tensor]] = []
        #: The same copying as one `cat`, which costs a third as much: its parts and its result.
        self.gather: tuple[list[Tensor], Tensor] | None = None
        #: Slots that are zeros without memory, and stay so until a pass writes them.
        self.blank: set[Any] = set()

    def new_rows(self, dtype: torch.dtype, zeroed: bool = True) -> Tensor:
        make = torch.zeros if zeroed else torch.empty
        rows = sum(piece.rows for piece in self.pieces)
        return make((rows, ROW), dtype=dtype, device=self.kind.device)

    def share(self, key: Any, buffer: Tensor) -> None:
        for piece in self.pieces:
            piece.tensors[key] = piece.cut(buffer)

    def adopt_all(self, pool: Pool) -> None:
        """Lay the state out in rows."""
        for key, tensors in self.slots.items():
            if not key[2].endswith(SCALE) and all(
                is_blank(t) and not t[(0,) * t.ndim] for t in tensors
            ):
                self.blank.add(key)
                options = {"dtype": tensors[0].dtype, "device": self.kind.device}
                for piece in self.pieces:
                    piece.tensors[key] = pool.get("zeros", (piece.rows, ROW), 0, **options)
            elif key[2].endswith(SCALE):
                self._adopt_scales(key)
            else:
                self.adopt(key)

    def _adopt_scales(self, key: Any) -> None:
        tensors = self.slots[key]
        buffer = torch.cat([tensor.to(self.kind.device) for tensor in tensors])
        starts = itertools.accumulate(map(len, tensors), initial=0)
        for tensor, start in zip(tensors, starts, strict=False):
            rehome(tensor, window(buffer, start, tensor.shape))
        self.share(key, buffer[:, None])

    def adopt(self, key: Any) -> None:
        raise NotImplementedError

    def split(self, key: Any, stream: Sequence[Any], present: Sequence[int]) -> Sequence[Tensor]:
        """For each piece, its rows of a stream. `present` are the positions that have one."""
        raise NotImplementedError

    def unsplit(self, buffer: Tensor) -> list[Tensor]:
        """For each member, its part of a buffer of rows."""
        raise NotImplementedError


def _stacking(param: Tensor) -> tuple[int, ...]:
    """If a leaf fills whole rows: the shape that `cat` gives a run of such leaves, in one call."""
    return (-1, *param.shape[1:]) if param.numel() and not param.numel() % ROW else ()


class Pack(Holder):
    """Leaves side by side. Their state lives here; gradients and parameters are copied in."""

    def __init__(
        self, kind: Kind, members: list[int], leaves: Leaves, state: State, limits: Limits
    ) -> None:
        super().__init__(kind, members, leaves, state)
        sizes = [param.numel() for param in self.params]
        self.cells = [rows_for(size) for size in sizes]
        self.starts = [ROW * row for row in itertools.accumulate(self.cells, initial=0)]
        rows, most = sum(self.cells), limits.block // ROW
        padded = any(size % ROW for size in sizes)
        self.pieces = [Piece(r, min(most, rows - r), None, padded) for r in range(0, rows, most)]

        owner = [i for i, count in zip(members, self.cells, strict=True) for _ in range(count)]
        fill = [min(ROW, size - start) for size in sizes for start in range(0, size, ROW)]
        options: dict[str, Any] = {"dtype": torch.int32, "device": kind.device}
        self.share(OWNER, torch.tensor(owner, **options))
        self.share(FILL, torch.tensor(fill, **options)[:, None])
        if kind.in_order:
            self.share(
                ROWS, torch.tensor([r for n in self.cells for r in range(n)], **options)[:, None]
            )
        for piece in self.pieces:
            piece.tensors[BASE] = piece.tensors[FIRST] = torch.zeros((), **options)
        buffer = self.new_rows(kind.dtype)
        self.share(PARAM, buffer)
        self.staged = list(zip(members, self.unsplit(buffer), self.params, strict=True))
        if all(param.is_contiguous() for param in self.params):
            parts, padding = [], buffer.new_zeros(ROW)
            for param, size in zip(self.params, sizes, strict=True):
                parts += [param.detach().view(-1), *([padding[size % ROW :]] if size % ROW else [])]
            self.gather = parts, buffer.view(-1)
        self._inflows: dict[Any, Any] = {}

    def adopt(self, key: Any) -> None:
        buffer = self.new_rows(self.slots[key][0].dtype)
        for tensor, start, param in zip(self.slots[key], self.starts, self.params, strict=False):
            rehome(tensor, window(buffer, start, param.shape))
        self.share(key, buffer)

    def _inflow(self, dtype: torch.dtype) -> Any:
        buffer = self.new_rows(dtype)
        views, flat = self.unsplit(buffer), buffer.view(-1)
        stacks, loose = [], []
        for tail, group in itertools.groupby(
            range(len(views)), lambda n: _stacking(self.params[n])
        ):
            run = list(group)
            if tail and len(run) > 3:
                out = flat[self.starts[run[0]] : self.starts[run[-1] + 1]].view(tail)
                stacks.append((itemgetter(*[self.members[n] for n in run]), out))
            else:
                loose += run
        return views, stacks, loose, [piece.cut(buffer) for piece in self.pieces]

    def split(self, key: Any, stream: Sequence[Any], present: Sequence[int]) -> Sequence[Tensor]:
        if key not in self._inflows:
            self._inflows[key] = self._inflow(
                self.kind.grad_dtype if key[1] < 0 else self.kind.working
            )
        views, stacks, loose, rows = self._inflows[key]
        if len(present) == len(views):
            for parts, out in stacks:
                torch.cat(parts(stream), out=out)
            present = loose
        copy_each([views[n] for n in present], [stream[self.members[n]] for n in present])
        return rows

    def unsplit(self, buffer: Tensor) -> list[Tensor]:
        flat = buffer.view(-1)
        pairs = zip(self.starts, self.params, strict=False)
        return [flat[start : start + param.numel()].view(param.shape) for start, param in pairs]


class Whole(Holder):
    """One large dense leaf, worked on where it is, in the order that it has in memory."""

    def __init__(
        self, kind: Kind, leaf: int, leaves: Leaves, state: State, limits: Limits, pool: Pool
    ) -> None:
        super().__init__(kind, [leaf], leaves, state)
        self.leaf, self.param, self.pool = leaf, self.params[0].detach(), pool
        self.strides, self.size = self.param.stride(), self.param.numel()
        self.rows, self.rest = divmod(self.size, ROW)
        # Equal pieces: a short last one would not repay its threads.
        self.most = -(-self.rows // -(-self.rows * ROW // limits.block))
        starts = range(0, self.rows, self.most)
        self.pieces = [Piece(r, min(self.most, self.rows - r), leaf, False) for r in starts]
        if self.rest:
            self.pieces.append(Piece(self.rows, 1, leaf, True))
        self.cells = [len(self.pieces)]

        options: dict[str, Any] = {"dtype": torch.int32, "device": kind.device}
        base = torch.full((), leaf, **options)
        for piece, rows in zip(self.pieces, self._rows_of(self.param), strict=True):
            fill = self.rest if piece.padded else ROW
            piece.tensors[PARAM], piece.tensors[BASE] = rows, base
            piece.tensors[OWNER] = pool.get("index", (piece.rows,), 0, **options)
            piece.tensors[FILL] = pool.get("index", (piece.rows, 1), fill, **options)
            if kind.in_order:
                piece.tensors[ROWS] = pool.counting(piece.rows, kind.device)[:, None]
                piece.tensors[FIRST] = torch.full((), piece.start, **options)
        if self.rest:
            last = self.pieces[-1].tensors[PARAM][0, : self.rest]
            self.staged = [(leaf, last, self._rest_of(self.param))]

    def _rest_of(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided((self.size,), (1,))[self.rows * ROW :]

    def _rows_of(self, tensor: Tensor) -> Sequence[Tensor]:
        body = tensor.as_strided((self.rows, ROW), (ROW, 1))
        parts = (body,) if self.rows <= self.most else body.split_with_sizes(self._lengths())
        if not self.rest:
            return parts
        return (*parts, torch.nn.functional.pad(self._rest_of(tensor), (0, ROW - self.rest))[None])

    def _lengths(self) -> list[int]:
        return [piece.rows for piece in self.pieces if not piece.padded]

    def adopt(self, key: Any) -> None:
        slot = bare(self.slots[key][0])
        if self.rest or slot.device != self.kind.device or not same_order(slot, self.param):
            buffer = self.new_rows(slot.dtype)
            rehome(slot, window(buffer, 0, self.param.shape, self.strides))
        else:
            buffer = slot.detach().as_strided((self.rows, ROW), (ROW, 1))
        self.share(key, buffer)

    def split(self, key: Any, stream: Sequence[Any], present: Sequence[int]) -> Sequence[Tensor]:
        if not present:
            dtype = self.kind.grad_dtype if key[1] < 0 else self.kind.working
            options = {"dtype": dtype, "device": self.kind.device}
            return [self.pool.get("zeros", (p.rows, ROW), 0, **options) for p in self.pieces]
        tensor = stream[self.leaf]
        if (
            tensor.stride() != self.strides and not same_order(tensor, self.param)
        ) or tensor.is_neg():
            tensor = torch.empty_like(self.param, dtype=tensor.dtype).copy_(tensor)
        return self._rows_of(tensor)

    def unsplit(self, buffer: Tensor) -> list[Tensor]:
        return [buffer.as_strided(self.param.shape, self.strides)]


def holders_of(kind: Kind, leaves: Leaves, state: State, fused: bool, pool: Pool) -> list[Holder]:
    """Lay out the leaves of one kind, and move their state into place."""
    limits = Limits.of(kind.device, fused)
    holders: list[Holder] = []
    packs: list[list[int]] = [[]]
    filled = 0
    for i in sorted(kind.members, key=lambda i: _stacking(bare(leaves.tensors[i]))):
        param = bare(leaves.tensors[i])
        if param.numel() > limits.small and (
            param.is_contiguous() if kind.in_order else is_dense(param)
        ):
            holders.append(Whole(kind, i, leaves, state, limits, pool))
            continue
        size = ROW * rows_for(param.numel())
        if packs[-1] and filled + size > limits.block:
            packs.append([])
            filled = 0
        packs[-1].append(i)
        filled += size
    holders += [Pack(kind, members, leaves, state, limits) for members in packs if members]
    for holder in holders:
        holder.adopt_all(pool)
    return holders
