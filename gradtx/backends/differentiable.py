"""Work on elements as torch's own operations, out of place, which `grad` and `vmap` can follow."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.table import Job, Routine, ScalarEntry, Table
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.noise import positions
from gradtx.graph.nodes import Graph, Port
from gradtx.graph.replay import Replay


class DifferentiableKernels:
    """`Kernels` that put new tensors in the table, and take no address. All is on one device."""

    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._replay_of = functools.cache(lambda graph: Replay(graph, device))

    def lacks(self, graph: Graph) -> str | None:
        return None

    def prepare(self, job: Job) -> tuple[Job, Replay]:
        return job, self._replay_of(job.graph)

    def launch(self, jobs: Sequence[tuple[Job, Replay]]) -> Routine:
        return lambda table: _Launched(table, self._device).run(jobs)

    def code(self, jobs: Sequence[Job]) -> list[str]:
        return []


class _Launched:
    def __init__(self, table: Table, device: torch.device) -> None:
        self._table, self._device = table, device
        self._entries: dict[Hashable, Any] = {}
        self._totals: dict[Hashable, dict[int, Tensor]] = {}

    def _entry(self, port: Port, entry: ScalarEntry) -> Tensor:
        """A vector is converted and split once for all leaves."""
        if port.value not in self._entries:
            value = moved(self._table.scalars[entry.key], self._device, port.value.dtype)
            self._entries[port.value] = value.unbind() if value.ndim else value
        found = self._entries[port.value]
        return found[entry.place] if type(found) is tuple else found  # type: ignore[no-any-return]

    def _read(self, job: Job, port: Port, place: int | ScalarEntry | None) -> Tensor:
        if isinstance(place, int):
            return self._table.tensors[place]  # type: ignore[no-any-return]
        if place is None:
            return positions(torch.empty((), device=self._device).expand(job.shape))
        return self._entry(port, place)

    def run(self, jobs: Sequence[tuple[Job, Replay]]) -> None:
        tensors = self._table.tensors
        for job, replay in jobs:
            inputs, outputs, places = job.graph.inputs, job.graph.outputs, job.places
            results = replay([self._read(job, *pair) for pair in zip(inputs, places, strict=False)])
            for port, place, result in zip(outputs, places[len(inputs) :], results, strict=True):
                if isinstance(place, int):
                    tensors[place] = cast(result, port.value.dtype)
                elif place is not None and result.numel():
                    total = result.amax() if port.access == "max" else result.sum()
                    self._totals.setdefault(place.key, {})[place.place] = total
        for key, totals in self._totals.items():
            self._set_parts(key, totals)

    def _set_parts(self, key: Hashable, totals: dict[int, Tensor]) -> None:
        zeros = self._table.scalars[key]
        if len(totals) == len(zeros) and len({total.dtype for total in totals.values()}) == 1:
            parts = [totals[place] for place in range(len(zeros))]
        else:
            found = {k: moved(total, zeros.device, torch.float64) for k, total in totals.items()}
            parts = [found.get(place, zero) for place, zero in enumerate(zeros.unbind())]
        self._table.scalars[key] = moved(torch.stack(parts), zeros.device, torch.float64)
