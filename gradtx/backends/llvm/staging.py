"""Moves a tile of a tensor that is not dense in a kernel's order, to or from a dense buffer.

    mover(plan, base, buffer, start, count)

So one kernel serves every shape and order. A mover goes by *runs*: stretches of elements that are
all one number in the tensor, or neighbours there, or else lie as a table says.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import torch

from gradtx.backends.llvm import jit
from gradtx.backends.llvm.ir import Function, module
from gradtx.backends.llvm.vectors import LlvmVectors
from gradtx.backends.llvm.workspace import address_of
from gradtx.backends.vectors import Combine, Vector
from gradtx.backends.walks import Axis, Walk

#: A mover may read or write up to this many elements past the end of its buffer.
LANES = 16
#: Shorter runs go by a table; which is made at least and at most so long, if it can be.
_SHORTEST, _TABLE_AT_LEAST, _TABLE_AT_MOST = 32, 256, 4096
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

#: "position" fills the buffer with the elements' offsets themselves.
Action: TypeAlias = Literal["read", "write", "position", "sum along", "max along"]
_Kind: TypeAlias = Literal["same", "neighbours", "table"]


class Plan(NamedTuple):
    """What a mover reads. The length and stride of each axis outside the runs follow."""

    mover: int
    #: For totals that several chunks add to: the offset of the chunk's own among its sums; or -1.
    own_totals: int
    run: int
    table: int
    axes: int


class _Runs(NamedTuple):
    kind: _Kind
    length: int
    table: array[int]
    outside: Walk


@functools.lru_cache(maxsize=256)
def _runs(walk: Walk) -> _Runs:
    length, stride = walk[0]
    if stride in (0, 1) and (length >= _SHORTEST or len(walk) == 1):
        return _Runs("neighbours" if stride else "same", length, array("q"), walk[1:])
    offsets, outside = [0], list(walk)
    while outside and len(offsets) < _TABLE_AT_LEAST:
        length, stride = outside.pop(0)
        most = min(length, _TABLE_AT_MOST // len(offsets))
        taken = next(n for n in range(most, 0, -1) if length % n == 0)
        offsets = [k * stride + offset for k in range(taken) for offset in offsets]
        if taken < length:
            outside.insert(0, Axis(length // taken, taken * stride))
            break
    return _Runs("table", len(offsets), array("q", offsets + [0] * LANES), tuple(outside))


class _Run:
    """Writes the code for the `count` elements of one run, from its `first` on.

    Args:
        offset: The run's in the tensor, in elements.
        dtype, stored: Those of the buffer, and of the tensor.
    """

    def __init__(
        self,
        f: Function,
        offset: str,
        table: str,
        buffer: str,
        first: str,
        count: str,
        dtype: torch.dtype,
        stored: torch.dtype,
    ) -> None:
        self._f, self._offset, self._buffer, self._count = f, offset, buffer, count
        self._dtype, self._stored = dtype, stored
        self._one, self._many = LlvmVectors(f, 1), LlvmVectors(f, LANES)
        self._start = f.offset("%base", offset, stored.itemsize)
        self._first, self._table = first, f.offset(table, first, 8)
        self._vectors = f.let(f"udiv i64 {f.offset(count, LANES - 1)}, {LANES}")

    def _in_buffer(self, index: str, lanes: int = 1) -> str:
        return self._f.offset(self._buffer, index, lanes * self._dtype.itemsize)

    def _neighbour(self, index: str, lanes: int = 1) -> str:
        f, size = self._f, self._stored.itemsize
        return f.offset(f.offset(self._start, self._first, size), index, lanes * size)

    def _by_table(self, index: str) -> str:
        return self._f.offset(self._start, self._f.word(self._table, index), self._stored.itemsize)

    def _int32(self, value: str) -> Vector:
        return self._many.splat(self._f.let(f"trunc i64 {value} to i32"), torch.int32, False)

    def _lanes(self, turn: str) -> Vector:
        """Each lane's index among the `count`."""
        own = self._many.constants(range(LANES), torch.int32)
        return self._many.add(self._int32(self._f.offset("0", turn, LANES)), own)

    def copy(self, kind: _Kind, writes: bool) -> None:
        f, one, many = self._f, self._one, self._many
        if kind == "same":
            value = many.load_one(self._start, self._dtype, steady=False)
            with f.loop(self._vectors) as loop:
                many.store(value, self._in_buffer(loop.index, LANES))
        elif kind == "neighbours":
            ends = self._buffer, self._neighbour("0")
            target, source = reversed(ends) if writes else ends
            f.copy(target, source, f.offset("0", self._count, self._dtype.itemsize))
        else:
            with f.loop(self._count) as loop:
                ends = self._in_buffer(loop.index), self._by_table(loop.index)
                target, source = reversed(ends) if writes else ends
                one.store(one.load(source, self._dtype), target)

    def positions(self, kind: _Kind) -> None:
        f, many = self._f, self._many
        skipped = self._first if kind == "neighbours" else 0
        start = self._int32(f.offset(self._offset, skipped))
        with f.loop(self._vectors) as loop:
            value = start
            if kind == "neighbours":
                value = many.add(start, self._lanes(loop.index))
            elif kind == "table":
                offsets = many.load(f.offset(self._table, loop.index, 8 * LANES), torch.int64)
                value = many.add(start, many.cast(offsets, torch.int32))
            many.store(value, self._in_buffer(loop.index, LANES))

    def _join(self, v: LlvmVectors, by_max: bool, address: str, term: Vector) -> None:
        total = v.load(address, self._stored)
        # With the total first, a maximum would become a masked store, which is slow.
        v.store(_combine(v, by_max)(v.cast(term, self._stored), total), address)

    def _total_of_all(self, by_max: bool) -> Vector:
        f, many, dtype = self._f, self._many, self._dtype
        combine, nothing = _combine(many, by_max), many.constant(-torch.inf if by_max else 0, dtype)
        whole = f.let(f"udiv i64 {self._count}, {LANES}")
        counts = many.compare("lt", self._lanes(whole), self._int32(self._count))
        rest = many.select(counts, many.load(self._in_buffer(whole, LANES), dtype), nothing)
        with f.loop(whole) as loop:
            total = Vector(loop.carry(many.type(dtype), rest.name), dtype)
            terms = many.load(self._in_buffer(loop.index, LANES), dtype)
            loop.update(total.name, combine(total, terms).name)
        return self._one.splat(many.first(many.across(total, LANES, combine)), dtype, False)

    def add(self, kind: _Kind, by_max: bool) -> None:
        f, one, many, dtype = self._f, self._one, self._many, self._dtype
        if kind == "same":
            self._join(one, by_max, self._start, self._total_of_all(by_max))
            return
        done = "0"
        address: Callable[[str], str] = self._by_table
        if kind == "neighbours":
            whole = f.let(f"udiv i64 {self._count}, {LANES}")
            with f.loop(whole) as loop:
                terms = many.load(self._in_buffer(loop.index, LANES), dtype)
                self._join(many, by_max, self._neighbour(loop.index, LANES), terms)
            done, address = f.offset("0", whole, LANES), self._neighbour
        with f.loop(f.offset(self._count, done, -1)) as loop:
            index = f.offset(done, loop.index)
            self._join(one, by_max, address(index), one.load(self._in_buffer(index), dtype))


def _combine(v: LlvmVectors, by_max: bool) -> Combine:
    return v.maximum if by_max else v.add


def _offset_of(f: Function, run: str, axes: str) -> str:
    """That of a run in the tensor, from the digits of its number."""
    with f.loop(axes) as loop:
        offset, left = loop.carry("i64", "0"), loop.carry("i64", run)
        axis = f.offset(f.offset("%plan", len(Plan._fields), 8), loop.index, 16)
        length, stride = f.word(axis, 0), f.word(axis, 1)
        digit = f.let(f"urem i64 {left}, {length}")
        loop.update(offset, f.offset(offset, f.let(f"mul i64 {digit}, {stride}")))
        loop.update(left, f.let(f"udiv i64 {left}, {length}"))
    return offset


@functools.cache
def _mover(action: Action, kind: _Kind, dtype: torch.dtype, stored: torch.dtype) -> int:
    f = Function("mover", "plan", "base", "buffer", "start", "count")
    _, _, length, table, axes = [f.word("%plan", n) for n in range(len(Plan._fields))]
    end, first_run = f.offset("%start", "%count"), f.let(f"udiv i64 %start, {length}")
    last_run = f.let(f"udiv i64 {f.offset(end, -1)}, {length}")
    with f.loop(f.offset(f.offset(last_run, first_run, -1), 1)) as loop:
        number, low = f.offset(first_run, loop.index), loop.carry("i64", "%start")
        begins = f.let(f"mul i64 {number}, {length}")
        high = f.smaller(f.offset(begins, length), end)
        loop.update(low, high)
        buffer = f.offset("%buffer", f.offset(low, "%start", -1), dtype.itemsize)
        first, count = f.offset(low, begins, -1), f.offset(high, low, -1)
        run = _Run(f, _offset_of(f, number, axes), table, buffer, first, count, dtype, stored)
        if action == "position":
            run.positions(kind)
        elif action in ("read", "write"):
            run.copy(kind, writes=action == "write")
        else:
            run.add(kind, by_max=action == "max along")
    return jit.compiled(module(f))


def plan_for(
    walk: Walk, action: Action, dtype: torch.dtype, stored: torch.dtype, own_totals: int = -1
) -> tuple[array[int], array[int]]:
    """The words of a `Plan`; and the table that they point to, which must be kept with them."""
    kind, length, table, outside = _runs(walk)
    if action in ("read", "write"):
        dtype = stored = _BITS[dtype.itemsize]
    mover = _mover(action, kind, dtype, stored)
    head = Plan(mover, own_totals, length, address_of(table), len(outside))
    return array("q", [*head, *[word for axis in outside for word in axis]]), table
