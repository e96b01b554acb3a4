"""What to call for a graph: multi-tensor operations where torch has them, in place where safe."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.foreach.decay import with_decay_first
from gradtx.graph.nodes import Graph, Node, Value
from gradtx.graph.replay import function_for

_UNARY = {"abs", "cos", "exp", "floor", "log", "neg", "reciprocal", "sign", "sin", "sqrt", "tanh"}
#: How many operands each takes. A number, or one for each tensor, may be the last of these.
TAKE_NUMBERS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "maximum", "minimum"), 2),
    "lerp": 3,
}
_OPERANDS = {**dict.fromkeys(_UNARY, 1), **TAKE_NUMBERS, "addcmul": 3, "addcdiv": 3}
#: A fourth operand of these is a scalar, which multiplies the product or divides the quotient.
_SCALED = ("addcmul", "addcdiv")
#: The bytes an element that a call of gradtx's own takes while it runs.
_SCRATCH = {"to_bfloat16": 12, "random_bits": 32, "across": 5}
_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}


class ForeachCall(NamedTuple):
    node: Node
    #: The call for single tensors.
    function: Callable[..., Tensor]
    #: It reads only scalars; or else torch has it for lists of tensors, or has not.
    on_scalars: bool
    multi_tensor: bool
    #: It may overwrite its first operand.
    in_place: bool
    #: The values that nothing reads after it.
    spent: tuple[Value, ...]


def _is_multi_tensor(node: Node, elements: Collection[Value]) -> bool:
    dtype = node.results[0].dtype
    return (
        _OPERANDS.get(node.name) == len(node.args[:3] if node.name in _SCALED else node.args)
        and not node.kwargs
        and dtype.is_floating_point
        and all(value.dtype == dtype for value in node.reads)
        and isinstance(node.args[0], Value)
        and node.args[0] in elements
    )


def _elements_first(node: Node, elements: Collection[Value]) -> Node:
    if node.name in _COMMUTATIVE and len(node.args) == len(node.reads) == 2 and not node.kwargs:
        if node.args[0] not in elements:
            return node._replace(args=node.args[::-1], reads=node.reads[::-1])
    return node


def _merged(graph: Graph, elements: Collection[Value]) -> list[Node]:
    """The calls, with `a + b * c` and `a + b / c` as one each, also where `b` is scaled first."""
    uses = Counter(
        [port.value for port in graph.outputs] + [v for c in graph.nodes for v in c.reads]
    )
    nodes: dict[Value, Node] = {}

    def only_use_of(name: str, value: Value) -> tuple[Value, ...]:
        """The two operands of the call that gives `value`, if it has this name and can go."""
        node = nodes.get(value)
        fits = node and node.name == name and uses[value] == 1 and _is_multi_tensor(node, elements)
        return node.reads if node and fits and len(node.reads) == 2 else ()

    def merges(base: Value, term: Value) -> Iterator[tuple[str, tuple[Value, ...], list[Value]]]:
        """Each call that could give `base + term`: its name, operands, and the values it spares."""
        if product := only_use_of("mul", term):
            yield "addcmul", (base, *product), [term]
            left = only_use_of("mul", product[0])
            if left and left[1] not in elements and product[1] in elements:
                yield "addcmul", (base, left[0], product[1], left[1]), [term, product[0]]
        if (quotient := only_use_of("div", term)) and quotient[1] in elements:
            yield "addcdiv", (base, *quotient), [term]
            if (top := only_use_of("div", quotient[0])) and top[1] not in elements:
                yield "addcdiv", (base, top[0], quotient[1], top[1]), [term, quotient[0]]

    for node in [_elements_first(node, elements) for node in graph.nodes]:
        if node.name == "add" and _is_multi_tensor(node, elements) and len(node.reads) == 2:
            orders = [pair for pair in (node.reads, node.reads[::-1]) if pair[0] in elements]
            if found := [merge for base, term in orders for merge in merges(base, term)]:
                name, args, spared = max(found, key=lambda merge: len(merge[2]))
                node = Node(name, getattr(torch, name), args, {}, node.results, args)
                for value in spared:
                    del nodes[value]
        nodes[node.results[0]] = node
    return list(nodes.values())


def converts_floats(node: Node) -> bool:
    dtypes = [value.dtype for value in (*node.reads, *node.results)]
    return node.name == "_to_copy" and all(dtype.is_floating_point for dtype in dtypes)


def _without_last_casts(graph: Graph) -> Graph:
    """The copy to an output's memory converts too."""
    computed = {node.results[0] for node in graph.nodes}
    sources = {
        c.results[0]: c.reads[0]
        for c in graph.nodes
        if converts_floats(c) and c.reads[0] in computed
    }
    outputs = [
        port._replace(value=sources.get(port.value, port.value))
        if port.access == "element"
        else port
        for port in graph.outputs
    ]
    return dataclasses.replace(graph.sliced(outputs), inputs=graph.inputs)


def _elements_of(graph: Graph) -> set[Value]:
    """The values that differ from element to element."""
    sources = [port.value for port in graph.inputs if port.access not in ("scalar", "repeated")]
    return graph.dependents(sources)


def _fill_where(values: Tensor, mask: Tensor, filling: Any) -> Tensor:
    """`masked_fill`, which would read a tensor's value on the host."""
    return torch.where(mask, filling, values)


def _with_norms(graph: Graph) -> tuple[Graph, dict[Hashable, float]]:
    """Totals of squares or sizes as norms, which need no terms in memory; and each one's order."""
    outputs, orders = [], {}
    for port in graph.outputs:
        node = graph.producer(port.value) if port.access in ("sum", "max") else None
        if node is not None and node.name != "sqrt" and _is_size(node):
            order = 2 if node.name == "mul" else 1
            if port.value.dtype.is_floating_point and (port.access == "sum" or order == 1):
                orders[port.key] = order if port.access == "sum" else math.inf
                port = port._replace(value=node.reads[0])
        outputs.append(port)
    return dataclasses.replace(graph.sliced(outputs), inputs=graph.inputs), orders


class ForeachPlan:
    """The operations of one graph. On the CPU, torch's norms are slow and lose digits."""

    def __init__(self, graph: Graph, on_cpu: bool) -> None:
        #: The order of each statistic that is taken as a norm, by its key.
        graph, self.norms = (graph, {}) if on_cpu else _with_norms(graph)
        self.graph = graph = with_decay_first(_without_last_casts(graph), _elements_of(graph))
        self.constants = [(value, tensor.item()) for value, tensor in graph.constants.items()]
        elements = _elements_of(graph)
        nodes = _merged(graph, elements)
        last = {value: n for n, node in enumerate(nodes) for value in node.reads}
        last |= {port.value: len(nodes) for port in graph.outputs}
        viewing = [node for node in nodes if getattr(node.op, "is_view", False)]
        views = {value for node in viewing for value in (*node.reads, *node.results)}
        own = {node.results[0] for node in nodes if node.name != "across"} - views

        # For each result that could take the memory of its call's first operand, that operand.
        reused = {
            node.results[0]: node.args[0]
            for n, node in enumerate(nodes)
            if _is_multi_tensor(node, elements)
            if last[node.args[0]] == n and node.args[0] not in views
        }
        #: The keys of the outputs that the operations leave in their places.
        self.placed: set[Hashable] = set()
        homes = {port.key: port.value for port in graph.inputs if port.access == "element"}
        for key, value, _ in graph.outputs:
            first = value
            while first in reused:
                first = reused[first]
            if first is not value and first is homes.get(key):
                self.placed.add(key)
                own.add(first)

        self.operations: list[ForeachCall] = []
        for n, node in enumerate(nodes):
            spent = tuple({value: None for value in node.reads if last[value] == n})
            multi_tensor = _is_multi_tensor(node, elements)
            result = node.results[0]
            in_place = result in reused and reused[result] in own
            function = _fill_where if node.name == "masked_fill" else function_for(node)
            self.operations.append(
                ForeachCall(node, function, result not in elements, multi_tensor, in_place, spent)
            )
        #: The inputs that some operation takes as one flat tensor. Others can then do so too.
        joining = [op.node for op in self.operations if not op.multi_tensor]
        read = {v for node in joining if not converts_floats(node) for v in node.reads}
        self.joined = [value for value in homes.values() if value in read]
        #: The terms of sums that cannot be negative.
        self.sizes = {node.results[0] for node in nodes if _is_size(node)}

    def bytes_per_element(self, on_host: Collection[Hashable]) -> int:
        """About how much its temporaries take at their peak. The host has some of the scalars."""
        graph = self.graph
        vectors = [port for port in graph.inputs if isinstance(port.key, Value) and port.key.shape]
        on_device = graph.dependents([port.value for port in vectors if port.key not in on_host])
        on_device -= _elements_of(graph)
        live = {port.value: 4 for port in graph.inputs if port.access in ("position", "block")}
        live.update({value: value.dtype.itemsize for value in self.joined})
        flat, peak = set(live), 1
        for node, _, on_scalars, multi_tensor, in_place, spent in self.operations:
            result, scratch = node.results[0], _SCRATCH.get(node.name, 0)
            if on_scalars:
                continue
            apart = [value for value in node.reads if not (value.is_scalar or value in flat)]
            if not (multi_tensor or converts_floats(node)):  # They are joined.
                live.update({value: live.get(value, 0) + value.dtype.itemsize for value in apart})
                flat.update(apart)
            elif multi_tensor:
                # A scalar on the device is spread over the elements, and may take its own call.
                scratch += 2 * result.dtype.itemsize * len(on_device.intersection(node.reads))
            if not multi_tensor or not apart:
                flat.add(result)
            live[result] = live.pop(node.args[0], 0) if in_place else result.dtype.itemsize
            peak = max(peak, sum(live.values()) + scratch)
            for value in spent:
                live.pop(value, None)
        return peak


def _is_size(node: Node) -> bool:
    return node.name in ("abs", "sqrt") or (node.name == "mul" and node.args[0] is node.args[1])
