"""Steps a leaf on just the rows that its sparse gradient has.

Those rows of the parameter and slots are copied into small dense tensors, which take their places
in the table. The passes run on them as on any leaf, and the rows that changed are copied back.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.form import to_local
from gradtx.plan import plan as p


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


def has_rows(grad: Tensor) -> bool:
    """Whether a gradient is some whole rows, as an embedding's is."""
    return grad.is_sparse and grad.sparse_dim() == 1


def room_for(rows: int) -> int:
    """The rows to make room for. Passes are prepared for one size, so there are few, and ample."""
    wanted = max(16, rows + rows // 8)
    grain = 1 << (wanted.bit_length() - 3)
    return -(-wanted // grain) * grain


class Touched(NamedTuple):
    """The rows that a gradient has. The rest of the room is filled as if by an untouched row."""

    used: int
    rows: Tensor
    #: Real, and with zeros for the filling.
    values: Tensor

    @staticmethod
    def of(grad: Tensor, room: int) -> Touched | None:
        """None if the room does not suit the gradient."""
        grad = grad.coalesce()
        index, given = grad.indices()[0], to_local(grad.values())
        count = len(index)
        if not count <= room <= 8 * room_for(count):
            return None
        values = given.new_empty(room, *given.shape[1:])
        values[:count], values[count:] = given, 0
        return Touched(count, torch.nn.functional.pad(index, (0, room - count)), values)

    def gathered(self, whole: Tensor) -> Tensor:
        return whole.index_select(0, self.rows).contiguous()

    def scatter(self, part: Tensor, whole: Tensor) -> None:
        whole.index_copy_(0, self.rows[: self.used], part[: self.used])

    def pattern(self, dtype: torch.dtype) -> Tensor:
        pattern = torch.ones_like(self.values, dtype=dtype)
        pattern[self.used :] = 0
        return pattern

    def positions(self) -> Tensor:
        """Each element's index in the whole leaf."""
        width = math.prod(self.values.shape[1:])
        within = torch.arange(width, device=self.rows.device)
        return (self.rows[:, None] * width + within).to(torch.int32).view(self.values.shape)

    def as_sparse(self, part: Tensor, like: Tensor) -> Tensor:
        """Some results as a sparse tensor of a parameter's shape."""
        index, values = self.rows[None, : self.used], part[: self.used]
        values = torch.view_as_complex(values) if like.is_complex() else values
        return torch.sparse_coo_tensor(
            index, values, like.shape, is_coalesced=True, check_invariants=False
        )
