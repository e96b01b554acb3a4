"""What a back end is given: the tensors of one step, and jobs that say which a graph runs on."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from gradtx.graph.nodes import Graph, Value

#: Gives a scalar's elements if the host has them, and else None.
FromHost: TypeAlias = "Callable[[Any], Sequence[float] | None]"


class ScalarStore(MutableMapping[Any, Tensor]):
    """The scalars of one step, each under its value in the graph."""

    @abstractmethod
    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        """Set a scalar, before any work, from a tensor or from its elements."""

    @abstractmethod
    def numbers(self, key: Hashable) -> Sequence[float] | None:
        """A scalar's elements, if the host has them without a wait."""

    @abstractmethod
    def copy(self, from_host: FromHost | None = None) -> ScalarStore:
        """The scalars for a step. Those that are not on the host come with `from_host`."""

    def flush(self) -> None:
        """Start the work that has been put off, if the back end puts any off."""

    def compile_store(self) -> None:
        """Compile what the storer would run if it were called next."""

    def __delitem__(self, key: Hashable) -> None:
        raise TypeError("a program's scalars are fixed")


class Table(NamedTuple):
    """The tensors of one step, real and local. Everything refers to one by its place here."""

    tensors: list[Any]
    #: The address of each that is plain memory.
    addresses: array[int]
    scalars: ScalarStore


class ScalarEntry(NamedTuple):
    """One number among the scalars. A 0-d scalar answers for any place."""

    key: Hashable
    place: int


#: With more elements than this, new tensors would leave the cache before they are read.
CACHED = 1 << 22


def dense_strides(shape: Sequence[int], axes: Sequence[int] | None = None) -> tuple[int, ...]:
    """Given the axes from the outermost in memory to the innermost; by default, in row-major."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if axes is None else axes):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def dtype_of_totals(dtype: torch.dtype, terms: int) -> torch.dtype:
    """Many terms are added up in float64. Few are not, since their totals take much memory."""
    return torch.float64 if terms > 64 else dtype


class Strided(NamedTuple):
    """How a tensor lies. Along an axis of length 1 it is repeated, or takes the totals."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def seen_as(self, shape: tuple[int, ...]) -> Strided:
        """The same memory, with other axes of length 1. Those get the stride 0."""
        if [n for n in self.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"a tensor of the shape {self.shape} stands where {shape} should")
        strides = iter([stride for n, stride in zip(*self, strict=True) if n != 1])
        return Strided(shape, tuple([0 if n == 1 else next(strides) for n in shape]))


class Job(NamedTuple):
    """An elementwise graph to run on one leaf."""

    graph: Graph
    shape: tuple[int, ...]
    #: The order in which to walk its axes, from the outermost to the innermost. None if a kernel
    #: cannot walk one of its tensors.
    axes: tuple[int, ...] | None
    #: For each of the graph's ports: a tensor's place in the table, or a scalar's entry.
    places: tuple[int | ScalarEntry | None, ...]
    #: For each port: None if it is a dense tensor of the job's shape in that order, or no tensor.
    strided: tuple[Strided | None, ...]
    #: The tensors that it writes are new, so aligned, and too many to stay in the cache.
    streams: bool = False
    #: For each of its totals along axes, by its place among the ports, the dtype in memory.
    totals: Mapping[int, torch.dtype] = {}
    #: Those of them that other jobs may add to as well. They are float64, and only LLVM takes any.
    shared: tuple[int, ...] = ()
    #: Where its tensors are, if the scalars are on another device of that kind.
    device: torch.device | None = None


#: Some work on a step's table.
Routine: TypeAlias = Callable[[Table], None]
#: Scalars that the state keeps, each with the places of the tensors whose elements it joins.
Homes: TypeAlias = Sequence[tuple[Value, Sequence[int]]]


#: How a scalar that no graph computes gets its value: it stays from step to step, it starts each
#: step as zeros, or it is set in each step.
Start: TypeAlias = Literal["steady", "zeros", "set"]


class Kernels(Protocol):
    """Compiles the passes of one program."""

    name: str

    def lacks(self, graph: Graph) -> str | None:
        """Why a graph cannot be a kernel, if so."""

    def prepare(self, job: Job) -> Any:
        """All that can be done for one job alone. Other leaves may have gradients at each step."""

    def launch(self, jobs: Sequence[Any]) -> Routine:
        """Some prepared jobs, for any table that has their tensors as plain, dense memory."""

    def code(self, jobs: Sequence[Job]) -> list[str]:
        """Each kernel that is generated for a launch of these jobs."""


class ScalarBackend(Protocol):
    """Runs the scalar work of one program."""

    name: str

    def declare(self, value: Value, start: Start) -> None:
        """Make room for a scalar that no graph computes."""

    def routine(self, graph: Graph) -> tuple[Routine, str | None]:
        """A graph as a routine, and why it is not compiled if it should have been."""

    def loader(self, homes: Homes) -> Routine:
        """A routine that reads scalars from the state."""

    def storer(self, homes: Homes) -> Routine:
        """A routine that writes scalars to the state."""

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> ScalarStore:
        """The scalars that each step starts with a copy of, while these values hold."""
