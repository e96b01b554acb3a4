"""A partition's branch as an optimizer of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import methodcaller
from typing import Any

import torch

from gradtx.adapter import state as layout
from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.groups import regroup
from gradtx.adapter.groups.chain import chain_values, users
from gradtx.adapter.groups.shown import as_shown, is_shown
from gradtx.adapter.groups.table import take_numbers
from gradtx.adapter.names import Group, spans, title
from gradtx.adapter.parameter_state import stored
from gradtx.checkpoint import loading
from gradtx.checkpoint.report import LoadReport
from gradtx.core.torch_private import run_hooks
from gradtx.routing.route import Route


def _members(route: Route, label: str) -> set[int]:
    if label not in route.branches:
        known = ", ".join(map(repr, route.branches)) or "none, as the chain has no partition"
        raise ValueError(f"{label!r} names no branch; the branches are {known}")
    return set(route.branches[label])


def _split(whole: ChainOptimizer, label: str) -> None:
    """Give the branch groups of its own."""
    run_state = whole._run_state
    route, groups = run_state.route(whole), whole.param_groups
    members, parts = _members(route, label), regroup.as_they_are(groups)
    resting = {*route.frozen, *route.leaves.dormant} - members
    for part in list(parts):
        inside = [i for i in part.members if i in members]
        outside = [i for i in part.members if i not in members]
        if inside and not resting.issuperset(outside):
            if "initial_lr" in groups[part.source]:
                raise ValueError(
                    f"{title(groups[part.source], part.source)} must be split for the branch "
                    f"{label!r}, but a scheduler drives it; call branch() before building any"
                )
            name = label if part.name is None else f"{part.name}/{label}"
            parts[part.source] = part._replace(members=outside)
            parts.append(regroup.Part(part.source, name, inside))
    if len(parts) > len(groups):
        new = regroup.rearranged(groups, run_state.numbers.rows(groups), run_state.names, parts)
        for row in new.rows:
            row.is_made = False
        route = run_state.route_over(new.groups, run_state.with_state(whole), names=new.names)
        take_numbers(route, new.groups, new.rows)
        run_state.commit_groups(whole, new)
        run_state.refresh(whole, route)


class Branch(torch.optim.Optimizer):
    """It has nothing of its own. Its checkpoint is the whole optimizer's.

    Loading one takes only the branch's part. A scheduler on a branch works under Lightning only if
    all the branches are returned as optimizers, with manual optimization.
    """

    whole: ChainOptimizer
    label: str

    def __init__(self, whole: ChainOptimizer, label: str) -> None:
        _split(whole, label)
        route = whole._run_state.route(whole)
        # Schedulers cycle `betas` if the defaults have them, and else `momentum`.
        used = [key for key in users(route) if chain_values(route, _members(route, label), key)]
        self.whole, self.label, self.defaults = whole, label, {}
        self.__setstate__({})  # Makes the tables of hooks.
        first = [*self.param_groups, whole.defaults][0]
        self.defaults.update({key: first.get(key) for key in {"lr", *used}})

    def __reduce_ex__(self, protocol: object) -> Any:
        defaults = {k: as_shown(v) if is_shown(v) else v for k, v in self.defaults.items()}
        return methodcaller("branch", self.label), (self.whole,), {"defaults": defaults}

    def __repr__(self) -> str:
        return f"{self.whole!r}.branch({self.label!r})"

    def _places(self) -> list[int]:
        groups = self.whole.param_groups
        members = _members(self.whole._stepper.route(self.whole), self.label)
        return [n for n, span in enumerate(spans(groups)) if not members.isdisjoint(span)]

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [self.whole.param_groups[n] for n in self._places()]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.whole.state

    @property
    def _opt_called(self) -> bool:
        """Whether a scheduler has seen a step, which may have been the whole optimizer's."""
        return layout.has_stepped(self.state)

    @_opt_called.setter
    def _opt_called(self, _: bool) -> None:
        pass

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add it to the whole optimizer, whose labels decide which branch it is in."""
        self.whole.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        return self.whole.step(closure, only=self.label, **inputs)  # type: ignore[call-overload]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.whole.zero_grad(set_to_none, only=self.label)

    def train(self) -> None:
        self.whole.train()  # type: ignore[attr-defined]

    def eval(self) -> None:
        self.whole.eval()  # type: ignore[attr-defined]

    def evaluating(self) -> AbstractContextManager[None]:
        return self.whole.evaluating()  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        run_hooks(self, "state_dict_pre")
        return run_hooks(self, "state_dict_post", self.whole.state_dict())

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load a checkpoint of the whole optimizer, but leave the other branches as they are."""
        whole, run_state = self.whole, self.whole._run_state
        load = loading.from_checkpoint(
            run_state, whole, run_hooks(self, "load_state_dict_pre", dict(state_dict))
        )
        report = load.settle(strict)
        run_state.tidy(whole)
        route, places = load.route, self._places()
        members, (entries, header, _) = _members(route, self.label), load.state
        for n in set(range(len(whole.param_groups))).difference(places):
            load.groups.groups[n] = dict(whole.param_groups[n])
        for i in set(range(len(route.leaves))) - members:
            entries[route.leaves.paths[i]] = stored(whole.state.get(route.leaves.tensors[i], {}))
        others = {s.name for s in route.stages if s.branch and members.isdisjoint(s.offered)}
        header |= {k: v for k, v in run_state.header(whole).items() if layout.stage_of(k, others)}
        load.commit(run_state, whole)
        run_hooks(self, "load_state_dict_post")
        return report
