"""Scalar work as a list of compiled instructions, which one call runs."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradtx.backends import assembly
from gradtx.backends.llvm import instructions, jit
from gradtx.backends.llvm.workspace import HostWorkspace, address_of
from gradtx.backends.table import Routine, Table
from gradtx.core.tensors.device import CPU

_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class _Instructions:
    """A routine."""

    def __init__(self, work: Sequence[assembly.Instruction]) -> None:
        self._rows = array("q")
        self._tables: list[array[int]] = []
        self._run = _RUN(instructions.runner())
        for instruction in work:
            text, words = self._compiled(instruction)
            row = [jit.compiled(text), instruction.result.size, instruction.result.offset, *words]
            self._rows.extend(row + [0] * (instructions.ROW - len(row)))
        self._arguments = address_of(self._rows), len(work)

    def _compiled(self, instruction: assembly.Instruction) -> tuple[str, list[int]]:
        """An instruction's code, and the words that are particular to it."""
        result = instruction.result
        if isinstance(instruction, assembly.Pointwise):
            dtypes = [cell.dtype for cell in instruction.operands]
            return instructions.pointwise(instruction.operation, dtypes), instruction.words
        self._tables.append(array("q", instruction.table))
        table = address_of(self._tables[-1])
        if isinstance(instruction, assembly.Copy):
            return instructions.move(instruction.kind, result.dtype.itemsize), [table]
        text = instructions.reduction(instruction.by_max, instruction.stored, result.dtype)
        return text, [table, instruction.width]

    def __call__(self, table: Table) -> None:
        assert type(table.scalars) is HostWorkspace
        self._run(*self._arguments, table.addresses.buffer_info()[0], table.scalars.address)


class LlvmScalars(assembly.CompiledScalars):
    """A `ScalarBackend` for the CPU."""

    name = "llvm"

    def __init__(self) -> None:
        super().__init__(CPU)
        self._first: array[int] | None = None

    def compiled(self, work: Sequence[assembly.Instruction]) -> Routine:
        return _Instructions(work)

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> HostWorkspace:
        if self._first is None:
            memory = bytearray(8 * self.layout.words)
            for cell, content in self.layout.first:
                memory[cell.offset : cell.offset + len(content)] = content
            self._first = array("q", memory)
        workspace = HostWorkspace(self.layout.cells, self._first)
        for key, values in steady.items():
            workspace.put(key, values)
        return workspace
