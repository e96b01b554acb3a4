"""What runs on a step that a gate skips, so that the metrics are those of that step.

A shut gate emits zeros. But if a stage behind it reports a statistic, as a clip reports its norm,
the updates go on as far as that stage, and become zeros there. Only the metrics change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradtx.routing.stage import Stage
from gradtx.step.plan import OnSkip, Plan


def _takes_anything(stage: Stage) -> bool:
    """Whether its `apply` is known to bear NaN, and to be cheap. A matrix's roots are neither."""
    is_plain = stage.is_built_in and stage.rule.elementwise and stage.matrix_rule is None
    return stage.opens or is_plain


def _skipping_gates(stage: Stage, by_name: Mapping[str, Stage]) -> tuple[str, ...]:
    """The gates around a stage that lie inside any that accumulates.

    Between the steps of one that accumulates there is nothing to report.
    """
    gates = stage.gates
    outer = [n for n, gate in enumerate(gates) if by_name[gate].accumulates]
    return gates[outer[-1] + 1 :] if outer else gates


def on_skips(stages: Sequence[Stage]) -> dict[str, OnSkip]:
    """What each of some stages does while a gate skips the step."""
    by_name, found = {stage.name: stage for stage in stages}, {}
    # By gate: the leaves that a later stage behind it reports on; and those that one would zero.
    reported: dict[str, set[int]] = {name: set() for name in by_name}
    zeroed: dict[str, set[int]] = {name: set() for name in by_name}
    for stage in reversed(stages):
        gates, members = _skipping_gates(stage, by_name), set(stage.members)
        passed: set[int] = set()
        if not stage.watches and _takes_anything(stage):
            for gate in (*gates, stage.name):
                passed |= members & reported[gate] & zeroed[gate]
        # A fallback comes after its gate, and may count on that gate's zeros.
        reports = (
            bool(gates and stage.measures and stage.only_reported) and stage.role != "fallback"
        )
        for gate in gates:
            if not stage.watches:
                reported[gate] -= members - passed
                zeroed[gate] |= members
            if reports:
                reported[gate] |= members
        others = stage.gates[: len(stage.gates) - len(gates)]
        found[stage.name] = OnSkip(others, reports or bool(passed), passes=frozenset(passed))
    flowing: frozenset[int] = frozenset()
    for stage in stages:
        own = found[stage.name]
        found[stage.name] = own._replace(gets=flowing.intersection(stage.members))
        if not stage.watches:
            flowing = flowing.difference(stage.members) | own.passes
    return found


def all_shut(plan: Plan) -> Plan:
    """The same plan, but every shut gate emits zeros, and nothing behind it runs."""
    stages = {
        name: on._replace(on_skip=OnSkip(on.on_skip.obeys)) for name, on in plan.stages.items()
    }
    return plan._replace(stages=stages)


def for_metrics(plan: Plan) -> Plan | None:
    """The plan up to the last stage that runs on a skipped step, or None if none does."""
    stages = list(plan.stages.items())
    running = [n for n, (_, on) in enumerate(stages) if on.on_skip.runs]
    return plan._replace(stages=dict(stages[: running[-1] + 1])) if running else None
