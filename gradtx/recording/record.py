"""Tracing the definition of a step on stand-ins, which gives its graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import CPU
from gradtx.graph.methods import Fact, Trace
from gradtx.graph.nodes import Kind, Port
from gradtx.graph.numbers import NumberPlace, differences, split_numbers
from gradtx.graph.replay import call_trace
from gradtx.graph.tracer import STAND_IN, Captured, building
from gradtx.recording.fusing import goes_by_axes, why_not_fused
from gradtx.recording.stand_ins import Inlined, StandIn, StepTracer
from gradtx.recording.step_graph import (
    AcrossRanks,
    OpaqueCall,
    OwnInput,
    Reduction,
    StepGraph,
    TracedCall,
)
from gradtx.recording.temporaries import Temporary, fed_to, result_of
from gradtx.routing.route import Route
from gradtx.state.schema import expected, scalar_dtype
from gradtx.step import plan as p
from gradtx.step.checks import overwritten, refuse_stuck_slots, warn_of_unread
from gradtx.step.definition import StepDefinition
from gradtx.step.example import example_leaf, statistics_of
from gradtx.step.scalars import Collective, ScalarResults, StageScalars
from gradtx.step.traces import G, ScalarMethod, Traces, answers, output_shapes

#: The int8 slots of each leaf that come as floats: see `step.whole.scales`.
DecodedSlots = frozenset[tuple[p.Slot, int]]


class _CannotFuse(Exception):
    """A stage's statistics along axes are in the graph, but a method that reads them is not."""

    def __init__(self, stage: str, reason: str) -> None:
        self.stage, self.reason = stage, reason


def _refuse_impure(call: p.MethodCall, trace: Trace) -> None:
    if trace.draws:
        raise ValueError(
            f"{call!r} {trace.obstacle}, but a rule must be pure; declare draws = 1, and use "
            "x.normal() or x.uniform()"
        )
    key = None if trace.overwrites is None else trace.overwrites.key
    if trace.overwrites is not None and not isinstance(key, tuple):  # A draw is the rule's own.
        raise overwritten(call.on.stage, call.method, "g" if key is G else f"x.{key}")


class _ScalarInlining:
    def __init__(self, tracer: StepTracer, work: StageScalars, method: Inlined) -> None:
        self._work, self._method, self.constant = work, method, tracer.constant

    def argument(self, key: Hashable) -> Tensor:
        if isinstance(key, Captured):
            return self._method.captured[key.number]
        return self._work.lookup(str(key))  # type: ignore[no-any-return]

    def entry(self, scalar: Tensor, dtype: torch.dtype) -> Tensor:
        raise AssertionError("scalar work reads no leaf")


class _Recording(StepDefinition):
    def __init__(
        self,
        route: Route,
        plan: p.Plan,
        decoded: DecodedSlots,
        traces: Traces,
        earlier: Sequence[TracedCall],
        unfused: Mapping[str, str],
    ) -> None:
        super().__init__(plan)
        self._route, self._decoded, self._traces, self._earlier = route, decoded, traces, earlier
        self.tracer = StepTracer()
        #: For each leaf, its stand-ins without a gradient and with one.
        self._stand_ins: list[list[StandIn]] = []
        self._inlined: dict[Trace, Inlined] = {}
        self._traced: list[TracedCall] = []
        self._by_stage: dict[str, dict[Trace, None]] = {name: {} for name in plan.stages}
        self._statistics: dict[str, list[Sum]] = {}
        self._opaque: set[str] = set()
        #: The stages whose further methods must be opaque calls, each with the reason.
        self._unfused = dict(unfused)

    def _make_stand_ins(self) -> None:
        plan = self.plan
        likeness: list[list[Hashable]] = [[] for _ in plan.paths]
        for name, on in plan.stages.items():
            for i in on.places:
                likeness[i].append(name)
                for slot, forms in on.slots.items():
                    if plan.paths[i] in forms:
                        shape, dtype = forms[plan.paths[i]]
                        is_whole = shape == plan.forms[i].real_shape
                        # A slot of another shape may or may not broadcast against its leaf.
                        likeness[i].append((slot, dtype, is_whole or (shape, plan.forms[i].shape)))
                        likeness[i].append(on.along.get((slot, plan.paths[i])))
        decoded: list[list[p.Slot]] = [[] for _ in plan.paths]
        for cut, i in sorted(self._decoded):
            decoded[i].append(cut)
        alike: dict[Hashable, list[int]] = {}
        for i, form in enumerate(plan.forms):
            steps = i not in plan.frozen, plan.included is None or i in plan.included
            alike.setdefault((form.dtype, steps, *decoded[i], *likeness[i]), []).append(i)
        self._stand_ins = [[] for _ in plan.paths]
        for members in alike.values():
            arguments = self.tracer, plan, members, self.scalars, self.arrays, decoded[members[0]]
            pair = [StandIn(*arguments, has_gradient) for has_gradient in (False, True)]
            for i in members:
                self._stand_ins[i] = list(pair)

    def _stand_ins_of(self, on: p.StagePlan) -> list[StandIn]:
        return list(dict.fromkeys([one for i in on.places for one in self._stand_ins[i]]))

    def _reached(self, on: p.StagePlan) -> list[StandIn]:
        """The stand-ins that a stage works on."""
        found = self._stand_ins_of(on)
        return [leaf for leaf in found if leaf.entering(on, leaf.update) is not None]

    def _split(self, leaf: StandIn, trace: Trace) -> list[StandIn]:
        """A stand-in for each answer that its leaves give to a trace's questions."""
        parts: dict[Hashable, list[int]] = {}
        asked: frozenset[Fact] = trace.asked | {"shape"} if goes_by_axes(trace) else trace.asked
        for i in leaf.members:
            parts.setdefault(answers(self.plan, i, asked), []).append(i)
        if len(parts) < 2:
            return [leaf]
        found = [leaf.for_leaves(members) for members in parts.values()]
        for one in found:
            for i in one.members:
                self._stand_ins[i][one.has_gradient] = one
        return found

    def _inline(
        self, on: p.StagePlan, key: tuple[Any, ...], trace: Trace, again: Callable[[Traces], Trace]
    ) -> Inlined:
        """Give a trace inputs for its own tensors, and for the numbers that have changed."""
        if trace in self._inlined:
            return self._inlined[trace]
        captured, inputs = [], {}
        if trace.captured or not on.stage.trace_once:
            structure, numbers = self.tracer.unrecorded(split_numbers, trace)
            varying: set[NumberPlace] = set()
            for old in self._earlier:
                if (old.key, old.structure) == (key, structure):
                    varying |= old.varying | self.tracer.unrecorded(
                        differences, old.numbers, numbers
                    )
            n, own = len(self._traced), None if on.stage.trace_once else again
            self._traced.append(TracedCall(key, trace, structure, numbers, frozenset(varying), own))
            for k, tensor in enumerate(trace.captured):
                captured.append(self._own_input(OwnInput(n, Captured(k)), tensor))
            inputs = {at: self._own_input(OwnInput(n, at), numbers[at]) for at in varying}
        self._inlined[trace] = Inlined(trace, captured, inputs)
        return self._inlined[trace]

    def _own_input(self, key: OwnInput, like: float | Tensor) -> Tensor:
        if isinstance(like, Tensor):
            return self.tracer.scalar_input(key, tuple(like.shape), like.dtype)
        return self.tracer.scalar_input(key, (), scalar_dtype(like))

    def _trace_method(self, call: p.MethodCall, leaves: list[StandIn]) -> str | None:
        """Give each stand-in a method's trace. If one cannot fuse, none does: returns why."""
        on, found = call.on, []
        if on.stage.name in self._unfused:
            return self._unfused[on.stage.name]
        if not self.plan.paths:  # Only for the questions about a chain that has no leaves.
            made_up = self.tracer.unrecorded(
                example_leaf, self.plan, call, self.scalars, self.arrays
            )
            trace = self.tracer.unrecorded(self._traces.on_leaf, *made_up)
            self._by_stage[on.stage.name][trace] = None
            return trace.obstacle
        waiting = list(reversed(leaves))
        while waiting:
            trace = self.tracer.unrecorded(self._traces.on_leaf, waiting[-1], call)
            self._by_stage[on.stage.name][trace] = None
            if not on.stage.vouched:
                _refuse_impure(call, trace)
            if trace.obstacle is not None:
                return trace.obstacle
            leaf, *others = self._split(waiting.pop(), trace)
            if reason := why_not_fused(trace, leaf, call):
                return reason
            waiting += reversed(others)
            found.append((leaf, trace))
        for leaf, trace in found:
            as_it_is = leaf.for_leaves(leaf.members)  # Without the statistics that come later.
            again = partial(Traces.on_leaf, leaf=as_it_is, call=call, earlier=trace)
            leaf.methods[call.key] = self._inline(on, (*call.key, leaf.index), trace, again)
        return None

    def _opaque_call(
        self,
        call: p.MethodCall,
        reason: str,
        results: Sequence[Tensor],
        statistics: Mapping[str, Sum],
    ) -> None:
        on, stage, reads = call.on, call.on.stage, []
        for leaf in self._stand_ins_of(on):
            if leaf.along_axes(stage):
                raise _CannotFuse(stage.name, reason)
            fed = {key: None if key == p.APPLIED else leaf.read(key) for key in fed_to(call)}
            if call.on_matrices and leaf.update is not None:
                fed[p.APPLIED] = leaf.for_matrices(stage, leaf.update)
            leaf.taken[call.key] = [
                Port(Temporary(stage.name, key), self.tracer.value_of(tensor), "element")
                for key, tensor in fed.items()
                if tensor is not None
            ]
            reads += [tensor for tensor in fed.values() if tensor is not None]
        for key, scalar in self.scalars.items():
            if key.stage == stage.name and key.phase in p.AFTER_MEASURE:
                reads.append(scalar)
        self._opaque.add(stage.name)
        self.tracer.barrier(OpaqueCall(call, reason, statistics), reads, results)

    def _result(self, shape: Sequence[int], dtype: torch.dtype, kind: Kind) -> Tensor:
        return self.tracer.unrecorded(self.tracer.result, shape, dtype, kind)  # type: ignore[no-any-return]

    def _input(self, key: p.Scalar, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.scalars[key] = self.tracer.scalar_input(key, shape, dtype)

    def enter(self, on: p.StagePlan) -> torch.device:
        stage = on.stage
        for leaf in self._stand_ins_of(on):
            leaf.entered[stage.index] = leaf.update
        for stored in on.stored:
            shape: tuple[int, ...]
            if stored.per == "leaf" or not stored.keys:
                shape, dtype = (), scalar_dtype((stage.tallies | stage.shared)[stored.name])
            else:
                shape, dtype = self.tracer.unrecorded(expected, self._route, stage)[stored.keys[0]]
            shape = shape if stored.per == "stage" else (len(stored.keys), *shape)
            self._input(p.Scalar(stage.name, stored.name, "held"), shape, dtype)
        for name in stage.inputs_of("number"):
            self._input(p.Scalar(stage.name, name, "given"), (), torch.float64)
        for name, source, override in on.hyperparameters:
            if source == "called":
                labels = (len(stage.labels),) if stage.labelled else ()
                self._input(p.Scalar(stage.name, name, "given"), labels, torch.float64)
            if override is not None:
                groups = (max(override.places, default=0) + 1,)
                self._input(p.Scalar(stage.name, name, "group"), groups, torch.float64)
        return CPU

    def call_on_scalars(self, work: StageScalars, method: str) -> ScalarResults:
        stage = work.on.stage
        scalar_method = ScalarMethod(work if stage.trace_once else work.as_it_is(), method)
        trace = self.tracer.unrecorded(self._traces.on_scalars, scalar_method)
        if trace.error is not None:
            raise trace.error
        if trace.obstacle is not None:
            raise ValueError(
                f"{stage.name}.{method} {trace.obstacle}, but a rule must be pure, so that it can "
                "fuse and run under vmap; use out-of-place operations, and torch.where to choose"
            )
        self._by_stage[stage.name][trace] = None
        again = partial(Traces.on_scalars, method=scalar_method, earlier=trace)
        inlined = self._inline(work.on, scalar_method.key, trace, again)
        values = call_trace(trace, _ScalarInlining(self.tracer, work, inlined), inlined.numbers)
        per_leaf = [
            str(key) for key, value, _ in trace.graph.outputs if value.kind is Kind.PER_LEAF
        ]
        return ScalarResults(values, per_leaf)

    def _reduction_rounds(self, call: p.MethodCall, leaves: Sequence[StandIn]) -> None:
        """After a method has been called on its stand-ins: the barriers of its `reduce` nodes."""
        for n in itertools.count(1):
            reduction = Reduction(call, n)
            if not any([reduction.key in leaf.taken for leaf in leaves]):
                return
            self.tracer.barrier(reduction, [], [])

    def _fused_statistics(self, call: p.MethodCall) -> dict[str, tuple[Sum, Tensor]]:
        """Those that are scalars, each with its leaves' parts."""
        on, tracer, leaves = call.on, self.tracer, self._reached(call.on)
        found: dict[str, tuple[Sum, Tensor]] = {}
        reads: list[Tensor] = []
        for leaf in leaves:
            shapes = output_shapes(leaf.methods[call.key].trace, leaf, call)
            terms, stats = leaf.call(call, leaf.entering(on, leaf.update))
            reads += terms.values()
            for name, stat in stats.items():
                shape, value = leaf.aligned(shapes[name]), tracer.value_of(terms[name])
                if stat.is_along_axes:
                    leaf.take_along_axes(call, name, stat, terms[name], shape)
                    continue
                if name not in found:
                    part = self._result((len(on.places),), torch.float64, Kind.PER_LEAF)
                    found[name] = stat, part
                port = Port(tracer.value_of(found[name][1]), value, "max" if stat.by_max else "sum")
                leaf.taken[call.key] = [*leaf.taken.get(call.key, ()), port]
                if value.kind is Kind.REDUCED:
                    leaf.shapes[port.key] = shape
        self._reduction_rounds(call, leaves)
        tracer.barrier(Reduction(call), reads, [part for _, part in found.values()])
        return found

    def _unfused_statistics(
        self, call: p.MethodCall, reason: str | None
    ) -> dict[str, tuple[Sum, Tensor]]:
        """The same for an opaque call, or without a reason for a stage that has no leaves."""
        on, plan = call.on, self.plan._replace(device=CPU)
        every = self.tracer.unrecorded(statistics_of, plan, call, self.scalars, self.arrays)
        stats = {name: stat for name, stat in every.items() if not stat.is_along_axes}
        if len(stats) < len(every) and (reason is not None or not self.plan.paths):
            # Only another opaque call can read the others.
            reason = self._unfused.setdefault(on.stage.name, reason or "goes by axes")
        parts = [self._result((len(on.places),), torch.float64, Kind.PER_LEAF) for _ in stats]
        if reason is None:
            self.tracer.barrier(Reduction(call), [], parts)
        else:
            self._opaque_call(call, reason, parts, stats)
        return dict(zip(stats, zip(stats.values(), parts, strict=True), strict=True))

    def measure(self, call: p.MethodCall) -> Mapping[str, Sum]:
        on = call.on
        reason = self._trace_method(call, self._reached(on))
        if reason is None and on.places:
            found = self._fused_statistics(call)
        else:
            found = self._unfused_statistics(call, reason)
        for name, (stat, part) in found.items():
            self.tracer.places[self.tracer.value_of(part)] = on.places
            self.add_parts(call, name, part)
            self._statistics.setdefault(on.stage.name, []).append(stat)
        return {name: stat for name, (stat, _) in found.items()}

    def across_ranks(self, on: p.StagePlan, collective: Collective, values: Tensor) -> Tensor:
        result = self._result(values.shape, torch.float64, self.tracer.value_of(values).kind)
        self.tracer.barrier(AcrossRanks(on, collective), [values], [result])
        return result

    def apply(self, call: p.MethodCall) -> None:
        on, stage = call.on, call.on.stage
        reason = self._trace_method(call, self._reached(on))
        leaves, results = self._reached(on), {}
        if reason is not None:
            for dtype in dict.fromkeys([leaf.dtype for leaf in leaves]):
                results[dtype] = self._result(STAND_IN, dtype, Kind.ELEMENT)
            self._opaque_call(call, reason, list(results.values()), {})
        for result in results.values():
            value = self.tracer.value_of(result)
            self.tracer.sources[value] = Port(result_of(call), value, "element")
        for leaf in leaves:
            if reason is None:
                update = self._applied(leaf, on)
            else:
                update = results[leaf.dtype]
                leaf.skipped[self.tracer.value_of(update)] = on.computes(leaf.index)
                update = leaf.after_tree_rule(update) if stage.tree_rule else update
            leaf.passes = on.hands_on(leaf.index)
            if leaf.update is not None or not stage.follows_missing:
                leaf.update = update
        self._reduction_rounds(call, leaves)

    def _applied(self, leaf: StandIn, on: p.StagePlan) -> Tensor:
        entered = leaf.entering(on, leaf.update)
        assert entered is not None
        update, slots = leaf.applied(on, entered)
        leaf.slots.update({p.Slot(on.stage.name, k): t for k, t in leaf.kept(on, slots).items()})
        return leaf.finished(on, update, entered)

    def leave(self, on: p.StagePlan) -> None:
        stage = on.stage
        if stage.vouched or stage.name in self._opaque or not on.places:
            return
        slots = [slot for leaf in self._stand_ins_of(on) for slot in leaf.slots]
        refuse_stuck_slots(on, [slot.name for slot in slots if slot.stage == stage.name])
        traces = [trace for trace in self._by_stage[stage.name] if trace.pointwise]
        read = [str(port.key) for trace in traces for port in trace.graph.inputs]
        warn_of_unread(on, self.scalars, read)

    def recorded(self) -> StepGraph:
        plan, tracer = self.plan, self.tracer
        with tracer:
            self._input(p.present(""), (len(plan.paths),), torch.bool)
            self._make_stand_ins()
            for on in plan.stages.values():
                if on.stage.keeps_master and on.places:
                    self._trace_method(p.MethodCall(on, "master_param"), self._stand_ins_of(on))
            self.run()
            stand_ins = dict.fromkeys([leaf for pair in self._stand_ins for leaf in pair])
            finished = {leaf: leaf.finish() for leaf in stand_ins}
        scalars = {key: tracer.value_of(tensor) for key, tensor in self.scalars.items()}
        return StepGraph(
            plan,
            tracer.graph([]),
            scalars,
            self.arrays,
            [(finished[without], finished[with_one]) for without, with_one in self._stand_ins],
            tracer.sources,
            tracer.places,
            {name: list(traces) for name, traces in self._by_stage.items()},
            self._traced,
            self._statistics,
            tracer.captured,
        )


def record(
    route: Route,
    plan: p.Plan,
    decoded: DecodedSlots = frozenset(),
    traces: Traces | None = None,
    earlier: Collection[TracedCall] = (),
) -> StepGraph:
    """The graph of a step.

    Args:
        traces: Those that have been made for this step already.
        earlier: The calls in the plan's other graphs. A number that differs there becomes an input.
    """
    traces, unfused = traces or Traces(), dict[str, str]()
    with building():
        while True:
            try:
                return _Recording(route, plan, decoded, traces, list(earlier), unfused).recorded()
            except _CannotFuse as cause:
                unfused[cause.stage] = cause.reason
