"""One launch for each GPU runs a pass over all its leaves, where they are.

Leaves are cut into chunks by their sizes alone. Each chunk's sums are stored apart, and the next
scalar work adds them in a fixed order, so no result depends on how the GPU schedules the chunks.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import NamedTuple, cast

import torch
from torch import Tensor

from gradtx.backends.cells import Cells
from gradtx.backends.operations import lacks
from gradtx.backends.table import Job, ScalarEntry, Table
from gradtx.backends.triton import jit, kernel, totals
from gradtx.backends.triton.instructions import Fold, folding
from gradtx.backends.triton.kernel import CHUNK, KernelBranch, KernelRow, SummingBranch, SummingRow
from gradtx.backends.triton.source import LANES
from gradtx.backends.triton.totals import Summing
from gradtx.backends.triton.workspace import DeviceWorkspace, as_tensor
from gradtx.backends.walks import Walk, walks_of
from gradtx.core.tensors.device import Resident, moved
from gradtx.graph.nodes import Graph


class _PreparedJob(NamedTuple):
    job: Job
    branch: KernelBranch
    #: Those of its row that follow the ports'.
    words: list[int]
    summing: Summing | None

    @property
    def starts(self) -> range:
        """The second word of each of its programs."""
        if self.summing is None:
            return range(0, math.prod(self.job.shape), CHUNK)
        return range(self.summing.tiles * self.summing.slices)


def _words_of(walks: Iterable[Walk]) -> list[int]:
    return [word for walk in walks for axis in walk for word in axis]


class TritonKernels:
    """The kernels of one program's passes."""

    name = "triton"

    def __init__(self, layout: Cells, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self._texts: dict[KernelBranch, str] = {}

    def lacks(self, graph: Graph) -> str | None:
        return lacks(graph)

    def prepare(self, job: Job) -> list[_PreparedJob]:
        return list(map(self._prepared, totals.by_axes(job)))

    def _prepared(self, job: Job) -> _PreparedJob:
        cells = [self.layout.cells[p.key] for p in job.graph.inputs if p.access == "scalar"]
        walks = {n: walk for n, walk in walks_of(job).items() if n not in job.totals}
        words, summing, form = _words_of(walks.values()), None, None
        if job.totals:
            summing = totals.summing_of(job)
            own = summing.by_total, summing.by_term, summing.to_memory
            form = SummingBranch(summing.tile, tuple(map(len, own)), tuple(job.totals.values()))
            words += SummingRow(summing.totals, summing.terms, summing.tiles, summing.slices)
            words += _words_of(own)
        ranks = tuple([(n, len(walk)) for n, walk in walks.items()])
        branch = KernelBranch(job.graph, tuple([cell.dtype for cell in cells]), ranks, form)
        return _PreparedJob(job, branch, words, summing)

    def launch(self, jobs: Sequence[list[_PreparedJob]]) -> _TritonPass:
        return _TritonPass(list(chain.from_iterable(jobs)), self)

    def branches(
        self, jobs: Iterable[_PreparedJob]
    ) -> tuple[list[KernelBranch], dict[KernelBranch, int]]:
        """A kernel's branches, and each job's. Graphs that differ in floats alone share one."""
        alike: dict[str, list[KernelBranch]] = {}
        for branch in dict.fromkeys([job.branch for job in jobs]):
            if branch not in self._texts:
                self._texts[branch] = kernel.source([branch])
            alike.setdefault(self._texts[branch], []).append(branch)
        # In an order that does not depend on the model's.
        ordered = [alike[text] for text in sorted(alike)]
        places = {branch: n for n, same in enumerate(ordered) for branch in same}
        return [same[0] for same in ordered], places

    def code(self, jobs: Sequence[Job]) -> list[str]:
        prepared = chain.from_iterable(map(self.prepare, jobs))
        return [kernel.source(self.branches(prepared)[0])]


class _TritonPass:
    """A further GPU gets a copy of the workspace, and its partial sums are brought back."""

    def __init__(self, jobs: Sequence[_PreparedJob], kernels: TritonKernels) -> None:
        self._home = kernels.device
        by_device: dict[torch.device, list[_PreparedJob]] = {}
        for one in jobs:
            by_device.setdefault(one.job.device or self._home, []).append(one)
        self._launches = [_Launch(own, kernels, device) for device, own in by_device.items()]
        folds: dict[bool, list[Fold]] = {}
        start = 0
        for launch in self._launches:
            for by_max, fold in launch.folds:
                folds.setdefault(by_max, []).append(fold._replace(first=start + fold.first))
            start += launch.partials if launch.folds else 0
        self._folding = folding(folds, self._home) if folds else None

    def __call__(self, table: Table) -> None:
        workspace = cast(DeviceWorkspace, table.scalars)
        memory = workspace.finished()
        # All copies out come first, and all copies back last, or one GPU would wait for another.
        copies = [moved(memory, launch.device) for launch in self._launches]
        results = [
            (launch, launch(workspace.inbox(launch.device), copy))
            for launch, copy in zip(self._launches, copies, strict=True)
        ]
        if self._folding is not None:
            parts = [moved(partials, self._home) for launch, partials in results if launch.folds]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            workspace.defer(self._folding, table.addresses, joined)


class _Launch:
    """A pass's jobs on one device."""

    def __init__(
        self, jobs: Sequence[_PreparedJob], kernels: TritonKernels, device: torch.device
    ) -> None:
        branches, branch_of = kernels.branches(jobs)
        self._kernel = jit.Kernel(kernel.source(branches), kernel.threads_for(branches), device)
        self.device = device
        self._programs, self.partials = sum([len(job.starts) for job in jobs]), 0
        #: Each comes after whether it is by the maximum.
        self.folds: list[tuple[bool, Fold]] = []
        self._slices = array("q")

        head, rest, floats = array("q"), array("q"), {}
        for branch in branch_of:
            floats[branch] = 2 * self._programs + len(rest)
            rest.frombytes(array("d", kernel.floats_of(branch.graph)).tobytes())
        for one in jobs:
            row = 2 * self._programs + len(rest)
            head.extend(chain.from_iterable(zip(repeat(row), one.starts)))
            size = math.prod(one.job.shape)
            rest.extend(KernelRow(branch_of[one.branch], size, floats[one.branch]))
            rest.extend(self._port_words(one, kernels.layout) + one.words)
            rest.extend([self._partial_totals(one, n) for n in one.job.totals])
        self._table = Resident(as_tensor(head + rest), device)
        if self._slices:
            self._second = jit.Kernel(totals.source_of_second_launch(), totals.THREADS, device)
            self._second_table = Resident(as_tensor(self._slices), device)

    def _port_words(self, one: _PreparedJob, layout: Cells) -> list[int]:
        words = []
        for port, place in zip(one.job.graph.ports, one.job.places, strict=True):
            word = layout.offset(place) if isinstance(place, ScalarEntry) else place or 0
            if port.access in ("sum", "max"):
                fold = Fold(self.partials, len(one.starts), word)
                self.folds.append((port.access == "max", fold))
                word, self.partials = self.partials, self.partials + len(one.starts)
            words.append(word)
        return words

    def _partial_totals(self, one: _PreparedJob, n: int) -> int:
        """Make room for those of a port, if it has several slices. Returns where they start."""
        start, summing = self.partials, cast(Summing, one.summing)
        if summing.slices > 1:
            place, by_max = (
                cast(int, one.job.places[n]),
                one.job.graph.ports[n].access == "max along",
            )
            for first in range(0, summing.totals, LANES):
                row = totals.Slices(start, place, by_max, summing.slices, summing.totals, first)
                self._slices.extend(row)
            self.partials += summing.slices * summing.totals
        return start

    def __call__(self, inbox: Tensor, workspace: Tensor) -> Tensor:
        """Returns the partial sums."""
        partials = workspace.new_empty(self.partials) if self.partials else workspace
        self._kernel(self._programs, self._table.get(), inbox, workspace, partials)
        if self._slices:
            programs = len(self._slices) // len(totals.Slices._fields)
            self._second(programs, self._second_table.get(), inbox, partials)
        return partials
