"""Rewrites of a graph of work on elements, each of which makes it fit one situation."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

import torch

from gradtx.graph.nodes import Access, Graph, Kind, Node, Port, Value, filled

_aten = torch.ops.aten


def _like(value: Value, dtype: torch.dtype | None = None) -> Value:
    return replace(value, number=-value.number - 1, dtype=dtype or value.dtype)


def _pruned(graph: Graph) -> Graph:
    return graph.sliced(graph.outputs)


def substituted(graph: Graph, others: Mapping[Value, Value]) -> Graph:
    """The graph with other values, which come earlier, read in place of some."""
    if not others:
        return graph

    def final(value: Value) -> Value:
        return final(others[value]) if value in others else value

    nodes = []
    for node in graph.nodes:
        reads = {value: final(value) for value in node.reads}
        args = tuple(filled(node.args, reads))
        kwargs = {name: filled(item, reads) for name, item in node.kwargs.items()}
        nodes.append(node._replace(args=args, kwargs=kwargs, reads=tuple(map(final, node.reads))))
    outputs = [port._replace(value=final(port.value)) for port in graph.outputs]
    return _pruned(replace(graph, outputs=tuple(outputs), nodes=tuple(nodes)))


def with_zeros(graph: Graph, values: Collection[Value], like: Port) -> Graph:
    """The graph with zeros for some values. They get their shape from the input `like`."""
    present = [port.value for port in graph.inputs] + [node.results[0] for node in graph.nodes]
    zeros = [
        Node("zeros_like", _aten.zeros_like, (like.value,), {"dtype": v.dtype}, (v,), (like.value,))
        for v in present
        if v in values
    ]
    if not zeros:
        return graph
    inputs = [port for port in graph.inputs if port.value not in values and port != like]
    nodes = [node for node in graph.nodes if node.results[0] not in values]
    return _pruned(replace(graph, inputs=(like, *inputs), nodes=(*zeros, *nodes)))


def _choices(graph: Graph) -> list[tuple[Node, Hashable]]:
    """Each `where` whose condition is a scalar input, with that input's key."""
    keys = {port.value: port.key for port in graph.inputs if port.access == "scalar"}
    return [(n, keys[n.args[0]]) for n in graph.nodes if n.name == "where" and n.args[0] in keys]


def _is_zero(graph: Graph, value: Value) -> bool:
    return value in graph.constants and not graph.constants[value].item()


def _can_stand_for(value: Value, result: Value) -> bool:
    return not value.is_scalar and value.dtype is result.dtype


def with_known_flags(graph: Graph, flags: Mapping[Hashable, bool], like: Port) -> Graph:
    """The graph without the branches that some flags rule out."""
    chosen, zeros = {}, set()
    for node, key in _choices(graph):
        if key not in flags:
            continue
        branch, result = node.args[1 if flags[key] else 2], node.results[0]
        if _can_stand_for(branch, result):
            chosen[result] = branch
        elif _is_zero(graph, branch) and result.kind is Kind.ELEMENT:
            zeros.add(result)
    return substituted(with_zeros(graph, zeros, like), chosen)


def without_needless_choices(graph: Graph) -> Graph:
    """Drop each `where` whose result is only used while its flag is true.

    Every stage behind a gate zeroes its update while that is shut, but only the last needs to.
    """
    for key in dict.fromkeys([key for _, key in _choices(graph)]):
        choices = [node for node, own in _choices(graph) if own == key]
        shut = {node.results[0]: node.args[2] for node in choices}
        needed = {port.value for port in graph.outputs}
        for node in reversed(graph.nodes):
            result = node.results[0]
            if result in needed:
                needed.update([shut[result]] if result in shut else node.reads)
        opened = {node.results[0]: node.args[1] for node in choices}
        graph = substituted(
            graph, {r: v for r, v in opened.items() if r not in needed and _can_stand_for(v, r)}
        )
    return graph


def without_aliases(graph: Graph) -> Graph:
    """For where no derivative is taken, so that `detach` does nothing."""
    aliases = [node for node in graph.nodes if node.name in ("alias", "detach")]
    return substituted(graph, {node.results[0]: node.reads[0] for node in aliases})


def with_port(graph: Graph, old: Hashable, key: Hashable, access: Access) -> Graph:
    """The graph with another key and access for the input that has the key `old`."""
    inputs = [Port(key, port.value, access) if port.key == old else port for port in graph.inputs]
    return replace(graph, inputs=tuple(inputs))


def with_input_dtype(graph: Graph, key: Hashable, dtype: torch.dtype) -> Graph:
    """The graph with an input that comes in another dtype, and is converted."""
    for n, port in enumerate(graph.inputs):
        if port.key == key and port.value.dtype is not dtype:
            given, options = _like(port.value, dtype), {"dtype": port.value.dtype}
            node = Node("_to_copy", _aten._to_copy, (given,), options, (port.value,), (given,))
            inputs = *graph.inputs[:n], port._replace(value=given), *graph.inputs[n + 1 :]
            return replace(graph, inputs=inputs, nodes=(node, *graph.nodes))
    return graph


def with_own_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input, or a view of one: the input may be overwritten first."""
    borrowed = {port.value for port in graph.inputs}
    for node in graph.nodes:
        if getattr(node.op, "is_view", False) and node.reads[0] in borrowed:
            borrowed.update(node.results)
    nodes, outputs = list(graph.nodes), []
    for port in graph.outputs:
        value = port.value
        if port.access == "element" and value in borrowed:
            nodes.append(Node("clone", torch.clone, (value,), {}, (_like(value),), (value,)))
            value = nodes[-1].results[0]
        outputs.append(port._replace(value=value))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
