"""A chain's hyperparameters are inputs of its programs, so `adam(lr)` may be built at each step."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradtx.core.hyper import Spec
from gradtx.core.record import Record, plain_data
from gradtx.core.rules.base import BaseRule
from gradtx.routing.route import Routable


class HyperInput(float):
    """Stands for one of a chain's numbers. Rules see a number that is not 0."""

    place: int


def _hyperparameter(value: Any, spec: Spec, numbers: list[float | Tensor]) -> Any:
    if type(value) is tuple:
        return tuple([_hyperparameter(part, spec, numbers) for part in value])
    # A rule cannot go by the number itself where a parameter group could replace it.
    if not (isinstance(value, Tensor) or (spec.group and type(value) is float and value != 0)):
        return value
    stand_in = HyperInput(0.5)
    stand_in.place = len(numbers)
    numbers.append(value)
    return stand_in


def _with_inputs(item: Any, numbers: list[float | Tensor]) -> Any:
    if type(item) is tuple:
        return tuple([_with_inputs(part, numbers) for part in item])
    if type(item) is dict:
        return {key: _with_inputs(part, numbers) for key, part in item.items()}
    if not isinstance(item, Record):
        return item
    twin, specs = object.__new__(type(item)), item._specs if isinstance(item, BaseRule) else {}
    for name, field in item._fields.items():
        value = getattr(item, name) if field.compare else None
        if name in specs:
            twin.__dict__[name] = _hyperparameter(value, specs[name], numbers)
        else:
            twin.__dict__[name] = _with_inputs(value, numbers)
    return twin


def without_numbers(tx: Routable) -> tuple[Routable, tuple[float | Tensor, ...]] | None:
    """The chain with a `HyperInput` for each of its numbers, and those. None for a user's code."""
    numbers: list[float | Tensor] = []
    twin = _with_inputs(tx, numbers)
    return None if plain_data(twin) is None else (twin, tuple(numbers))
