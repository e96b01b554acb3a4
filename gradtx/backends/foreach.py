"""Runs elementwise tapes by torch's multi-tensor operations, on any device and any layout.

Leaves go in batches of bounded size, and a large leaf in pieces, which bounds the temporaries.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.eager import Values, function_for
from gradtx.backends.table import Entry, Job, Table
from gradtx.core.storage import BLOCK, blocks_for, per_block, per_element
from gradtx.core.tape import Call, Port, Tape, Value
from gradtx.core.torch_private import copy_each, foreach

#: The most elements in a batch. On CPU, its temporaries stay in cache.
CPU_BATCH, DEVICE_BATCH = 1 << 18, 1 << 23

_UNARY = {"abs", "cos", "exp", "floor", "log", "neg", "reciprocal", "sign", "sin", "sqrt", "tanh"}
_ARITHMETIC = {"add", "div", "mul", "sub"}
_OF_TENSORS = {"addcdiv", "addcmul", "lerp", "maximum", "minimum"}


class Piece(NamedTuple):
    """Some elements of a job's leaf, which follow each other in row-major order."""

    job: Job
    #: What cuts them from the leaf, or None for all.
    cut: tuple[int | slice, ...] | None
    start: int
    shape: tuple[int, ...]

    @property
    def blocks(self) -> slice:
        return slice(self.start // BLOCK, blocks_for(self.start + math.prod(self.shape)))


def _pieces(piece: Piece, most: int, multiple: int) -> Iterator[Piece]:
    """Cut along the leading axes, at multiples of `multiple` elements."""
    job, cut, start, shape = piece
    if math.prod(shape) <= most:
        yield piece
        return
    row = math.prod(shape[1:])
    if row > most and not row % multiple:
        for n in range(shape[0]):
            yield from _pieces(
                Piece(job, (*(cut or ()), n), start + n * row, shape[1:]), most, multiple
            )
        return
    least = multiple // math.gcd(row, multiple)
    rows = max(most // row // least, 1) * least
    for n in range(0, shape[0], rows):
        taken = (min(rows, shape[0] - n), *shape[1:])
        yield Piece(job, (*(cut or ()), slice(n, n + rows)), start + n * row, taken)


def _batches(jobs: Sequence[Job], most: int) -> Iterator[list[Piece]]:
    blocked = any(call.name == "across" for call in jobs[0].tape.calls) or any(
        port.span == "block" for port in jobs[0].tape.ports
    )
    batch: list[Piece] = []
    size = 0
    for job in jobs:
        for piece in _pieces(Piece(job, None, 0, job.shape), most, BLOCK if blocked else 1):
            if batch and size + math.prod(piece.shape) > most:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += math.prod(piece.shape)
    yield batch


def _is_multi_tensor(call: Call) -> bool:
    """Whether torch has the call for lists of tensors."""
    dtype, name, args = call.results[0].dtype, call.name, call.args
    if call.kwargs or not dtype.is_floating_point or any(v.dtype != dtype for v in call.reads):
        return False
    if name in _ARITHMETIC:
        return len(args) == 2 and isinstance(args[0], Value)
    return (name in _UNARY or name in _OF_TENSORS) and len(call.reads) == len(args)


def _merged(tape: Tape) -> list[Call]:
    """The calls, with `a + b * c` and `a + b / c` as one each."""
    uses = Counter([port.value for port in tape.outputs] + [v for c in tape.calls for v in c.reads])
    calls: dict[Value, Call] = {}
    for call in tape.calls:
        if call.name == "add" and _is_multi_tensor(call) and len(call.reads) == 2:
            for base, term in (call.reads, call.reads[::-1]):
                inner = calls.get(term)
                if inner and inner.name in ("mul", "div") and _is_multi_tensor(inner):
                    if uses[term] == 1 and len(inner.reads) == 2 and base.shape == term.shape:
                        name, args = f"addc{inner.name}", (base, *calls.pop(term).reads)
                        call = Call(name, getattr(torch, name), args, {}, call.results, args)
                        break
        calls[call.results[0]] = call
    return list(calls.values())


class _Operation(NamedTuple):
    call: Call
    #: Takes a list for each `Value`. If it returns None, it has overwritten the first.
    function: Callable[..., Any]
    #: The values that nothing reads after it.
    spent: tuple[Value, ...]


def _one_by_one(call: Call) -> Callable[..., list[Tensor]]:
    function, options = function_for(call), call.kwargs
    varying = [n for n, argument in enumerate(call.args) if isinstance(argument, Value)]

    def run(*lists: Any) -> list[Tensor]:
        args, results = list(lists), []
        for tensors in zip(*(lists[n] for n in varying), strict=True):
            for n, tensor in zip(varying, tensors, strict=True):
                args[n] = tensor
            results.append(function(*args, **options))
        return results

    return run


def _operations(tape: Tape) -> tuple[list[_Operation], set[Hashable]]:
    """What to call for a tape, and the keys of the outputs that this leaves in their places."""
    calls = _merged(tape)
    last = {value: n for n, call in enumerate(calls) for value in call.reads}
    last |= {port.value: len(calls) for port in tape.outputs}
    homes = {port.value: port.key for port in tape.inputs if port.span == "element"}
    results = {port.key: port.value for port in tape.outputs}
    views = {v for c in calls if getattr(c.op, "is_view", False) for v in (*c.reads, *c.results)}
    own = {call.results[0] for call in calls if call.name != "across"} - views
    operations, placed = [], set()
    for n, call in enumerate(calls):
        spent = tuple({value: None for value in call.reads if last[value] == n})
        function = _one_by_one(call)
        if _is_multi_tensor(call):
            first, result = call.args[0], call.results[0]
            free = first in spent and first.shape == result.shape and first not in views
            if free and first in homes and results.get(homes[first]) is result:
                placed.add(homes[first])
            else:
                free = free and first in own
            function = foreach(f"{call.name}_" if free else call.name)
        operations.append(_Operation(call, function, spent))
    return operations, placed


class Launch:
    """Some jobs, ready to run on any table that has their tensors."""

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        self._device = device
        by_tape: dict[Tape, list[Job]] = {}
        for job in jobs:
            by_tape.setdefault(job.tape, []).append(job)
        most = CPU_BATCH if device.type == "cpu" else DEVICE_BATCH
        self._work = [
            (tape, *_operations(tape), list(_batches(alike, most)))
            for tape, alike in by_tape.items()
        ]

    def __call__(self, table: Table) -> None:
        step = _Step(table, self._device)
        for tape, operations, placed, batches in self._work:
            for batch in batches:
                values: Values = {
                    value: [tensor] * len(batch)
                    for value, tensor in (*tape.constants.items(), *tape.captured.items())
                }
                for n, port in enumerate(tape.inputs):
                    values[port.value] = step.read(port, n, batch)
                for call, function, spent in operations:
                    args = [values[a] if type(a) is Value else a for a in call.args]
                    values[call.results[0]] = function(*args) or args[0]
                    for value in spent:
                        del values[value]
                for n, port in enumerate(tape.outputs, len(tape.inputs)):
                    if port.key not in placed:
                        step.write(port, n, batch, values[port.value])
        step.finish()


class _Step:
    """Reads and writes the pieces of one table."""

    def __init__(self, table: Table, device: torch.device) -> None:
        self._table, self._device = table, device
        self._scalars: dict[tuple[Hashable, torch.dtype], Tensor | Sequence[Tensor]] = {}
        self._parts: dict[tuple[Hashable, bool], dict[int, list[Tensor]]] = {}

    def _tensors(self, n: int, batch: list[Piece]) -> list[Tensor]:
        tensors: Any = self._table.tensors
        return [
            tensors[job.places[n]] if cut is None else tensors[job.places[n]][cut]
            for job, cut, _, _ in batch
        ]

    def _blocks(self, n: int, batch: list[Piece]) -> list[Tensor]:
        tensors: Any = self._table.tensors
        return [tensors[piece.job.places[n]][piece.blocks] for piece in batch]

    @staticmethod
    def _entries(n: int, batch: list[Piece]) -> list[Entry]:
        return [piece.job.places[n] for piece in batch]  # type: ignore[misc]

    def read(self, port: Port, n: int, batch: list[Piece]) -> list[Tensor]:
        if port.span == "scalar":
            key = port.key, port.value.dtype
            if key not in self._scalars:
                value = self._table.scalars[port.key].to(self._device, port.value.dtype)
                self._scalars[key] = value.unbind() if value.ndim else value
            found = self._scalars[key]
            if isinstance(found, Tensor):
                return [found] * len(batch)
            return [found[entry.place] for entry in self._entries(n, batch)]
        if port.span == "block":
            return [
                per_element(b, p.shape) for b, p in zip(self._blocks(n, batch), batch, strict=True)
            ]
        if port.span == "position":
            ranges = [(start, start + math.prod(shape), shape) for _, _, start, shape in batch]
            options: dict[str, Any] = {"dtype": torch.int32, "device": self._device}
            return [torch.arange(start, end, **options).view(shape) for start, end, shape in ranges]
        return self._tensors(n, batch)

    def write(self, port: Port, n: int, batch: list[Piece], values: list[Tensor]) -> None:
        if port.span == "element":
            copy_each(self._tensors(n, batch), values)
        elif port.span == "block":
            copy_each(self._blocks(n, batch), [per_block(value) for value in values])
        else:
            by_max = port.span == "max"
            parts = self._parts.setdefault((port.key, by_max), {})
            for entry, total in zip(self._entries(n, batch), _totals(values, by_max), strict=True):
                parts.setdefault(entry.place, []).append(total)

    def finish(self) -> None:
        """Put the sums among the scalars. A leaf's pieces are added in order, in float64."""
        scalars = self._table.scalars
        for (key, by_max), parts in self._parts.items():
            parts = dict(sorted(parts.items()))
            totals = [
                found[0] if len(found) == 1 else _combined(found, by_max)
                for found in parts.values()
            ]
            vector = scalars[key]
            values = torch.stack(totals).to(vector)
            if len(parts) < len(vector):
                index = torch.tensor(list(parts), device=vector.device)
                values = vector.index_copy(0, index, values)
            scalars[key] = values


def _totals(values: list[Tensor], by_max: bool) -> list[Tensor]:
    """The sum or maximum of each tensor, in one call for all those of one shape."""
    alike: dict[torch.Size, list[int]] = {}
    for n, value in enumerate(values):
        alike.setdefault(value.shape, []).append(n)
    totals, reduce = list(values), torch.amax if by_max else torch.sum
    for places in alike.values():
        if len(places) == 1:
            totals[places[0]] = reduce(values[places[0]])
            continue
        stacked = torch.stack([values[n] for n in places]).reshape(len(places), -1)
        for n, total in zip(places, reduce(stacked, 1).unbind(), strict=True):
            totals[n] = total
    return totals


def _combined(parts: list[Tensor], by_max: bool) -> Tensor:
    stacked = torch.stack(parts).to(torch.float64)
    return stacked.amax() if by_max else stacked.sum()
