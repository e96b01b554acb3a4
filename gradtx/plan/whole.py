"""A stage's `Reduce` and `Map`, run plainly on whole leaves. The engine uses this too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from gradtx.core.form import from_local, sharded_like, to_local
from gradtx.core.maths import Sum
from gradtx.core.storage import SCALE, per_block, per_element
from gradtx.plan import plan as p
from gradtx.plan.leaf import Leaf, fitted, operand_dtype
from gradtx.plan.scalars import AFTER_MEASURE, BEFORE_MEASURE, named
from gradtx.plan.stage import Stage, whole_leaves_only
from gradtx.plan.state import State
from gradtx.plan.view import View
from gradtx.plan.watch import NotElementwise, on_shard

T = TypeVar("T")
#: For each leaf, a tensor in the form that rules see, or None.
PerLeaf: TypeAlias = "list[Tensor | None]"


class Frame:
    """The tensors of one step."""

    def __init__(
        self,
        plan: p.Plan,
        params: Sequence[Tensor],
        state: State,
        scalars: Mapping[p.Scalar, Tensor],
        inputs: Mapping[str, Any],
    ) -> None:
        self.plan, self.params, self.state = plan, params, state
        self.scalars, self.inputs = scalars, inputs
        #: The updates at the points of the chain that are still needed, and `STORED`.
        self.streams: dict[p.Operand, Mapping[int, Tensor | None] | PerLeaf] = {}
        #: What each `x.name` has turned out to be. It is the same for all of a stage's leaves.
        self.names: dict[tuple[str, str, tuple[p.Role, ...]], p.Scalar | None] = {}
        self._entries: dict[Any, Sequence[Tensor] | Tensor] = {}

    def entry(self, scalar: p.Scalar, index: int) -> Tensor:
        """One leaf's entry of a scalar. A vector is converted and split once for all leaves."""
        form = self.plan.forms[index]
        key = scalar, form.dtype, form.device
        if key not in self._entries:
            value = self.scalars[scalar]
            value = value.to(form.device, operand_dtype(scalar, value.dtype, form.dtype))
            split = self.plan.stages[scalar.stage].is_per_leaf(scalar, value.shape)
            self._entries[key] = value.unbind() if split else value
        found = self._entries[key]
        if isinstance(found, Tensor):
            return found
        return found[self.plan.stages[scalar.stage].places[index]]


class WholeLeaf(Leaf):
    """A leaf whose values are a frame's tensors."""

    def __init__(self, frame: Frame, index: int) -> None:
        super().__init__(frame.plan, index, frame.scalars)
        self._frame = frame

    def read(self, operand: p.Operand) -> Tensor | None:
        frame = self._frame
        if isinstance(operand, p.OfLeaf) and operand.name == "param":
            return to_local(frame.params[self.index])
        if not isinstance(operand, p.Slot):
            return frame.streams[operand][self.index]
        held = frame.state[operand.stage]
        slot = to_local(held[operand.name][self.path])
        if not operand.name.endswith(SCALE):
            return slot
        return per_element(slot, held[operand.name.removesuffix(SCALE)][self.path].shape)

    def named(self, stage: Stage, name: str, roles: tuple[p.Role, ...]) -> p.Scalar | None:
        key, known = (stage.name, name, roles), self._frame.names
        if key not in known:
            known[key] = super().named(stage, name, roles)
        return known[key]

    def scalar(self, scalar: p.Scalar) -> Tensor:
        return self._frame.entry(scalar, self.index)

    def flag(self, flag: p.Scalar) -> Tensor | bool:
        # At the root, a leaf without a gradient has no update, so no stage gets this far with it.
        return self.scalar(flag) if flag.stage and flag in self.scalars else True

    def call(self, stage: Stage, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        if not self.form.shard or torch.compiler.is_compiling():
            return method(g, x)
        try:
            return on_shard(stage, method, g, x, self.form.real_shape)
        except NotElementwise:
            raise whole_leaves_only(stage, self.path, "sharded") from None


def _busy(frame: Frame, on: p.StagePlan) -> list[tuple[WholeLeaf, Tensor]]:
    """The leaves that a stage works on, each with its update so far."""
    updates, found = frame.streams[p.Updates(on.stage.index)], []
    for i in on.stage.members:
        leaf = WholeLeaf(frame, i)
        update = leaf.entering(on, updates[i])
        if update is not None:
            found.append((leaf, update))
    return found


def _full_precision(plan: p.Plan) -> AbstractContextManager[object]:
    """Autocast would run a rule's matrix products in 16 bits."""
    kind = plan.device.type
    casting = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if casting else nullcontext()


def without_values(stat: Sum) -> Sum:
    """What kind of statistic this is."""
    kind = copy.copy(stat)
    del kind.values
    return kind


def probe(plan: p.Plan, on: p.StagePlan, scalars: Mapping[p.Scalar, Tensor]) -> dict[str, Sum]:
    """What a stage measures, found on stand-in leaves: a step may have no gradient at all."""
    stage = on.stage
    stats: dict[str, Sum] = {}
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
            return leaf if name in on.operands else None

        stats.update(stage.rule.measure(leaf, View(stage, lookup)))
    return stats


def reduce(frame: Frame, on: p.StagePlan) -> dict[str, tuple[Sum, Tensor]]:
    """Each statistic that some leaf adds to, with a vector of the members' parts."""
    device = frame.plan.device
    stats: dict[str, Sum] = {}
    parts: dict[str, dict[int, Tensor]] = {}
    with _full_precision(frame.plan):
        for leaf, update in _busy(frame, on):
            for name, (stat, terms) in leaf.measure(on, update).items():
                stats[name] = stat
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
                parts.setdefault(name, {})[leaf.index] = part.to(device, torch.float64)
    zero = torch.zeros((), dtype=torch.float64, device=device)
    return {
        name: (stat, torch.stack([parts[name].get(i, zero) for i in on.stage.members]))
        for name, stat in stats.items()
    }


def apply(frame: Frame, on: p.StagePlan) -> tuple[dict[int, Tensor], dict[str, Any]]:
    """The updates that a stage gives, by leaf, and the entries of its state that change."""
    with _full_precision(frame.plan):
        return (_apply_to_tree if on.stage.rule._whole_tree else _apply_to_each)(frame, on)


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
    return updates, changed


def _apply_to_tree(frame: Frame, on: p.StagePlan) -> tuple[dict[int, Tensor], dict[str, Any]]:
    stage, rule = on.stage, on.stage.rule
    busy = _busy(frame, on)
    if not busy:
        return {}, {}
    leaves = {leaf.path: leaf for leaf, _ in busy}
    grads = {leaf.path: from_local(g, frame.params[leaf.index]) for leaf, g in busy}
    params = {k: frame.params[leaf.index].to(grads[k].dtype) for k, leaf in leaves.items()}
    held = frame.state.get(stage.name, {})
    state = {
        name: {k: t for k, t in entry.items() if k in leaves} if isinstance(entry, dict) else entry
        for name, entry in held.items()
    }

    def lookup(name: str) -> Any:
        if name in stage.taps:
            return {
                k: from_local(getattr(leaf.view(on), name), params[k]) for k, leaf in leaves.items()
            }
        scalar = named(frame.scalars, stage.name, name, AFTER_MEASURE)
        return None if scalar is None else frame.scalars[scalar]

    inputs = {name: frame.inputs[name] for name in rule._takes() if name in frame.inputs}
    results, after = rule._update_tree(grads, state, params, {**inputs, "x": View(stage, lookup)})
    updates = {}
    for leaf, entered in busy:
        result = results.get(leaf.path)
        result = to_local(result) if isinstance(result, Tensor) else result
        updates[leaf.index] = leaf.finished(on, result, entered)

    live = frame.scalars.get(p.live(stage.level))
    changed: dict[str, Any] = {}
    for name, entry in [item for item in held.items() if item[0] not in stage.shared]:
        if not isinstance(entry, dict):
            value = fitted(stage, name, None, after.get(name), entry)
            changed[name] = value if live is None else torch.where(live, value, entry)
            continue
        changed[name] = {}
        for path in [path for path in entry if path in leaves]:
            value = fitted(stage, name, path, after.get(name, {}).get(path), entry[path])
            value = value.clone() if value is grads[path] or value is params[path] else value
            changed[name][path] = leaves[path].gated(on.works, value, entry[path])
    return updates, changed
