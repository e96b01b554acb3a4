"""Whether a method's trace can become part of the step's graph."""

from __future__ import annotations

from gradtx.core.rules.maths import Norm, Sum
from gradtx.core.tensors.shards import is_aligned
from gradtx.graph.methods import Trace
from gradtx.graph.nodes import Kind
from gradtx.graph.reductions import reductions_of
from gradtx.recording.stand_ins import StandIn
from gradtx.step import plan as p
from gradtx.step.traces import output_shapes, slot_form


def goes_by_axes(trace: Trace) -> bool:
    """Whether it has tensors of another shape than its leaf."""
    return (
        any([port.value.kind is Kind.REDUCED for port in trace.graph.inputs])
        or any([stat.is_along_axes for stat in trace.notes.values()])
        or bool(reductions_of(trace.graph))
    )


def _about_statistics(trace: Trace, leaf: StandIn, call: p.MethodCall) -> str | None:
    shapes = output_shapes(trace, leaf, call)
    for name, terms, _ in trace.graph.outputs:
        stat = trace.notes[str(name)]
        if not stat.is_along_axes:
            if terms.kind is Kind.REDUCED and call.on.spans_ranks:
                return f"adds up {name!r}, whose terms several ranks have"
        elif type(stat) not in (Sum, Norm) or terms.dtype is not leaf.dtype:
            return f"takes {name!r} along axes, by a class or in a dtype of its own"
        elif not is_aligned(leaf.aligned(shapes[name]), leaf.form.real_shape):
            return f"takes {name!r} of something of another shape than its leaf"
    return None


def _about_results(trace: Trace, leaf: StandIn, call: p.MethodCall) -> str | None:
    shapes = output_shapes(trace, leaf, call)
    for name, value, _ in trace.graph.outputs:
        form = None if name is None else slot_form(leaf, call.on, str(name))
        if shapes[name] != (leaf.form.real_shape if form is None else form.shape):
            return f"returns {name or 'an update'!r} in another shape than it must have"
        if name is not None and leaf.is_reduced(call.on, str(name)) and value.kind is Kind.ELEMENT:
            return f"keeps the leaf's elements in {name!r}, which has another shape"
    return None


def why_not_fused(trace: Trace, leaf: StandIn, call: p.MethodCall) -> str | None:
    """For a trace without an obstacle. If it `goes_by_axes`, the members must have one shape."""
    on = call.on
    if any([port.value.is_scalar for port in trace.graph.outputs]):
        return "returns something of another shape than its leaf"
    if goes_by_axes(trace) and (leaf.form.dtype.is_complex or call.method == "master_param"):
        return "goes by the axes of a complex leaf or a master"
    used = {port.key for port in trace.graph.inputs + (() if trace.notes else trace.graph.outputs)}
    for name in filter(used.__contains__, on.slots_of(leaf.path)):
        if leaf.is_reduced(on, name) and on.slots[name][leaf.path][1] is on.stage.storage:
            return f"rounds the slot {name!r}, of another shape than its leaf"
    master = leaf.plan.masters.get(leaf.index)
    if master and "param" in used and (master.stage.name, "master_param") not in leaf.methods:
        return "reads a master that cannot be traced"
    return (_about_statistics if call.measures else _about_results)(trace, leaf, call)
