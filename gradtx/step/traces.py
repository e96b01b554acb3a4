"""Tracing a rule's methods, once for all the leaves that a method cannot tell apart."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.rules.view import ABSENT
from gradtx.core.tensors.shards import is_aligned
from gradtx.graph.methods import EMPTY, Argument, Fact, Trace
from gradtx.graph.nodes import Kind
from gradtx.graph.reductions import Shape, true_shapes
from gradtx.graph.repeats import RepeatingTracer
from gradtx.graph.tracer import building
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.leaf import Leaf, refuse_undeclared_draw, scalar_dtype_for
from gradtx.step.scalars import StageScalars

#: In a trace's inputs, the key of `g`. Those from `x` are names, or ("normal", n) for a draw.
G = None


def without_values(stat: Sum) -> Sum:
    """What kind of statistic this is."""
    if torch.compiler.is_compiling():  # It cannot follow a copy, and keeps nothing anyway.
        return stat
    kind = copy.copy(stat)
    vars(kind).pop("values", None)
    return kind


def _shaped(leaf: Leaf, dtype: torch.dtype, shape: tuple[int, ...]) -> Argument:
    kind = Kind.ELEMENT if shape == leaf.form.real_shape else Kind.REDUCED
    return Argument(kind, dtype, shape)


def slot_form(leaf: Leaf, on: p.StagePlan, name: str) -> Argument:
    """That of a slot as the rule sees it."""
    (shape, dtype), axis = on.slots[name][leaf.path], on.along.get((name, leaf.path))
    if axis is not None:
        shape = tuple([n if k == axis else 1 for k, n in enumerate(leaf.form.real_shape)])
    form = _shaped(leaf, leaf.dtype if dtype is on.stage.storage else dtype, shape)
    return form if axis is None else form._replace(kind=Kind.REDUCED)


def _form(leaf: Leaf, call: p.MethodCall, name: str, referent: object) -> Argument:
    """The form of the tensor that `Leaf.lookup` would give."""
    if isinstance(referent, p.Scalar):
        value = leaf.scalars[referent]
        dtype = scalar_dtype_for(referent, value.dtype, leaf.dtype)
        shape = value.shape if referent in leaf.arrays else value.shape[1:]
        return Argument(Kind.SCALAR, dtype, tuple(shape))
    if isinstance(referent, p.Slot):
        return slot_form(leaf, call.on, name)
    if referent == "along axes":
        return Argument(Kind.REDUCED, leaf.dtype, leaf.along_axes(call.on.stage)[name][1])
    dtype = torch.int32 if referent == p.POSITION else leaf.dtype
    if referent == "stored_param":
        dtype = leaf.form.dtype.to_real()
    return Argument(Kind.ELEMENT, dtype, leaf.form.real_shape)


def output_shapes(trace: Trace, leaf: Leaf, call: p.MethodCall) -> dict[Hashable, Shape]:
    """The true shapes of what a method returns for a leaf, by the trace's keys."""
    inputs: dict[Hashable, Shape] = {}
    for key, value, _ in trace.graph.inputs:
        if value.kind is Kind.REDUCED:
            inputs[key] = _form(leaf, call, str(key), leaf.referent(call, str(key))).shape
        elif value.kind is Kind.ELEMENT:
            inputs[key] = leaf.form.real_shape
    shapes = true_shapes(trace.graph, inputs)
    return {key: shapes[value] for key, value, _ in trace.graph.outputs}


def made_up(
    leaf: Leaf,
    call: p.MethodCall,
    make: Callable[[Hashable, Argument], Tensor],
    note: Callable[[Fact], None],
    name: str,
) -> Any:
    """`x.name` with a tensor from `make`, so that no value of the leaf is needed."""
    stage, referent = call.on.stage, leaf.referent(call, name)

    def draw(draw: int = 0) -> Tensor:
        refuse_undeclared_draw(stage, name, draw)
        return make((name, draw), Argument(Kind.ELEMENT, leaf.dtype, leaf.form.real_shape))

    if referent is None:
        return None
    if referent == "draws":
        return draw
    if referent in ("path", "blocks"):
        note("path")
        return leaf.path if referent == "path" else stage.blocks[name].get(leaf.index, ABSENT)
    return make(name, _form(leaf, call, name, referent))


def argument_of(leaf: Leaf, call: p.MethodCall, g: Tensor | None, key: Any) -> Any:
    """A leaf's own tensor for one of a trace's inputs."""
    if key is G:
        return g
    return leaf.lookup(call, key) if isinstance(key, str) else leaf.draw(call.on.stage, *key)


def _trace_on_leaf(leaf: Leaf, call: p.MethodCall, earlier: Trace | None) -> Trace:
    tracer, shape = RepeatingTracer(pointwise=True, earlier=earlier), leaf.form.real_shape

    def argument(key: Hashable, form: Argument) -> Tensor:
        if form.kind is Kind.SCALAR and form.shape:
            tracer.give_up(f"reads x.{key}, which is not one number for each leaf")
        if form.kind is Kind.REDUCED and not is_aligned(form.shape, shape):
            tracer.give_up(f"has the slot {key!r}, of another shape than its leaf")
        return tracer.argument(key, form)

    def lookup(name: str) -> Any:
        return tracer.unrecorded(made_up, leaf, call, argument, tracer.asked.add, name)

    def evaluate() -> tuple[Mapping[Any, Tensor], Mapping[str, Sum]]:
        tensors, stats = leaf.evaluate(call, g, lookup)
        return tensors, {name: without_values(stat) for name, stat in stats.items()}

    g = None
    if call.method != "master_param":
        g = tracer.argument(G, Argument(Kind.ELEMENT, leaf.dtype, shape))
    return tracer.traced(evaluate)


def _declared_obstacle(call: p.MethodCall) -> str | None:
    stage = call.on.stage
    if call.on_matrices:
        return "works on matrices"
    if stage.tree_rule is not None:
        return "takes whole trees"
    return None if stage.rule.elementwise else "declares elementwise = False"


def answers(plan: p.Plan, i: int, asked: frozenset[Fact]) -> Hashable:
    """What a leaf would answer. A trace holds for all leaves that are alike, and answer alike."""
    if "path" in asked:
        return i
    shape = plan.forms[i].real_shape
    return shape if "shape" in asked else len(shape) if "rank" in asked else None


def _likeness(leaf: Leaf, call: p.MethodCall) -> Hashable:
    """All that a method's arguments can differ in, before it asks anything."""
    on, shape = call.on, leaf.form.real_shape
    slots = [(name, slot_form(leaf, on, name)) for name in on.slots_of(leaf.path)]
    forms = [(name, form.kind, form.dtype, is_aligned(form.shape, shape)) for name, form in slots]
    return call.key, leaf.form.dtype, *forms, *leaf.along_axes(on.stage)


class Traces:
    """The traces of one step. Each is made once, and those of `trace_once` rules only ever once."""

    def __init__(self) -> None:
        self._own: dict[Hashable, Any] = {}

    def on_leaf(self, leaf: Leaf, call: p.MethodCall, earlier: Trace | None = None) -> Trace:
        """That of a method that runs on each leaf. It may be the `earlier` one again."""
        if reason := _declared_obstacle(call):
            return Trace(EMPTY, True, obstacle=reason)
        known = call.on.stage.traces if call.on.stage.trace_once else self._own
        by_question = known.setdefault(_likeness(leaf, call), {})
        for asked, traces in list(by_question.items()):
            if (trace := traces.get(answers(leaf.plan, leaf.index, asked))) is not None:
                return trace  # type: ignore[no-any-return]
        with building():
            trace = _trace_on_leaf(leaf, call, earlier)
        by_question.setdefault(trace.asked, {})[answers(leaf.plan, leaf.index, trace.asked)] = trace
        return trace

    def on_scalars(self, method: ScalarMethod, earlier: Trace | None = None) -> Trace:
        """That of `prepare` or `derive`."""
        if method.key not in self._own:
            with building():
                self._own[method.key] = method.trace(earlier)
        return self._own[method.key]  # type: ignore[no-any-return]


class ScalarMethod:
    """A stage's `prepare` or `derive`, with the forms of what it can read."""

    def __init__(self, work: StageScalars, method: str) -> None:
        self.stage: Stage = work.on.stage
        self.key, self._work, self._method = (self.stage.name, method), work, method
        self._forms: dict[str, Any] = {}

    def _form(self, name: str) -> Any:
        if name not in self._forms:
            found = self._work.lookup(name)
            if isinstance(found, Tensor):
                kind = Kind.PER_LEAF if self._work.is_per_leaf(name, found) else Kind.SCALAR
                found = Argument(kind, found.dtype, tuple(found.shape))
            self._forms[name] = found
        return self._forms[name]

    def trace(self, earlier: Trace | None) -> Trace:
        tracer = RepeatingTracer(pointwise=False, earlier=earlier)

        def total(function: Callable[..., Tensor], value: Tensor | float) -> Any:
            if not isinstance(value, Tensor):
                value = torch.full((), value, dtype=torch.float64)
            return tracer.add("total", function, (value,), {}, Kind.PER_LEAF)

        def lookup(name: str) -> Any:
            form = tracer.unrecorded(self._form, name)
            if isinstance(form, Argument):
                return tracer.argument(name, form)
            return None if form is None else partial(total, form)

        return tracer.traced(lambda: (self._work.evaluate(self._method, lookup), {}))
