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
from gradtx.core.tape import Tape
from gradtx.core.torch_private import entries_of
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
    """Whether a gradient is some whole rows, as an embedding's is."""
    return grad.is_sparse and grad.sparse_dim() == 1


def room_for(rows: int, varies: bool = True) -> int:
    """The rows to make room for. Passes are prepared for each size, so there are few, and ample."""
    if rows and not varies:
        return rows
    wanted = max(16, rows + rows // 8)
    grain = 1 << (wanted.bit_length() - 3)
    return -(-wanted // grain) * grain


class Touched(NamedTuple):
    """The rows that a gradient has. The rest of the room is filled as if by an untouched row."""

    used: int
    rows: Tensor
    #: Real, and with zeros for the filling.
    values: Tensor
    #: The chain only scales the gradient. Sorting out repeated rows, which would be most of the
    #: step, is then needless: the passes step rows of zeros, and those are added to the parameter.
    adds: bool

    @staticmethod
    def of(grad: Tensor, room: int, adds: bool) -> Touched | None:
        """None if the room does not suit the gradient."""
        rows, given = rows_of(grad, repeats=adds)
        used = rows.shape[0]
        if not used <= room <= 8 * room_for(used):
            return None
        if used < room:
            given = torch.cat([given, given.new_zeros(room - used, *given.shape[1:])])
        return Touched(used, rows, given.resolve_neg().contiguous(), adds)

    def _filled_rows(self) -> Tensor:
        return torch.nn.functional.pad(self.rows, (0, self.values.shape[0] - self.used))

    def gathered(self, whole: Tensor) -> Tensor:
        if self.adds:
            return torch.zeros_like(self.values, dtype=whole.dtype)
        return whole.index_select(0, self._filled_rows()).contiguous()

    def scatter(self, part: Tensor, whole: Tensor) -> None:
        if self.adds:
            whole.index_add_(0, self.rows, part[: self.used])
        else:
            whole.index_copy_(0, self.rows, part[: self.used])

    def pattern(self, dtype: torch.dtype) -> Tensor:
        pattern = torch.ones_like(self.values, dtype=dtype)
        pattern[self.used :] = 0
        return pattern

    def positions(self) -> Tensor:
        """Each element's index in the whole leaf."""
        width = math.prod(self.values.shape[1:])
        rows, within = self._filled_rows(), torch.arange(width, device=self.rows.device)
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
