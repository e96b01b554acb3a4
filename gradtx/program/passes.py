"""A pass: one walk over the elements of some leaves, with all the stages so far fused into it.

Only the last pass of a step writes. The others redo the stages before theirs, which costs less than
storing their results, and leaves everything as it was if a later stage raises.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, empty_like

from gradtx.backends.foreach import launch as foreach
from gradtx.backends.table import Entry, Job, Kernels, Routine, Table
from gradtx.graph.nodes import Port, Tape
from gradtx.program.layout import TableLayout, Temporary
from gradtx.run.memory import LeafMemory
from gradtx.run.tracing import Ending, Situation, StandIn, Traced, Tracer
from gradtx.step import plan as p

Goal = Literal["measure", "feed"] | Ending
#: The elements of each of a pass's `flags`, or None where only the device has them.
Flags = Sequence[bytes | None]


class Fresh(NamedTuple):
    """A tensor to make before a pass, laid out like the one at another place."""

    place: int
    like: int
    #: None if it is that of the other tensor. Naming one doubles the time to make a small tensor.
    dtype: torch.dtype | None


class Assignment(NamedTuple):
    leaf: int
    job: Job
    #: Why it does not run on the kernel, if so. It is "" if nothing does.
    obstacle: str | None


class Work:
    """A pass, for leaves in one situation."""

    def __init__(self) -> None:
        self.fresh: list[Fresh] = []
        #: The places that take the tensor at another place, as it is.
        self.echoes: dict[int, int] = {}
        #: The places of the parameters and slots that it overwrites.
        self.written: list[int] = []
        #: The places of the next slots that it makes, each with that of the slot it replaces.
        self.replaced: dict[int, int] = {}
        self.held_back = False
        self.routines: list[Routine] = []
        #: The places that a kernel walks, and whose tensors are made during the step.
        self.made: list[int] = []

    def __call__(self, table: Table) -> None:
        tensors, addresses, _ = table
        for place, like, dtype in self.fresh:
            model = tensors[like]
            made = empty_like(model) if dtype is None else empty_like(model, dtype=dtype)
            tensors[place] = made
            addresses[place] = made.data_ptr() if type(made) is Tensor else 0
        for place, source in self.echoes.items():
            tensors[place] = tensors[source]
        if not all(map(addresses.__getitem__, self.made)):
            raise RuntimeError(
                "a tensor that this step made has no plain memory for its kernel, as under a mode "
                "that wraps new tensors; step outside that mode, or pass fused=False"
            )
        for routine in self.routines:
            routine(table)


def _made_places(job: Job, leaf: LeafMemory) -> list[int]:
    """Those of a job's tensors that neither the binding nor the gradients' forms vouch for."""
    ports = zip(job.tape.ports, job.places, strict=True)
    return [
        place
        for port, place in ports
        if isinstance(place, int) and (leaf.sparse or isinstance(port.key, Temporary))
    ]


class Pass:
    """A pass of a program. Its `work` depends on how the leaves lie, and on which gates are open.

    Args:
        goal: To "measure" for a `step` of the plan; to "feed" one; or the program's ending.
        kernels: None if nothing may be compiled.
    """

    def __init__(
        self,
        goal: Goal,
        step: p.Reduce | p.Map | None,
        tracer: Tracer,
        layout: TableLayout,
        kernels: Kernels | None,
    ) -> None:
        on = None if step is None else step.on
        self.goal, self.step, self.on = goal, step, on
        self._tracer, self._plan, self._layout, self._kernels = tracer, tracer.plan, layout, kernels
        self.leaves = list(range(len(self._plan.paths)) if on is None else on.places)
        self._traced: dict[Hashable, Traced] = {}
        self._tapes: dict[Hashable, Tape] = {}
        self._lacks: dict[Tape, str | None] = {}
        #: The stages that come before its goal, on any of its leaves.
        self.stages = sorted(
            {other.stage for i in self.leaves for other in self._before(i)}, key=lambda s: s.index
        )
        #: Those of their gates.
        self.flags = [flag(s.name) for s in self.stages if s.opens for flag in (p.live, p.active)]

    def restricted(self, leaves: Collection[int]) -> Pass:
        """The same pass over fewer leaves. The two share their tapes."""
        other = copy.copy(self)
        other.leaves = [i for i in leaves if self.on is None or i in self.on.places]
        return other

    def _before(self, i: int) -> list[p.StagePlan]:
        stages, on = self._tracer.stages[i], self.on
        if on is None or self.step is None:
            return stages
        end = on.stage.index + (self.step.extent == "matrices")  # Those come after `apply`.
        return [s for s in stages if s.stage.index < end]

    def _shut(self, flags: Flags) -> dict[int, set[p.Scalar]]:
        """For each leaf, the flags that are known to be false."""
        shut: dict[int, set[p.Scalar]] = {}
        for flag, values in zip(self.flags, flags, strict=False):
            if values is None or all(values):
                continue
            for i, place in self._plan.stages[flag.stage].places.items():
                if not values[place if len(values) > 1 else 0]:
                    shut.setdefault(i, set()).add(flag)
        return shut

    def _trace(self, leaf: StandIn) -> Traced:
        before = self._before(leaf.index)
        if self.goal != "measure" and self.goal != "feed":
            traced = leaf.finishing(before, self.goal)
        elif self.goal == "measure" and isinstance(self.step, p.Reduce):
            traced = leaf.measuring(before, self.step)
        else:
            assert self.step is not None
            traced = leaf.feeding(before, self.step)
        # Leaves of different ranks mostly come to the same tape, and can then go in one batch.
        return traced._replace(tape=self._tapes.setdefault(traced.tape.content(), traced.tape))

    def _place(self, port: Port, i: int) -> int | Entry | None:
        if isinstance(port.key, p.Scalar):
            return Entry(port.key, self._plan.stages[port.key.stage].places[i])
        return None if port.span == "position" else self._layout.place(port.key, i)

    def _disorder(self, tape: Tape, i: int, leaf: LeafMemory) -> str | None:
        """Why a job's tensors cannot be walked together in the order of their memory, if so."""
        path = self._plan.paths[i]
        for operand, reason in leaf.obstacles:
            if operand == p.PARAM:
                return f"{path!r} {reason}"
            if any(port.key == operand for port in tape.ports):
                what = (
                    f"the slot {operand} of" if isinstance(operand, p.Slot) else "the gradient of"
                )
                return f"{what} {path!r} {reason}"
        if not leaf.row_major and any(port.span in ("block", "position") for port in tape.ports):
            return f"noise and rounding go in row-major order, which {path!r} is not in"
        return None

    def _assignment(self, tape: Tape, i: int, leaf: LeafMemory) -> Assignment:
        disorder, device = self._disorder(tape, i, leaf), self._plan.forms[i].device
        places = tuple([self._place(port, i) for port in tape.ports])
        job = Job(tape, leaf.shape, None if disorder else leaf.axes, places, self.goal == "update")
        if self._kernels is None:
            return Assignment(i, job, "")
        if device != self._plan.device:
            path, home = self._plan.paths[i], self._plan.device
            return Assignment(i, job, f"{path!r} is on {device}, and the scalars on {home}")
        if tape not in self._lacks:
            self._lacks[tape] = self._kernels.lacks(tape)
        return Assignment(i, job, disorder or self._lacks[tape])

    def assign(self, leaves: Sequence[LeafMemory], flags: Flags) -> tuple[Work, list[Assignment]]:
        """Each leaf's job. Gates that `flags` says nothing of are open."""
        work, shut, place = Work(), self._shut(flags), self._layout.place
        asked = frozenset(
            [k for k, values in zip(self.flags, flags, strict=False) if values is None]
        )
        assignments = []
        for i in [i for i in self.leaves if not leaves[i].elsewhere]:
            leaf, own = leaves[i], frozenset(shut.get(i, ()))
            situation = Situation(
                leaf.gradient, leaf.sparse, leaf.repeated, own, asked, leaf.by_rows, leaf.lent
            )
            tape, echoes, held_back = self._tracer.traced(i, situation, self._traced, self._trace)
            work.held_back |= held_back
            work.echoes.update({place(key, i): place(source, i) for key, source in echoes.items()})
            for key, value, span in tape.outputs:
                if isinstance(key, Temporary):
                    like = place(key.of if span == "block" else p.PARAM, i)
                    alike = span != "block" and value.dtype is self._plan.forms[i].dtype
                    work.fresh.append(Fresh(place(key, i), like, None if alike else value.dtype))
                    if isinstance(key.of, p.Slot):
                        work.replaced[place(key, i)] = place(key.of, i)
                elif not isinstance(key, p.Scalar):
                    work.written.append(place(key, i))
            if tape.outputs and 0 not in leaf.shape:
                assignments.append(self._assignment(tape, i, leaf))
        return work, assignments

    def work(self, leaves: Sequence[LeafMemory], flags: Flags) -> Work:
        """As `assign`, and compiled."""
        work, assignments = self.assign(leaves, flags)
        by_device: dict[torch.device, list[Job]] = {}
        for i, job, obstacle in assignments:
            if obstacle is not None:
                by_device.setdefault(self._plan.forms[i].device, []).append(job)
        home = self._plan.device
        work.routines += [foreach.Launch(jobs, device, home) for device, jobs in by_device.items()]
        compiled = [job for _, job, obstacle in assignments if obstacle is None]
        for i, job, obstacle in assignments:
            if obstacle is None:
                work.made += _made_places(job, leaves[i])
        if compiled and self._kernels is not None:
            work.routines.append(self._kernels.launch(compiled))
        return work
