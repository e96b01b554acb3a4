"""One call that runs kernels over all the leaves of a pass, where they are.

Leaves are cut into chunks that depend on their sizes alone, and partial sums are added in the order
of the chunks. So no result depends on the number of threads.
"""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch

from gradtx.backends.cells import Cells
from gradtx.backends.llvm import jit, kernel, staging, threads
from gradtx.backends.llvm.chunks import chunks_of
from gradtx.backends.llvm.ir import Function, module
from gradtx.backends.llvm.vectors import LlvmVectors
from gradtx.backends.llvm.workspace import HostWorkspace, address_of
from gradtx.backends.operations import lacks
from gradtx.backends.table import Job, ScalarEntry, Strided, Table
from gradtx.backends.vectors import Vector
from gradtx.backends.walks import walks_of
from gradtx.graph.nodes import Graph

#: With fewer elements than this, another thread costs more than it saves.
PER_THREAD = 1 << 15
F64, _ZERO = torch.float64, array("d", [0])


class _Chunk(NamedTuple):
    """All but the counts are addresses."""

    kernel: int
    row: int
    start: int
    length: int
    #: Where its sums go; and their bytes.
    target_count: int
    targets: int
    sum_bytes: int


class _SumTarget(NamedTuple):
    """The float64 numbers that some of a chunk's sums are added to."""

    #: A tensor's place in the table, or else an offset in the workspace.
    where: int
    is_tensor: int
    count: int  # type: ignore[assignment]
    by_max: int


class _SharedWork(NamedTuple):
    """What the threads share. All but the counts are addresses."""

    taken: int
    chunk_count: int
    chunks: int
    #: For each chunk, the offset of its own among the `sums`.
    sum_offsets: int
    addresses: int
    workspace: int
    sums: int


class _PreparedJob(NamedTuple):
    chunks: bytes
    elements: int
    #: The arrays that its chunks point to.
    memory: list[array[Any]]


def _fields(f: Function, record: Any, address: str, index: str = "0") -> Any:
    """One among some records in memory, with a variable for each field."""
    start = f.offset(address, index, 8 * len(record._fields))
    return record(*[f.word(start, n) for n in range(len(record._fields))])


@contextmanager
def _each_sum(
    f: Function, task: Any, chunk: str, v: LlvmVectors
) -> Iterator[tuple[str, str, Vector]]:
    """Yields the address of each of a chunk's sums, that of its total, and if it is a maximum."""
    own = _fields(f, _Chunk, task.chunks, chunk)
    first = f.offset(task.sums, f.word(task.sum_offsets, chunk))
    with f.loop(own.target_count) as outer:
        where, is_tensor, count, by_max = _fields(f, _SumTarget, own.targets, outer.index)
        start = outer.carry("i64", first)
        outer.update(start, f.offset(start, count, 8))
        tensor = f.word(task.addresses, f.let(f"mul i64 {where}, {is_tensor}"))
        choice = f"i64 {tensor}, i64 {f.offset(task.workspace, where)}"
        totals = f.let(f"select i1 {f.let(f'trunc i64 {is_tensor} to i1')}, {choice}")
        flag = v.cast(v.splat(by_max, torch.int64, False), torch.bool)
        with f.loop(count) as inner:
            yield f.offset(start, inner.index, 8), f.offset(totals, inner.index, 8), flag


@functools.cache
def _worker() -> int:
    """Takes chunks in turn, until there are none."""
    f = Function("worker", "task")
    v, task = LlvmVectors(f, 1), _fields(f, _SharedWork, "%task")
    again = f.fresh()
    f.jump_to(again)
    mine = f.let(f"atomicrmw add {f.pointer('i64', '%task')}, i64 1 monotonic")
    with f.when(f.let(f"icmp slt i64 {mine}, {task.chunk_count}")):
        with _each_sum(f, task, mine, v) as (own, _, by_max):
            v.store(v.select(by_max, v.constant(-math.inf, F64), v.constant(0, F64)), own)
        function, row, start, length, *_ = _fields(f, _Chunk, task.chunks, mine)
        sums = f.offset(task.sums, f.word(task.sum_offsets, mine))
        f.call(function, row, task.addresses, task.workspace, start, length, sums)
        f.do(f"br label {again}")
        f.label(f.fresh())
    return jit.compiled(module(f))


@functools.cache
def _folder() -> int:
    """Adds each chunk's sums to its leaf's, in the order of the chunks."""
    f = Function("fold", "task")
    v, task = LlvmVectors(f, 1), _fields(f, _SharedWork, "%task")
    with (
        f.loop(task.chunk_count) as loop,
        _each_sum(f, task, loop.index, v) as (own, total, by_max),
    ):
        a, b = v.load(total, F64), v.load(own, F64)
        v.store(v.select(by_max, v.maximum(a, b), v.add(a, b)), total)
    return jit.compiled(module(f))


def _action(job: Job, n: int) -> staging.Action:
    access = job.graph.ports[n].access
    if access != "element":
        return cast(staging.Action, access)
    return "read" if n < len(job.graph.inputs) else "write"


class LlvmKernels:
    """The kernels of one program's graphs."""

    name = "llvm"

    def __init__(self, layout: Cells) -> None:
        self.layout = layout
        self._sources: dict[Hashable, kernel.KernelText] = {}

    def lacks(self, graph: Graph) -> str | None:
        return lacks(graph, () if jit.converts_float16() else [torch.float16])

    def prepare(self, job: Job) -> _PreparedJob:
        ports, size = job.graph.ports, math.prod(job.shape)
        walks, (length, shared) = walks_of(job), chunks_of(job)
        source, offset = self._source(job, tuple(walks)), self.layout.offset
        words = [offset(p) if isinstance(p, ScalarEntry) else p or 0 for p in job.places]
        row, targets = array("q", [address_of(source.numbers), *words]), array("q")
        memory: list[array[Any]] = [row, targets, source.numbers]
        sum_bytes = 0
        for port, word in zip(ports, words, strict=True):
            if port.access in ("sum", "max"):
                targets.extend(_SumTarget(word, False, 1, port.access == "max"))
                sum_bytes += 8
        for n, walk in walks.items():
            dtype, own_totals = ports[n].value.dtype, -1
            if n in shared:
                assert job.totals[n] is F64
                count = math.prod(cast(Strided, job.strided[n]).shape)
                targets.extend(_SumTarget(words[n], True, count, ports[n].access == "max along"))
                own_totals, sum_bytes = sum_bytes, sum_bytes + 8 * count
            stored = job.totals.get(n, dtype)
            plan, table = staging.plan_for(walk, _action(job, n), dtype, stored, own_totals)
            row.append(address_of(plan))
            memory += plan, table
        head, chunks = (jit.compiled(source.text), address_of(row)), array("q")
        sums = len(targets) // len(_SumTarget._fields), address_of(targets), sum_bytes
        for start in range(0, size, length):
            chunks.extend(_Chunk(*head, start, min(length, size - start), *sums))
        return _PreparedJob(chunks.tobytes(), size, memory)

    def launch(self, jobs: Sequence[_PreparedJob]) -> LlvmLaunch:
        return LlvmLaunch(jobs)

    def code(self, jobs: Sequence[Job]) -> list[str]:
        return [self._source(job, tuple(walks_of(job))).text for job in jobs]

    def _source(self, job: Job, staged: tuple[int, ...]) -> kernel.KernelText:
        key = job.graph, job.streams, staged
        if key not in self._sources:
            scalars = [port.key for port in job.graph.inputs if port.access == "scalar"]
            dtypes = {scalar: self.layout.cells[scalar].dtype for scalar in scalars}
            self._sources.setdefault(key, kernel.source(job.graph, dtypes, job.streams, staged))
        return self._sources[key]


class LlvmLaunch:
    def __init__(self, jobs: Sequence[_PreparedJob]) -> None:
        chunks, elements, self._memory = zip(*jobs, strict=True)
        self._chunks, width = array("q", b"".join(chunks)), len(_Chunk._fields)
        count, own = len(self._chunks) // width, _Chunk._fields.index("sum_bytes")
        self._offsets = array("q", accumulate(self._chunks[own::width], initial=0))
        self._threads = max(min(sum(elements) // PER_THREAD, count), 1)
        self._worker, self._folder = _worker(), _folder() if self._offsets[-1] else 0
        self._task = 0, count, address_of(self._chunks), address_of(self._offsets)

    def run(self, addresses: array[int], workspace: int) -> None:
        sums = _ZERO * (self._offsets[-1] // 8)
        task = array("q", (*self._task, address_of(addresses), workspace, address_of(sums)))
        threads.run(self._worker, address_of(task), self._threads)
        if self._folder:
            threads.run(self._folder, address_of(task), 1)

    def __call__(self, table: Table) -> None:
        assert type(table.scalars) is HostWorkspace
        self.run(table.addresses, table.scalars.address)
