"""Making an optimizer's groups: at first, and again after its chain or parameters have changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtx.adapter.groups import (
    SCHEDULED,
    STRUCTURE,
    by_rate,
    chain_values,
    fill,
    is_option,
    is_unheeded,
    is_written,
    users,
)
from gradtx.adapter.origins import Origin
from gradtx.adapter.parameters import HEADER, Group, ParameterNames, params_in, spans, title
from gradtx.core.hyper import is_scheduled
from gradtx.core.record import same
from gradtx.routing.route import Route


class Part(NamedTuple):
    """A group to be: the index of the one that it goes on from, its name, and its leaves."""

    source: int
    name: object
    members: list[int]


class Regrouped(NamedTuple):
    """New groups, which have not yet taken the place of the old."""

    groups: list[Group]
    origins: list[Origin]
    #: The index of the old group that each goes on from.
    sources: list[int]
    names: ParameterNames


def as_they_are(groups: Sequence[Group]) -> list[Part]:
    return [Part(n, groups[n].get("name"), list(span)) for n, span in enumerate(spans(groups))]


def parts_by_rate(
    route: Route, groups: Sequence[Group], origins: Sequence[Origin], order: Sequence[str]
) -> list[Part]:
    """The groups that gradtx made, divided by this route's rates, and then the given ones."""
    parts = as_they_are(groups)
    home = {i: part.source for part in parts if origins[part.source].is_made for i in part.members}
    if not home:
        return parts
    place = {path: n for n, path in enumerate(order)}
    members = sorted(home, key=lambda i: place.get(route.leaves.paths[i], len(place)))
    namesakes = {part.name: part.source for part in parts if origins[part.source].is_made}
    made = [
        Part(namesakes.get(name, home[found[0]]), name, found)
        for name, found in by_rate(route, members)
    ]
    return made + [part for part in parts if not origins[part.source].is_made]


def _agreed(source: Group, homes: Sequence[Group]) -> Group:
    """A group's values, less those that differ in other groups that are merged with it."""
    others = {id(home): home for home in homes if home is not source}.values()
    return {
        key: value
        for key, value in source.items()
        if key == HEADER
        or (
            key not in ("params", "param_names", "name")
            and all(same(value, other.get(key)) for other in others)
        )
    }


def rearranged(
    groups: Sequence[Group], origins: Sequence[Origin], names: ParameterNames, parts: list[Part]
) -> Regrouped:
    """Copies of the groups, with their parameters where `parts` has them."""
    copies, names = [dict(group) for group in groups], names.fork()
    if parts != as_they_are(groups):
        names.pin(copies)
        params, paths = params_in(copies), names.paths(copies)
        homes = [group for group in copies for _ in group["params"]]
        copies = [
            _agreed(copies[part.source], [homes[i] for i in part.members])
            | {"params": [params[i] for i in part.members]}
            | {"param_names": [paths[i] for i in part.members]}
            | ({} if part.name is None else {"name": part.name})
            for part in parts
        ]
    sources = [part.source for part in parts]
    return Regrouped(copies, [origins[n].copy() for n in sources], sources, names)


def take_numbers(route: Route, new: Regrouped) -> list[str]:
    """Put the numbers of a changed chain in the groups. Lists the given ones that stay instead.

    A number that the chain has not changed stays as it is, wherever a scheduler has taken it.
    """
    staying = []
    for n, (group, span) in enumerate(zip(new.groups, spans(new.groups), strict=True)):
        origin, before = new.origins[n], group.get("lr")
        for key in [key for key in group if key not in STRUCTURE]:
            values = chain_values(route, span, key) if key in users(route) else []
            now = values[0] if len(values) == 1 else None
            if key not in users(route):
                unheeded = is_option(route, key) and is_unheeded(route, span, key, group[key])
                stays = key not in origin.chains and not unheeded
            elif key == "lr" and any(map(is_scheduled, values)):
                stays = False
            elif key in origin.given:
                stays = True
                if not same(now, origin.chains.get(key)) and not same(now, group[key]):
                    staying.append(f"{title(group, n)} keeps its {key}={group[key]!r}, not {now!r}")
            else:
                stays = same(now, origin.chains.get(key, now)) and not is_written(group, key)
            if not stays:
                marks = group.pop(SCHEDULED, {})
                marks = {other: mark for other, mark in marks.items() if other != key}
                if marks:
                    group[SCHEDULED] = marks
                for holder in (group, origin.given, origin.chains, origin.links):
                    holder.pop(key, None)
        fill(route, group, n, span, origin)
        # The next scheduler would start from this.
        if "initial_lr" in group and group["lr"] is not None and not same(group["lr"], before):
            group["initial_lr"] = group["lr"]
    return staying


def commit(live: list[Group], new: Regrouped) -> None:
    """Put the new groups in place of the old, in the same dicts, which others may hold."""
    unused, result = dict(enumerate(live)), []
    for source, values in zip(new.sources, new.groups, strict=True):
        group = unused.pop(source, {})
        for key in group.keys() - values.keys():
            del group[key]
        group.update(values)
        result.append(group)
    live[:] = result
