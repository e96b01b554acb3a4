"""Keeping a plan's graph true to rules whose Python may do something else at each step.

Each method that has not declared `trace_once` is traced again, once a step. If only a number or a
captured tensor differs, that is an input of the same graph. Anything else is another graph.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.graph.methods import Trace
from gradtx.graph.numbers import Numbers, differences, split_numbers
from gradtx.graph.tracer import Captured
from gradtx.recording.record import DecodedSlots, record
from gradtx.recording.step_graph import OwnInput, StepGraph, TracedCall
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.lower import lower
from gradtx.step.traces import Traces

#: How many graphs of one plan are remembered.
_GRAPHS = 8


class CurrentGraph(NamedTuple):
    graph: StepGraph
    #: This step's values of the inputs that come from the rules themselves.
    inputs: Mapping[Hashable, float | Tensor]


class _Retraced(NamedTuple):
    key: tuple[Any, ...]
    trace: Trace
    structure: list[Any]
    numbers: Numbers

    def fits(self, call: TracedCall) -> bool:
        if self.trace is call.trace:
            return True
        if (self.key, self.structure) != (call.key, call.structure):
            return False
        return differences(call.numbers, self.numbers) <= call.varying


def _retraced(call: TracedCall, traces: Traces) -> _Retraced:
    trace = call.trace if call.again is None else call.again(traces)
    if trace is call.trace:
        return _Retraced(call.key, trace, call.structure, call.numbers)
    return _Retraced(call.key, trace, *split_numbers(trace))


def _starts_with(graph: StepGraph, found: Sequence[_Retraced]) -> bool:
    return len(graph.traced) >= len(found) and all(map(_Retraced.fits, found, graph.traced))


def _current(graph: StepGraph, found: Sequence[_Retraced | TracedCall]) -> CurrentGraph:
    inputs: dict[Hashable, float | Tensor] = {Captured(n): t for n, t in enumerate(graph.captured)}
    for n, (call, now) in enumerate(zip(graph.traced, found, strict=True)):
        inputs.update({OwnInput(n, Captured(k)): t for k, t in enumerate(now.trace.captured)})
        inputs.update({OwnInput(n, place): now.numbers[place] for place in call.varying})
    return CurrentGraph(graph, inputs)


class Graphs:
    """The graphs that one plan has come to, the latest first. Threads may share it.

    Its route keeps it, so it must not keep the route.
    """

    def __init__(self, plan: p.Plan, decoded: DecodedSlots) -> None:
        self.plan, self._decoded = plan, decoded
        self._known: list[StepGraph] = []
        self._unchanging: CurrentGraph | None = None

    def forget(self) -> None:
        """The next step is traced from the start."""
        self._known, self._unchanging = [], None

    def current(self, route: Route) -> CurrentGraph:
        """The graph of this step. Each method is called once, so that its random draws are fair."""
        if self._unchanging is not None:
            return self._unchanging
        known, traces = self._known, Traces()
        graph, found = known[0] if known else None, list[_Retraced]()
        while graph is not None and len(found) < len(graph.traced):
            call = graph.traced[len(found)]
            found.append(_retraced(call, traces))
            if not found[-1].fits(call):
                graph = next((other for other in known if _starts_with(other, found)), None)
        if graph is None:
            earlier = [call for other in known for call in other.traced]
            graph = record(route, self.plan, self._decoded, traces, earlier)
            current = _current(graph, graph.traced)
        else:
            current = _current(graph, found)
        self._known = [graph, *[other for other in known if other is not graph]][:_GRAPHS]
        if all([call.again is None for call in graph.traced]):
            self._unchanging = current
        return current


def graphs_for(
    route: Route,
    stages: Sequence[Stage],
    only: str | tuple[str, ...] | None = None,
    overrides: tuple[p.Override, ...] = (),
    previews: tuple[str, ...] = (),
    decoded: DecodedSlots = frozenset(),
) -> Graphs:
    """Those of the plan that `lower` makes from these arguments."""

    def make() -> Graphs:
        return Graphs(lower(route, stages, only, overrides, previews), decoded)

    return route.derived(("graphs", tuple(stages), only, overrides, previews, decoded), make)
