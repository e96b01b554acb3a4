"""A binding for an optimizer, and the one check of whether it is still current."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from gradtx.adapter.hyperparameters import GroupHyperparameters, Reading
from gradtx.adapter.parameter_state import ParameterState
from gradtx.adapter.parameters import Group, params_in
from gradtx.adapter.state import Store, flat_key
from gradtx.run.binding import Binding
from gradtx.run.step_table import Bound


def _arrangement(groups: Sequence[Group]) -> list[Any]:
    """All that routing takes from the groups, but for the parameters' forms."""
    return [(len(g["params"]), g.get("name"), g.get("param_names")) for g in groups]


class Stepper:
    """It keeps neither parameters nor state, so whatever is dropped from those is freed.

    Args:
        stand_ins: The binding's leaves for the parameters of lazy modules, by index.
        scaled: Its steps come from a `GradScaler`.
    """

    def __init__(
        self,
        binding: Binding,
        groups: Sequence[Group],
        hyperparameters: GroupHyperparameters,
        reading: Reading,
        stand_ins: Mapping[int, Tensor],
        scaled: bool,
    ) -> None:
        self.binding, self.hyperparameters, self.reading = binding, hyperparameters, reading
        self._stand_ins, self._scaled = stand_ins, scaled
        self._trained = binding.stages[0].members
        self._arrangement = [(n, name, copy.copy(names)) for n, name, names in _arrangement(groups)]
        self._columns = [
            (
                flat_key(column.stage.name, column.key),
                None if column.paths is None else column.leaves,
            )
            for column in binding.layout.columns
        ]

    def is_for(self, groups: Sequence[Group]) -> bool:
        """Whether the groups are arranged as they were."""
        return _arrangement(groups) == self._arrangement

    def bind(
        self,
        groups: Sequence[Group],
        store: Store,
        header: dict[str, Any],
        scaled: bool,
        inputs: Mapping[str, Any],
    ) -> Bound | None:
        """The tensors for a step, or None if anything has changed that needs another binding."""
        if scaled != self._scaled or not self.is_for(groups):
            return None
        params = params_in(groups)
        for i in self.binding.route.leaves.dormant:
            if i in self._stand_ins and nn.parameter.is_lazy(params[i]):
                params[i] = self._stand_ins[i]
            elif params[i].requires_grad or params[i].grad is not None:
                return None
        state = self._tensors(list(map(store.get, params)), header)
        if state is None or not self._takes_numbers(groups, header):
            return None
        return self.binding.bind(params, state, inputs, partial(self.put, params, store, header))

    def put(
        self,
        params: Sequence[Tensor],
        store: Store,
        header: dict[str, Any],
        place: int,
        tensor: Tensor,
    ) -> None:
        """Replace the tensor that the optimizer has at a place of the flat state."""
        column, n = self.binding.layout.key_at(place)
        home = header if column.paths is None else store[params[column.leaves[n]]]
        dict.__setitem__(home, flat_key(column.stage.name, column.key), tensor)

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
            if reading.overrides != last.overrides or not turned_on.issubset(self.binding.stages):
                return False
            self.reading = reading
        return True
