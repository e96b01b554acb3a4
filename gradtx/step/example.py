"""Finds what a stage measures, on made-up leaves: a step may have no gradient at all."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.rules.view import ABSENT
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.leaf import check_statistics, operand_dtype
from gradtx.step.scalars import named

_probed: WeakKeyDictionary[Stage, dict[str, dict[str, Sum]]] = WeakKeyDictionary()


def without_values(stat: Sum) -> Sum:
    """What kind of statistic this is."""
    if torch.compiler.is_compiling():  # It cannot follow a copy, and keeps nothing anyway.
        return stat
    kind = copy.copy(stat)
    del kind.values
    return kind


def probe(plan: p.Plan, step: p.Reduce, scalars: Mapping[p.Scalar, Tensor]) -> dict[str, Sum]:
    """The kind of each statistic of one `Reduce`."""
    known = {} if torch.compiler.is_compiling() else _probed.setdefault(step.on.stage, {})
    if step.method not in known:
        stats: dict[str, Sum] = {}
        for shape in _shapes(plan, step.on.stage):
            stats.update(_measured(plan, step, scalars, shape))
        known[step.method] = stats
    return known[step.method]


def _shapes(plan: p.Plan, stage: Stage) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []  # Not a set: under torch.compile, sizes can't be hashed.
    for i in stage.members:
        shape = plan.forms[i].real_shape
        if stage.vouched and stage.rule.elementwise:  # Any size will do, so spare the memory.
            shape = (2,) * len(shape)
        shapes += [] if shape in shapes else [shape]
    return shapes or [(2, 2)]


def _measured(
    plan: p.Plan, step: p.Reduce, scalars: Mapping[p.Scalar, Tensor], shape: tuple[int, ...]
) -> dict[str, Sum]:
    on, stage = step.on, step.on.stage
    leaf = torch.ones((), dtype=torch.float64, device=plan.device).expand(shape)
    slots = stage.rule.slots(leaf)
    tensors = {name: first if isinstance(first, Tensor) else leaf for name, first in slots.items()}

    def lookup(name: str) -> Any:
        if name in tensors:
            return tensors[name]
        scalar = named(scalars, stage.name, name, step.roles)
        if scalar is not None:
            return leaf.new_ones((), dtype=operand_dtype(scalar, scalars[scalar].dtype, leaf.dtype))
        if name in ("normal", "uniform"):
            return lambda draw=0: leaf
        if name == "path":
            return plan.paths[stage.members[0]] if stage.members else ""
        return leaf if name in on.operands else ABSENT if name in stage.blocks else None

    stats = first = stage.rule.measure(leaf, stage.view(lookup))
    check_statistics(stage, first)
    if step.method == "measure_again":
        tensors.update({name: leaf for name, stat in first.items() if stat.is_along_axes})
        stats = stage.rule.measure_again(leaf, stage.view(lookup))
        check_statistics(stage, stats)
    return {name: without_values(stat) for name, stat in stats.items()}
