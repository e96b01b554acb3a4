"""A stage's `Reduce` and `Map`, run plainly on whole leaves. The engine uses this too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradtx.core.device import moved
from gradtx.core.form import from_local, sharded_like, to_local
from gradtx.core.maths import Sum
from gradtx.core.storage import SCALE, per_block, per_element
from gradtx.core.torch_private import is_transformed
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
_probed: WeakKeyDictionary[Stage, dict[str, Sum]] = WeakKeyDictionary()


class Frame:
    """The tensors of one step. With `known`, what is behind a shut gate is not computed."""

    def __init__(
        self,
        plan: p.Plan,
        params: Sequence[Tensor],
        state: State,
        scalars: Mapping[p.Scalar, Tensor],
        inputs: Mapping[str, Any],
        known: p.Known = lambda scalar: None,
    ) -> None:
        self.plan, self.params, self.state = plan, params, state
        self.scalars, self.inputs = scalars, inputs
        #: The updates at the points of the chain that are still needed, and `STORED`.
        self.streams: dict[p.Operand, Mapping[int, Tensor | None] | PerLeaf] = {}
        #: What each `x.name` has turned out to be. It is the same for all of a stage's leaves.
        self.names: dict[tuple[str, str, tuple[p.Role, ...]], p.Scalar | None] = {}
        self._entries: dict[Any, Sequence[Tensor] | Tensor] = {}
        self._known = known
        self._numbers: dict[p.Scalar, Sequence[float] | None] = {}

    def numbers(self, scalar: p.Scalar) -> Sequence[float] | None:
        """A scalar's elements, if the host has them."""
        if scalar not in self._numbers:
            self._numbers[scalar] = self._known(scalar)
        return self._numbers[scalar]

    def is_shut(self, on: p.StagePlan) -> bool:
        """Whether the host knows that a stage does not step."""
        live = self.numbers(p.live(on.stage.level)) if on.stage.level else None
        return live is not None and not any(live)

    def branches_on(self, scalar: p.Scalar) -> bool:
        return scalar.name in self.plan.stages[scalar.stage].stage.rule._branches

    def on_host(self, flag: p.Scalar) -> Tensor:
        """A flag to branch on. Unless the host knows it, this waits: once, for all leaves."""
        value = self.scalars[flag]
        if value.is_cpu or is_transformed():
            return value
        if (numbers := self.numbers(flag)) is not None:
            return torch.tensor(numbers, dtype=value.dtype, device="cpu").view(value.shape)
        return value if value.is_meta else value.cpu()

    def entry(self, scalar: p.Scalar, index: int) -> Tensor:
        """One leaf's entry of a scalar. A vector is converted and split once for all leaves."""
        form = self.plan.forms[index]
        key = scalar, form.dtype, form.device
        if key not in self._entries:
            value = self.scalars[scalar]
            if self.branches_on(scalar):
                value = self.on_host(scalar)
            else:
                value = moved(value, form.device, operand_dtype(scalar, value.dtype, form.dtype))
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
        if not (flag.stage and flag in self.scalars):
            return True
        known = self._frame.numbers(flag)
        if known is None:
            return self.scalar(flag)
        return bool(known[self.plan.stages[flag.stage].places[self.index] if known[1:2] else 0])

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
    kinds = {form.device.type for form in plan.forms} - {"meta"}
    casting = [kind for kind in kinds if torch.is_autocast_enabled(kind)]
    return _without_autocast(casting) if casting else nullcontext()


@contextmanager
def _without_autocast(kinds: Sequence[str]) -> Iterator[None]:
    with torch.autocast(kinds[0], enabled=False):
        with _without_autocast(kinds[1:]) if kinds[1:] else nullcontext():
            yield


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
        for leaf, update in [] if frame.is_shut(on) else _busy(frame, on):
            for name, (stat, terms) in leaf.measure(on, update).items():
                stats[name] = stat
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
                parts.setdefault(name, {})[leaf.index] = part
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
        if scalar is None:
            return None
        return frame.on_host(scalar) if frame.branches_on(scalar) else frame.scalars[scalar]

    inputs = {name: frame.inputs[name] for name in rule._takes() if name in frame.inputs}
    results, after = rule._update_tree(grads, state, params, {**inputs, "x": View(stage, lookup)})
    updates = {}
    for leaf, entered in busy:
        result = results.get(leaf.path)
        result = to_local(result) if isinstance(result, Tensor) else result
        updates[leaf.index] = leaf.finished(on, result, entered)

    gate = p.live(stage.level)
    live = frame.scalars.get(gate) if stage.level and frame.numbers(gate) is None else None
    changed: dict[str, Any] = {}
    for name, entry in [item for item in held.items() if item[0] not in stage.shared]:
        if not isinstance(entry, dict):
            value = fitted(stage, name, None, after.get(name), entry)
            changed[name] = (
                value if live is None else torch.where(moved(live, entry.device), value, entry)
            )
            continue
        changed[name] = {}
        for path in [path for path in entry if path in leaves]:
            value = fitted(stage, name, path, after.get(name, {}).get(path), entry[path])
            value = value.clone() if value is grads[path] or value is params[path] else value
            changed[name][path] = leaves[path].gated(on.works, value, entry[path])
    return updates, changed
