"""A step that is taken a few leaves at a time, and the stages that cannot be.

Each portion does all the scalar work, but writes only its own leaves' parameters and slots, and
hands on their parts of the statistics. The last then has what an ordinary step has, and it alone
writes counts, schedules and metrics.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.rules.view import Lookup, View
from gradtx.core.tensors.device import CPU
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.run.recorder import building
from gradtx.run.scalar_tapes import example, inputs_of
from gradtx.step import plan as p
from gradtx.step.example import probe
from gradtx.step.lower import lower
from gradtx.step.scalars import StageScalars

#: The leaves' parts of each statistic, from the portions so far.
Parts = Mapping[p.Scalar, Tensor]


class Portion(NamedTuple):
    leaves: frozenset[int]
    #: The last takes all the leaves that are left, and counts the others as having had gradients.
    is_last: bool = False


def presence(grads: Sequence[Tensor | None], portion: Portion | None) -> list[bool]:
    """For each leaf, whether the scalar work counts it as having a gradient."""
    if portion is None or not portion.is_last:
        return [grad is not None for grad in grads]
    return [grad is not None or i not in portion.leaves for i, grad in enumerate(grads)]


def pooling_stage(route: Route) -> Stage | None:
    """The first stage whose work on one leaf depends on the gradients of others."""

    def find() -> Stage | None:
        with building():
            return _pooling_stage(route)

    return route.derived("pooling stage", find)


def _pooling_stage(route: Route) -> Stage | None:
    """Runs the scalar work on examples, to see what each stage measures and reads."""
    plan = lower(route, route.stages)._replace(device=CPU)
    scalars, read = inputs_of(route, plan), set[str]()
    stats: dict[str, Sum] = {}

    def noting(lookup: Lookup, name: str) -> Any:
        read.add(name)
        return lookup(name)

    def call(method: Callable[[View], Any], x: View) -> Any:
        return method(x._through(noting))

    for step in [step for step in plan.steps if not isinstance(step, p.Commit)]:
        stage = step.on.stage
        if isinstance(step, p.Reduce):
            stats = {k: s for k, s in probe(plan, step, scalars).items() if not s.is_along_axes}
            parts = [p.Scalar(stage.name, name, "part") for name in stats]
            scalars.update({key: example((len(stage.members),)) for key in parts})
        elif isinstance(step, p.Scalars):
            if step.action == "prepare":
                stats = {}
                read.clear()
            StageScalars(plan, step.on, scalars, call).run(step, stats)
        totals = "total" in read and (stage.measures or "present" in read)
        pools = stage.tree_rule or totals or not all([stat.per_leaf for stat in stats.values()])
        if pools and stage.chosen and not stage.watches:
            return stage
    return None
