"""Reads the groups' numbers for a step."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.adapter.groups.chain import GroupKey, checked, is_option, refuse_unheeded, users
from gradtx.adapter.groups.table import NumberTable
from gradtx.adapter.names import Group, spans
from gradtx.core.hyper import as_scalar, is_zero
from gradtx.core.record import same
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.step.plan import GroupValues, Override, Scalar


class _StageGroups:
    """Which groups each stage has leaves in, for one route and one size of each group."""

    def __init__(self, route: Route, groups: Sequence[Group]) -> None:
        self.users = users(route) if groups else {}
        self.group_of = [n for n, span in enumerate(spans(groups)) for _ in span]
        self.groups = {
            stage: list({self.group_of[i]: None for i in stage.members})
            for stages in self.users.values()
            for stage in stages
        }


class _KeyReading(NamedTuple):
    """What the groups say under one key."""

    #: Their values, to compare with; None if one is a tensor, which may change in place.
    seen: list[Any] | None
    #: The groups that leave it to the chain.
    silent: list[int]
    overrides: tuple[Override, ...]
    values: GroupValues
    #: The stages that a value of 0 turns off.
    off: frozenset[Stage]


class Reading(NamedTuple):
    """The groups' numbers, as a binding takes them."""

    overrides: tuple[Override, ...]
    values: GroupValues
    off: frozenset[Stage]
    by_key: Mapping[str, _KeyReading]


class GroupReader:
    """Reads the groups at each step. Without groups, the chain's numbers hold."""

    def __init__(self, route: Route, groups: Sequence[Group], table: NumberTable) -> None:
        self._reach = route.derived(("groups", table.sizes), lambda: _StageGroups(route, groups))
        self._route, self._device = route.holding([]), route.leaves.device
        self.group_of, self._table = self._reach.group_of, table
        self._reading = Reading((), {}, frozenset(), {})
        #: The groups' keys when they were last checked, and the values that no stage reads.
        self._keys: list[list[str]] = []
        self._options: dict[GroupKey, Any] = {}

    def refuse_edits(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        """Raise if the groups ask for something that the next step would not do."""
        if self._table.sources:
            self._table.refuse_rates(groups, header)
        if self._table.rates_for_scheduler is not None:
            self._table.refuse_old_scheduler(groups)
        keys = list(map(list, groups))
        if keys == self._keys and (
            not self._options or all(same(groups[n][k], v) for (n, k), v in self._options.items())
        ):
            return
        ranges, route = spans(groups), self._route
        options = [(n, key) for n, own in enumerate(keys) for key in own if is_option(route, key)]
        for n, key in options:
            refuse_unheeded(route, groups[n], n, ranges[n], key)
        self._keys, self._options = keys, {(n, k): copy.copy(groups[n][k]) for n, k in options}

    def read(self, groups: Sequence[Group], header: Mapping[str, Any]) -> Reading:
        """The groups' present numbers: the same object as before, if they are the same."""
        if self._table.sources:
            self._table.notice_edits(groups, header)
        known, changed = self._reading.by_key, {}
        for key in self._reach.users:
            values = self._table.values(groups, key)
            if key not in known or values != known[key].seen:
                changed[key] = self._read_key(key, values, known.get(key))
        if changed:
            by_key = {**known, **changed}
            self._reading = Reading(
                tuple([override for one in by_key.values() for override in one.overrides]),
                {scalar: v for one in by_key.values() for scalar, v in one.values.items()},
                frozenset().union(*[one.off for one in by_key.values()]),
                by_key,
            )
        return self._reading

    def _read_key(self, key: str, values: list[Any], last: _KeyReading | None) -> _KeyReading:
        silent = [n for n, value in enumerate(values) if value is None]
        same_groups = last is not None and last.silent == silent
        overrides = list(last.overrides) if last and same_groups else []
        numbers: dict[Scalar, Sequence[float] | Tensor] = {}
        off, plain = set(), True
        for stage in self._reach.users[key]:
            spec, reached = stage.rule._specs[key], self._reach.groups[stage]
            own = [n for n in reached if values[n] is not None]
            given = [values[n] for n in own]
            if spec.size or not all([type(v) is float and spec.low < v < spec.high for v in given]):
                given = [checked(stage, key, values[n], f"parameter group {n}") for n in own]
            chain_is_off = len(own) == len(reached) or is_zero(getattr(stage.rule, key))
            if spec.off and chain_is_off and all(map(is_zero, given)):
                off.add(stage)
            if not own:
                continue
            names = [key] if spec.size is None else [f"{key}.{k}" for k in range(spec.size)]
            parts = [given] if spec.size is None else list(zip(*given, strict=True))
            for name, part in zip(names, parts, strict=True):
                scalar = Scalar(stage.name, name, "group")
                if {float, int}.issuperset(map(type, part)):
                    numbers[scalar] = part
                else:
                    numbers[scalar] = torch.stack([as_scalar(v, self._device) for v in part])
                    plain = False
            if not same_groups:
                place = {n: k for k, n in enumerate(own)}
                places = tuple([place.get(self.group_of[i], -1) for i in stage.members])
                overrides += [Override(stage.name, name, places) for name in names]
        seen = [v.copy() if type(v) is list else v for v in values] if plain else None
        return _KeyReading(seen, silent, tuple(overrides), numbers, frozenset(off))

    def running(self, reading: Reading, with_state: Collection[str]) -> list[Stage]:
        """The stages that run: all but those that are 0, and have no state from an earlier step."""
        users = self._reach.users
        decided = {s for key, stages in users.items() for s in stages if s.rule._specs[key].off}
        off = {stage for stage in reading.off if stage.name not in with_state}
        off |= {stage for stage in self._route.stages if stage.idle and stage not in decided}
        return [stage for stage in self._route.stages if stage not in off]
