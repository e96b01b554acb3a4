"""Random numbers as a pure function of a seed, a step, a leaf and a position.

So a stage that draws them stays pure, resumes exactly, and draws the same however it is run. They
are not of cryptographic quality.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import shard_of, to_local
from gradtx.core.tensors.primitives import primitive
from gradtx.core.torch_private import constant_when_compiled

_LOW = 0xFFFFFFFF
#: The hash's rounds, each a shift and a multiplier, and its last shift.
ROUNDS, LAST_SHIFT = ((16, 0x21F0AAAD), (15, 0x735A2D97)), 15
#: The streams of the dither, for stored slots and for rounded parameters.
STORAGE_STREAM, ROUNDING_STREAM = 2, 3


@constant_when_compiled
def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def salt_of(path: str, shard: tuple[int, ...] | None) -> int:
    """What tells one leaf's draws from another's, and one shard's from another's."""
    return _checksum(path if shard is None else path + str(list(shard)))


def _scrambled(bits: Tensor) -> Tensor:
    # 32 bits inside an int64, with multipliers small enough that nothing overflows.
    for shift, multiplier in ROUNDS:
        bits = ((bits ^ (bits >> shift)) * multiplier) & _LOW
    return bits ^ (bits >> LAST_SHIFT)


def key_for(seed: Tensor, step: Tensor, salt: Tensor | int, stream: int = 0) -> Tensor:
    """32 random bits, as an int64, from which one leaf's draws at one step are made."""
    bits = _scrambled((seed + 0x9E3779B9 * (stream + 1)) & _LOW)
    return _scrambled(_scrambled(bits ^ (step.to(torch.int64) & _LOW)) ^ salt)


def keys_for(seed: Tensor, step: Tensor, salt: Tensor | int, draw: int = 0) -> list[Tensor]:
    """The two keys of one of a rule's draws."""
    first = 2 * draw + 2 if draw else 0
    return [key_for(seed, step, salt, stream) for stream in (first, first + 1)]


def positions_from(start: int, count: int, device: torch.device) -> Tensor:
    """They are int32, and wrap around past 2^31."""
    dtype = torch.int32 if start + count < 2**31 else torch.int64
    return torch.arange(start, start + count, dtype=dtype, device=device).to(torch.int32)


def positions(like: Tensor) -> Tensor:
    """Each element's index in its leaf, in row-major order."""
    return positions_from(0, like.numel(), like.device).reshape(like.shape)


@primitive("random_bits")
def random_bits(position: Tensor, key: Tensor) -> Tensor:
    """An int32 from [0, 2^23) for each position. Kernels make it by `Vectors.random_bits`."""
    bits = _scrambled((_scrambled((position.to(torch.int64) & _LOW) ^ key) + key) & _LOW)
    return (bits >> 9).to(torch.int32)


def uniform(key: Tensor, position: Tensor, dtype: torch.dtype) -> Tensor:
    """Independent draws from (0, 1), one for each position."""
    return (random_bits(position, key).to(dtype) + 0.5) * 2.0**-23


def normal(keys: Sequence[Tensor], position: Tensor, dtype: torch.dtype) -> Tensor:
    """Independent standard normal draws, by the Box-Muller transform."""
    radius = (-2 * uniform(keys[0], position, dtype).log()).sqrt()
    return radius * (2 * math.pi * uniform(keys[1], position, dtype)).cos()


class Noise:
    """The draws for a whole leaf at one step, real and local. A `TreeRule` makes its own."""

    def __init__(self, seed: Tensor, step: Tensor, path: str, like: Tensor) -> None:
        seed, step = moved(seed, like.device), moved(step.to(torch.int64), like.device)
        self._keys = keys_for(seed, step, salt_of(path, shard_of(like)))
        self._like = to_local(like)

    def uniform(self) -> Tensor:
        return uniform(self._keys[0], positions(self._like), self._like.dtype)

    def normal(self) -> Tensor:
        return normal(self._keys, positions(self._like), self._like.dtype)
