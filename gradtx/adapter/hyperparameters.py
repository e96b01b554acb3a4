"""Reads the groups' numbers for the engine, and shows the chain's scheduled rates in the groups."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.adapter.ledger import flat_key
from gradtx.adapter.parameters import Group
from gradtx.adapter.settings import checked, spans, two_owners, users
from gradtx.backends.table import ScalarStore
from gradtx.core.device import CPU
from gradtx.core.hyper import as_scalar, is_scheduled, is_zero
from gradtx.core.torch_private import version_of
from gradtx.engine.forecast import on_host
from gradtx.engine.program import GroupValues
from gradtx.plan.plan import Override, Scalar
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage, key_of
from gradtx.plan.state import resolve, schedule_keys


class ScheduledRate(NamedTuple):
    """Where in the chain a group's rate comes from."""

    stage: Stage
    label: int


class _Reach:
    """Which groups each stage has leaves in, for one route and one size of each group."""

    def __init__(self, route: Route, groups: Sequence[Group]) -> None:
        self.users, ranges = users(route), spans(groups)
        self.group_of = [n for n, span in enumerate(ranges) for _ in span]
        self.groups = {
            stage: list({self.group_of[i]: None for i in stage.members})
            for stages in self.users.values()
            for stage in stages
        }
        #: For each group whose rate is not its own: where that comes from, if from anywhere.
        self.owned: dict[int, ScheduledRate | None] = {}
        rates = [stage for stage in route.stages if stage.role == "rate"]
        lone = len(rates) == 1 and not rates[0].labelled and is_scheduled(rates[0].hypers["lr"])
        for n, span in enumerate(ranges):
            rated = [(route.rates[i], i) for i in span if i in route.rates]
            scheduled = [(stage, i) for stage, i in rated if is_scheduled(stage.given("lr", i))]
            if scheduled:
                stage, i = scheduled[0]
                self.owned[n] = ScheduledRate(stage, stage.label_of.get(i, 0))
            elif not span and lone:
                self.owned[n] = ScheduledRate(rates[0], 0)
            elif not rated and any(
                i not in route.frozen and i not in route.leaves.dormant for i in span
            ):
                self.owned[n] = None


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
    """The groups' numbers, as an engine takes them."""

    overrides: tuple[Override, ...]
    values: GroupValues
    off: frozenset[Stage]
    by_key: Mapping[str, _KeyReading]


class Shown(NamedTuple):
    """The rate that was last put in a group."""

    rate: Any
    version: int

    def is_in(self, group: Group) -> bool:
        rate = group["lr"]
        return rate is self.rate and not (
            isinstance(rate, Tensor) and version_of(rate) != self.version
        )


class GroupHyperparameters:
    """A constant belongs to its group and is read at each step. A scheduled rate is written."""

    def __init__(self, route: Route, groups: Sequence[Group], shown: dict[int, Shown]) -> None:
        sizes = tuple([len(group["params"]) for group in groups])
        self._reach = route.derived(("groups", sizes), lambda: _Reach(route, groups))
        self._stages, self._device = route.stages, route.leaves.device
        self.owned, self.group_of = self._reach.owned, self._reach.group_of
        self._reading = Reading((), {}, frozenset(), {})
        self._shown = shown
        for n in [n for n in shown if n not in self.owned]:
            del shown[n]

    @property
    def previews(self) -> tuple[str, ...]:
        """The stages whose next rate the groups show."""
        return tuple({source.stage.name: None for source in self.owned.values() if source})

    def values(self, groups: Sequence[Group], key: str) -> list[Any]:
        """Each group's value, or None where the chain's holds."""
        values = list(map(dict.get, groups, repeat(key)))
        for n in self.owned if key == "lr" else ():
            values[n] = None
        return values

    def read(self, groups: Sequence[Group]) -> Reading:
        """The groups' present numbers: the same object as before, if they are the same."""
        known, changed = self._reading.by_key, {}
        for key in self._reach.users:
            values = self.values(groups, key)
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
        off |= {stage for stage in self._stages if stage.idle and stage not in decided}
        return [stage for stage in self._stages if stage not in off]

    def _next_rate(
        self, source: ScheduledRate, shared: Mapping[str, Any], scalars: ScalarStore | None
    ) -> float | Tensor | None:
        (stage, place), preview = source, Scalar(source.stage.name, "lr", "preview")
        if scalars is not None and preview in scalars:
            known = scalars.numbers(preview)
            rates = scalars[preview].reshape(-1) if known is None else known
            return self._showable(rates[place])
        label, clock = stage.labels[place], Scalar(stage.name, "step", "next")
        held = {key: shared[flat_key(stage.name, key)] for key in schedule_keys(stage, label)}
        steps = scalars.numbers(clock) if scalars is not None and clock in scalars else None
        try:
            rate = None if steps is None else on_host(stage, "lr", label, steps[place])
            return self._showable(
                resolve(stage, "lr", label, held, self._device) if rate is None else rate
            )
        except Exception:
            # A schedule need not go past the last step. If there is another, that step raises.
            if held[key_of("step", label)] == 0:
                raise
            return None

    def show(
        self, groups: Sequence[Group], shared: Mapping[str, Any], scalars: ScalarStore | None = None
    ) -> None:
        """Put the next update's rate in each group whose rate the chain owns."""
        sources = {source: None for source in self.owned.values() if source}
        rates = {source: self._next_rate(source, shared, scalars) for source in sources}
        for n, source in self.owned.items():
            rate = rates[source] if source else None
            rate = groups[n]["lr"] = groups[n]["lr"] if rate is None else rate
            self._shown[n] = Shown(rate, version_of(rate) if isinstance(rate, Tensor) else 0)

    def guard(self, groups: Sequence[Group], shared: Mapping[str, Any]) -> None:
        """Raise if something else has set a rate that the chain owns."""
        for n, source in self.owned.items():
            if n in self._shown and self._shown[n].is_in(groups[n]):
                continue
            rate, where = groups[n]["lr"], f"parameter group {groups[n].get('name', n)!r}"
            last = self._shown[n].rate if n in self._shown else rate if source is None else None
            if source is None and rate != last:
                raise ValueError(
                    f"{where} got lr={rate!r} from outside, but the chain has no learning-rate "
                    "stage for it; end the chain with scale_by_lr, or drop the scheduler"
                )
            if source is None or rate is None or (isinstance(last, float) and rate == last):
                continue
            own = self._next_rate(source, shared, None)
            # The compiled schedule and Python's may differ in the last bit.
            if own is not None and not math.isclose(rate, own, rel_tol=1e-12):
                raise two_owners(where, rate)

    def _showable(self, rate: float | Tensor) -> float | Tensor:
        """A number on the CPU. Elsewhere a 0-d tensor, which may be on the device."""
        if self._device.type == "cpu":
            return float(rate.detach() if isinstance(rate, Tensor) else rate)
        with torch.inference_mode(False):
            return rate.detach().clone() if isinstance(rate, Tensor) else as_scalar(rate, CPU)
