"""Routing: a transform and some leaves become a flat list of stages, each with its leaves."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradtx.core.form import is_sharded
from gradtx.core.hyper import is_scheduled, is_zero
from gradtx.core.select import assign, by_param_group, clean_selector, label, select
from gradtx.core.tree import Leaves, is_trainable, listing

if TYPE_CHECKING:
    from gradtx.core.rule import Rule
    from gradtx.core.transform import Transform


class Scope:
    """Where in the nest of combinators a stage stands."""

    def __init__(
        self,
        members: list[int],
        branch: tuple[str, ...] = (),
        gates: tuple[str, ...] = (),
        storage: tuple[torch.dtype, int] | None = None,
    ) -> None:
        self.members, self.branch, self.gates, self.storage = members, branch, gates, storage

    def narrowed(self, members: list[int], *branch: str) -> Scope:
        return Scope(members, self.branch + branch, self.gates, self.storage)

    def behind(self, gate: Stage) -> Scope:
        return Scope(self.members, self.branch, (*self.gates, gate.name), self.storage)

    def stored_as(self, dtype: torch.dtype, seed: int) -> Scope:
        return Scope(self.members, self.branch, self.gates, (dtype, seed))


class Stage:
    """One rule at one place in a chain."""

    def __init__(self, name: str, index: int, rule: Rule, scope: Scope, opens: bool) -> None:
        self.name, self.index, self.rule, self.opens = name, index, rule, opens
        self.branch, self.gates = scope.branch, scope.gates
        #: The innermost gate around the stage, or "".
        self.level = scope.gates[-1] if scope.gates else ""
        #: The leaves that reach the stage; those that its mask picks; those of them in training.
        self.offered: list[int] = []
        self.chosen: list[int] = []
        self.members: list[int] = []
        #: The stage's groups. `[None]` if it has no labels.
        self.labels: list[Any] = [None]
        self.label_of: dict[int, int] = {}
        #: Earlier points of the chain whose updates the rule reads, as `{name: stage index}`.
        self.taps: dict[str, int] = {}
        #: It works on leaves without a gradient too: by its nature, or after a stage that does.
        self.fills = False
        #: The leaves that each further selector field picks.
        self.picked: dict[str, set[int]] = {}

        #: The hyperparameters as given, with a tuple's parts as `betas.0`, `betas.1`.
        self.hypers: dict[str, Any] = {}
        for key, spec in rule._specs.items():
            value = getattr(rule, key)
            parts = (
                {key: value}
                if spec.size is None
                else {f"{key}.{i}": v for i, v in enumerate(value)}
            )
            self.hypers.update(parts)
        values = [getattr(rule, name) for name in rule._specs]
        stored = scope.storage if rule._has_slots() else None
        #: The dtype in which its slots are stored, if not that of the arithmetic.
        self.storage = None if stored is None else stored[0]
        ticks = rule.clocked or rule._role == "rate" or stored is not None
        self.clocked = ticks or is_scheduled(tuple(values))
        #: A hyperparameter of 0 turns the stage off.
        self.idle = any(s.off and is_zero(getattr(rule, k)) for k, s in rule._specs.items())
        self.labelled = getattr(rule, "labels", None) is not None
        self.tallies = {**({"count": 0} if rule.counts else {}), **rule.tallies()}
        self.shared: dict[str, Any] = {
            **({"step": 0} if self.clocked else {}),
            **{name: 0.0 for name in rule.reports},
            **({} if stored is None else {"storage_seed": stored[1]}),
            **rule.shared(),
        }

    def given(self, name: str, leaf: int) -> Any:
        """The field `name` as the chain gives it to one leaf."""
        value = getattr(self.rule, name)
        return value[self.labels[self.label_of[leaf]]] if isinstance(value, dict) else value

    def by_label(self, included: Collection[int] | None = None) -> list[list[int]]:
        """The members of each group."""
        groups: list[list[int]] = [[] for _ in self.labels]
        for i in self.members:
            if included is None or i in included:
                groups[self.label_of.get(i, 0)].append(i)
        return groups


def key_of(name: str, group: str | None) -> str:
    """The state key of a shared value."""
    return name if group is None else f"{name}/{group}"


class Route:
    """The stages of a transform, in order, for one set of leaves."""

    def __init__(self, tx: Transform, leaves: Leaves) -> None:
        self.leaves = leaves
        self.stages: list[Stage] = []
        self.frozen: set[int] = set()
        #: The forms of the last state that passed the check, and the stages that run on it.
        self.checked: list[Any] = [None, None]
        #: The leaves of each labelled branch of a partition.
        self.branches: dict[str, list[int]] = {}
        #: The stage that gave each leaf its learning rate.
        self.rates: dict[int, Stage] = {}
        self._sealed: dict[int, Stage] = {}
        self._filled: set[int] = set()
        self._finishing: dict[int, Stage] = {}
        self._repeats: dict[str, int] = {}
        tx._route(self, Scope([i for i, t in enumerate(leaves.tensors) if is_trainable(t)]))

    def holding(self, tensors: list[Tensor]) -> Route:
        """The same route for other tensors of the same form."""
        other = object.__new__(Route)
        other.__dict__.update(self.__dict__, leaves=self.leaves.holding(tensors))
        return other

    def unfrozen(self, members: list[int]) -> list[int]:
        return [i for i in members if i not in self.frozen] if self.frozen else members

    def add(self, rule: Rule, scope: Scope, opens: bool = False) -> Stage:
        """Append a stage."""
        name = ":".join((*scope.branch, type(rule).__name__))
        self._repeats[name] = self._repeats.get(name, 0) + 1
        if self._repeats[name] > 1:
            name = f"{name}_{self._repeats[name]}"
        stage = Stage(name, len(self.stages), rule, scope, opens)
        stage.offered = self.unfrozen(scope.members)
        stage.chosen = select(getattr(rule, "mask", None), self.leaves, stage.offered)
        for field, clean in rule._cleaners:
            if clean is clean_selector and field != "mask":
                stage.picked[field] = set(select(getattr(rule, field), self.leaves, stage.chosen))
        if stage.labelled:
            self._label(stage)
        stage.members = [i for i in stage.chosen if i not in self.leaves.dormant]
        self._check_order(stage)
        for i in stage.members:
            self._accept(stage, self.leaves.paths[i], self.leaves.tensors[i])
        self.stages.append(stage)
        stage.fills = rule._fills or not self._filled.isdisjoint(stage.chosen)
        self._filled.update(stage.chosen if stage.fills and not opens else ())
        return stage

    def seal(self, gate: Stage) -> None:
        """Let no later stage have the gate's leaves."""
        self._sealed.update({i: gate for i in gate.chosen})

    def assign(
        self, labels: Any, members: list[int], valued: Mapping[str, Collection[str]]
    ) -> dict[int, str]:
        """The label of each leaf, which must be among the keys of everything in `valued`."""
        assigned = assign(labels, self.leaves, members)
        for what, keys in valued.items():
            for i, name in list(assigned.items()):
                if name in keys:
                    continue
                if i not in self.leaves.dormant:
                    raise ValueError(
                        f"{self.leaves.paths[i]!r} has the label {name!r}, but {what} has values "
                        f"only for {listing(list(keys))}; add one for {name!r}"
                    )
                del assigned[i]
        return assigned

    def _label(self, stage: Stage) -> None:
        labels = getattr(stage.rule, "labels")  # noqa: B009
        hypers = stage.hypers.items()
        valued = {f"{stage.name}'s {k}": v for k, v in hypers if isinstance(v, dict)}
        assigned = self.assign(labels, stage.chosen, valued)
        if valued:
            maps = list(valued.values())
            stage.labels = [name for name in maps[0] if all(name in other for other in maps)]
        elif isinstance(labels, label):
            stage.labels = labels.declared()
        elif labels == by_param_group and self.leaves.group_names:
            stage.labels = list(dict.fromkeys(self.leaves.group_names))
        elif getattr(stage.rule, "process_group", None) is not None and labels != by_param_group:
            raise ValueError(
                f"{stage.name} has a process_group, so all ranks must know all its labels; use "
                "label(...), or give a dict with a value for each label"
            )
        else:
            stage.labels = list({name: None for name in assigned.values()})
        position = {name: k for k, name in enumerate(stage.labels)}
        stage.label_of = {i: position[name] for i, name in assigned.items()}
        stage.chosen = list(assigned)

    def _check_order(self, stage: Stage) -> None:
        role, paths = stage.rule._placement(), self.leaves.paths
        for earlier in self.stages if stage.rule._batched else ():
            if earlier.name != "_step" and not set(earlier.chosen).isdisjoint(stage.chosen):
                raise ValueError(
                    f"{stage.name} takes per-example gradients, so it goes before {earlier.name}"
                )
        for earlier in () if stage.rule._keeps_step or stage.idle else self.stages:
            final = earlier.rule._evaluates() or (
                earlier.rule._constrains and role in (None, "signed")
            )
            for i in sorted(set(stage.chosen) & set(earlier.chosen)) if final else ():
                raise ValueError(
                    f"{stage.name} would change the step of {paths[i]!r} after {earlier.name} has "
                    f"taken it as final; move it before {earlier.name}, or inside it"
                )
        for i in stage.chosen if self._sealed or role else ():
            if i in self._sealed:
                gate = self._sealed[i].name
                raise ValueError(
                    f"{stage.name} comes after {gate} for {paths[i]!r}, so it would step on the "
                    f"zeros that {gate} emits when idle; move it inside {gate}"
                )
            if role == "rate" and i in self.rates:
                raise ValueError(
                    f"{paths[i]!r} has two learning rates, from {self.rates[i].name} and "
                    f"{stage.name}, and their signs would cancel; keep one. Presets such as adam "
                    "include theirs"
                )
            if role == "penalty" and i in self.rates:
                raise ValueError(
                    f"{stage.name} comes after {self.rates[i].name} for {paths[i]!r}, so it would "
                    "push the wrong way; move it before the learning rate (for decay that the rate "
                    "does not scale, pass after_lr=True)"
                )
            if role == "rate" and i in self._finishing:
                raise ValueError(
                    f"{self._finishing[i].name} works on finished updates, but {stage.name} comes "
                    f"after it for {paths[i]!r}; move it after the learning rate"
                )
            if role == "finish":
                self._finishing[i] = stage
            if role == "rate":
                self.rates[i] = stage

    @staticmethod
    def _accept(stage: Stage, path: str, param: Tensor) -> None:
        rule = stage.rule
        if not rule.elementwise and not rule._opaque:
            if is_sharded(param) or param.is_complex():
                kind = "complex" if param.is_complex() else "sharded"
                raise ValueError(
                    f"{stage.name} works on whole real leaves, but {path!r} is {kind}; send that "
                    "leaf to an elementwise rule with partition()"
                )
        if stage.storage is torch.int8 and is_sharded(param):
            raise ValueError(
                f"int8 state cannot serve the sharded leaf {path!r}, whose blocks would depend on "
                "the sharding; store it in torch.bfloat16"
            )
        rule.accept(path, param)

    def running(self, held: Collection[str]) -> list[Stage]:
        """The stages that run: all but those that are 0 and not named in `held`."""
        return [stage for stage in self.stages if not stage.idle or stage.name in held]

    def included(self, only: Any) -> set[int] | None:
        """The leaves that the input `only=` steps, or None for all."""
        if only is None:
            return None
        names = [only] if isinstance(only, str) else list(only)
        for name in names:
            if name not in self.branches:
                known = listing(list(self.branches)) or "none, as the chain has no partition"
                raise ValueError(f"only={name!r} names no branch; the branches are {known}")
        included = {i for name in names for i in self.branches[name]}
        for stage in self.stages:
            if stage.rule._fills and len({i in included for i in stage.members}) > 1:
                raise ValueError(
                    f"only={only!r} would split the leaves of {stage.name}; put one in each branch "
                    "of the partition instead"
                )
        return included
