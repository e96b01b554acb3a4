"""A stage: one rule at one place in a chain, with its leaves."""

from __future__ import annotations

from typing import Any

import torch

from gradtx.core.hyper import is_scheduled, is_zero
from gradtx.core.rule import BaseRule

#: The stage that the adapter puts first, which only counts gradients.
COUNTER = "_step"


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
    """One rule at one place in a chain. Nothing changes it once routing is over."""

    def __init__(self, name: str, index: int, rule: BaseRule, scope: Scope, opens: bool) -> None:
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
        self.missing_is_zero = False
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

    def hyper(self, name: str, label: str | None) -> Any:
        """The hyperparameter `name` for one label, with None as the number that it stands for."""
        given = self.hypers[name]
        value = given[label] if isinstance(given, dict) else given
        return self.rule._specs[name.partition(".")[0]].none if value is None else value

    def is_scalar(self, key: str, per_leaf: bool) -> bool:
        """Whether an entry of its state is part of the scalar work, rather than of its own."""
        if per_leaf:
            return key in self.tallies
        return not self.rule._whole_tree or key in self.shared

    def outcome(self) -> tuple[object, ...]:
        """What selectors decided for this stage."""
        return self.offered, self.chosen, self.labels, self.label_of, self.picked


def whole_leaves_only(stage: Stage, path: str, kind: str) -> ValueError:
    return ValueError(
        f"{stage.name} works on whole real leaves, but {path!r} is {kind}; send that leaf to an "
        "elementwise rule with partition()"
    )


def key_of(name: str, group: str | None) -> str:
    """The state key of a shared value."""
    return name if group is None else f"{name}/{group}"
