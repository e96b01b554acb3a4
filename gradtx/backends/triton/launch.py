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

from gradtx.backends.cells import Layout
from gradtx.backends.operations import lacks
from gradtx.backends.table import Entry, Job, Table
from gradtx.backends.triton import jit, kernel
from gradtx.backends.triton.instructions import Fold, folding
from gradtx.backends.triton.kernel import CHUNK, Branch, Row
from gradtx.backends.triton.vectors import MISSING
from gradtx.backends.triton.workspace import Workspace, as_tensor
from gradtx.core.tensors.device import Resident
from gradtx.graph.nodes import Tape


class Kernels:
    """The kernels of one program's passes."""

    name = "triton"

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device

    def lacks(self, tape: Tape) -> str | None:
        return lacks(tape, MISSING)

    def launch(self, jobs: Sequence[Job]) -> Launch:
        return Launch(jobs, self)

    def branches(self, tapes: Sequence[Tape]) -> tuple[list[Branch], dict[Tape, int]]:
        """A kernel's branches, and each tape's. Tapes that differ in floats alone share one."""
        alike: dict[str, list[Branch]] = {}
        for tape in dict.fromkeys(tapes):
            cells = [self.layout.cells[port.key] for port in tape.inputs if port.span == "scalar"]
            branch = Branch(tape, tuple([cell.dtype for cell in cells]))
            alike.setdefault(kernel.source([branch]), []).append(branch)
        # In an order that does not depend on the model's.
        ordered = [alike[text] for text in sorted(alike)]
        places = {branch.tape: n for n, same in enumerate(ordered) for branch in same}
        return [same[0] for same in ordered], places

    def code(self, tapes: Sequence[Tape]) -> list[str]:
        return [kernel.source(self.branches(tapes)[0])]


class Launch:
    def __init__(self, jobs: Sequence[Job], kernels: Kernels) -> None:
        branches, branch_of = kernels.branches([job.tape for job in jobs])
        self._kernel = jit.Kernel(kernel.source(branches), kernel.THREADS, kernels.device)
        starts = [range(0, math.prod(job.shape), CHUNK) for job in jobs]
        self._programs, self._partials = sum(map(len, starts)), 0

        head, rest, floats = array("q"), array("q"), {}
        for tape in branch_of:
            floats[tape] = 2 * self._programs + len(rest)
            rest.frombytes(array("d", kernel.floats_of(tape)).tobytes())
        folds: dict[bool, list[Fold]] = {}
        for job, chunks in zip(jobs, starts, strict=True):
            row = 2 * self._programs + len(rest)
            head.extend(chain.from_iterable(zip(repeat(row), chunks)))
            rest.extend(Row(branch_of[job.tape], math.prod(job.shape), floats[job.tape]))
            for port, place in zip(job.tape.ports, job.places, strict=True):
                word = kernels.layout.offset(place) if isinstance(place, Entry) else place or 0
                if port.span in ("sum", "max"):
                    fold = Fold(self._partials, len(chunks), word)
                    folds.setdefault(port.span == "max", []).append(fold)
                    word, self._partials = self._partials, self._partials + len(chunks)
                rest.append(word)
        self._table = Resident(as_tensor(head + rest), kernels.device)
        self._folding = folding(folds, kernels.device) if folds else None

    def __call__(self, table: Table) -> None:
        workspace = cast(Workspace, table.scalars)
        memory = workspace.finished()
        partials = memory.new_empty(self._partials) if self._partials else memory
        self._kernel(self._programs, self._table.get(), workspace.inbox(), memory, partials)
        if self._folding is not None:
            workspace.defer(self._folding, table.addresses, partials)
