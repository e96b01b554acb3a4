"""How slots are stored when that is not how they are computed. Rules never see this."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from gradtx.core.tensors.noise import ROUNDING_STREAM, key_for
from gradtx.core.tensors.primitives import primitive
from gradtx.core.torch_private import has_storage

#: The elements that share a scale in int8.
BLOCK = 64
#: Appended to a slot's name for the scales of its blocks.
SCALE = "#scale"
#: The bits of a float32 that hold its exponent.
EXPONENT = 0x7F800000
# 2^16 over the square of the golden ratio.
_STRIDE = 25033


def blocks_for(elements: int, width: int = BLOCK) -> int:
    return -(-elements // width)


def _as_blocks(values: Tensor, width: int) -> Tensor:
    """The elements in row-major order, padded with zeros to whole blocks."""
    size = values.numel()
    count = blocks_for(size, width)
    flat = values.reshape(size)
    if count * width > size:
        flat = torch.nn.functional.pad(flat, (0, count * width - size))
    return flat.reshape(count, width)


def per_element(blocks: Tensor, shape: Sequence[int], width: int = BLOCK) -> Tensor:
    """One number for each block, repeated for each of its elements."""
    repeated = blocks[:, None].expand(len(blocks), width).reshape(len(blocks) * width)
    return repeated[: math.prod(shape)].reshape(shape)


def per_block(values: Tensor) -> Tensor:
    """The inverse of `per_element`."""
    return values.reshape(values.numel())[::BLOCK].clone(memory_format=torch.contiguous_format)


@primitive("across")
def across(values: Tensor, width: int, by_max: bool) -> Tensor:
    """For each element, the sum or maximum of the block of `width` neighbours that it is in.

    A maximum is of sizes, which are not negative.
    """
    blocks = _as_blocks(values, width)
    return per_element(blocks.amax(-1) if by_max else blocks.sum(-1), values.shape, width)


def dither_offset(
    seed: Tensor, step: Tensor, salt: Tensor, stream: int = ROUNDING_STREAM
) -> Tensor:
    """The random offset of each leaf's dither at one step."""
    return (key_for(seed, step, salt, stream) & 0xFFFF).to(torch.int32)


def draws_for(offset: Tensor, position: Tensor) -> Tensor:
    """An int32 from [0, 2^16) for each position.

    Unbiased rounding needs each element's draw to be uniform and new at each step, not independent
    of its neighbours'. So one random offset serves a whole leaf, in strides of the golden ratio.
    """
    return torch.add(offset, position & 0xFFFF, alpha=_STRIDE) & 0xFFFF


def _as_noise(draws: Tensor) -> Tensor:
    return draws.to(torch.float32) * 2.0**-16


def dither(offset: Tensor, position: Tensor) -> Tensor:
    """A float32 from [0, 1) for each position, which is uniform and new at each step."""
    return _as_noise(draws_for(offset, position))


def _refuse_derivatives(values: Tensor) -> None:
    dual = not torch.compiler.is_compiling() and unpack_dual(values).tangent is not None
    if values.requires_grad or dual:
        raise RuntimeError(
            "stochastic rounding cannot be differentiated; detach the parameters, or leave "
            "store_state and round_stochastically out of this chain"
        )


def _shows_bits(values: Tensor) -> bool:
    """Whether a float32 can be viewed as an int32, which takes fewer trips through memory."""
    is_plain = not torch.compiler.is_compiling() and has_storage(values)  # vmap has no such view.
    return is_plain and values.dtype is torch.float32


@primitive("without_fraction")
def _without_fraction(values: Tensor) -> Tensor:
    """The largest power of two in each float32's size, if that is from 2^-126 to 2^100."""
    if _shows_bits(values):
        return (values.view(torch.int32) & EXPONENT).view(torch.float32)
    # The last bit of 2^23 x is worth that much, and adding 0.625 x rounds to one such bit.
    size = values.abs().clamp(2.0**-126, 2.0**100)
    large = size * 2.0**23
    return (large + size * 0.625) - large


def power_of_two(values: Tensor, tiny: Tensor | float) -> Tensor:
    """The largest power of two in each float32's size, but from `tiny` to 2^100."""
    power = _without_fraction(values.detach().to(torch.float32))
    if isinstance(tiny, Tensor):
        return power.clamp(max=2.0**100).clamp(min=tiny)
    return power.clamp(tiny, 2.0**100)


def rounded(
    values: Tensor, noise: Tensor, eps: Tensor | float = 2.0**-7, tiny: Tensor | float = 2.0**-100
) -> Tensor:
    """Values rounded up or down so that the mean is kept, for a float type: bfloat16 by default.

    `eps` is the type's gap at 1, and below `tiny` its gap stays the same.
    """
    _refuse_derivatives(values)
    values = values.to(torch.float32)
    gap = power_of_two(values, tiny) * eps
    return (values / gap + noise).floor() * gap


@primitive("to_bfloat16")
def to_bfloat16(values: Tensor, draws: Tensor) -> Tensor:
    """The stored form of a bfloat16 slot. Kernels make it by `Vectors.drawn_to_bfloat16`."""
    if not (_shows_bits(values) and has_storage(draws)):
        # Below `tiny` the true gap is a denormal, which a processor may take for 0.
        return rounded(values, _as_noise(draws), tiny=2.0**-119).to(torch.bfloat16)
    _refuse_derivatives(values)
    # Some NaNs have so many bits set that a draw would carry them over to 0.
    bits = values.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
    bits = bits + torch.where(values.signbit(), 0xFFFF - draws, draws)  # The bits hold the size.
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _fourth_power(x: Tensor) -> Tensor:
    square = x * x
    return square * square


def usable_scale(largest: Tensor) -> Tensor:
    """The scale of a block with this largest size. It has a reciprocal, which spares divisions."""
    return largest.clamp(min=torch.finfo(torch.float32).tiny)


def to_int8(
    values: Tensor, draws: Tensor, over_blocks: Callable[[Tensor, int, bool], Tensor] = across
) -> dict[str, Tensor]:
    """The stored form of an int8 slot, by suffix of its name. Each element has its scale."""
    _refuse_derivatives(values)
    # Level q stands for scale * q^4. Even steps would round a block's small second moments to 0.
    # An infinite scale would make its whole block NaN.
    size = values.abs().to(torch.float32).clamp(max=torch.finfo(torch.float32).max)
    scale = usable_scale(over_blocks(size, BLOCK, True))
    exact = size * scale.reciprocal() * 127.0**4
    low = exact.sqrt().sqrt().floor()
    below, above = _fourth_power(low), _fourth_power(low + 1)
    up = exact - below > (above - below) * _as_noise(draws)
    # Nothing but 0 is stored as 0, since a rule may divide by it.
    level = torch.where(up, low + 1, low).clamp(1, 127) * values.sign().to(torch.float32)
    return {"": level.to(torch.int8), SCALE: scale}


def decode(stored: Tensor, scale: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    """A slot's values. `scale` gives one for each element."""
    if stored.dtype is not torch.int8:
        return stored.to(dtype)
    level = stored.to(torch.float32) / 127
    return (level * level * level * level.abs() * scale()).to(dtype)
