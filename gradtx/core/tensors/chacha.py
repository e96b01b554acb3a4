"""ChaCha20 (RFC 8439) in torch's integer operations, and normal draws from its keystream."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradtx.core.tensors.device import tensor_on

# "expand 32-byte k"
_CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
_DRAWS_PER_BLOCK = 8
# So many blocks, with their temporaries, stay in a CPU's cache.
_BLOCKS_AT_ONCE = 2**15


def words_of(number: Tensor) -> list[Tensor]:
    """The low and the high 32 bits of an int64, as int32."""
    return [number.to(torch.int32), (number >> 32).to(torch.int32)]


def _rotated(word: Tensor, bits: int) -> Tensor:
    # A right shift of an int32 fills in its sign.
    return (word << bits) | ((word >> (32 - bits)) & (2**bits - 1))


def _quarter_rounds(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, ...]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = _rotated(d ^ a, first)
        c = c + d
        b = _rotated(b ^ c, second)
    return a, b, c, d


def keystream(key: Tensor, nonce: Tensor, counters: Tensor) -> Tensor:
    """One block for each counter, as int32 words of shape (16, counters).

    `key` is 8 int32 words. The counters and the 0-d nonce are int64, so a counter's high word is
    what the RFC calls the nonce's first.
    """
    constants = tensor_on(key.device, _CONSTANTS, torch.int32)
    place = torch.stack([*words_of(counters), *words_of(nonce.expand(counters.shape))])
    rows = [row[:, None].expand(place.shape) for row in (constants, key[:4], key[4:])] + [place]
    a, b, c, d = rows
    for _ in range(10):
        a, b, c, d = _quarter_rounds(a, b, c, d)
        # Rolling the rows turns the diagonals into columns.
        a, b, c, d = _quarter_rounds(a, b.roll(-1, 0), c.roll(-2, 0), d.roll(-3, 0))
        b, c, d = b.roll(1, 0), c.roll(2, 0), d.roll(3, 0)
    return torch.cat([a, b, c, d]) + torch.cat(rows)


def box_muller(words: Tensor) -> Tensor:
    """Eight standard normal float64 draws from each block of a keystream, as one vector.

    Each uniform draw takes 64 bits, so the tails reach 9.49 deviations.
    """
    unsigned = words.to(torch.float64) + 2.0**31
    uniform = (unsigned[:8] + (unsigned[8:] + 0.5) * 2.0**-32) * 2.0**-32
    radius, angle = (-2 * uniform[:4].log()).sqrt(), 2 * math.pi * uniform[4:]
    return torch.cat([radius * angle.cos(), radius * angle.sin()]).T.flatten()


def normal(key: Tensor, nonce: Tensor, size: int) -> Tensor:
    """The first `size` standard normal draws of the stream that a key and a nonce name."""
    counters = torch.arange(size // _DRAWS_PER_BLOCK + 1, device=key.device)
    cut = key.is_cpu and not torch.compiler.is_compiling()
    parts = counters.split(_BLOCKS_AT_ONCE) if cut else [counters]
    return torch.cat([box_muller(keystream(key, nonce, part)) for part in parts])[:size]
