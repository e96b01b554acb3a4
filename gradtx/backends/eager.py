"""Scalar work as torch's own operations, on any device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.table import Homes, Routine, ScalarStore, Table
from gradtx.core.tape import Call, Tape, Value
from gradtx.core.torch_private import copy_each

Values = dict[Value, Any]

_FUNCTIONS = {"rsub", "stack", "where"}
_METHODS = {
    *("add", "amax", "bitwise_or", "clamp", "clone", "div", "eq", "index_select", "le", "lerp"),
    *("mul", "neg", "pow", "select", "sqrt", "sum"),
}


def filled(argument: Any, values: Mapping[Value, Any]) -> Any:
    """An argument of a call, with what `values` has for each `Value` in it."""
    if type(argument) is Value:
        return values[argument]
    if type(argument) in (list, tuple):
        return [filled(item, values) for item in argument]
    return argument


def function_for(call: Call) -> Callable[..., Any]:
    """The call's operation. As a tensor's method it takes half the time."""
    if call.name == "_to_copy" and list(call.kwargs) == ["dtype"]:
        return functools.partial(Tensor.to, copy=True)
    if call.name in _FUNCTIONS:
        return getattr(torch, call.name)
    plain = isinstance(call.args[0], Value) and call.name in _METHODS
    return getattr(Tensor, call.name) if plain else call.op


def _caller(calls: Sequence[Call]) -> Callable[[Values], None]:
    """A function that makes the calls one by one, and adds their results to its argument."""
    functions = [(function_for(call), call) for call in calls]

    def run(values: Values) -> None:
        for function, call in functions:
            args = [values[a] if type(a) is Value else filled(a, values) for a in call.args]
            options = {k: filled(v, values) for k, v in call.kwargs.items()} if call.kwargs else {}
            result = function(*args, **options)
            if isinstance(result, Tensor):
                values[call.results[0]] = result
            else:
                values.update(zip(call.results, result, strict=True))

    return run


def replay(tape: Tape, start: Callable[[Any], Values] | None = None) -> Routine:
    """A routine that runs a tape. `start` gives what is known of its values, from the scalars."""
    call = _caller(tape.calls)

    def run(table: Table) -> None:
        scalars = table.scalars
        values = {**tape.constants, **tape.captured} if start is None else start(scalars).copy()
        for key, value, _ in tape.inputs:
            values[value] = scalars[key]
        call(values)
        for key, value, _ in tape.outputs:
            scalars[key] = values[value]

    return run


def storer(homes: Homes) -> Routine:
    """A routine that writes scalars to the state, by torch."""

    def run(table: Table) -> None:
        for key, places in homes.items():
            value, targets = table.scalars[key], [table.tensors[place] for place in places]
            copy_each(targets, [value] if value.ndim == targets[0].ndim else value.unbind())

    return run


class TensorStore(dict[Any, Tensor], ScalarStore):
    """The scalars of one step, as tensors. None of them is ever overwritten."""

    #: A tensor like each scalar that is `put`.
    examples: Mapping[Hashable, Tensor]
    #: For each tape, the values that depend on steady scalars alone.
    settled: dict[Tape, Values]

    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        like = self.examples[key]
        if isinstance(value, Tensor):
            self[key] = value.to(like.device)
        else:  # A copy that does not block spares the host a wait for the device.
            made = torch.tensor(value, dtype=like.dtype, device="cpu")
            self[key] = made.to(like.device, non_blocking=like.is_cuda)

    def flags(self, key: Hashable) -> bytes:
        return bytes(self[key].reshape(-1).tolist())

    def copy(self) -> TensorStore:
        other = TensorStore(self)
        other.examples, other.settled = self.examples, self.settled
        return other


class EagerScalars:
    """A `ScalarBackend` that compiles nothing. Work such as `1 - beta` is not redone each step."""

    def __init__(self) -> None:
        self._zeros: dict[Hashable, Tensor] = {}
        self._steady: set[Hashable] = set()
        #: The part of each tape that depends on steady scalars alone, and how to make its calls.
        self._settling: list[tuple[Tape, Callable[[Values], None]]] = []

    def declare(self, key: Hashable, example: Tensor, steady: bool) -> None:
        self._zeros[key] = torch.zeros_like(example)
        self._steady.update([key] if steady else [])

    def routine(self, tape: Tape) -> tuple[Routine, None]:
        known = {*tape.constants, *(value for key, value, _ in tape.inputs if key in self._steady)}
        for call in tape.calls:
            known.update(call.results if known.issuperset(call.reads) else ())
        once, each_step = (
            dataclasses.replace(
                tape,
                inputs=tuple(port for port in tape.inputs if (port.value in known) is steady),
                outputs=tuple(port for port in tape.outputs if (port.value in known) is steady),
                calls=tuple(call for call in tape.calls if (call.results[0] in known) is steady),
            )
            for steady in (True, False)
        )
        self._steady.update(port.key for port in once.outputs)
        self._settling.append((once, _caller(once.calls)))
        return replay(each_step, lambda scalars: scalars.settled[once]), None

    def loader(self, homes: Homes) -> Routine:
        def run(table: Table) -> None:
            for key, places in homes.items():
                tensors = [table.tensors[place] for place in places]
                # A copy in either case, since the state is overwritten while scalars are in use.
                whole = tensors[0].ndim == self._zeros[key].ndim
                table.scalars[key] = tensors[0].clone() if whole else torch.stack(tensors)

        return run

    def storer(self, homes: Homes) -> Routine:
        return storer(homes)

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> TensorStore:
        store = TensorStore(self._zeros)
        store.examples, store.settled = self._zeros, {}
        for key, numbers in steady.items():
            store.put(key, numbers)
        for tape, call in self._settling:
            values = store.settled[tape] = {**tape.constants, **tape.captured}
            values.update({value: store[key] for key, value, _ in tape.inputs})
            call(values)
            store.update({key: values[value] for key, value, _ in tape.outputs})
        return store
