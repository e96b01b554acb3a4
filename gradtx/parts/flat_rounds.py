"""Makes one step of the calls in which DeepSpeed steps its flat buffers, one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradtx.adapter.names import Group, params_in


class FlatRounds:
    """A round has one call of `step` for each buffer, and ends when a buffer comes again.

    Each call moves on the state that belongs to no parameter, such as a schedule's position. So
    each starts from the values that the round began with. All end on the same ones, since a chain
    that is allowed on flat buffers takes no statistics.
    """

    def __init__(self) -> None:
        self._stepped: set[int] = set()
        self._shared: dict[str, Tensor] = {}

    def before_step(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        buffers = set(map(id, params_in(groups)))
        if self._stepped and self._stepped.isdisjoint(buffers):
            for key, value in self._shared.items():
                header[key].copy_(value)
            self._stepped |= buffers
        else:
            self._shared = {k: v.clone() for k, v in header.items() if isinstance(v, Tensor)}
            self._stepped = buffers
