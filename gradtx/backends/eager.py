"""Scalar work as torch's own operations, on any device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.table import Foreseen, Homes, Routine, ScalarStore, Start, Table
from gradtx.core.tensors.device import Resident, moved, tensor_on
from gradtx.core.torch_private import copy_each
from gradtx.graph.nodes import Call, Tape, Value

Values = dict[Value, Any]

_FUNCTIONS = {"constant_pad_nd", "rsub", "stack", "where"}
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


def _is_nested(call: Call) -> bool:
    """Whether it reads a value that is not just one of its positional arguments."""
    return len(call.reads) > sum(isinstance(argument, Value) for argument in call.args)


class _Replay:
    """Makes a tape's calls one by one, on one device."""

    def __init__(self, tape: Tape, device: torch.device) -> None:
        self._tape, self._device = tape, device
        self._constants = {v: Resident(tensor, device) for v, tensor in tape.constants.items()}
        self._functions = [(function_for(call), call, _is_nested(call)) for call in tape.calls]

    def constants(self) -> Values:
        return {value: constant.get() for value, constant in self._constants.items()}

    def run(self, scalars: ScalarStore, values: Values) -> None:
        """`values` has what the tape does not read from `scalars`, and gets its results."""
        for value, tensor in self._tape.captured.items():
            values[value] = moved(tensor, self._device)
        for key, value, _ in self._tape.inputs:
            values[value] = scalars[key]
        for function, call, nested in self._functions:
            if nested:
                options = {name: filled(item, values) for name, item in call.kwargs.items()}
                result = function(*filled(call.args, values), **options)
            else:
                args = [values[a] if type(a) is Value else a for a in call.args]
                result = function(*args, **call.kwargs)
            if isinstance(result, Tensor):
                values[call.results[0]] = result
            else:
                values.update(zip(call.results, result, strict=True))
        for key, value, _ in self._tape.outputs:
            scalars[key] = values[value]


def replay(tape: Tape, device: torch.device) -> Routine:
    """A routine that runs a tape by torch, with any back end's scalars."""
    calls = _Replay(tape, device)
    return lambda table: calls.run(table.scalars, calls.constants())


def _parts(values: Tensor, targets: Sequence[Tensor]) -> Sequence[Tensor]:
    """A vector's elements, in the shapes of some others."""
    if not any([target.ndim for target in targets]):
        return values.unbind()
    parts = values.split([target.numel() for target in targets])
    return [part.view(target.shape) for part, target in zip(parts, targets, strict=True)]


def storer(homes: Homes) -> Routine:
    """A routine that writes scalars to the state, by torch."""

    def run(table: Table) -> None:
        # torch's fast path takes one dtype at a time.
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for key, places in homes.items():
            value, own = table.scalars[key], [table.tensors[place] for place in places]
            targets, sources = by_dtype.setdefault(value.dtype, ([], []))
            targets += own
            sources += [value] if value.ndim == own[0].ndim else value.unbind()
        for targets, sources in by_dtype.values():
            copy_each(targets, sources)

    return run


class TensorStore(ScalarStore):
    """The scalars of one step, as tensors. None of them is ever overwritten."""

    def __init__(self, device: torch.device, forms: Mapping[Hashable, Value | Tensor]) -> None:
        self._device, self._forms = device, forms
        self._tensors: dict[Hashable, Tensor] = {}
        self._foreseen: Foreseen | None = None
        #: For each tape, the values that depend on steady scalars alone.
        self.settled: dict[_Replay, Values] = {}

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._forms)

    def __len__(self) -> int:
        return len(self._forms)

    def __contains__(self, key: object) -> bool:
        return key in self._forms

    def __getitem__(self, key: Hashable) -> Tensor:
        if key not in self._tensors:  # The host has it, and it goes to the device when needed.
            numbers = self._foreseen and self._foreseen(key)
            if numbers is None:
                raise KeyError(key)
            self._send(key, numbers)
        return self._tensors[key]

    def __setitem__(self, key: Hashable, value: Tensor) -> None:
        self._tensors[key] = value

    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        if self._foreseen is None or self._foreseen(key) is None:
            self._send(key, value)

    def _send(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        form = self._forms[key]
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=form.dtype, device="cpu").view(form.shape)
        self._tensors[key] = moved(value, self._device)

    def numbers(self, key: Hashable) -> Sequence[float] | None:
        if self._foreseen is not None:
            return self._foreseen(key)
        tensor = self._tensors[key]
        if not tensor.ndim:
            return [tensor.item()]
        return (tensor if tensor.ndim == 1 else tensor.flatten()).tolist()

    def copy(self, foreseen: Foreseen | None = None) -> TensorStore:
        other = TensorStore(self._device, self._forms)
        other._tensors, other._foreseen = dict(self._tensors), foreseen
        other.settled = self.settled
        return other


class Scalars:
    """A `ScalarBackend` that compiles nothing. Work such as `1 - beta` is not redone each step.

    Args:
        foreseen: The scalars that the host works out, which the device then need not.
    """

    name = "torch"

    def __init__(self, device: torch.device, foreseen: Collection[Hashable] = ()) -> None:
        self._device, self._foreseen = device, foreseen
        self._forms: dict[Hashable, Value | Tensor] = {}
        self._zeros: dict[Hashable, Resident] = {}
        self._steady: set[Hashable] = set()
        #: The part of each tape that depends on steady scalars alone.
        self._settling: list[_Replay] = []

    def declare(self, key: Hashable, example: Tensor, start: Start) -> None:
        self._forms[key] = example
        if start == "zeros":
            self._zeros[key] = Resident(torch.zeros_like(example), self._device)
        elif start == "steady" and key not in self._foreseen:
            self._steady.add(key)

    def routine(self, tape: Tape) -> tuple[Routine, None]:
        self._forms.update({port.key: port.value for port in tape.outputs})
        tape = tape.sliced(
            [port for port in tape.outputs if port.key not in self._foreseen],
            given=[port for port in tape.outputs if port.key in self._foreseen],
        )
        changing = [port.value for port in tape.inputs if port.key not in self._steady]
        changed = tape.dependents([*changing, *tape.captured])
        once, each_step = (
            dataclasses.replace(
                tape,
                inputs=tuple(port for port in tape.inputs if (port.value in changed) is changes),
                outputs=tuple(port for port in tape.outputs if (port.value in changed) is changes),
                calls=tuple(call for call in tape.calls if (call.results[0] in changed) is changes),
            )
            for changes in (False, True)
        )
        self._steady.update(port.key for port in once.outputs)
        first, later = _Replay(once, self._device), _Replay(each_step, self._device)
        self._settling.append(first)

        def run(table: Table) -> None:
            assert isinstance(table.scalars, TensorStore)
            later.run(table.scalars, table.scalars.settled[first].copy())

        return run, None

    def loader(self, homes: Homes) -> Routine:
        homes = {key: places for key, places in homes.items() if key not in self._foreseen}

        def run(table: Table) -> None:
            for key, places in homes.items():
                tensors = [table.tensors[place] for place in places]
                # A copy in either case, since the state is overwritten while scalars are in use.
                whole = tensors[0].ndim == len(self._forms[key].shape)
                table.scalars[key] = tensors[0].clone() if whole else torch.stack(tensors)

        return run

    def storer(self, homes: Homes) -> Routine:
        computed = storer({k: places for k, places in homes.items() if k not in self._foreseen})
        by_dtype: dict[torch.dtype, list[Hashable]] = {}
        for key in [key for key in homes if key in self._foreseen]:
            by_dtype.setdefault(self._forms[key].dtype, []).append(key)

        def run(table: Table) -> None:
            computed(table)
            for dtype, keys in by_dtype.items():  # One copy from the host serves them all.
                numbers = [n for key in keys for n in table.scalars.numbers(key) or ()]
                targets = [table.tensors[place] for key in keys for place in homes[key]]
                copy_each(targets, _parts(tensor_on(self._device, numbers, dtype), targets))

        return run

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> TensorStore:
        store = TensorStore(self._device, self._forms)
        store.update({key: zeros.get() for key, zeros in self._zeros.items()})
        for key in [key for key in steady if key not in self._foreseen]:
            store.put(key, steady[key])
        for first in self._settling:
            store.settled[first] = first.constants()
            first.run(store, store.settled[first])
        return store
