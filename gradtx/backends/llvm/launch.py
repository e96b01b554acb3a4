"""One call that runs kernels over all the leaves of a pass, where they are.

Leaves are cut into chunks that depend on their sizes alone, and partial sums are added in the order
of the chunks. So no result depends on the number of threads.
"""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradtx.backends.cells import Cells
from gradtx.backends.llvm import jit, kernel, threads
from gradtx.backends.llvm.ir import Function, module
from gradtx.backends.llvm.vectors import LlvmVectors
from gradtx.backends.llvm.workspace import HostWorkspace, address_of
from gradtx.backends.operations import lacks
from gradtx.backends.table import Job, ScalarEntry, Table
from gradtx.graph.nodes import Graph

#: The elements of a chunk, a multiple of every kernel's lanes.
CHUNK = 1 << 16
#: With fewer elements than this, another thread costs more than it saves.
PER_THREAD = 1 << 15


class _Chunk(NamedTuple):
    """All but the counts are addresses."""

    kernel: int
    row: int
    start: int
    length: int
    #: Where its sums go.
    target_count: int
    targets: int


class _SumTarget(NamedTuple):
    """The scalar that one of a chunk's sums is added to."""

    #: An offset in the workspace.
    offset: int
    by_max: int


class _SharedWork(NamedTuple):
    """What the threads share. All but the counts are addresses."""

    taken: int
    chunk_count: int
    chunks: int
    #: Each chunk has room for this many sums.
    sum_count: int
    addresses: int
    workspace: int
    sums: int


class _PreparedJob(NamedTuple):
    chunks: bytes
    elements: int
    sum_count: int
    #: The arrays that its chunks point to.
    memory: tuple[array[Any], ...]


def _fields(f: Function, record: type[tuple[int, ...]], address: str) -> list[str]:
    return [f.word(address, n) for n in range(len(record._fields))]  # type: ignore[attr-defined]


def _sums_of(f: Function, sums: str, chunk: str, sum_count: str) -> str:
    return f.offset(sums, f.let(f"mul i64 {chunk}, {sum_count}"), 8)


@functools.cache
def _worker() -> int:
    """Takes chunks in turn, until there are none."""
    f = Function("worker", "task")
    _, count, chunks, sum_count, addresses, workspace, sums = _fields(f, _SharedWork, "%task")
    again = f.fresh()
    f.jump_to(again)
    mine = f.let(f"atomicrmw add {f.pointer('i64', '%task')}, i64 1 monotonic")
    with f.when(f.let(f"icmp slt i64 {mine}, {count}")):
        chunk = f.offset(chunks, mine, 8 * len(_Chunk._fields))
        function, row, start, length, _, _ = _fields(f, _Chunk, chunk)
        own = _sums_of(f, sums, mine, sum_count)
        f.call(function, row, addresses, workspace, start, length, own)
        f.do(f"br label {again}")
        f.label(f.fresh())
    return jit.compiled(module(f))


@functools.cache
def _folder() -> int:
    """Adds each chunk's sums to its leaf's, in the order of the chunks."""
    f = Function("fold", "task")
    v = LlvmVectors(f, 1)
    _, count, chunks, sum_count, _, workspace, sums = _fields(f, _SharedWork, "%task")
    with f.loop(count) as outer:
        chunk = f.offset(chunks, outer.index, 8 * len(_Chunk._fields))
        *_, target_count, targets = _fields(f, _Chunk, chunk)
        own = _sums_of(f, sums, outer.index, sum_count)
        with f.loop(target_count) as inner:
            target = f.offset(targets, inner.index, 8 * len(_SumTarget._fields))
            offset, by_max = _fields(f, _SumTarget, target)
            total = f.offset(workspace, offset)
            a = v.load(total, torch.float64)
            b = v.load(f.offset(own, inner.index, 8), torch.float64)
            flag = v.cast(v.splat(by_max, torch.int64, False), torch.bool)
            v.store(v.select(flag, v.maximum(a, b), v.add(a, b)), total)
    return jit.compiled(module(f))


class LlvmKernels:
    """The kernels of one program's graphs."""

    name = "llvm"

    def __init__(self, layout: Cells) -> None:
        self.layout = layout
        self._sources: dict[tuple[Graph, bool], kernel.KernelText] = {}

    def lacks(self, graph: Graph) -> str | None:
        return lacks(graph, () if jit.converts_float16() else [torch.float16])

    def prepare(self, job: Job) -> _PreparedJob:
        source, size = self.source(job.graph, job.streams), math.prod(job.shape)
        offset, function = self.layout.offset, jit.compiled(source.text)
        words = [offset(p) if isinstance(p, ScalarEntry) else p or 0 for p in job.places]
        row, targets = array("q", [address_of(source.numbers), *words]), array("q")
        chunks: list[int] = []
        for port, word in zip(job.graph.ports, words, strict=True):
            if port.access in ("sum", "max"):
                targets.extend(_SumTarget(word, port.access == "max"))
        count = len(targets) // len(_SumTarget._fields)
        for start in range(0, size, CHUNK):
            length = min(CHUNK, size - start)
            chunks += _Chunk(function, address_of(row), start, length, count, address_of(targets))
        memory = row, targets, source.numbers
        return _PreparedJob(array("q", chunks).tobytes(), size, count, memory)

    def launch(self, jobs: Sequence[_PreparedJob]) -> _LlvmLaunch:
        return _LlvmLaunch(jobs)

    def code(self, graphs: Sequence[Graph]) -> list[str]:
        return [self.source(graph).text for graph in graphs]

    def source(self, graph: Graph, streaming: bool = False) -> kernel.KernelText:
        key = graph, streaming
        if key not in self._sources:
            scalars = [port.key for port in graph.inputs if port.access == "scalar"]
            dtypes = {scalar: self.layout.cells[scalar].dtype for scalar in scalars}
            self._sources.setdefault(key, kernel.source(graph, dtypes, streaming))
        return self._sources[key]


class _LlvmLaunch:
    def __init__(self, jobs: Sequence[_PreparedJob]) -> None:
        chunks, elements, sum_counts, self._memory = zip(*jobs, strict=True)
        self._chunks = array("q", b"".join(chunks))
        count, sum_count = len(self._chunks) // len(_Chunk._fields), max(sum_counts)
        self._sum_bytes = 8 * count * sum_count
        self._threads = max(min(sum(elements) // PER_THREAD, count), 1)
        self._worker, self._folder = _worker(), _folder() if sum_count else 0
        self._task = _SharedWork(0, count, address_of(self._chunks), sum_count, 0, 0, 0)[:-3]

    def __call__(self, table: Table) -> None:
        assert type(table.scalars) is HostWorkspace
        sums = array("d", bytes(self._sum_bytes))
        own = table.addresses.buffer_info()[0], table.scalars.address, sums.buffer_info()[0]
        task = array("q", self._task + own)
        threads.run(self._worker, task.buffer_info()[0], self._threads)
        if self._folder:
            threads.run(self._folder, task.buffer_info()[0], 1)
