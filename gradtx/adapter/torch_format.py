"""Moving a run between a chain and the torch.optim optimizer that it matches."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.adapter.checkpoint import Match
from gradtx.adapter.ledger import COUNTER, flat_key
from gradtx.adapter.parameters import Group
from gradtx.adapter.settings import spans, users
from gradtx.core.form import copy_of, from_local, is_sharded
from gradtx.core.hyper import is_scheduled, is_zero
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage, key_of
from gradtx.plan.state import State
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.adam_variants import scale_by_sparse_adam
from gradtx.transforms.momentum import trace

# Keys of torch's groups that choose an implementation, and those that a chain has as structure.
_MODES = ("foreach", "fused", "capturable", "differentiable")
_FLAGS = ("maximize", "amsgrad", "nesterov", "decoupled_weight_decay")


class _Counterpart(NamedTuple):
    """A class of torch.optim whose checkpoints hold a rule's slots."""

    name: str
    #: The rule's fields that are keys of its groups too.
    flags: tuple[str, ...]
    #: Its name for each slot.
    slots: Mapping[str, str]


_SGD = _Counterpart("SGD", ("nesterov",), {"buffer": "momentum_buffer"})
_ADAM = _Counterpart(
    "Adam", ("amsgrad",), {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
)


def _counterpart(stage: Stage) -> _Counterpart | None:
    rule = stage.rule
    if isinstance(rule, scale_by_adam) and not isinstance(rule, scale_by_sparse_adam):
        plain = is_zero(rule.eps_root) and not (rule.nesterov or rule.max_after_correction)
        return _ADAM if plain else None
    return _SGD if isinstance(rule, trace) else None


def _with_counterparts(stages: Sequence[Stage]) -> list[tuple[Stage, _Counterpart]]:
    return [(stage, theirs) for stage in stages if (theirs := _counterpart(stage))]


def _stages_by_leaf(route: Route) -> list[tuple[Stage, ...]]:
    stages: list[list[Stage]] = [[] for _ in route.leaves.paths]
    for stage in route.stages[1:]:
        for i in stage.chosen:
            stages[i].append(stage)
    return [tuple(found) for found in stages]


def _is_ascent(stage: Stage) -> bool:
    return stage.role == "flip" and list(stage.hypers.values()) == [-1]


def _flags(stages: Sequence[Stage], decays: Sequence[Stage]) -> dict[str, bool]:
    """What a leaf's stages amount to, in the words of torch's groups."""
    flags = {"maximize": sum(map(_is_ascent, stages)) % 2 == 1}
    for stage, theirs in _with_counterparts(stages):
        flags |= {key: getattr(stage.rule, key) for key in theirs.flags}
        for decay in [decay for decay in decays if decay in stages]:
            flags["decoupled_weight_decay"] = decay.index > stage.index
    return flags


def _differences(
    group: Group, stages: Sequence[Stage], route_users: Mapping[str, Any]
) -> list[str]:
    """How a torch group's maths differ from a leaf's stages."""
    flags, found = _flags(stages, route_users.get("weight_decay", ())), []
    for key in _FLAGS:
        if key == "decoupled_weight_decay" and not (key in flags and group.get("weight_decay")):
            continue
        if key in group and bool(group[key]) != flags.get(key, False):
            found.append(f"{key} was {group[key]}, but the chain has {flags.get(key, False)}")
    for key in ("betas", "momentum", "weight_decay"):
        if group.get(key) and key not in route_users:
            found.append(f"{key} was {group[key]}, but the chain has no stage for it")
    for stage in [stage for stage in stages if stage.has_slots and not stage.idle]:
        theirs = _counterpart(stage)
        keys = [key for key in stage.rule._fields if stage in route_users.get(key, ())]
        if theirs is None or not all(key in group for key in (*keys, *theirs.flags)):
            found.append(f"the optimizer that was saved has no counterpart of {stage.name}")
    return found


def imported(
    match: Match, route: Route, groups: list[Group]
) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """A torch checkpoint's shared and per-leaf state in gradtx's layout. Also cleans `groups`."""
    by_leaf, route_users = _stages_by_leaf(route), users(route)
    theirs = match.saved["param_groups"]
    cases = {(match.group_of[key], by_leaf[i]): i for i, key in match.ids.items()}
    moving = [case for case, i in cases.items() if i not in route.frozen]
    found = [d for n, stages in moving for d in _differences(theirs[n], stages, route_users)]
    match.report.mismatched += dict.fromkeys(found)
    for group in groups:
        for key in (*_MODES, *_FLAGS):
            group.pop(key, None)

    entries: dict[int, dict[str, Any]] = {}
    for i, saved in match.entries().items():
        left = {key: value for key, value in saved.items() if value is not None}
        if not left:
            continue
        # SGD keeps no count. All that its momentum needs to know is that it has started.
        count = torch.tensor(int(left.pop("step", 1)))
        entries[i] = {flat_key(COUNTER, "count"): count}
        for stage, counterpart in _with_counterparts(by_leaf[i]):
            slots = {k: left.pop(name) for k, name in counterpart.slots.items() if name in left}
            slots = {name: _as_slot(tensor) for name, tensor in slots.items()}
            slots |= {"count": count} if slots and stage.rule.counts else {}
            entries[i] |= {flat_key(stage.name, name): tensor for name, tensor in slots.items()}
        entries[i] |= left

    header = match.ledger.header(route, {})
    steps = [int(saved["step"]) for saved in match.entries().values() if "step" in saved]
    latest = max(steps, default=0)
    for stage in [stage for stage in route.running(()) if stage.clocked]:
        for label in stage.labels:
            header[flat_key(stage.name, key_of("step", label))] = torch.tensor(latest)
        if entries and not steps and is_scheduled(tuple(stage.hypers.values())):
            warnings.warn(
                f"the checkpoint has no step count, so {stage.name} starts at step 0", stacklevel=3
            )
    return header, entries


def _as_slot(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _from_slot(slot: Tensor, param: Tensor) -> Tensor:
    return copy_of(slot if is_sharded(slot) else from_local(slot, param)).to(param.dtype)


def exported(
    route: Route, running: Sequence[Stage], groups: Sequence[Group], state: State
) -> torch.optim.Optimizer:
    """The torch optimizer that goes on where the chain is, over the same parameters."""
    leaves, route_users = route.leaves, users(route)
    by_leaf, decays = _stages_by_leaf(route), route_users.get("weight_decay", [])
    dropped = _refuse_others(running, decays)
    if dropped:
        warnings.warn(
            f"torch.optim has no {', '.join(dropped)}; the export leaves it out", stacklevel=3
        )
    result: list[Group] = []
    for group, span in zip(groups, spans(groups), strict=True):
        alike: dict[tuple[Stage, ...], list[int]] = {}
        for i in [i for i in span if i not in route.frozen]:
            alike.setdefault(by_leaf[i], []).append(i)
        for stages, members in alike.items():
            values = {"weight_decay": 0.0, "lr": group["lr"], **_flags(stages, decays)}
            for key, stage in [(k, s) for k, ss in route_users.items() for s in ss if s in stages]:
                own = group.get(key)
                values[key] = stage.given(key, members[0]) if own is None else own
                if is_scheduled(values[key]):
                    raise ValueError(f"torch.optim cannot follow {stage.name}'s schedule of {key}")
            names = (
                {"param_names": [leaves.paths[i] for i in members]}
                if "param_names" in group
                else {}
            )
            extra = {k: v for k, v in group.items() if k not in ("gradtx", *route_users)}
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
                slots = [(k, theirs) for k, theirs in counterpart.slots.items() if k in held]
                opt.state[param] = {theirs: _from_slot(held[k][path], param) for k, theirs in slots}
                if name != "SGD":
                    opt.state[param]["step"] = held["count"][path].to("cpu", torch.float32)
    return opt


def _refuse_others(running: Sequence[Stage], decays: Sequence[Stage]) -> list[str]:
    """The stages that an export can do without. Raises for any that is the optimizer itself."""
    dropped, seen = [], set()  # type: ignore[var-annotated]
    for stage in running[1:]:
        theirs = _counterpart(stage)
        repeated = theirs and not seen.isdisjoint(stage.members)
        seen.update(stage.members if theirs else ())
        ordinary = stage.role == "rate" or (stage in decays and stage.role == "penalty")
        if not ordinary and (stage.opens or stage.role in ("clip", "penalty", "neutral")):
            dropped.append(stage.name)
        elif repeated or stage.storage or not (theirs or ordinary or _is_ascent(stage)):
            raise ValueError(
                f"{stage.name} has no counterpart in torch.optim's SGD, Adam or AdamW, so this "
                "chain cannot be exported; its state_dict() holds plain tensors"
            )
    return dropped
