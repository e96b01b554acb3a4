"""One launch that runs a pass over all its leaves, where they are.

Leaves are cut into chunks by their sizes alone. Each chunk's sums are stored apart, and the next
scalar work adds them in a fixed order, so no result depends on how the GPU schedules the chunks.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from itertools import chain, repeat
from typing import cast

import torch

from gradtx.backends.cells import Cells
from gradtx.backends.operations import lacks
from gradtx.backends.table import Job, ScalarEntry, Table
from gradtx.backends.triton import jit, kernel
from gradtx.backends.triton.instructions import Fold, folding
from gradtx.backends.triton.kernel import CHUNK, KernelBranch, KernelRow
from gradtx.backends.triton.vectors import MISSING
from gradtx.backends.triton.workspace import DeviceWorkspace, as_tensor
from gradtx.core.tensors.device import Resident
from gradtx.graph.nodes import Graph


class TritonKernels:
    """The kernels of one program's passes."""

    name = "triton"

    def __init__(self, layout: Cells, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self._texts: dict[Graph, str] = {}

    def lacks(self, graph: Graph) -> str | None:
        return lacks(graph, MISSING)

    def prepare(self, job: Job) -> Job:
        return job

    def launch(self, jobs: Sequence[Job]) -> _TritonLaunch:
        return _TritonLaunch(jobs, self)

    def branches(self, graphs: Sequence[Graph]) -> tuple[list[KernelBranch], dict[Graph, int]]:
        """A kernel's branches, and each graph's. Graphs that differ in floats alone share one."""
        alike: dict[str, list[KernelBranch]] = {}
        for graph in dict.fromkeys(graphs):
            cells = [
                self.layout.cells[port.key] for port in graph.inputs if port.access == "scalar"
            ]
            branch = KernelBranch(graph, tuple([cell.dtype for cell in cells]))
            if graph not in self._texts:
                self._texts[graph] = kernel.source([branch])
            alike.setdefault(self._texts[graph], []).append(branch)
        # In an order that does not depend on the model's.
        ordered = [alike[text] for text in sorted(alike)]
        places = {branch.graph: n for n, same in enumerate(ordered) for branch in same}
        return [same[0] for same in ordered], places

    def code(self, graphs: Sequence[Graph]) -> list[str]:
        return [kernel.source(self.branches(graphs)[0])]


class _TritonLaunch:
    def __init__(self, jobs: Sequence[Job], kernels: TritonKernels) -> None:
        branches, branch_of = kernels.branches([job.graph for job in jobs])
        self._kernel = jit.Kernel(kernel.source(branches), kernel.THREADS, kernels.device)
        starts = [range(0, math.prod(job.shape), CHUNK) for job in jobs]
        self._programs, self._partials = sum(map(len, starts)), 0

        head, rest, floats = array("q"), array("q"), {}
        for graph in branch_of:
            floats[graph] = 2 * self._programs + len(rest)
            rest.frombytes(array("d", kernel.floats_of(graph)).tobytes())
        folds: dict[bool, list[Fold]] = {}
        for job, chunks in zip(jobs, starts, strict=True):
            row = 2 * self._programs + len(rest)
            head.extend(chain.from_iterable(zip(repeat(row), chunks)))
            rest.extend(KernelRow(branch_of[job.graph], math.prod(job.shape), floats[job.graph]))
            for port, place in zip(job.graph.ports, job.places, strict=True):
                word = (
                    kernels.layout.offset(place) if isinstance(place, ScalarEntry) else place or 0
                )
                if port.access in ("sum", "max"):
                    fold = Fold(self._partials, len(chunks), word)
                    folds.setdefault(port.access == "max", []).append(fold)
                    word, self._partials = self._partials, self._partials + len(chunks)
                rest.append(word)
        self._table = Resident(as_tensor(head + rest), kernels.device)
        self._folding = folding(folds, kernels.device) if folds else None

    def __call__(self, table: Table) -> None:
        workspace = cast(DeviceWorkspace, table.scalars)
        memory = workspace.finished()
        partials = memory.new_empty(self._partials) if self._partials else memory
        self._kernel(self._programs, self._table.get(), workspace.inbox(), memory, partials)
        if self._folding is not None:
            workspace.defer(self._folding, table.addresses, partials)
