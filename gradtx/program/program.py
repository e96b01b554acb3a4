"""A program: a step's graph, scheduled into scalar work and passes over the leaves.

It holds no tensor of a model, so all optimizers with the same graph share it.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from gradtx.backends.foreach.launch import Foreach
from gradtx.backends.table import Homes, Kernels, Routine, ScalarBackend, ScalarStore
from gradtx.core.cache import cached_property
from gradtx.graph.nodes import Graph, Node, Value
from gradtx.program.layout import TableLayout
from gradtx.program.passes import Ending, Pass
from gradtx.recording.step_graph import OpaqueCall, StepGraph
from gradtx.step import plan as p


class ScalarWork(NamedTuple):
    """That between two barriers."""

    stages: tuple[str, ...]
    graph: Graph
    run: Routine
    #: Why a back end that compiles could not compile this, if so.
    obstacle: str | None


class Measuring(NamedTuple):
    """A pass that gives the leaves' parts of some statistics."""

    parts: tuple[Value, ...]
    pass_: Pass


class DirectCall(NamedTuple):
    """An opaque call, after a pass that works out its input."""

    opaque: OpaqueCall
    #: If it measures, the leaves' parts of its statistics.
    parts: tuple[Value, ...]
    feed: Pass
    #: The same pass, for each of the program's batches that has some of its leaves.
    feeds: Mapping[int, Pass] = {}

    @property
    def call(self) -> p.MethodCall:
        return self.opaque.call


class LeafBatch(NamedTuple):
    """Some leaves that are finished together, after all the tasks."""

    #: The calls that have been put off, each with its feed for these leaves.
    calls: Sequence[tuple[DirectCall, Pass]]
    last: Pass


#: A `Node` is a collective.
Task: TypeAlias = ScalarWork | Measuring | DirectCall | Node


@dataclass(frozen=True, eq=False)
class ScalarHome:
    """The scalars that live on one device."""

    device: torch.device
    backend: ScalarBackend
    #: Those that a step is given, by their keys.
    inputs: Mapping[Hashable, Value]
    #: Those that it reads from the state, and those that it writes there.
    held: Homes
    changed: Homes
    load: Routine
    store: Routine

    def first_scalars(self, present: Sequence[bool], groups: p.GroupValues) -> ScalarStore:
        """The scalars that steps start with, while these leaves have gradients."""
        steady = {p.present(""): present, **groups}
        return self.backend.new_store(
            {self.inputs[key]: values for key, values in steady.items() if key in self.inputs}
        )


@dataclass(frozen=True, eq=False)
class HostScalars:
    """While the leaves are on a device: the scalars that follow from counts and Python's numbers.

    They live on the CPU, and are worked out first. So the host knows that a gate is shut without a
    wait, and has plain numbers for torch's multi-tensor operations.
    """

    home: ScalarHome
    work: ScalarWork
    values: frozenset[Value]
    #: For each flag that is on the device, conditions on the host that must all hold for it to.
    conditions: Mapping[Value, Sequence[Value]]
    #: For each such flag that the host waits for, its other conditions. It reads those of rank 0.
    to_read: Mapping[Value, Sequence[Value]]
    #: Those that compiled code on the device reads.
    sent: Sequence[Value]

    def numbers(self, store: ScalarStore, value: Value) -> Sequence[float] | None:
        """A scalar's elements, if the host can tell them."""
        if value in self.values:
            return store.numbers(value)
        # As when `accumulate` is in the middle of a window, whatever the weights on the device are.
        conditions = [store.numbers(one) or () for one in self.conditions.get(value, ())]
        return None if all(map(any, conditions)) else [False]


@dataclass(frozen=True, eq=False)
class Program:
    graph: StepGraph
    layout: TableLayout
    ending: Ending
    #: Autograd and `vmap` can follow it. Its table has no addresses.
    differentiable: bool
    #: The scalars that are with the leaves; and any others.
    scalars: ScalarHome
    host: HostScalars | None
    #: None if nothing is compiled.
    kernels: Kernels | None
    foreach: Foreach

    #: A step, in order: read the state's scalars, do the tasks, and then write.
    tasks: Sequence[Task]
    batches: Sequence[LeafBatch]
    #: For the leaves that are in no batch.
    last: Pass
    #: All that does not fuse, whether it is among the tasks or has been put off.
    calls: Sequence[DirectCall]

    #: The leaves for which a stage asks which elements a sparse gradient stores.
    patterned: Sequence[int]
    #: The leaves that can go by the rows of a sparse gradient, each with `Room.adds`.
    by_rows: Mapping[int, bool]
    #: Those of them whose positions are read.
    positioned: Collection[int]
    written: Collection[p.Slot]
    #: The places of all the state's scalars that change.
    stored: list[int]

    @property
    def plan(self) -> p.Plan:
        return self.graph.plan

    @cached_property
    def pass_count(self) -> int:
        feeds = sum([len(call.feeds) for call in self.calls])
        return len(self.tasks) + len(self.batches) + feeds + 1

    @cached_property
    def homes(self) -> list[ScalarHome]:
        return [self.scalars] if self.host is None else [self.host.home, self.scalars]
