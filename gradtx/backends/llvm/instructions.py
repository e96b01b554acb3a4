"""The compiled functions that scalar work is made of. Each is one small loop.

    instruction(row, addresses, workspace)

`row` starts with the function's own address, how many numbers it makes, and their offset in the
workspace. The rest is particular to each.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import torch

from gradtx.backends.llvm import jit
from gradtx.backends.llvm.ir import Function, module
from gradtx.backends.llvm.vectors import LlvmVectors
from gradtx.backends.operations import Operand, Operation
from gradtx.backends.vectors import Vector

#: The words of a row: the three above, and an offset and a stride for up to four operands.
ROW = 11


def _begin(name: str) -> tuple[Function, str, str]:
    """A new instruction, its count, and the address of its results."""
    f = Function(name, "row", "addresses", "workspace")
    return f, f.word("%row", 1), f.offset("%workspace", f.word("%row", 2))


@functools.cache
def runner() -> int:
    """`run(rows, count, addresses, workspace)`, which runs instructions in order."""
    f = Function("run", "rows", "count", "addresses", "workspace")
    with f.loop("%count") as loop:
        row = f.offset("%rows", loop.index, 8 * ROW)
        f.call(f.word(row, 0), row, "%addresses", "%workspace")
    return jit.compiled(module(f))


def pointwise(operation: Operation, dtypes: Sequence[torch.dtype]) -> str:
    """An operation on operands stored in `dtypes`. The row has an offset and a stride each."""
    f, count, results = _begin(operation.name.strip("_"))
    v, operands = LlvmVectors(f, 1), iter(enumerate(dtypes))
    with f.loop(count) as loop:

        def next_operand(_: Operand) -> Vector:
            n, dtype = next(operands)
            offset, stride = f.word("%row", 3 + 2 * n, True), f.word("%row", 4 + 2 * n, True)
            start = f.offset("%workspace", offset)
            return v.load(f.offset(start, f.let(f"mul i64 {loop.index}, {stride}")), dtype)

        result = operation.emit(v, next_operand)
        v.store(result, f.offset(results, loop.index, operation.dtype.itemsize))
    return module(f)


@functools.cache
def reduction(by_max: bool, stored: torch.dtype, dtype: torch.dtype) -> str:
    """Sums or maxima. The row has the address of a table of offsets, and how many make a result."""
    f, count, results = _begin("amax" if by_max else "sum")
    v, table, width = LlvmVectors(f, 1), f.word("%row", 3), f.word("%row", 4)
    with f.loop(count) as outer:
        offsets = f.offset(table, f.let(f"mul i64 {outer.index}, {width}"), 8)

        def term(n: str | int) -> Vector:
            return v.cast(v.load(f.offset("%workspace", f.word(offsets, n)), stored), dtype)

        first = term(0) if by_max else v.constant(0, dtype)
        with f.loop(width) as inner:
            total = Vector(inner.carry(v.type(dtype), first.name), dtype, False)
            inner.update(
                total.name, (v.maximum if by_max else v.add)(total, term(inner.index)).name
            )
        v.store(total, f.offset(results, outer.index, dtype.itemsize))
    return module(f)


@functools.cache
def move(kind: Literal["gather", "load", "store"], size: int) -> str:
    """Copies numbers of `size` bytes. The row has the address of a table of where they are.

    To gather, the table has offsets in the workspace. To load from tensors, or to store to them,
    it has pairs of a tensor's place and an offset in it.
    """
    f, count, results = _begin(kind)
    table, type_ = f.word("%row", 3), f"i{8 * size}"
    with f.loop(count) as loop:
        if kind == "gather":
            other = f.offset("%workspace", f.word(table, loop.index))
        else:
            pair = f.offset(table, loop.index, 16)
            other = f.offset(f.word("%addresses", f.word(pair, 0)), f.word(pair, 1))
        own = f.offset(results, loop.index, size)
        source, target = (own, other) if kind == "store" else (other, own)
        f.store(type_, f.load(type_, source), target)
    return module(f)
