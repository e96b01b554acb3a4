"""A pass by torch's operations: reads each batch from the table, runs its graph, and writes it."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.foreach.batches import Batch, batches
from gradtx.backends.foreach.schedule import ForeachPlan
from gradtx.backends.foreach.values import BatchEvaluation, BatchValue, Elements, HostScalar
from gradtx.backends.table import Job, Routine, Table
from gradtx.core.tensors.device import Resident, has_float64, moved
from gradtx.core.tensors.form import cast, is_wrapper, unwrapped
from gradtx.core.torch_private import copy_each, foreach
from gradtx.graph.nodes import ALONG_AXES, Graph, Port, Value

#: The most elements in a batch on the CPU, whose temporaries then stay in cache.
CPU_BATCH = 1 << 18
#: About the most bytes of temporaries on other devices, where each batch costs launches.
DEVICE_BYTES = 500 << 20
#: With more elements than this, `sum` on the CPU is much faster than a multi-tensor norm.
_SUMMED_ALONE = 1 << 12


class _Totals:
    """How the totals of pieces come to one for each leaf: in their order, in float64."""

    def __init__(self, port: Port, leaves: Sequence[int], home: torch.device) -> None:
        self._key, self._by_max, self._home = port.key, port.access == "max", home
        pieces: list[list[int]] = [[] for _ in range(max(leaves) + 1)]
        for n, leaf in enumerate(leaves):
            pieces[leaf].append(n)
        width = max(map(len, pieces))
        index = [[*own, *[len(leaves)] * (width - len(own))] for own in pieces]
        #: None if the pieces are just the leaves, in their order.
        self._index: Resident | None = None
        if list(leaves) != list(range(len(leaves))):
            self._index = Resident(torch.tensor(index, device="cpu"), home)

    def add(self, table: Table, totals: list[Tensor]) -> None:
        found = moved(torch.stack(totals), self._home, torch.float64)
        if self._index is not None:
            found = torch.nn.functional.pad(found, (0, 1))[self._index.get()]
            found = found.amax(1) if self._by_max else found.sum(1)
        so_far = table.scalars[self._key]
        if len(found) < len(so_far):
            found = torch.nn.functional.pad(found, (0, len(so_far) - len(found)))
        table.scalars[self._key] = so_far.maximum(found) if self._by_max else so_far + found


class Foreach:
    """Runs the jobs of one program, whose scalars are on `home`, but for those `on_host`."""

    def __init__(self, home: torch.device, on_host: Collection[Hashable]) -> None:
        self.home, self.on_host = home, on_host
        self.schedule_of = functools.cache(ForeachPlan)

    def launch(self, jobs: Sequence[Job], device: torch.device) -> Routine:
        """Some jobs on one device, for any table that has their tensors."""
        return _ForeachLaunch(jobs, device, self)


class _ForeachLaunch:
    def __init__(self, jobs: Sequence[Job], device: torch.device, backend: Foreach) -> None:
        self._device = device
        self._widest = torch.float64 if has_float64(device) else torch.float32
        by_graph: dict[Graph, list[Job]] = {}
        for job in jobs:
            by_graph.setdefault(job.graph, []).append(job)
        self._work: list[tuple[ForeachPlan, list[Batch]]] = []
        summed: dict[Hashable, tuple[Port, list[int]]] = {}
        for graph, alike in by_graph.items():
            schedule, most = backend.schedule_of(graph, device.type == "cpu"), CPU_BATCH
            if device.type != "cpu":
                most = DEVICE_BYTES // max(schedule.bytes_per_element(backend.on_host), 4)
            self._work.append((schedule, list(batches(alike, device, most))))
            for batch in self._work[-1][1]:
                for port, places in zip(graph.ports, batch.places, strict=True):
                    if port.access in ("sum", "max"):
                        summed.setdefault(port.key, (port, []))[1].extend(places)
        self._statistics = {key: _Totals(*summed[key], backend.home) for key in summed}

    def __call__(self, table: Table) -> None:
        totals: dict[Hashable, list[Tensor]] = {key: [] for key in self._statistics}
        scalars: dict[Hashable, HostScalar | Tensor] = {}
        for schedule, own in self._work:
            graph = schedule.graph
            shared: dict[Value, BatchValue] = {
                v: HostScalar([n], v.dtype) for v, n in schedule.constants
            }
            varying: list[tuple[int, Port]] = []
            for n, port in enumerate(graph.inputs):
                if port.access == "scalar":
                    if (typed := (port.key, port.value.dtype)) not in scalars:
                        scalars[typed] = self._scalar(table, port)
                    shared[port.value] = scalars[typed]
                if port.access != "scalar" or _differs_by_leaf(shared[port.value]):
                    varying.append((n, port))
            for job, run in groupby(own, _job_without_order):
                with nullcontext() if job is None else _without_wrappers(table, job):
                    for batch in run:
                        values = dict(shared)  # Only it holds what is read, so each can be freed.
                        for n, port in varying:
                            values[port.value] = _read(table, batch, port, n, shared)
                        self._run(schedule, batch, values, table, totals)
        for key, statistic in self._statistics.items():
            statistic.add(table, totals[key])

    def _run(
        self,
        schedule: ForeachPlan,
        batch: Batch,
        values: dict[Value, BatchValue],
        table: Table,
        totals: dict[Hashable, list[Tensor]],
    ) -> None:
        graph, evaluation = schedule.graph, BatchEvaluation(batch, values)
        for value in schedule.joined:
            evaluation.join(values[value])
        for operation in schedule.operations:
            evaluation.run(operation)
        for n, (key, value, access) in enumerate(graph.outputs, len(graph.inputs)):
            result = values[value]
            if access == "block":
                copy_each(batch.blocks(table.tensors, n), batch.to_blocks(evaluation.flat(result)))
            elif access in ALONG_AXES:
                batch.add_totals(table.tensors, n, evaluation.flat(result), access == "max along")
            elif key in schedule.norms:
                totals[key] += self._by_norms(evaluation.parts(result), schedule.norms[key])
            elif access != "element":
                if not value.dtype.is_floating_point:
                    result = Elements(flat=cast(evaluation.flat(result), self._widest))
                signed = value not in schedule.sizes
                totals[key] += self._totals(evaluation.parts(result), access == "max", signed)
            elif key not in schedule.placed:
                copy_each(batch.parts(table.tensors, n), evaluation.parts(result))

    def _scalar(self, table: Table, port: Port) -> HostScalar | Tensor:
        """A scalar for all its stage's leaves, in the dtype in which the graph takes it."""
        numbers, dtype = table.scalars.numbers(port.key), port.value.dtype
        if numbers is None:
            return moved(table.scalars[port.key], self._device, dtype)
        if dtype.is_floating_point:  # torch refuses a number that a float32 cannot hold.
            numbers = array("f" if dtype is torch.float32 else "d", numbers)
        return HostScalar(numbers, dtype)

    def _by_norms(self, parts: list[Tensor], order: float) -> Sequence[Tensor]:
        """For each tensor, the sum of its squares or sizes, or its largest size."""
        if order == math.inf:
            return foreach("norm")(parts, order)
        norms = foreach("norm")(parts, order, dtype=self._widest)
        return foreach("mul")(norms, norms) if order == 2 else norms

    def _totals(self, terms: list[Tensor], by_max: bool, signed: bool) -> Sequence[Tensor]:
        """The sum or maximum of each tensor."""
        alone = [len(terms) == 1 or (t.is_cpu and t.numel() > _SUMMED_ALONE) for t in terms]
        rest = [t for t, large in zip(terms, alone, strict=True) if not large]
        together = iter(self._together(rest, by_max, signed) if rest else ())
        total = torch.amax if by_max else torch.sum
        return [
            total(t) if large else next(together) for t, large in zip(terms, alone, strict=True)
        ]

    def _together(self, terms: list[Tensor], by_max: bool, signed: bool) -> Sequence[Tensor]:
        if by_max:  # Only norms take maxima, so no term is negative.
            return foreach("norm")(terms, math.inf)

        def sizes(terms: Sequence[Tensor]) -> Sequence[Tensor]:
            return foreach("norm")(terms, 1, dtype=self._widest)

        if not signed:
            return sizes(terms)
        # torch has no multi-tensor sum.
        above, below = (sizes(foreach(side)(terms, 0.0)) for side in ("clamp_min", "clamp_max"))
        return foreach("sub")(above, below)


def _job_without_order(batch: Batch) -> Job | None:
    """Only such a job can have wrappers, and its batches are its own."""
    job = batch.pieces[0].job
    return job if job.axes is None else None


@contextmanager
def _without_wrappers(table: Table, job: Job) -> Iterator[None]:
    """In this block the table has copies for a job's wrappers. Then those get its results."""
    tensors, places = table.tensors, [place for place in job.places if isinstance(place, int)]
    wrappers = {place: tensors[place] for place in places if is_wrapper(tensors[place])}
    for place, wrapper in wrappers.items():
        tensors[place] = unwrapped(wrapper)
    yield
    for place, wrapper in wrappers.items():
        if place in job.places[len(job.graph.inputs) :]:
            wrapper.copy_(tensors[place])
        tensors[place] = wrapper


def _differs_by_leaf(scalar: BatchValue) -> bool:
    if isinstance(scalar, HostScalar):
        return isinstance(scalar.values, list)
    return isinstance(scalar, Tensor) and scalar.ndim > 0


def _read(
    table: Table, batch: Batch, port: Port, n: int, scalars: Mapping[Value, BatchValue]
) -> BatchValue:
    """A batch's part of the port at place `n`."""
    if port.access == "element" and batch.is_repeated(n):
        return Elements(flat=batch.repeated(table.tensors, n))
    if port.access == "element":
        return Elements(batch.parts(table.tensors, n))
    if port.access == "scalar":
        scalar: Any = scalars[port.value]
        if isinstance(scalar, Tensor):
            return batch.entries(scalar, n)
        return HostScalar([scalar.values[place] for place in batch.places[n]], scalar.dtype)
    if port.access == "position":
        return Elements(flat=batch.positions())
    if port.access == "block":
        return Elements(flat=batch.from_blocks(batch.blocks(table.tensors, n)))
    repeated = [table.tensors[place].as_strided((), ()) for place in batch.places[n]]
    return torch.stack(repeated) if repeated[1:] else repeated[0]
