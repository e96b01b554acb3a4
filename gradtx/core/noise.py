"""Random numbers as a pure function of a seed, a step, a leaf and a position.

So a stage that draws them stays pure, resumes exactly, and draws the same however it is run. They
are not of cryptographic quality.
"""

from __future__ import annotations

import math
import zlib

import torch
from torch import Tensor

from gradtx.core.torch_private import constant_when_compiled

_LOW = 0xFFFFFFFF


@constant_when_compiled
def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def salt_of(path: str, shard: tuple[int, ...] | None) -> int:
    """What tells one leaf's draws from another's, and one shard's from another's."""
    return _checksum(path if shard is None else path + str(list(shard)))


def _scrambled(bits: Tensor) -> Tensor:
    # 32 bits inside an int64, with multipliers small enough that nothing overflows.
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & _LOW
    return bits ^ (bits >> 15)


def key_for(seed: Tensor, step: Tensor, salt: Tensor | int, stream: int = 0) -> Tensor:
    """32 random bits, as an int64, from which one leaf's draws at one step are made."""
    bits = _scrambled((seed + 0x9E3779B9 * (stream + 1)) & _LOW)
    return _scrambled(_scrambled(bits ^ (step.to(torch.int64) & _LOW)) ^ salt)


def positions(like: Tensor) -> Tensor:
    """Each element's index in its leaf, in row-major order."""
    return torch.arange(like.numel(), dtype=torch.int32, device=like.device).reshape(like.shape)


def uniform(key: Tensor, position: Tensor, dtype: torch.dtype) -> Tensor:
    """Independent draws from (0, 1), one for each position."""
    bits = _scrambled((_scrambled(position.to(torch.int64) ^ key) + key) & _LOW)
    return ((bits >> 9).to(dtype) + 0.5) * 2.0**-23


def normal(keys: tuple[Tensor, Tensor], position: Tensor, dtype: torch.dtype) -> Tensor:
    """Independent standard normal draws, by the Box-Muller transform."""
    radius = (-2 * uniform(keys[0], position, dtype).log()).sqrt()
    return radius * (2 * math.pi * uniform(keys[1], position, dtype)).cos()
