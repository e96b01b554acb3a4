"""A graph: the tensor operations of a pure function, in an order in which they can run."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.cache import cached_property


class Kind(enum.IntEnum):
    """What a value has a number for. A result has the greatest kind among its operands."""

    SCALAR = 0
    PER_LEAF = 1
    #: It has a leaf's axes, but some with length 1, as a sum along those has.
    REDUCED = 2
    ELEMENT = 3


@dataclass(eq=False, slots=True)  # It never changes, but a frozen one is slow to make.
class Value:
    """A tensor in a graph. Only a scalar's `shape` is its true one."""

    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    kind: Kind

    @property
    def is_scalar(self) -> bool:
        return self.kind < Kind.REDUCED

    def __repr__(self) -> str:
        return f"v{self.number}"


class Node(NamedTuple):
    """One operation, with `Value`s in place of tensors."""

    #: ATen's name for it, or gradtx's for one of its own.
    name: str
    op: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Value, ...]
    reads: tuple[Value, ...]

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{', '.join(map(repr, self.results))} = {self.name}({', '.join(parts)})"


#: How a graph's input or output lies in memory.
Access: TypeAlias = Literal[
    "element",  # A tensor of the leaf's shape.
    "repeated",  # The same, but all its elements are one number in memory.
    "block",  # A vector with one number for each block of `storage.BLOCK` elements.
    "scalar",  # One of the step's scalars.
    "position",  # Each element's index in row-major order, which takes no memory.
    "sum",  # A scalar that is the sum of the elements, in float64.
    "max",  # Or their maximum, and 0 at least.
    "sum along",  # A tensor to which the sums along some axes are added.
    "max along",  # Likewise for maxima.
]
ALONG_AXES = "sum along", "max along"


class Port(NamedTuple):
    """An input or output of a graph. An output with an input's key overwrites it."""

    key: Hashable
    value: Value
    access: Access


def scalar_port(value: Value) -> Port:
    """A step keeps each scalar under its value."""
    return Port(value, value, "scalar")


def filled(argument: Any, values: Mapping[Value, Any]) -> Any:
    """An argument of a node, with what `values` has for each `Value` in it."""
    if type(argument) is Value:
        return values[argument]
    if type(argument) in (list, tuple):
        return [filled(item, values) for item in argument]
    return argument


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[Value, Tensor]

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    @cached_property
    def _places(self) -> dict[Value, int]:
        return {value: n for n, node in enumerate(self.nodes) for value in node.results}

    @cached_property
    def _input_ports(self) -> dict[Value, Port]:
        return {port.value: port for port in self.inputs}

    def producer(self, value: Value) -> Node | None:
        """The node that computes a value, unless that is an input or a constant."""
        return self.nodes[self._places[value]] if value in self._places else None

    def dependents(self, sources: Iterable[Value]) -> set[Value]:
        """Some values, and all that are computed from them."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(node.results)
        return found

    def sliced(self, outputs: Sequence[Port], given: Mapping[Value, Port] | None = None) -> Graph:
        """Only what some outputs depend on. What is `given` becomes an input."""
        inputs, constants, places = [], {}, set()
        seen, waiting = set(), [port.value for port in outputs]
        while waiting:
            value = waiting.pop()
            if value in seen:
                continue
            seen.add(value)
            if given and value in given:
                inputs.append(given[value])
            elif value in self._input_ports:
                inputs.append(self._input_ports[value])
            elif value in self.constants:
                constants[value] = self.constants[value]
            else:
                places.add(self._places[value])
                waiting += self.nodes[self._places[value]].reads
        inputs.sort(key=lambda port: port.value.number)
        nodes = tuple([self.nodes[n] for n in sorted(places)])
        return Graph(tuple(inputs), tuple(outputs), nodes, constants)

    def __repr__(self) -> str:
        return "\n".join(
            [
                *(f"{port.value} = read {port.key}" for port in self.inputs),
                *(f"{value} = {tensor.tolist()}" for value, tensor in self.constants.items()),
                *map(repr, self.nodes),
                *(f"write {port.key} = {port.value}" for port in self.outputs),
            ]
        )
