"""What a back end is given: the tensors of one step, and jobs that say which a tape runs on."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from gradtx.graph.nodes import Tape

#: Gives a scalar's elements if the host has worked them out, and else None.
Foreseen: TypeAlias = "Callable[[Any], Sequence[float] | None]"


class ScalarStore(MutableMapping[Any, Tensor]):
    """The scalars of one step, by key."""

    @abstractmethod
    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        """Set a scalar, before any work, from a tensor or from its elements."""

    @abstractmethod
    def numbers(self, key: Hashable) -> Sequence[float] | None:
        """A scalar's elements, if the host has them without a wait."""

    @abstractmethod
    def copy(self, foreseen: Foreseen | None = None) -> ScalarStore:
        """The scalars for a step. Those that are not on the host come with `foreseen`."""

    def __delitem__(self, key: Hashable) -> None:
        raise TypeError("a program's scalars are fixed")


class Table(NamedTuple):
    """The tensors of one step, real and local. Everything refers to one by its place here."""

    tensors: list[Any]
    #: The address of each that is plain memory.
    addresses: array[int]
    scalars: ScalarStore


class Entry(NamedTuple):
    """One number among the scalars. A 0-d scalar answers for any place."""

    key: Hashable
    place: int


class Job(NamedTuple):
    """An elementwise tape to run on one leaf."""

    tape: Tape
    shape: tuple[int, ...]
    #: The leaf's axes from the outermost in memory to the innermost. None unless all the job's
    #: tensors are dense and lie alike, in an order that the tape can take.
    axes: tuple[int, ...] | None
    #: For each of the tape's ports: a tensor's place in the table, or a scalar's entry.
    places: tuple[int | Entry | None, ...]
    #: All the tensors that it writes were made for it, so they are aligned and in no cache.
    fresh: bool = False


#: Some work on a step's table.
Routine: TypeAlias = Callable[[Table], None]
#: For each scalar that the state keeps, the places of the tensors whose elements it joins.
Homes: TypeAlias = Mapping[Any, Sequence[int]]


#: How a scalar that no tape computes gets its value: it stays from step to step, it starts each
#: step as zeros, or it is set in each step.
Start: TypeAlias = Literal["steady", "zeros", "set"]


class Kernels(Protocol):
    """Compiles the passes of one program."""

    name: str

    def lacks(self, tape: Tape) -> str | None:
        """Why a tape cannot be a kernel, if so."""

    def launch(self, jobs: Sequence[Job]) -> Routine:
        """Some jobs, ready to run on any table that has their tensors as plain, dense memory."""

    def code(self, tapes: Sequence[Tape]) -> list[str]:
        """Each kernel that is generated for a launch of these tapes."""


class ScalarBackend(Protocol):
    """Runs the scalar work of one program."""

    name: str

    def declare(self, key: Hashable, example: Tensor, start: Start) -> None:
        """Make room for a scalar that no tape computes."""

    def routine(self, tape: Tape) -> tuple[Routine, str | None]:
        """A tape as a routine, and why it is not compiled if it should have been."""

    def loader(self, homes: Homes) -> Routine:
        """A routine that reads scalars from the state."""

    def storer(self, homes: Homes) -> Routine:
        """A routine that writes scalars to the state."""

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> ScalarStore:
        """The scalars that each step starts with a copy of, while these values hold."""
