"""How slots are stored when that is not how they are computed. Rules never see this."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

#: The elements that share a scale in int8, and a lookup of scalars in the engine.
ROW = 64
#: Appended to a slot's name for the scales of its rows.
SCALE = "#scale"
#: Among a stage's scalars: the random offset of each leaf's dither at this step.
OFFSET = "<offset>"


def rows_for(elements: int) -> int:
    return -(-elements // ROW)


def as_rows(values: Tensor) -> Tensor:
    """The elements in row-major order, padded with zeros to whole rows."""
    rows, size = rows_for(values.numel()), values.numel()
    return torch.nn.functional.pad(values.reshape(size), (0, rows * ROW - size)).view(rows, ROW)


def from_rows(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows.reshape(rows.numel())[: math.prod(shape)].reshape(shape).clone()


# 2^16 over the square of the golden ratio.
_STRIDE = 25033


def lanes(device: torch.device) -> Tensor:
    """What `dither` adds for each column of a row."""
    columns = torch.arange(ROW, dtype=torch.int32, device=device)
    return (columns * _STRIDE & 0xFFFF).to(torch.float32) * 2.0**-16


def dither(offset: Tensor, row: Tensor, lanes: Tensor) -> Tensor:
    """A float32 from [0, 1) for each element of the rows with these numbers.

    Unbiased rounding needs each element's draw to be uniform and new at each step, not independent
    of its neighbours'. So one random offset serves a whole leaf, in strides of the golden ratio.
    """
    start = (offset + (row & 0x3FF) * (ROW * _STRIDE & 0xFFFF)) & 0xFFFF
    draws = start.to(torch.float32) * 2.0**-16 + lanes
    return draws - draws.floor()


def dither_for(values: Tensor, offset: Tensor) -> Tensor:
    """`dither` for all the rows of a leaf."""
    row = torch.arange(rows_for(values.numel()), dtype=torch.int32, device=values.device)
    return dither(offset, row[:, None], lanes(values.device))


def _refuse_derivatives(values: Tensor) -> None:
    dual = not torch.compiler.is_compiling() and unpack_dual(values).tangent is not None
    if values.requires_grad or dual:
        raise RuntimeError(
            "stochastic rounding cannot be differentiated; detach the parameters, or leave "
            "store_state and round_stochastically out of this chain"
        )


def rounded(
    values: Tensor, noise: Tensor, eps: Tensor | float = 2.0**-7, tiny: Tensor | float = 2.0**-100
) -> Tensor:
    """Values rounded up or down so that the mean is kept, for a float type: bfloat16 by default.

    `eps` is the type's gap at 1, and below `tiny` its gap stays the same.
    """
    _refuse_derivatives(values)
    values = values.to(torch.float32)
    # Reading the exponent's bits would stop Inductor from vectorizing. Instead: the last bit of
    # 2^23 x is worth the largest power of two in x, and adding 0.625 x rounds to one such bit.
    size = values.abs().clamp(max=2.0**100).clamp(min=tiny)
    large = size * 2.0**23
    gap = ((large + size * 0.625) - large) * eps
    return (values / gap + noise).floor() * gap


def _fourth_power(x: Tensor) -> Tensor:
    square = x * x
    return square * square


def encode(storage: torch.dtype, rows: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """The stored form of a slot, by suffix of its name."""
    if storage is torch.bfloat16:
        return {"": rounded(rows, noise).to(storage)}
    _refuse_derivatives(rows)
    # Level q stands for scale * q^4. Even steps would round a row's small second moments to 0.
    size = rows.abs().to(torch.float32)
    scale = size.amax(-1, keepdim=True)
    exact = size / torch.where(scale == 0, 1.0, scale) * 127.0**4
    low = exact.sqrt().sqrt().floor()
    below, above = _fourth_power(low), _fourth_power(low + 1)
    up = exact - below > (above - below) * noise
    # Nothing but 0 is stored as 0, since a rule may divide by it.
    level = torch.where(up, low + 1, low).clamp(1, 127) * rows.sign().to(torch.float32)
    return {"": level.to(torch.int8), SCALE: scale}


def decode(stored: Tensor, scale: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    """A slot's values."""
    if stored.dtype is not torch.int8:
        return stored.to(dtype)
    level = stored.to(torch.float32) / 127
    return (level * level * level * level.abs() * scale()).to(dtype)


def stored_whole(storage: torch.dtype, values: Tensor, offset: Tensor) -> dict[str, Tensor]:
    """`encode` for a whole leaf."""
    parts = encode(storage, as_rows(values), dither_for(values, offset))
    return {k: part[:, 0] if k else from_rows(part, values.shape) for k, part in parts.items()}


def loaded_whole(stored: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`decode` for a whole leaf."""
    if scale is None:
        return stored.to(dtype)
    return from_rows(decode(as_rows(stored), lambda: scale[:, None], dtype), stored.shape)
