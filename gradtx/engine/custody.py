"""Takes over the tensors of a state, so that each can be overwritten without harming another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.form import bare, copy_of, is_blank, is_sharded
from gradtx.core.route import Route, Stage, key_of
from gradtx.core.state import State
from gradtx.engine.layout import is_dense, rehome, window


def entries(state: State) -> Iterator[tuple[dict[str, Any], str]]:
    """Each tensor of a state, as the dict that holds it and its key there."""
    for held in state.values():
        for key, entry in held.items():
            yield from (
                [(entry, path) for path in entry] if isinstance(entry, dict) else [(held, key)]
            )


def address(tensor: Tensor) -> Any:
    """What two tensors have in common if writing one would change the other's first element."""
    local = bare(tensor)
    return (local.data_ptr() if local.numel() else 0) or ("no memory", id(tensor))


def separate(route: Route, stages: list[Stage], state: State) -> None:
    """Replace the state tensors that repeat, alias a parameter, or cannot be written."""
    seen = [address(param) for param in route.leaves.tensors]
    route.leaves.refuse_repeats(seen)
    taken = set(seen)
    for holder, key in entries(state):
        tensor = holder[key]
        if address(tensor) in taken or tensor.is_inference():
            holder[key] = copy_of(tensor)
        taken.add(address(holder[key]))
    whole = {s.name: state[s.name] for s in stages if s.name in state and not s.rule.elementwise}
    for holder, key in entries(whole):
        if not is_sharded(holder[key]) and (is_blank(holder[key]) or not is_dense(holder[key])):
            holder[key] = holder[key].detach().clone(memory_format=torch.contiguous_format)


def hold_scalars(route: Route, stages: list[Stage], state: State) -> sc.Scalars:
    """Move each tally and shared value into one vector, of which the state's entries are views."""
    vectors = {}
    for stage in stages:
        held = state.get(stage.name, {})
        for name in [*stage.tallies, *stage.shared]:
            vector = sc.gather(route, stage, held, name).detach().clone().contiguous()
            vectors[stage.name, sc.held(name)] = vector
            if name in stage.tallies:
                places = [(i, held[name][route.leaves.paths[i]]) for i in stage.members]
            else:
                places = list(enumerate(held[key_of(name, group)] for group in stage.labels))
            for n, tensor in places:
                rehome(tensor, window(vector, n, tensor.shape))
    return vectors
