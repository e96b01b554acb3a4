"""What the `Reduce` and `Map` steps of a plan do to one leaf: lookups, storage and gating.

The interpreter runs this on the leaf's tensors. The engine runs it on stand-ins, and records it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from gradtx.core.rules.base import Step
from gradtx.core.rules.maths import Sum, finite_part
from gradtx.core.rules.view import ABSENT, View
from gradtx.core.tensors import storage
from gradtx.core.tensors.form import cast, working_dtype
from gradtx.core.tensors.noise import normal, positions, uniform
from gradtx.core.tensors.storage import SCALE
from gradtx.routing.stage import Stage
from gradtx.step.narrowing import Formula, Lifting, is_numeric
from gradtx.step.plan import (
    AFTER_MEASURE,
    PARAM,
    POSITION,
    Operand,
    Plan,
    Reduce,
    Role,
    Scalar,
    Slot,
    StagePlan,
)
from gradtx.step.scalars import OFFSET, key_name, named

T = TypeVar("T")


def operand_dtype(scalar: Scalar, dtype: torch.dtype, leaf: torch.dtype) -> torch.dtype:
    """The dtype in which a leaf gets a scalar: its own for numbers, while flags and keys stay."""
    return working_dtype(leaf) if is_numeric(scalar, dtype) else dtype


def fitted(
    stage: Stage,
    name: str,
    path: str | None,
    value: object,
    like: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """What a stage returned, if it has the shape of `like`; by default in its dtype too."""
    if not isinstance(value, Tensor) or value.shape != like.shape:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        what = repr(name) if path is None else f"{name!r} for {path!r}"
        raise ValueError(
            f"{stage.name} returned {got} as {what}; it needs shape {tuple(like.shape)}"
        )
    return cast(value, dtype or like.dtype)


def check_statistics(stage: Stage, stats: object) -> None:
    if not (isinstance(stats, Mapping) and all([isinstance(s, Sum) for s in stats.values()])):
        raise TypeError(
            f"{stage.name}.measure must return {{name: Sum(values) or Norm(values)}}, and leave "
            "the adding up to those, as in {'norm': gradtx.Norm(g)}"
        )


def part_key(stage: Stage, name: str, scalars: Collection[Scalar]) -> Scalar:
    """Where the leaves' parts of a new statistic go among a step's scalars."""
    key = Scalar(stage.name, name, "part")
    if key in scalars:
        raise ValueError(
            f"{stage.name}: measure and measure_again both return {name!r}; rename one"
        )
    return key


def checked_step(
    stage: Stage, method: str, result: object, slots: Collection[str], declarer: str
) -> Step:
    """What a method returned, if that is an update and some of these slots."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{stage.name}.{method} must return (update, {{slot: tensor}})")
    for name in [name for name in result[1] if name not in slots]:
        raise ValueError(
            f"{stage.name}.{method} returned {name!r}, which {declarer}() does not declare"
        )
    return result


class Leaf:
    """One leaf at one step. A subclass says where its values come from."""

    def __init__(self, plan: Plan, index: int, scalars: Mapping[Scalar, Tensor]) -> None:
        self.plan, self.index, self.scalars = plan, index, scalars
        self.path, self.form = plan.paths[index], plan.forms[index]
        self.dtype = working_dtype(self.form.dtype)
        self._master: Tensor | None = None
        self._finite: Tensor | None = None

    def read(self, operand: Operand) -> Tensor | None:
        """A tensor as it is stored, but real and local, and a scale once for each element."""
        raise NotImplementedError

    def scalar(self, scalar: Scalar) -> Tensor:
        """This leaf's entry of a scalar, in its `operand_dtype`."""
        raise NotImplementedError

    def lifted(self, scalar: Scalar, formula: Formula) -> Tensor:
        """The same for a scalar that a formula gives."""
        raise NotImplementedError

    def flag(self, flag: Scalar) -> Tensor | bool:
        """This leaf's entry of a flag, as a bool where that is known on the host."""
        raise NotImplementedError

    def statistic(self, stage: Stage, name: str) -> Tensor | None:
        """One that the stage has taken along some axes of this leaf."""
        return None

    def named(self, stage: Stage, name: str, roles: tuple[Role, ...]) -> Scalar | None:
        return named(self.scalars, stage.name, name, roles)

    def call(self, stage: Stage, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        """Call one of a rule's methods."""
        return method(g, x)

    def own_path(self) -> str:
        """The path, for a rule to read."""
        return self.path

    def blocks(self, stage: Stage, field: str) -> tuple[int, ...] | None:
        return stage.blocks[field].get(self.index)

    def to_bfloat16(self, values: Tensor, draws: Tensor) -> Tensor:
        return storage.to_bfloat16(values, draws)

    def across(self, values: Tensor, width: int, by_max: bool) -> Tensor:
        return storage.across(values, width, by_max)

    def positions(self, like: Tensor) -> Tensor:
        return positions(like)

    def stored(self, operand: Operand) -> Tensor:
        value = self.read(operand)
        assert value is not None
        return value

    def param(self) -> Tensor:
        """The parameter as rules see it: its master, if a stage keeps one."""
        on = self.plan.masters.get(self.index)
        if on is None:
            return cast(self.stored(PARAM), self.dtype)
        if self._master is None:
            self._master = cast(on.stage.rule.master_param(self.view(on, ())), self.dtype)
        return self._master

    def finite_param(self) -> Tensor:
        """The same with 0 for an infinite weight, as a mask has, so that its update is finite."""
        if self._finite is None:
            self._finite = finite_part(self.param())
        return self._finite

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.stored(PARAM), dtype=self.dtype)

    def entering(self, on: StagePlan, update: Tensor | None) -> Tensor | None:
        """The update that a stage gets, given the one so far. With None, it skips this leaf."""
        if update is not None or not on.stage.missing_is_zero:
            return update
        included = self.plan.included
        if on.stage.follows_missing and included is not None and self.index not in included:
            return None
        return self.zeros()

    def gated(self, flag: Scalar, value: Tensor, otherwise: Tensor | None = None) -> Tensor:
        """`value` where a flag holds, and else `otherwise`, or zeros."""
        holds = self.flag(flag)
        if isinstance(holds, Tensor):
            return torch.where(holds, value, 0.0 if otherwise is None else otherwise)
        return value if holds else self.zeros() if otherwise is None else otherwise

    def slot(self, on: StagePlan, name: str) -> Tensor:
        """A slot as the rule sees it."""
        values, axis = self.decoded(on.stage, name), on.along.get((name, self.path))
        if axis is None:
            return values
        return values.reshape([-1 if k == axis else 1 for k in range(len(self.form.real_shape))])

    def decoded(self, stage: Stage, name: str) -> Tensor:
        """A slot's values, however they are stored."""
        slot = self.stored(Slot(stage.name, name))
        if slot.dtype is not stage.storage:
            return slot
        return storage.decode(slot, lambda: self.stored(Slot(stage.name, name + SCALE)), self.dtype)

    def _sampler(self, stage: Stage, kind: str) -> Callable[[int], Tensor]:
        """`x.normal` or `x.uniform`."""
        position = self.positions(self.stored(PARAM))
        keys = [
            [self.scalar(Scalar(stage.name, key_name(draw, n), "prepared")) for n in (0, 1)]
            for draw in range(stage.draws)
        ]

        def sample(draw: int = 0) -> Tensor:
            if draw >= len(keys):
                raise ValueError(f"{stage.name} calls x.{kind}({draw}); declare draws = {draw + 1}")
            if kind == "normal":
                return normal(keys[draw], position, self.dtype)
            return uniform(keys[draw][0], position, self.dtype)

        return sample

    def view(
        self,
        on: StagePlan,
        roles: tuple[Role, ...] = AFTER_MEASURE,
        lifting: Lifting | None = None,
    ) -> View:
        """The `x` of a rule's methods. `lifting` is told of the scalars that they read."""
        stage = on.stage

        def lookup(name: str) -> object:
            if name in on.slots and self.path in on.slots[name]:
                return self.slot(on, name)
            if stage.measures and (statistic := self.statistic(stage, name)) is not None:
                return statistic
            if name in stage.blocks:
                return self.blocks(stage, name) or ABSENT
            scalar = self.named(stage, name, roles)
            if scalar is not None:
                entry = self.scalar(scalar)
                on_host = name in stage.branches_on
                return entry if lifting is None or on_host else lifting.noted(scalar, entry)
            if name in ("normal", "uniform"):
                return self._sampler(stage, name)
            if name == "stored_param":
                return self.stored(PARAM)
            if name not in on.operands:
                return self.own_path() if name == "path" else None
            if on.operands[name] == PARAM:
                return self.finite_param() if stage.sees_finite_weights else self.param()
            if on.operands[name] == POSITION:
                return self.positions(self.stored(PARAM))
            value = self.read(on.operands[name])
            return self.zeros() if value is None else cast(value, self.dtype)

        return stage.view(lookup)

    def run(
        self, on: StagePlan, method: Callable[[Tensor, View], T], g: Tensor, roles: tuple[Role, ...]
    ) -> T:
        if self.dtype is torch.float64 and torch.compiler.is_compiling():  # Nothing to gain.
            return self.call(on.stage, method, g, self.view(on, roles))
        lifting = Lifting(self.lifted, copies=not on.stage.vouched)
        with lifting:
            return self.call(on.stage, method, g, lifting.outside(self.view(on, roles, lifting)))

    def measure(self, step: Reduce, update: Tensor) -> dict[str, tuple[Sum, Tensor]]:
        """Each of a stage's statistics, with the terms that this leaf adds to it."""
        stage = step.on.stage
        stats = self.run(step.on, getattr(stage.rule, step.method), update, step.roles)
        check_statistics(stage, stats)

        def pair_sums(values: Tensor) -> Tensor:
            return self.across(values, 2, False)

        pairs = pair_sums if self.form.dtype.is_complex else None
        return {name: (stat, stat.terms(pairs)) for name, stat in stats.items()}

    def apply(self, on: StagePlan, update: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The update after a stage, and the slots that change, in the form that `read` gives."""
        if self.flag(on.works) is False:
            return self.zeros(), {}
        result, slots = self.computed(on, update)
        kept = self.kept(on, slots)
        return self.finished(on, result, update), kept

    def computed(self, on: StagePlan, update: Tensor) -> Step:
        """What the rule's `apply` returns, with the slots in the shapes that `decoded` gives."""
        stage = on.stage
        found = self.run(on, stage.rule.apply, update, AFTER_MEASURE)
        result, slots = checked_step(stage, "apply", found, on.slots_of(self.path), "slots")
        return result, {
            name: value.flatten() if (name, self.path) in on.along else value
            for name, value in slots.items()
        }

    def kept(self, on: StagePlan, slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The next slots: checked, encoded, and as they were where the stage does not step."""
        stage, kept = on.stage, {}
        for name, value in slots.items():
            for key, part in self._encoded(stage, name, value).items():
                old = self.stored(Slot(stage.name, key))
                # What broadcasts against an empty shard need not be empty itself.
                part = old if self.form.shard and not old.numel() else part
                kept[key] = self.gated(on.works, fitted(stage, key, self.path, part, old), old)
        return kept

    def _encoded(self, stage: Stage, name: str, value: Tensor) -> dict[str, Tensor]:
        if stage.storage is None or self.stored(Slot(stage.name, name)).dtype is not stage.storage:
            return {name: value}
        offset = self.scalar(Scalar(stage.name, OFFSET, "derived"))
        draws = storage.draws_for(offset, self.positions(value))
        if stage.storage is torch.bfloat16:
            return {name: self.to_bfloat16(value, draws)}
        parts = storage.to_int8(value, draws, self.across)
        return {name + suffix: part for suffix, part in parts.items()}

    def for_matrices(self, stage: Stage, update: Tensor) -> Tensor:
        """What `apply` has returned, as `apply_to_matrices` takes it."""
        dtype = None if stage.matrix_rule is None else stage.matrix_rule.batch_dtype()
        return cast(update, dtype or self.dtype)

    def finished(self, on: StagePlan, result: object, entered: Tensor) -> Tensor:
        """The update that a stage returned, checked, and zeros where the stage lets none pass."""
        update = fitted(on.stage, "update", self.path, result, entered, self.dtype)
        if on.stage.tree_rule:  # It has had the weights as they are, to evaluate the loss with.
            update = torch.where(self.param().isinf(), 0.0, update)
        return self.gated(on.passes, update)
