"""Hyperparameters as parameter groups hold them: `lr`, `betas`, `momentum`, `weight_decay`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from gradtx.adapter.links import Link, as_number, has_tensor
from gradtx.adapter.parameters import Group
from gradtx.core.hyper import is_scheduled, is_zero
from gradtx.core.record import same
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage

# Keys that torch's optimizers act on. A group's value for one must never be silently ignored.
_TORCH_KEYS = {"lr", "betas", "momentum", "weight_decay", "eps", "dampening"}
_TORCH_KEYS |= {"amsgrad", "nesterov", "maximize", "centered", "decoupled_weight_decay"}


def spans(groups: Sequence[Group]) -> list[range]:
    """The leaf indices of each group."""
    ranges, start = [], 0
    for group in groups:
        ranges.append(range(start, start + len(group["params"])))
        start += len(group["params"])
    return ranges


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


def by_rate(route: Route, group: Group) -> list[Group]:
    """One group for each of the chain's learning rates."""
    places: dict[tuple[int, int], list[int]] = {}
    for i, stage in route.rates.items():
        places.setdefault((stage.index, stage.label_of.get(i, 0)), []).append(i)
    rateless = [i for i in range(len(route.leaves)) if i not in route.rates]
    moving = [i for i in rateless if i not in route.frozen and i not in route.leaves.dormant]
    named = [(_name(route.stages[s], k), members) for (s, k), members in sorted(places.items())]
    if moving or not named:
        named.append(("other" if named else "", rateless))
    else:
        named[0][1].extend(rateless)
    if len(named) == 1 and not named[0][0]:
        return [group]
    names = [name or "default" for name, _ in named]
    repeats = Counter(names)
    return [
        {
            "params": [route.leaves.tensors[i] for i in sorted(members)],
            "param_names": [route.leaves.paths[i] for i in sorted(members)],
            "name": name if repeats[name] == 1 else f"{name}_{n}",
        }
        for n, (name, (_, members)) in enumerate(zip(names, named, strict=True))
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
    """The optimizer's `defaults`: only keys that the chain uses, since schedulers go by them."""
    defaults: dict[str, Any] = {}
    for key, stages in users(route).items():
        given = [getattr(stage.rule, key) for stage in stages]
        values = [v for g in given for v in (g.values() if isinstance(g, dict) else [g])]
        constants = [as_number(value) for value in values if not is_scheduled(value)]
        defaults.update({key: constants[0]} if constants else {})
    return {"lr": 1.0, **defaults}


def _by_leaf(route: Route, stages: Iterable[Stage], offered: bool) -> list[list[Stage]]:
    """For each leaf, those of the stages that choose it, or that it is offered to."""
    found: list[list[Stage]] = [[] for _ in route.leaves.paths]
    for stage in stages:
        for i in stage.offered if offered else stage.chosen:
            found[i].append(stage)
    return found


def _givers(route: Route) -> dict[str, tuple[list[Stage], list[list[Stage]]]]:
    """For each key, the stages whose values a group starts with: all, and those of each leaf."""
    givers = {}
    for key, stages in users(route).items():
        stages = [s for s in stages if key != "lr" or s.role == "rate"] or stages
        givers[key] = stages, _by_leaf(route, stages, offered=False)
    return givers


def fill(route: Route, groups: Sequence[Group], first: int, defaults: dict[str, Any]) -> list[Link]:
    """Check the groups from index `first` on, and give them the chain's numbers that they lack."""
    givers, links = route.derived("givers", lambda: _givers(route)), []
    for n, (group, span) in list(enumerate(zip(groups, spans(groups), strict=True)))[first:]:
        where = f"parameter group {group.get('name', n)!r}"
        own = [key for key in group if key not in ("params", "param_names", "name")]
        reached = _reached(route, span) if own else []
        for key in [key for key in own if not any(_takes(route, s, key) for s in reached)]:
            _refuse_unused(key, group[key], reached, where)
        for key, (stages, of_leaf) in givers.items():
            sources = list(
                {id(v): v for i in span for s in of_leaf[i] for v in [s.given(key, i)]}.values()
            )
            values = _distinct(map(as_number, sources))
            if group.get(key) is not None:
                sources = [group[key]]
                stage = next((s for s in reached if _takes(route, s, key)), stages[0])
                group[key] = checked(stage, key, group[key], where, copy=True)
                if key == "lr" and any(map(is_scheduled, values)):
                    raise two_owners(where, group[key])
            elif key == "lr" and len(values) > 1:
                raise ValueError(
                    f"{where} has no lr and spans several of the chain's rates, {values}; give it "
                    "an lr, split it, or pass the model and let gradtx make the groups"
                )
            elif len(values) == 1 and not is_scheduled(values[0]):
                group[key] = values[0]
            elif not span and route.leaves.elsewhere and _varies(stages, key):
                group[key] = None  # Another rank has this group's leaves, and may load this value.
            elif values and key in defaults:
                group[key] = None  # Each leaf keeps what the chain gives it.
            if group.get(key) is not None and has_tensor(sources):
                links.append(Link(groups, n, key, sources))
        for key, value in defaults.items():
            group.setdefault(key, value)
    return links


def _reached(route: Route, span: range) -> list[Stage]:
    """The stages that a group's parameters come to. If none of those moves, all."""
    of_leaf = route.derived("offered", lambda: _by_leaf(route, route.stages, offered=True))
    moving = [i for i in span if i not in route.frozen]
    return list({stage: None for i in moving for stage in of_leaf[i]}) if moving else route.stages


def _takes(route: Route, stage: Stage, key: str) -> bool:
    return stage in route.derived(("takers", key), lambda: set(users(route).get(key, ())))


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


def _refuse_unused(key: str, value: Any, stages: Sequence[Stage], where: str) -> None:
    fields = [getattr(stage.rule, key) for stage in stages if key in stage.rule._fields]
    if fields and key != "eps":
        ignored = not any(same(field, value) for field in fields)
    else:
        parts = value if isinstance(value, (list, tuple)) else [value]
        ignored = key in _TORCH_KEYS and any(parts)
    if ignored:
        raise ValueError(
            f"{where} sets {key}={value!r}, which no stage of the chain would use for its "
            "parameters; remove it, or put the option in the chain (partition() gives leaves "
            "different chains)"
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
