"""Refusing options that would not do what they say, before a run starts.

Only a start is checked. A run that is under way may freeze leaves, or take groups away.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from gradtx.core.rules.matrices import clean_blocks, refuse_ambiguous_blocks
from gradtx.core.select import (
    Chooser,
    Selector,
    clean_selector,
    clean_selectors,
    is_pattern,
    select,
)
from gradtx.core.trees.leaves import Flat, Leaves, Option, listing
from gradtx.core.trees.names import named_tensors
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage

#: The least rank of a leaf that is a stack of matrices, or one matrix.
_LAYOUTS = {"stacked": 3, "flattened": 2}


def check_options(route: Route, model: nn.Module | None = None) -> None:
    """Raise if an option reaches nothing, or cuts a leaf along what may be the wrong axis.

    `model` has the parameters that the route lacks, because other ranks or optimizers hold them.
    """
    if not route.leaves.paths:
        return
    for stage in route.stages:
        for field in stage.blocks:
            # Dormant leaves are not read as matrices yet, which leaves no doubt only at rank 2.
            stacks = {i: 0 for i in stage.chosen if len(route.leaves.forms[i].shape) == 2}
            stacks |= {i: stage.matrices[i].stack if stage.matrices else 0 for i in stage.members}
            blocks, where = getattr(stage.rule, field), f"{stage.name}: {field}"
            refuse_ambiguous_blocks(blocks, route.leaves, stacks, where)
    _refuse_unused(route, model)


def _options_of(stage: Stage, leaves: Leaves) -> Iterator[Option]:
    """The selectors among a rule's fields that are there to single some leaves out."""
    for field, clean in stage.rule._cleaners:
        value, least_rank = getattr(stage.rule, field), 0
        if value is None:
            continue
        if clean is clean_blocks:
            selectors, least_rank = list(value), stage.rule._fields[field].metadata["least_rank"]
        elif stage.matrix_rule is not None and field in _LAYOUTS:
            selectors, least_rank = [value], _LAYOUTS[field]
        elif clean in (clean_selector, clean_selectors) and not stage.idle:
            # A mask such as `weight_decay_mask()` describes a kind of leaf, which may be absent.
            selectors = list(filter(is_pattern, [value] if clean is clean_selector else value))
        else:
            continue
        offered = stage.offered if field == "mask" else stage.chosen
        for selector in selectors:
            yield Option(stage.name, field, selector, leaves.names_of(offered), least_rank)


def _parts(selector: Selector) -> tuple[Selector, ...]:
    """Each glob of a list has to reach a leaf of its own accord."""
    return selector if isinstance(selector, tuple) else (selector,)


class _Reach:
    """Tells whether selectors have any leaf to work on, here or in the rest of the model."""

    def __init__(self, route: Route, others: Flat) -> None:
        own = route.leaves
        self._leaves = own.untied(others)
        #: An option may be meant for a leaf that is not trained now, or not by this optimizer.
        self._resting = {*own.names_of([*route.frozen, *own.dormant]), *others}
        #: What stands in for the parameters of a lazy module has this shape, until they have one.
        self._unshaped = [i for i, form in enumerate(self._leaves.forms) if form.shape == (0,)]

    def __call__(self, option: Option, selector: Selector) -> bool:
        leaves = self._leaves
        if isinstance(selector, Chooser) and selector.has_matched():
            return True
        if self._unshaped and not is_pattern(selector):
            return True
        # A branch or group may be empty, and then only the selector itself can be at fault.
        names = {*(option.offered or leaves.paths), *self._resting}
        able = [
            i
            for i, path in enumerate(leaves.paths)
            if path in names and len(leaves.forms[i].shape) >= option.least_rank
        ]
        return bool(select(selector, leaves, [*able, *self._unshaped]))


def _others(route: Route, model: nn.Module | None) -> Flat | None:
    """The parameters that other ranks or optimizers hold, or None if some are out of sight."""
    elsewhere = set(route.leaves.elsewhere)
    if not elsewhere:
        return None if any([stage.peers is not None for stage in route.stages]) else {}
    if model is None:
        return None
    others = {name: param for name, param in named_tensors(model) if name in elsewhere}
    return None if any(map(nn.parameter.is_lazy, others.values())) else others


def _refuse_unused(route: Route, model: nn.Module | None) -> None:
    leaves = route.leaves
    options = [*leaves.options, *[o for stage in route.stages for o in _options_of(stage, leaves)]]
    if not options or (others := _others(route, model)) is None:
        return
    reaches = _Reach(route, others)
    for option in options:
        for part in _parts(option.selector):
            # The branches of a partition often share their options.
            alike = (o for o in options if o.name == option.name and part in _parts(o.selector))
            if not reaches(option, part) and not any(reaches(other, part) for other in alike):
                raise _unused(option, part)


def _unused(option: Option, selector: Selector) -> ValueError:
    rank = f" of rank {option.least_rank} or more" if option.least_rank else ""
    return ValueError(
        f"{option.owner}: {selector!r} in {option.name}= selects no leaf{rank} among those that it "
        f"gets ({listing(option.offered, 4) or 'none'}), so it would do nothing; correct or remove "
        "it. An Optimizer that has only a part of the model needs names=model"
    )
