"""A stage's `Reduce` and `Map`, run plainly on whole leaves. The engine uses this too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradtx.core.device import moved
from gradtx.core.form import from_local, sharded_like, to_local
from gradtx.core.maths import Sum
from gradtx.core.storage import SCALE, per_block
from gradtx.core.tree import listing
from gradtx.core.view import View
from gradtx.plan import plan as p
from gradtx.plan.arguments import objects_for
from gradtx.plan.frame import Frame, WholeLeaf
from gradtx.plan.leaf import check_statistics, fitted, operand_dtype
from gradtx.plan.mistakes import warn_of_waste
from gradtx.plan.scalars import AFTER_MEASURE, BEFORE_MEASURE, named
from gradtx.plan.stage import Stage

T = TypeVar("T")
_probed: WeakKeyDictionary[Stage, dict[str, Sum]] = WeakKeyDictionary()


def _busy(frame: Frame, on: p.StagePlan) -> list[tuple[WholeLeaf, Tensor]]:
    """The leaves that a stage works on, each with its update so far."""
    updates, found = frame.streams[p.Updates(on.stage.index)], []
    for i in on.stage.members:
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


def without_values(stat: Sum) -> Sum:
    """What kind of statistic this is."""
    kind = copy.copy(stat)
    del kind.values
    return kind


def probe(plan: p.Plan, on: p.StagePlan, scalars: Mapping[p.Scalar, Tensor]) -> dict[str, Sum]:
    """What a stage measures, found on stand-in leaves: a step may have no gradient at all."""
    if torch.compiler.is_compiling():
        return _probe(plan, on, scalars)
    if on.stage not in _probed:
        _probed[on.stage] = {k: without_values(v) for k, v in _probe(plan, on, scalars).items()}
    return _probed[on.stage]


def _probe(plan: p.Plan, on: p.StagePlan, scalars: Mapping[p.Scalar, Tensor]) -> dict[str, Sum]:
    stage = on.stage
    stats: dict[str, Sum] = {}
    path = plan.paths[stage.members[0]] if stage.members else ""
    shapes: list[tuple[int, ...]] = []  # Not a set: under torch.compile, sizes can't be hashed.
    for i in stage.members:
        shapes += [] if plan.forms[i].real_shape in shapes else [plan.forms[i].real_shape]
    for shape in shapes or [(2, 2)]:
        leaf = torch.ones((), dtype=torch.float64, device=plan.device).expand(shape)
        slots = stage.rule.slots(leaf)

        def lookup(name: str, leaf: Tensor = leaf, slots: Mapping[str, Any] = slots) -> Any:
            if name in slots:
                return slots[name] if isinstance(slots[name], Tensor) else leaf
            scalar = named(scalars, stage.name, name, BEFORE_MEASURE)
            if scalar is not None:
                return leaf.new_ones(
                    (), dtype=operand_dtype(scalar, scalars[scalar].dtype, leaf.dtype)
                )
            if name in ("normal", "uniform"):
                return lambda draw=0: leaf
            return leaf if name in on.operands else path if name == "path" else None

        measured = stage.rule.measure(leaf, stage.view(lookup))
        check_statistics(stage, measured)
        stats.update(measured)
    return stats


def reduce(frame: Frame, on: p.StagePlan) -> dict[str, tuple[Sum, Tensor]]:
    """Each statistic that some leaf adds to, with a vector of the members' parts."""
    device, busy = frame.plan.device, [] if frame.is_shut(on) else _busy(frame, on)
    stats: dict[str, Sum] = {}
    parts: dict[str, dict[int, Tensor]] = {}

    def measure() -> None:
        for leaf, update in busy:
            for name, (stat, terms) in leaf.measure(on, update).items():
                stats[name] = stat
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
                parts.setdefault(name, {})[leaf.index] = part

    _full_precision(frame.plan.device_types, measure)
    return {
        name: (stat, _as_vector([parts[name].get(i) for i in on.stage.members], device))
        for name, stat in stats.items()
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


def apply(frame: Frame, on: p.StagePlan) -> tuple[dict[int, Tensor], dict[str, Any]]:
    """The updates that a stage gives, by leaf, and the entries of its state that change."""
    if frame.is_shut(on):  # The gate has emitted zeros.
        return {leaf.index: update for leaf, update in _busy(frame, on)}, {}
    work = _apply_to_tree if on.stage.tree_rule else _apply_to_each
    return _full_precision(frame.plan.device_types, lambda: work(frame, on))


def _apply_to_each(frame: Frame, on: p.StagePlan) -> tuple[dict[int, Tensor], dict[str, Any]]:
    updates: dict[int, Tensor] = {}
    changed: dict[str, Any] = {}
    for leaf, entered in _busy(frame, on):
        param = frame.params[leaf.index]
        updates[leaf.index], slots = leaf.apply(on, entered)
        for name, value in slots.items():
            if name.endswith(SCALE):
                value = per_block(value)
            elif value is entered or value is param:  # The caller may go on to overwrite those.
                value = value.clone()
            changed.setdefault(name, {})[leaf.path] = sharded_like(value, param)
    if updates:
        warn_of_waste(frame.plan, on, frame.scalars, frame.names.values(), changed)
    return updates, changed


def _tree_view(frame: Frame, on: p.StagePlan, busy: Mapping[str, WholeLeaf]) -> View:
    """The `x` of `update_tree`. What has a tensor for each leaf is a flat dict there."""
    stage, plan = on.stage, frame.plan
    objects = objects_for(plan, stage, frame.inputs)

    def lookup(name: str) -> Any:
        if name == "inputs":
            return objects
        if name == "paths":
            return [plan.paths[i] for i in stage.members]
        if name == "params":
            return {plan.paths[i]: _widened(frame.params[i]) for i in stage.members}
        if name in on.operands:
            return {
                path: from_local(getattr(leaf.view(on), name), frame.params[leaf.index])
                for path, leaf in busy.items()
            }
        scalar = named(frame.scalars, stage.name, name, AFTER_MEASURE)
        if scalar is None:
            return objects.get(name)
        return frame.on_host(scalar) if frame.branches_on(scalar) else frame.scalars[scalar]

    return stage.view(lookup)


def _widened(param: Tensor) -> Tensor:
    return param.to(torch.promote_types(param.dtype, torch.float32))


def _apply_to_tree(frame: Frame, on: p.StagePlan) -> tuple[dict[int, Tensor], dict[str, Any]]:
    stage, rule = on.stage, on.stage.tree_rule
    busy = _busy(frame, on)
    if not busy or rule is None:
        return {}, {}
    leaves = {leaf.path: leaf for leaf, _ in busy}
    grads = {leaf.path: from_local(g, frame.params[leaf.index]) for leaf, g in busy}
    params = {path: _widened(frame.params[leaf.index]) for path, leaf in leaves.items()}
    held = frame.state.get(stage.name, {})
    state = {name: dict(e) if isinstance(e, dict) else e for name, e in held.items()}
    results, after = rule.update_tree(grads, state, params, _tree_view(frame, on, leaves))
    added = [name for name in after if name not in held and after[name] != {}]
    if added:
        raise ValueError(f"{rule!r}: update returned {listing(added)}, which init did not")

    updates = {}
    for leaf, entered in busy:
        result = results.get(leaf.path, "nothing")
        if result is None:
            result = leaf.zeros()
        updates[leaf.index] = leaf.finished(
            on, to_local(result) if isinstance(result, Tensor) else result, entered
        )

    gate = p.live(stage.level)  # If the host knows it, it is open.
    live = frame.scalars.get(gate) if stage.level and frame.numbers(gate) is None else None
    changed: dict[str, Any] = {}
    for name in [name for name in held if name in after and name not in stage.shared]:
        entry = held[name]
        if not isinstance(entry, dict):
            value = fitted(stage, name, None, after[name], entry)
            if live is not None:
                value = torch.where(moved(live, entry.device), value, entry)
            changed[name] = value
            continue
        changed[name] = {}
        for path in [path for path in entry if path in leaves]:
            value = fitted(stage, name, path, after[name].get(path), entry[path])
            value = value.clone() if value is grads[path] or value is params[path] else value
            changed[name][path] = leaves[path].gated(on.works, value, entry[path])
    return updates, changed
