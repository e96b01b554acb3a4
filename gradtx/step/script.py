"""Writes down the torch calls that the interpreter makes, to make them again without it.

Under grad and vmap every operation must go through torch, so there is no kernel. But which ones
they are follows from the forms of the arguments, and working that out costs more than they do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.torch_private import is_differentiated

# These tell nothing of a tensor's values. Any other call that gives no tensor might.
_ASK_FOR_FORM = {
    *("__get__", "__len__", "dim", "numel", "size", "is_complex", "is_floating_point"),
}


class _Line(NamedTuple):
    """One call. Its arguments and results are places in the list of all values."""

    function: Callable[..., Any]
    #: A list is an argument that is a list.
    args: tuple[int | list[int], ...]
    kwargs: dict[str, Any]
    results: int | list[int]


def _flat(places: Sequence[int | list[int]]) -> list[int]:
    return [n for item in places for n in (item if isinstance(item, list) else [item])]


class Script:
    """Calls that take some tensors to others. It holds none."""

    def __init__(self, values: list[Any], lines: list[_Line], outputs: list[int]) -> None:
        self._values, self._outputs = values, outputs
        last_use = {n: k for k, line in enumerate(lines) for n in _flat(line.args)}
        spent: list[list[int]] = [[] for _ in lines]
        for n in last_use.keys() - set(outputs):
            spent[last_use[n]].append(n)
        simple = [all(isinstance(arg, int) for arg in line.args) for line in lines]
        self._lines = list(zip(lines, simple, spent, strict=True))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        values = [*inputs, *self._values[len(inputs) :]]
        get: Callable[[Any], Any] = values.__getitem__
        for (function, args, kwargs, results), simple, spent in self._lines:
            if simple:
                result = function(*map(get, args), **kwargs)
            else:
                lists = [list(map(get, a)) if isinstance(a, list) else get(a) for a in args]
                result = function(*lists, **kwargs)
            if isinstance(results, int):
                values[results] = result
            else:
                values[results[0] : results[-1] + 1] = result
            for n in spent:
                values[n] = None
        return list(map(get, self._outputs))


class ScriptWriter(TorchFunctionMode):
    """While active, it writes down the calls that follow from `inputs`, which must be distinct."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        # Holding each tensor keeps its id unique.
        self._values: list[Any] = list(inputs)
        self._places = {id(tensor): n for n, tensor in enumerate(inputs)}
        self._lines: list[_Line] = []
        self._faithful = len(self._places) == len(inputs)

    def _new(self, value: object) -> int:
        if isinstance(value, Tensor):
            self._places[id(value)] = len(self._values)
        self._values.append(value)
        return len(self._values) - 1

    def _place(self, item: object) -> int:
        if not isinstance(item, Tensor):
            return self._new(item)
        self._faithful &= id(item) in self._places
        return self._places.get(id(item), 0)

    def _argument(self, item: object) -> int | list[int]:
        if isinstance(item, (list, tuple)) and any(isinstance(part, Tensor) for part in item):
            return [self._place(part) for part in item]
        return self._place(item)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        several = type(result) in (tuple, list) and any(isinstance(r, Tensor) for r in result)
        if not (several or isinstance(result, Tensor)):
            self._faithful &= name in _ASK_FOR_FORM or not any(isinstance(a, Tensor) for a in args)
            return result
        in_place = name.endswith("_") and not name.endswith("__")
        self._faithful &= not (in_place or any(isinstance(v, Tensor) for v in kwargs.values()))
        places = tuple([self._argument(arg) for arg in args])
        results = [self._new(part) for part in result] if several else self._new(result)
        self._lines.append(_Line(func, places, kwargs, results))
        return result

    def finish(self, outputs: Sequence[Tensor]) -> Script | None:
        """The calls that these depend on; None if other values might have led to other calls."""
        places = [self._place(tensor) for tensor in outputs]
        needed, lines = set(places), []
        for line in reversed(self._lines):
            results = _flat([line.results])
            # What autograd saves must not change: a checkpoint compares that when it recomputes.
            if any(n in needed or is_differentiated(self._values[n]) for n in results):
                needed.update(_flat(line.args))
                lines.append(line)
        values = [None if isinstance(value, Tensor) else value for value in self._values]
        return Script(values, lines[::-1], places) if self._faithful else None
