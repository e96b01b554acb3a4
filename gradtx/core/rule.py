"""One piece of optimizer maths, written once for every way of running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from gradtx.core.hyper import Spec, Tunable
from gradtx.core.maths import Sum

#: The update, and the slots that changed.
Step = tuple[Tensor, dict[str, Tensor]]


class BaseRule(Tunable):
    """What a rule declares and computes. `Rule` adds the methods of a transform."""

    #: False says that `measure` and `apply` need whole leaves. The engine would find that out too.
    elementwise: ClassVar[bool] = True
    #: Keep `x.count`: how many gradients each leaf has had, this one included.
    counts: ClassVar[bool] = False
    #: Keep `x.step`: how many updates this stage has applied before this one.
    clocked: ClassVar[bool] = False
    #: Per-step numbers that `update` takes by keyword, with their defaults. `None` is required.
    inputs: ClassVar[Mapping[str, float | bool | None]] = {}
    #: The keywords of `observe` that `hear` wants.
    events: ClassVar[Sequence[str]] = ()
    #: The scalars that `metrics` shows.
    reports: ClassVar[Sequence[str]] = ()
    #: A sparse gradient gives the right result when made dense.
    sparse: ClassVar[bool] = False

    # How a stage constrains its neighbours: "rate" flips the sign, "penalty" must come before that,
    # "finish" after it, and "signed" may flip it too.
    _role: ClassVar[str | None] = None
    _input_specs: ClassVar[Mapping[str, Spec]] = {}
    # The stage limits the gradient, so terms that join the gradient go after it.
    _clips: ClassVar[bool] = False
    # The class of torch.optim whose checkpoints hold this rule's slots, and its names for them.
    _torch_class: ClassVar[str | None] = None
    _torch_flags: ClassVar[Sequence[str]] = ()
    _torch_slots: ClassVar[Mapping[str, str]] = {}
    # It puts the new weights in a set, which only a "finish" stage may then leave.
    _constrains: ClassVar[bool] = False
    # It does not rework the step, so it may follow a stage that counts on the step being final.
    _keeps_step: ClassVar[bool] = False
    # A missing gradient counts as zeros, and `x.present` says which were there.
    _missing_is_zero: ClassVar[bool] = False
    # The rule reads `x.position`, each element's index in its leaf.
    _positional: ClassVar[bool] = False
    # The gradients have a leading axis of examples, which this stage removes.
    _batched: ClassVar[bool] = False
    # Its schedules are read this many steps ahead.
    _ahead: ClassVar[int] = 0
    # The stage takes whole trees, through `_init_tree` and `_update_tree`.
    _whole_tree: ClassVar[bool] = False
    # Users' code chose the device of its state that belongs to no leaf.
    _places_state: ClassVar[bool] = False
    # The flags from `derive` on which it branches in Python. It gets them as CPU tensors.
    _branches: ClassVar[Sequence[str]] = ()

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        """The tensors kept for a leaf, at their first values. A number fills the leaf's shape.

        It is also called on a meta tensor, to learn their shapes, so make tensors from `param`.
        """
        return {}

    def tallies(self) -> Mapping[str, float | int | bool]:
        """The single numbers kept for each leaf, at their first values. `derive` updates them."""
        return {}

    def shared(self) -> Mapping[str, float | int | bool | Tensor]:
        """What is kept for the whole stage, at its first values. `derive` updates it."""
        return {}

    def accept(self, path: str, param: Tensor) -> None:
        """Raise if this rule cannot serve the leaf."""

    def prepare(self, x: Any) -> Mapping[str, Tensor]:
        """Scalars that `measure` needs. As `derive`, but before the statistics exist."""
        return {}

    def measure(self, g: Tensor, x: Any) -> Mapping[str, Sum]:
        """The statistics that `derive` needs, each a `Sum` or a `Norm`."""
        return {}

    def derive(self, x: Any) -> Mapping[str, Tensor]:
        """Scalars for `apply`. One named like a tally or shared value becomes its next value.

        A scalar that differs between leaves is a vector here, so write elementwise maths.
        `x.size` is each leaf's number of elements, `x.rate` its learning rate from an earlier
        stage, and `x.total(v)` sums `v` over the leaves. A selector field other than `mask` reads
        as whether it picks the leaf.
        """
        return {}

    def apply(self, g: Tensor, x: Any) -> Step:
        """One leaf's update and its changed slots. `x.param` is the parameter."""
        return g, {}

    def evaluated(self, x: Any) -> Tensor | None:
        """The weights to evaluate with, from `x.param` and the state, if not the parameter."""
        return None

    def hear(self, state: dict[str, Any], events: dict[str, Any]) -> dict[str, Any]:
        """The entries of this stage's state that `events` change. `None` empties a slot."""
        return {}

    def _takes(self) -> Mapping[str, Any]:
        """The inputs of this very stage."""
        return self.inputs

    def _placement(self) -> str | None:
        """The role of this very stage."""
        return self._role

    def _has_slots(self) -> bool:
        return type(self).slots is not BaseRule.slots

    def _evaluates(self) -> bool:
        return type(self).evaluated is not BaseRule.evaluated

    def _measures(self) -> bool:
        return type(self).measure is not BaseRule.measure

    def _init_tree(self, params: dict[str, Tensor]) -> dict[str, Any]:
        """The first state of a stage that takes whole trees."""
        raise NotImplementedError

    def _update_tree(
        self,
        grads: dict[str, Tensor],
        state: dict[str, Any],
        params: dict[str, Tensor],
        inputs: dict[str, Any],
    ) -> tuple[Any, Any]:
        """Its updates and next state. `inputs["x"]` has the hyperparameters and taps."""
        raise NotImplementedError
