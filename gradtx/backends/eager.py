"""Scalar work as torch's own operations, on any device."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.table import FromHost, Homes, Routine, ScalarStore, Start, Table
from gradtx.core.tensors.device import Resident, moved
from gradtx.core.torch_private import copy_each
from gradtx.graph.nodes import Graph, Value, scalar_port
from gradtx.graph.replay import Replay


def replay(graph: Graph, device: torch.device) -> Routine:
    """A routine that runs a graph by torch, with any back end's scalars."""
    function = Replay(graph, device)
    inputs, outputs = [p.key for p in graph.inputs], [p.key for p in graph.outputs]

    def run(table: Table) -> None:
        scalars = table.scalars
        for key, value in zip(outputs, function([scalars[key] for key in inputs]), strict=True):
            scalars[key] = value

    return run


def storer(homes: Homes) -> Routine:
    """A routine that writes scalars to the state, by torch."""

    def run(table: Table) -> None:
        # torch's fast path takes one dtype at a time.
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for key, places in homes:
            value, own = table.scalars[key], [table.tensors[place] for place in places]
            targets, sources = by_dtype.setdefault(value.dtype, ([], []))
            targets += own
            sources += [value] if value.ndim == own[0].ndim else value.unbind()
        for targets, sources in by_dtype.values():
            copy_each(targets, sources)

    return run


class TensorStore(ScalarStore):
    """The scalars of one step, as tensors. None of them is ever overwritten."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[Any, Tensor] = {}
        self._from_host: FromHost | None = None

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, key: Any) -> Tensor:
        if key not in self._tensors:  # The host has it, and it goes to the device when needed.
            numbers = self._from_host and self._from_host(key)
            if numbers is None:
                raise KeyError(key)
            self._send(key, numbers)
        return self._tensors[key]

    def __setitem__(self, key: Hashable, value: Tensor) -> None:
        self._tensors[key] = value

    def put(self, key: Any, value: float | Sequence[float] | Tensor) -> None:
        if self._from_host is None or self._from_host(key) is None:
            self._send(key, value)

    def _send(self, key: Value, value: float | Sequence[float] | Tensor) -> None:
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=key.dtype, device="cpu").view(key.shape)
        self._tensors[key] = moved(value, self._device, key.dtype)

    def numbers(self, key: Hashable) -> Sequence[float] | None:
        if self._from_host is not None:
            return self._from_host(key)
        tensor = self._tensors[key]
        if not tensor.ndim:
            return [tensor.item()]
        return (tensor if tensor.ndim == 1 else tensor.flatten()).tolist()

    def copy(self, from_host: FromHost | None = None) -> TensorStore:
        other = TensorStore(self._device)
        other._tensors, other._from_host = dict(self._tensors), from_host
        return other


class TorchScalars:
    """A `ScalarBackend` that compiles nothing. Work such as `1 - beta` is not redone each step."""

    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._zeros: dict[Value, Resident] = {}
        self._steady: set[Value] = set()
        #: The part of each graph that depends on steady scalars alone.
        self._once: list[Routine] = []

    def declare(self, value: Value, start: Start) -> None:
        if start == "zeros":
            zeros = torch.zeros(value.shape, dtype=value.dtype, device="cpu")
            self._zeros[value] = Resident(zeros, self._device)
        elif start == "steady":
            self._steady.add(value)

    def routine(self, graph: Graph) -> tuple[Routine, None]:
        changing = graph.dependents([p.value for p in graph.inputs if p.value not in self._steady])
        read = [v for node in graph.nodes if node.results[0] in changing for v in node.reads]
        read += [port.value for port in graph.outputs]
        steady = {value: scalar_port(value) for value in read if value not in changing}
        self._steady.update(steady)
        self._once.append(replay(graph.sliced(list(steady.values())), self._device))
        outputs = [port for port in graph.outputs if port.value in changing]
        return replay(graph.sliced(outputs, steady), self._device), None

    def loader(self, homes: Homes) -> Routine:
        def run(table: Table) -> None:
            for value, places in homes:
                tensors = [table.tensors[place] for place in places]
                # A copy in either case, since the state is overwritten while scalars are in use.
                whole = tensors[0].ndim == len(value.shape)
                table.scalars[value] = tensors[0].clone() if whole else torch.stack(tensors)

        return run

    def storer(self, homes: Homes) -> Routine:
        return storer(homes)

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> TensorStore:
        store = TensorStore(self._device)
        store.update({key: zeros.get() for key, zeros in self._zeros.items()})
        for key, value in steady.items():
            store.put(key, value)
        table = Table([], array("q"), store)
        for routine in self._once:
            routine(table)
        return store
