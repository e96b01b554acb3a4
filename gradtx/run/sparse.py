"""Steps a leaf on just the rows that its sparse gradient has.

Those rows of the parameter and slots are copied into small dense tensors, which take their places
in the table. The passes run on them as on any leaf, and the rows that changed are copied back.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from functools import cached_property

import torch
from torch import Tensor

from gradtx.core.tensors.form import to_local
from gradtx.core.torch_private import entries_of
from gradtx.graph.nodes import Tape
from gradtx.step import plan as p


def can_go_by_rows(plan: p.Plan, unfused: Collection[str]) -> frozenset[int]:
    """The leaves whose stages all fuse, and leave the rows without a gradient as they are."""
    leaves = {i for i, form in enumerate(plan.forms) if form.shard is None and 0 not in form.shape}
    for on in plan.stages.values():
        stage = on.stage
        fits = stage.touched_rows_only and stage.name not in unfused and not stage.missing_is_zero
        if not fits or stage.storage is torch.int8 or stage.inputs_of("tree"):
            leaves -= on.places.keys()
            continue
        for forms in on.slots.values():
            leaves -= {
                i
                for i in on.places
                if plan.paths[i] in forms and forms[plan.paths[i]][0] != plan.forms[i].real_shape
            }
    return frozenset(leaves)


def only_scales(tape: Tape) -> bool:
    """Whether a tape does no more than to multiply the gradient by scalars."""
    if any([port.span != "scalar" and port.key != p.GRADIENT for port in tape.inputs]):
        return False
    scaled = tape.dependents([port.value for port in tape.inputs if port.key == p.GRADIENT])
    for call in tape.calls:
        uses = [value in scaled for value in call.reads]
        divides = call.name == "div" and uses[0] and not call.kwargs
        linear = (call.name in ("mul", "neg", "clone") or divides) and sum(uses) == 1
        if any(uses) and not linear:
            return False
    return True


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

    def take(self, grad: Tensor) -> Touched | None:
        """None if this room does not suit the gradient."""
        if not has_rows(grad):
            return None
        rows, values = rows_of(grad, repeats=self.adds)
        return (
            Touched(self, rows, values)
            if len(rows) <= self.size <= 8 * room_for(len(rows))
            else None
        )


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
        return self._filled(p.STORED, dtype, 1)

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
