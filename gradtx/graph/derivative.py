"""The derivative of a graph of work on elements, as another such graph.

The formulas follow torch's conventions, as at a tie in `maximum`. torch's own cannot be traced
into a kernel, since they fill and overwrite tensors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.tensors.form import cast
from gradtx.core.tensors.primitives import PRIMITIVES
from gradtx.core.torch_private import unseen_by_modes
from gradtx.graph.nodes import Graph, Kind, Node, Port, Value, filled
from gradtx.graph.rewrites import with_own_outputs
from gradtx.graph.tracer import STAND_IN, Tracer, building, example

#: Takes the result's cotangent, the result, and the operation's arguments. Gives one operand's.
Formula = Callable[..., Tensor]


def _where(condition: Tensor, d: Tensor) -> Tensor:
    return torch.where(condition, d, 0.0)


def _times(d: Tensor, number: float) -> Tensor:
    return d if number == 1 else d * number


def _share(d: Tensor, ties: Tensor, loses: Tensor, at_tie: float = 0.5) -> Tensor:
    if at_tie == 1:
        return torch.where(loses, 0.0, d)
    return torch.where(loses, 0.0, torch.where(ties, d * at_tie if at_tie else 0.0, d))


@functools.cache
def _at_bound(is_tensor: bool) -> float:
    """The derivative of a clamp at its bound, which differs between torch's versions."""
    with unseen_by_modes(), torch.enable_grad():
        a = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(a.clamp_min(a.detach() if is_tensor else 0.0), a)[0].item()


def _under(d: Tensor, a: Tensor, high: Any) -> Tensor:
    return _share(d, a == high, ~(a <= high), _at_bound(isinstance(high, Tensor)))


def _clamped(d: Tensor, y: Tensor, a: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if low is None:
        return _under(d, a, high)
    d = d if high is None else _under(d, a.clamp_min(low), high)
    return _share(d, a == low, ~(a >= low), _at_bound(isinstance(low, Tensor)))


def _clamp_low(d: Tensor, y: Tensor, a: Tensor, low: Tensor, high: Any = None) -> Tensor:
    d = d if high is None else _under(d, a.clamp_min(low), high)
    return _share(d, a == low, ~(a <= low), 1 - _at_bound(True))


def _clamp_high(d: Tensor, y: Tensor, a: Tensor, low: Any, high: Tensor) -> Tensor:
    a = a if low is None else a.clamp_min(low)
    return _share(d, a == high, ~(a >= high), 1 - _at_bound(True))


def _base(d: Tensor, y: Tensor, a: Tensor, b: Any) -> Tensor:
    if isinstance(b, Tensor):
        return torch.where(b == 0, 0.0, d * (b * a ** (b - 1)))
    if b in (0, 1):
        return d if b else torch.zeros_like(d)
    return d * (b * (a if b == 2 else a ** (b - 1)))


def _exponent(d: Tensor, y: Tensor, a: Any, b: Tensor) -> Tensor:
    a = a if isinstance(a, Tensor) else torch.full_like(y, a)
    return d * torch.where((a == 0) & (b >= 0), 0.0, y * a.log())


def _over_squares(a: Tensor, b: Tensor) -> Tensor:
    squares = a * a + b * b
    return torch.where(squares == 0, 0.0, squares.reciprocal())


def _same(d: Tensor, *_: Any, **__: Any) -> Tensor:
    return d


def _flat(d: Tensor, *_: Any) -> Tensor:
    return torch.zeros_like(d)


#: For each operation, a formula for each argument; or None if that takes no derivative.
_FORMULAS: dict[str, Sequence[Formula | None]] = {
    "add": (_same, lambda d, y, a, b, alpha=1: _times(d, alpha)),
    "sub": (_same, lambda d, y, a, b, alpha=1: -_times(d, alpha)),
    "rsub": (lambda d, y, a, b, alpha=1: -_times(d, alpha), _same),
    "mul": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "div": (lambda d, y, a, b: d / b, lambda d, y, a, b: -d * (y / b)),
    "addcmul": (
        _same,
        lambda d, y, a, b, c, value=1: d * _times(c, value),
        lambda d, y, a, b, c, value=1: d * _times(b, value),
    ),
    "addcdiv": (
        _same,
        lambda d, y, a, b, c, value=1: _times(d, value) / c,
        lambda d, y, a, b, c, value=1: -d * (_times(b, value) / (c * c)),
    ),
    "lerp": (
        lambda d, y, a, b, weight: d * (1 - weight),
        lambda d, y, a, b, weight: d * weight,
        lambda d, y, a, b, weight: d * (b - a),
    ),
    "maximum": (
        lambda d, y, a, b: _share(d, a == b, a < b),
        lambda d, y, a, b: _share(d, a == b, a > b),
    ),
    "minimum": (
        lambda d, y, a, b: _share(d, a == b, a > b),
        lambda d, y, a, b: _share(d, a == b, a < b),
    ),
    "clamp": (_clamped, _clamp_low, _clamp_high),
    "clamp_min": (_clamped, _clamp_low),
    "clamp_max": (
        lambda d, y, a, b: _under(d, a, b),
        lambda d, y, a, b: _clamp_high(d, y, a, None, b),
    ),
    "where": (
        None,
        lambda d, y, chosen, a, b: _where(chosen, d),
        lambda d, y, chosen, a, b: _where(~chosen, d),
    ),
    "masked_fill": (
        lambda d, y, a, mask, value: _where(~mask, d),
        None,
        lambda d, y, a, mask, value: _where(mask, d),
    ),
    "pow": (_base, _exponent),
    "atan2": (
        lambda d, y, a, b: d * b * _over_squares(a, b),
        lambda d, y, a, b: d * -a * _over_squares(a, b),
    ),
    "hypot": (lambda d, y, a, b: d * (a / y), lambda d, y, a, b: d * (b / y)),
    "neg": (lambda d, y, a: -d,),
    "abs": (lambda d, y, a: d * a.sign(),),
    "relu": (lambda d, y, a: torch.where(y <= 0, 0.0, d),),
    "nan_to_num": (lambda d, y, a, *_: d * (a.abs() < math.inf),),
    "reciprocal": (lambda d, y, a: -d * (y * y),),
    "sqrt": (lambda d, y, a: d / (2 * y),),
    "rsqrt": (lambda d, y, a: -0.5 * d * y**3,),
    "exp": (lambda d, y, a: d * y,),
    "exp2": (lambda d, y, a: d * y * math.log(2),),
    "expm1": (lambda d, y, a: d * (y + 1),),
    "log": (lambda d, y, a: d / a,),
    "log2": (lambda d, y, a: d / (a * math.log(2)),),
    "log10": (lambda d, y, a: d / (a * math.log(10)),),
    "log1p": (lambda d, y, a: d / (a + 1),),
    "sin": (lambda d, y, a: d * a.cos(),),
    "cos": (lambda d, y, a: d * -a.sin(),),
    "tan": (lambda d, y, a: d * (1 + y * y),),
    "atan": (lambda d, y, a: d / (a * a + 1),),
    "sinh": (lambda d, y, a: d * a.cosh(),),
    "cosh": (lambda d, y, a: d * a.sinh(),),
    "tanh": (lambda d, y, a: d * (1 - y * y),),
    "sigmoid": (lambda d, y, a: d * (1 - y) * y,),
    "erf": (lambda d, y, a: 2 / math.sqrt(math.pi) * (-a * a).exp() * d,),
    **dict.fromkeys(("_to_copy", "alias", "clone"), (_same,)),
    **dict.fromkeys(("ceil", "floor", "round", "sgn", "sign", "trunc"), (_flat,)),
    **dict.fromkeys(("detach", "full_like", "ones_like", "without_fraction", "zeros_like"), ()),
}


def _guarded(formula: Formula, d: Tensor, y: Tensor, a: Tensor, *others: Any) -> Tensor:
    """For `safe_sqrt` and `safe_pow`, whose derivatives are 0 at 0."""
    zero = a == 0
    d, y, a = torch.where(zero, 0.0, d), torch.where(zero, 1.0, y), torch.where(zero, 1.0, a)
    return torch.where(zero, 0.0, formula(d, y, a, *others))


def _formulas(node: Node) -> list[tuple[Value, Formula]]:
    """The operands that a derivative goes on to, each with its formula."""
    if not node.results[0].dtype.is_floating_point:
        return []
    found = []
    for operand, formula in zip(node.args, _FORMULAS[node.name], strict=False):
        if formula and isinstance(operand, Value) and operand.dtype.is_floating_point:
            guarded = functools.partial(_guarded, formula)
            found.append((operand, guarded if node.op in PRIMITIVES else formula))
    return found


def has_derivative(graph: Graph) -> bool:
    floats = [node for node in graph.nodes if node.results[0].dtype.is_floating_point]
    return all([node.name in _FORMULAS for node in floats])


def varying(graph: Graph, inputs: Collection[int]) -> set[Value]:
    """The values that have a derivative with respect to the inputs at these places."""
    found = {graph.inputs[n].value for n in inputs}
    for node in graph.nodes:
        if any([operand in found for operand, _ in _formulas(node)]):
            found.add(node.results[0])
    return found


class Cotangent(NamedTuple):
    """The key of a derivative's port: the cotangent of the port at this place in the graph."""

    port: int


class Given(NamedTuple):
    """An output that has a cotangent."""

    port: int
    #: The cotangent's. A total's may be wider than its terms.
    dtype: torch.dtype


@functools.lru_cache(maxsize=512)
def derivative(graph: Graph, wanted: tuple[int, ...], given: tuple[Given, ...]) -> Graph:
    """From the cotangents of the `given` outputs to those of the `wanted` inputs that they reach.

    Those are places among the ports. It works the graph's values out again from the inputs, which
    have their places as keys. Every cotangent has an entry for each element, a scalar's too.
    """
    tracer, followed = Tracer(), varying(graph, wanted)
    cotangents: dict[Value, Tensor] = {}

    def add(value: Value, d: Tensor) -> None:
        d = cast(d, value.dtype)
        cotangents[value] = cotangents[value] + d if value in cotangents else d

    with building(), tracer:
        values = {value: tracer.constant(tensor) for value, tensor in graph.constants.items()}
        for n, (_, value, access) in enumerate(graph.inputs):
            values[value] = tracer.input(n, example(value.shape, value.dtype), value.kind, access)
        for node in graph.nodes:
            values[node.results[0]] = node.op(*filled(node.args, values), **node.kwargs)
        for n, dtype in given:
            d = tracer.input(Cotangent(n), example(STAND_IN, dtype), Kind.ELEMENT, "element")
            add(graph.ports[n].value, d)
        for node in reversed(graph.nodes):
            result = node.results[0]
            for operand, formula in _formulas(node) if result in cotangents else ():
                if operand in followed:
                    arguments = cotangents[result], values[result], *filled(node.args, values)
                    add(operand, formula(*arguments, **node.kwargs))
        reached = [n for n in wanted if graph.inputs[n].value in cotangents]
        found = [tracer.value_of(cotangents[graph.inputs[n].value]) for n in reached]
    outputs = [Port(Cotangent(n), v, "element") for n, v in zip(reached, found, strict=True)]
    return with_own_outputs(tracer.graph([]).sliced(outputs))
