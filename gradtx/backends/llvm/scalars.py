"""Scalar work as a list of compiled instructions, which one call runs.

The sizes and numbers of a model are in the list, not in the code, so nothing is compiled twice.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.llvm import instructions, jit
from gradtx.backends.llvm.operations import Operand, Operation, operation_for
from gradtx.backends.llvm.workspace import Cell, Layout, Workspace, address_of
from gradtx.backends.table import Homes, Routine, Table
from gradtx.core.tape import Call, Tape, Value

# They only move the numbers of their first argument about.
_MOVES = {
    *("cat", "constant_pad_nd", "expand", "index", "index_select", "permute", "select", "slice"),
    *("squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view"),
}
_DTYPES = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}
_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Instructions:
    """A routine."""

    def __init__(self) -> None:
        self._rows = array("q")
        self._tables: list[array[int]] = []
        self._run = _RUN(instructions.runner())

    def add(self, text: str, results: Cell, *words: int) -> None:
        row = [jit.compiled(text), results.size, results.offset, *words]
        self._rows.extend(row + [0] * (instructions.ROW - len(row)))

    def table(self, words: list[int]) -> int:
        """The address of a table that lasts as long as the routine."""
        self._tables.append(array("q", words))
        return address_of(self._tables[-1])

    def __call__(self, table: Table) -> None:
        rows, words = self._rows.buffer_info()
        workspace = cast(Workspace, table.scalars).address
        self._run(rows, words // instructions.ROW, address_of(table.addresses), workspace)


def _moved(call: Call) -> list[Value]:
    return list(call.args[0]) if isinstance(call.args[0], (list, tuple)) else [call.args[0]]


def _lacks(tape: Tape) -> str | None:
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
        if not able or not _DTYPES.issuperset(v.dtype for v in (*call.reads, *call.results)):
            return f"the compiler has no {call.name} for these operands"
    return None


def _offsets(cell: Cell) -> Tensor:
    """Where each number of a cell is."""
    steps = torch.arange(cell.size, device="cpu").view(cell.shape)
    return steps * cell.dtype.itemsize + cell.offset


class _Assembler:
    """Gives each value of a tape a cell, and each call its instruction."""

    def __init__(self, tape: Tape, layout: Layout) -> None:
        self.routine, self._layout, self._constants = Instructions(), layout, tape.constants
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
        self.routine.add(instructions.move("gather", size), cell, self.routine.table(found))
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
        text = instructions.reduction(call.name == "amax", cell.dtype, result.dtype)
        table = self.routine.table(offsets.flatten().tolist())
        self.routine.add(text, total, table, cell.size // max(total.size, 1))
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
        words = [word for o in operands for word in (o.offset, o.dtype.itemsize * (o.size > 1))]
        self.routine.add(
            instructions.pointwise(operation, [o.dtype for o in operands]), cell, *words
        )
        return cell


class CompiledScalars:
    """A `ScalarBackend` for the CPU."""

    def __init__(self) -> None:
        self.layout = Layout()

    def declare(self, key: Hashable, example: Tensor, steady: bool) -> None:
        self.layout.cells[key] = self.layout.allocate(example.dtype, example.shape)

    def routine(self, tape: Tape) -> tuple[Routine, str | None]:
        reason = _lacks(tape)
        if reason is None:
            return _Assembler(tape, self.layout).routine, None
        for key, value, _ in tape.outputs:
            self.layout.cells[key] = self.layout.allocate(value.dtype, value.shape)
        return eager.replay(tape), reason

    def _mover(self, kind: Literal["load", "store"], homes: Homes) -> Routine:
        routine = Instructions()
        for key, places in homes.items():
            cell = self.layout.cells[key]
            size = cell.dtype.itemsize
            offsets = range(0, size * cell.size // len(places), size)
            pairs = [word for place in places for offset in offsets for word in (place, offset)]
            routine.add(instructions.move(kind, size), cell, routine.table(pairs))
        return routine

    def loader(self, homes: Homes) -> Routine:
        return self._mover("load", homes)

    def storer(self, homes: Homes) -> Routine:
        return self._mover("store", homes)

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> Workspace:
        workspace = Workspace(self.layout.cells, self.layout.first)
        for key, values in steady.items():
            workspace.put(key, values)
        return workspace
