"""The state of torch.optim's optimizers, in gradtx's layout."""

from __future__ import annotations

import math
import warnings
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
from gradtx.adapter.groups import users
from gradtx.adapter.origins import as_number
from gradtx.adapter.pairing import Paired
from gradtx.adapter.parameter_state import STEP, as_count, as_slot
from gradtx.adapter.parameters import Group
from gradtx.adapter.state import Entry, flat_key
from gradtx.core.device import CPU
from gradtx.core.form import from_local, to_local
from gradtx.core.hyper import as_scalar, is_scheduled, value_at
from gradtx.core.record import same
from gradtx.plan.carry import Differences
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage, key_of
from gradtx.schedules.plateau import reduce_on_plateau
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
        own |= {"count": count} if own and stage.rule.counts else {}
        entry |= {flat_key(stage.name, name): tensor for name, tensor in own.items()}
        left.pop("mu", None) if "eta" in own else None  # ASGD's follows from the count.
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


def _set_clocks(route: Route, paired: Paired, header: dict[str, Any], step: int | None) -> None:
    """Put the chain's schedules where the run is."""
    for stage in [stage for stage in route.running(()) if stage.clocked]:
        if step is None and paired.entries and is_scheduled(tuple(stage.hypers.values())):
            warnings.warn(
                f"torch.optim.SGD keeps no step count, so {stage.name} starts at step 0; pass it "
                "as in opt.from_torch(old, step=...)",
                stacklevel=5,
            )
        for label in stage.labels:
            header[flat_key(stage.name, key_of("step", label))] = torch.tensor(step or 0)
    for i, stage in [(i, stage) for i, stage in route.rates.items() if i in paired.groups]:
        rate, saved = stage.given("lr", i), paired.groups[i].get("lr")
        if isinstance(rate, reduce_on_plateau) and saved is not None:  # Keep its cuts so far.
            uncut = float(value_at(rate.lr, as_scalar(step or 0, CPU)))
            key = key_of("lr_scale", stage.labels[stage.label_of.get(i, 0)])
            header[flat_key(stage.name, key)] = as_scalar(float(saved) / uncut if uncut else 1, CPU)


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
    by_leaf, paths, header = stages_by_leaf(route), route.leaves.paths, dict(header)
    result = Paired({}, dict(present or {}), paired.in_order, paired.loose)
    known: dict[tuple[int, tuple[Stage, ...]], Group] = {}
    for i, group in [(i, group) for i, group in paired.groups.items() if i not in route.frozen]:
        stages, saved = by_leaf[i], paired.entries.get(i, {})
        serving, case = _serving(stages, group), (id(group), stages)
        if case not in known:
            found = _differences(route, group, stages, lenient=present is not None)
            report.mismatched += [line for line in found if line not in report.mismatched]
            known[case] = {key: value for key, value in group.items() if key not in _DROPPED}
            if (ratio := _ratio(stages, serving)) != 1 and "lr" in group:
                known[case]["lr"] = group["lr"] / ratio
        result.groups[i] = known[case]
        theirs = tuple([flat_key(stage.name, "") for stage in serving])
        own = {k: v for k, v in result.entries.get(i, {}).items() if not str(k).startswith(theirs)}
        entry = {} if class_of(group) == "LBFGS" else _entry(saved, serving, step)
        for key in [k for k in saved if k in entry and k != STEP]:
            if key in TORCH_NAMES or not class_of(group):
                report.unexpected.append(f"{key!r} of {paths[i]!r}")
                del entry[key]
        result.entries[i] = own | entry
    steps = [int(saved[STEP]) for saved in paired.entries.values() if STEP in saved]
    for i, saved in [
        (i, saved) for i, saved in paired.entries.items() if "prev_flat_grad" in saved
    ]:
        members = [k for k, group in paired.groups.items() if group is paired.groups[i]]
        for stage in _serving(by_leaf[i], paired.groups[i]) if not report.unexpected else ():
            for k, entry in _history(route, stage, members, saved).items():
                result.entries[k] = result.entries.get(k, {}) | entry
            header[flat_key(stage.name, "count")] = as_count(saved["n_iter"])
            steps.append(saved["n_iter"])
    result = result._replace(entries={i: entry for i, entry in result.entries.items() if entry})
    _set_clocks(
        route,
        paired._replace(groups=result.groups),
        header,
        max(steps, default=None) if step is None else step,
    )
    return Imported(result, header)
