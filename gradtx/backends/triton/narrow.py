"""The float32 functions that presets take for each element, with no float64 in them.

Most GPUs are slow at float64. The formulas of `elementary.py` use it, as does NVIDIA's cosine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from math import factorial, inf, nan, pi

import torch

from gradtx.backends.elementary import signed_power, split
from gradtx.backends.reals import Evaluation, Real, series, where
from gradtx.backends.vectors import Vector, Vectors

#: The whole part of 2^233 / (2 pi). As 256 bits, it has those of 2^-23 / (2 pi) after the point.
_TURNS = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5EF
_WORDS = [((_TURNS >> shift) + 2**63) % 2**64 - 2**63 for shift in (192, 128, 64, 0)]


def _shifted_in(high: Real, low: Real, by: Real) -> Real:
    """The upper of two 64-bit words, once both have been shifted left by less than 64."""
    return (high << by) | (((low >> 1) & (2**63 - 1)) >> (63 - by))


def _turns(size: Real) -> Real:
    """The fraction of size / (2 pi), in 64 bits, for a size of 1 or more. After Payne and Hanek."""
    bits = size.bits()
    exponent = (((bits >> 23) - 127) & 127).to(torch.int64)
    digits = ((bits & (2**23 - 1)) | 2**23).to(torch.int64)
    a, b, c = [where(exponent < 64, _WORDS[n], exponent.like(_WORDS[n + 1])) for n in range(3)]
    high, low = _shifted_in(a, b, exponent & 63), _shifted_in(b, c, exponent & 63)
    return digits * high + ((digits * ((low >> 32) & (2**32 - 1))) >> 32)


def _cos(x: Real) -> Real:
    """cos(n pi / 2 + r), where r is below 1 in size."""
    size = abs(x)
    turns = _turns(size)
    quarters = (turns + 2**61) >> 62
    rest = turns - (quarters << 62)
    pieces = rest >> 40, (rest >> 16) & (2**24 - 1), rest & (2**16 - 1)
    high, middle, low = [piece.to(torch.int32).to(x.dtype) for piece in pieces]
    r = where(size < 1, size, (high * 2.0**24 + middle + low * 2.0**-16) * (2 * pi / 2**48))
    n = where(size < 1, 0, quarters.to(torch.int32))
    square = r * r
    sine = r + r * square * series(square, lambda k: -((-1) ** k) / factorial(2 * k + 3), 1)
    cosine = 1 + square * series(square, lambda k: -((-1) ** k) / factorial(2 * k + 2), 1)
    result = where((n & 1).eq(0), cosine, sine)
    return where(size < inf, where(((n + 1) & 2).eq(0), result, -result), x.like(nan))


def _pow(x: Real, y: Real) -> Real:
    """2^(y n + y log2 m), corrected by what rounding has taken from that exponent."""
    n, m = split(abs(x))
    short = (y.bits() & -(2**12)).bits()  # Its product with n is exact.
    logarithm = m.call("log2")
    exponent = y * (n + logarithm)
    exponent = where(exponent.eq(128), 128 - 2.0**-17, exponent)  # The power may yet be finite.
    lost = (short * n - exponent) + ((y - short) * n + y * logarithm)
    factor = where(abs(exponent) < 200, 1 + lost * math.log(2), x.like(1))
    return signed_power(x, y, exponent.call("exp2") * factor)


FORMULAS: dict[str, Callable[..., Real]] = {"cos": _cos, "pow": _pow}


def evaluate(v: Vectors, name: str, operands: Sequence[Vector]) -> Vector:
    evaluation = Evaluation(v, torch.float32, {})
    return FORMULAS[name](*[Real(evaluation, operand) for operand in operands]).vector
