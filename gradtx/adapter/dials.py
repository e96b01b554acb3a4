"""Keeps the groups' numbers and the engine's in step, in both directions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.adapter.parameters import Group
from gradtx.adapter.settings import checked, spans, two_owners, users
from gradtx.core.hyper import as_scalar, is_scheduled, is_zero
from gradtx.core.route import Route, Stage
from gradtx.core.state import State, resolve
from gradtx.core.torch_private import version_of
from gradtx.engine.engine import Engine


class Dials:
    """A constant belongs to its group and is read at each step. A scheduled rate is written."""

    def __init__(self, route: Route, groups: Sequence[Group], with_state: Collection[str]) -> None:
        self.route, self.users = route, users(route)
        self.spans = spans(groups)
        self.group_of = [n for n, span in enumerate(self.spans) for _ in span]
        #: For each group whose rate is not its own: the stage and leaf that give it, if any.
        self.owned: dict[int, tuple[Stage, int] | None] = {}
        rates = [stage for stage in route.stages if stage.rule._role == "rate"]
        for n, span in enumerate(self.spans):
            rated = [i for i in span if i in route.rates]
            scheduled = [i for i in rated if is_scheduled(route.rates[i].given("lr", i))]
            if scheduled:
                self.owned[n] = route.rates[scheduled[0]], scheduled[0]
            elif (
                not span
                and len(rates) == 1
                and not rates[0].labelled
                and is_scheduled(rates[0].hypers["lr"])
            ):
                self.owned[n] = rates[0], 0
            elif not rated and any(
                i not in route.frozen and i not in route.leaves.dormant for i in span
            ):
                self.owned[n] = None
        self._used = {
            s: {self.group_of[i] for i in s.members} for ss in self.users.values() for s in ss
        }
        self._read: dict[str, Any] = {}
        self._written: dict[int, tuple[Any, int]] = {}
        for key, stages in self.users.items():
            values = self.values(groups, key)
            for stage in [stage for stage in stages if stage.rule._specs[key].off]:
                stage.idle = stage.name not in with_state and self._is_off(stage, key, values)

    def values(self, groups: Sequence[Group], key: str) -> list[Any]:
        """Each group's value, or None where the chain's holds."""
        values = [group.get(key) for group in groups]
        for n in self.owned if key == "lr" else ():
            values[n] = None
        return values

    def _is_off(self, stage: Stage, key: str, values: list[Any]) -> bool:
        own = getattr(stage.rule, key)
        return all(is_zero(own if values[n] is None else values[n]) for n in self._used[stage])

    def read(self, groups: Sequence[Group], engine: Engine) -> bool:
        """Hand changed values to the engine. False if one turns on a stage that it lacks."""
        for key, stages in self.users.items():
            values = self.values(groups, key)
            if values == self._read.get(key):
                continue
            if any(stage.idle and stage.rule._specs[key].off for stage in stages):
                if not all(self._is_off(stage, key, values) for stage in stages if stage.idle):
                    return False
            plain = True
            for stage in stages:
                spec, used = stage.rule._specs[key], self._used[stage]
                # A group outside the stage may hold another rule's form of the value.
                mine = (
                    values
                    if len(stages) == 1
                    else [v if n in used else None for n, v in enumerate(values)]
                )
                numbers, all_plain = self._numbers(stage, key, mine)
                plain, valid = plain and all_plain, [value is not None for value in mine]
                for part, column in enumerate(numbers):
                    name = key if spec.size is None else f"{key}.{part}"
                    engine.replace((stage.name, name), column, self.group_of, valid)
            # A tensor may change in place, so it is read every time.
            self._read[key] = plain and [v.copy() if type(v) is list else v for v in values]
        return True

    def _numbers(self, stage: Stage, key: str, values: list[Any]) -> tuple[list[Tensor], bool]:
        """A vector over the groups for each part of a value, and whether all were plain numbers."""
        spec, device = stage.rule._specs[key], self.route.leaves.device
        if spec.size or not all(
            type(value) is float and spec.low < value < spec.high for value in values
        ):
            filler = 0.0 if spec.size is None else (0.0,) * spec.size
            values = [
                filler if value is None else checked(stage, key, value, f"parameter group {n}")
                for n, value in enumerate(values)
            ]
        parts = [values] if spec.size is None else list(zip(*values, strict=True))
        if any(isinstance(value, Tensor) for part in parts for value in part):
            return [torch.stack([as_scalar(v, device) for v in part]) for part in parts], False
        made = [torch.tensor(part, dtype=torch.float64, device="cpu") for part in parts]
        return [vector.to(device, non_blocking=True) for vector in made], True

    def _rate(self, n: int, state: State) -> Any:
        stage, leaf = self.owned[n]  # type: ignore[misc]
        group = stage.labels[stage.label_of.get(leaf, 0)]
        rate = resolve(
            stage, "lr", stage.hypers["lr"], group, state[stage.name], self.route.leaves.device
        )
        # Reading a number from an accelerator would make the step wait for it.
        return rate.item() if rate.is_cpu else rate.detach().clone()

    def write(self, groups: Sequence[Group], state: State) -> None:
        """Show the next update's rate in each group whose rate the chain owns."""
        known: dict[Any, Any] = {}
        for n, source in self.owned.items():
            if source is not None:
                key = source[0], source[0].label_of.get(source[1])
                groups[n]["lr"] = known[key] = known[key] if key in known else self._rate(n, state)
            rate = groups[n]["lr"]
            self._written[n] = rate, version_of(rate) if isinstance(rate, Tensor) else 0

    def inherit(self, other: Dials) -> None:
        self._written = {n: mark for n, mark in other._written.items() if n in self.owned}

    def wrote(self, groups: Sequence[Group], n: int) -> bool:
        """Whether a group's rate is the very object that `write` left there."""
        rate = groups[n]["lr"]
        mark = self._written.get(n, (None, 0))
        return rate is mark[0] and not (isinstance(rate, Tensor) and version_of(rate) != mark[1])

    def guard(self, groups: Sequence[Group], state: State) -> None:
        """Raise if something else has set a rate that the chain owns."""
        for n, source in self.owned.items():
            if self.wrote(groups, n):
                continue
            rate, where = groups[n]["lr"], f"parameter group {groups[n].get('name', n)!r}"
            last = self._written.get(n, (rate if source is None else None, 0))[0]
            if source is None and rate != last:
                raise ValueError(
                    f"{where} got lr={rate!r} from outside, but the chain has no learning-rate "
                    "stage for it; end the chain with scale_by_lr, or drop the scheduler"
                )
            unchanged = rate is None or (isinstance(last, float) and rate == last)
            if source is not None and not unchanged and rate != self._rate(n, state):
                raise two_owners(where, rate)
