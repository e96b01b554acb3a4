"""The state of torch.optim's optimizers, in gradtx's layout."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.adapter.counterparts import (
    TORCH_NAMES,
    class_of,
    counterpart,
    order_flags,
    stages_by_leaf,
    twin,
)
from gradtx.adapter.groups.chain import as_number, users
from gradtx.adapter.names import Group
from gradtx.adapter.parameter_state import STEP, as_count, as_slot
from gradtx.adapter.state import Entry, flat_key
from gradtx.checkpoint.pairing import Paired
from gradtx.core.hyper import as_scalar, is_scheduled, value_at
from gradtx.core.record import same
from gradtx.core.tensors.device import CPU
from gradtx.core.tensors.form import from_local, to_local
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, key_of
from gradtx.schedules.plateau import reduce_on_plateau
from gradtx.state.carry import Differences
from gradtx.state.moved import moved_embeddings
from gradtx.transforms.scaling import scale

# Keys of torch's groups that choose an implementation, and those that a chain has as structure.
_DROPPED = {"foreach", "fused", "capturable", "differentiable"}
_DROPPED |= {"maximize", "amsgrad", "nesterov", "centered", "decoupled_weight_decay"}


class Imported(NamedTuple):
    """As a checkpoint of gradtx would have it."""

    paired: Paired
    header: dict[str, Any]


def _serving(stages: Sequence[Stage], group: Group) -> list[Stage]:
    """Those of a leaf's stages whose state the optimizer with this group holds."""
    name = class_of(group)
    wanted = (name, "SGD") if name == "RMSprop" else (name,)
    return [stage for stage in stages if (theirs := twin(stage)) and theirs.name in wanted]


def _differences(route: Route, group: Group, stages: Sequence[Stage], lenient: bool) -> list[str]:
    """How a torch group's maths differ from a leaf's stages."""
    name, serving = class_of(group), _serving(stages, group)
    ours: dict[str, Any] = order_flags(stages, users(route).get("weight_decay", ()))
    if not group.get("weight_decay"):
        ours.pop("decoupled_weight_decay", None)
    for stage in serving:
        theirs = twin(stage)
        ours |= {key: getattr(stage.rule, key) for key in (theirs.options if theirs else ())}
    said = {"nesterov": False, "decoupled_weight_decay": name in ("Adafactor", "Muon")}
    if name == "Adam":  # Older checkpoints of Adam and AdamW look alike.
        del said["decoupled_weight_decay"]
    said |= group
    found = [
        f"{key} was {said[key]}, but the chain has {value}"
        for key, value in ours.items()
        if key in said and not same(as_number(said[key]), as_number(value))
    ]
    for key in ("betas", "momentum", "weight_decay"):
        if group.get(key) and key not in users(route):
            found.append(f"{key} was {group[key]}, but the chain has no stage for it")
    for stage in [stage for stage in stages if stage not in serving and not stage.idle]:
        if counterpart(stage) or (stage.has_slots and not lenient):
            found.append(f"the optimizer that was saved has no counterpart of {stage.name}")
    if lenient and not any(stage.role == "rate" for stage in stages):
        found.append(f"lr was {group.get('lr')}, but the chain has no stage for it")
    if name not in (None, "SGD") and not serving:
        found.append(f"the chain has no counterpart of torch.optim.{name}")
    return found


def _ratio(stages: Sequence[Stage], serving: Sequence[Stage]) -> float:
    """What a branch of the chain multiplies the rate by, as `muon` does for its AdamW leaves."""
    after = [s for s in stages if serving and s.branch and s.index > serving[-1].index]
    factors = [s.rule.step_size for s in after if isinstance(s.rule, scale)]
    return math.prod([f for f in factors if isinstance(f, (int, float)) and f > 0])


def _widened(value: Any) -> Any:
    value = as_slot(value)
    if not isinstance(value, Tensor):  # Older checkpoints have some plain numbers.
        return torch.tensor(value, dtype=torch.float64, device=CPU)
    return value.to(torch.promote_types(value.dtype, torch.float32))


def _entry(saved: Entry, serving: Sequence[Stage], step: int | None) -> Entry:
    """One leaf's state under gradtx's keys. What has no place keeps its name."""
    left = {key: value for key, value in saved.items() if value is not None}
    # SGD keeps no count. All that its momentum needs to know is that it has started.
    count = as_count(left.pop(STEP, step or 1)).cpu()
    if not count:  # Adagrad makes its state before the first step.
        return {key: value for key, value in left.items() if key not in TORCH_NAMES}
    entry: Entry = {}
    for stage, names in [(stage, theirs.entries) for stage in serving if (theirs := twin(stage))]:
        own = {ours: _widened(left.pop(name)) for ours, name in names.items() if name in left}
        if own and stage.rule.counts:
            own["count"] = count
        entry |= {flat_key(stage.name, name): tensor for name, tensor in own.items()}
        if "eta" in own:
            left.pop("mu", None)  # ASGD's follows from the count.
    return ({STEP: count} if entry or STEP in saved else {}) | entry | left


def _history(route: Route, stage: Stage, members: list[int], saved: Entry) -> dict[int, Entry]:
    """L-BFGS keeps the state of all its parameters, flat, under the first."""
    params = [route.leaves.tensors[i].detach() for i in members]

    def divided(flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split([to_local(p).numel() for p in params]), params, strict=True)
        return [from_local(_widened(part).view(to_local(p).shape), p) for part, p in parts]

    size, zeros = stage.rule.memory_size, torch.zeros_like(saved["d"])  # type: ignore[attr-defined]
    rows = {
        name: [divided(flat) for flat in ([zeros] * size + saved[key])[-size:]]
        for name, key in (("s", "old_stps"), ("y", "old_dirs"))
    }
    steps, grads = divided(saved["d"] * saved["t"]), divided(saved["prev_flat_grad"])
    count, entries = as_count(saved["n_iter"]), {}
    for k, i in enumerate(members):
        own = {"seen": count, "last_param": params[k] - steps[k], "last_grad": grads[k]}
        own |= {name: torch.stack([row[k] for row in found]) for name, found in rows.items()}
        entries[i] = {STEP: count} | {flat_key(stage.name, name): t for name, t in own.items()}
    return entries


def _set_clocks(
    route: Route, paired: Paired, header: dict[str, Any], step: int | None, report: Differences
) -> None:
    """Put the chain's schedules where the run is."""
    is_uncounted = any(class_of(group) == "SGD" for group in paired.groups.values())
    for stage in [stage for stage in route.running(()) if stage.clocked]:
        if step is None and is_uncounted and is_scheduled(tuple(stage.hypers.values())):
            report.mismatched.append(
                f"torch.optim.SGD keeps no step count, so the schedule of {stage.name} would start "
                "again; pass it as in opt.from_torch(old, step=...)"
            )
        for label in stage.labels:
            header[flat_key(stage.name, key_of("step", label))] = torch.tensor(step or 0)
    for i, stage in [(i, stage) for i, stage in route.rates.items() if i in paired.groups]:
        rate, saved = stage.given("lr", i), paired.groups[i].get("lr")
        if isinstance(rate, reduce_on_plateau) and saved is not None:  # Keep its cuts so far.
            uncut = float(value_at(rate.lr, as_scalar(step or 0, CPU)))
            key = key_of("lr_scale", stage.labels[stage.label_of.get(i, 0)])
            header[flat_key(stage.name, key)] = as_scalar(float(saved) / uncut if uncut else 1, CPU)


def _groups(route: Route, paired: Paired, report: Differences, lenient: bool) -> dict[int, Group]:
    """Each leaf's group, with the numbers that the chain needs to step as torch did."""
    by_leaf, groups = stages_by_leaf(route), {}
    known: dict[tuple[int, tuple[Stage, ...]], Group] = {}
    for i, group in [(i, group) for i, group in paired.groups.items() if i not in route.frozen]:
        stages, case = by_leaf[i], (id(group), by_leaf[i])
        if case not in known:
            found = _differences(route, group, stages, lenient)
            report.mismatched += [line for line in found if line not in report.mismatched]
            known[case] = {key: value for key, value in group.items() if key not in _DROPPED}
            if (ratio := _ratio(stages, _serving(stages, group))) != 1:
                known[case]["lr"] = group["lr"] / ratio
        groups[i] = known[case]
    return groups


def _entries(
    route: Route,
    paired: Paired,
    report: Differences,
    present: Mapping[int, Entry],
    step: int | None,
) -> dict[int, Entry]:
    """Each leaf's present state, with torch's in place of that of the stages that torch has."""
    entries = dict(present)
    for i, group in paired.groups.items():
        saved, serving = paired.entries.get(i, {}), _serving(stages_by_leaf(route)[i], group)
        replaced = tuple([flat_key(stage.name, "") for stage in serving])
        own = {k: v for k, v in present.get(i, {}).items() if not str(k).startswith(replaced)}
        entry = {} if class_of(group) == "LBFGS" else _entry(saved, serving, step)
        for key in [k for k in saved if k in entry and k != STEP]:
            if key in TORCH_NAMES or not class_of(group):
                report.unexpected.append(f"{key!r} of {route.leaves.paths[i]!r}")
                del entry[key]
        entries[i] = own | entry
    return entries


def imported(
    route: Route,
    paired: Paired,
    header: Mapping[str, Any],
    report: Differences,
    *,
    present: Mapping[int, Entry] | None = None,
    step: int | None = None,
) -> Imported:
    """torch's groups and state as the chain takes them. Differences in the maths are reported.

    Args:
        header: What the chain's shared state is otherwise.
        present: The optimizer's own state, if stages that torch lacks are to go on from that.
    """
    with_muon = [i for i, group in paired.groups.items() if class_of(group) == "Muon"]
    report.mismatched += moved_embeddings(route, route.leaves.names_of(with_muon))
    groups = _groups(route, paired, report, lenient=present is not None)
    entries, header = _entries(route, paired, report, present or {}, step), dict(header)
    steps = [int(saved[STEP]) for saved in paired.entries.values() if STEP in saved]
    for i, saved in paired.entries.items():
        if "prev_flat_grad" not in saved or report.unexpected:
            continue
        members = [k for k, group in paired.groups.items() if group is paired.groups[i]]
        for stage in _serving(stages_by_leaf(route)[i], paired.groups[i]):
            for k, entry in _history(route, stage, members, saved).items():
                entries[k] |= entry
            header[flat_key(stage.name, "count")] = as_count(saved["n_iter"])
            steps.append(saved["n_iter"])
    step = max(steps, default=None) if step is None else step
    _set_clocks(route, paired._replace(groups=groups), header, step, report)
    entries = {i: entry for i, entry in entries.items() if entry}
    return Imported(paired._replace(groups=groups, entries=entries), header)
