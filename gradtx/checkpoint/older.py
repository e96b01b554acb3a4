"""Opens the checkpoints and pickles of earlier releases. `state/upgrade.py` converts their slots.

torch's distributed loader fills in the optimizer's own `state_dict()`. So what it hands over has
today's keys and dtypes, whatever the file had, and only the version tells what is real.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import torch

from gradtx.checkpoint import pickles
from gradtx.combine.precision import keep_master_weights
from gradtx.core.secret import ReplacedKey, keys_in
from gradtx.core.tensors.storage import BLOCK, SCALE
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, rule_name
from gradtx.state.schema import State
from gradtx.transforms.moments import WEIGHT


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


class _Released:
    """Stands for a class of an earlier release's machinery. It only holds a pickle's attributes."""


#: The modules that released pickles name and that are gone, each with where its classes are now.
_MOVED = {
    "gradtx.adapter.branch": "gradtx.addons.branch",
    "gradtx.adapter.scheduler": "gradtx.addons.scheduler",
    "gradtx.adapter.wrap": "gradtx.addons.wrap",
    "gradtx.combine.routing": "gradtx.api.routing",
    **{
        f"gradtx.adapter.{name}": None
        for name in ("backward", "driver", "ledger", "origins", "parameters", "runner")
    },
}


class _Gone(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        home = _MOVED[self.__name__]
        if home is None or name == "_InFront":
            return _Released
        return getattr(importlib.import_module(home), name)


sys.modules.update({name: _Gone(name) for name in _MOVED})


def _row_of(origin: Any) -> dict[str, Any]:
    numbers = {}
    for key in {**origin.chains, **origin.given}:
        link = origin.links.get(key)
        numbers[key] = {
            "given": origin.given.get(key),
            "chains": origin.chains.get(key),
            "link": None if link is None else (link._sources, link._stamp),
        }
    return {"is_made": origin.is_made, "numbers": numbers, "shown": {}}


def _data_of(old: Mapping[str, Any], names: Any) -> dict[str, Any]:
    """The data of today's pickles, from the attributes of the machinery."""
    lists = ("aliases", "order", "looked_up", "elsewhere")
    origins = old["origins"]._origins if "origins" in old else []
    return {
        "version": 1,
        "tx": old["tx"],
        "fused": old.get("fused"),
        "master_weights": True,
        "capturable": False,
        "in_backward": old.get("hooks") is not None,
        "names": {name: getattr(names, name) for name in lists if hasattr(names, name)},
        "invented_names": getattr(names, "_invented", ()),
        "groups": list(map(_row_of, origins)),
        "rates_for_scheduler": None,
        "early": old["early"],
        "evaluating": old.get("evaluating", False),
        "defaults": old.get("defaults", {}),
        "lazy": old.get("lazy", 0),
        "header": old.get("_header", {}),
    }


def upgraded_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of an `Optimizer` or a `wrap`, as they would be today."""
    state = dict(state)
    if "_runner" in state:
        old = vars(state.pop("_runner"))
        data = _data_of(old, old["names"]) | {"store": old.get("own_store"), "key": old.get("key")}
    elif "_driver" in state:
        driver = state.pop("_driver")
        old = {**vars(driver.ledger), "fused": driver.fused, "evaluating": driver.evaluating}
        data = _data_of(old | {"defaults": dict(state["defaults"])}, driver.ledger.roster)
    elif "_ledger" in state:
        ledger = state["_ledger"]
        data = _data_of({**vars(ledger), "_header": state["_shared"]}, ledger.roster)
        data |= {"store": state["_store"], "key": state["_key"]}
        state = {"inner": state["inner"]}
    else:
        return state
    if any(isinstance(key, ReplacedKey) for key in keys_in(data["tx"])):
        for defaults in (state.get("defaults", {}), data["defaults"]):
            defaults.pop("seed", None)  # It was the key of the private noise.
    return state | {pickles.KEY: data}
