"""The elementary functions on whole vectors, for a back end that lacks them.

A float32 result is within 2 ulp, whether or not `fma` is fused. Most get there by working in
float64, which has the digits and the range to spare.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from math import factorial, inf, nan, pi

import torch

from gradtx.backends.reals import Evaluation, Real, clamp, series, where
from gradtx.backends.vectors import Vector, Vectors

#: The size up to which these formulas hold. The others hold everywhere.
LIMITS = dict.fromkeys(("sin", "cos", "tan"), 2.0**22)

_LN2 = math.log(2)
# A float64 has 52 bits of fraction. So adding this rounds to an integer, and leaves it in the bits.
_ROUNDER = 1.5 * 2.0**52
# The product of the first part and a small integer is exact. `sin(pi)` is what `pi` itself lacks.
_PI_HIGH = math.floor(pi * 2**28) / 2**28
_PI_LOW = pi - _PI_HIGH + math.sin(pi)


def _exp2(x: Real) -> Real:
    """2^n 2^r, where n is the nearest integer."""
    x = clamp(x.wide(), 500)
    shifted = x + _ROUNDER
    r = x - (shifted - _ROUNDER)
    whole_power = ((shifted.bits() + 1023) << 52).bits()
    return whole_power * series(r, lambda k: _LN2**k / factorial(k), 0.5)


def split(x: Real) -> tuple[Real, Real]:
    """n and m, where x = 2^n m and m is within a factor of sqrt(2) of 1.

    Where the logarithm of x is not finite, n is that logarithm.
    """
    x = x.to(torch.float32)
    subnormal, least = x < 2.0**-126, x.like(math.sqrt(0.5)).bits()
    above = where(subnormal, x * 2.0**23, x).bits() - least
    n = (above >> 23).to(x.dtype) - where(subnormal, 23, x.like(0))
    m = ((above & (2**23 - 1)) + least).bits()
    return where(x < 0, nan, where(x.eq(0), -inf, where(x < inf, n, x))), m


def _log2(x: Real) -> Real:
    """By log(m) = 2 atanh(s). It has digits to spare, since `pow` multiplies its error."""
    n, m = map(Real.wide, split(x))
    s = (m - 1) / (m + 1)
    return s.call("fma", series(s * s, lambda k: 2 / _LN2 / (2 * k + 1), 0.03, weight=32), n)


def _log(x: Real) -> Real:
    """The same series as a small correction to `m - 1`, which is exact. So float32 is enough."""
    n, m = split(x)
    less = m - 1
    s = less / (m + 1)
    rest = s * s * series(s * s, lambda k: 2 / (2 * k + 3), 0.03, weight=0.03)
    return n.call("fma", _LN2, s.call("fma", rest - less, less))


def _sine(x: Real, phase: float) -> Real:
    """sin(x + phase pi) = (-1)^n sin(r), where r is within pi / 2 of 0."""
    x = x.wide()
    shifted = x.call("fma", 1 / pi, phase) + _ROUNDER
    turns = shifted - _ROUNDER - phase
    r = turns.call("fma", -_PI_LOW, turns.call("fma", -_PI_HIGH, x))
    signed = (r.bits() ^ (shifted.bits() << 63)).bits()
    return signed * series(r * r, lambda k: (-1) ** k / factorial(2 * k + 1), (pi / 2) ** 2)


def _erf(x: Real) -> Real:
    x = clamp(x, 4).wide()  # Beyond that, it rounds to 1.
    quotient = series(x * x, lambda k: (-1) ** k / (factorial(k) * (2 * k + 1)), 16, weight=8)
    return x * quotient * (2 / math.sqrt(pi))


def _expm1(x: Real) -> Real:
    x = x.wide()
    return where(abs(x) < 1, x * series(x, lambda k: 1 / factorial(k + 1), 1), x.call("exp") - 1)


def _log1p(x: Real) -> Real:
    """Kahan's: the error of rounding `1 + x` cancels in the quotient."""
    x, u = x.wide(), (1 + x).wide()
    return where(u.eq(1) | u.eq(inf), x, x * (u.call("log2") * _LN2 / (u - 1)))


def _pow(x: Real, y: Real) -> Real:
    return signed_power(x, y, (y.wide() * abs(x).wide().call("log2")).call("exp2").to(x.dtype))


def signed_power(x: Real, y: Real, power: Real) -> Real:
    """x^y, given 2^(y log2 |x|)."""
    size = abs(x)
    power = where(y.eq(0) | size.eq(1), 1, power)
    fractional = y.call("floor").ne(y)
    odd = (abs(y) - 2 * (abs(y) / 2).call("floor")).eq(1)
    signed = where(odd, power.call("copysign", x), power)
    return where(fractional & (x < 0) & (size < inf), nan, signed)


def _half_exp(x: Real) -> Real:
    """exp(|x|) / 2, which may be finite where exp(|x|) is not."""
    root = (abs(x).wide() / 2).call("exp")
    return root * (root / 2)


def _sinh(x: Real) -> Real:
    x, half = x.wide(), _half_exp(x)
    near = x * series(x * x, lambda k: 1 / factorial(2 * k + 1), 1)
    return where(abs(x) < 1, near, (half - 0.25 / half).call("copysign", x))


def _cosh(x: Real) -> Real:
    half = _half_exp(x)
    return half + 0.25 / half


def _tanh(x: Real) -> Real:
    x = x.wide()
    less = (-2 * abs(x)).call("expm1")
    return (less / (less + 2)).call("copysign", x)


def _atan2(y: Real, x: Real) -> Real:
    """The angle is mirrored to below pi / 4, and turned back by that if it is not small."""
    run, rise = abs(x), abs(y)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise.eq(run), (rise > 0).to(x.dtype), slope)  # For two zeros or two infinities.
    turned = slope > 0.6  # From a lower bound, the sum with pi / 4 would cancel.
    t = where(turned, (slope - 1) / (slope + 1), slope)
    rest = series(t * t, lambda k: (-1) ** (k + 1) / (2 * k + 3), 0.6**2, weight=1 / 3)
    angle = (t * t * t).call("fma", rest, t) + where(turned, pi / 4, x.like(0))
    angle = where(steep, pi / 2 - angle, angle)
    return where(x.bits() < 0, pi - angle, angle).call("copysign", y)


def _hypot(x: Real, y: Real) -> Real:
    """Scaled, so that the squares stay in range."""
    x, y = x.wide(), y.wide()
    size = abs(x) + abs(y)
    scale = where(size > 1e150, 2.0**-600, where(size < 1e-150, 2.0**600, x.like(1)))
    a, b = x * scale, y * scale
    return where(abs(x).eq(inf) | abs(y).eq(inf), inf, (a * a + b * b).call("sqrt") / scale)


def _copysign(x: Real, y: Real) -> Real:
    return where(y.bits() < 0, -abs(x), abs(x))


def _nearbyint(x: Real) -> Real:
    whole = 1 / torch.finfo(x.dtype).eps  # From here on, all floats are integers.
    return where(abs(x) < whole, (abs(x) + whole - whole).call("copysign", x), x)


FORMULAS: dict[str, Callable[..., Real]] = {
    # These are only as exact as float32 needs. For float64, a back end must have its own.
    "exp2": _exp2,
    "exp": lambda x: _exp2(x.wide() * (1 / _LN2)),
    "log2": _log2,
    "log": _log,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "erf": _erf,
    # These serve both dtypes.
    "expm1": _expm1,
    "log10": lambda x: x.wide().call("log2") * math.log10(2),
    "log1p": _log1p,
    "pow": _pow,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + (-x).wide().call("exp")),
    "tan": lambda x: x.wide().call("sin") / x.wide().call("cos"),
    "atan": lambda x: x.call("atan2", 1),
    "atan2": _atan2,
    "hypot": _hypot,
    "copysign": _copysign,
    "trunc": lambda x: abs(x).call("floor").call("copysign", x),
    "nearbyint": _nearbyint,
}


def evaluate(v: Vectors, name: str, operands: Sequence[Vector], native: Collection[str]) -> Vector:
    """A function by its formula, which leaves the `native` functions to `v.maths`."""
    dtype = operands[0].dtype
    formulas = {key: formula for key, formula in FORMULAS.items() if key not in native}
    evaluation = Evaluation(v, dtype, formulas)
    return FORMULAS[name](*[Real(evaluation, operand) for operand in operands]).to(dtype).vector
