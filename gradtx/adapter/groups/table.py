"""The table of who owns each group's numbers.

A number is *given* with the group, or is a copy of the *chain's* constant: a step then obeys
whatever the group holds. Or it is *scheduled*, or differs between the group's leaves: the group
then only shows it, until someone puts a constant there. A scheduled rate may not be replaced, but
by a `SWALR` that is built during the run, whose purpose is to end the schedule.

The groups themselves can say little of this, since their keys go into every checkpoint, and
distributed ones refuse keys that they lack.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.adapter.groups.chain import (
    EDITED,
    SCHEDULED,
    STRUCTURE,
    GroupKey,
    ScheduleSource,
    as_number,
    chain_values,
    checked,
    defaults_of,
    givers,
    is_option,
    is_unheeded,
    reached,
    refuse_unheeded,
    schedule_sources,
    users,
    varies,
)
from gradtx.adapter.groups.shown import STAND_INS, is_stand_in, stand_in_for, without_stand_ins
from gradtx.adapter.names import Group, spans, title
from gradtx.adapter.state import flat_key
from gradtx.core.hyper import as_scalar, is_scheduled
from gradtx.core.record import same
from gradtx.core.tensors.device import CPU
from gradtx.core.torch_private import version_of
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, key_of
from gradtx.run.step_table import StepTable
from gradtx.state.schema import resolve_without_wait, schedule_keys
from gradtx.step.plan import Scalar


def is_written(group: Group, key: str) -> bool:
    """Whether a group's value, live or saved, is a schedule's."""
    return group.get(SCHEDULED, {}).get(key) == {} or _is_blank(group.get(key))


def is_edited(group: Group, key: str) -> bool:
    """Whether a group, live or saved, has a constant that someone put in place of a schedule."""
    return bool(group.get(SCHEDULED, {}).get(key) == EDITED)


def _is_blank(value: object) -> bool:
    return isinstance(value, dict) and not value


def two_owners(where: str, value: Any) -> ValueError:
    return ValueError(
        f"{where} got lr={value!r} from outside, but a schedule or plateau in the chain sets that "
        "rate. Drop one of the two: give the chain a constant rate, or drop the outside lr or "
        "scheduler (gradtx.PassiveLR serves trainers that insist on one). A finder, such as "
        "Lightning's lr_find, needs the constant; build the schedule from what it suggests"
    )


def _early_swa(where: str) -> ValueError:
    return ValueError(
        f"{where} has had a SWALR since before its first step, so the chain's schedule would never "
        "run. Build the SWALR at the step where it should take over (in Lightning, set "
        "swa_epoch_start to 2 or more), or give the chain a constant rate"
    )


def _has_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, (tuple, list)) and any(map(_has_tensor, value))
    )


def _stamp(value: object) -> object:
    """What changes when a tensor does. Reading its value would wait for an accelerator."""
    if isinstance(value, (tuple, list)):
        return [_stamp(part) for part in value]
    if not isinstance(value, Tensor):
        return None
    return value.item() if value.is_cpu or value.is_inference() else version_of(value)


class Link:
    """Values that were given as tensors, whose owners may change them in place.

    A group holds a copy, since schedulers write to what it holds. The copy follows the original.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources = list(sources)
        self.stamp = _stamp(self.sources)

    def follow(self, group: Group, n: int, key: str) -> None:
        stamp = _stamp(self.sources)
        if stamp == self.stamp:
            return
        first, *others = map(as_number, self.sources)
        if any(other != first for other in others):
            raise ValueError(
                f"{title(group, n)} has one {key}, but the chain's values for its parameters are "
                f"now {[first, *others]}; split the group"
            )
        group[key], self.stamp = first, stamp


class Number(NamedTuple):
    """Where one group's number under one key has come from."""

    #: What the group was given, if anything.
    given: Any = None
    #: What the chain has for its parameters: one number or schedule, or None for several.
    chains: Any = None
    link: Link | None = None


@dataclass
class Row:
    """One group's numbers."""

    #: gradtx made the group, for one of the chain's rates.
    is_made: bool = False
    numbers: dict[str, Number] = field(default_factory=dict)

    def copy(self) -> Row:
        return Row(self.is_made, dict(self.numbers))


def admit(route: Route, group: Group, n: int, span: range) -> Row:
    """Check what a group was given."""
    row, where = Row(), title(group, n)
    group.update(without_stand_ins(group))
    for key in [key for key in group.get(SCHEDULED, ()) if is_written(group, key)]:
        group.pop(key, None)  # It comes from an optimizer in which a schedule wrote this.
    group.pop(SCHEDULED, None)
    for key in [key for key in group if key not in STRUCTURE]:
        using: set[Stage] = route.derived(("users", key), partial(set, users(route).get(key, ())))
        takers = [stage for stage in reached(route, span) if stage in using]
        if not takers:
            refuse_unheeded(route, group, n, span, key)
        elif group[key] is not None:
            link = Link([group[key]]) if _has_tensor(group[key]) else None
            row.numbers[key] = Number(
                checked(takers[0], key, group[key], where, copy=True), None, link
            )
            group[key] = checked(takers[0], key, group[key], where, copy=True)
            if key == "lr" and any(map(is_scheduled, chain_values(route, span, key))):
                raise two_owners(where, group[key])
    return row


def fill(route: Route, group: Group, n: int, span: range, row: Row) -> None:
    """Give a group the chain's numbers that it lacks. With None, each leaf keeps the chain's."""
    defaults = route.derived("defaults", lambda: defaults_of(route))
    for key in users(route):
        values = chain_values(route, span, key)
        chains = values[0] if len(values) == 1 else None
        row.numbers[key] = row.numbers.get(key, Number())._replace(chains=chains)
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
            if _has_tensor(sources):
                row.numbers[key] = row.numbers[key]._replace(link=Link(sources))
        elif not span and route.leaves.elsewhere and varies(route, key):
            group[key] = None  # Another rank has this group's leaves, and may load this value.
        elif values and key in defaults:
            group[key] = None
    for key, value in defaults.items():
        group.setdefault(key, value)


def _stays(route: Route, group: Group, span: range, key: str, old: Number | None) -> bool:
    """Whether a group keeps its value under a changed chain."""
    if key not in users(route):
        unheeded = is_option(route, key) and is_unheeded(route, span, key, group[key])
        return old is None and not unheeded
    values = chain_values(route, span, key)
    if key == "lr" and any(map(is_scheduled, values)):
        return False
    if old is not None and old.given is not None:
        return True
    is_changed = old is not None and not same(values[0] if len(values) == 1 else None, old.chains)
    return not (is_changed or is_written(group, key))


def take_numbers(route: Route, groups: Sequence[Group], rows: Sequence[Row]) -> list[str]:
    """Put the numbers of a changed chain in the groups. Lists the given ones that stay instead.

    A number that the chain has not changed stays as it is, wherever a scheduler has taken it.
    """
    staying = []
    for n, (group, span, row) in enumerate(zip(groups, spans(groups), rows, strict=True)):
        before = row.copy()
        for key in [key for key in group if key not in STRUCTURE]:
            if not _stays(route, group, span, key, row.numbers.get(key)):
                _mark(group, key, None)
                del group[key]
                row.numbers.pop(key, None)
        fill(route, group, n, span, row)
        for key, now in row.numbers.items():
            is_beaten = now.given is not None and not same(now.chains, group[key])
            if is_beaten and not same(now.chains, before.numbers[key].chains):
                staying.append(
                    f"{title(group, n)} keeps its {key}={group[key]!r}, not {now.chains!r}"
                )
    return staying


class _Written(NamedTuple):
    """The value that was last put in a group."""

    value: Any
    version: int

    def is_still(self, value: Any) -> bool:
        changed = isinstance(value, Tensor) and version_of(value) != self.version
        return value is self.value and not changed


def _is_close(given: Any, own: Any) -> bool:
    if isinstance(own, tuple):
        pairs = isinstance(given, (tuple, list)) and len(given) == len(own)
        return pairs and all(map(_is_close, given, own))
    # The compiled schedule and Python's may differ in the last bit.
    return isinstance(given, (int, float, Tensor)) and math.isclose(given, own, rel_tol=1e-12)


def _mark(group: Group, key: str, mark: object) -> None:
    """Set a key's mark, or with None remove it. Copies of the group keep theirs."""
    marks = {k: v for k, v in {**group.pop(SCHEDULED, {}), key: mark}.items() if v is not None}
    if marks:
        group[SCHEDULED] = marks


class NumberTable:
    """It keeps no group alive."""

    def __init__(self, groups: Sequence[Group] = (), rows: Sequence[Row] = ()) -> None:
        self._ids, self._rows = list(map(id, groups)), list(rows)
        self.has_links = any(number.link for row in rows for number in row.numbers.values())
        #: The numbers that the chain schedules; and for each key, the groups that show those.
        self.sources: Mapping[GroupKey, ScheduleSource | None] = {}
        self._following: dict[str, set[int]] = {}
        self._shown: dict[GroupKey, _Written] = {}
        #: By group: the scheduled rate of the last step, until a `PassiveLR` steps past it.
        self.used_rates: dict[int, Any] = {}
        #: After a change of rates under a scheduler, and until it is built again: the new ones.
        self.rates_for_scheduler: list[Any] | None = None
        #: The sizes of the groups that `sources` is for.
        self.sizes: tuple[int, ...] = ()
        self._device = CPU

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        """Groups may have been reordered, or replaced by copies as Lightning does on a resume."""
        ids = list(map(id, groups))
        if ids != self._ids:
            known, present = dict(zip(self._ids, self._rows, strict=True)), set(ids)
            replaced = {n: known[key] for n, key in enumerate(self._ids) if key not in present}
            self._rows = [known.get(k) or replaced.get(n) or Row() for n, k in enumerate(ids)]
            self._ids = ids
        return self._rows

    def follow_links(self, groups: Sequence[Group]) -> None:
        for n, (group, row) in enumerate(zip(groups, self.rows(groups), strict=True)):
            for key, number in row.numbers.items():
                if number.link is not None:
                    number.link.follow(group, n, key)

    def use(self, route: Route, groups: Sequence[Group]) -> None:
        """Note which numbers a route schedules, and mark those in the groups."""
        self.sizes = tuple([len(group["params"]) for group in groups])
        self.sources = route.derived(
            ("schedules", self.sizes), lambda: schedule_sources(route, groups)
        )
        self._device, self._following = route.leaves.device, {}
        self._shown = {cell: last for cell, last in self._shown.items() if cell in self.sources}
        for n, group in enumerate(groups):
            for key in [key for key in group.get(SCHEDULED, ()) if (n, key) not in self.sources]:
                if key != "lr" and is_written(group, key):
                    group[key] = None
                _mark(group, key, None)
        for (n, key), source in self.sources.items():
            following = self._following.setdefault(key, set())
            if key == "lr" and (source is None or not is_edited(groups[n], key)):
                following.add(n)
                if source is not None:
                    _mark(groups[n], key, {})

    def show_stand_ins(self, route: Route, groups: Sequence[Group]) -> None:
        """Loggers need a number, so a group shows the first of the values that its leaves have."""
        for n, (group, span) in enumerate(zip(groups, spans(groups), strict=True)):
            for key in users(route).keys() & group.keys() - {"lr"}:
                if (group[key] is None or is_stand_in(group[key])) and (n, key) not in self.sources:
                    values = [*chain_values(route, span, key), defaults_of(route).get(key)]
                    constants = [v for v in values if v is not None and not is_scheduled(v)]
                    group[key] = stand_in_for(constants[0]) if constants else None

    def values(self, groups: Sequence[Group], key: str) -> list[Any]:
        """Each group's value, or None where the chain's holds."""
        values = list(map(dict.get, groups, repeat(key)))
        if not STAND_INS.isdisjoint(map(type, values)):
            values = [None if is_stand_in(value) else value for value in values]
        for n in self._following.get(key, ()):
            values[n] = None
        return values

    def shows_a_rate(self, groups: Sequence[Group]) -> bool:
        """Whether some group still has the rate that a schedule put there."""
        rates = [(n, last) for (n, key), last in self._shown.items() if key == "lr"]
        return any(n < len(groups) and last.is_still(groups[n].get("lr")) for n, last in rates)

    def await_scheduler(self, groups: Sequence[Group]) -> None:
        """A scheduler that is built from now on will put `initial_lr` back."""
        for group in groups:
            group.pop("initial_lr", None)
        self.rates_for_scheduler = list(map(as_number, self.values(groups, "lr")))

    def refuse_old_scheduler(self, groups: Sequence[Group]) -> None:
        wanted = self.rates_for_scheduler or ()
        if any("initial_lr" in group for group in groups):
            self.rates_for_scheduler = None
        elif not all(map(same, wanted, map(as_number, self.values(groups, "lr")))):
            raise ValueError(
                f"set_chain gave the groups the rates {wanted}, and they have changed since, as "
                "by a scheduler that still has the old ones. Put those rates back and build the "
                "scheduler again; to set rates by hand, also set each group's 'initial_lr'"
            )

    @property
    def previews(self) -> tuple[str, ...]:
        """The stages whose next rate the groups show."""
        rates = [source for source in self.sources.values() if source and source.key == "lr"]
        return tuple({source.stage.name: None for source in rates})

    def _is_ours(self, cell: GroupKey, value: Any, header: Mapping[str, Any]) -> bool:
        source, last = self.sources[cell], self._shown.get(cell)
        if last and (last.is_still(value) or (type(value) is float and value == last.value)):
            return True
        if source is None:
            return last is None
        own = None if value is None or value == {} else self._next(source, header, None)
        return own is None or _is_close(value, own)

    def _scheduler_wrote(self, group: Group, n: int) -> bool:
        """Whether a torch scheduler has replaced a scheduled rate, if only by an equal one."""
        last = self._shown.get((n, "lr"))
        if "initial_lr" not in group or last is None or self.sources[n, "lr"] is None:
            return False
        return not last.is_still(group.get("lr"))

    def _has_begun(self, n: int, header: Mapping[str, Any]) -> bool:
        """Whether the schedule of a group's rate has served a step."""
        source = self.sources[n, "lr"]
        assert source is not None
        step = key_of("step", source.stage.labels[source.label])
        return bool(header[flat_key(source.stage.name, step)] > 0)

    def notice_edits(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        """Let the groups keep the constants that have been put in place of scheduled numbers."""
        for n in [n for n in self._following.get("lr", ()) if "swa_lr" in groups[n]]:
            if self._scheduler_wrote(groups[n], n) and self._has_begun(n, header):
                self._following["lr"].discard(n)
                _mark(groups[n], "lr", EDITED)
        for n, key in [cell for cell in self.sources if cell[1] != "lr"]:
            group, following = groups[n], self._following[key]
            written = is_written(group, key)
            if without_stand_ins(group).get(key) is None or (
                written and self._is_ours((n, key), group[key], header)
            ):
                following.add(n)
                _mark(group, key, {})
            else:
                following.discard(n)
                if written:
                    _mark(group, key, EDITED)

    def refuse_rates(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        """Raise if something else has set a rate that the chain owns."""
        for n in self._following.get("lr", ()):
            rate = groups[n].get("lr")
            by_scheduler = self._scheduler_wrote(groups[n], n)
            if not by_scheduler and self._is_ours((n, "lr"), rate, header):
                continue
            if by_scheduler and "swa_lr" in groups[n]:
                raise _early_swa(title(groups[n], n))
            if self.sources[n, "lr"] is not None:
                raise two_owners(title(groups[n], n), rate)
            raise ValueError(
                f"{title(groups[n], n)} got lr={rate!r} from outside, but the chain has no "
                "learning-rate stage for it; end the chain with scale_by_lr, or drop the scheduler"
            )

    def show(
        self, groups: Sequence[Group], header: Mapping[str, Any], scalars: StepTable | None = None
    ) -> None:
        """Put the next update's numbers in the groups that follow the chain.

        `scalars` are those of the step that has just ended, if that is the occasion.
        """
        stepped = () if scalars is None else self._following.get("lr", ())
        self.used_rates = {n: groups[n].get("lr") for n in stepped}
        known: dict[ScheduleSource | None, Any] = {None: None}
        for (n, key), source in self.sources.items():
            if n in self._following[key]:
                if source is not None and source not in known:
                    known[source] = self._next(source, header, scalars)
                value = groups[n][key] = (
                    groups[n].get(key) if known[source] is None else known[source]
                )
                self._shown[n, key] = _Written(
                    value, version_of(value) if torch.is_tensor(value) else 0
                )

    def _next(
        self, source: ScheduleSource, header: Mapping[str, Any], scalars: StepTable | None
    ) -> Any:
        (stage, place, key), preview = source, Scalar(source.stage.name, source.key, "preview")
        if scalars is not None and preview in scalars:
            known = scalars.numbers(preview)
            return self._showable((scalars[preview].reshape(-1) if known is None else known)[place])
        label = stage.labels[place]
        held = {name: header[flat_key(stage.name, name)] for name in schedule_keys(stage, label)}

        def number(name: str) -> float | Tensor:
            return self._showable(resolve_without_wait(stage, name, label, held, self._device))

        try:
            size = stage.spec(key).size
            return (
                number(key) if size is None else tuple([number(f"{key}.{k}") for k in range(size)])
            )
        except Exception:
            # A schedule need not go past the last step. If there is another, that step raises.
            if held[key_of("step", label)] == 0:
                raise
            return None

    def _showable(self, value: float | Tensor) -> float | Tensor:
        """A number on the CPU. Elsewhere a 0-d tensor, which may be on the device."""
        if self._device.type == "cpu":
            return float(value.detach() if isinstance(value, Tensor) else value)
        with torch.inference_mode(False):
            return value.detach().clone() if isinstance(value, Tensor) else as_scalar(value, CPU)
