"""A pass: one walk over the elements of some leaves, with all the stages so far fused into it.

Only the last pass of a step writes. The others redo the stages before theirs, which costs less than
storing their results, and leaves everything as it was if a later stage raises.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch

from gradtx.backends.table import CACHED, Kernels, ScalarEntry
from gradtx.core.tensors.storage import SCALE
from gradtx.graph import rewrites
from gradtx.graph.nodes import ALONG_AXES, Graph, Kind, Port, Value
from gradtx.graph.reductions import Shape
from gradtx.program.cutting import Part, cut
from gradtx.program.jobs import disorder, job_for, local_shape
from gradtx.program.layout import LeafLayout, TableLayout
from gradtx.program.leaf_work import Fresh, LeafJob, LeafWork, Scratch, Unfinished
from gradtx.recording.step_graph import LeafValues, StepGraph
from gradtx.recording.temporaries import PATTERN, POSITIONS, RESULT, Temporary
from gradtx.step import plan as p

#: How a program ends. It may "step" parameters and state in place. Or it makes the next slots
#: beside the old, with what the chain "transform"s the gradients to, in the parameters' dtypes and
#: only where no gate holds them back; or with the "update" as `tx.update` returns it.
Ending: TypeAlias = Literal["step", "transform", "update"]
Goal: TypeAlias = Literal["measure", "feed"] | Ending
#: For one leaf, the flags that the host knows, each with whether it holds.
KnownFlags: TypeAlias = tuple[tuple[Value, bool], ...]


class _Fitted(NamedTuple):
    parts: list[Part]
    #: The keys of the outputs that are just another tensor, each with the key of that.
    aliases: dict[Hashable, Hashable]


class _Situation(NamedTuple):
    """What a leaf's graph depends on, besides its outputs."""

    flags: KnownFlags
    gradient: torch.dtype | None
    sparse: bool
    by_rows: bool
    repeated: tuple[p.Slot, ...]


class Pass:
    """A pass of a program.

    Args:
        goal: To "measure" for a `call`; to "feed" an opaque one; or the program's ending.
        kernels: None if nothing may be compiled.
        differentiable: Autograd can follow the kernels, which make their own results.
        takes: With a call, the key of what it takes among each leaf's values.
    """

    def __init__(
        self,
        goal: Goal,
        call: p.MethodCall | None,
        graph: StepGraph,
        layout: TableLayout,
        kernels: Kernels | None,
        differentiable: bool,
        takes: Hashable,
    ) -> None:
        self.goal, self.call, self._graph, self._plan = goal, call, graph, graph.plan
        self._layout, self._kernels, self._differentiable = layout, kernels, differentiable
        #: It is the same for the copies that `restricted` makes.
        self.key, self._takes = (goal, takes), takes
        self.leaves = list(range(len(self._plan.paths)) if call is None else call.on.places)
        self._streams = goal == "update" and CACHED < sum(
            [math.prod(form.shape) for form in self._plan.forms]
        )
        self._graphs: dict[Hashable, _Fitted] = {}
        self._lacks: dict[Graph, str | None] = {}
        #: The flags of the gates that come before its goal, each with the places of its leaves.
        self.flags = [
            (graph.scalars[flag(on.stage.name)], on.places)
            for on in graph.gates
            if call is None or on.stage.index < call.on.stage.index + call.on_matrices
            if not on.places.keys().isdisjoint(self.leaves)
            for flag in (p.live, p.active)
        ]

    def restricted(self, leaves: Collection[int]) -> Pass:
        """The same pass over fewer leaves. The two share their graphs."""
        other = copy.copy(self)
        other.leaves = [i for i in leaves if self.call is None or i in self.call.on.places]
        return other

    def known_flags(self, flags: Sequence[bytes | None]) -> dict[int, KnownFlags]:
        """By leaf. `flags` has the elements of each of the pass's, where the host has them."""
        known: dict[int, KnownFlags] = {}
        for (value, places), elements in zip(self.flags, flags, strict=True):
            if elements is None:
                continue
            for i, place in places.items():
                holds = bool(elements[place if len(elements) > 1 else 0])
                known[i] = (*known.get(i, ()), (value, holds))
        return known

    def _outputs(self, values: LeafValues, known: Mapping[Value, bool], sparse: bool) -> list[Port]:
        if self.call is not None:
            taken = values.taken.get(self._takes, ())
            if self.goal == "feed":
                return [port for port in taken if sparse or port.key[1] != p.PATTERN]  # type: ignore[index]
            works = self._graph.scalars.get(self.call.on.measured)
            return [] if works is not None and known.get(works) is False else list(taken)
        outputs = []
        for slot, value in values.slots.items():
            key = slot if self.goal == "step" else Temporary("", slot)
            outputs.append(Port(key, value, "block" if slot.name.endswith(SCALE) else "element"))
        if self.goal == "update":
            key, end = RESULT, values.update
        elif _is_held_back(values, known):
            key, end = RESULT, None
        elif self.goal == "transform":
            key, end = RESULT, values.narrow_update
        else:
            key, end = p.PARAM, values.next_param  # type: ignore[assignment]
        return outputs if end is None else [*outputs, Port(key, end, "element")]

    def _fitted(self, values: LeafValues, outputs: list[Port], situation: _Situation) -> Graph:
        """The part of the step's graph that gives some outputs, rewritten for one situation."""
        graph = self._graph.graph.sliced(outputs, self._graph.sources)
        flags: dict[Hashable, bool] = dict(situation.flags)
        zeros = [result for result, flag in values.skipped.items() if flags.get(flag) is False]
        if not situation.sparse:
            zeros += [port.value for port in graph.inputs if port.key == PATTERN]
        graph = rewrites.with_zeros(graph, zeros, values.param)
        graph = rewrites.with_known_flags(graph, flags, values.param)
        if not self._differentiable:  # There a discarded NaN would still spoil the derivatives.
            graph = rewrites.without_aliases(rewrites.without_needless_choices(graph))
        if situation.gradient is not None:
            graph = rewrites.with_input_dtype(graph, p.GRADIENT, situation.gradient)
        if situation.by_rows:
            graph = rewrites.with_port(graph, p.POSITION, POSITIONS, "element")
        for slot in situation.repeated:
            graph = rewrites.with_port(graph, slot, slot, "repeated")
        return graph

    def _without_copies(self, graph: Graph) -> tuple[Graph, dict[Hashable, Hashable]]:
        """Drop the slots that stay as they are, and what an opaque call can read where it is."""
        keys = {port.value: port.key for port in graph.inputs}
        outputs, aliases = [], {}
        for port in graph.outputs:
            source = keys.get(port.value)
            is_whole = port.value.kind is Kind.ELEMENT
            is_update = is_whole and (source == p.GRADIENT or isinstance(source, Temporary))
            if self.goal == "feed" and is_update:
                aliases[port.key] = source
            elif not (isinstance(source, p.Slot) and port.key in (source, Temporary("", source))):
                outputs.append(port)
        return graph.sliced(outputs), aliases  # type: ignore[return-value]

    def _place(self, port: Port, i: int) -> int | ScalarEntry | None:
        if isinstance(port.key, Value):
            return ScalarEntry(port.key, self._graph.places[port.key][i] if port.key.shape else 0)
        return None if port.access == "position" else self._layout.place(port.key, i)

    def _cut(self, i: int, values: LeafValues, graph: Graph) -> _Fitted:
        graph, aliases = self._without_copies(graph)
        if not graph.outputs:
            return _Fitted([], aliases)
        if not values.shapes:
            graph = rewrites.with_own_outputs(graph)
            return _Fitted([Part(graph, None, (None,) * len(graph.ports))], aliases)
        results = [node.results[0] for node in graph.nodes]
        has_room = {value for value in results if self._layout.has(Temporary("", value), i)}
        return _Fitted(cut(graph, values, self._plan.forms[i].real_shape, has_room), aliases)

    def _job(self, part: Part, values: LeafValues, leaf: LeafLayout) -> LeafJob:
        i, graph = leaf.leaf, part.graph
        job = job_for(part, leaf, tuple([self._place(port, i) for port in graph.ports]))
        if values.sums:
            totals = {n: values.sums[port.key].dtype for n, port in _totals_of(graph)}  # type: ignore[index]
            job = job._replace(totals=totals)
        if self._streams and not any(job.strided[len(graph.inputs) :]):
            job = job._replace(streams=True)
        if reason := disorder(part, leaf, self._plan.paths[i]):
            job = job._replace(axes=None)
        device, home = self._plan.forms[i].device, self._plan.device
        if self._kernels is None or self._differentiable:
            return LeafJob(job, None if self._differentiable else "")
        if device.type != home.type:
            return LeafJob(
                job, f"{self._plan.paths[i]!r} is on {device}, and the scalars on {home}"
            )
        if device != home:
            job = job._replace(device=device)
        if graph not in self._lacks:
            self._lacks[graph] = self._kernels.lacks(graph)
        return LeafJob(job, reason or self._lacks[graph])

    def _add_totals(self, work: LeafWork, values: LeafValues, leaf: LeafLayout) -> None:
        """Also behind a shut gate: a later pass may read them, only to discard the result."""
        i, form = leaf.leaf, self._plan.forms[leaf.leaf]
        for key, _, access in values.taken.get(self._takes, ()):
            if access in ALONG_AXES:
                how, place = values.sums[key], self._layout.place(key, i)  # type: ignore[index]
                shape, first = local_shape(how.span.kept, leaf), -math.inf if how.by_max else 0.0
                work.scratch.append(Scratch(place, math.prod(shape), how.dtype, form.device, first))
                if how.span.blocks is not None or form.shard is not None:
                    work.unfinished.append(Unfinished(i, place, shape, how))

    def _add_output(
        self, work: LeafWork, leaf: LeafLayout, port: Port, whole: Shape | None
    ) -> None:
        """`whole` is its shape, if it is reduced."""
        i, place, (key, value, access) = leaf.leaf, self._layout.place, port
        form = self._plan.forms[i]
        if isinstance(key, Value) or access in ALONG_AXES:
            return
        if not isinstance(key, Temporary):
            work.written.append(place(key, i))
            return
        if isinstance(key.of, p.Slot):
            work.replaced.append((place(key, i), place(key.of, i)))
        if self._differentiable:
            return
        if whole is not None and isinstance(key.of, Value):
            size = math.prod(local_shape(whole, leaf))
            work.scratch.append(Scratch(place(key, i), size, value.dtype, form.device, 0.0))
        elif whole is not None or access == "block":
            work.fresh.append(Fresh(place(key, i), place(key.of, i), value.dtype))
        else:
            dtype = None if value.dtype is form.dtype else value.dtype
            work.fresh.append(Fresh(place(key, i), place(p.PARAM, i), dtype))

    def work_on(self, leaf: LeafLayout, flags: KnownFlags) -> LeafWork:
        i, place, known = leaf.leaf, self._layout.place, dict(flags)
        values = self._graph.leaves[i][leaf.gradient is not None]
        outputs = self._outputs(values, known, leaf.sparse)
        situation = _Situation(flags, leaf.gradient, leaf.sparse, leaf.by_rows, leaf.repeated)
        key = *outputs, values if values.shapes else values.param, situation
        if key not in self._graphs:
            self._graphs[key] = self._cut(i, values, self._fitted(values, outputs, situation))
        parts, aliases = self._graphs[key]

        copies = [(place(output, i), place(source, i)) for output, source in aliases.items()]
        work = LeafWork(i, [], [], [], [], copies, [], [], _is_held_back(values, known))
        if values.sums and not self._differentiable:
            self._add_totals(work, values, leaf)
        for part in parts:
            shapes = part.shapes[len(part.graph.inputs) :]
            for port, whole in zip(part.graph.outputs, shapes, strict=True):
                self._add_output(work, leaf, port, whole)
            shape = leaf.shape if part.over is None else local_shape(part.over, leaf)
            if self._differentiable or 0 not in shape:
                work.jobs.append(self._job(part, values, leaf))
        return work


def _totals_of(graph: Graph) -> list[tuple[int, Port]]:
    return [(n, port) for n, port in enumerate(graph.ports) if port.access in ALONG_AXES]


def _is_held_back(values: LeafValues, known: Mapping[Value, bool]) -> bool:
    return values.passes is not None and known.get(values.passes) is False
