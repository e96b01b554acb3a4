"""The arithmetic that a compiling back end offers, with torch's dtypes and treatment of NaN."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from gradtx.core.tensors.noise import LAST_SHIFT, ROUNDS

#: What kernels compute in. A 16-bit float is held as the float32 of the same value.
DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class Vector(NamedTuple):
    """A variable or a constant of the generated code."""

    name: str
    dtype: torch.dtype
    #: It is the same in every turn of the loop, so it is worked out before it.
    steady: bool = False


Combine = Callable[[Vector, Vector], Vector]


class Vectors(ABC):
    """Adds operations on vectors of one length to some code. Operands have one dtype."""

    @abstractmethod
    def constant(self, number: float, dtype: torch.dtype) -> Vector: ...

    @abstractmethod
    def cast(self, a: Vector, dtype: torch.dtype) -> Vector:
        """As `Tensor.to`."""

    @abstractmethod
    def reinterpret(self, a: Vector, dtype: torch.dtype) -> Vector:
        """The same bits."""

    @abstractmethod
    def bitwise(self, name: str, a: Vector, b: Vector) -> Vector:
        """One of and, or, xor, shl and ashr."""

    @abstractmethod
    def arithmetic(self, name: str, a: Vector, b: Vector) -> Vector:
        """One of add, sub, mul and div, on numbers."""

    @abstractmethod
    def neg(self, a: Vector) -> Vector: ...

    @abstractmethod
    def compare(self, test: str, a: Vector, b: Vector) -> Vector:
        """One of eq, ne, lt, le, gt and ge."""

    @abstractmethod
    def select(self, condition: Vector, a: Vector, b: Vector) -> Vector: ...

    @abstractmethod
    def maths(self, name: str, *operands: Vector) -> Vector:
        """A function of floats, by its name in C, or `sigmoid`."""

    def add(self, a: Vector, b: Vector) -> Vector:
        return self.bitwise("or", a, b) if a.dtype is torch.bool else self.arithmetic("add", a, b)

    def sub(self, a: Vector, b: Vector) -> Vector:
        return self.arithmetic("sub", a, b)

    def mul(self, a: Vector, b: Vector) -> Vector:
        return self.bitwise("and", a, b) if a.dtype is torch.bool else self.arithmetic("mul", a, b)

    def div(self, a: Vector, b: Vector) -> Vector:
        return self.arithmetic("div", a, b)

    def is_nan(self, a: Vector) -> Vector:
        return self.compare("ne", a, a)

    def _extreme(self, test: str, a: Vector, b: Vector) -> Vector:
        a, b = (b, a) if b.steady else (a, b)  # Then the test for NaN is made before the loop.
        return self.select(self.is_nan(a), a, self.select(self.compare(test, a, b), a, b))

    def maximum(self, a: Vector, b: Vector) -> Vector:
        return self._extreme("gt", a, b)

    def minimum(self, a: Vector, b: Vector) -> Vector:
        return self._extreme("lt", a, b)

    def _with_number(self, name: str, bits: Vector, number: int) -> Vector:
        return self.bitwise(name, bits, self.constant(number, torch.int32))

    def _cut_to_bfloat16(self, a: Vector, increase: Vector) -> Vector:
        """The upper 16 bits of a float32, once a number below 2^16 has been added to its bits."""
        bits = self.add(self.reinterpret(a, torch.int32), increase)
        cut = self.reinterpret(self._with_number("and", bits, -0x10000), torch.bfloat16)
        return self.select(self.is_nan(a), self.constant(torch.nan, torch.bfloat16), cut)

    def rounded_to_bfloat16(self, a: Vector) -> Vector:
        """A float32 rounded to the nearest, ties to even."""
        upper = self._with_number("ashr", self.reinterpret(a, torch.int32), 16)
        odd = self._with_number("and", upper, 1)
        return self._cut_to_bfloat16(a, self.add(odd, self.constant(0x7FFF, torch.int32)))

    def drawn_to_bfloat16(self, a: Vector, draws: Vector) -> Vector:
        """A float32 rounded down or up: the larger its int32 draw from [0, 2^16), the likelier up.

        The bits hold the size, so a negative number takes the draw's complement.
        """
        negative = self._with_number("ashr", self.reinterpret(a, torch.int32), 31)
        flipped = self.bitwise("xor", draws, self._with_number("and", negative, 0xFFFF))
        return self._cut_to_bfloat16(a, flipped)

    def _upper(self, bits: Vector, shift: int) -> Vector:
        """An int32 shifted right, as if it had no sign."""
        return self._with_number("and", self._with_number("ashr", bits, shift), 2**32 - 1 >> shift)

    def _scrambled(self, bits: Vector) -> Vector:
        for shift, multiplier in ROUNDS:
            mixed = self.bitwise("xor", bits, self._upper(bits, shift))
            bits = self.mul(mixed, self.constant(multiplier, torch.int32))
        return self.bitwise("xor", bits, self._upper(bits, LAST_SHIFT))

    def random_bits(self, position: Vector, key: Vector) -> Vector:
        """As `noise.random_bits`, but in int32, since a kernel's products may overflow."""
        once = self._scrambled(self.bitwise("xor", position, key))
        return self._upper(self._scrambled(self.add(once, key)), 9)
