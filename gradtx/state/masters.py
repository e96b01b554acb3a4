"""Reading and setting a leaf's master between steps, by the rule that keeps it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.core.rules.maths import finite_part
from gradtx.core.tensors.form import from_local, sharded_like, to_local, unwrapped, working
from gradtx.routing.stage import Stage
from gradtx.state.slots import initial_slots


def _names(
    stage: Stage, path: str, param: Tensor, slots: Mapping[str, Tensor]
) -> dict[str, object]:
    local = {name: to_local(slot) for name, slot in slots.items()}
    stored = unwrapped(to_local(param))
    return {"path": path, "param": working(stored), "stored_param": stored, **local}


def master_of(stage: Stage, path: str, param: Tensor, slots: Mapping[str, Tensor]) -> Tensor:
    """The master that a stage's slots make of a parameter, sharded as that is."""
    x = stage.view(_names(stage, path, param, slots).get)
    return from_local(stage.rule.master_param(x), param)


def slots_for_master(
    stage: Stage, i: int, path: str, param: Tensor, master: Tensor
) -> dict[str, Tensor]:
    """The slots that make `master` of `param`, which is its rounded value."""
    firsts = initial_slots(stage, i, param)
    rest = finite_part(working(master) - working(param))
    changed = stage.rule.apply(rest, stage.view(_names(stage, path, param, firsts).get))[1]
    return firsts | {
        name: sharded_like(torch.empty_like(to_local(firsts[name])).copy_(value), firsts[name])
        for name, value in changed.items()
    }
