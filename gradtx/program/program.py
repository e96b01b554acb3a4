"""A program: a plan's steps, grouped into stretches of scalar work and passes over the leaves.

It holds no tensor of a model, so all optimizers with the same plan share it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradtx.backends.table import Kernels, Routine, ScalarBackend, ScalarStore
from gradtx.core.rules.maths import Sum
from gradtx.graph.nodes import Tape
from gradtx.program.layout import TableLayout
from gradtx.program.passes import Pass, Work
from gradtx.routing.routes import Recent
from gradtx.run.memory import LeafMemory
from gradtx.run.tracing import Ending
from gradtx.step import plan as p


class Stretch(NamedTuple):
    """The scalar work between two passes."""

    stages: tuple[str, ...]
    tape: Tape
    run: Routine
    #: Why a back end that compiles could not compile this, if so.
    obstacle: str | None


class Exchange(NamedTuple):
    """Statistics that need other ranks."""

    on: p.StagePlan
    stats: Mapping[str, Sum]


class OnWholeLeaves(NamedTuple):
    """A step that the interpreter runs, after a pass that works out its input."""

    step: p.Reduce | p.Map
    feed: Pass
    reason: str
    #: The same pass, for each of the program's batches that has some of its leaves.
    feeds: Mapping[int, Pass] = {}


class Batch(NamedTuple):
    """Some leaves that are finished together, after all the instructions."""

    #: The maps that have been put off, each with its feed for these leaves.
    maps: Sequence[tuple[OnWholeLeaves, Pass]]
    last: Pass


#: The values of the hyperparameters that parameter groups set. To change one, pass a new mapping.
GroupValues = Mapping[p.Scalar, Sequence[float] | Tensor]
Instruction = Stretch | Exchange | Pass | OnWholeLeaves


@dataclass(frozen=True, eq=False)
class Program:
    plan: p.Plan
    layout: TableLayout
    scalars: ScalarBackend
    #: None if nothing is compiled.
    kernels: Kernels | None

    #: The stages with scalars that come from Python, and whether users' code computes any.
    listening: Sequence[p.StagePlan]
    calls_users: bool
    #: The leaves for which a stage asks which elements a sparse gradient stores.
    patterned: Sequence[int]

    #: The leaves that can go by the rows of a sparse gradient, each with `Room.adds`.
    by_rows: Mapping[int, bool]
    #: Those whose positions are read.
    positioned: Collection[int]
    #: The leaves' parts of the statistics, by the stage and method that measure them.
    parts: Mapping[tuple[str, str], Sequence[p.Scalar]]
    #: A step, in order: read the state's scalars, compute, and then write.
    load: Routine
    instructions: Sequence[Instruction]
    batches: Sequence[Batch]
    store: Routine
    #: For the leaves that are in no batch.
    last: Pass
    #: All that does not fuse, whether it is among the instructions or has been put off.
    unfused: Sequence[OnWholeLeaves]

    #: The places of the tensors that keep each scalar that changes, and all those in one list; the
    #: slots that may change.
    changed: Sequence[Sequence[int]]
    stored: list[int]
    written: Collection[p.Slot]
    ending: Ending
    #: It has no stage on whole leaves, and reads no tensor but those of a step's arguments.
    self_contained: bool
    #: For each way that the leaves' memory has been, the work of each pass.
    work: Recent[Recent[Work]]

    def first_scalars(self, present: Sequence[bool], groups: GroupValues) -> ScalarStore:
        """The scalars that steps start with, while these leaves have gradients."""
        values = {key: values for key, values in groups.items() if key.stage in self.plan.stages}
        return self.scalars.new_store({p.present(""): present, **values})

    def work_for(self, leaves: tuple[LeafMemory, ...]) -> Recent[Work]:
        """The work of each pass, by the flags of its gates, for leaves that lie like this."""
        passes = len(self.instructions) + len(self.batches) + 1
        passes += sum([len(one.feeds) for one in self.unfused])
        return self.work.get(leaves, lambda: Recent(8 * passes))
