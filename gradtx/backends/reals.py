"""Vectors with Python's operators, so that a formula for kernels reads as maths."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from gradtx.backends.vectors import Vector, Vectors

_TWINS = {
    **{torch.float32: torch.int32, torch.int32: torch.float32},
    **{torch.float64: torch.int64, torch.int64: torch.float64},
}


class Evaluation(NamedTuple):
    """What the values of one formula share."""

    v: Vectors
    #: That of the operands and the result.
    dtype: torch.dtype
    #: The functions that are not left to the back end, by name.
    formulas: Mapping[str, Callable[..., Real]]


def _operator(
    method: str, name: str, reflected: bool = False
) -> Callable[[Real, Real | float], Real]:
    def apply(self: Real, other: Real | float) -> Real:
        a, b = self.vector, self.like(other).vector
        emit = getattr(self.evaluation.v, method)
        return self.holding(emit(name, b, a) if reflected else emit(name, a, b))

    return apply


class Real:
    """A vector of floats, of their bits, or of the flags that comparing them gives."""

    def __init__(self, evaluation: Evaluation, vector: Vector) -> None:
        self.evaluation, self.vector, self.dtype = evaluation, vector, vector.dtype

    def holding(self, vector: Vector) -> Real:
        return Real(self.evaluation, vector)

    def like(self, other: Real | float) -> Real:
        """A number as a constant of this dtype. A `Real` stays as it is."""
        if isinstance(other, Real):
            return other
        return self.holding(self.evaluation.v.constant(other, self.dtype))

    __add__ = __radd__ = _operator("arithmetic", "add")
    __mul__ = __rmul__ = _operator("arithmetic", "mul")
    __sub__ = _operator("arithmetic", "sub")
    __rsub__ = _operator("arithmetic", "sub", reflected=True)
    __truediv__ = _operator("arithmetic", "div")
    __rtruediv__ = _operator("arithmetic", "div", reflected=True)
    __and__ = _operator("bitwise", "and")
    __or__ = _operator("bitwise", "or")
    __xor__ = _operator("bitwise", "xor")
    __lshift__ = _operator("bitwise", "shl")
    __rshift__ = _operator("bitwise", "ashr")
    __lt__ = _operator("compare", "lt")
    __gt__ = _operator("compare", "gt")
    eq = _operator("compare", "eq")
    ne = _operator("compare", "ne")

    def __neg__(self) -> Real:
        return self.holding(self.evaluation.v.neg(self.vector))

    def __abs__(self) -> Real:
        return self.call("fabs")

    def to(self, dtype: torch.dtype) -> Real:
        return self.holding(self.evaluation.v.cast(self.vector, dtype))

    def wide(self) -> Real:
        return self.to(torch.float64)

    def bits(self) -> Real:
        """A float's bits as an integer, or the float with an integer's bits."""
        return self.holding(self.evaluation.v.reinterpret(self.vector, _TWINS[self.dtype]))

    def call(self, name: str, *others: Real | float) -> Real:
        """A function by its name in C, with this as its first argument."""
        operands = [self, *map(self.like, others)]
        if name in self.evaluation.formulas:
            return self.evaluation.formulas[name](*operands)
        return self.holding(self.evaluation.v.maths(name, *[a.vector for a in operands]))


def where(condition: Real, a: Real | float, b: Real) -> Real:
    return b.holding(b.evaluation.v.select(condition.vector, b.like(a).vector, b.vector))


def clamp(x: Real, bound: float) -> Real:
    """From `-bound` to `bound`. NaN stays."""
    x = where(x > bound, bound, x)
    return where(x < -bound, -bound, x)


def series(x: Real, coefficient: Callable[[int], float], bound: float, weight: float = 1) -> Real:
    """The sum of `coefficient(k) x^k`, to as many terms as the result's dtype needs.

    `x` is at most `bound` in size, and an error in the sum is `weight` times as large, relatively,
    in the result.
    """
    tolerance = torch.finfo(x.evaluation.dtype).eps / 16 / weight
    count = next(k for k in itertools.count() if abs(coefficient(k)) * bound**k < tolerance)
    terms = [x.like(coefficient(k)) for k in range(count)]
    # Estrin's scheme: in Horner's, each step would wait for the one before it.
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        unpaired = terms[-1:] if len(terms) % 2 else []
        terms, x = [*(x.call("fma", odd, even) for even, odd in pairs), *unpaired], x * x
    return terms[0]
