"""What a step is traced on: a stand-in for each kind of leaf, and a tracer that repeats nothing."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from gradtx.backends.table import dtype_of_totals
from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import has_float64
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.storage import SCALE
from gradtx.core.torch_private import mutates
from gradtx.graph.methods import Trace
from gradtx.graph.nodes import Access, Kind, Node, Port, Value
from gradtx.graph.numbers import NumberPlace
from gradtx.graph.reductions import Shape, rounds_of
from gradtx.graph.replay import call_trace
from gradtx.graph.tracer import STAND_IN, Captured, Tracer, example
from gradtx.recording.step_graph import AxisSum, Barrier, LeafValues, Reduction
from gradtx.recording.temporaries import PATTERN, Temporary, Totals
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.leaf import Leaf, Results, scalar_dtype_for
from gradtx.step.traces import argument_of, slot_form
from gradtx.step.whole.axes import Axes, span_of


def _entry(scalar: Tensor, dtype: torch.dtype) -> Tensor:
    return example((), dtype)


class StepTracer(Tracer):
    """An operation that has been recorded before gives the same value again."""

    def __init__(self) -> None:
        super().__init__()
        #: See `StepGraph`.
        self.sources: dict[Value, Port] = {}
        self.places: dict[Value, Mapping[int, int]] = {}
        self._results: dict[Hashable, Any] = {}
        self._numbers: dict[Hashable, Value] = {}
        self._by_key: dict[Hashable, Tensor] = {}

    def value_of(self, tensor: Tensor) -> Value:
        value = super().value_of(tensor)
        if value not in self.constants or value.shape:
            return value
        number = repr(self.unrecorded(self.constants[value].item))
        return self._numbers.setdefault((value.dtype, number), value)

    def _run(self, node: Node, args: Any, kwargs: Mapping[str, Any], kind: Kind | None) -> Any:
        if kind is None and all([value in self.constants for value in node.reads]):
            return super()._run(node, args, kwargs, kind)
        if mutates(node.op) or node.name == "_local_scalar_dense":
            raise ValueError(f"a schedule or statistic calls {node.name}, but must be pure")
        key = node.op, repr(node.args), repr(node.kwargs)
        if key not in self._results:
            self._results[key] = super()._run(node, args, kwargs, kind)
        elif getattr(node.op, "is_view", False):  # Autograd wants each view to be a new tensor.
            return optree.tree_map(self._twin, self._results[key])
        return self._results[key]

    def _twin(self, tensor: Tensor) -> Tensor:
        """Another tensor for the same value."""
        twin = tensor.clone()
        self._known[id(twin)] = self._known[id(tensor)]._replace(tensor=twin)
        return twin

    def _input(self, key: Hashable, like: tuple[Any, ...], kind: Kind, access: Access) -> Tensor:
        which = type(key), key, like, kind
        if which not in self._by_key:
            self._by_key[which] = self.input(key, self.unrecorded(example, *like), kind, access)
        return self._by_key[which]

    def scalar_input(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._input(key, (shape, dtype), Kind.PER_LEAF if shape else Kind.SCALAR, "scalar")

    def leaf_input(self, key: Hashable, dtype: torch.dtype, access: Access = "element") -> Tensor:
        return self._input(key, (STAND_IN, dtype), Kind.ELEMENT, access)

    def reduced_input(self, key: Hashable, dtype: torch.dtype) -> Tensor:
        return self._input(key, (STAND_IN, dtype), Kind.REDUCED, "element")

    def entry(self, on: p.StagePlan, scalar: Tensor, dtype: torch.dtype) -> Tensor:
        """One leaf's number in one of a stage's scalars, as work on elements reads it."""
        if self.is_constant(scalar) and not scalar.ndim:
            return cast(scalar, dtype)
        entry: Tensor = self.add("entry", _entry, (scalar, dtype), {}, Kind.SCALAR)
        value = self.value_of(entry)
        self.sources[value] = Port(self.value_of(scalar), value, "scalar")
        self.places[self.value_of(scalar)] = on.places
        return entry

    def result(self, shape: Sequence[int], dtype: torch.dtype, kind: Kind) -> Tensor:
        """A new stand-in, for a barrier to give."""
        stand_in = example(shape, dtype)
        self._define(stand_in, kind)
        return stand_in

    def barrier(self, barrier: Barrier, reads: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        read = tuple(dict.fromkeys(map(self.value_of, reads)))
        defined = tuple(map(self.value_of, results))
        self.nodes.append(Node(type(barrier).__name__, barrier, read, {}, defined, read))


class Inlined(NamedTuple):
    """A method's trace, which becomes part of the step's graph for each stand-in that calls it."""

    trace: Trace
    #: The step's inputs that stand for the trace's own tensors, and for some of its numbers.
    captured: Sequence[Tensor]
    numbers: Mapping[NumberPlace, Tensor]


class _Inlining:
    def __init__(self, leaf: StandIn, call: p.MethodCall, g: Tensor | None) -> None:
        self._leaf, self._call, self._g = leaf, call, g

    def argument(self, key: Hashable) -> Tensor:
        if isinstance(key, Captured):
            return self._leaf.methods[self._call.key].captured[key.number]
        return argument_of(self._leaf, self._call, self._g, key)  # type: ignore[no-any-return]

    def constant(self, tensor: Tensor) -> Tensor:
        return self._leaf.tracer.constant(tensor)

    def entry(self, scalar: Tensor, dtype: torch.dtype) -> Tensor:
        return self._leaf.tracer.entry(self._call.on, scalar, dtype)


class StandIn(Leaf):
    """Some leaves that are alike so far, all with a gradient or all without.

    Args:
        decoded: The int8 slots that come as floats, since a shard cuts through their blocks.
    """

    def __init__(
        self,
        tracer: StepTracer,
        plan: p.Plan,
        members: Sequence[int],
        scalars: Mapping[p.Scalar, Tensor],
        arrays: Collection[p.Scalar],
        decoded: Collection[p.Slot],
        has_gradient: bool,
    ) -> None:
        super().__init__(plan, members[0], scalars, arrays)
        self.tracer, self.members, self.has_gradient = tracer, members, has_gradient
        self._decoded = decoded
        #: The update so far, and the one that came to each stage, by its index.
        self.update = tracer.leaf_input(p.GRADIENT, self.dtype) if has_gradient else None
        self.entered: dict[int, Tensor | None] = {}
        self.methods: dict[tuple[str, str], Inlined] = {}
        #: See `LeafValues`.
        self.taken: dict[Hashable, list[Port]] = {}
        self.shapes: dict[Hashable, Shape] = {}
        self.sums: dict[Temporary, AxisSum] = {}
        self.slots: dict[p.Slot, Tensor] = {}
        self.passes: p.Scalar | None = None
        self.skipped: dict[Value, p.Scalar] = {}
        self._statistics: dict[str, Mapping[str, tuple[Tensor, Shape]]] = {}

    def for_leaves(self, members: Sequence[int]) -> StandIn:
        """A copy for some of its leaves, which a method tells from the others."""
        other = copy.copy(self)
        other.members, other.index = members, members[0]
        other.path, other.form = self.plan.paths[members[0]], self.plan.forms[members[0]]
        for name in ("entered", "methods", "taken", "slots", "skipped", "shapes", "sums"):
            setattr(other, name, dict(getattr(self, name)))
        return other

    def aligned(self, shape: Shape) -> Shape:
        """A shape with as many axes as the leaf has."""
        return (1,) * (len(self.form.real_shape) - len(shape)) + shape

    def is_reduced(self, on: p.StagePlan, slot: str) -> bool:
        return on.slots[slot][self.path][0] != self.form.real_shape

    def slot(self, on: p.StagePlan, name: str) -> Tensor:
        return self.decoded(on.stage, name)

    def along_axes(self, stage: Stage) -> Mapping[str, tuple[Tensor, Shape]]:
        return self._statistics.get(stage.name, {})

    def _totals(
        self, by: Reduction, name: str | int, terms: Tensor, span: Axes, by_max: bool, every: bool
    ) -> Tensor:
        """Have a reduction take some totals. Returns them, as later passes read them."""
        key, dtype = Temporary(by.call.on.stage.name, Totals(by.call.method, name)), terms.dtype
        devices = {form.device for form in self.plan.forms}
        # While it records, the tracer would make the tensor that tries a device on the CPU.
        if self.tracer.unrecorded(lambda: all(map(has_float64, devices))):
            dtype = dtype_of_totals(dtype, math.prod([span.shape[axis] for axis in span.axes]))
        port = Port(key, self.tracer.value_of(terms), "max along" if by_max else "sum along")
        self.taken[by.key] = [*self.taken.get(by.key, ()), port]
        self.sums[key], self.shapes[key] = AxisSum(span, by_max, dtype, every), span.kept
        return cast(self.tracer.reduced_input(key, dtype), terms.dtype)

    def _reduce(self, call: p.MethodCall, node: Node, terms: Tensor) -> Tensor:
        """A `reduce` node of a method's trace."""
        op, result, shape = node.op, node.results[0], self.aligned(node.op.shape)
        every = self.tracer.value_of(terms).kind is Kind.ELEMENT
        summed = [axis + len(shape) - len(op.shape) for axis in op.axes]
        # Along an axis of length 1, one rank has the leaf's elements, but all have what is reduced.
        axes = [k for k, n in enumerate(shape) if (every if n == 1 else k in summed)]
        by = Reduction(call, rounds_of(self.methods[call.key].trace.graph)[result])
        span = Axes(shape, tuple(axes), None)
        return self._totals(by, result.number, terms, span, op.by_max, every)

    def take_along_axes(
        self, call: p.MethodCall, name: str, stat: Sum, terms: Tensor, shape: Shape
    ) -> None:
        """Take a statistic that `measure` has returned. Its terms have the true shape `shape`."""
        stage = call.on.stage
        span = span_of(stat, self.form.real_shape, f"{stage.name}: {name!r} of {self.path!r}")
        own = Axes(shape, tuple([axis for axis in span.axes if shape[axis] != 1]), None)
        is_reduced = self.tracer.value_of(terms).kind is Kind.REDUCED
        if is_reduced and own.kept == span.kept and not (span.blocks or stat.by_max):
            # A term that is repeated along an axis need be read only once.
            repeats = math.prod([span.shape[axis] for axis in span.axes if shape[axis] == 1])
            totals = self._totals(Reduction(call), name, terms, own, False, False) * float(repeats)
        else:
            totals = self._totals(Reduction(call), name, terms, span, stat.by_max, True)
        value = stat.finish(totals.clamp_min(0.0) if stat.by_max else totals)
        own_statistics = {**self.along_axes(stage), name: (value, span.kept)}
        self._statistics = {**self._statistics, stage.name: own_statistics}

    def read(self, key: p.LeafTensor) -> Tensor | None:
        if isinstance(key, p.Updates):
            return next(update for index, update in self.entered.items() if index >= key.before)
        if isinstance(key, p.TreeInput):
            return self.tracer.leaf_input(Temporary("", key), self.dtype)
        if key == p.PATTERN:
            return self.tracer.leaf_input(PATTERN, self.dtype)
        if not isinstance(key, p.Slot):
            return self.tracer.leaf_input(p.PARAM, self.form.dtype.to_real())
        on = self.plan.stages[key.stage]
        _, dtype = on.slots[key.name][self.path]
        if key.name.endswith(SCALE):
            return self.tracer.leaf_input(key, dtype, "block")
        if self.is_reduced(on, key.name):
            self.shapes[key] = slot_form(self, on, key.name).shape
            return self.tracer.reduced_input(key, dtype)
        return self.tracer.leaf_input(key, self.dtype if key in self._decoded else dtype)

    def positions(self, like: Tensor) -> Tensor:
        return self.tracer.leaf_input(p.POSITION, torch.int32, "position")

    def scalar(self, key: p.Scalar) -> Tensor:
        """For all the stage's leaves. `call_trace` takes this one's entry as late as it can."""
        value = self.scalars[key]
        return cast(value, scalar_dtype_for(key, value.dtype, torch.float64))

    def entry(self, key: p.Scalar) -> Tensor:
        value = self.scalars[key]
        return self.tracer.entry(self.plan.stages[key.stage], value, value.dtype)

    def call(self, call: p.MethodCall, g: Tensor | None) -> Results:
        method, caller = self.methods[call.key], _Inlining(self, call, g)
        tensors = call_trace(method.trace, caller, method.numbers, partial(self._reduce, call))
        return Results(tensors, method.trace.notes)

    def flag_value(self, flag: p.Scalar | None) -> Value | None:
        """That of a gate's flag."""
        if flag is None or not flag.stage or flag not in self.scalars:
            return None
        return self.tracer.value_of(self.scalars[flag])

    def finish(self) -> LeafValues:
        """After the last stage."""
        value_of, param = self.tracer.value_of, self.stored(p.PARAM)
        ends: list[Value | None] = [None, None, None]
        if self.update is not None and self.index not in self.plan.frozen:
            stepped = cast(cast(param, self.dtype) + self.update, param.dtype)
            ends = [value_of(t) for t in (self.update, cast(self.update, param.dtype), stepped)]
        flags = {result: self.flag_value(flag) for result, flag in self.skipped.items()}
        return LeafValues(
            Port(p.PARAM, value_of(param), "element"),
            self.taken,
            {slot: value_of(t) for slot, t in self.slots.items() if t is not self.read(slot)},
            ends[0],
            ends[1],
            ends[2],
            self.flag_value(self.passes),
            {result: flag for result, flag in flags.items() if flag is not None},
            self.shapes,
            self.sums,
        )
