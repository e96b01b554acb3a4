"""Scalar work as torch's own operations, on any device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.table import Homes, Routine, Table
from gradtx.core.tape import Call, Tape, Value
from gradtx.core.torch_private import copy_each

Values = dict[Value, Any]


def filled(argument: Any, values: Mapping[Value, Any]) -> Any:
    """An argument of a call, with what `values` has for each `Value` in it."""
    if type(argument) is Value:
        return values[argument]
    if type(argument) in (list, tuple):
        return [filled(item, values) for item in argument]
    return argument


def function_for(call: Call) -> Callable[..., Any]:
    """The call's operation. As a tensor's method it takes half the time."""
    plain = isinstance(call.args[0], Value) and call.name in _METHODS
    return getattr(Tensor, call.name) if plain else call.op


_METHODS = {"add", "clamp", "clone", "div", "index_select", "lerp", "mul", "neg", "pow", "sqrt"}


def replay(tape: Tape) -> Routine:
    """A routine that makes a tape's calls one by one."""
    start: Values = {**tape.constants, **tape.captured}
    calls = [(function_for(call), call) for call in tape.calls]

    def run(table: Table) -> None:
        scalars, values = table.scalars, start.copy()
        for port in tape.inputs:
            values[port.value] = scalars[port.key]
        for function, call in calls:
            args = [values[a] if type(a) is Value else filled(a, values) for a in call.args]
            if call.kwargs:
                result = function(*args, **{k: filled(v, values) for k, v in call.kwargs.items()})
            else:
                result = function(*args)
            if isinstance(result, Tensor):
                values[call.results[0]] = result
            else:
                values.update(zip(call.results, result, strict=True))
        for port in tape.outputs:
            scalars[port.key] = values[port.value]

    return run


def storer(homes: Homes) -> Routine:
    """A routine that writes scalars to the state, by torch."""

    def run(table: Table) -> None:
        for key, places in homes.items():
            value, targets = table.scalars[key], [table.tensors[place] for place in places]
            copy_each(targets, [value] if value.ndim == targets[0].ndim else value.unbind())

    return run


class TensorStore(dict[Hashable, Tensor]):
    """The scalars of one step, as tensors. None of them is ever overwritten."""

    #: A tensor like each scalar that is `put`.
    examples: Mapping[Hashable, Tensor]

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
        other.examples = self.examples
        return other


class EagerScalars:
    """A `ScalarBackend` that compiles nothing."""

    def __init__(self) -> None:
        self._zeros: dict[Hashable, Tensor] = {}

    def declare(self, key: Hashable, example: Tensor) -> None:
        self._zeros[key] = torch.zeros_like(example)

    def routine(self, tape: Tape) -> tuple[Routine, str]:
        return replay(tape), "torch"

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

    def new_store(self) -> TensorStore:
        store = TensorStore(self._zeros)
        store.examples = self._zeros
        return store
