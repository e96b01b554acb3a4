"""Scalar work as a list of small loops over a workspace, which a back end compiles.

The sizes and numbers of a model are in tables, not in the code, so nothing is compiled twice.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from gradtx.backends import eager
from gradtx.backends.cells import CODES, Cell, Cells
from gradtx.backends.operations import Operand, Operation, operation_for
from gradtx.backends.table import Homes, Routine, Start
from gradtx.graph.nodes import Graph, Node, Value, filled

# They only move the numbers of their first argument about.
_MOVES = {
    *("cat", "constant_pad_nd", "expand", "index", "index_select", "permute", "select", "slice"),
    *("squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view"),
    *("alias", "detach"),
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


class ScalarSum(NamedTuple):
    """Sums or maxima of numbers of the dtype `stored`."""

    result: Cell
    by_max: bool
    stored: torch.dtype
    #: Their offsets: `width` for each result.
    table: Sequence[int]

    @property
    def width(self) -> int:
        return len(self.table) // max(self.result.size, 1)


class Copy(NamedTuple):
    """Copies numbers into a cell, or to "store" them, out of it."""

    result: Cell
    kind: Literal["gather", "load", "store"]
    #: For each number, its offset in the workspace; or a tensor's place and an offset in that.
    table: Sequence[int]


Instruction: TypeAlias = "Pointwise | ScalarSum | Copy"


def _moved(node: Node) -> list[Value]:
    return list(node.args[0]) if isinstance(node.args[0], (list, tuple)) else [node.args[0]]


def _lacks(graph: Graph) -> str | None:
    """Why a graph cannot be compiled, if so."""
    for node in graph.nodes:
        if node.name in _MOVES:
            moved = _moved(node)
            able = all(value in moved or value in graph.constants for value in node.reads)
            able &= all(value.dtype == node.results[0].dtype for value in moved)
            able &= not any(isinstance(argument, torch.dtype) for argument in node.args)
        else:
            able = node.name in ("sum", "amax") or operation_for(node) is not None
        able &= all(value.dtype in CODES for value in (*node.reads, *node.results))
        if not able:
            return f"the compiler has no {node.name} for these operands"
    return None


def _offsets(cell: Cell) -> Tensor:
    """Where each number of a cell is."""
    steps = torch.arange(cell.size, device="cpu").view(cell.shape)
    return steps * cell.dtype.itemsize + cell.offset


class _Assembler:
    """Gives each value of a graph a cell, and each call its instruction."""

    def __init__(self, graph: Graph, layout: Cells) -> None:
        self.work: list[Instruction] = []
        self._layout, self._constants = layout, graph.constants
        self._cells = {port.value: layout.cells[port.key] for port in graph.inputs}
        for node in graph.nodes:
            if node.name in _MOVES:
                cells = self._move(node)
            elif node.name in ("sum", "amax"):
                cells = [self._reduce(node)]
            else:
                cells = [self._pointwise(cast(Operation, operation_for(node)), node.results[0])]
            self._cells.update(zip(node.results, cells, strict=True))
        layout.cells.update({port.key: self._cell(port.value) for port in graph.outputs})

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
        self.work.append(Copy(cell, "gather", found))
        return cell

    def _move(self, node: Node) -> list[Cell]:
        """torch moves the numbers' offsets in the same way, which says where each result is."""
        dtype = node.results[0].dtype
        offsets = {value: _offsets(self._cell(value)) for value in _moved(node)}
        args = [filled(node.args[0], offsets), *filled(node.args[1:], self._constants)]
        if node.name == "constant_pad_nd":
            args[2:] = [self._number(args[2] if args[2:] else 0, dtype).offset]
        moved = node.op(*args, **node.kwargs)
        return [
            self._gathered(one, dtype) for one in ([moved] if isinstance(moved, Tensor) else moved)
        ]

    def _reduce(self, node: Node) -> Cell:
        cell, result = self._cell(node.args[0]), node.results[0]
        offsets = _offsets(cell)
        if node.args[1:] and node.args[1] and offsets.ndim:
            offsets = offsets.movedim(node.args[1], list(range(-len(node.args[1]), 0)))
        total = self._layout.allocate(result.dtype, result.shape)
        table = offsets.flatten().tolist()
        self.work.append(ScalarSum(total, node.name == "amax", cell.dtype, table))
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

    def __init__(self, device: torch.device) -> None:
        self.device, self.layout = device, Cells()

    @abstractmethod
    def compiled(self, work: Sequence[Instruction]) -> Routine: ...

    def declare(self, value: Value, start: Start) -> None:
        if start == "zeros":
            zeros = torch.zeros(value.shape, dtype=value.dtype, device="cpu")
            self.layout.cells[value] = self.layout.constant(zeros)
        else:
            self.layout.cells[value] = self.layout.allocate(value.dtype, value.shape)

    def routine(self, graph: Graph) -> tuple[Routine, str | None]:
        reason = _lacks(graph)
        if reason is None:
            return self.compiled(_Assembler(graph, self.layout).work), None
        for key, value, _ in graph.outputs:
            self.layout.cells[key] = self.layout.allocate(value.dtype, value.shape)
        return eager.replay(graph, self.device), reason

    def copies(self, kind: Literal["load", "store"], homes: Homes) -> list[Copy]:
        work = []
        for key, places in homes:
            cell = self.layout.cells[key]
            size = cell.dtype.itemsize
            offsets = range(0, size * cell.size // len(places), size)
            pairs = [word for place in places for offset in offsets for word in (place, offset)]
            work.append(Copy(cell, kind, pairs))
        return work

    def loader(self, homes: Homes) -> Routine:
        return self.compiled(self.copies("load", homes))

    def storer(self, homes: Homes) -> Routine:
        return self.compiled(self.copies("store", homes))
