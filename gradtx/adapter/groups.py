"""Hyperparameters as parameter groups hold them: `lr`, `betas`, `momentum`, `weight_decay`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.adapter.counterparts import order_flags, stages_by_leaf
from gradtx.adapter.origins import Link, Origin, as_number, has_tensor
from gradtx.adapter.parameters import HEADER, Group, title
from gradtx.api.transform import Transform
from gradtx.core.hyper import is_scheduled, is_zero
from gradtx.core.record import same
from gradtx.core.trees.leaves import Leaves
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


def is_written(group: Group, key: str) -> bool:
    """Whether a group's value, live or saved, is a schedule's."""
    return group.get(SCHEDULED, {}).get(key) == {} or _is_blank(group.get(key))


def _is_blank(value: object) -> bool:
    return isinstance(value, dict) and not value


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


def _varies(stages: Sequence[Stage], key: str) -> bool:
    return len(stages) > 1 or isinstance(getattr(stages[0].rule, key), dict)


def defaults_of(route: Route) -> dict[str, Any]:
    """The chain's first constant under each key that it uses."""
    defaults: dict[str, Any] = {}
    for key, stages in users(route).items():
        given = [getattr(stage.rule, key) for stage in stages]
        values = [v for g in given for v in (g.values() if isinstance(g, dict) else [g])]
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


def admit(route: Route, group: Group, n: int, span: range) -> Origin:
    """Check what a group was given."""
    origin, where = Origin(), title(group, n)
    for key in [key for key in group.get(SCHEDULED, ()) if is_written(group, key)]:
        group.pop(key, None)  # It comes from an optimizer in which a schedule wrote this.
    group.pop(SCHEDULED, None)
    for key in [key for key in group if key not in STRUCTURE]:
        using: set[Stage] = route.derived(("users", key), partial(set, users(route).get(key, ())))
        takers = [stage for stage in _reached(route, span) if stage in using]
        if not takers:
            refuse_unheeded(route, group, n, span, key)
        elif group[key] is not None:
            if has_tensor(group[key]):
                origin.links[key] = Link([group[key]])
            origin.given[key] = checked(takers[0], key, group[key], where, copy=True)
            group[key] = checked(takers[0], key, group[key], where, copy=True)
            if key == "lr" and any(map(is_scheduled, chain_values(route, span, key))):
                raise two_owners(where, group[key])
    return origin


def fill(route: Route, group: Group, n: int, span: range, origin: Origin) -> None:
    """Give a group the chain's numbers that it lacks. With None, each leaf keeps the chain's."""
    defaults = route.derived("defaults", lambda: defaults_of(route))
    for key in users(route):
        values = chain_values(route, span, key)
        origin.chains[key] = values[0] if len(values) == 1 else None
        if group.get(key) is not None:
            continue
        if key == "lr" and len(values) > 1:
            raise ValueError(
                f"{title(group, n)} has no lr and spans several of the chain's rates, {values}; "
                "give it an lr, split it, or pass the model and let gradtx make the groups"
            )
        if len(values) == 1 and not is_scheduled(values[0]):
            group[key] = values[0]
            sources = [stage.given(key, i) for stage, i in givers(route, span, key)]
            if has_tensor(sources):
                origin.links[key] = Link(sources)
        elif not span and route.leaves.elsewhere and _varies(_rate_first(route, key), key):
            group[key] = None  # Another rank has this group's leaves, and may load this value.
        elif values and key in defaults:
            group[key] = None
    for key, value in defaults.items():
        group.setdefault(key, value)


def _reached(route: Route, span: range) -> list[Stage]:
    """The stages that a group's parameters come to. If none of those moves, all."""
    of_leaf = route.derived("offered", lambda: _by_leaf(route, route.stages, offered=True))
    moving = [i for i in span if i not in route.frozen]
    return list({stage: None for i in moving for stage in of_leaf[i]}) if moving else route.stages


def warn_if_decay_is_zeroed(route: Route, groups: Sequence[Group]) -> None:
    """Hugging Face's Trainer puts `weight_decay=0` in every group unless told otherwise."""
    asked = [s for s in users(route).get("weight_decay", ()) if s.members]
    asked = [stage for stage in asked if not is_zero(stage.hypers["weight_decay"])]
    if asked and all(is_zero(group.get("weight_decay")) for group in groups if group["params"]):
        warnings.warn(
            f"every parameter group sets weight_decay=0, which turns off the chain's "
            f"{asked[0].rule!r}. Leave the key out of the groups; with Hugging Face's Trainer, set "
            "TrainingArguments(weight_decay=...) or pass the model as the keyword 'params'",
            stacklevel=4,
        )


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
    fields = [getattr(s.rule, key) for s in _reached(route, span) if key in s.rule._fields]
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


def two_owners(where: str, value: Any) -> ValueError:
    return ValueError(
        f"{where} got lr={value!r} from outside, but a schedule or plateau in the chain sets that "
        "rate. Drop one of the two: give the chain a constant rate, or drop the outside lr or "
        "scheduler (gradtx.PassiveLR serves trainers that insist on one)"
    )
