"""The scales of an int8 slot, whole or sharded.

Blocks run through the whole slot in row-major order however it is sharded, so a checkpoint has the
same shapes on any number of ranks.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from gradtx.core.tensors.form import is_sharded
from gradtx.core.tensors.resharding import placed_like, whole
from gradtx.core.tensors.shards import as_slot_of, mesh_dims_of, own_part
from gradtx.core.tensors.storage import (
    BLOCK,
    SCALE,
    blocks_for,
    decode,
    per_block,
    per_element,
    to_int8,
)

#: How a slot's shards meet its blocks. With "own", each rank has whole blocks and just their
#: scales. Otherwise each has all the scales, and either "whole" blocks or some that are "cut".
Fit: TypeAlias = Literal["own", "whole", "cut"]


def fit_of(levels: Tensor) -> Fit:
    """It is the same on all ranks."""
    dims, shape = [dim for dim in mesh_dims_of(levels) if dim.axis is not None], levels.shape
    if not dims or levels.numel() <= 1:
        return "own"
    for axis in {dim.axis or 0 for dim in dims}:
        ways = math.prod([dim.size for dim in dims if dim.axis == axis])
        run = math.prod(shape[axis + 1 :]) * (1 if shape[axis] % ways else shape[axis] // ways)
        if run % BLOCK:
            return "cut"
    if len(dims) > 1 or dims[0].axis:
        return "whole"
    # A DTensor can be cut only as torch.chunk would, which may not be where the rows are.
    rows, blocks = dims[0].span(shape[0], 0)[1], dims[0].span(blocks_for(levels.numel()), 0)[1]
    return "own" if rows * math.prod(shape[1:]) == blocks * BLOCK else "whole"


def placed_scales(scales: Tensor, levels: Tensor) -> Tensor:
    """Whole or sharded scales, as they are kept beside these levels. All ranks must call."""
    if not is_sharded(levels):
        return whole(scales)
    dims, own = mesh_dims_of(levels), fit_of(levels) == "own"
    splits = tuple([0 if own and dim.axis is not None else None for dim in dims])
    if is_sharded(scales):
        local = own_part(torch.empty(scales.shape, device="meta"), dims, splits)
        return placed_like(scales, as_slot_of(levels, local, scales.shape, splits))
    local = own_part(scales, dims, splits).to(levels.device, copy=True)
    return as_slot_of(levels, local, scales.shape, splits)


def as_values(slot: Tensor, scale: Tensor | None) -> Tensor:
    """A slot as a rule sees it. `scale` has one number for each block, if it is int8."""
    if slot.dtype is torch.bfloat16:
        return slot.to(torch.float32)
    if slot.dtype is not torch.int8 or scale is None or scale.shape != (blocks_for(slot.numel()),):
        return slot
    values = decode(whole(slot), lambda: per_element(whole(scale), slot.shape), torch.float32)
    return placed_like(values, slot) if is_sharded(slot) else values


def as_stored(storage: torch.dtype, values: Tensor) -> dict[str, Tensor]:
    """The inverse of `as_values`, by suffix of the slot's name. It rounds to the nearest."""
    if storage is torch.bfloat16:
        return {"": values.to(storage)}
    full = whole(values.detach())
    parts = to_int8(full, full.new_full((), 2**15, dtype=torch.int32))
    levels = torch.empty_like(full, dtype=storage).copy_(parts[""])
    levels = placed_like(levels, values) if is_sharded(values) else levels
    return {"": levels, SCALE: placed_scales(per_block(parts[SCALE]), levels)}
