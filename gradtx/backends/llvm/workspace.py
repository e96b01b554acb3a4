"""The scalars of a step as one stretch of memory, which compiled code reads and writes."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.cells import CODES, Cell
from gradtx.backends.table import FromHost, ScalarStore


def address_of(items: array[Any]) -> int:
    return items.buffer_info()[0]


class HostWorkspace(ScalarStore):
    """The tensors that it gives are views of its memory."""

    def __init__(self, cells: Mapping[Hashable, Cell], first: array[int]) -> None:
        self._cells, self._memory = cells, first[:]
        self.address = self._memory.buffer_info()[0]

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

    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        cell = self._cells[key]
        if isinstance(value, Tensor) or cell.dtype not in CODES:
            self[key] = torch.as_tensor(value, dtype=cell.dtype, device="cpu").reshape(cell.shape)
        else:
            numbers = [value] if isinstance(value, (int, float)) else value
            struct.pack_into(cell.format, self._memory, cell.offset, *numbers)

    def numbers(self, key: Hashable) -> Sequence[float]:
        cell = self._cells[key]
        if cell.dtype not in CODES:
            return self[key].reshape(-1).tolist()
        return struct.unpack_from(cell.format, self._memory, cell.offset)

    def copy(self, from_host: FromHost | None = None) -> HostWorkspace:
        return HostWorkspace(self._cells, self._memory)
