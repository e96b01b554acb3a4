"""torch's reductions, such as `g.mean(1, keepdim=True)`, as pointwise work around one kind of node.

That node is a `reduce`: a sum or maximum along some axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.graph.nodes import Graph, Node, Value

Shape: TypeAlias = tuple[int, ...]
Dim: TypeAlias = "int | Sequence[int] | None"


class Reduce(NamedTuple):
    """The operation of a `reduce` node. Its shapes are the true ones."""

    shape: Shape
    axes: tuple[int, ...]
    by_max: bool
    result: Shape

    def __call__(self, stand_in: Tensor) -> Tensor:
        return stand_in.clone()


class Reducible:
    """A tensor of some true shape, with torch's reductions as methods.

    They raise for the arguments that a graph cannot hold.

    Args:
        record: Adds a `reduce` node, and returns its result.
    """

    def __init__(self, x: Tensor, shape: Shape, record: Callable[[Reduce, Tensor], Tensor]) -> None:
        self._x, self._shape, self._record = x, shape, record

    def _axes(self, dim: Dim) -> tuple[int, ...]:
        every = range(len(self._shape))
        given = [dim] if isinstance(dim, int) else dim or every
        axes = sorted([every[axis] for axis in given])
        if len(set(axes)) < len(axes) or isinstance(dim, bool):
            raise ValueError(f"dim={dim} does not name distinct axes")
        return tuple(axes)

    def _count(self, dim: Dim) -> int:
        return math.prod([self._shape[axis] for axis in self._axes(dim)])

    def _reduced(self, terms: Tensor, dim: Dim, keepdim: bool, by_max: bool = False) -> Tensor:
        axes = self._axes(dim)
        result = tuple([1 if axis in axes else n for axis, n in enumerate(self._shape)])
        if not keepdim and axes != tuple(range(len(axes))):
            raise ValueError("without keepdim=True, the result does not broadcast against the leaf")
        if by_max and not self._count(dim):
            raise ValueError("no elements have a maximum")
        result = result if keepdim else result[len(axes) :]
        return self._record(Reduce(self._shape, axes, by_max, result), terms)

    def sum(self, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self._reduced(self._x, dim, keepdim)

    def mean(self, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self.sum(dim, keepdim) / float(self._count(dim))

    def amax(self, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self._reduced(self._x, dim, keepdim, by_max=True)

    def amin(self, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return -self._reduced(-self._x, dim, keepdim, by_max=True)

    def max(self) -> Tensor:
        return self.amax()

    def min(self) -> Tensor:
        return self.amin()

    def vector_norm(self, ord: float = 2, dim: Dim = None, keepdim: bool = False) -> Tensor:
        if ord == 2:
            return _root(self._reduced(self._x * self._x, dim, keepdim))
        if ord not in (1, math.inf):
            raise ValueError("only the norms of order 1, 2 and infinity fuse")
        return self._reduced(self._x.abs(), dim, keepdim, by_max=ord == math.inf)

    def norm(self, p: Any = "fro", dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self.vector_norm(2 if p in ("fro", None) else p, dim, keepdim)

    def var(
        self,
        dim: Dim = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        lost = float(unbiased) if correction is None else correction
        count, deviations = self._count(dim), self._x - self.mean(dim, keepdim=True)
        # This is the mean's own error. Without it, equal numbers would have a variance above 0.
        deviations = deviations - self._reduced(deviations, dim, True) / float(count)
        return self._reduced(deviations * deviations, dim, keepdim) / max(count - lost, 0.0)

    def std(self, *args: Any, **kwargs: Any) -> Tensor:
        return _root(self.var(*args, **kwargs))


def _root(x: Tensor) -> Tensor:
    """With a derivative of 0 at 0, as torch's norms have."""
    return torch.where(x == 0, 0.0, torch.where(x == 0, 1.0, x).sqrt())


#: For each of torch's functions, the method of `Reducible` that stands for it.
REDUCTIONS: dict[Any, Callable[..., Tensor]] = {
    torch.linalg.vector_norm: Reducible.vector_norm,
    **{
        getattr(owner, name): getattr(Reducible, name)
        for owner in (torch, Tensor)
        for name in ("sum", "mean", "amax", "amin", "max", "min", "norm", "var", "std")
    },
}


def reductions_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.name == "reduce"]


def rounds_of(graph: Graph) -> dict[Value, int]:
    """For each value, the most `reduce` nodes on any way to it. Each round takes a pass."""
    rounds: dict[Value, int] = {}
    for node in graph.nodes:
        before = max([rounds.get(value, 0) for value in node.reads])
        rounds[node.results[0]] = before + 1 if node.name == "reduce" else before
    return rounds


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple([0 if 0 in lengths else max(lengths) for lengths in axes])[::-1]


def true_shapes(graph: Graph, inputs: Mapping[Hashable, Shape]) -> dict[Value, Shape]:
    """The shape of each value of a graph of work on elements, given its inputs' by their keys."""
    shapes = {port.value: inputs.get(port.key, ()) for port in graph.inputs}
    shapes.update(dict.fromkeys(graph.constants, ()))
    for node in graph.nodes:
        if node.name == "reduce":
            shapes[node.results[0]] = node.op.result
        else:
            shapes[node.results[0]] = _broadcast([shapes[value] for value in node.reads])
    return shapes
