"""`Rule`, and the bases for rules that hold the rate, wrap a transform, or take more at once."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from gradtx.api.transform import Transform, clean_transform
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.record import cleaned, is_vouched, required
from gradtx.core.rules.base import BaseMatrixRule, BaseRule, BaseTreeRule, Step, defines
from gradtx.core.rules.view import View
from gradtx.core.trees.leaves import Leaves
from gradtx.routing.route import Route
from gradtx.routing.stage import Scope


class Rule(BaseRule, Transform):
    """Base class for a per-leaf rule. Fields are declared as in a dataclass, with no decorator.

    A step calls up to three pure methods, in this order. Each gets `x`, whose attributes are the
    hyperparameters, inputs and state that it may read, and whatever the earlier ones returned.

    1. `measure(g, x)` says what to sum over the leaves.
    2. `derive(x)` computes scalars, once a step and in float64, and updates those that are kept.
    3. `apply(g, x)` turns one leaf's gradient into its update.

    Three field names have a meaning. `mask` limits the rule to some leaves. `labels` splits them
    into groups, each with its own statistics, shared state and hyperparameter values. And
    `process_group` extends the statistics to ranks that hold other leaves.

    `slots`, `constants`, `covers` and `accept` lay out the state, so they are called once for a
    model, and must read nothing that changes. They see a sharded leaf's whole shape. A slot that
    broadcasts against its leaf is sharded with it. To start a slot from the first gradient, use
    `torch.where(x.count == 1, g, x.slot)`. A method `validate()` may raise on construction.

    An `if` on a tensor's value keeps `apply` from fusing, and in-place steps refuse one in
    `derive`. Sums, means, variances, maxima, minima and norms of order 1, 2 and infinity fuse in
    `apply` if their result broadcasts against the leaf. On shards, `tx.update` gathers the leaves
    for those, but not for `measure`. Leaves that a rule cannot tell apart may share one call, and
    so one number from Python's `random`: for noise, use `x.normal()`.

    Weights that belong to no leaf, such as a learned optimizer's, go in a plain field, and
    gradients flow through them. A rule is immutable, so build it anew when they change.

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

    def runs_after(self) -> Transform | None:
        """A transform that comes with this rule, just before it. `x.grad` is what enters that."""
        return None

    def runs_before(self) -> Transform | None:
        """A transform that comes with this rule, just after it."""
        return None

    def runs_beside(self) -> Transform | None:
        """A transform that gets the same updates as `runs_after`'s. `x.beside` is its result."""
        return None

    def _route(self, route: Route, scope: Scope) -> None:
        self._refuse_misspelt_apply()
        first, last, start = self.runs_after(), self.runs_before(), len(route.stages)
        other, beside = self.runs_beside(), None
        if other is not None:
            other._route(route, scope)
            beside = route.add(rewind(), scope, follows=start).index
        if first is not None:
            first._route(route, scope)
        route.add(self, scope, follows=None if first is None else start, beside=beside)
        if last is not None:
            last._route(route, scope)

    def _refuse_misspelt_apply(self) -> None:
        if defines(self, "apply") or is_vouched(type(self)):
            return
        name, way_out = type(self).__name__, "define apply(self, g, x) for one leaf"
        if type(self).update is not Transform.update:
            raise TypeError(
                f"{name} defines update, which a chain never calls; {way_out}, or use "
                "gradtx.transform(init, update)"
            )
        if isinstance(self, (BaseTreeRule, BaseMatrixRule)) or defines(self, "measure"):
            return
        for key, method in vars(type(self)).items():
            if inspect.isfunction(method) and method.__code__.co_varnames[1:3] == ("g", "x"):
                raise TypeError(f"{name} defines {key}, which a chain never calls; {way_out}")
        if isinstance(self, Descent):
            raise TypeError(f"{name} would step uphill, by the gradient as it is; {way_out}")


class rewind(Rule):
    """Goes back to the updates that entered a transform, so that another can run beside it."""

    touched_rows_only = True

    def apply(self, g: Tensor, x: View) -> Step:
        return x.grad, {}


class Descent(Rule):
    """A rule whose maths needs the rate, so that it takes the place of `scale_by_lr`.

    It has the field `lr`, which schedules and torch's schedulers drive. Its update goes downhill.

    >>> class SignDescent(gtx.Descent):
    ...     def apply(self, g, x):
    ...         return -x.lr * g.sign(), {}
    >>> tx = SignDescent(0.01)
    """

    lr: Hyper = required(hyper(group=True))

    role = "rate"
    reports: ClassVar[Sequence[str] | Mapping[str, str]] = ("lr",)


class Gate(Rule):
    """A rule that runs before its field `tx`, and decides whether that steps at all.

    `derive` returns the flag `open`, and may return `present` to say which leaves `tx` has
    gradients for. While it is shut the updates are zeros, and none of `tx`'s state changes.

    >>> class EveryOther(gtx.Gate):
    ...     clocked = True
    ...
    ...     def derive(self, x):
    ...         return {"open": x.step % 2 == 0}
    >>> tx = EveryOther(gtx.adam(1e-3))
    """

    tx: Transform = required(cleaned(clean_transform))

    def runs_as(self) -> Transform | None:
        """A transform that runs in place of this gate and its `tx`."""
        return None

    def _route(self, route: Route, scope: Scope) -> None:
        if (other := self.runs_as()) is not None:
            other._route(route, scope)
            return
        self._refuse_misspelt_apply()
        gate = route.add(self, scope, opens=True)
        self.tx._route(route, scope.behind(gate))
        route.seal(gate)


class Follower(Rule):
    """A rule that runs on the updates of its field `tx`. `x.grad` is what went into that.

    >>> class Downhill(gtx.Follower):
    ...     def apply(self, g, x):
    ...         return torch.where(g * x.grad < 0, g, 0.0), {}
    >>> tx = Downhill(gtx.adam(1e-3))
    """

    tx: Transform = required(cleaned(clean_transform))

    def runs_after(self) -> Transform:
        return self.tx


class MatrixRule(BaseMatrixRule, Rule):
    """A rule whose `apply`, which fuses, is followed by `apply_to_matrices` on whole matrices.

    Matrices of one shape come in batches. Each goes to one of the ranks that hold its leaf, so
    `slots` stay sharded. Rows are a leaf's first axis, and all its other axes are the columns.

    A batch of sharded leaves takes one all-to-all each way for each dimension of the device mesh,
    and among replicas only the way back. Stacks that are sharded along their first axis take none.

    Args:
        stacked: Selects leaves whose last two axes are matrices, as those of experts are.
        flattened: Selects leaves of rank 3 that are one matrix. Higher ranks are by default.
        split: `{selector: a count or sizes}` makes each block of rows a matrix of its own.
        process_group: Replicas, as under DDP, that share the work on leaves that are no DTensors.

    >>> class Polar(gtx.MatrixRule):
    ...     def apply_to_matrices(self, batch, x):
    ...         u, _, vh = torch.linalg.svd(batch, full_matrices=False)
    ...         return u @ vh, {}
    >>> tx = gtx.chain(Polar(split={"*.qkv.weight": 3}), gtx.scale_by_lr(0.02))
    """


class TreeRule(BaseTreeRule, Rule):
    """A rule that sees all its leaves at once, by `start` and `update_tree`.

    It runs unfused, and its neighbours still fuse.

    >>> class Largest(gtx.TreeRule):
    ...     def update_tree(self, grads, state, params, x):
    ...         largest = gtx.global_norm(grads, float("inf"))
    ...         return {path: g / largest for path, g in grads.items()}, {}
    >>> tx = gtx.chain(Largest(), gtx.sgd(0.1))
    """


def rules_of(tx: Transform) -> list[BaseRule]:
    """The rules that a transform is made of, in the order in which they run."""
    return [stage.rule for stage in Route(tx, Leaves({})).stages]
