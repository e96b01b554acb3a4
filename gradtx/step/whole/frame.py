"""The tensors of one step, as a stage that runs on whole leaves reads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from gradtx.core.rules.view import View
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import to_local
from gradtx.core.tensors.storage import SCALE, per_element
from gradtx.core.torch_private import is_transformed
from gradtx.routing.stage import Stage
from gradtx.state.schema import State
from gradtx.step import plan as p
from gradtx.step.checks import on_trial
from gradtx.step.leaf import Leaf, operand_dtype
from gradtx.step.narrowing import Formula
from gradtx.step.watch import Watch

T = TypeVar("T")
#: For each leaf, a tensor in the form that rules see, or None.
PerLeaf: TypeAlias = "list[Tensor | None]"


class Statistic(NamedTuple):
    """One that runs along some axes of a leaf: this rank's part, and the shape of the whole."""

    local: Tensor
    shape: tuple[int, ...]


class Frame:
    """The tensors of one step.

    Args:
        known: With it, what is behind a shut gate is not computed.
        stacks: Leaves that are alike may go through a rule together.
        pure: The step is `tx.update`'s, so it may be repeated.
    """

    def __init__(
        self,
        plan: p.Plan,
        params: Sequence[Tensor],
        state: State,
        scalars: Mapping[p.Scalar, Tensor],
        inputs: Mapping[str, Any],
        known: p.Known = lambda scalar: None,
        stacks: bool = False,
        pure: bool = True,
    ) -> None:
        self.plan, self.params, self.state = plan, params, state
        self.scalars, self.inputs, self.stacks, self.pure = scalars, inputs, stacks, pure
        #: For each stage and leaf, the statistics along its axes, by name.
        self.statistics: dict[tuple[str, int], dict[str, Statistic]] = {}
        #: The updates at the points of the chain that are still needed; `STORED`; input trees.
        self.streams: dict[p.Operand, Mapping[int, Tensor | None] | PerLeaf] = {}
        #: What each `x.name` has turned out to be. It is the same for all of a stage's leaves.
        self.names: dict[tuple[str, str, tuple[p.Role, ...]], p.Scalar | None] = {}
        self._entries: dict[Any, Sequence[Tensor] | Tensor] = {}
        self._lifted: dict[p.Scalar, Tensor] = {}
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
        return scalar.name in self.plan.stages[scalar.stage].stage.branches_on

    def on_host(self, flag: p.Scalar) -> Tensor:
        """A flag to branch on. Unless the host knows it, this waits: once, for all leaves."""
        value = self.scalars[flag]
        if value.is_cpu or is_transformed():
            return value
        if (numbers := self.numbers(flag)) is not None:
            return torch.tensor(numbers, dtype=value.dtype, device="cpu").view(value.shape)
        return value if value.is_meta else value.cpu()

    def _value(self, scalar: p.Scalar) -> Tensor:
        return self._lifted[scalar] if scalar.role == "lifted" else self.scalars[scalar]

    def lift(self, scalar: p.Scalar, formula: Formula) -> None:
        """Work out a formula for all the leaves, when the first of them comes to it."""
        if scalar not in self._lifted:
            self._lifted[scalar] = formula.evaluated(self._value)

    def entry(self, scalar: p.Scalar, index: int) -> Tensor:
        """One leaf's entry of a scalar. A vector is converted and split once for all leaves."""
        form = self.plan.forms[index]
        key = scalar, form.dtype, form.device
        if key not in self._entries:
            value = self._value(scalar)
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
        self.frame = frame
        self.watch: Watch | None = None

    def read(self, operand: p.Operand) -> Tensor | None:
        frame = self.frame
        if isinstance(operand, p.OfLeaf) and operand.name == "param":
            return to_local(frame.params[self.index])
        if not isinstance(operand, p.Slot):
            return frame.streams[operand][self.index]
        held = frame.state[operand.stage]
        slot = to_local(held[operand.name][self.path])
        if not operand.name.endswith(SCALE):
            return slot
        return per_element(slot, to_local(held[operand.name.removesuffix(SCALE)][self.path]).shape)

    def statistic(self, stage: Stage, name: str) -> Tensor | None:
        found = self.frame.statistics.get((stage.name, self.index), {}).get(name)
        return None if found is None else found.local

    def named(self, stage: Stage, name: str, roles: tuple[p.Role, ...]) -> p.Scalar | None:
        key, known = (stage.name, name, roles), self.frame.names
        if key not in known:
            known[key] = super().named(stage, name, roles)
        return known[key]

    def scalar(self, scalar: p.Scalar) -> Tensor:
        return self.frame.entry(scalar, self.index)

    def lifted(self, scalar: p.Scalar, formula: Formula) -> Tensor:
        with nullcontext() if self.watch is None else self.watch.pausing():
            self.frame.lift(scalar, formula)
            return self.scalar(scalar)

    def flag(self, flag: p.Scalar) -> Tensor | bool:
        # At the root, a leaf without a gradient has no update, so no stage gets this far with it.
        if not (flag.stage and flag in self.scalars):
            return True
        known = self.frame.numbers(flag)
        if known is None:
            return self.scalar(flag)
        place = self.plan.stages[flag.stage].places[self.index] if len(known) > 1 else 0
        return bool(known[place])

    def call(self, stage: Stage, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        return on_trial(stage, self.index, method, g, x)
