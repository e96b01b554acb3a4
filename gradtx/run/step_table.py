"""The tensors and scalars of one step in progress."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import ScalarStore, Table
from gradtx.core.tensors.device import moved, read_flag
from gradtx.core.tensors.memory import has_memory
from gradtx.graph.nodes import Value
from gradtx.program.passes import Pass
from gradtx.program.program import ScalarHome
from gradtx.recording.retracing import CurrentGraph
from gradtx.recording.temporaries import Temporary
from gradtx.run.gradients import Gradients, Taken
from gradtx.run.memory import Located, Memory, WrittenMemory
from gradtx.run.work import Selection, Work
from gradtx.step import plan as p


class Bound(NamedTuple):
    """The parameters and state of one step, held while it runs, and the step's graph."""

    params: Sequence[Tensor]
    state: Sequence[Tensor]
    located: Located
    current: CurrentGraph
    #: Puts another tensor at a place of the flat state, wherever its owner keeps that.
    replace: Callable[[int, Tensor], None] | None


class StepArguments(NamedTuple):
    grads: Sequence[Tensor | None]
    inputs: Mapping[str, Any]
    groups: p.GroupValues
    #: The scalars that come from Python at this step, by their keys.
    given: Mapping[Hashable, float | Tensor]


def moved_during_step() -> RuntimeError:
    return RuntimeError(
        "a parameter, gradient or state tensor was moved or resized during the step, by a "
        "schedule, stage or closure; write to it in place, as by copy_()"
    )


def _unknown(value: Value) -> None:
    """Under `grad` and `vmap`, no scalar can be read."""


class StepTable(Mapping[p.Scalar, Tensor]):
    """As a mapping, it has the step's scalars by name, wherever they live."""

    def __init__(
        self,
        selection: Selection,
        memory: Memory,
        gradients: Gradients,
        bound: Bound,
        taken: Taken,
        arguments: StepArguments,
    ) -> None:
        self.selection, self.memory, self._gradients = selection, memory, gradients
        self.bound, self.taken, self.arguments = bound, taken, arguments
        program = self.program = selection.program
        #: The flat state as stages see it: see `step.whole.scales`.
        self.state = bound.state
        (local, addresses), spare = bound.located, program.layout.temporaries
        tensors, addresses = local + taken.tensors, addresses + taken.addresses
        if spare:
            tensors += [None] * spare  # type: ignore[list-item]
            addresses += array("q", bytes(8 * spare))

        self._read: dict[Value, bool | None] = {}
        first = selection.first_scalars(arguments.groups)
        #: Each of the program's homes, with the same tensors and its scalars. The last is `table`.
        self.homes: list[tuple[ScalarHome, Table]] = []
        known: Any = _unknown if program.differentiable else None
        if program.host is not None:
            on_host = Table(tensors, addresses, first[0].copy())
            self.homes.append((program.host.home, on_host))
            known = partial(program.host.numbers, on_host.scalars)
        self.table = Table(tensors, addresses, first[-1].copy(known))
        self.homes.append((program.scalars, self.table))

    def store_of(self, value: Value) -> ScalarStore:
        host = self.program.host
        return (self.homes[0][1] if host and value in host.values else self.table).scalars

    def __getitem__(self, key: p.Scalar) -> Tensor:
        value = self.program.graph.scalars[key]
        return self.store_of(value)[value]

    def __contains__(self, key: object) -> bool:
        return key in self.program.graph.scalars

    def __iter__(self) -> Iterator[p.Scalar]:
        return iter(self.program.graph.scalars)

    def __len__(self) -> int:
        return len(self.program.graph.scalars)

    def on_device(self, value: Value) -> Tensor:
        return moved(self.store_of(value)[value], self.program.plan.device)

    def _waited_for(
        self, on_device: Sequence[Value], on_host: Sequence[Value]
    ) -> list[bool] | None:
        """The elements of a flag, from its conditions. Each on the device is read once a step."""
        for value in [value for value in on_device if not value.shape]:
            if value not in self._read:
                self._read[value] = read_flag(self.table.scalars[value])
            if not self._read[value]:
                return None if self._read[value] is None else [False]
        if any([value.shape for value in on_device]):
            return None
        others: list[Any] = [self.table.scalars.numbers(value) for value in on_host]
        return [all(own) for own in zip(*[one for one in others if len(one) > 1], strict=True)] or [
            True
        ]

    def _flag(self, flag: Value) -> bytes | None:
        """A flag's elements, if the host has them. To transform it must, even if it has to wait."""
        scalars = self.table.scalars
        numbers: Any = scalars.numbers(flag)
        host = self.program.host
        if numbers is None and host is not None and flag in host.to_read:
            numbers = self._waited_for(host.to_read[flag], host.conditions[flag])
        if numbers is None and self.program.ending == "transform":
            numbers = scalars[flag].reshape(-1).tolist()
        return None if numbers is None else bytes(numbers)

    def numbers(self, key: p.Scalar) -> Sequence[float] | None:
        """A scalar's elements, if the host has them."""
        value = self.program.graph.scalars[key]
        return self._flag(value) if key.phase == "flag" else self.table.scalars.numbers(value)

    def work(self, pass_: Pass) -> Work:
        flags = tuple([self._flag(flag) for flag, _ in pass_.flags]) if pass_.flags else ()
        return self.selection.work(pass_, flags)

    def check_memory(self) -> None:
        """Call it after users' code, which can do anything: the addresses were read before."""
        bound = self.bound
        if not self.memory.is_unchanged(bound.params, bound.state, bound.located):
            raise moved_during_step()
        if not self._gradients.are_unchanged(self.arguments.grads, self.taken):
            raise moved_during_step()

    def put(self, place: int, tensor: Tensor) -> None:
        self.table.tensors[place] = tensor
        has_address = self.memory.has_addresses and has_memory(tensor)
        self.table.addresses[place] = tensor.data_ptr() if has_address else 0

    def keep(self, key: Temporary, i: int, tensor: Tensor, fresh: bool = False) -> None:
        """Put a leaf's tensor in the table, for later passes to read.

        A `fresh` one is known to have the leaf's shape, and memory of its own.
        """
        like = self.bound.located[0][i]
        if not (fresh and has_memory(tensor) and tensor.is_contiguous() and like.is_contiguous()):
            what = f"the update of {self.program.plan.paths[i]!r}"
            tensor = self.memory.conformed(tensor, like, what)
        self.put(self.program.layout.place(key, i), tensor)

    def take(self, key: Temporary, i: int) -> Tensor | None:
        place, tensors = self.program.layout.place(key, i), self.table.tensors
        tensor, tensors[place] = tensors[place], None
        return tensor  # type: ignore[no-any-return]

    def mark_written(self, places: Sequence[int]) -> None:
        """Autograd cannot see a kernel's writes, and must refuse a stale backward."""
        written, params = list(map(self.table.tensors.__getitem__, places)), self.bound.params
        if isinstance(self.memory, WrittenMemory) and self.memory.sharded:
            written += [params[i] for i in places if i < len(params)]
        torch.autograd.graph.increment_version(written)
