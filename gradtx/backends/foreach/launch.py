"""A pass by torch's operations: reads each batch from the table, runs its tape, and writes back."""

from __future__ import annotations

import math
from array import array
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gradtx.backends.foreach.batches import Batch, batches
from gradtx.backends.foreach.schedule import Schedule
from gradtx.backends.foreach.values import Elements, Evaluation, Held, Numbers
from gradtx.backends.table import Job, Table
from gradtx.core.device import Resident, has_float64, moved
from gradtx.core.form import cast
from gradtx.core.tape import Port, Tape
from gradtx.core.torch_private import copy_each, foreach

#: The most elements in a batch on the CPU, whose temporaries then stay in cache.
CPU_BATCH = 1 << 18
#: About the most bytes of temporaries on other devices, where each batch costs launches.
DEVICE_BYTES = 1 << 30


class _Statistic:
    """How the totals of pieces come to one for each leaf: in their order, in float64."""

    def __init__(self, port: Port, leaves: Sequence[int], home: torch.device) -> None:
        self._key, self._by_max, self._home = port.key, port.span == "max", home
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


class Launch:
    """Some jobs on one device, for any table that has their tensors, and scalars on `home`."""

    def __init__(self, jobs: Sequence[Job], device: torch.device, home: torch.device) -> None:
        self._device = device
        self._widest = torch.float64 if has_float64(device) else torch.float32
        by_tape: dict[Tape, list[Job]] = {}
        for job in jobs:
            by_tape.setdefault(job.tape, []).append(job)
        self._work: list[tuple[Schedule, Batch]] = []
        summed: dict[Hashable, tuple[Port, list[int]]] = {}
        for tape, alike in by_tape.items():
            schedule, most = Schedule(tape), CPU_BATCH
            if device.type != "cpu":
                most = DEVICE_BYTES // max(schedule.bytes_per_element(), 4)
            for batch in batches(alike, device, most):
                self._work.append((schedule, batch))
                for port, places in zip(tape.ports, batch.places, strict=True):
                    if port.span in ("sum", "max"):
                        summed.setdefault(port.key, (port, []))[1].extend(places)
        self._statistics = {key: _Statistic(*summed[key], home) for key in summed}
        self._constants = {
            value: Numbers(tensor.item(), value.dtype)
            for tape in by_tape
            for value, tensor in tape.constants.items()
        }

    def __call__(self, table: Table) -> None:
        scalars: dict[Hashable, Numbers | Tensor] = {}
        totals: dict[Hashable, list[Tensor]] = {key: [] for key in self._statistics}
        for schedule, batch in self._work:
            tape, evaluation = schedule.tape, Evaluation(batch)
            values = evaluation.values
            values.update(self._constants)
            for value, tensor in tape.captured.items():
                values[value] = moved(tensor, self._device)
            for n, port in enumerate(tape.inputs):
                if port.span != "scalar":
                    values[port.value] = _read(table, batch, port, n)
                    continue
                if (typed := (port.key, port.value.dtype)) not in scalars:
                    scalars[typed] = self._scalar(table, port)
                values[port.value] = _entries(scalars[typed], batch, n)
            for operation in schedule.operations:
                evaluation.run(operation)
            for n, (key, value, span) in enumerate(tape.outputs, len(tape.inputs)):
                if span == "block":
                    blocks = batch.to_blocks(evaluation.flat(values[value]))
                    copy_each(batch.blocks(table.tensors, n), blocks)
                elif span == "element" and key not in schedule.placed:
                    copy_each(batch.parts(table.tensors, n), evaluation.parts(values[value]))
                elif span != "element":
                    terms = values[value]
                    if not value.dtype.is_floating_point:
                        terms = Elements(flat=cast(evaluation.flat(terms), self._widest))
                    signed = value not in schedule.sizes
                    totals[key] += self._totals(evaluation.parts(terms), span == "max", signed)
        for key, statistic in self._statistics.items():
            statistic.add(table, totals[key])

    def _scalar(self, table: Table, port: Port) -> Numbers | Tensor:
        """A scalar for all its stage's leaves, in the dtype in which the tape takes it."""
        numbers, dtype = table.scalars.numbers(port.key), port.value.dtype
        if numbers is None:
            return moved(table.scalars[port.key], self._device, dtype)
        if dtype.is_floating_point:  # torch refuses a number that a float32 cannot hold.
            numbers = array("f" if dtype is torch.float32 else "d", numbers)
        return Numbers.of(numbers, dtype)

    def _totals(self, terms: list[Tensor], by_max: bool, signed: bool) -> Sequence[Tensor]:
        if len(terms) == 1:
            return [terms[0].amax() if by_max else terms[0].sum()]
        if by_max:  # Only norms take maxima, so no term is negative.
            return foreach("norm")(terms, math.inf)

        def sizes(terms: Sequence[Tensor]) -> Sequence[Tensor]:
            return foreach("norm")(terms, 1, dtype=self._widest)

        if not signed:
            return sizes(terms)
        # torch has no multi-tensor sum.
        above, below = (sizes(foreach(side)(terms, 0.0)) for side in ("clamp_min", "clamp_max"))
        return foreach("sub")(above, below)


def _entries(scalar: Numbers | Tensor, batch: Batch, port: int) -> Held:
    if isinstance(scalar, Tensor):
        return batch.entries(scalar, port) if scalar.ndim else scalar
    if isinstance(scalar.values, list):
        return Numbers.of([scalar.values[place] for place in batch.places[port]], scalar.dtype)
    return scalar


def _read(table: Table, batch: Batch, port: Port, n: int) -> Held:
    if port.span == "element":
        return Elements(batch.parts(table.tensors, n))
    if port.span == "position":
        return Elements(flat=batch.positions())
    if port.span == "block":
        return Elements(flat=batch.from_blocks(batch.blocks(table.tensors, n)))
    repeated = [table.tensors[place].as_strided((), ()) for place in batch.places[n]]
    return torch.stack(repeated) if repeated[1:] else repeated[0]
