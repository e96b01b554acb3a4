"""An engine for an optimizer, and the one check of whether it is still current."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from gradtx.adapter.hyperparameters import GroupHyperparameters, Reading
from gradtx.adapter.parameter_state import ParameterState
from gradtx.adapter.parameters import Group, params_in
from gradtx.adapter.state import Store, flat_key
from gradtx.run.binding import Engine
from gradtx.run.memory import Bound


def _arrangement(groups: Sequence[Group]) -> list[Any]:
    """All that routing takes from the groups, but for the parameters' forms."""
    return [(len(g["params"]), g.get("name"), g.get("param_names")) for g in groups]


class Stepper:
    """It keeps neither parameters nor state, so whatever is dropped from those is freed.

    Args:
        stand_ins: The engine's leaves for the parameters of lazy modules, by index.
        scaled: Its steps come from a `GradScaler`.
    """

    def __init__(
        self,
        engine: Engine,
        groups: Sequence[Group],
        hyperparameters: GroupHyperparameters,
        reading: Reading,
        stand_ins: Mapping[int, Tensor],
        scaled: bool,
    ) -> None:
        self.engine, self.hyperparameters, self.reading = engine, hyperparameters, reading
        self._stand_ins, self._scaled = stand_ins, scaled
        self._trained = engine.stages[0].members
        self._arrangement = [(n, name, copy.copy(names)) for n, name, names in _arrangement(groups)]
        self._columns = [
            (
                flat_key(column.stage.name, column.key),
                None if column.paths is None else column.leaves,
            )
            for column in engine.layout.columns
        ]

    def is_for(self, groups: Sequence[Group]) -> bool:
        """Whether the groups are arranged as they were."""
        return _arrangement(groups) == self._arrangement

    def bind(
        self, groups: Sequence[Group], store: Store, header: Mapping[str, Any], scaled: bool
    ) -> Bound | None:
        """The tensors for a step, or None if anything has changed that needs another engine."""
        if scaled != self._scaled or not self.is_for(groups):
            return None
        params = params_in(groups)
        for i in self.engine.route.leaves.dormant:
            if i in self._stand_ins and nn.parameter.is_lazy(params[i]):
                params[i] = self._stand_ins[i]
            elif params[i].requires_grad or params[i].grad is not None:
                return None
        state = self._tensors(list(map(store.get, params)), header)
        bound = None if state is None else self.engine.bind(params, state)
        return bound if bound is not None and self._takes_numbers(groups, header) else None

    def _tensors(self, entries: list[Any], header: Mapping[str, Any]) -> list[Tensor] | None:
        state: list[Tensor] = []
        try:
            for key, leaves in self._columns:
                if leaves is None:
                    state.append(header[key])
                else:
                    own = (
                        entries if len(leaves) == len(entries) else map(entries.__getitem__, leaves)
                    )
                    state += map(dict.__getitem__, own, repeat(key))
        except (KeyError, TypeError):
            return None
        # Any other dict has been put there since, and may hold new values under torch's names.
        trained = (
            entries if len(entries) == len(self._trained) else [entries[i] for i in self._trained]
        )
        return state if {ParameterState}.issuperset(map(type, trained)) else None

    def _takes_numbers(self, groups: Sequence[Group], header: Mapping[str, Any]) -> bool:
        reading, last = self.hyperparameters.read(groups, header), self.reading
        if reading is not last:
            turned_on = last.off - reading.off
            if reading.overrides != last.overrides or not turned_on.issubset(self.engine.stages):
                return False
            self.reading = reading
        return True
