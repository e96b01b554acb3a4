"""Running a graph by torch's own operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradtx.core.tensors.device import Resident
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.primitives import PRIMITIVES
from gradtx.graph.methods import Trace
from gradtx.graph.nodes import Graph, Node, Value, filled
from gradtx.graph.numbers import WITH_TENSORS, NumberPlace

_FUNCTIONS = {"constant_pad_nd", "rsub", "stack", "where"}
_METHODS = {
    *("add", "amax", "bitwise_or", "clamp", "clone", "div", "eq", "index_select", "le", "lerp"),
    *("mul", "neg", "pow", "select", "sqrt", "sub", "sum"),
}


def function_for(node: Node) -> Callable[..., Any]:
    """A node's operation. As a tensor's method it takes half the time of ATen's overload."""
    if node.op in PRIMITIVES:
        return node.op  # type: ignore[no-any-return]
    if node.name == "_to_copy" and list(node.kwargs) == ["dtype"]:
        return functools.partial(Tensor.to, copy=True)
    if node.name in _FUNCTIONS:
        return getattr(torch, node.name)  # type: ignore[no-any-return]
    is_method = isinstance(node.args[0], Value) and node.name in _METHODS
    return getattr(Tensor, node.name) if is_method else node.op  # type: ignore[no-any-return]


def _called(function: Callable[..., Any], node: Node, values: Mapping[Value, Any]) -> Any:
    options = {name: filled(item, values) for name, item in node.kwargs.items()}
    return function(*filled(node.args, values), **options)


class _Statement(NamedTuple):
    node: Node
    function: Callable[..., Any]
    #: It has one result, and reads only positional arguments.
    is_simple: bool
    #: The values that nothing reads after it.
    spent: list[Value]


class Replay:
    """A graph as a function from its inputs to its outputs, on one device."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._inputs = [port.value for port in graph.inputs]
        self._outputs = [port.value for port in graph.outputs]
        self._constants = [(v, Resident(tensor, device)) for v, tensor in graph.constants.items()]
        last_use = {value: n for n, node in enumerate(graph.nodes) for value in node.reads}
        self._lines = []
        for node in graph.nodes:
            positional = sum([isinstance(arg, Value) for arg in node.args])
            is_simple = len(node.reads) == positional and node.name not in ("unbind", "split")
            self._lines.append(_Statement(node, function_for(node), is_simple, []))
        for value in last_use.keys() - set(self._outputs):
            self._lines[last_use[value]].spent.append(value)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for value, constant in self._constants:
            values[value] = constant.get()
        for node, function, is_simple, spent in self._lines:
            if is_simple:
                args = [values[a] if type(a) is Value else a for a in node.args]
                result = function(*args, **node.kwargs)
            else:
                result = _called(function, node, values)
            if isinstance(result, Tensor):
                values[node.results[0]] = result
            else:
                values.update(zip(node.results, result, strict=True))
            for value in spent:
                del values[value]
        return [values[value] for value in self._outputs]


class Caller(Protocol):
    """Where a trace that is run again gets its tensors."""

    def argument(self, key: Hashable) -> Tensor: ...

    def constant(self, tensor: Tensor) -> Tensor: ...

    def entry(self, scalar: Tensor, dtype: torch.dtype) -> Tensor:
        """A scalar as the work on a leaf's elements takes it."""


def _wide(scalar: Tensor) -> Tensor:
    return cast(scalar, torch.float64) if scalar.is_floating_point() else scalar


def call_trace(
    trace: Trace,
    caller: Caller,
    numbers: Mapping[NumberPlace, Tensor] | None = None,
    reduce: Callable[[Node, Tensor], Tensor] | None = None,
) -> dict[Any, Tensor]:
    """Do what a trace did, on other tensors, and with other tensors for some of its numbers.

    In a pointwise trace, work on scalars alone is done in float64, before the leaf's entry is
    taken. So `1 - beta**count` keeps its digits, and is done once for all the leaves. A trace with
    nodes that `reduce` needs a function for those.
    """
    graph, numbers = trace.graph, numbers or {}
    values = {port.value: caller.argument(port.key) for port in graph.inputs}
    for n, (value, tensor) in enumerate(graph.constants.items()):
        own = numbers.get(NumberPlace(None, n))
        values[value] = caller.constant(tensor) if own is None else own

    def operand(value: Value, on_scalars: bool) -> Tensor:
        if not value.is_scalar:
            return values[value]
        if not trace.pointwise:
            return cast(values[value], value.dtype)
        return _wide(values[value]) if on_scalars else caller.entry(values[value], value.dtype)

    for n, node in enumerate(graph.nodes):
        on_scalars = node.results[0].is_scalar
        operands = {value: operand(value, on_scalars) for value in node.reads}
        own_numbers = {place.argument: t for place, t in numbers.items() if place.node == n}
        if node.name == "reduce":
            assert reduce is not None
            result = reduce(node, operands[node.reads[0]])
        elif not own_numbers:
            result = _called(node.op, node, operands)
        elif on_scalars:
            result = _with_numbers(node, operands, own_numbers)
        else:
            entries = {k: caller.entry(t, _dtype_beside(node, t)) for k, t in own_numbers.items()}
            result = cast(_with_numbers(node, operands, entries), node.results[0].dtype)
        results = [result] if isinstance(result, Tensor) else result
        values.update(zip(node.results, results, strict=True))
    return {key: operand(value, False) for key, value, _ in graph.outputs}


def _dtype_beside(node: Node, number: Tensor) -> torch.dtype:
    """The dtype in which an operation on elements takes a number."""
    dtypes = [value.dtype for value in (*node.reads, *node.results)]
    if torch.float64 in dtypes:
        return torch.float64
    floats = number.is_floating_point() or any([dtype.is_floating_point for dtype in dtypes])
    return torch.float32 if floats else number.dtype


def _with_numbers(
    node: Node, operands: Mapping[Value, Tensor], numbers: Mapping[int | str, Tensor]
) -> Tensor:
    args = [numbers.get(n, filled(item, operands)) for n, item in enumerate(node.args)]
    options = {name: numbers.get(name, item) for name, item in node.kwargs.items()}
    return WITH_TENSORS[node.name](*args, **options)
