"""The scalar half of a step, which `tx.update` and the engine share.

All scalars of a step live in one dict, keyed by `(stage name, name)`. One that is the same for all
leaves is 0-d. Any other is a vector with an entry for every leaf of the tree, so the number of
operations here does not grow with the model.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core import ranks
from gradtx.core.form import cast
from gradtx.core.maths import Sum
from gradtx.core.noise import key_for, salt_of
from gradtx.core.route import Route, Stage, key_of
from gradtx.core.state import resolve, scalar_dtype
from gradtx.core.storage import OFFSET
from gradtx.core.view import View

Key: TypeAlias = "tuple[str, str]"
Scalars: TypeAlias = "dict[Key, Tensor]"

# Each gate, and the chain's root "", has three flags. A flag that is not there is true.
LIVE = "<live>"  # 0-d: the stages behind the gate step.
PRESENT = "<present>"  # Per leaf: there is a gradient behind the gate.
ACTIVE = "<active>"  # Per leaf: both.


def held(name: str) -> str:
    """The key of a tally or shared value as the state has it."""
    return f"<held>{name}"


def new(name: str) -> str:
    """The key of a tally or shared value as the next state will have it."""
    return f"<new>{name}"


def part(name: str) -> str:
    """The key of each leaf's part of a statistic."""
    return f"<part>{name}"


def activity(stage: Stage) -> Key:
    """The flag that says which leaves a stage works on."""
    return stage.level, LIVE if stage.fills else ACTIVE


def outflow(stage: Stage) -> Key:
    """The flag that says which leaves have an update after a stage."""
    return (stage.name, ACTIVE) if stage.opens else activity(stage)


def steps(stage: Stage, included: Collection[int] | None) -> bool:
    """Whether a stage has any of the leaves that `only=` includes."""
    return included is None or any(i in included for i in stage.members)


def spread(route: Route, stage: Stage, per_label: Tensor) -> Tensor:
    """One value per group as one per leaf."""
    if not stage.labelled:
        return per_label
    if not stage.labels:
        return per_label.new_zeros(len(route.leaves))
    index = [stage.label_of.get(i, 0) for i in range(len(route.leaves))]
    return per_label.index_select(0, _indices(index, route))


def _indices(values: Any, route: Route) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=route.leaves.device)


def _flags(chosen: set[int], route: Route) -> Tensor:
    flags = [i in chosen for i in range(len(route.leaves))]
    return torch.tensor(flags, dtype=torch.bool, device=route.leaves.device)


def hyper_by_label(route: Route, stage: Stage, name: str, given: Any, state: Any) -> Tensor:
    """A hyperparameter's value at this step: 0-d, or one per group if the stage has labels."""
    device = route.leaves.device
    values = [resolve(stage, name, given, group, state, device) for group in stage.labels]
    if not stage.labelled:
        return values[0]
    return torch.stack(values) if values else torch.zeros(0, dtype=torch.float64, device=device)


def gather(route: Route, stage: Stage, state: dict[str, Any], name: str) -> Tensor:
    """A tally as one vector over all leaves, or a labelled shared value as one over the groups."""
    device = route.leaves.device
    if name not in stage.tallies and not stage.labelled:
        return state[name].to(device)  # type: ignore[no-any-return]
    first = stage.tallies[name] if name in stage.tallies else stage.shared[name]
    filler = torch.full((), first, dtype=scalar_dtype(first), device=device)
    if name in stage.tallies:
        parts = [state.get(name, {}).get(path, filler) for path in route.leaves.paths]
    else:
        parts = [state[key_of(name, group)] for group in stage.labels]
    return (
        torch.stack([one if one.device == device else one.to(device) for one in parts])
        if parts
        else filler.new_zeros(0)
    )


def prepare(route: Route, stage: Stage, scalars: Scalars) -> None:
    """Show a stage its tallies and shared values, and run its `prepare`."""
    for name in stage.tallies:
        value = scalars[stage.name, held(name)]
        # Also for leaves that sit this step out: a count of 0 would put NaN in derivatives.
        scalars[stage.name, name] = value + 1 if name == "count" else value
    for name in [*stage.rule.shared(), *(["step"] if stage.rule.clocked else [])]:
        scalars[stage.name, name] = spread(route, stage, scalars[stage.name, held(name)])
    for name, value in stage.rule.prepare(_view(route, stage, scalars)).items():
        scalars[stage.name, name] = value


def _over_groups(route: Route, stage: Stage, per_leaf: Tensor, by_max: bool) -> Tensor:
    """Reduce a vector that is 0 outside the stage: to 0-d, or to one value per group."""
    if stage.labelled or not len(route.leaves):
        groups = stage.by_label()
        width = max([1, *[len(group) for group in groups]])
        # Rather than index_add, whose order of addition varies from run to run on a GPU.
        index = [group + [len(route.leaves)] * (width - len(group)) for group in groups]
        padded = torch.nn.functional.pad(per_leaf, (0, 1))
        per_leaf = padded[_indices(index, route).reshape(len(groups), width)]
        per_leaf = per_leaf if stage.labelled else per_leaf[0]
    return per_leaf.amax(-1) if by_max else per_leaf.sum(-1)


def total(route: Route, stage: Stage, scalars: Scalars, stats: Mapping[str, Sum]) -> None:
    """Turn each leaf's part of each statistic, under `part(name)`, into the statistic."""
    active = scalars.get(activity(stage))
    for name, stat in stats.items():
        value = scalars[stage.name, part(name)]
        if active is not None:
            value = torch.where(active, value, 0.0)
        value = ranks.over_shards(route.leaves, stage.members, value, stat.by_max)
        if stat.per_leaf:
            scalars[stage.name, name] = stat.finish(value)
        else:
            value = ranks.over_group(stage, _over_groups(route, stage, value, stat.by_max), stat)
            scalars[stage.name, name] = spread(route, stage, stat.finish(value))


def _view(route: Route, stage: Stage, scalars: Scalars) -> View:
    leaves = route.leaves

    def sum_over_leaves(value: Tensor) -> Tensor:
        value = torch.where(_flags(set(stage.members), route), value.to(torch.float64), 0.0)
        return spread(route, stage, _over_groups(route, stage, value, False))

    def lookup(name: str) -> Any:
        if (stage.name, name) in scalars:
            value = scalars[stage.name, name]
            # Powers and ratios of an int64 would take torch's default dtype.
            return value.to(torch.float64) if name in ("count", "step") else value
        if name == "size":
            sizes = [t.numel() * (2 if t.is_complex() else 1) for t in leaves.tensors]
            return _indices(sizes, route).to(torch.float64)
        if name in stage.picked:
            return _flags(stage.picked[name], route)
        if name == "salt":
            return _indices(
                [salt_of(*leaf) for leaf in zip(leaves.paths, leaves.tensors, strict=True)], route
            )
        if name == "rate":
            rate = torch.zeros(len(leaves), dtype=torch.float64, device=leaves.device)
            for other in route.stages[: stage.index]:
                if other.rule._role == "rate" and (other.name, "lr") in scalars:
                    rate = torch.where(
                        _flags(set(other.members), route), scalars[other.name, "lr"], rate
                    )
            return rate
        if name == "present":
            everyone = torch.ones(len(leaves), dtype=torch.bool, device=leaves.device)
            return scalars.get((stage.level, PRESENT), everyone)
        return sum_over_leaves if name == "total" else None

    return View(stage, lookup)


def _both(a: Tensor | None, b: Tensor) -> Tensor:
    return b if a is None else a & b


def _gated(flag: Tensor | None, value: Tensor, old: Tensor) -> Tensor:
    value = cast(value, old.dtype)
    if flag is not None:
        value = torch.where(flag, value, old)
    return value if value.shape == old.shape else value.expand(old.shape).clone()


def derive(route: Route, stage: Stage, scalars: Scalars, included: Collection[int] | None) -> None:
    """Run a rule's `derive`, and work out the next tallies, shared values and gate flags."""
    rule, me = stage.rule, stage.name
    derived = dict(rule.derive(_view(route, stage, scalars)))
    for name, value in derived.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{me}.derive must return tensors; {name!r} is {value!r}")
        scalars[me, name] = value

    if stage.storage is not None:
        seed, step = [spread(route, stage, scalars[me, held(k)]) for k in ("storage_seed", "step")]
        key = key_for(seed, step, _view(route, stage, scalars).salt, stream=2)
        scalars[me, OFFSET] = (key & 0xFFFF).to(torch.int32)

    live, active = scalars.get((stage.level, LIVE)), scalars.get(activity(stage))
    for name in stage.tallies:
        if name in derived or name == "count":
            scalars[me, new(name)] = _gated(active, scalars[me, name], scalars[me, held(name)])

    groups = stage.by_label(included) if stage.shared else []
    ticking = live
    if stage.labelled and not all(groups):
        flags = [bool(group) for group in groups]
        ticking = _both(live, torch.tensor(flags, dtype=torch.bool, device=route.leaves.device))
    for name in stage.shared:
        old = scalars[me, held(name)]
        if name == "step":
            # Also a label with no leaves here: another rank may load this clock, and have some.
            tick = live if included is None else ticking
            scalars[me, new(name)] = old + (1 if tick is None else tick)
        elif name in derived or name in rule.reports:
            value = scalars[me, name]
            if value.ndim == 1 and (stage.labelled or old.ndim == 0):
                if not any(groups):
                    continue
                firsts = [group[0] if group else 0 for group in groups]
                value = value.index_select(0, _indices(firsts, route)).reshape(old.shape)
            scalars[me, new(name)] = _gated(ticking, value, old)

    if stage.opens:
        scalars[me, LIVE] = scalars[me, ACTIVE] = _both(live, derived["open"])
        present = derived.get("present", scalars.get((stage.level, PRESENT)))
        if present is not None:
            scalars[me, PRESENT] = present
            scalars[me, ACTIVE] = present & scalars[me, LIVE]
