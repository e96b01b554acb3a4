"""Scalar work as a list of small loops over a workspace, which a back end compiles.

The sizes and numbers of a model are in tables, not in the code, so nothing is compiled twice.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.cells import CODES, Cell, Layout
from gradtx.backends.operations import Operand, Operation, operation_for
from gradtx.backends.table import Homes, Routine, Start
from gradtx.graph.nodes import Call, Tape, Value

# They only move the numbers of their first argument about.
_MOVES = {
    *("cat", "constant_pad_nd", "expand", "index", "index_select", "permute", "select", "slice"),
    *("squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view"),
}


class Pointwise(NamedTuple):
    result: Cell
    operation: Operation
    #: Each has as many numbers as the result, or one.
    operands: Sequence[Cell]

    @property
    def words(self) -> list[int]:
        """Each operand's offset and stride."""
        return [n for c in self.operands for n in (c.offset, c.dtype.itemsize * (c.size > 1))]


class Reduction(NamedTuple):
    """Sums or maxima of numbers of the dtype `stored`."""

    result: Cell
    by_max: bool
    stored: torch.dtype
    #: Their offsets: `width` for each result.
    table: Sequence[int]

    @property
    def width(self) -> int:
        return len(self.table) // max(self.result.size, 1)


class Move(NamedTuple):
    """Copies numbers into a cell, or to "store" them, out of it."""

    result: Cell
    kind: Literal["gather", "load", "store"]
    #: For each number, its offset in the workspace; or a tensor's place and an offset in that.
    table: Sequence[int]


Instruction: TypeAlias = "Pointwise | Reduction | Move"


def _moved(call: Call) -> list[Value]:
    return list(call.args[0]) if isinstance(call.args[0], (list, tuple)) else [call.args[0]]


def _lacks(tape: Tape, missing: Collection[str]) -> str | None:
    """Why a tape cannot be compiled, if so."""
    if tape.captured:
        return "a rule reads a tensor of its own"
    for call in tape.calls:
        if call.name in _MOVES:
            moved = _moved(call)
            able = all(value in moved or value in tape.constants for value in call.reads)
            able &= all(value.dtype == call.results[0].dtype for value in moved)
            able &= not any(isinstance(argument, torch.dtype) for argument in call.args)
        else:
            able = call.name in ("sum", "amax") or operation_for(call) is not None
        able &= all(value.dtype in CODES for value in (*call.reads, *call.results))
        if not able or call.name in missing:
            return f"the compiler has no {call.name} for these operands"
    return None


def _offsets(cell: Cell) -> Tensor:
    """Where each number of a cell is."""
    steps = torch.arange(cell.size, device="cpu").view(cell.shape)
    return steps * cell.dtype.itemsize + cell.offset


class _Assembler:
    """Gives each value of a tape a cell, and each call its instruction."""

    def __init__(self, tape: Tape, layout: Layout) -> None:
        self.work: list[Instruction] = []
        self._layout, self._constants = layout, tape.constants
        self._cells = {port.value: layout.cells[port.key] for port in tape.inputs}
        for call in tape.calls:
            if call.name in _MOVES:
                cells = self._move(call)
            elif call.name in ("sum", "amax"):
                cells = [self._reduce(call)]
            else:
                cells = [self._pointwise(cast(Operation, operation_for(call)), call.results[0])]
            self._cells.update(zip(call.results, cells, strict=True))
        layout.cells.update({port.key: self._cell(port.value) for port in tape.outputs})

    def _cell(self, value: Value) -> Cell:
        if value not in self._cells:
            self._cells[value] = self._layout.constant(self._constants[value])
        return self._cells[value]

    def _number(self, number: float, dtype: torch.dtype) -> Cell:
        return self._layout.constant(torch.tensor(number, dtype=dtype, device="cpu"))

    def _gathered(self, offsets: Tensor, dtype: torch.dtype) -> Cell:
        found, size = offsets.flatten().tolist(), dtype.itemsize
        if found and found == list(range(found[0], found[0] + size * len(found), size)):
            return Cell(found[0], dtype, tuple(offsets.shape))  # They are in order already.
        cell = self._layout.allocate(dtype, offsets.shape)
        self.work.append(Move(cell, "gather", found))
        return cell

    def _move(self, call: Call) -> list[Cell]:
        """torch moves the numbers' offsets in the same way, which says where each result is."""
        dtype = call.results[0].dtype
        offsets = {value: _offsets(self._cell(value)) for value in _moved(call)}
        args = [eager.filled(call.args[0], offsets), *eager.filled(call.args[1:], self._constants)]
        if call.name == "constant_pad_nd":
            args[2:] = [self._number(args[2] if args[2:] else 0, dtype).offset]
        moved = call.op(*args, **call.kwargs)
        return [
            self._gathered(one, dtype) for one in ([moved] if isinstance(moved, Tensor) else moved)
        ]

    def _reduce(self, call: Call) -> Cell:
        cell, result = self._cell(call.args[0]), call.results[0]
        offsets = _offsets(cell)
        if call.args[1:] and call.args[1] and offsets.ndim:
            offsets = offsets.movedim(call.args[1], list(range(-len(call.args[1]), 0)))
        total = self._layout.allocate(result.dtype, result.shape)
        table = offsets.flatten().tolist()
        self.work.append(Reduction(total, call.name == "amax", cell.dtype, table))
        return total

    def _operand(self, operand: Operand, result: Cell) -> Cell:
        if not isinstance(operand.item, Value):
            return self._number(operand.item, operand.dtype)
        cell = self._cell(operand.item)
        if cell.size in (1, result.size):
            return cell
        return self._gathered(_offsets(cell).expand(result.shape), cell.dtype)

    def _pointwise(self, operation: Operation, result: Value) -> Cell:
        cell = self._layout.allocate(result.dtype, result.shape)
        operands = [self._operand(operand, cell) for operand in operation.operands if operand]
        self.work.append(Pointwise(cell, operation, operands))
        return cell


class CompiledScalars(ABC):
    """What every `ScalarBackend` that compiles has in common."""

    #: The operations that it has no code for.
    missing: ClassVar[Collection[str]] = ()

    def __init__(self, device: torch.device) -> None:
        self.device, self.layout = device, Layout()

    @abstractmethod
    def compiled(self, work: Sequence[Instruction]) -> Routine: ...

    def declare(self, key: Hashable, example: Tensor, start: Start) -> None:
        if start == "zeros":
            self.layout.cells[key] = self.layout.constant(torch.zeros_like(example))
        else:
            self.layout.cells[key] = self.layout.allocate(example.dtype, example.shape)

    def routine(self, tape: Tape) -> tuple[Routine, str | None]:
        reason = _lacks(tape, self.missing)
        if reason is None:
            return self.compiled(_Assembler(tape, self.layout).work), None
        for key, value, _ in tape.outputs:
            self.layout.cells[key] = self.layout.allocate(value.dtype, value.shape)
        return eager.replay(tape, self.device), reason

    def _mover(self, kind: Literal["load", "store"], homes: Homes) -> Routine:
        work = []
        for key, places in homes.items():
            cell = self.layout.cells[key]
            size = cell.dtype.itemsize
            offsets = range(0, size * cell.size // len(places), size)
            pairs = [word for place in places for offset in offsets for word in (place, offset)]
            work.append(Move(cell, kind, pairs))
        return self.compiled(work)

    def loader(self, homes: Homes) -> Routine:
        return self._mover("load", homes)

    def storer(self, homes: Homes) -> Routine:
        return self._mover("store", homes)
