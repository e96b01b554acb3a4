"""Questions about a step that its graph answers."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import torch

from gradtx.graph import rewrites
from gradtx.graph.methods import Trace, is_pointwise
from gradtx.graph.nodes import Graph, Kind, Value
from gradtx.recording.step_graph import LeafValues, Reduction, StepGraph
from gradtx.routing.stage import Stage
from gradtx.step import plan as p


def names_read(graph: StepGraph, stage: Stage) -> set[Hashable]:
    """What a stage's methods read from `x`, as far as they could be traced."""
    return {port.key for trace in graph.traces[stage.name] for port in trace.graph.inputs}


def mixes_leaves(trace: Trace) -> bool:
    """Whether `prepare` or `derive` gives a leaf a value that depends on other leaves' entries."""
    return not trace.pointwise and any(
        node.name == "total"
        or (not is_pointwise(node) and any([value.kind is Kind.PER_LEAF for value in node.reads]))
        for node in trace.graph.nodes
    )


def totals_over_leaves(graph: StepGraph, stage: Stage) -> bool:
    """Whether a stage takes a statistic over all its leaves together."""
    return not all([stat.per_leaf for stat in graph.statistics.get(stage.name, ())])


def pooling_stage(graph: StepGraph) -> Stage | None:
    """The first stage whose work on one leaf depends on the gradients of others."""
    for on in graph.plan.stages.values():
        stage = on.stage
        if stage.watches or not stage.chosen:
            continue
        sees_gradients = stage.measures or "present" in names_read(graph, stage)
        mixes = sees_gradients and any(map(mixes_leaves, graph.traces[stage.name]))
        if stage.tree_rule or mixes or totals_over_leaves(graph, stage):
            return stage
    return None


def is_differentiable(graph: StepGraph) -> bool:
    """Whether all of a step is in its graph, and the graph's derivatives are those of the rules.

    A trace does not show a rule's own derivatives, nor what `grad` or `vmap` has made of a tensor
    that the rule takes from elsewhere. And a NaN that goes on past a shut gate would spoil them.
    """
    traces = [trace for own in graph.traces.values() for trace in own]
    sums = [how for pair in set(graph.leaves) for leaf in pair for how in leaf.sums.values()]
    return (
        all([on.stage.storage is None for on in graph.plan.stages.values()])
        and not any([on.on_skip.runs for on in graph.plan.stages.values()])
        and all([isinstance(node.op, Reduction) for node in graph.barriers])
        and all([how.span.blocks is None for how in sums])
        and not any([trace.captured or "requires_grad" in trace.asked for trace in traces])
    )


def calls_only_built_ins(graph: StepGraph) -> bool:
    """Whether no opaque call can bring in a tensor that autograd follows."""
    stages = [one.call.on.stage for one in graph.opaque_calls]
    return all([stage.is_built_in and not stage.tree_rule for stage in stages])


def written_slots(graph: StepGraph) -> set[p.Slot]:
    """The slots that a step may change."""
    written = {slot for pair in set(graph.leaves) for values in pair for slot in values.slots}
    for one in graph.opaque_calls:
        if not one.call.measures:
            written.update([p.Slot(one.call.on.stage.name, name) for name in one.call.on.slots])
    return written


def reads_positions(graph: StepGraph, leaf: LeafValues) -> bool:
    return any([port.key == p.POSITION for port in graph.on_elements(leaf.values()).inputs])


def only_scales(graph: StepGraph, leaf: LeafValues) -> bool:
    """Whether, while gates are open, a leaf's update is its gradient times some scalars."""
    if leaf.update is None or leaf.slots or leaf.taken:
        return False
    flags: dict[Hashable, bool] = {v: True for k, v in graph.scalars.items() if k.phase == "flag"}
    work = rewrites.with_known_flags(graph.on_elements([leaf.update]), flags, leaf.param)
    if any([port.access != "scalar" and port.key != p.GRADIENT for port in work.inputs]):
        return False
    scaled = work.dependents([port.value for port in work.inputs if port.key == p.GRADIENT])
    for node in work.nodes:
        uses = [value in scaled for value in node.reads]
        divides = node.name == "div" and uses[0] and not node.kwargs
        is_linear = (node.name in ("mul", "neg", "clone") or divides) and sum(uses) == 1
        if any(uses) and not is_linear:
            return False
    return True


def steps_by_rows(graph: StepGraph) -> set[int]:
    """The leaves whose stages all fuse, and leave the rows without a gradient as they are."""
    plan = graph.plan
    leaves = {i for i, form in enumerate(plan.forms) if form.shard is None and 0 not in form.shape}
    leaves -= {i for i in leaves if graph.leaves[i][True].shapes}
    opaque = {one.call.on.stage for one in graph.opaque_calls}
    for on in plan.stages.values():
        stage = on.stage
        fits = stage.touched_rows_only and stage not in opaque and not stage.missing_is_zero
        if not fits or stage.storage is torch.int8 or stage.inputs_of("tree"):
            leaves -= on.places.keys()
        for i in leaves.intersection(on.places):
            shapes = [
                forms[plan.paths[i]][0] for forms in on.slots.values() if plan.paths[i] in forms
            ]
            if any([shape != plan.forms[i].real_shape for shape in shapes]):
                leaves.remove(i)
    return leaves


def on_device(graph: StepGraph, scalar_work: Graph, inputs: Collection[Hashable]) -> set[Value]:
    """The scalars that depend on data, or on some `inputs`, at this step or at an earlier one."""
    found = {port.value for port in scalar_work.inputs if port.key in inputs}
    found.update([value for node in graph.barriers for value in node.results])
    found.update([value for key, value in graph.scalars.items() if key in inputs])
    while True:
        found = scalar_work.dependents(found)
        kept = [
            key for key, value in graph.scalars.items() if key.phase == "next" and value in found
        ]
        held = {graph.scalars[key._replace(phase="held")] for key in kept}
        if held <= found:
            return found
        found |= held


def conditions_of(flag: Value, scalar_work: Graph, unknown: Collection[Value]) -> list[Value]:
    """Conditions that a flag is the conjunction of. Those that the host knows are not split up."""
    node = scalar_work.producer(flag) if flag in unknown else None
    if node is None or node.name != "bitwise_and":
        return [flag]
    return [one for part in node.reads for one in conditions_of(part, scalar_work, unknown)]
