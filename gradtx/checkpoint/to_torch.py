"""The torch.optim optimizer that goes on where a chain is."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.adapter.counterparts import Counterpart, is_ascent, order_flags, stages_by_leaf, twin
from gradtx.adapter.groups.chain import SCHEDULED, users
from gradtx.adapter.groups.shown import without_stand_ins
from gradtx.adapter.groups.table import is_written
from gradtx.adapter.names import HEADER, Group, spans
from gradtx.core.hyper import is_scheduled, is_zero
from gradtx.core.tensors.form import copy_of, from_local, is_sharded
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.schema import State


def _with_counterparts(stages: Sequence[Stage]) -> list[tuple[Stage, Counterpart]]:
    """Those that are exported."""
    found = [(stage, twin(stage)) for stage in stages]
    return [(stage, theirs) for stage, theirs in found if theirs and theirs.name in ("SGD", "Adam")]


def _from_slot(slot: Tensor, param: Tensor) -> Tensor:
    return copy_of(slot if is_sharded(slot) else from_local(slot, param)).to(param.dtype)


def exported(
    route: Route, running: Sequence[Stage], groups: Sequence[Group], state: State, strict: bool
) -> torch.optim.Optimizer:
    """The torch optimizer that goes on where the chain is, over the same parameters."""
    leaves, route_users = route.leaves, users(route)
    by_leaf, decays = stages_by_leaf(route), route_users.get("weight_decay", [])
    dropped = _refuse_others(running, decays)
    for stage in running:
        if stage.role == "rate" and is_scheduled(stage.hypers["lr"]):
            dropped.append(f"the schedule of {stage.name}")
    if dropped and strict:
        raise ValueError(
            f"a torch optimizer would lack {', '.join(dropped)}; to export without, and with the "
            "next rate as a constant, pass strict=False"
        )
    result: list[Group] = []
    for group, span in zip(map(without_stand_ins, groups), spans(groups), strict=True):
        alike: dict[tuple[Stage, ...], list[int]] = {}
        for i in [i for i in span if i not in route.frozen]:
            alike.setdefault(by_leaf[i], []).append(i)
        for stages, members in alike.items():
            values = {"weight_decay": 0.0, "lr": group["lr"], **order_flags(stages, decays)}
            for stage, theirs in _with_counterparts(stages):
                values |= {key: getattr(stage.rule, key) for key in theirs.options}
            for key, stage in [(k, s) for k, ss in route_users.items() for s in ss if s in stages]:
                own = None if key != "lr" and is_written(group, key) else group.get(key)
                values[key] = stage.given(key, members[0]) if own is None else own
                if is_scheduled(values[key]):
                    raise ValueError(f"torch.optim cannot follow {stage.name}'s schedule of {key}")
            names = (
                {"param_names": [leaves.paths[i] for i in members]}
                if "param_names" in group
                else {}
            )
            extra = {k: v for k, v in group.items() if k not in (HEADER, SCHEDULED, *route_users)}
            result.append(
                {**extra, **values, **names, "params": [leaves.tensors[i] for i in members]}
            )

    classes = {theirs.name for stage, theirs in _with_counterparts(route.stages) if stage.members}
    if len(classes) > 1:
        raise ValueError(f"the chain mixes {sorted(classes)}; torch.optim needs two optimizers")
    name = classes.pop() if classes else "SGD"
    decoupled = {g.get("decoupled_weight_decay") for g in result} - {None}
    if name != "Adam" and any(
        g.get("decoupled_weight_decay") and not is_zero(g["weight_decay"]) for g in result
    ):
        raise ValueError(f"torch.optim.{name} has no decay after its momentum")
    opt = getattr(torch.optim, "AdamW" if name == "Adam" and decoupled == {True} else name)(result)
    for i, (path, param) in enumerate(zip(leaves.paths, leaves.tensors, strict=True)):
        for stage, counterpart in _with_counterparts(by_leaf[i]):
            held = state.get(stage.name, {})
            if held.get("count", {}).get(path, 0) > 0:
                slots = [(k, theirs) for k, theirs in counterpart.entries.items() if k in held]
                opt.state[param] = {theirs: _from_slot(held[k][path], param) for k, theirs in slots}
                if name != "SGD":
                    opt.state[param]["step"] = held["count"][path].to("cpu", torch.float32)
    return opt


def _refuse_others(running: Sequence[Stage], decays: Sequence[Stage]) -> list[str]:
    """The stages that an export would drop. Raises for any that is the optimizer itself."""
    dropped: list[str] = []
    seen: set[int] = set()
    for stage in [stage for stage in running if not stage.hidden]:
        theirs = _with_counterparts([stage])
        repeated = theirs and not seen.isdisjoint(stage.members)
        if theirs:
            seen.update(stage.members)
        ordinary = stage.role == "rate" or (stage in decays and stage.role == "penalty")
        if stage.role == "neutral" and stage.watches:
            continue
        if not ordinary and (stage.opens or stage.role in ("clip", "penalty", "neutral")):
            dropped.append(stage.name)
        elif repeated or stage.storage or not (theirs or ordinary or is_ascent(stage)):
            raise ValueError(
                f"{stage.name} has no counterpart in torch.optim's SGD, Adam or AdamW, so this "
                "chain cannot be exported; its state_dict() holds plain tensors"
            )
    return dropped
