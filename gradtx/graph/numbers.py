"""The plain numbers in a trace. One that differs from step to step can become an input."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.graph.methods import Trace
from gradtx.graph.nodes import Value


def _clamp(a: Tensor, low: Any = None, high: Any = None) -> Tensor:
    a = a if low is None else a.clamp_min(low)
    return a if high is None else a.clamp_max(high)


#: The operations whose numbers can be inputs, each in a form that takes 0-d tensors for them.
WITH_TENSORS: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, alpha=None: a + (b if alpha is None else b * alpha),
    "sub": lambda a, b, alpha=None: a - (b if alpha is None else b * alpha),
    "rsub": lambda a, b, alpha=None: b - (a if alpha is None else a * alpha),
    "addcmul": lambda a, b, c, value: a + b * value * c,
    "addcdiv": lambda a, b, c, value: a + b * value / c,
    "full_like": lambda a, number, **options: torch.zeros_like(a, **options) + number,
    "masked_fill": lambda a, mask, number: torch.where(mask, number, a),
    "clamp": _clamp,
    "mul": operator.mul,
    **{
        name: getattr(torch, name)
        for name in "div pow lerp remainder fmod clamp_min clamp_max eq ne lt le gt ge".split()
    },
}


class NumberPlace(NamedTuple):
    """A node's index and one of its arguments; or None, and a constant's index."""

    node: int | None
    argument: int | str


Numbers: TypeAlias = "dict[NumberPlace, float | Tensor]"


def _blanked(item: Any, ranks: Mapping[Value, int]) -> Hashable:
    if type(item) is Value:
        return Value, ranks[item]
    if type(item) is list:
        return tuple([_blanked(part, ranks) for part in item])
    return repr(item)  # It tells 1 from True, and NaN equals NaN.


def split_numbers(trace: Trace) -> tuple[list[Any], Numbers]:
    """All that a trace does but for the numbers that can be inputs; and those numbers."""
    graph, numbers = trace.graph, dict[NumberPlace, float | Tensor]()
    results = [value for node in graph.nodes for value in node.results]
    values = [*[port.value for port in graph.inputs], *graph.constants, *results]
    ranks = {value: n for n, value in enumerate(values)}
    structure: list[Any] = [trace.obstacle, trace.asked]
    structure += [(key, ranks[value], value.dtype, value.shape) for key, value, _ in graph.ports]
    structure += [(name, type(note), vars(note)) for name, note in trace.notes.items()]
    for n, node in enumerate(graph.nodes):
        structure.append(
            node.op if node.name == "reduce" else getattr(node.op, "__name__", node.name)
        )
        arguments: list[tuple[int | str, Any]] = [*enumerate(node.args), *node.kwargs.items()]
        for place, item in arguments:
            if type(item) in (int, float) and node.name in WITH_TENSORS:
                numbers[NumberPlace(n, place)] = item
                structure.append((place, type(item)))
            else:
                structure.append((place, _blanked(item, ranks)))
    for n, (value, tensor) in enumerate(graph.constants.items()):
        numbers[NumberPlace(None, n)] = tensor
        structure.append((value.dtype, value.shape))
    return structure, numbers


def differences(old: Numbers, new: Numbers) -> set[NumberPlace]:
    """Where two traces of one structure have other numbers."""
    return {place for place, number in old.items() if _text(number) != _text(new[place])}


def _text(number: float | Tensor) -> str:
    return repr(number.tolist() if isinstance(number, Tensor) else number)
