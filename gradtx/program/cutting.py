"""Cutting the work on one leaf into parts, each of which loops over one shape.

A leaf with sums along axes also has *reduced* tensors, such as one number for each row. Work on
those alone gets loops of its own, so that it is done once a row and not once an element.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from gradtx.graph.nodes import ALONG_AXES, Graph, Kind, Port, Value
from gradtx.graph.reductions import Shape, true_shapes
from gradtx.graph.rewrites import with_own_outputs
from gradtx.recording.step_graph import LeafValues
from gradtx.recording.temporaries import Temporary
from gradtx.step import plan as p


class Part(NamedTuple):
    graph: Graph
    #: The whole shape that it loops over, if that is reduced. None stands for the leaf's elements.
    over: Shape | None
    #: For each port, its whole shape if it is reduced.
    shapes: tuple[Shape | None, ...]


def _shapes(graph: Graph, values: LeafValues, leaf: Shape) -> dict[Value, Shape]:
    tensors = [port.key for port in graph.inputs if port.access != "scalar"]
    return true_shapes(graph, {key: values.shapes.get(key, leaf) for key in tensors})


def _loop_of(port: Port, values: LeafValues) -> Shape | None:
    """What the loop that makes an output goes over."""
    key = port.key
    if port.access in ALONG_AXES:
        how = values.sums[key]  # type: ignore[index]
        return None if how.over_leaf else how.span.shape
    if isinstance(key, Temporary) and isinstance(key.of, p.Slot):
        key = key.of
    return values.shapes.get(key)


def early_values(graph: Graph, values: LeafValues, leaf: Shape) -> list[Value]:
    """The reduced values that are computed for work on the leaf's elements to read."""
    shapes = _shapes(graph, values, leaf)

    def is_small(value: Value) -> bool:
        return value.kind is Kind.REDUCED and shapes[value] != leaf

    read = [v for node in graph.nodes if not is_small(node.results[0]) for v in node.reads]
    return [value for value in dict.fromkeys(read) if is_small(value) and graph.producer(value)]


def _part(graph: Graph, over: Shape | None, shapes: dict[object, Shape]) -> Part:
    def is_one_number(port: Port) -> bool:
        return port.key in shapes and shapes[port.key] != over and math.prod(shapes[port.key]) == 1

    inputs = [
        port._replace(access="repeated") if is_one_number(port) else port for port in graph.inputs
    ]
    graph = with_own_outputs(replace(graph, inputs=tuple(inputs)))
    in_memory = ("element", *ALONG_AXES)
    own = [shapes.get(port.key) if port.access in in_memory else None for port in graph.ports]
    return Part(graph, over, tuple(own))


def cut(graph: Graph, values: LeafValues, leaf: Shape, has_room: Collection[Value]) -> list[Part]:
    """The parts, in an order in which none overwrites what a later one reads.

    Args:
        has_room: The values for which the step's table has a place.
    """
    loops: dict[Shape | None, list[Port]] = {}
    for port in graph.outputs:
        loops.setdefault(_loop_of(port, values), []).append(port)
    shapes: dict[object, Shape] = {**values.shapes}  # type: ignore[dict-item]
    shapes.update({Temporary("", key): shape for key, shape in values.shapes.items()})  # type: ignore[arg-type]
    parts = []
    if None in loops:
        outputs = loops.pop(None)
        work = graph.sliced(outputs)
        true = _shapes(work, values, leaf)
        early: dict[Shape, list[Port]] = {}
        for value in filter(has_room.__contains__, early_values(work, values, leaf)):
            port = Port(Temporary("", value), value, "element")
            shapes[port.key] = true[value]
            early.setdefault(true[value], []).append(port)
        parts += [_part(graph.sliced(ports), over, shapes) for over, ports in early.items()]
        given = {port.value: port for ports in early.values() for port in ports}
        parts.append(_part(graph.sliced(outputs, given), None, shapes))
    # A loop reads only tensors with no more axes than its own, so the larger go first.
    reduced = sorted([over for over in loops if over is not None], key=lambda over: over.count(1))
    return parts + [_part(graph.sliced(loops[over]), over, shapes) for over in reduced]
