"""Steps a leaf on just the rows that its sparse gradient has.

Those rows of the parameter and slots are copied into small dense tensors, which take their places
in the table. The passes run on them as on any leaf, and the rows that changed are copied back.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from gradtx.core.cache import cached_property
from gradtx.core.tensors.form import to_local
from gradtx.core.torch_private import entries_of
from gradtx.step import plan as p


def rows_of(grad: Tensor, repeats: bool) -> tuple[Tensor, Tensor]:
    """A gradient's rows' numbers, and their real values. A row comes once unless `repeats`."""
    indices, values = entries_of(grad if repeats else grad.coalesce())
    return indices[0], to_local(values)


def has_rows(grad: Tensor) -> bool:
    """Whether a gradient is some whole rows, as an embedding's is, in plain tensors."""
    return type(grad) is Tensor and grad.is_sparse and grad.sparse_dim() == 1


def room_for(rows: int, varies: bool = True) -> int:
    """The rows to make room for. Passes are prepared for each size, so there are few, and ample."""
    if rows and not varies:
        return rows
    wanted = max(16, rows + rows // 8)
    grain = 1 << (wanted.bit_length() - 3)
    return -(-wanted // grain) * grain


class Room:
    """Where one leaf's rows are copied to. It is kept: fresh pages would cost more than the step.

    Args:
        adds: The chain only scales the gradient. Sorting out repeated rows, which would be most of
            the step, is then needless: the passes step zeros, and those are added to the parameter.
    """

    def __init__(self, size: int, adds: bool) -> None:
        self.size, self.adds = size, adds
        #: The tensors that no step in progress is using.
        self.spare: dict[Hashable, Tensor] = {}

    def suits(self, rows: int, adds: bool) -> bool:
        return adds == self.adds and rows <= self.size <= 8 * room_for(rows)


class Touched:
    """The rows that a gradient has. The rest of the room is filled as if by an untouched row."""

    def __init__(self, room: Room, rows: Tensor, values: Tensor) -> None:
        self._room, self.rows, self.used = room, rows, rows.shape[0]
        self._shape = room.size, *values.shape[1:]
        self._borrowed: dict[Hashable, Tensor] = {}
        #: Real, and with zeros for the filling.
        self.values = values.resolve_neg().contiguous()
        if self.used < room.size:
            self.values = self._filled(p.GRADIENT, values.dtype, values)

    def _borrow(self, purpose: Hashable, dtype: torch.dtype) -> Tensor:
        key = purpose, torch.is_inference_mode_enabled()
        tensor = self._room.spare.pop(key, None)
        if tensor is None:
            tensor = torch.empty(self._shape, dtype=dtype, device=self.rows.device)
        self._borrowed[key] = tensor
        return tensor

    def give_back(self) -> None:
        """Call it when the step has been written."""
        self._room.spare.update(self._borrowed)

    def _filled(self, purpose: Hashable, dtype: torch.dtype, values: Tensor | int) -> Tensor:
        tensor = self._borrow(purpose, dtype)
        tensor[: self.used], tensor[self.used :] = values, 0
        return tensor

    @cached_property
    def _filled_rows(self) -> Tensor:
        return torch.nn.functional.pad(self.rows, (0, self._room.size - self.used))

    def gathered(self, place: int, whole: Tensor) -> Tensor:
        """The rows of the tensor at a place in the table."""
        part = self._borrow(place, whole.dtype)
        if self._room.adds:
            return part.zero_()
        return torch.index_select(whole, 0, self._filled_rows, out=part)

    def scatter(self, part: Tensor, whole: Tensor) -> None:
        write = whole.index_add_ if self._room.adds else whole.index_copy_
        write(0, self.rows, part[: self.used])

    def pattern(self, dtype: torch.dtype) -> Tensor:
        return self._filled(p.PATTERN, dtype, 1)

    def positions(self) -> Tensor:
        """Each element's index in the whole leaf."""
        width = math.prod(self.values.shape[1:])
        rows, within = self._filled_rows, torch.arange(width, device=self.rows.device)
        return (rows[:, None] * width + within).to(torch.int32).view(self.values.shape)

    def as_sparse(self, part: Tensor, like: Tensor) -> Tensor:
        """Some results as a sparse tensor of a parameter's shape."""
        values = torch.view_as_complex(part) if like.is_complex() else part
        return torch.sparse_coo_tensor(
            self.rows[None],
            values[: self.used],
            like.shape,
            is_coalesced=True,
            check_invariants=False,
        )
