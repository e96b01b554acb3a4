"""Chains that differ only in some numbers share one template, and so its plans and kernels.

So `adam(lr)` may be built anew for each step, with another number or tensor.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.hyper import Spec
from gradtx.core.record import Record, plain_data
from gradtx.core.rules.base import BaseRule
from gradtx.routing.route import Routable
from gradtx.routing.stage import Stage
from gradtx.step.plan import Override


class _Blank(float):
    """Stands in a template for one of its chain's values. Rules see a number that is not 0."""

    place: int


class Template(NamedTuple):
    tx: Routable
    #: It is equal for chains with equal templates.
    key: Hashable
    #: What the chain has for each blank.
    values: tuple[float | Tensor, ...]


def _hyperparameter(value: Any, spec: Spec, values: list[float | Tensor]) -> Any:
    if type(value) is tuple:
        return tuple([_hyperparameter(part, spec, values) for part in value])
    # A rule cannot go by the number itself where a parameter group could replace it.
    if not (isinstance(value, Tensor) or (spec.group and type(value) is float and value != 0)):
        return value
    blank = _Blank(0.5)
    blank.place = len(values)
    values.append(value)
    return blank


def _blanked(item: Any, values: list[float | Tensor]) -> Any:
    if type(item) is tuple:
        return tuple([_blanked(part, values) for part in item])
    if type(item) is dict:
        return {key: _blanked(part, values) for key, part in item.items()}
    if not isinstance(item, Record):
        return item
    twin, specs = object.__new__(type(item)), item._specs if isinstance(item, BaseRule) else {}
    for name, field in item._fields.items():
        value = getattr(item, name) if field.compare else None
        spec = specs.get(name)
        twin.__dict__[name] = (
            _hyperparameter(value, spec, values) if spec else _blanked(value, values)
        )
    return twin


def template_of(tx: Routable) -> Template | None:
    """None unless the chain is plain data but for its blanks."""
    values: list[float | Tensor] = []
    twin = _blanked(tx, values)
    key = plain_data(twin)
    return None if key is None else Template(twin, key, tuple(values))


def blanks_of(stages: Sequence[Stage]) -> dict[Override, int]:
    """Each blank hyperparameter of a template's stages, with its place among the values."""
    return {
        Override(stage.name, name, (0,) * len(stage.members)): value.place
        for stage in stages
        for name, value in stage.hypers.items()
        if isinstance(value, _Blank)
    }
