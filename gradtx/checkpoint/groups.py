"""Putting a checkpoint's numbers in the parameter groups."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from gradtx.adapter.groups.chain import (
    EDITED,
    SCHEDULED,
    STRUCTURE,
    as_number,
    chain_values,
    checked,
    givers,
    is_option,
    is_unheeded,
    users,
)
from gradtx.adapter.groups.table import Number, Row, is_edited, is_written
from gradtx.adapter.names import HEADER, Group, spans, title
from gradtx.checkpoint.pairing import Paired
from gradtx.checkpoint.report import LoadReport
from gradtx.core.record import same
from gradtx.routing.route import Route


def _alike(a: Any, b: Any) -> bool:
    # A rate may have been divided by a ratio.
    floats = isinstance(a, float) and isinstance(b, float)
    return same(a, b) or (floats and math.isclose(a, b, rel_tol=1e-12))


def _homes(paired: Paired, n: int, span: range) -> dict[int, Group]:
    """The saved group of each leaf of a group; for an empty one, that in its place."""
    if not span:
        return dict(enumerate(paired.in_order[n : n + 1], -1))
    return {i: paired.groups[i] for i in span if i in paired.groups}


def _once(groups: Any) -> list[Group]:
    return list({id(group): group for group in groups}.values())


def plain_groups(groups: Sequence[Group], paired: Paired, report: LoadReport) -> list[Group]:
    """Copies of another optimizer's groups, with the saved values in them."""
    merged = [{key: value for key, value in group.items() if key != HEADER} for group in groups]
    for n, (group, span) in enumerate(zip(merged, spans(groups), strict=True)):
        homes = _once(_homes(paired, n, span).values())
        for key in {key for home in homes for key in home} - {"params", "param_names", "name"}:
            found = [home.get(key) for home in homes]
            if all(same(found[0], value) for value in found):
                group[key] = copy.deepcopy(found[0])
            else:
                report.mismatched.append(_disagreement(group, n, key, found))
    return merged


def _disagreement(group: Group, n: int, key: str, found: list[Any]) -> str:
    return (
        f"{title(group, n)} has parameters that were saved with different values of {key}: {found}"
    )


class GroupLoader:
    """Puts saved values into a copy of one group.

    A saved constant beats the chain's, as in torch. But a schedule in the chain runs, and a saved
    value that a schedule wrote beats nothing.
    """

    def __init__(
        self, route: Route, group: Group, n: int, span: range, row: Row, report: LoadReport
    ) -> None:
        self._route, self._group, self._n, self._span = route, group, n, span
        self._row, self._report = row, report

    def load(self, paired: Paired) -> None:
        homes = _homes(paired, self._n, self._span)
        everywhere = _once(homes.values())
        keys = {key: None for home in everywhere for key in home if key not in STRUCTURE}
        for key in {**keys, **self._group.get(SCHEDULED, {})}:
            if key in users(self._route):
                using = self._route.derived(("using", key), lambda key=key: self._using(key))  # type: ignore[misc]
                relevant = {i: home for i, home in homes.items() if i in using}
                self._hyperparameter(key, relevant, _once(relevant.values()) or everywhere)
                continue
            first, *others = [home.get(key) for home in everywhere]
            unheeded = is_option(self._route, key) and is_unheeded(
                self._route, self._span, key, first
            )
            if all(same(first, other) for other in others) and not unheeded:
                self._group[key] = copy.deepcopy(first)

    def _using(self, key: str) -> set[int]:
        return {i for stage in users(self._route)[key] for i in stage.chosen}

    def _hyperparameter(self, key: str, relevant: dict[int, Group], homes: list[Group]) -> None:
        group, marks = self._group, self._group.get(SCHEDULED, {})
        if key in marks:
            edited = bool(homes) and all(is_edited(home, key) for home in homes)
            group[SCHEDULED] = {**marks, key: EDITED if edited else {}}
            if not edited:
                if key != "lr":
                    group[key] = None
                return
        if any(is_written(home, key) for home in homes) or not any(key in home for home in homes):
            return
        found = [tuple(v) if isinstance(v := home.get(key), list) else v for home in homes]
        if all(_alike(found[0], value) for value in found[1:]):
            self._take(key, copy.deepcopy(found[0]))
        elif (
            relevant and key != "lr" and all(self._is_chains(key, *one) for one in relevant.items())
        ):
            group[key] = None
        elif relevant:
            self._report.mismatched.append(_disagreement(group, self._n, key, found))

    def _is_chains(self, key: str, leaf: int, home: Group) -> bool:
        values = chain_values(self._route, [leaf], key)
        return all(_alike(value, as_number(home.get(key))) for value in values)

    def _take(self, key: str, value: Any) -> None:
        where = title(self._group, self._n)
        if value is not None:
            stages = [giver.stage for giver in givers(self._route, self._span, key)]
            try:
                if stages:
                    checked(stages[0], key, value, where)
            except (TypeError, ValueError) as error:
                self._report.mismatched.append(f"as saved, {error}")
                return
            number = self._row.numbers.get(key, Number())
            own = number.chains if number.given is None else number.given
            if stages and not _alike(as_number(value), as_number(own)):
                beaten = "the chain's" if own is None else repr(own)
                self._report.overridden.append(
                    f"{where} has the saved {key}={value!r}, not {beaten}"
                )
        self._group[key] = value
