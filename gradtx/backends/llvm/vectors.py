"""Arithmetic on LLVM vectors."""

from __future__ import annotations

import struct
from collections.abc import Iterable

import torch

from gradtx.backends import elementary, vectors
from gradtx.backends.llvm.ir import Function
from gradtx.backends.vectors import Combine, Vector

#: Each dtype's type in a register.
TYPES = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), "float"),
    **{torch.float64: "double", torch.bool: "i1", torch.uint8: "i8", torch.int8: "i8"},
    **{torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
}
_IN_MEMORY = {**TYPES, torch.float16: "half", torch.bfloat16: "i16", torch.bool: "i8"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_INTRINSICS = {"ceil", "copysign", "fabs", "floor", "fma", "nearbyint", "sqrt", "trunc"}
I32, F32 = torch.int32, torch.float32


def _is_signed(dtype: torch.dtype) -> bool:
    return dtype not in (torch.bool, torch.uint8)


def _literal(number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(int(number))
    if dtype is not torch.float64:  # LLVM takes a float as the double of the same value.
        number = torch.tensor(number, dtype=dtype, device="cpu").item()
    return "0x" + struct.pack(">d", number).hex()


class LlvmVectors(vectors.Vectors):
    """Adds instructions on vectors of one length to a function."""

    def __init__(self, function: Function, lanes: int) -> None:
        self.function, self.lanes = function, lanes

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def type(self, dtype: torch.dtype) -> str:
        return self.of(TYPES[dtype])

    def typed(self, a: Vector) -> str:
        return f"{self.type(a.dtype)} {a.name}"

    def _let(self, instruction: str, dtype: torch.dtype, *operands: Vector) -> Vector:
        steady = all(operand.steady for operand in operands)
        return Vector(self.function.let(instruction, steady), dtype, steady)

    def constants(self, numbers: Iterable[float], dtype: torch.dtype) -> Vector:
        items = ", ".join(f"{TYPES[dtype]} {_literal(number, dtype)}" for number in numbers)
        return Vector(f"<{items}>", dtype, True)

    def constant(self, number: float, dtype: torch.dtype) -> Vector:
        if number == 0:
            return Vector("zeroinitializer", dtype, True)
        item = f"{TYPES[dtype]} {_literal(number, dtype)}"
        return Vector(f"<{', '.join([item] * self.lanes)}>", dtype, True)

    def _spread(self, element: str, value: str, steady: bool) -> str:
        type_, let = self.of(element), self.function.let
        first = let(f"insertelement {type_} undef, {element} {value}, i32 0", steady)
        zeros = f"{self.of('i32')} zeroinitializer"
        return let(f"shufflevector {type_} {first}, {type_} undef, {zeros}", steady)

    def splat(self, value: str, dtype: torch.dtype, steady: bool) -> Vector:
        return Vector(self._spread(TYPES[dtype], value, steady), dtype, steady)

    def first(self, a: Vector) -> str:
        return self.function.let(f"extractelement {self.typed(a)}, i32 0")

    def _convert(self, how: str, a: Vector, dtype: torch.dtype) -> Vector:
        return self._let(f"{how} {self.typed(a)} to {self.type(dtype)}", dtype, a)

    def reinterpret(self, a: Vector, dtype: torch.dtype) -> Vector:
        return self._convert("bitcast", a, dtype)

    def _from_memory(self, raw: str, dtype: torch.dtype, steady: bool) -> Vector:
        if dtype is torch.bool:
            return self.cast(Vector(raw, torch.uint8, steady), dtype)
        if dtype is torch.float16:
            wide = self.function.let(f"fpext {self.of('half')} {raw} to {self.type(F32)}", steady)
            return Vector(wide, dtype, steady)
        if dtype is torch.bfloat16:
            bits = self._convert("zext", Vector(raw, torch.int16, steady), I32)
            return self.reinterpret(self.bitwise("shl", bits, self.constant(16, I32)), dtype)
        return Vector(raw, dtype, steady)

    def _to_memory(self, a: Vector) -> str:
        if a.dtype is torch.bool:
            return self.cast(a, torch.uint8).name
        if a.dtype is torch.float16:
            return self.function.let(f"fptrunc {self.typed(a)} to {self.of('half')}", a.steady)
        if a.dtype is torch.bfloat16:
            bits = self.bitwise("lshr", self.reinterpret(a, I32), self.constant(16, I32))
            return self._convert("trunc", bits, torch.int16).name
        return a.name

    def load(self, address: str, dtype: torch.dtype) -> Vector:
        raw = self.function.load(self.of(_IN_MEMORY[dtype]), address)
        return self._from_memory(raw, dtype, False)

    def load_one(self, address: str, dtype: torch.dtype, steady: bool) -> Vector:
        """The number at an address, in every lane."""
        raw = self.function.load(_IN_MEMORY[dtype], address, steady)
        return self._from_memory(self._spread(_IN_MEMORY[dtype], raw, steady), dtype, steady)

    def store(self, a: Vector, address: str, streaming: bool = False) -> None:
        write = self.function.stream if streaming else self.function.store
        write(self.of(_IN_MEMORY[a.dtype]), self._to_memory(a), address)

    def cast(self, a: Vector, dtype: torch.dtype) -> Vector:
        if a.dtype is dtype:
            return a
        if dtype is torch.bool:
            return self.compare("ne", a, self.constant(0, a.dtype))
        if dtype in (torch.float16, torch.bfloat16):
            return self._narrowed(self.cast(a, F32), dtype)
        if TYPES[a.dtype] == TYPES[dtype]:
            return a._replace(dtype=dtype)
        if dtype.is_floating_point and a.dtype.is_floating_point:
            return self._convert("fpext" if dtype is torch.float64 else "fptrunc", a, dtype)
        if dtype.is_floating_point:
            return self._convert("sitofp" if _is_signed(a.dtype) else "uitofp", a, dtype)
        if a.dtype.is_floating_point:
            # Out of range, the result is arbitrary in torch too. `freeze` keeps it at that.
            wide = self._convert("fptosi", a, torch.int64 if dtype is torch.int64 else I32)
            return self.cast(self._let(f"freeze {self.typed(wide)}", wide.dtype, wide), dtype)
        if a.dtype.itemsize > dtype.itemsize:
            return self._convert("trunc", a, dtype)
        return self._convert("sext" if _is_signed(a.dtype) else "zext", a, dtype)

    def _narrowed(self, a: Vector, dtype: torch.dtype) -> Vector:
        """A float32 rounded to the nearest 16-bit float, ties to even."""
        if dtype is torch.bfloat16:
            return self.rounded_to_bfloat16(a)
        return self._from_memory(self._to_memory(a._replace(dtype=dtype)), dtype, a.steady)

    def bitwise(self, name: str, a: Vector, b: Vector) -> Vector:
        return self._let(f"{name} {self.typed(a)}, {b.name}", a.dtype, a, b)

    def arithmetic(self, name: str, a: Vector, b: Vector) -> Vector:
        name = f"f{name}" if a.dtype.is_floating_point else name
        return self._let(f"{name} {self.typed(a)}, {b.name}", a.dtype, a, b)

    def neg(self, a: Vector) -> Vector:
        if a.dtype.is_floating_point:
            return self._let(f"fneg {self.typed(a)}", a.dtype, a)
        return self.sub(self.constant(0, a.dtype), a)

    def compare(self, test: str, a: Vector, b: Vector) -> Vector:
        if a.dtype.is_floating_point:
            test = f"fcmp {_FLOAT_TESTS[test]}"
        else:
            test = (
                f"icmp {'' if test in ('eq', 'ne') else 's' if _is_signed(a.dtype) else 'u'}{test}"
            )
        return self._let(f"{test} {self.typed(a)}, {b.name}", torch.bool, a, b)

    def select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        operands = ", ".join(map(self.typed, (condition, a, b)))
        return self._let(f"select {operands}", a.dtype, condition, a, b)

    def maths(self, name: str, *operands: Vector) -> Vector:
        if name in _INTRINSICS:
            return self._intrinsic("fmuladd" if name == "fma" else name, *operands)
        varies = self.lanes > 1 and not all(operand.steady for operand in operands)
        if varies and operands[0].dtype is F32 and name in elementary.FORMULAS:
            result = elementary.evaluate(self, name, operands, _INTRINSICS)
            return self._mended(result, name, *operands) if name in elementary.LIMITS else result
        if name == "sigmoid":  # C has none.
            return elementary.evaluate(self, name, operands, ["exp"])
        return self._library(name, *operands)

    def _mended(self, result: Vector, name: str, a: Vector) -> Vector:
        """A formula's result, with the C library's in the rare lanes that are beyond its limit."""
        f, flags = self.function, f"i{self.lanes}"
        limit = self.constant(elementary.LIMITS[name], F32)
        beyond = self.compare("gt", self.maths("fabs", a), limit)
        packed = f.let(f"bitcast {self.typed(beyond)} to {flags}")
        mended = f.rarely(
            f.let(f"icmp ne {flags} {packed}, 0"),
            self.type(F32),
            lambda: self.select(beyond, self._library(name, a), result).name,
            result.name,
        )
        return Vector(mended, F32)

    def _intrinsic(self, name: str, *operands: Vector) -> Vector:
        """One of LLVM's functions of floats."""
        dtype = operands[0].dtype
        type_, bits = self.type(dtype), 64 if dtype is torch.float64 else 32
        function = f"@llvm.{name}.v{self.lanes}f{bits}"
        parameters = ", ".join([type_] * len(operands))
        self.function.declarations[f"declare {type_} {function}({parameters})"] = None
        arguments = ", ".join(map(self.typed, operands))
        return self._let(f"call {type_} {function}({arguments})", dtype, *operands)

    def _library(self, name: str, *operands: Vector) -> Vector:
        """A function of the C library, lane by lane."""
        dtype, element = operands[0].dtype, TYPES[operands[0].dtype]
        function = f"@{name}" if dtype is torch.float64 else f"@{name}f"
        parameters = ", ".join([element] * len(operands))
        self.function.declarations[f"declare {element} {function}({parameters})"] = None
        steady = all(operand.steady for operand in operands)
        result, let = Vector("undef", dtype, steady), self.function.let
        for lane in range(self.lanes):
            parts = [let(f"extractelement {self.typed(a)}, i32 {lane}", steady) for a in operands]
            arguments = ", ".join(f"{element} {part}" for part in parts)
            one = let(f"call {element} {function}({arguments})", steady)
            result = self._let(
                f"insertelement {self.typed(result)}, {element} {one}, i32 {lane}", dtype, result
            )
        return result

    def largest(self, a: Vector) -> Vector:
        """In every lane, the maximum of some float32 that are not negative, or NaN if one is.

        Such floats are in the order of their bits, with NaN last, and integers compare quickest.
        """
        function, bits = f"@llvm.vector.reduce.umax.v{self.lanes}i32", self.reinterpret(a, I32)
        self.function.declarations[f"declare i32 {function}({self.type(I32)})"] = None
        found = self.function.let(f"call i32 {function}({self.typed(bits)})")
        return self.splat(self.function.let(f"bitcast i32 {found} to float"), F32, False)

    def across(self, a: Vector, width: int, combine: Combine) -> Vector:
        """Each lane combined with the others of its block of `width`, in a fixed order."""
        while width > 1:
            width //= 2
            partners = self.constants([lane ^ width for lane in range(self.lanes)], I32)
            shuffle = (
                f"shufflevector {self.typed(a)}, {self.type(a.dtype)} undef, {self.typed(partners)}"
            )
            a = combine(a, self._let(shuffle, a.dtype, a))
        return a
