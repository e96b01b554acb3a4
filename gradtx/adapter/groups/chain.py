"""What a chain has under each key of a parameter group, and which stages take a group's number."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import optree
from torch import Tensor

from gradtx.adapter.counterparts import order_flags, stages_by_leaf
from gradtx.adapter.names import HEADER, Group, spans, title
from gradtx.api.routing import chain
from gradtx.api.transform import Transform
from gradtx.core.hyper import is_scheduled, is_zero, values_in
from gradtx.core.record import same
from gradtx.core.trees.leaves import Leaves
from gradtx.presets.preset import PRESETS
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage

#: In a group with scheduled numbers: `{key: {}}` for each that the chain writes, or `{key: EDITED}`
#: once someone has put a constant there. Distributed checkpoints do not see an empty dict.
SCHEDULED, EDITED = "gradtx_scheduled", "group"
#: The keys of a group that are no hyperparameters.
STRUCTURE = ("params", "param_names", "name", HEADER, SCHEDULED)
# Keys that torch's optimizers act on. A group's value for one must never be silently ignored.
_TORCH_KEYS = {"lr", "betas", "momentum", "weight_decay", "eps", "dampening", "differentiable"}
_TORCH_KEYS |= {"amsgrad", "nesterov", "maximize", "centered", "decoupled_weight_decay"}


def as_number(value: Any) -> Any:
    """A constant as a group holds it."""
    if isinstance(value, (tuple, list)):
        return tuple(map(as_number, value))
    return value.item() if isinstance(value, Tensor) else value


def users(route: Route) -> dict[str, list[Stage]]:
    """For each key that a group may set, the stages that it goes to."""

    def find() -> dict[str, list[Stage]]:
        found: dict[str, list[Stage]] = {}
        for stage in route.stages:
            for key in [key for key, spec in stage.rule._specs.items() if spec.group]:
                if key != "lr" or _goes_with_rate(route, stage):
                    found.setdefault(key, []).append(stage)
        return {key: _without_spares(stages, key) for key, stages in found.items()}

    return route.derived("group keys", find)


def _goes_with_rate(route: Route, stage: Stage) -> bool:
    """Whether a stage's `lr` is its leaves' learning rate, and not another number of that name."""
    rated = [(route.rates[i], i) for i in stage.chosen if i in route.rates]
    return all(same(stage.given("lr", i), rate.given("lr", i)) for rate, i in rated)


def _without_spares(stages: list[Stage], key: str) -> list[Stage]:
    """A preset's spare decay at 0 must not double a decay that stands beside it."""
    zero = {stage for stage in stages if is_zero(getattr(stage.rule, key))}
    taken = {i for stage in stages if stage not in zero for i in stage.offered}
    spare = set()
    for stage in [stage for stage in reversed(stages) if stage in zero]:
        if not taken.isdisjoint(stage.offered):
            spare.add(stage)
        taken.update(stage.offered)
    return [stage for stage in stages if stage not in spare]


class Rated(NamedTuple):
    """The leaves that have one learning rate. The name is None if the chain has only one."""

    name: str | None
    members: list[int]


def by_rate(route: Route, members: Sequence[int]) -> list[Rated]:
    """Some leaves, divided by the chain's learning rates."""
    places: dict[tuple[int, int], list[int]] = {}
    for i, stage in [(i, route.rates[i]) for i in members if i in route.rates]:
        places.setdefault((stage.index, stage.label_of.get(i, 0)), []).append(i)
    rateless = [i for i in members if i not in route.rates]
    moving = [i for i in rateless if i not in route.frozen and i not in route.leaves.dormant]
    named = [(_name(route.stages[s], k), found) for (s, k), found in sorted(places.items())]
    if moving or not named:
        named.append(("other" if named else "", rateless))
    else:
        named[0][1].extend(rateless)
    if len(named) == 1 and not named[0][0]:
        return [Rated(None, list(members))]
    names = [name or "default" for name, _ in named]
    repeats, place = Counter(names), {i: n for n, i in enumerate(members)}
    return [
        Rated(name if repeats[name] == 1 else f"{name}_{n}", sorted(found, key=place.__getitem__))
        for n, (name, (_, found)) in enumerate(zip(names, named, strict=True))
    ]


def _name(stage: Stage, label: int) -> str:
    return "/".join([*stage.branch, *([stage.labels[label]] if stage.labelled else [])])


def _distinct(values: Iterable[Any]) -> list[Any]:
    """The different ones, up to as many as a message shows."""
    found: list[Any] = []
    for value in values:
        if len(found) < 8 and not any(same(value, other) for other in found):
            found.append(value)
    return found


def varies(route: Route, key: str) -> bool:
    stages = _rate_first(route, key)
    return len(stages) > 1 or isinstance(getattr(stages[0].rule, key), dict)


def defaults_of(route: Route) -> dict[str, Any]:
    """The chain's first constant under each key that it uses."""
    defaults: dict[str, Any] = {}
    for key, stages in users(route).items():
        values = [value for stage in stages for value in values_in(getattr(stage.rule, key))]
        constants = [as_number(value) for value in values if not is_scheduled(value)]
        if constants:
            defaults[key] = constants[0]
    return {"lr": 1.0, **defaults}


def _by_leaf(route: Route, stages: Iterable[Stage], offered: bool) -> list[list[Stage]]:
    """For each leaf, those of the stages that choose it, or that it is offered to."""
    found: list[list[Stage]] = [[] for _ in route.leaves.paths]
    for stage in stages:
        for i in stage.offered if offered else stage.chosen:
            found[i].append(stage)
    return found


class Giver(NamedTuple):
    """A stage, and one of its leaves."""

    stage: Stage
    leaf: int


def _rate_first(route: Route, key: str) -> list[Stage]:
    stages = users(route)[key]
    return [s for s in stages if key != "lr" or s.role == "rate"] or stages


def givers(route: Route, span: Iterable[int], key: str) -> list[Giver]:
    """Where the chain has its values of a key for some leaves, each value once."""
    of_leaf = route.derived(
        ("givers", key), lambda: _by_leaf(route, _rate_first(route, key), False)
    )
    return list({id(s.given(key, i)): Giver(s, i) for i in span for s in of_leaf[i]}.values())


def chain_values(route: Route, span: Iterable[int], key: str) -> list[Any]:
    """The different numbers or schedules that the chain has for some leaves."""
    return _distinct(as_number(s.given(key, i)) for s, i in givers(route, span, key))


def reached(route: Route, span: range) -> list[Stage]:
    """The stages that a group's parameters come to. If none of those moves, all."""
    of_leaf = route.derived("offered", lambda: _by_leaf(route, route.stages, offered=True))
    moving = [i for i in span if i not in route.frozen]
    return list({stage: None for i in moving for stage in of_leaf[i]}) if moving else route.stages


def is_option(route: Route, key: str) -> bool:
    """Whether a key means something to torch's optimizers or the chain, but no stage reads it."""
    fields = route.derived("fields", lambda: {k for s in route.stages for k in s.rule._fields})
    return (key in _TORCH_KEYS or key in fields) and key not in ("lr", *users(route), *STRUCTURE)


def is_unheeded(route: Route, span: range, key: str, value: Any) -> bool:
    """Whether a value that no stage reads asks for something other than what the chain does."""
    value = tuple(value) if isinstance(value, list) else value
    if key in ("maximize", "decoupled_weight_decay"):
        kinds = {stages_by_leaf(route)[i] for i in span if i not in route.frozen}
        flags = [order_flags(stages, users(route).get("weight_decay", ())) for stages in kinds]
        return any(found.get(key, bool(value)) != bool(value) for found in flags)
    if key == "tx" and isinstance(value, Transform):  # ZeRO copies its keywords into the groups.
        rules = [stage.rule for stage in route.stages]
        return any(stage.rule not in rules for stage in value._routed(Leaves({})).stages)
    fields = [getattr(s.rule, key) for s in reached(route, span) if key in s.rule._fields]
    if any(same(field, value) for field in fields):
        return False
    parts = value if isinstance(value, tuple) else [value]
    return bool(fields and key != "eps") or (key in _TORCH_KEYS and any(parts))


def refuse_unheeded(route: Route, group: Group, n: int, span: range, key: str) -> None:
    if is_unheeded(route, span, key, group[key]):
        raise ValueError(
            f"{title(group, n)} sets {key}={group[key]!r}, which no stage of the chain would use "
            "for its parameters; remove it, or put the option in the chain (set_chain() changes "
            "that, and partition() gives leaves different chains)"
        )


def checked(stage: Stage, key: str, value: Any, where: str, copy: bool = False) -> Any:
    """A group's value, if it is a valid constant for the stage."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach().reshape(()).clone() if copy else value.reshape(())
    value = stage.rule._specs[key].clean(value, f"{where}: {key}")
    if is_scheduled(value) or isinstance(value, dict):
        raise TypeError(f"{where}: {key} must be a number; a schedule goes in the chain")
    return value


#: A group's index and one of its keys.
GroupKey: TypeAlias = "tuple[int, str]"


class ScheduleSource(NamedTuple):
    """Where in the chain a scheduled number comes from."""

    stage: Stage
    label: int
    key: str


def _rate_sources(route: Route, groups: Sequence[Group]) -> dict[GroupKey, ScheduleSource | None]:
    """For each group whose rate is not its own: where that comes from, if from anywhere."""
    found: dict[GroupKey, ScheduleSource | None] = {}
    rates = [stage for stage in route.stages if stage.role == "rate"]
    lone = len(rates) == 1 and not rates[0].labelled and is_scheduled(rates[0].hypers["lr"])
    for n, span in enumerate(spans(groups)):
        rated = [(route.rates[i], i) for i in span if i in route.rates]
        scheduled = [(stage, i) for stage, i in rated if is_scheduled(stage.given("lr", i))]
        moves = any(i not in route.frozen and i not in route.leaves.dormant for i in span)
        if scheduled:
            stage, i = scheduled[0]
            found[n, "lr"] = ScheduleSource(stage, stage.label_of.get(i, 0), "lr")
        elif lone and not rated and not moves:
            found[n, "lr"] = ScheduleSource(rates[0], 0, "lr")
        elif not rated and moves:
            found[n, "lr"] = None
    return found


def schedule_sources(
    route: Route, groups: Sequence[Group]
) -> dict[GroupKey, ScheduleSource | None]:
    """The same for every key that the chain schedules."""
    found = _rate_sources(route, groups)
    for key, stages in users(route).items():
        scheduling = [s for s in stages if is_scheduled(getattr(s.rule, key)) and not s.idle]
        scheduling = [stage for stage in scheduling if stage.labels and key != "lr"]
        if not scheduling:
            continue
        for n, span in enumerate(spans(groups)):
            values = chain_values(route, span, key)
            if len(values) == 1 and is_scheduled(values[0]):
                if running := [one for one in givers(route, span, key) if not one.stage.idle]:
                    stage, i = running[0]
                    found[n, key] = ScheduleSource(stage, stage.label_of.get(i, 0), key)
            elif not values and key not in defaults_of(route):
                found[n, key] = ScheduleSource(scheduling[0], 0, key)  # Loggers read every group.
    return found


def _asks_for_decay(item: Any) -> bool:
    """Whether a decay was written out, and is not merely the default of a preset."""
    if isinstance(item, chain) and item._call is not None:
        name, args, keywords = item._call
        given = inspect.signature(PRESETS[name]).bind(*args, **keywords).arguments
        return not is_zero(given.get("weight_decay", 0))
    if not isinstance(item, Transform):
        return False
    fields: Any = [getattr(item, name) for name in item._fields]
    has_own = "weight_decay" in item._specs and not is_zero(item.weight_decay)  # type: ignore[attr-defined]
    return has_own or any(map(_asks_for_decay, optree.tree_leaves(fields)))


def refuse_zeroed_decay(tx: Transform, groups: Sequence[Group]) -> None:
    """Hugging Face's Trainer puts `weight_decay=0` in every group unless told otherwise."""
    if all(is_zero(group.get("weight_decay")) for group in groups) and _asks_for_decay(tx):
        raise ValueError(
            f"every parameter group sets weight_decay=0, so the decay of {tx!r} would have no "
            "effect. Leave the key out of the groups; with Hugging Face's Trainer, set "
            "TrainingArguments(weight_decay=...) or pass the model as the keyword 'params'"
        )
