"""The scalars of a step as one stretch of memory, which compiled code reads and writes."""

from __future__ import annotations

import ctypes
import math
import struct
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import Entry, ScalarStore


def address_of(items: array[Any]) -> int:
    return items.buffer_info()[0]


class Cell(NamedTuple):
    """Where a contiguous tensor is in a workspace."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """The cells of a program's workspace, and what they hold before a step."""

    def __init__(self) -> None:
        self.cells: dict[Hashable, Cell] = {}
        self.first = array("q", [0])

    def allocate(self, dtype: torch.dtype, shape: Sequence[int]) -> Cell:
        """A new cell of zeros."""
        cell = Cell(8 * len(self.first), dtype, tuple(shape))
        self.first.frombytes(bytes(-(-cell.size * dtype.itemsize // 8) * 8))
        return cell

    def constant(self, tensor: Tensor) -> Cell:
        cell, tensor = self.allocate(tensor.dtype, tensor.shape), tensor.contiguous()
        ctypes.memmove(address_of(self.first) + cell.offset, tensor.data_ptr(), tensor.nbytes)
        return cell

    def offset(self, entry: Entry) -> int:
        offset, dtype, shape = self.cells[entry.key]
        return offset + entry.place * dtype.itemsize if shape else offset


class Workspace(ScalarStore):
    """The tensors that it gives are views of its memory."""

    def __init__(self, cells: Mapping[Hashable, Cell], first: array[int]) -> None:
        self._cells, self._memory = cells, first[:]
        self.address = address_of(self._memory)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def __contains__(self, key: object) -> bool:
        return key in self._cells

    def __getitem__(self, key: Hashable) -> Tensor:
        cell = self._cells[key]
        if not cell.size:
            return torch.empty(cell.shape, dtype=cell.dtype, device="cpu")
        flat = torch.frombuffer(self._memory, dtype=cell.dtype, count=cell.size, offset=cell.offset)
        return flat.view(cell.shape)

    def __setitem__(self, key: Hashable, value: Tensor) -> None:
        self[key].copy_(value)

    def __delitem__(self, key: Hashable) -> None:
        raise TypeError("a workspace's cells are fixed")

    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        if isinstance(value, Tensor):
            self[key] = value
            return
        cell = self._cells[key]
        code = f"{cell.size}{'?' if cell.dtype is torch.bool else 'd'}"
        struct.pack_into(
            code,
            self._memory,
            cell.offset,
            *([value] if isinstance(value, (int, float)) else value),
        )

    def flags(self, key: Hashable) -> bytes:
        cell = self._cells[key]
        return ctypes.string_at(self.address + cell.offset, cell.size)

    def copy(self) -> Workspace:
        return Workspace(self._cells, self._memory)
