"""Rewrites a decayed step, so that it takes half as many trips through memory."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection

import torch

from gradtx.graph.nodes import Graph, Node, Value
from gradtx.graph.rewrites import substituted


class _Rewrite:
    def __init__(self, graph: Graph, elements: Collection[Value]) -> None:
        self._sources = {node.results[0]: node for node in graph.nodes}
        self._elements, self._numbers = elements, itertools.count(-(2**30), -1)
        self.nodes: list[Node] = []

    def operands(self, name: str, value: Value) -> tuple[Value, ...] | None:
        """Those of the call that gives `value`, if it has this name and two of its own dtype."""
        node = self._sources.get(value)
        if node is None or node.name != name or node.kwargs or len(node.reads) != 2:
            return None
        return node.reads if all([one.dtype == value.dtype for one in node.reads]) else None

    def by_scalar(self, name: str, value: Value) -> tuple[Value, ...] | None:
        """The same, if only the first operand has elements."""
        found = self.operands(name, value)
        return found if found and found[1] not in self._elements else None

    def is_finite_part(self, value: Value, of: Value) -> bool:
        node = self._sources.get(value)
        if node is None or node.name != "nan_to_num":
            return False
        return node.args[0] is of and repr(node.args[1:]) == "(nan, 0.0, 0.0)"

    def call(self, name: str, first: Value, second: Value | float) -> Value:
        result = Value(next(self._numbers), first.dtype, first.shape, first.kind)
        reads = (first, second) if isinstance(second, Value) else (first,)
        self.nodes.append(Node(name, getattr(torch, name), (first, second), {}, (result,), reads))
        return result

    def scaled(self, value: Value, factor: Value) -> Value:
        """`value * factor`. In `a / scalar / b`, the factor joins the scalar."""
        quotient = self.operands("div", value)
        top = quotient and self.by_scalar("div", quotient[0])
        if not (quotient and top):
            return self.call("mul", value, factor)
        divisor = self.call("div", top[1], factor)
        return self.call("div", self.call("div", top[0], divisor), quotient[1])

    def stepped(self, result: Value) -> Value | None:
        """A cheaper `result`, if that is a parameter plus its decayed step."""
        total = self.operands("add", result)
        step = total and self.by_scalar("mul", total[1])
        terms = step and self.operands("add", step[0])
        pull = terms and self.by_scalar("mul", terms[1])
        if not (total and step and terms and pull and self.is_finite_part(pull[0], total[0])):
            return None
        param, rate, decay = total[0], step[1], pull[1]
        kept = self.call("mul", param, self.call("add", self.call("mul", rate, decay), 1.0))
        return self.call("add", kept, self.scaled(terms[0], rate))


def with_decay_first(graph: Graph, elements: Collection[Value]) -> Graph:
    """`p + (u + finite(p) decay) rate` as `p (1 + decay rate) + u rate`, which is torch's form.

    There an infinite weight stays infinite by itself.
    """
    rewrite = _Rewrite(graph, elements)
    uses = Counter([value for node in graph.nodes for value in node.reads])
    uses.update([port.value for port in graph.outputs])
    cheaper: dict[Value, Value] = {}
    for node in graph.nodes:
        rewrite.nodes.append(node)
        result = node.results[0]
        # If anything else reads the step, that has to be worked out anyway.
        if node.name == "add" and uses[node.reads[-1]] == 1 and (other := rewrite.stepped(result)):
            cheaper[result] = other
    longer = dataclasses.replace(graph, nodes=tuple(rewrite.nodes))
    return dataclasses.replace(substituted(longer, cheaper), inputs=graph.inputs)
