"""Where each scalar of a step is in its workspace, the memory that compiled code keeps them in."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import ScalarEntry

#: The dtypes that compiled scalar work takes, each with its code for `struct`.
CODES = {
    **{torch.bool: "?", torch.int32: "i", torch.int64: "q"},
    **{torch.float32: "f", torch.float64: "d"},
}


class Cell(NamedTuple):
    """Where a contiguous tensor is in a workspace. It starts at a multiple of 8 bytes."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def words(self) -> range:
        """The 8-byte words that it takes."""
        return range(self.offset // 8, -(-(self.offset + self.size * self.dtype.itemsize) // 8))

    @property
    def format(self) -> str:
        return f"{self.size}{CODES[self.dtype]}"

    def packed(self, value: float | Sequence[float]) -> bytes:
        numbers = [value] if isinstance(value, (int, float)) else value
        return struct.pack(self.format, *numbers)


class Cells:
    """The cells of a program's workspace."""

    def __init__(self) -> None:
        self.cells: dict[Hashable, Cell] = {}
        self.words = 1
        #: What some cells hold before a step.
        self.first: list[tuple[Cell, bytes]] = []

    def allocate(self, dtype: torch.dtype, shape: Sequence[int]) -> Cell:
        cell = Cell(8 * self.words, dtype, tuple(shape))
        self.words += len(cell.words)
        return cell

    def constant(self, tensor: Tensor) -> Cell:
        cell = self.allocate(tensor.dtype, tensor.shape)
        self.first.append((cell, bytes(tensor.reshape(-1).clone().view(torch.uint8).tolist())))
        return cell

    def offset(self, entry: ScalarEntry) -> int:
        offset, dtype, shape = self.cells[entry.key]
        return offset + entry.place * dtype.itemsize if shape else offset
