"""Which device each tensor of a state belongs on. The state follows a model that moves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradtx.core.tensors.device import scalar_device
from gradtx.core.trees.leaves import Leaves
from gradtx.routing.stage import Stage
from gradtx.state.schema import State, copy_containers


def device_for(
    leaves: Leaves, stage: Stage, key: str, leaf: int | None, dtype: torch.dtype
) -> torch.device:
    """Where an entry of a stage's state belongs: one leaf's, or with None the whole stage's."""
    if stage.is_scalar(key, per_leaf=leaf is not None) or not stage.members:
        return leaves.device
    device = leaves.forms[stage.members[0] if leaf is None else leaf].device
    return scalar_device(device) if dtype is torch.float64 else device


class Misplaced(NamedTuple):
    """A tensor of a state that is not where it belongs."""

    stage: str
    key: str
    path: str | None
    device: torch.device

    def place_in(self, state: State) -> tuple[dict[str, Any], str]:
        """The dict that has the tensor, and its key there."""
        held = state[self.stage]
        return (held, self.key) if self.path is None else (held[self.key], self.path)


def _moves(leaves: Leaves, stage: Stage, held: dict[str, Any]) -> Iterator[Misplaced]:
    leaves_moved = False
    for key, entry in [item for item in held.items() if isinstance(item[1], dict)]:
        tally = key in stage.tallies
        for i in stage.members:
            tensor = entry.get(leaves.paths[i])
            usual = leaves.device if tally else leaves.forms[i].device
            if tensor is not None and tensor.device != usual:
                device = device_for(leaves, stage, key, i, tensor.dtype)
                if tensor.device != device:
                    leaves_moved = leaves_moved or not tally
                    yield Misplaced(stage.name, key, leaves.paths[i], device)
    for key, tensor in [item for item in held.items() if not isinstance(item[1], dict)]:
        device = device_for(leaves, stage, key, None, tensor.dtype)
        if tensor.device == device:
            continue
        chosen = tensor.is_cpu or any(
            tensor.device == leaves.forms[i].device for i in stage.members
        )
        if leaves_moved or not (stage.tree_rule and stage.tree_rule.places_state and chosen):
            yield Misplaced(stage.name, key, None, device)


def moves(leaves: Leaves, stages: Sequence[Stage], state: State) -> list[Misplaced]:
    """The tensors of a checked state that must move. A step itself moves scalars from the CPU."""
    found = []
    for stage in stages:
        for move in _moves(leaves, stage, state.get(stage.name, {})):
            home, key = move.place_in(state)
            if not (stage.is_scalar(move.key, move.path is not None) and home[key].is_cpu):
                found.append(move)
    return found


def placed(leaves: Leaves, stages: Sequence[Stage], state: State) -> State:
    """A checked state with every tensor where it belongs. `state` itself does not change."""
    needed = [] if torch.compiler.is_compiling() else moves(leaves, stages, state)
    state = copy_containers(state) if needed else state
    for move in needed:
        home, key = move.place_in(state)
        home[key] = home[key].to(move.device)
    return state
