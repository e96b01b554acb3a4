"""What a back end is given: the tensors of one step, and jobs that say which a tape runs on."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from gradtx.core.tape import Tape


class ScalarStore(MutableMapping[Any, Tensor]):
    """The scalars of one step, by key."""

    @abstractmethod
    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        """Set a scalar from numbers or a tensor."""

    @abstractmethod
    def flags(self, key: Hashable) -> bytes:
        """A scalar of bools, read on the host."""

    @abstractmethod
    def copy(self) -> ScalarStore: ...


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
    #: For each of the tape's ports: a tensor's place in the table, or a scalar's entry.
    places: tuple[int | Entry | None, ...]


#: Some work on a step's table.
Routine: TypeAlias = Callable[[Table], None]
#: For each scalar that the state keeps, the places of the tensors whose elements it joins.
Homes: TypeAlias = Mapping[Any, Sequence[int]]


class ScalarBackend(Protocol):
    """Runs the scalar work of one program."""

    def declare(self, key: Hashable, example: Tensor, steady: bool) -> None:
        """Make room for a scalar that no tape computes. Unless `steady`, it starts as zeros."""

    def routine(self, tape: Tape) -> tuple[Routine, str | None]:
        """A tape as a routine, and why it is not compiled if it should have been."""

    def loader(self, homes: Homes) -> Routine:
        """A routine that reads scalars from the state."""

    def storer(self, homes: Homes) -> Routine:
        """A routine that writes scalars to the state."""

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> ScalarStore:
        """The scalars that each step starts with a copy of, while these values hold."""
