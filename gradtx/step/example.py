"""The statistics that a stage takes, where no leaf shows them: a step may have no gradient."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.graph.methods import Argument
from gradtx.graph.nodes import Kind
from gradtx.routing.route import EXAMPLE_FORM, EXAMPLE_PATH
from gradtx.state.slots import slots_for
from gradtx.step import plan as p
from gradtx.step.leaf import Leaf
from gradtx.step.traces import made_up, without_values


def example_leaf(
    plan: p.Plan, call: p.MethodCall, scalars: Mapping[p.Scalar, Tensor], arrays: Collection[Any]
) -> tuple[Leaf, p.MethodCall]:
    """A made-up leaf for a stage that has none, and the call as it would be for that."""
    index, on = len(plan.paths), call.on
    slots = slots_for(on.stage, index, EXAMPLE_FORM)
    on = on._replace(
        slots={name: {EXAMPLE_PATH: form} for name, form in slots.forms.items()},
        along={(name, EXAMPLE_PATH): axis for name, axis in slots.along.items()},
    )
    plan = plan._replace(paths=(*plan.paths, EXAMPLE_PATH), forms=(*plan.forms, EXAMPLE_FORM))
    return Leaf(plan, index, scalars, arrays), p.MethodCall(on, call.method)


def statistics_of(
    plan: p.Plan, call: p.MethodCall, scalars: Mapping[p.Scalar, Tensor], arrays: Collection[Any]
) -> dict[str, Sum]:
    """What `measure` or `measure_again` returns for leaves of ones, of each shape that it has."""
    stage, key = call.on.stage, ("statistics", call.method)
    is_kept = not torch.compiler.is_compiling() and stage.trace_once
    if is_kept and key in stage.traces:
        return stage.traces[key]  # type: ignore[no-any-return]
    stats: dict[str, Sum] = {}
    shapes: list[tuple[int, ...]] = []  # Not a set: under torch.compile, sizes cannot be hashed.
    for i in stage.members:
        if plan.forms[i].real_shape not in shapes:
            shapes.append(plan.forms[i].real_shape)
            stats.update(_measured(Leaf(plan, i, scalars, arrays), call))
    if not stage.members:
        stats = _measured(*example_leaf(plan, call, scalars, arrays))
    if is_kept:
        stage.traces[key] = stats
    return stats


def _measured(leaf: Leaf, call: p.MethodCall) -> dict[str, Sum]:
    stage = call.on.stage
    any_size_will_do = stage.vouched and stage.rule.elementwise
    along_axes: list[str] = []

    def ones(key: Hashable, form: Argument) -> Tensor:
        shape = [min(n, 2) for n in form.shape] if any_size_will_do else form.shape
        return torch.ones((), dtype=form.dtype, device=leaf.plan.device).expand(shape)

    g = ones(None, Argument(Kind.ELEMENT, leaf.dtype, leaf.form.real_shape))

    def evaluate(call: p.MethodCall) -> Mapping[str, Sum]:
        def lookup(name: str) -> Any:
            return g if name in along_axes else made_up(leaf, call, ones, lambda fact: None, name)

        return leaf.evaluate(call, g, lookup).statistics

    if call.method == "measure_again":
        first = evaluate(p.MethodCall(call.on, "measure"))
        along_axes += [name for name, stat in first.items() if stat.is_along_axes]
    return {name: without_values(stat) for name, stat in evaluate(call).items()}
