"""The checkpoint's format versions, and what a load makes of entries that a file cannot have had.

torch's distributed loader fills in the optimizer's own `state_dict()`. So what it hands over has
today's keys and dtypes, whatever the file had, and only the version tells what is real.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from gradtx.adapter.masters import is_default_master
from gradtx.combine.precision import keep_master_weights
from gradtx.core.tensors.storage import BLOCK, SCALE
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, rule_name
from gradtx.state.schema import State
from gradtx.state.upgrade import has_exact_slots
from gradtx.transforms.moments import WEIGHT

VERSIONS = (1, 2)


def version_for(route: Route) -> int:
    """The oldest format that has all of a chain's state."""

    def find() -> int:
        return 2 if any(map(_needs_version_2, route.stages)) else 1

    return route.derived("format version", find)


def _needs_version_2(stage: Stage) -> bool:
    follows_weight = any(name.endswith(WEIGHT) for name in (*stage.tallies, *stage.shared))
    return follows_weight or is_default_master(stage) or has_exact_slots(stage)


def default_masters_among(stages: Collection[str], chain: Collection[str]) -> set[str]:
    """Those of some stages' names that are of masters, and not of the user's saved `chain`."""
    rule = keep_master_weights.__name__
    return {name for name in stages if rule_name(name) == rule and name not in chain}


def as_saved(route: Route, state: State, version: int, masters: Collection[str]) -> State:
    """A loaded state without what its format lacks, or the default `masters` that none needs."""
    paths = route.leaves.paths
    mastered = {paths[i] for stage in route.stages if stage.keeps_master for i in stage.members}
    found = {}
    for name, held in state.items():
        if name in masters:
            held = _only_for(held, () if version == 1 else mastered)
        elif version == 1:
            held = {key: entry for key, entry in held.items() if not key.endswith(WEIGHT)}
        found[name] = held
    if version == 1:
        for stage in route.stages:
            if stage.storage is torch.int8 and stage.name in found:
                found[stage.name] = _with_levels(stage, found[stage.name])
    return found


def _only_for(held: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    return {key: {p: t for p, t in slots.items() if p in paths} for key, slots in held.items()}


def _with_levels(stage: Stage, held: dict[str, Any]) -> dict[str, Any]:
    """With int8 levels for the slots that are now exact, which the loader has cast to floats."""
    slots = [key for key in held if isinstance(held[key], dict) and key not in stage.tallies]
    in_bfloat16 = any(t.dtype is torch.bfloat16 for name in slots for t in held[name].values())
    if in_bfloat16 or not any(key.startswith("storage_seed") for key in held):
        return held  # It is from a chain with other storage.
    exact = [name for name in slots if not name.endswith(SCALE) and stage.rule.keeps_exact(name)]
    bare = [f"{stage.name}/{name}" for name in exact if name + SCALE not in held]
    if bare:
        raise ValueError(
            f"the checkpoint has {bare} in int8, but they are now kept in float32, so torch's "
            "distributed loader has left their scales out. Load again, after giving it room for "
            f"each: entry[key + {SCALE!r}] = torch.zeros(math.ceil(entry[key].numel() / {BLOCK})), "
            "for every entry of opt.state that has the key"
        )
    levels = {name: {p: t.to(torch.int8) for p, t in held[name].items()} for name in exact}
    return {**held, **levels}
