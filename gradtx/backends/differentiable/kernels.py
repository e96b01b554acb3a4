"""A pass's jobs as a pure call, on the tensors of a step's table."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import repeat

import torch
from torch import Tensor

from gradtx.backends.differentiable.calls import (
    LeafLoop,
    PureCall,
    Sharing,
    TensorForm,
    Use,
    takes_maxima,
)
from gradtx.backends.differentiable.function import evaluate
from gradtx.backends.table import Job, Routine, ScalarEntry, Table
from gradtx.core.tensors.device import moved
from gradtx.graph.nodes import Graph, Port, Value


class DifferentiableKernels:
    """`Kernels` that put new tensors in the table, and take no address. All is on one device."""

    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def lacks(self, graph: Graph) -> str | None:
        return None

    def prepare(self, job: Job) -> Job:
        return job

    def launch(self, jobs: Sequence[Job]) -> Routine:
        return _PureLaunch(jobs, self._device)

    def code(self, jobs: Sequence[Job]) -> list[str]:
        return []


class _Operands:
    """A call's inputs, or its outputs."""

    def __init__(self) -> None:
        self.forms: list[TensorForm] = []
        #: For each: its place in the table, or else the first port that has it as a scalar.
        self.homes: list[int | Port] = []
        self._numbers: dict[Hashable, int] = {}

    def _number(self, key: Hashable, home: int | Port, form: TensorForm) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.forms)
            self.forms.append(form)
            self.homes.append(home)
        return self._numbers[key]

    def use(self, job: Job, n: int) -> Use:
        port, place, strided = job.graph.ports[n], job.places[n], job.strided[n]
        dtype, ones = job.totals.get(n, port.value.dtype), (1,) * len(job.shape)
        if place is None:
            return Use(None, job.shape)
        if isinstance(place, ScalarEntry):
            assert isinstance(port.key, Value)
            dtype = dtype if port.access == "scalar" else port.key.dtype
            sharing: Sharing = "entries" if port.key.shape else "shared"
            form = TensorForm(port.key.shape, dtype, sharing)
            key = port.value if port.access == "scalar" else port.key
            return Use(self._number(key, port, form), ones, place.place if form.shape else None)
        shape = ones if port.access == "repeated" else strided.shape if strided else job.shape
        return Use(self._number(place, place, TensorForm(shape, dtype)), shape)


class _PureLaunch:
    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        inputs, outputs, loops = _Operands(), _Operands(), []
        for job in jobs:
            count, ports = len(job.graph.inputs), range(len(job.graph.ports))
            uses = [(inputs if n < count else outputs).use(job, n) for n in ports]
            loops.append(LeafLoop(job.graph, job.shape, tuple(uses)))
        self._call, self._device = PureCall(loops, inputs.forms, outputs.forms), device
        self._inputs, self._outputs = inputs.homes, outputs.homes

    def _input(self, table: Table, home: int | Port, form: TensorForm) -> Tensor:
        if not isinstance(home, int):
            return moved(table.scalars[home.key], self._device, form.dtype)
        tensor: Tensor = table.tensors[home]
        # A slot that is a vector along one of its leaf's axes lacks the others.
        return tensor if tensor.ndim == len(form.shape) else tensor.reshape(form.shape)

    def __call__(self, table: Table) -> None:
        tensors, _, scalars = table
        inputs = list(map(self._input, repeat(table), self._inputs, self._call.inputs))
        results = evaluate(self._call, inputs, self._device)
        for home, result in zip(self._outputs, results, strict=True):
            if isinstance(home, int):
                tensors[home] = result
            else:
                before = scalars[home.key]
                scalars[home.key] = (
                    result.clamp(min=before) if takes_maxima(home) else result + before
                )
