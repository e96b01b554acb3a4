"""What a chain looks at besides each element alone: names, shapes, whole leaves, all the leaves.

The chain is routed over no leaves and its rules run on a made-up one, so every rank gets the same
answer, whichever parameters it has.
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
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.run.observation import Observation, ShapeWatch, observations
from gradtx.run.recorder import building
from gradtx.run.scalar_tapes import example


class Need(enum.Enum):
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
    need: Need
    #: The stage or selector that has it.
    source: str


def needs_of(bare: Route, leaves: Mapping[str, Tensor]) -> Iterator[Finding]:
    """All that a chain needs. Those of its stages come first, and then those of its selectors.

    Args:
        bare: The chain's route over no leaves.
        leaves: What to ask the chain's `(path, leaf)` functions about.
    """

    def find() -> list[Finding]:
        with building():
            seen = observations(bare)
        return [Finding(need, s.name) for s in bare.stages for need in _of_stage(s, seen[s.name])]

    yield from bare.derived("needs", find)
    for stage in bare.stages:
        for method in ("covers", "constants"):
            if defines(stage.rule, method):
                needs = _of_function(getattr(stage.rule, method), leaves)
                yield from (Finding(need, stage.name) for need in needs)
    for selector in bare.leaves.selectors:
        yield from (Finding(need, repr(selector)) for need in _of_selector(selector, leaves))


def _of_stage(stage: Stage, seen: Observation) -> Iterator[Need]:
    if stage.tree_rule is not None:
        if not stage.tree_rule.separable:
            yield Need.ALL_LEAVES
        return
    if "total" in seen.read:
        yield Need.ALL_LEAVES
    # A leaf's noise follows from its path and each element's position. So does the dither of the
    # built-in rounding, but any dither serves that equally well.
    positioned = stage.draws > 0 or ("position" in seen.read and not stage.vouched)
    declares = not stage.rule.elementwise or stage.matrix_rule is not None or bool(stage.blocks)
    in_blocks = stage.storage is torch.int8
    # What a rule does under other paths has not been seen.
    reads_leaf = not seen.read.isdisjoint({"size", "path"})
    if declares or in_blocks or positioned or reads_leaf or seen.mixes_elements:
        yield Need.WHOLE_LEAF
    if seen.reads_shape:
        yield Need.SHAPES
    if stage.draws > 0 or "path" in seen.read:
        yield Need.NAMES
    if seen.pools_leaves:
        yield Need.TOTAL if stage.peers is None else Need.TOTAL_OVER_GROUP


def _of_function(
    function: Callable[[Any, Tensor], object], leaves: Mapping[str, Tensor]
) -> Iterator[Need]:
    watch = ShapeWatch()
    for path, leaf in leaves.items():
        watch.attempt(partial(function, path, leaf))
    if watch.asked:
        yield Need.SHAPES
    # Made-up leaves too, since this rank may have none of the kind that makes it read the path.
    if any(
        reads_path(function, leaf) for leaf in (example((2, 2)), example((2,)), *leaves.values())
    ):
        yield Need.NAMES


def _of_selector(selector: Any, leaves: Mapping[str, Tensor]) -> Iterator[Need]:
    if selector is None or selector == ():
        return
    if isinstance(selector, (str, re.Pattern, tuple, dict)):
        yield Need.NAMES
    elif isinstance(selector, label):
        for one in selector.rules.values():
            yield from _of_selector(one, leaves)
    elif isinstance(selector, nonempty):
        yield from _of_selector(selector.selector, leaves)
    elif isinstance(selector, has_label):
        yield from _of_selector(selector.labels, leaves)
    elif selector == by_param_group:
        yield Need.GROUPS
    elif isinstance(selector, Chooser):
        yield Need.SHAPES
    else:
        yield from _of_function(selector, leaves)
        yield Need.IDENTITY  # It may read attributes that the user has put on the leaves.
