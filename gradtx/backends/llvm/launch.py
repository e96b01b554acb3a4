"""One call that runs kernels over all the leaves of a pass, where they are.

Leaves are cut into chunks that depend on their sizes alone, and partial sums are added in the order
of the chunks. So no result depends on the number of threads.
"""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradtx.backends.cells import Layout
from gradtx.backends.llvm import jit, kernel, threads
from gradtx.backends.llvm.ir import Function, module
from gradtx.backends.llvm.vectors import Vectors
from gradtx.backends.llvm.workspace import Workspace, address_of
from gradtx.backends.operations import lacks
from gradtx.backends.table import Entry, Job, Table
from gradtx.graph.nodes import Tape

#: The elements of a chunk, a multiple of every kernel's lanes.
CHUNK = 1 << 16
#: With fewer elements than this, another thread costs more than it saves.
PER_THREAD = 1 << 15
#: With more elements than this, new tensors would leave the cache before they are read.
CACHED = 1 << 22


class _Chunk(NamedTuple):
    kernel: int
    #: Offsets, in words, among the launch's rows and its partial sums.
    row: int
    start: int
    length: int
    sums: int


class _Fold(NamedTuple):
    """Adds one chunk's partial sum to its leaf's."""

    source: int
    #: An offset in the workspace.
    target: int
    by_max: int


class _Task(NamedTuple):
    """What the threads share. All but the counts are addresses."""

    taken: int
    chunk_count: int
    chunks: int
    fold_count: int
    folds: int
    rows: int
    addresses: int
    workspace: int
    sums: int


def _fields(f: Function, record: type[tuple[int, ...]], address: str) -> list[str]:
    return [f.word(address, n) for n in range(len(record._fields))]  # type: ignore[attr-defined]


@functools.cache
def _worker() -> int:
    """Takes chunks in turn, until there are none."""
    f = Function("worker", "task")
    _, count, chunks, _, _, rows, addresses, workspace, sums = _fields(f, _Task, "%task")
    again = f.fresh()
    f.jump_to(again)
    mine = f.let(f"atomicrmw add {f.pointer('i64', '%task')}, i64 1 monotonic")
    with f.when(f.let(f"icmp slt i64 {mine}, {count}")):
        chunk = f.offset(chunks, mine, 8 * len(_Chunk._fields))
        function, row, start, length, own = _fields(f, _Chunk, chunk)
        f.call(
            function,
            f.offset(rows, row, 8),
            addresses,
            workspace,
            start,
            length,
            f.offset(sums, own, 8),
        )
        f.do(f"br label {again}")
        f.label(f.fresh())
    return jit.compiled(module(f))


@functools.cache
def _folder() -> int:
    f = Function("fold", "task")
    v = Vectors(f, 1)
    _, _, _, count, folds, _, _, workspace, sums = _fields(f, _Task, "%task")
    with f.loop(count) as loop:
        fold = f.offset(folds, loop.index, 8 * len(_Fold._fields))
        source, target, by_max = _fields(f, _Fold, fold)
        target = f.offset(workspace, target)
        a, b = v.load(target, torch.float64), v.load(f.offset(sums, source, 8), torch.float64)
        flag = v.cast(v.splat(by_max, torch.int64, False), torch.bool)
        v.store(v.select(flag, v.maximum(a, b), v.add(a, b)), target)
    return jit.compiled(module(f))


class Kernels:
    """The kernels of one program's tapes."""

    name = "llvm"

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._sources: dict[tuple[Tape, bool], kernel.Source] = {}

    def lacks(self, tape: Tape) -> str | None:
        return lacks(tape, () if jit.converts_float16() else [torch.float16])

    def launch(self, jobs: Sequence[Job]) -> Launch:
        return Launch(jobs, self)

    def code(self, tapes: Sequence[Tape]) -> list[str]:
        return [self.source(tape).text for tape in tapes]

    def source(self, tape: Tape, streaming: bool = False) -> kernel.Source:
        key = tape, streaming
        if key not in self._sources:
            scalars = [port.key for port in tape.inputs if port.span == "scalar"]
            dtypes = {scalar: self.layout.cells[scalar].dtype for scalar in scalars}
            self._sources.setdefault(key, kernel.source(tape, dtypes, streaming))
        return self._sources[key]


class Launch:
    def __init__(self, jobs: Sequence[Job], kernels: Kernels) -> None:
        self._kernels = kernels  # It owns the numbers that the rows point to.
        self._rows, self._chunks, self._folds = array("q"), array("q"), array("q")
        self._sum_count, elements = 0, sum([math.prod(job.shape) for job in jobs])
        offset = kernels.layout.offset
        for job in jobs:
            source = kernels.source(job.tape, streaming=job.fresh and elements > CACHED)
            row, size = len(self._rows), math.prod(job.shape)
            words = [offset(p) if isinstance(p, Entry) else p or 0 for p in job.places]
            self._rows.extend([address_of(source.numbers), *words])
            ports = zip(job.tape.ports, words, strict=True)
            sums = [
                (word, port.span == "max") for port, word in ports if port.span in ("sum", "max")
            ]
            function = jit.compiled(source.text)
            for start in range(0, size, CHUNK):
                length = min(CHUNK, size - start)
                self._chunks.extend(_Chunk(function, row, start, length, self._sum_count))
                for target, by_max in sums:
                    self._folds.extend(_Fold(self._sum_count, target, by_max))
                    self._sum_count += 1
        chunk_count = len(self._chunks) // len(_Chunk._fields)
        self._threads = max(min(elements // PER_THREAD, chunk_count), 1)
        self._worker, self._folder = _worker(), _folder() if self._sum_count else 0
        chunks, folds, rows = map(address_of, (self._chunks, self._folds, self._rows))
        self._task = _Task(0, chunk_count, chunks, self._sum_count, folds, rows, 0, 0, 0)[:-3]

    def __call__(self, table: Table) -> None:
        assert type(table.scalars) is Workspace
        sums = array("d", bytes(8 * self._sum_count))
        own = table.addresses.buffer_info()[0], table.scalars.address, sums.buffer_info()[0]
        task = array("q", self._task + own)
        threads.run(self._worker, task.buffer_info()[0], self._threads)
        if self._folder:
            threads.run(self._folder, task.buffer_info()[0], 1)
