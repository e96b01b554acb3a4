"""`Rule`, and the bases for rules that hold the rate or wrap another transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from gradtx.api.transform import Transform, clean_transform
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.record import cleaned
from gradtx.core.rule import BaseRule
from gradtx.plan.route import Route
from gradtx.plan.stage import Scope


class Rule(BaseRule, Transform):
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
