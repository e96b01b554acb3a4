"""Chooses what must precede each step, when other code hands out the parameters or gradients."""

from __future__ import annotations

from typing import TypeAlias

from gradtx.adapter.names import ParameterNames
from gradtx.core.tensors.form import is_sharded
from gradtx.parts.flat_rounds import FlatRounds
from gradtx.parts.no_sync import SyncCheck, accumulator_in
from gradtx.ranks.collectives import world_size
from gradtx.routing.route import Route

StepGuard: TypeAlias = "FlatRounds | SyncCheck"


def guard_for(route: Route, names: ParameterNames, old: StepGuard | None) -> StepGuard | None:
    """The guard that a route's steps need, if any. That is `old` if it still serves."""
    if names.flattened:
        return old if isinstance(old, FlatRounds) else FlatRounds()
    stage = accumulator_in(route.stages)
    if stage is None or world_size() == 1:
        return None
    params = [param for param in route.leaves.tensors if not is_sharded(param)]
    if isinstance(old, SyncCheck):
        old.attach(params)
        return old
    return SyncCheck(stage.name, params)
