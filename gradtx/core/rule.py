"""`Rule`: one piece of optimizer maths, written once for every way of running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from gradtx.core.hyper import Hyper, Spec, hyper
from gradtx.core.maths import Sum
from gradtx.core.record import cleaned
from gradtx.core.route import Route, Scope
from gradtx.core.transform import Transform, clean_transform

#: The update, and the slots that changed.
Step = tuple[Tensor, dict[str, Tensor]]


class Rule(Transform):
    """Base class for a per-leaf rule. Fields are declared as in a dataclass, with no decorator.

    A step calls up to three pure methods, in this order. Each gets `x`, whose attributes are the
    hyperparameters, inputs and state that it may read, and whatever the earlier ones returned.

    1. `measure(g, x)` says what to sum over the leaves.
    2. `derive(x)` computes scalars, once a step, in float64.
    3. `apply(g, x)` turns one leaf's gradient into its update.

    Three field names have a meaning. `mask` limits the rule to some leaves. `labels` splits them
    into groups, each with its own statistics, shared state and hyperparameter values. And
    `process_group` extends the statistics to ranks that hold other leaves.

    >>> class Lion(gtx.Rule):
    ...     betas: tuple[gtx.Hyper, gtx.Hyper] = gtx.hyper((0.9, 0.99), "[0, 1)", size=2)
    ...
    ...     def slots(self, param):
    ...         return {"m": 0.0}
    ...
    ...     def apply(self, g, x):
    ...         b1, b2 = x.betas
    ...         return g.lerp(x.m, b1).sign(), {"m": g.lerp(x.m, b2)}
    >>> tx = gtx.chain(Lion(), gtx.scale_by_lr(1e-4))
    """

    #: `measure` and `apply` treat each element alone and ignore the leaf's shape, and all slots
    #: have that shape. Such a rule fuses. Any other runs unfused, on whole leaves.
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
    _fills: ClassVar[bool] = False
    # The rule reads `x.position`, each element's index in its leaf.
    _positional: ClassVar[bool] = False
    # The gradients have a leading axis of examples, which this stage removes.
    _batched: ClassVar[bool] = False
    # Its schedules are read this many steps ahead.
    _ahead: ClassVar[int] = 0
    # The stage takes whole trees, through `_init_tree` and `_update_tree`.
    _opaque: ClassVar[bool] = False

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        """The tensors kept for a leaf, at their first values. A number fills the leaf's shape."""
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
        return type(self).slots is not Rule.slots

    def _evaluates(self) -> bool:
        return type(self).evaluated is not Rule.evaluated

    def _measures(self) -> bool:
        return type(self).measure is not Rule.measure

    def _route(self, route: Route, scope: Scope) -> None:
        route.add(self, scope)


class Gate(Rule):
    """A rule that runs before `tx` and decides whether `tx` steps at all.

    `derive` returns `open`, and may return `present` to say which leaves `tx` has gradients for.
    While it is shut the updates are zeros, and none of `tx`'s state changes.
    """

    tx: Transform = cleaned(clean_transform)

    def _route(self, route: Route, scope: Scope) -> None:
        gate = route.add(self, scope, opens=True)
        self.tx._route(route, scope.behind(gate))
        route.seal(gate)


class Follower(Rule):
    """A rule that runs on the updates of `tx`. `x.grad` is what went into `tx`."""

    tx: Transform = cleaned(clean_transform)

    def _route(self, route: Route, scope: Scope) -> None:
        start = len(route.stages)
        self.tx._route(route, scope)
        route.add(self, scope).taps["grad"] = start


class Descent(Rule):
    """A rule whose maths needs the rate, so that it takes the place of `scale_by_lr`."""

    lr: Hyper = hyper(group=True)

    reports: ClassVar[Sequence[str]] = ("lr",)
    _role = "rate"
