"""Arithmetic on Triton's tensors. It uses no libdevice, so it also runs in the interpreter."""

from __future__ import annotations

import math

import torch

from gradtx.backends import elementary, vectors
from gradtx.backends.triton import narrow
from gradtx.backends.triton.source import Source, pointer, type_of
from gradtx.backends.vectors import Vector

F32, F64 = torch.float32, torch.float64
_IN_REGISTERS = {torch.float16: F32, torch.bfloat16: F32}
#: Triton's interpreter would truncate to bfloat16, so that is moved as bits.
IN_MEMORY = {torch.bfloat16: torch.int16, torch.bool: torch.int8}
_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "ashr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
NATIVE = {"ceil", "cos", "erf", "exp", "exp2", "floor", "fma", "log", "log2", "sin", "sqrt"}


def _type(dtype: torch.dtype) -> str:
    return type_of(_IN_REGISTERS.get(dtype, dtype))


class TritonVectors(vectors.Vectors):
    """A vector may be a single number, which Triton broadcasts."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def _let(self, expression: str, dtype: torch.dtype) -> Vector:
        return Vector(self.source.let(expression), dtype)

    def constant(self, number: float, dtype: torch.dtype) -> Vector:
        if not dtype.is_floating_point:
            return self._let(f"tl.full([], {int(number)}, {_type(dtype)})", dtype)
        number = torch.tensor(number, dtype=dtype, device="cpu").item()
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        return self._let(f"tl.full([], {text}, {_type(dtype)})", dtype)

    def _convert(self, a: Vector, dtype: torch.dtype) -> Vector:
        return self._let(f"{a.name}.to({_type(dtype)})", dtype)

    def reinterpret(self, a: Vector, dtype: torch.dtype) -> Vector:
        return self._let(f"{a.name}.to({_type(dtype)}, bitcast=True)", dtype)

    def cast(self, a: Vector, dtype: torch.dtype) -> Vector:
        if a.dtype is dtype:
            return a
        if dtype is torch.bool:
            return self.compare("ne", a, self.constant(0, a.dtype))
        if dtype is torch.bfloat16:
            return self.rounded_to_bfloat16(self.cast(a, F32))
        if dtype is torch.float16:
            return self._let(f"{self.cast(a, F32).name}.to(tl.float16).to(tl.float32)", dtype)
        return (
            a._replace(dtype=dtype) if _type(a.dtype) == _type(dtype) else self._convert(a, dtype)
        )

    def read(self, pointers: str, dtype: torch.dtype, mask: str | None = None) -> Vector:
        """Load through pointers to the dtype's type in memory. Masked lanes get 0."""
        masking = "" if mask is None else f", {mask}, 0"
        raw = self._let(f"tl.load({pointers}{masking})", IN_MEMORY.get(dtype, dtype))
        if dtype is torch.bfloat16:
            return self.reinterpret(self._let(f"{raw.name}.to(tl.int32) << 16", torch.int32), dtype)
        return self._convert(raw, dtype) if dtype is torch.float16 else self.cast(raw, dtype)

    def write(self, pointers: str, a: Vector, mask: str | None = None) -> None:
        value = a.name
        if a.dtype is torch.bfloat16:
            value = f"({value}.to(tl.int32, bitcast=True) >> 16)"
        stored = f"{value}.to({type_of(IN_MEMORY.get(a.dtype, a.dtype))})"
        self.source.do(f"tl.store({pointers}, {stored}{'' if mask is None else f', {mask}'})")

    def load(self, address: str, dtype: torch.dtype, mask: str | None = None) -> Vector:
        return self.read(pointer(address, IN_MEMORY.get(dtype, dtype)), dtype, mask)

    def store(self, address: str, a: Vector, mask: str | None = None) -> None:
        self.write(pointer(address, IN_MEMORY.get(a.dtype, a.dtype)), a, mask)

    def bitwise(self, name: str, a: Vector, b: Vector) -> Vector:
        return self._let(f"{a.name} {_SYMBOLS[name]} {b.name}", a.dtype)

    def arithmetic(self, name: str, a: Vector, b: Vector) -> Vector:
        if name == "div" and a.dtype is F32:  # `/` would be approximate.
            return self._let(f"tl.div_rn({a.name}, {b.name})", F32)
        return self._let(f"{a.name} {_SYMBOLS[name]} {b.name}", a.dtype)

    def neg(self, a: Vector) -> Vector:
        if a.dtype.is_floating_point:  # `-` would subtract from 0, and lose the sign of a zero.
            return self.mul(a, self.constant(-1, a.dtype))
        return self.sub(self.constant(0, a.dtype), a)

    def compare(self, test: str, a: Vector, b: Vector) -> Vector:
        if a.dtype is torch.bool:
            a, b = self.cast(a, torch.int8), self.cast(b, torch.int8)
        # The interpreter would give a comparison of single numbers the type of its operands.
        outcomes = "tl.full([], 1, tl.int1), tl.full([], 0, tl.int1)"
        return self._let(f"tl.where({a.name} {_SYMBOLS[test]} {b.name}, {outcomes})", torch.bool)

    def select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return self._let(f"tl.where({condition.name}, {a.name}, {b.name})", a.dtype)

    def total(self, a: Vector, by_max: bool, axis: int) -> Vector:
        """The sum or maximum along an axis, in a fixed order."""
        if not by_max:
            return self._let(f"tl.sum({a.name}, {axis})", a.dtype)
        largest = self._let(f"tl.max({a.name}, {axis})", a.dtype)
        if not a.dtype.is_floating_point:
            return largest
        # Triton's maximum drops NaN.
        nan = self.total(self.select(self.is_nan(a), a, self.constant(0, a.dtype)), False, axis)
        return self.select(self.is_nan(nan), nan, largest)

    def maths(self, name: str, *operands: Vector) -> Vector:
        a = operands[0]
        if name == "sqrt" and a.dtype is F32:  # `tl.sqrt` is approximate, and flushes denormals.
            return self._let(f"tl.sqrt_rn({a.name})", F32)
        if name == "fmod":
            return self._let(f"{a.name} % {operands[1].name}", a.dtype)
        if name in narrow.FORMULAS and a.dtype is F32:
            return narrow.evaluate(self, name, operands)
        if name in NATIVE or name == "fabs":
            arguments = ", ".join(operand.name for operand in operands)
            return self._let(f"tl.{'abs' if name == 'fabs' else name}({arguments})", a.dtype)
        return elementary.evaluate(self, name, operands, NATIVE)
