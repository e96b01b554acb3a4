"""Brings the state that an earlier release wrote up to date."""

from __future__ import annotations

from typing import Any

import torch

from gradtx.core.rules.base import defines
from gradtx.core.tensors.scales import as_values
from gradtx.core.tensors.storage import SCALE
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.schema import State, expected


def upgraded(route: Route, state: State) -> State:
    """`state` itself if it is up to date, and else a new one, which shares its other tensors."""
    if not isinstance(state, dict):  # `check` says what is wrong with it.
        return state
    changed = {}
    for stage in route.stages:
        old = state.get(stage.name)
        if not isinstance(old, dict):
            continue
        new = stage.rule.upgraded(old)
        if has_exact_slots(stage):
            new = _with_exact_slots(route, stage, new)
        if new is not old:
            changed[stage.name] = new
    return {**state, **changed} if changed else state


def has_exact_slots(stage: Stage) -> bool:
    """Whether `store_state` may leave some of its slots alone. Format 1 rounded them all."""
    return stage.storage is not None and defines(stage.rule, "keeps_exact")


def _with_exact_slots(route: Route, stage: Stage, held: dict[str, Any]) -> dict[str, Any]:
    for name, forms in expected(route, stage).items():
        slots, scales = held.get(name), held.get(name + SCALE, {})
        if not (isinstance(slots, dict) and stage.rule.keeps_exact(name)):
            continue
        decoded = {
            path: as_values(slot, scales.get(path)).to(forms[path][1])
            for path, slot in slots.items()
            if path in forms
            and getattr(slot, "dtype", None) is stage.storage
            and (stage.storage is torch.bfloat16 or path in scales)
        }
        if decoded:
            held = {**held, name: {**slots, **decoded}}
            held.pop(name + SCALE, None)
    return held
