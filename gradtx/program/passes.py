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

from gradtx.backends.table import CACHED, Job, Kernels, ScalarEntry
from gradtx.core.tensors.storage import SCALE
from gradtx.graph import rewrites
from gradtx.graph.nodes import Graph, Port, Value
from gradtx.program.layout import LeafLayout, TableLayout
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


class Fresh(NamedTuple):
    """A tensor to make before a pass, laid out like the one at another place."""

    place: int
    like: int
    #: None if it is that of the other tensor. Naming one doubles the time to make a small tensor.
    dtype: torch.dtype | None


class LeafWork(NamedTuple):
    """A pass's work on one leaf. Places are in the step's table."""

    leaf: int
    job: Job | None
    #: Why it does not run on the kernel, if so. It is "" if nothing does.
    obstacle: str | None
    fresh: list[Fresh]
    #: The places that take the tensor at another place, as it is.
    aliases: list[tuple[int, int]]
    #: The parameter and slots that it overwrites.
    written: list[int]
    #: The next slots that it makes, each with the one that it replaces.
    replaced: list[tuple[int, int]]
    #: A gate keeps the leaf from having an update.
    held_back: bool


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
        differentiable: The kernels are torch's own operations, which make their results.
    """

    def __init__(
        self,
        goal: Goal,
        call: p.MethodCall | None,
        graph: StepGraph,
        layout: TableLayout,
        kernels: Kernels | None,
        differentiable: bool,
    ) -> None:
        self.goal, self.call, self._graph, self._plan = goal, call, graph, graph.plan
        self._layout, self._kernels, self._differentiable = layout, kernels, differentiable
        #: It is the same for the copies that `restricted` makes.
        self.key = goal, None if call is None else call.key
        self.leaves = list(range(len(self._plan.paths)) if call is None else call.on.places)
        self._streams = goal == "update" and CACHED < sum(
            [math.prod(form.shape) for form in self._plan.forms]
        )
        self._graphs: dict[Hashable, tuple[Graph, dict[Hashable, Hashable]]] = {}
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
            taken = values.taken.get(self.call.key, ())
            if self.goal == "feed":
                return [port for port in taken if sparse or port.key[1] != p.PATTERN]  # type: ignore[index]
            works = self._graph.scalars.get(self.call.on.works)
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
            if self.goal == "feed" and (source == p.GRADIENT or isinstance(source, Temporary)):
                aliases[port.key] = source
            elif not (isinstance(source, p.Slot) and port.key in (source, Temporary("", source))):
                outputs.append(port)
        return rewrites.with_own_outputs(graph.sliced(outputs)), aliases  # type: ignore[return-value]

    def _place(self, port: Port, i: int) -> int | ScalarEntry | None:
        if isinstance(port.key, Value):
            return ScalarEntry(port.key, self._graph.places[port.key][i] if port.key.shape else 0)
        return None if port.access == "position" else self._layout.place(port.key, i)

    def _disorder(self, graph: Graph, leaf: LeafLayout) -> str | None:
        """Why a job's tensors cannot be walked together in the order of their memory, if so."""
        path = self._plan.paths[leaf.leaf]
        for key, reason in leaf.obstacles:
            if key == p.PARAM:
                return f"{path!r} {reason}"
            if any(port.key == key for port in graph.ports):
                what = f"the slot {key} of" if isinstance(key, p.Slot) else "the gradient of"
                return f"{what} {path!r} {reason}"
        if not leaf.row_major and any(port.access in ("block", "position") for port in graph.ports):
            return f"noise and rounding go in row-major order, which {path!r} is not in"
        return None

    def _job(self, graph: Graph, leaf: LeafLayout) -> tuple[Job, str | None]:
        i, disorder = leaf.leaf, self._disorder(graph, leaf)
        places = tuple([self._place(port, i) for port in graph.ports])
        job = Job(graph, leaf.shape, None if disorder else leaf.axes, places, self._streams)
        device, home = self._plan.forms[i].device, self._plan.device
        if self._kernels is None or self._differentiable:
            return job, None if self._differentiable else ""
        if device != home:
            return job, f"{self._plan.paths[i]!r} is on {device}, and the scalars on {home}"
        if graph not in self._lacks:
            self._lacks[graph] = self._kernels.lacks(graph)
        return job, disorder or self._lacks[graph]

    def work_on(self, leaf: LeafLayout, flags: KnownFlags) -> LeafWork:
        i, place, known = leaf.leaf, self._layout.place, dict(flags)
        values = self._graph.leaves[i][leaf.gradient is not None]
        outputs = self._outputs(values, known, leaf.sparse)
        situation = _Situation(flags, leaf.gradient, leaf.sparse, leaf.by_rows, leaf.repeated)
        key = *outputs, values.param, situation
        if key not in self._graphs:
            self._graphs[key] = self._without_copies(self._fitted(values, outputs, situation))
        graph, aliases = self._graphs[key]

        fresh, written, replaced = [], [], []
        for output, value, access in graph.outputs:
            if isinstance(output, Temporary) and isinstance(output.of, p.Slot):
                replaced.append((place(output, i), place(output.of, i)))
            if isinstance(output, Temporary) and not self._differentiable:
                like = place(output.of if access == "block" else p.PARAM, i)
                alike = access != "block" and value.dtype is self._plan.forms[i].dtype
                fresh.append(Fresh(place(output, i), like, None if alike else value.dtype))
            if not isinstance(output, (Temporary, Value)):
                written.append(place(output, i))
        has_job = graph.outputs and (self._differentiable or 0 not in leaf.shape)
        job, obstacle = self._job(graph, leaf) if has_job else (None, None)
        copies = [(place(output, i), place(source, i)) for output, source in aliases.items()]
        return LeafWork(
            i, job, obstacle, fresh, copies, written, replaced, _is_held_back(values, known)
        )


def _is_held_back(values: LeafValues, known: Mapping[Value, bool]) -> bool:
    return values.passes is not None and known.get(values.passes) is False
