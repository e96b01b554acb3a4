"""One piece of optimizer maths, written once for every way of running it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.core.declarations import Along, Input, Role
from gradtx.core.hyper import Hyper, Tunable
from gradtx.core.rules.maths import Sum
from gradtx.core.rules.matrices import Blocks, blocks_field
from gradtx.core.rules.view import View
from gradtx.core.select import Selector, selector_field
from gradtx.core.tensors.shards import replicas_field
from gradtx.core.trees.leaves import Flat

#: The update, and the next slots.
Step = tuple[Tensor, dict[str, Tensor]]


class BaseRule(Tunable):
    """What a rule declares and computes. `Rule` adds the methods of a transform.

    A declaration that depends on the rule's fields may be a property.
    """

    #: Where in a chain it belongs. None is for a rule that reworks the direction, as Adam does.
    role: ClassVar[Role | None] = None
    #: Keep `x.count`: how many gradients each leaf has had, this one included.
    counts: ClassVar[bool] = False
    #: Keep `x.step`: how many updates this stage has applied before this one.
    clocked: ClassVar[bool] = False
    #: How many independent random draws it makes for each element: `x.normal(n)`, `x.uniform(n)`.
    draws: ClassVar[int] = 0
    #: What `update` takes by keyword. A bare number is that input's default; `None` is required.
    inputs: ClassVar[Mapping[str, Input | float | bool | None]] = {}
    #: What it needs of the chain around it: see `Need`.
    needs: ClassVar[Collection[str]] = ()
    #: The keywords of `observe` that `hear` wants.
    events: ClassVar[Sequence[str]] = ()
    #: The scalars that `metrics` shows, or `{metric: scalar}`.
    reports: ClassVar[Sequence[str] | Mapping[str, str]] = ()
    #: False says that `measure` and `apply` need whole leaves. Tracing would find that out too.
    elementwise: ClassVar[bool] = True
    #: Its methods read nothing that changes but `g` and `x`, so they need not be traced again at
    #: each step. A subclass with methods of its own must say it again.
    trace_once: ClassVar[bool] = False
    #: The flags from `derive` on which it branches in Python. It gets them as CPU tensors.
    branches_on: ClassVar[Sequence[str]] = ()
    #: A sparse gradient gives the right result when made dense.
    sparse: ClassVar[bool] = False
    #: Where a sparse gradient has no row, the update is 0, the slots may stay as they are, and the
    #: statistics get nothing. In-place steps then skip those rows. It implies `sparse`.
    touched_rows_only: ClassVar[bool] = False
    #: The ranks of its `process_group` hold the same leaves, and share its work on whole ones.
    shares_work: ClassVar[bool] = False
    #: A missing gradient counts as zeros, and `x.present` says which were there, and
    #: `x.any_present` whether one was. With the role "final", such a leaf still gets no update.
    missing_is_zero: ClassVar[bool] = False
    #: If it defines `master_param`: how many bits that has.
    master_bits: ClassVar[int] = 32
    #: The counters among its shared state that must never start again. They outlive the state of
    #: its leaves, and go on from any stage of an earlier chain that had them. With "step", `x.step`
    #: counts from the start of the run, as a schedule's does.
    lasting: ClassVar[Sequence[str]] = ()
    #: Its state is what the user gave, as an anchor is, so `reset_state` leaves it.
    outlasts_reset: ClassVar[bool] = False
    #: It is a guard that may start afresh, so a checkpoint loads with it added or removed.
    optional: ClassVar[bool] = False

    def covers(self, path: str, param: Tensor) -> bool:
        """Whether a leaf goes through this rule. `param` has a shape and dtype, but no values."""
        return True

    def accept(self, path: str, param: Tensor) -> None:
        """Raise if this rule cannot serve the leaf."""

    def constants(self, path: str, param: Tensor) -> Mapping[str, float | bool]:
        """Numbers for `x` that follow from a leaf's path, shape and dtype. It has no values."""
        return {}

    def rate_factor(self, constants: Mapping[str, float]) -> Hyper | str | None:
        """For `describe`: what it multiplies a leaf's rate by, if a factor passes through it."""
        return None

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor | Along]:
        """The tensors kept for a leaf, at their first values. A number fills the leaf's shape.

        It is also called on zeros, to learn their shapes. Make tensors from `param`, on its device.
        """
        return {}

    def keeps_exact(self, slot: str) -> bool:
        """Whether a slot cannot bear rounding, so that `store_state` leaves it in float32."""
        return False

    def tallies(self) -> Mapping[str, float | int | bool]:
        """The single numbers kept for each leaf, at their first values. `derive` updates them."""
        return {}

    def shared(self) -> Mapping[str, float | int | bool | Tensor]:
        """What is kept for the whole stage, at its first values. `derive` updates it."""
        return {}

    def prepare(self, x: View) -> Mapping[str, Tensor | float]:
        """Scalars that `measure` needs. As `derive`, but before the statistics exist."""
        return {}

    def measure(self, g: Tensor, x: View) -> Mapping[str, Sum]:
        """The statistics that `derive` needs, each a `Sum` or a `Norm`."""
        return {}

    def measure_again(self, g: Tensor, x: View) -> Mapping[str, Sum]:
        """Further statistics, which depend on those of `measure`."""
        return {}

    def derive(self, x: View) -> Mapping[str, Tensor | float]:
        """Scalars for `apply`. One named like a tally or shared value becomes its next value.

        A scalar that differs between leaves is a vector here, so write elementwise maths.
        `x.size` is each leaf's number of elements, `x.rate` its learning rate from an earlier
        stage, and `x.total(v)` sums `v` over the leaves.
        """
        return {}

    def apply(self, g: Tensor, x: View) -> Step:
        """One leaf's update and all its next slots. Without it, a rule only watches."""
        return g, {}

    def master_param(self, x: View) -> Tensor:
        """The leaf in more bits than it has, from the slots and `x.stored_param`, as it is stored.

        Every stage then reads this as `x.param`. The rule must come last, and `store_state` leaves
        its slots as they are.
        """
        return x.param

    def evaluated(self, x: View) -> Tensor | None:
        """The weights to evaluate with, from `x.param` and the state, if not the parameter."""
        return None

    @property
    def evaluates(self) -> bool:
        """Whether `evaluated` is in use. No later stage may then change the step."""
        return defines(self, "evaluated")

    def alarms(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """`{message: flag}`, from its shared values after a step. A true flag raises that error.

        Off the CPU they are read at every 32nd step, and under `vmap` never.
        """
        return {}

    def hear(self, state: dict[str, Any], events: dict[str, Any]) -> dict[str, Any]:
        """The entries of this stage's state that `events` change. `None` empties a slot."""
        return {}

    def upgraded(self, held: dict[str, Any]) -> dict[str, Any]:
        """This stage's state in today's form, if an earlier version of the rule wrote it.

        It is called wherever a state comes in, so it returns `held` itself if that is up to date.
        """
        return held


class BaseMatrixRule(BaseRule):
    """What a rule that works on batches of matrices declares and computes."""

    _: KW_ONLY
    stacked: Selector = selector_field()
    flattened: Selector = selector_field()
    split: Blocks = blocks_field(least_rank=2)
    process_group: Any = replicas_field()

    shares_work = True

    def batch_dtype(self) -> torch.dtype | None:
        """The dtype in which batches come, and go to their ranks, if not that of the arithmetic."""
        return None

    def row_slots(self) -> Mapping[str, float]:
        """The numbers kept for each row of each matrix, at their first values."""
        return {}

    def apply_to_matrices(self, batch: Tensor, x: View) -> Step:
        """The updates of some matrices of one shape, and the row slots that change.

        `batch` is (matrices, rows, columns), cut from what `apply` returned. `x` has the row slots,
        as (matrices, rows, 1), and the scalars, which broadcast.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply_to_matrices")


class BaseTreeRule(BaseRule):
    """What a rule that takes whole trees declares and computes."""

    elementwise = False
    #: Its gradients have a leading axis of examples, which it removes. It must come first.
    per_example: ClassVar[bool] = False
    #: It adds noise for privacy, so it must have every trained leaf, and no gate may gather it.
    private: ClassVar[bool] = False
    #: State that belongs to no leaf stays on the CPU if `start` put it there.
    places_state: ClassVar[bool] = False
    #: It treats each element alone, so it is right on any part of the parameters, or slice of one.
    separable: ClassVar[bool] = False

    def start(self, params: Flat) -> Mapping[str, Tensor | Flat]:
        """The first state, as `{name: tensor or {path: tensor}}`."""
        return {}

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Mapping[str, Tensor | None], Mapping[str, Any]]:
        """The updates, and the entries of the state that change.

        `grads` and `params` have the leaves with a gradient, and `x.params` has them all.
        `x.pure` is true under `tx.update`, where the same arguments must give the same result.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update_tree")


def defines(rule: BaseRule, method: str) -> bool:
    """Whether a rule has one of the optional methods, such as `slots`."""
    return getattr(type(rule), method) is not getattr(BaseRule, method)
