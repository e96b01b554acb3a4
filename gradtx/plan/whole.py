"""A stage's `Reduce` and `Map`, unfused: on whole leaves, or on shards where that is the same.

The interpreter and the engine both run them, a batch of leaves at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradtx.core.device import moved
from gradtx.core.form import sharded_like
from gradtx.core.maths import Sum
from gradtx.core.shards import Lane, is_split
from gradtx.core.storage import SCALE, per_block
from gradtx.plan import axes, plan as p
from gradtx.plan.deal import Deal, Hand
from gradtx.plan.frame import Frame, WholeLeaf
from gradtx.plan.leaf import fitted
from gradtx.plan.matrices import apply_to_matrices
from gradtx.plan.mistakes import warn_of_waste
from gradtx.plan.probe import without_values
from gradtx.plan.ranks import refuse_transforms
from gradtx.plan.sharing import Gathered, Shard, lanes_for, needs_gathering, pieces_of
from gradtx.plan.stacking import Busy, Results, for_each
from gradtx.plan.trees import apply_to_tree

T = TypeVar("T")


def _busy(frame: Frame, step: p.Reduce | p.Map, members: Sequence[int]) -> list[Busy]:
    """Those of some leaves that a stage works on, each with its update so far."""
    on, found = step.on, []
    updates = frame.streams[p.APPLIED if step.extent == "matrices" else p.Updates(on.stage.index)]
    for i in members:
        leaf = WholeLeaf(frame, i)
        update = leaf.entering(on, updates[i])
        if update is not None:
            found.append((leaf, update))
    return found


def _full_precision(kinds: Sequence[str], work: Callable[[], T]) -> T:
    """Autocast, on any of these kinds of device, would run a rule's matrix products in 16 bits."""
    for kind in kinds:
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return _full_precision(kinds, work)
    return work()


class _Ways:
    """Some leaves, sorted by how one step of a plan runs on them."""

    def __init__(self, step: p.Reduce | p.Map, busy: Sequence[Busy]) -> None:
        #: This rank works on the whole of them; or on its shards, each with their lanes.
        self.whole: list[Busy] = []
        self.shards: list[tuple[Busy, tuple[Lane, ...]]] = []
        #: They must be gathered, along these lanes.
        self.gathered: dict[tuple[Lane, ...], list[Busy]] = {}
        stage = step.on.stage
        for leaf, update in busy:
            if leaf.form.ranks == 1 and stage.replicas is None:
                self.whole.append((leaf, update))
            elif torch.compiler.is_compiling():  # No trial can be made there.
                if not stage.rule.elementwise:
                    refuse_transforms([update])
                self.whole.append((leaf, update))
            else:
                self._add(step, leaf, update)

    def _add(self, step: p.Reduce | p.Map, leaf: WholeLeaf, update: Tensor) -> None:
        lanes = lanes_for(step.on.stage, leaf.frame.params[leaf.index])
        if needs_gathering(step, leaf, update, lanes):
            self.gathered.setdefault(lanes, []).append((leaf, update))
        elif is_split(lanes):
            self.shards.append(((Shard(leaf.frame, leaf.index), update), lanes))
        else:
            self.whole.append((leaf, update))


def _dealt(
    on: p.StagePlan, busy: Sequence[Busy], lanes: tuple[Lane, ...], to_all: bool
) -> tuple[Deal, dict[int, Busy], Hand]:
    """A deal of some leaves, those that it gives this rank, and their tensors."""
    deal = Deal(lanes, [pieces_of(leaf, on, update, lanes) for leaf, update in busy], to_all)
    hand, frame = deal.gathered(), busy[0][0].frame
    own: dict[int, Busy] = {
        n: (Gathered(frame, busy[n][0].index, tensors), tensors[None])
        for n, tensors in sorted(hand.items())
    }
    return deal, own, hand


class _Measurement:
    """One `Reduce`, as its batches come."""

    def __init__(self, frame: Frame, step: p.Reduce) -> None:
        self._frame, self._step = frame, step
        #: The kind of each statistic that is a scalar, and each leaf's part of it.
        self.stats: dict[str, Sum] = {}
        self.parts: dict[str, dict[int, Tensor]] = {}
        #: The same for those along axes, by name and leaf.
        self.along: dict[tuple[str, int], axes.Part] = {}
        self._kinds: dict[Hashable, tuple[str, Sum, axes.Span | None]] = {}

    def _measure(self, leaf: WholeLeaf, update: Tensor) -> Results:
        """The parts of a leaf, or of a stack of them, by keys that `_kinds` explains."""
        results: Results = {}
        for name, (stat, terms) in leaf.measure(self._step, update).items():
            span = None
            if stat.is_along_axes:
                what = f"{self._step.on.stage.name}: {name!r} of {leaf.path!r}"
                span = axes.span_of(stat, leaf.form.real_shape, what)
                part = axes.part_of(span, terms, update.shape, stat.by_max)
            else:
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
            key = name, leaf.index
            results[key], self._kinds[key] = part, (name, without_values(stat), span)
        return results

    def _note(self, i: int, results: Results, lanes: Sequence[Lane], gathered: bool) -> None:
        for key, part in results.items():
            name, stat, span = self._kinds[key]
            if span is not None:
                self.along[name, i] = axes.Part(stat, span, part, lanes, gathered)
                continue
            # The ranks' parts are added up later, so only one may count a gathered leaf.
            repeats = gathered and any([lane.rank for lane in lanes if lane.axis is not None])
            self.stats[name] = stat
            self.parts.setdefault(name, {})[i] = torch.zeros_like(part) if repeats else part

    def add(self, members: Sequence[int]) -> None:
        step = self._step
        ways = _Ways(step, _busy(self._frame, step, members))
        groups: list[tuple[list[Busy], tuple[Lane, ...]]] = [(ways.whole, ())]
        for lanes, busy in ways.gathered.items():
            groups.append((list(_dealt(step.on, busy, lanes, to_all=True)[1].values()), lanes))
        for busy, lanes in groups:
            for (leaf, _), results in zip(busy, for_each(step, self._measure, busy), strict=True):
                self._note(leaf.index, results, lanes, len(lanes) > 0)
        for (leaf, update), lanes in ways.shards:
            self._note(leaf.index, self._measure(leaf, update), lanes, False)


def reduce(
    frame: Frame, step: p.Reduce, batches: Iterable[Sequence[int]]
) -> dict[str, tuple[Sum, Tensor]]:
    """Each scalar statistic that some leaf adds to, with a vector of the members' parts.

    Those along axes are completed here, and go in the frame.
    """
    plan, stage, found = frame.plan, step.on.stage, _Measurement(frame, step)
    for members in () if frame.is_shut(step.on) else batches:
        _full_precision(plan.device_types, partial(found.add, members))
    whole = axes.completed(list(found.along.values()))
    for (name, i), statistic in zip(found.along, whole, strict=True):
        frame.statistics.setdefault((stage.name, i), {})[name] = statistic
    return {
        name: (stat, _as_vector([found.parts[name].get(i) for i in stage.members], plan.device))
        for name, stat in found.stats.items()
    }


def _as_vector(parts: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Single numbers, or zeros for None, in float64. Those that lie together go in one copy."""
    given = [part for part in parts if part is not None]
    if any([(part.device, part.dtype) != (given[0].device, given[0].dtype) for part in given]):
        parts = [None if part is None else moved(part, device, torch.float64) for part in parts]
        given = [part for part in parts if part is not None]
    zero = given[0].new_zeros(())
    stacked = torch.stack([zero if part is None else part for part in parts])
    return moved(stacked, device, torch.float64)


def apply(
    frame: Frame, step: p.Map, members: Sequence[int]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    """The updates that a stage gives some leaves, and the entries of its state that change."""
    on, busy = step.on, _busy(frame, step, members)
    if frame.is_shut(on):  # The gate has emitted zeros.
        return {leaf.index: update for leaf, update in busy}, {}
    if on.stage.tree_rule:
        return _full_precision(frame.plan.device_types, lambda: apply_to_tree(frame, on, busy))
    return _full_precision(frame.plan.device_types, lambda: _apply_to_each(frame, step, busy))


def _computed(step: p.Map, busy: Sequence[Busy]) -> dict[int, Results]:
    """For each leaf, what `apply` gives: the update under `None`, and slots by name."""
    on, stage, ways = step.on, step.on.stage, _Ways(step, busy)

    def work(leaf: WholeLeaf, update: Tensor) -> Results:
        result, slots = leaf.computed(on, update)
        return dict([(None, result), *slots.items()])

    pairs = zip(ways.whole, for_each(step, work, ways.whole), strict=True)
    found = {leaf.index: results for (leaf, _), results in pairs}
    found.update({leaf.index: work(leaf, update) for (leaf, update), _ in ways.shards})
    for lanes, shared in ways.gathered.items():
        deal, own, hand = _dealt(on, shared, lanes, to_all=False)
        for n, results in zip(own, for_each(step, work, list(own.values())), strict=True):
            for name, value in results.items():
                key = None if name is None else p.Slot(stage.name, str(name))
                what = str(name or "update")
                hand[n][key] = fitted(stage, what, own[n][0].path, value, hand[n][key])
        # Only a leaf's own rank knows which slots have changed, so they all come back.
        back = deal.returned(hand, [None, *[p.Slot(stage.name, name) for name in on.slots]])
        for n, tensors in back.items():
            found[shared[n][0].index] = {getattr(k, "name", None): t for k, t in tensors.items()}
    return found


def _apply_to_each(
    frame: Frame, step: p.Map, busy: Sequence[Busy]
) -> tuple[dict[int, Tensor], dict[str, Any]]:
    on, held = step.on, frame.state.get(step.on.stage.name, {})
    working = [(leaf, update) for leaf, update in busy if leaf.flag(on.works) is not False]
    found = (
        apply_to_matrices(on, working) if step.extent == "matrices" else _computed(step, working)
    )
    updates: dict[int, Tensor] = {}
    changed: dict[str, Any] = {}
    for leaf, entered in busy:
        if leaf.index not in found:
            updates[leaf.index] = leaf.zeros()
            continue
        results, param = found[leaf.index], frame.params[leaf.index]
        slots = leaf.kept(on, {k: v for k, v in results.items() if isinstance(k, str)})
        updates[leaf.index] = leaf.finished(on, results[None], entered)
        for name, value in slots.items():
            if name.endswith(SCALE):
                value = per_block(value)
            elif value is entered or value is param:  # The caller may go on to overwrite those.
                value = value.clone()
            changed.setdefault(name, {})[leaf.path] = sharded_like(value, held[name][leaf.path])
    if updates:
        warn_of_waste(frame.plan, on, frame.scalars, frame.names.values(), changed)
    return updates, changed
