"""The graph of one whole step.

It has the scalar work, and the work on the elements of each kind of leaf. Four kinds of node are
gradtx's own: an `entry` takes a leaf's number from a scalar, and the three `Barrier`s, none of
which can be part of a loop over elements.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.cache import cached_property
from gradtx.core.hyper import is_scheduled
from gradtx.core.rules.maths import Sum
from gradtx.graph.methods import Trace
from gradtx.graph.nodes import Graph, Node, Port, Value
from gradtx.graph.numbers import NumberPlace, Numbers
from gradtx.graph.reductions import Shape
from gradtx.graph.tracer import Captured
from gradtx.recording.temporaries import Temporary
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.scalars import Collective
from gradtx.step.traces import Traces
from gradtx.step.whole.axes import Axes


class Reduction(NamedTuple):
    """Adds up each leaf's terms, for the statistics of a method."""

    call: p.MethodCall
    #: From 1 on, it is instead for one round of the `reduce` nodes inside the method.
    round: int = 0

    @property
    def key(self) -> Hashable:
        return (*self.call.key, self.round) if self.round else self.call.key


class AcrossRanks(NamedTuple):
    """Combines a scalar with those of other ranks."""

    on: p.StagePlan
    collective: Collective


class OpaqueCall(NamedTuple):
    """A method that is called on the real tensors."""

    call: p.MethodCall
    #: Why it cannot be fused, as in "calls cumsum".
    reason: str
    #: If it measures: what the node's results are parts of.
    statistics: Mapping[str, Sum]


Barrier: TypeAlias = Reduction | AcrossRanks | OpaqueCall


class AxisSum(NamedTuple):
    """How one leaf's `Totals` are taken."""

    span: Axes
    by_max: bool
    dtype: torch.dtype
    #: There is a term for each of the leaf's elements. Otherwise the terms are themselves reduced.
    over_leaf: bool


@dataclass(frozen=True, eq=False)
class LeafValues:
    """The graph's values for some leaves that are alike."""

    param: Port
    #: What each reduction or opaque call takes from such a leaf, by its key.
    taken: Mapping[Hashable, Sequence[Port]]
    #: The next value of each slot that may change.
    slots: Mapping[p.Slot, Value]
    #: The update; the same in the parameter's dtype; and the next parameter.
    update: Value | None
    narrow_update: Value | None
    next_param: Value | None
    #: The flag without which the last stage lets no update pass.
    passes: Value | None
    #: The result of each opaque call behind a gate, with the flag without which it is not made.
    skipped: Mapping[Value, Value]
    #: By their ports' keys, the whole shapes of the reduced slots, totals and terms. If there are
    #: any, all the leaves have one shape.
    shapes: Mapping[Hashable, Shape]
    sums: Mapping[Temporary, AxisSum]

    def values(self) -> list[Value]:
        ends = [self.update, self.narrow_update, self.next_param]
        taken = [port.value for ports in self.taken.values() for port in ports]
        return [*taken, *self.slots.values(), *[value for value in ends if value is not None]]


class OwnInput(NamedTuple):
    """The key of an input that comes from one of the `traced` calls."""

    call: int
    which: Captured | NumberPlace


class TracedCall(NamedTuple):
    """A trace in the graph that may change, or that reads tensors from outside."""

    #: It starts with the stage's name.
    key: tuple[Any, ...]
    trace: Trace
    structure: list[Any]
    numbers: Numbers
    #: The numbers that have been seen to change. They are inputs.
    varying: frozenset[NumberPlace]
    #: Traces the method again. None if its rule has declared that there is no need.
    again: Callable[[Traces], Trace] | None


@dataclass(frozen=True, eq=False)
class StepGraph:
    plan: p.Plan
    graph: Graph
    scalars: Mapping[p.Scalar, Value]
    arrays: Collection[p.Scalar]
    #: For each leaf: its values without a gradient, and with one.
    leaves: Sequence[tuple[LeafValues, LeafValues]]
    #: Where work on elements starts: each entry, and each opaque call's result, as an input.
    sources: Mapping[Value, Port]
    #: For each vector with an entry for each of some leaves, the places of those.
    places: Mapping[Value, Mapping[int, int]]
    #: The traces of each stage's methods, whether they are in the graph or not.
    traces: Mapping[str, Sequence[Trace]]
    traced: Sequence[TracedCall]
    #: Each stage's statistics that are scalars.
    statistics: Mapping[str, Sequence[Sum]]
    #: The tensors of the chain's own that gradtx's code reads, such as a seed.
    captured: Sequence[Tensor]

    @cached_property
    def barriers(self) -> list[Node]:
        return [node for node in self.graph.nodes if isinstance(node.op, Barrier)]

    @cached_property
    def gates(self) -> list[p.StagePlan]:
        return [on for on in self.plan.stages.values() if on.stage.opens]

    @cached_property
    def listening(self) -> list[p.StagePlan]:
        """The stages with scalars or trees that come from Python."""
        return [on for on in self.plan.stages.values() if on.called or on.stage.inputs]

    @cached_property
    def calls_schedules(self) -> bool:
        """Whether a user's function gives a hyperparameter."""
        return any([is_scheduled(on.stage.hypers[k]) for on in self.listening for k in on.called])

    @cached_property
    def users_stages(self) -> list[Stage]:
        return [on.stage for on in self.plan.stages.values() if not on.stage.vouched]

    @cached_property
    def opaque_calls(self) -> list[OpaqueCall]:
        return [node.op for node in self.barriers if isinstance(node.op, OpaqueCall)]

    def on_elements(self, values: Sequence[Value]) -> Graph:
        """The work on one leaf's elements that some values come from."""
        return self.graph.sliced([Port(v, v, "element") for v in values], self.sources)
