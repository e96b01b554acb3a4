"""The real tensors of one step, as a method that is called directly reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.tensors.device import moved, scalar_device
from gradtx.core.tensors.form import to_local, unwrapped
from gradtx.core.tensors.storage import SCALE, per_element
from gradtx.core.torch_private import is_transformed, under_mode
from gradtx.routing.stage import Stage
from gradtx.state.schema import State
from gradtx.step import plan as p
from gradtx.step.checks import OverwriteGuard, refuse_stuck_slots, warn_of_unread
from gradtx.step.leaf import Leaf, Results, scalar_dtype_for
from gradtx.step.modes import ScalarMemory, WideScalars
from gradtx.step.traces import Traces

#: For each leaf, a tensor in the form that rules see, or None.
PerLeaf: TypeAlias = "list[Tensor | None]"
#: The same, for all leaves or some.
Stream: TypeAlias = "Mapping[int, Tensor | None] | PerLeaf"


class AxisStatistic(NamedTuple):
    """One that runs along some axes of a leaf: this rank's part, and the shape of the whole."""

    local: Tensor
    shape: tuple[int, ...]


class Frame:
    """The tensors of one step.

    Args:
        known: With it, what is behind a shut gate is not computed.
        stacks: If leaves that are alike may go through a rule together: which have been able to.
        pure: The step is `tx.update`'s, so it may be repeated.
    """

    def __init__(
        self,
        plan: p.Plan,
        params: Sequence[Tensor],
        state: State,
        scalars: Mapping[p.Scalar, Tensor],
        arrays: Collection[p.Scalar],
        inputs: Mapping[str, Any],
        known: p.HostNumbers = lambda scalar: None,
        stacks: dict[Any, bool] | None = None,
        pure: bool = True,
    ) -> None:
        self.plan, self.params, self.state, self.inputs = plan, params, state, inputs
        self.scalars, self.arrays, self.stacks, self.pure = scalars, arrays, stacks, pure
        #: For each stage and leaf, the statistics along its axes, by name.
        self.statistics: dict[tuple[str, int], dict[str, AxisStatistic]] = {}
        #: The updates at the points of the chain that are still needed; `PATTERN`; input trees.
        self.streams: dict[p.LeafTensor, Stream] = {}
        #: What each `x.name` has turned out to be. It is the same for all of a stage's leaves.
        self.names: dict[tuple[str, str, tuple[p.Phase, ...]], p.Scalar | None] = {}
        #: For each stage, the leaves that its `apply` has had, and the slots that it has returned.
        self.applied: dict[str, set[int]] = {}
        self.written: dict[str, set[str]] = {}
        self.traces = Traces()
        #: Dynamo cannot follow a dict by ids.
        self.shared_work: ScalarMemory | None = None if torch.compiler.is_dynamo_compiling() else {}
        self._entries: dict[Any, Sequence[Tensor] | Tensor] = {}
        self._known = known
        self._numbers: dict[p.Scalar, Sequence[float] | None] = {}

    def numbers(self, scalar: p.Scalar) -> Sequence[float] | None:
        """A scalar's elements, if the host has them."""
        if scalar not in self._numbers:
            self._numbers[scalar] = self._known(scalar)
        return self._numbers[scalar]

    def is_shut(self, on: p.StagePlan) -> bool:
        """Whether the host knows that a stage has nothing to do."""
        gates = on.on_skip.obeys if on.on_skip.runs else on.stage.gates
        flags = [self.numbers(p.live(gate)) for gate in gates]
        return any([live is not None and not any(live) for live in flags])

    def branches_on(self, scalar: p.Scalar) -> bool:
        return scalar.name in self.plan.stages[scalar.stage].stage.branches_on

    def on_host(self, flag: p.Scalar) -> Tensor:
        """A flag to branch on. Unless the host has it, this waits: once, for all leaves."""
        value = self.scalars[flag]
        return value if value.is_cpu or value.is_meta or is_transformed() else value.cpu()

    def entry(self, scalar: p.Scalar, index: int, device: torch.device) -> Tensor:
        """One leaf's entry of a scalar. A vector is converted and split once for all leaves."""
        key = scalar, device
        if key not in self._entries:
            value = self.scalars[scalar]
            if self.branches_on(scalar):
                value = self.on_host(scalar)
            else:
                value = moved(value, device, scalar_dtype_for(scalar, value.dtype, torch.float64))
            is_per_leaf = value.ndim > 0 and scalar not in self.arrays
            self._entries[key] = value.unbind() if is_per_leaf else value
        found = self._entries[key]
        if isinstance(found, Tensor):
            return found
        return found[self.plan.stages[scalar.stage].places[index]]

    def check_use(self, on: p.StagePlan) -> None:
        """After a user's `apply`, if it has had all its leaves: what has it left unused?"""
        name = on.stage.name
        if on.stage.watches or (on.places and len(self.applied.get(name, ())) == len(on.places)):
            refuse_stuck_slots(on, self.written.get(name, ()))
            warn_of_unread(on, self.scalars, [key[1] for key in self.names if key[0] == name])


class WholeLeaf(Leaf):
    """A leaf whose tensors are a frame's."""

    def __init__(self, frame: Frame, index: int) -> None:
        super().__init__(frame.plan, index, frame.scalars, frame.arrays)
        self.frame = frame
        #: Whether a method has met an error, or asked for what this leaf cannot give.
        self.has_failed = False

    def read(self, key: p.LeafTensor) -> Tensor | None:
        frame = self.frame
        if isinstance(key, p.OfLeaf) and key.name == "param":
            return unwrapped(to_local(frame.params[self.index]))
        if not isinstance(key, p.Slot):
            return frame.streams[key][self.index]
        held = frame.state[key.stage]
        slot = to_local(held[key.name][self.path])
        if not key.name.endswith(SCALE):
            return slot
        return per_element(slot, to_local(held[key.name.removesuffix(SCALE)][self.path]).shape)

    def along_axes(self, stage: Stage) -> Mapping[str, AxisStatistic]:
        return self.frame.statistics.get((stage.name, self.index), {})

    def named(self, stage: Stage, name: str, phases: tuple[p.Phase, ...]) -> p.Scalar | None:
        key, known = (stage.name, name, phases), self.frame.names
        if key not in known:
            known[key] = super().named(stage, name, phases)
        return known[key]

    def scalar(self, key: p.Scalar) -> Tensor:
        return self.frame.entry(key, self.index, scalar_device(self.form.device))

    def entry(self, key: p.Scalar) -> Tensor:
        return self.frame.entry(key, self.index, self.form.device)

    def flag(self, flag: p.Scalar) -> Tensor | bool:
        known = self.frame.numbers(flag) if flag.stage and flag in self.scalars else None
        if known is None:
            return super().flag(flag)
        place = self.plan.stages[flag.stage].places[self.index] if len(known) > 1 else 0
        return bool(known[place])

    def call(self, call: p.MethodCall, g: Tensor | None) -> Results:
        stage = call.on.stage
        shared = self.frame.shared_work if stage.vouched else None
        scalars = WideScalars(self.dtype, self.form.device, shared)
        guard = None if stage.vouched else OverwriteGuard(stage, call.method, self.index)

        def guarded(what: str, value: Any) -> Any:
            return value if guard is None else guard.given(what, value)

        def lookup(name: str) -> Any:
            referent = self.referent(call, name)
            found = self.value_of(call, name, referent)
            if name in stage.branches_on or not isinstance(referent, p.Scalar):
                return guarded(f"x.{name}", found)
            return scalars.paired(guarded(f"x.{name}", scalars.narrowed(found)), found)

        results = under_mode(scalars, self.evaluate, call, guarded("g", g), lookup)
        if guard is not None:
            guard.check()
        self.has_failed = self.has_failed or scalars.has_raised
        return results
