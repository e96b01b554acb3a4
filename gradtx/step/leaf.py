"""A stage's work on one leaf: what its rule reads, how slots are stored, and what gates let by."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.rules.base import Step
from gradtx.core.rules.maths import Sum, finite_part
from gradtx.core.rules.view import ABSENT, Lookup, View
from gradtx.core.tensors import storage
from gradtx.core.tensors.form import cast, working_dtype
from gradtx.core.tensors.noise import normal, positions, uniform
from gradtx.core.tensors.storage import SCALE
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.checks import check_statistics, checked_step, fitted, needs_params
from gradtx.step.scalars import OFFSET, key_name, named

#: What an `x.name` refers to.
Referent: TypeAlias = (
    'p.LeafTensor | p.Scalar | Literal["along axes", "blocks", "draws", "path", "stored_param"]'
)


class Results(NamedTuple):
    """What a method gave for one leaf.

    For `apply`, `tensors` has the update under `None` and the slots by name. For `measure`, it has
    the terms of each of the `statistics`.
    """

    tensors: Mapping[str | None, Tensor]
    statistics: Mapping[str, Sum]


def scalar_dtype_for(scalar: p.Scalar, dtype: torch.dtype, floats: torch.dtype) -> torch.dtype:
    """The dtype in which a rule gets a scalar. Counts are floats; flags and random keys are not."""
    return floats if dtype.is_floating_point or scalar.name in ("count", "step") else dtype


class Leaf:
    """One leaf at one step. A subclass says where its tensors come from.

    Args:
        scalars: The step's, so far.
        arrays: Those of them that are one tensor for all the leaves, though they have axes.
    """

    def __init__(
        self,
        plan: p.Plan,
        index: int,
        scalars: Mapping[p.Scalar, Tensor],
        arrays: Collection[p.Scalar],
    ) -> None:
        self.plan, self.index, self.scalars, self.arrays = plan, index, scalars, arrays
        self.path, self.form = plan.paths[index], plan.forms[index]
        self.dtype = working_dtype(self.form.dtype)
        self._master: Tensor | None = None
        self._finite: Tensor | None = None

    def read(self, key: p.LeafTensor) -> Tensor | None:
        """A tensor as it is stored, but real and local, and a scale once for each element."""
        raise NotImplementedError

    def scalar(self, key: p.Scalar) -> Tensor:
        """A scalar as `x` has it."""
        raise NotImplementedError

    def entry(self, key: p.Scalar) -> Tensor:
        """This leaf's entry of a flag or a random key, on the leaf's device."""
        raise NotImplementedError

    def flag(self, flag: p.Scalar) -> Tensor | bool:
        """This leaf's entry of a gate's flag, as a bool where that is known."""
        # At the root, a leaf without a gradient has no update, so no stage gets this far with it.
        return self.entry(flag) if flag.stage and flag in self.scalars else True

    def call(self, call: p.MethodCall, g: Tensor | None) -> Results:
        """Run one of the rule's methods, as `evaluate` does."""
        raise NotImplementedError

    def along_axes(self, stage: Stage) -> Mapping[str, tuple[Tensor, tuple[int, ...]]]:
        """The statistics that a stage has taken along some axes, each with its whole shape."""
        return {}

    def statistic(self, stage: Stage, name: str) -> Tensor:
        return self.along_axes(stage)[name][0]

    def named(self, stage: Stage, name: str, phases: tuple[p.Phase, ...]) -> p.Scalar | None:
        return named(self.scalars, stage.name, name, phases)

    def own_path(self) -> str:
        return self.path

    def positions(self, like: Tensor) -> Tensor:
        return positions(like)

    def stored(self, key: p.LeafTensor) -> Tensor:
        value = self.read(key)
        assert value is not None
        return value

    def param(self) -> Tensor:
        """The parameter as rules see it: its master, if a stage keeps one."""
        on = self.plan.masters.get(self.index)
        if on is None:
            return cast(self.stored(p.PARAM), self.dtype)
        if self._master is None:
            found = self.call(p.MethodCall(on, "master_param"), None)
            self._master = cast(found.tensors[None], self.dtype)
        return self._master

    def finite_param(self) -> Tensor:
        """The same with 0 for an infinite weight, as a mask has, so that its update is finite."""
        if self._finite is None:
            self._finite = finite_part(self.param())
        return self._finite

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.stored(p.PARAM), dtype=self.dtype)

    def slot(self, on: p.StagePlan, name: str) -> Tensor:
        """A slot as the rule sees it."""
        values, axis = self.decoded(on.stage, name), on.along.get((name, self.path))
        if axis is None:
            return values
        return values.reshape([-1 if k == axis else 1 for k in range(len(self.form.real_shape))])

    def decoded(self, stage: Stage, name: str) -> Tensor:
        """A slot's values, however they are stored."""
        slot = self.stored(p.Slot(stage.name, name))
        if slot.dtype is not stage.storage:
            return slot
        scales = p.Slot(stage.name, name + SCALE)
        return storage.decode(slot, lambda: self.stored(scales), self.dtype)

    def draw(self, stage: Stage, kind: str, n: int = 0) -> Tensor:
        """`x.normal(n)` or `x.uniform(n)`."""
        refuse_undeclared_draw(stage, kind, n)
        keys = [self.entry(p.Scalar(stage.name, key_name(n, k), "prepared")) for k in (0, 1)]
        position = self.positions(self.stored(p.PARAM))
        if kind == "normal":
            return normal(keys, position, self.dtype)
        return uniform(keys[0], position, self.dtype)

    def referent(self, call: p.MethodCall, name: str) -> Referent | None:
        """What `x.name` refers to in a method."""
        on, stage = call.on, call.on.stage
        if name in on.slots and self.path in on.slots[name]:
            return p.Slot(stage.name, name)
        if stage.measures and name in self.along_axes(stage):
            return "along axes"
        if name in stage.blocks:
            return "blocks"
        if (scalar := self.named(stage, name, call.phases)) is not None:
            return scalar
        if name in ("normal", "uniform"):
            return "draws"
        if name in ("param", "stored_param") and not self.plan.has_params:
            raise needs_params(stage)
        if name == "stored_param":
            return "stored_param"
        return on.tensors.get(name, "path" if name == "path" else None)

    def lookup(self, call: p.MethodCall, name: str) -> Any:
        """`x.name` in a method, or None."""
        return self.value_of(call, name, self.referent(call, name))

    def value_of(self, call: p.MethodCall, name: str, referent: Referent | None) -> Any:
        on, stage = call.on, call.on.stage
        if referent is None:
            return None
        if isinstance(referent, p.Scalar):
            return self.scalar(referent)
        if isinstance(referent, p.Slot):
            return self.slot(on, name)
        if isinstance(referent, str):
            return self._special(stage, name, referent)
        if referent == p.PARAM:
            return self.finite_param() if stage.sees_finite_weights else self.param()
        if referent == p.POSITION:
            return self.positions(self.stored(p.PARAM))
        value = self.read(referent)
        return self.zeros() if value is None else cast(value, self.dtype)

    def _special(self, stage: Stage, name: str, referent: str) -> object:
        if referent == "along axes":
            return self.statistic(stage, name)
        if referent == "blocks":
            return stage.blocks[name].get(self.index, ABSENT)
        if referent == "draws":
            return lambda draw=0: self.draw(stage, name, draw)
        return self.own_path() if referent == "path" else self.stored(p.PARAM)

    def evaluate(self, call: p.MethodCall, g: Tensor | None, lookup: Lookup) -> Results:
        """Call a rule's method, and check what it returns."""
        on, stage = call.on, call.on.stage
        method: Callable[..., object] = getattr(stage.rule, call.method)
        x: View = stage.view(lookup)
        if g is None:
            return Results({None: method(x)}, {})  # type: ignore[dict-item]
        if call.measures:
            stats = check_statistics(stage, method(g, x))
            pairs = _pair_sums if self.form.dtype.is_complex else None
            return Results({name: stat.terms(pairs) for name, stat in stats.items()}, stats)
        slots = list(stage.row_slots) if call.on_matrices else on.slots_of(self.path)
        update, changed = checked_step(call, method(g, x), slots, self.path)
        return Results({None: update, **changed}, {})  # type: ignore[dict-item]

    def entering(self, on: p.StagePlan, update: Tensor | None) -> Tensor | None:
        """The update that a stage gets, given the one so far. With None, it skips this leaf."""
        if update is not None or not on.stage.missing_is_zero:
            return update
        included = self.plan.included
        if on.stage.follows_missing and included is not None and self.index not in included:
            return None
        return self.zeros()

    def gated(self, flag: p.Scalar, value: Tensor, otherwise: Tensor | None = None) -> Tensor:
        """`value` where a flag holds, and else `otherwise`, or zeros."""
        holds = self.flag(flag)
        if isinstance(holds, Tensor):
            return torch.where(holds, value, 0.0 if otherwise is None else otherwise)
        if holds:
            return value
        return self.zeros() if otherwise is None else otherwise

    def applied(self, on: p.StagePlan, update: Tensor) -> Step:
        """What the rule's `apply` returns, with the slots in the shapes that `decoded` gives."""
        found = self.call(p.MethodCall(on, "apply"), update).tensors
        return found[None], {
            name: value.flatten() if (name, self.path) in on.along else value
            for name, value in found.items()
            if name is not None
        }

    def kept(self, on: p.StagePlan, slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The next slots: checked, encoded, and as they were where the stage does not step."""
        stage, kept = on.stage, {}
        for name, value in slots.items():
            for key, part in self._encoded(stage, name, value).items():
                old = self.stored(p.Slot(stage.name, key))
                if self.form.shard and not old.numel():
                    part = old  # What broadcasts against an empty shard need not be empty itself.
                kept[key] = self.gated(on.works, fitted(stage, key, self.path, part, old), old)
        return kept

    def _encoded(self, stage: Stage, name: str, value: Tensor) -> dict[str, Tensor]:
        if stage.storage is None or self.stored(p.Slot(stage.name, name)).dtype != stage.storage:
            return {name: value}
        offset = self.entry(p.Scalar(stage.name, OFFSET, "derived"))
        draws = storage.draws_for(offset, self.positions(value))
        if stage.storage is torch.bfloat16:
            return {name: storage.to_bfloat16(value, draws)}
        return {name + suffix: part for suffix, part in storage.to_int8(value, draws).items()}

    def for_matrices(self, stage: Stage, update: Tensor) -> Tensor:
        """What `apply` has returned, as `apply_to_matrices` takes it."""
        dtype = None if stage.matrix_rule is None else stage.matrix_rule.batch_dtype()
        return cast(update, dtype or self.dtype)

    def finished(self, on: p.StagePlan, result: object, entered: Tensor) -> Tensor:
        """The update that a stage returned, checked, and zeros where the stage lets none pass."""
        update = fitted(on.stage, "update", self.path, result, entered, self.dtype)
        return self.gated(on.hands_on(self.index), update)

    def after_tree_rule(self, update: Tensor) -> Tensor:
        """0 for an infinite weight. Such a rule has had those as they are, to evaluate the loss."""
        if not self.plan.has_params:
            return update
        return torch.where(self.stored(p.PARAM).isinf(), 0.0, update)


def _pair_sums(values: Tensor) -> Tensor:
    return storage.across(values, 2, False)


def refuse_undeclared_draw(stage: Stage, kind: str, n: int) -> None:
    if n >= stage.draws:
        raise ValueError(f"{stage.name} calls x.{kind}({n}); declare draws = {n + 1}")
