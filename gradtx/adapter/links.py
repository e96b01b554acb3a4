"""Hyperparameters that were given as tensors, whose owners may change them in place.

A group holds a copy, since schedulers write to what it holds. The copy follows the original.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradtx.adapter.parameters import Group
from gradtx.core.torch_private import version_of


def has_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, (tuple, list)) and any(map(has_tensor, value))
    )


def as_number(value: Any) -> Any:
    """A constant as a group holds it."""
    if isinstance(value, (tuple, list)):
        return tuple(map(as_number, value))
    return value.item() if isinstance(value, Tensor) else value


def _stamp(value: object) -> object:
    """What changes when a tensor does. Reading its value would wait for an accelerator."""
    if isinstance(value, (tuple, list)):
        return [_stamp(part) for part in value]
    if not isinstance(value, Tensor):
        return None
    return value.item() if value.is_cpu or value.is_inference() else version_of(value)


class Link:
    """One key of one group, and the values that it was taken from."""

    def __init__(self, groups: Sequence[Group], n: int, key: str, sources: Sequence[Any]) -> None:
        self._group, self._place, self._key, self._sources = groups[n], n, key, list(sources)
        self._stamp = _stamp(self._sources)

    def follow(self, groups: Sequence[Group]) -> None:
        stamp = _stamp(self._sources)
        if stamp == self._stamp:
            return
        # The groups may have been reordered, or replaced by copies as Lightning does on a resume.
        n = next((n for n, group in enumerate(groups) if group is self._group), self._place)
        first, *others = map(as_number, self._sources)
        if any(other != first for other in others):
            raise ValueError(
                f"parameter group {n} has one {self._key}, but the chain's values for "
                f"its parameters are now {[first, *others]}; split the group"
            )
        for group in groups[n : n + 1]:
            group[self._key] = first
        self._stamp = stamp
