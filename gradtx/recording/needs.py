"""What a chain looks at besides each element alone: names, shapes, whole leaves, all the leaves.

The answers come from its graph over no leaves, so they are the same on every rank, whichever
parameters that has.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.rules.base import defines
from gradtx.core.select import Chooser, by_param_group, has_label, label, nonempty
from gradtx.core.trees.nameless import reads_path
from gradtx.graph.methods import Argument, MethodTracer, Trace
from gradtx.graph.nodes import Kind
from gradtx.graph.tracer import building, example
from gradtx.recording.fusing import goes_by_axes
from gradtx.recording.queries import mixes_leaves, names_read, totals_over_leaves
from gradtx.recording.record import record
from gradtx.recording.step_graph import StepGraph
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.step.lower import lower


class Dependence(enum.Enum):
    """Each value goes in a message, after the stage or selector that has the need."""

    NAMES = "goes by the leaves' names"
    IDENTITY = "tells the leaves apart"
    GROUPS = "tells the parameter groups apart"
    SHAPES = "goes by the leaves' shapes"
    WHOLE_LEAF = "needs each leaf whole"
    TOTAL = "takes a norm or sum over all the leaves"
    TOTAL_OVER_GROUP = "takes a norm or sum over all the leaves, and over its process_group"
    ALL_LEAVES = "needs all the leaves at once"


class Finding(NamedTuple):
    need: Dependence
    #: The stage or selector that has it.
    source: str


def needs_of(bare: Route, leaves: Mapping[str, Tensor]) -> Iterator[Finding]:
    """All that a chain needs. Those of its stages come first, and then those of its selectors.

    Args:
        bare: The chain's route over no leaves.
        leaves: What to ask the chain's `(path, leaf)` functions about.
    """

    yield from bare.derived("needs", partial(_of_stages, bare))
    for stage in bare.stages:
        for method in ("covers", "constants"):
            if defines(stage.rule, method):
                needs = _of_function(getattr(stage.rule, method), leaves)
                yield from (Finding(need, stage.name) for need in needs)
    for selector in bare.leaves.selectors:
        yield from (Finding(need, repr(selector)) for need in _of_selector(selector, leaves))


def _of_stages(bare: Route) -> list[Finding]:
    try:
        graph = record(bare, lower(bare, bare.stages))
    except Exception as error:  # A chain that could take any part of the leaves could take none.
        return [
            Finding(Dependence.ALL_LEAVES, f"the chain, which without leaves raises {error!r},")
        ]
    return [Finding(need, stage.name) for stage in bare.stages for need in _of_stage(graph, stage)]


def _traced(function: Callable[[Tensor], object], leaf: Tensor) -> Trace:
    tracer = MethodTracer(pointwise=True)
    tracer.argument("leaf", Argument(Kind.ELEMENT, leaf.dtype, tuple(leaf.shape)), leaf)

    def call() -> tuple[dict[str, Tensor], dict[str, Any]]:
        function(leaf)
        return {}, {}

    with building():
        return tracer.traced(call)


def _asks_shape(trace: Trace) -> bool:
    return not trace.asked.isdisjoint({"rank", "shape"})


def _mixes_elements(trace: Trace) -> bool:
    """Whether an element's result depends on other elements of its leaf."""
    by_leaf = any([stat.per_leaf for stat in trace.notes.values()])
    return trace.obstacle is not None or goes_by_axes(trace) or by_leaf


def _of_stage(graph: StepGraph, stage: Stage) -> Iterator[Dependence]:
    if stage.tree_rule is not None:
        if not stage.tree_rule.separable:
            yield Dependence.ALL_LEAVES
        return
    traces = [*graph.traces[stage.name], _traced(stage.rule.slots, example((2, 3), torch.float32))]
    read, reads_path = names_read(graph, stage), any(["path" in trace.asked for trace in traces])
    if any(map(mixes_leaves, traces)):
        yield Dependence.ALL_LEAVES
    # A leaf's noise follows from its path and each element's position. So does the dither of the
    # built-in rounding, but any dither serves that equally well.
    positioned = stage.draws > 0 or ("position" in read and not stage.vouched)
    in_blocks = stage.storage is torch.int8 or bool(stage.blocks)
    # What a rule does under other paths has not been seen.
    if in_blocks or positioned or reads_path or "size" in read or any(map(_mixes_elements, traces)):
        yield Dependence.WHOLE_LEAF
    if any(map(_asks_shape, traces)):
        yield Dependence.SHAPES
    if stage.draws > 0 or reads_path:
        yield Dependence.NAMES
    if totals_over_leaves(graph, stage):
        yield Dependence.TOTAL if stage.peers is None else Dependence.TOTAL_OVER_GROUP


def _of_function(
    function: Callable[[Any, Tensor], object], leaves: Mapping[str, Tensor]
) -> Iterator[Dependence]:
    for path, leaf in leaves.items():
        trace = _traced(partial(function, path), leaf)
        # If the call fails, routing will make it again, and raise.
        if _asks_shape(trace) or (trace.obstacle is not None and trace.error is None):
            yield Dependence.SHAPES
            break
    # Made-up leaves too, since this rank may have none of the kind that makes it read the path.
    if any(
        reads_path(function, leaf) for leaf in (example((2, 2)), example((2,)), *leaves.values())
    ):
        yield Dependence.NAMES


def _of_selector(selector: Any, leaves: Mapping[str, Tensor]) -> Iterator[Dependence]:
    if selector is None or selector == ():
        return
    if isinstance(selector, (str, re.Pattern, tuple, dict)):
        yield Dependence.NAMES
    elif isinstance(selector, label):
        for one in selector.rules.values():
            yield from _of_selector(one, leaves)
    elif isinstance(selector, nonempty):
        yield from _of_selector(selector.selector, leaves)
    elif isinstance(selector, has_label):
        yield from _of_selector(selector.labels, leaves)
    elif selector == by_param_group:
        yield Dependence.GROUPS
    elif isinstance(selector, Chooser):
        yield Dependence.SHAPES
    else:
        yield from _of_function(selector, leaves)
        yield Dependence.IDENTITY  # It may read attributes that the user has put on the leaves.
