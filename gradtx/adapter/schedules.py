"""Showing the chain's scheduled numbers in the groups, and noticing when others write there."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.adapter.groups import (
    EDITED,
    SCHEDULED,
    chain_values,
    defaults_of,
    givers,
    is_written,
    two_owners,
    users,
)
from gradtx.adapter.parameters import Group, spans, title
from gradtx.adapter.state import flat_key
from gradtx.core.hyper import as_scalar, is_scheduled
from gradtx.core.tensors.device import CPU
from gradtx.core.torch_private import version_of
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, key_of
from gradtx.run.step_table import StepTable
from gradtx.state.schema import resolve_without_wait, schedule_keys
from gradtx.step.plan import Scalar

#: A group's index and one of its keys.
GroupKey: TypeAlias = "tuple[int, str]"


class ScheduleSource(NamedTuple):
    """Where in the chain a scheduled number comes from."""

    stage: Stage
    label: int
    key: str


class Shown(NamedTuple):
    """The value that was last put in a cell."""

    value: Any
    version: int

    def is_still(self, value: Any) -> bool:
        changed = isinstance(value, Tensor) and version_of(value) != self.version
        return value is self.value and not changed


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


def _sources(route: Route, groups: Sequence[Group]) -> dict[GroupKey, ScheduleSource | None]:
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


class ShownSchedules:
    """A scheduled rate has one owner, the chain. Any other scheduled number a group may replace."""

    def __init__(self, route: Route, groups: Sequence[Group], shown: dict[GroupKey, Shown]) -> None:
        sizes = tuple([len(group["params"]) for group in groups])
        self.sources = route.derived(("schedules", sizes), lambda: _sources(route, groups))
        self._device, self._shown = route.leaves.device, shown
        #: For each key, the groups whose value is the chain's.
        self.following: dict[str, set[int]] = {}
        for cell in [cell for cell in shown if cell not in self.sources]:
            del shown[cell]
        for n, group in enumerate(groups):
            for key in [key for key in group.get(SCHEDULED, ()) if (n, key) not in self.sources]:
                if key != "lr" and is_written(group, key):
                    group[key] = None
                _mark(group, key, None)
        for (n, key), source in self.sources.items():
            following = self.following.setdefault(key, set())
            if key == "lr":
                following.add(n)
            if key == "lr" and source is not None:
                _mark(groups[n], key, {})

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

    def notice_edits(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        """Let the groups keep the constants that have been put in place of scheduled numbers."""
        for n, key in [cell for cell in self.sources if cell[1] != "lr"]:
            group, following = groups[n], self.following[key]
            written = is_written(group, key)
            if group.get(key) is None or (written and self._is_ours((n, key), group[key], header)):
                following.add(n)
                _mark(group, key, {})
            else:
                following.discard(n)
                if written:
                    _mark(group, key, EDITED)

    def refuse_rates(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        """Raise if something else has set a rate that the chain owns."""
        for n in self.following.get("lr", ()):
            rate = groups[n].get("lr")
            if self._is_ours((n, "lr"), rate, header):
                continue
            if self.sources[n, "lr"] is not None:
                raise two_owners(title(groups[n], n), rate)
            raise ValueError(
                f"{title(groups[n], n)} got lr={rate!r} from outside, but the chain has no "
                "learning-rate stage for it; end the chain with scale_by_lr, or drop the scheduler"
            )

    def show(
        self, groups: Sequence[Group], header: Mapping[str, Any], scalars: StepTable | None = None
    ) -> None:
        """Put the next update's numbers in the groups that follow the chain."""
        known: dict[ScheduleSource | None, Any] = {None: None}
        for (n, key), source in self.sources.items():
            if n in self.following[key]:
                if source is not None and source not in known:
                    known[source] = self._next(source, header, scalars)
                value = groups[n][key] = (
                    groups[n].get(key) if known[source] is None else known[source]
                )
                self._shown[n, key] = Shown(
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
