"""Cuts a graph that stores int8 in two, once it has found the level below each value.

As one loop, each block would be a chain of dependent instructions that is longer than a processor
looks ahead, and most of its units would idle. Two short loops over a few blocks overlap those.
"""

from __future__ import annotations

from typing import NamedTuple

from gradtx.graph.nodes import Graph, Port, Value


class Carried(NamedTuple):
    """The key of a value that the first half leaves in a buffer for the second."""

    value: Value


def halves(graph: Graph) -> list[Graph]:
    """Graphs to run in turn on the same elements: just `graph`, unless it writes scales."""
    if not any([port.access == "block" for port in graph.outputs]):
        return [graph]
    scaled = graph.dependents([node.results[0] for node in graph.nodes if node.name == "across"])
    levels = scaled & {node.results[0] for node in graph.nodes if node.name == "floor"}
    waiting = graph.dependents(
        [c.results[0] for c in graph.nodes if not levels.isdisjoint(c.reads)]
    )
    # The first half may overwrite what these come from, so the second cannot work them out again.
    early = graph.dependents([p.value for p in graph.inputs if p.access in ("element", "block")])
    early -= waiting
    read = [value for node in graph.nodes if node.results[0] in waiting for value in node.reads]
    carried = [Port(Carried(v), v, "element") for v in dict.fromkeys(read) if v in early]
    first = [port for port in graph.outputs if port.value not in waiting]
    second = [port for port in graph.outputs if port.value in waiting]
    return [
        graph.sliced([*first, *carried]),
        graph.sliced(second, {port.value: port for port in carried}),
    ]
