"""An engine that reads its tensors from torch's groups and state, as they are at each step."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from gradtx.adapter.ledger import Store, flat_key
from gradtx.adapter.parameters import Group
from gradtx.engine.binding import Bound
from gradtx.engine.engine import Engine


def _arrangement(groups: Sequence[Group]) -> list[Any]:
    """All that routing takes from the groups, but for the parameters' forms."""
    return [(len(g["params"]), g.get("name"), g.get("param_names")) for g in groups]


class Stepper:
    """It keeps neither parameters nor state, so whatever is dropped from those is freed."""

    def __init__(self, engine: Engine, groups: Sequence[Group]) -> None:
        self.engine = engine
        self._arrangement = [(n, name, copy.copy(names)) for n, name, names in _arrangement(groups)]
        self._columns = [
            (
                flat_key(column.stage.name, column.key),
                None if column.paths is None else column.leaves,
            )
            for column in engine.layout.columns
        ]

    def bind(
        self, groups: Sequence[Group], params: list[Tensor], store: Store, shared: Mapping[str, Any]
    ) -> Bound | None:
        """The tensors for a step, or None if anything has changed that needs another engine."""
        if _arrangement(groups) != self._arrangement:
            return None
        for i in self.engine.route.leaves.dormant:
            if params[i].requires_grad or params[i].grad is not None:
                return None
        entries: list[Any] = list(map(store.get, params))
        state: list[Tensor] = []
        try:
            for key, leaves in self._columns:
                if leaves is None:
                    state.append(shared[key])
                else:
                    own = (
                        entries if len(leaves) == len(entries) else map(entries.__getitem__, leaves)
                    )
                    state += map(itemgetter(key), own)
        except (KeyError, TypeError):
            return None
        return self.engine.bind(params, state)
