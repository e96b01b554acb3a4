"""Tapes: the tensor operations of a pure function, recorded once so they can be run other ways."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor on a tape. On an elementwise tape, its shape only decides how it is compared."""

    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"v{self.number}"


class Call(NamedTuple):
    """One operation, with `Value`s in place of tensors."""

    #: ATen's name for it, or "across" for `storage.across`.
    name: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Value, ...]
    reads: tuple[Value, ...]

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{', '.join(map(repr, self.results))} = {self.name}({', '.join(parts)})"


#: How a value on an elementwise tape relates to memory.
Span: TypeAlias = Literal[
    "element",  # A tensor of the leaf's shape.
    "repeated",  # The same, but all its elements are one number in memory.
    "block",  # A vector with one number for each block of `storage.BLOCK` elements.
    "scalar",  # One of the step's scalars.
    "position",  # Each element's index in row-major order, which takes no memory.
    "sum",  # A scalar that is the sum of the elements, in float64.
    "max",  # Or their maximum, and 0 at least.
]


class Port(NamedTuple):
    """An input or output of a tape. An output with an input's key overwrites it."""

    key: Hashable
    value: Value
    span: Span


@dataclass(frozen=True, eq=False)
class Tape:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    calls: tuple[Call, ...]
    constants: Mapping[Value, Tensor]
    #: Tensors that the function took from outside. Their owner may change them.
    captured: Mapping[Value, Tensor]

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    def dependents(self, sources: Iterable[Value]) -> set[Value]:
        """Some values, and all that are computed from them."""
        found = set(sources)
        for call in self.calls:
            found.update(() if found.isdisjoint(call.reads) else call.results)
        return found

    def sliced(self, outputs: Sequence[Port], given: Sequence[Port] = ()) -> Tape:
        """Only what some outputs depend on. What is `given` is read, and not computed."""
        read = {port.value: port for port in (*self.inputs, *given)}
        needed, calls = {port.value for port in outputs}, []
        for call in reversed(self.calls):
            if any(value in needed and value not in read for value in call.results):
                needed.update(call.reads)
                calls.append(call)
        return Tape(
            tuple(port for value, port in read.items() if value in needed),
            tuple(outputs),
            tuple(reversed(calls)),
            {v: t for v, t in self.constants.items() if v in needed and v not in read},
            {v: t for v, t in self.captured.items() if v in needed},
        )

    def content(self) -> Hashable:
        """What is equal for elementwise tapes that do the same."""
        values = [*(port.value for port in self.ports), *self.constants]
        values += [call.results[0] for call in self.calls]
        # torch compares two dtypes in the wider one, unless only that operand is 0-d.
        mixed = [
            tuple([bool(value.shape) for value in call.reads])
            for call in self.calls
            if call.results[0].dtype is torch.bool and len({v.dtype for v in call.reads}) > 1
        ]
        forms = [*(value.dtype for value in values), *(port.span for port in self.ports), *mixed]
        return repr(self), *forms, *map(id, self.captured.values())

    def __repr__(self) -> str:
        return "\n".join(
            [
                *(f"{port.value} = read {port.key}" for port in self.inputs),
                *(f"{v} = {t.tolist()}" for v, t in self.constants.items()),
                *map(repr, self.calls),
                *(f"write {port.key} = {port.value}" for port in self.outputs),
            ]
        )
