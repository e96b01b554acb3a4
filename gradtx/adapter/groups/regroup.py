"""Making an optimizer's groups: at first, and again after its chain or parameters have changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtx.adapter.groups.chain import by_rate
from gradtx.adapter.groups.shown import without_stand_ins
from gradtx.adapter.groups.table import Row
from gradtx.adapter.names import HEADER, Group, ParameterNames, params_in, spans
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
    rows: list[Row]
    #: The index of the old group that each goes on from.
    sources: list[int]
    names: ParameterNames


def as_they_are(groups: Sequence[Group]) -> list[Part]:
    return [Part(n, groups[n].get("name"), list(span)) for n, span in enumerate(spans(groups))]


def parts_by_rate(
    route: Route, groups: Sequence[Group], rows: Sequence[Row], order: Sequence[str]
) -> list[Part]:
    """The groups that gradtx made, divided by this route's rates, and then the given ones."""
    parts = as_they_are(groups)
    home = {i: part.source for part in parts if rows[part.source].is_made for i in part.members}
    if not home:
        return parts
    place = {path: n for n, path in enumerate(order)}
    members = sorted(home, key=lambda i: place.get(route.leaves.paths[i], len(place)))
    namesakes = {part.name: part.source for part in parts if rows[part.source].is_made}
    made = [
        Part(namesakes.get(name, home[found[0]]), name, found)
        for name, found in by_rate(route, members)
    ]
    return made + [part for part in parts if not rows[part.source].is_made]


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
    groups: Sequence[Group], rows: Sequence[Row], names: ParameterNames, parts: list[Part]
) -> Regrouped:
    """Copies of the groups, with their parameters where `parts` has them."""
    copies, names = list(map(without_stand_ins, groups)), names.fork()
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
    return Regrouped(copies, [rows[n].copy() for n in sources], sources, names)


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
