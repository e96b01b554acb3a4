"""Where each group's numbers came from, which the group itself must not say.

A key in a group goes into every checkpoint, and distributed ones refuse keys that they lack.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradtx.adapter.parameters import Group, title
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
    """Values that were given as tensors, whose owners may change them in place.

    A group holds a copy, since schedulers write to what it holds. The copy follows the original.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sources = list(sources)
        self._stamp = _stamp(self._sources)

    def follow(self, group: Group, n: int, key: str) -> None:
        stamp = _stamp(self._sources)
        if stamp == self._stamp:
            return
        first, *others = map(as_number, self._sources)
        if any(other != first for other in others):
            raise ValueError(
                f"{title(group, n)} has one {key}, but the chain's values for its parameters are "
                f"now {[first, *others]}; split the group"
            )
        group[key], self._stamp = first, stamp


@dataclass
class Origin:
    """Of one group."""

    #: gradtx made it, for one of the chain's rates.
    is_made: bool = False
    #: The hyperparameters that it was given.
    given: dict[str, Any] = field(default_factory=dict)
    #: What the chain has for its parameters: one number or schedule, or None for several.
    chains: dict[str, Any] = field(default_factory=dict)
    links: dict[str, Link] = field(default_factory=dict)

    def copy(self) -> Origin:
        return Origin(self.is_made, dict(self.given), dict(self.chains), dict(self.links))


class Origins:
    """Of all groups. It keeps none of them alive."""

    def __init__(self, groups: Sequence[Group] = (), origins: Sequence[Origin] = ()) -> None:
        self._ids, self._origins = list(map(id, groups)), list(origins)
        self.has_links = any(origin.links for origin in origins)

    def of(self, groups: Sequence[Group]) -> list[Origin]:
        """Groups may have been reordered, or replaced by copies as Lightning does on a resume."""
        ids = list(map(id, groups))
        if ids != self._ids:
            known, present = dict(zip(self._ids, self._origins, strict=True)), set(ids)
            replaced = {n: known[key] for n, key in enumerate(self._ids) if key not in present}
            self._origins = [known.get(k) or replaced.get(n) or Origin() for n, k in enumerate(ids)]
            self._ids = ids
        return self._origins

    def follow_links(self, groups: Sequence[Group]) -> None:
        for n, (group, origin) in enumerate(zip(groups, self.of(groups), strict=True)):
            for key, link in origin.links.items():
                link.follow(group, n, key)
