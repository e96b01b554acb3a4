"""Routing: a transform and some leaves become a flat list of stages, each with its leaves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from gradtx.core.rules.base import BaseRule, defines
from gradtx.core.rules.matrices import Matrices, block_sizes, clean_blocks, stack_of
from gradtx.core.select import (
    assign,
    by_param_group,
    clean_selector,
    clean_selectors,
    label,
    select,
)
from gradtx.core.tensors.device import CPU
from gradtx.core.tensors.form import LeafForm
from gradtx.core.trees.leaves import Leaves, is_trainable, listing, real_leaves_only
from gradtx.core.trees.nameless import note_if_by_name
from gradtx.routing.order import Order, refuse_double_counting
from gradtx.routing.stage import Constant, Scope, Stage, declared

T = TypeVar("T")

#: In a stage's taps, in place of an index: which elements a sparse gradient stores.
PATTERN = -2
#: A stage without leaves is asked about this one.
EXAMPLE_PATH, EXAMPLE_FORM = "weight", LeafForm(torch.Size([2, 2]), torch.bfloat16, CPU, None)


class Routable(Protocol):
    def _route(self, route: Route, scope: Scope) -> None: ...


class Route:
    """The stages of a transform, in order, for one set of leaves."""

    def __init__(self, tx: Routable, leaves: Leaves) -> None:
        self.leaves = leaves
        self.stages: list[Stage] = []
        self.frozen: set[int] = set()
        #: The leaves of each labelled branch of a partition.
        self.branches: dict[str, list[int]] = {}
        self._order = Order(leaves.paths)
        #: The stage that gave each leaf its learning rate.
        self.rates = self._order.rates
        self._derived: dict[Hashable, Any] = {}
        self._filled: set[int] = set()
        self._repeats: dict[str, int] = {}
        trainable = [i for i, t in enumerate(leaves.tensors) if is_trainable(t)]
        tx._route(self, Scope(trainable))
        self._order.check_noise([i for i in self.unfrozen(trainable) if i not in leaves.dormant])
        refuse_double_counting(self.stages, leaves.tensors)

    def holding(self, tensors: list[Tensor]) -> Route:
        """The same route for other tensors of the same form."""
        other = object.__new__(Route)
        other.__dict__.update(self.__dict__, leaves=self.leaves.holding(tensors))
        return other

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that follows from this route and `key` alone, made once. It holds no leaf."""
        if key not in self._derived:
            self._derived.setdefault(key, make())
        return self._derived[key]

    def outcome(self) -> tuple[object, ...]:
        """All that selectors decided."""
        return self.frozen, self.branches, [stage.outcome() for stage in self.stages]

    def unfrozen(self, members: list[int]) -> list[int]:
        return [i for i in members if i not in self.frozen] if self.frozen else members

    def add(
        self,
        rule: BaseRule,
        scope: Scope,
        *,
        opens: bool = False,
        follows: int | None = None,
        beside: int | None = None,
        hidden: bool = False,
    ) -> Stage:
        """Append a stage.

        Args:
            opens: It is a gate.
            follows: The index of the stage whose input it reads as `x.grad`.
            beside: The same for `x.beside`.
            hidden: It is the adapter's own, and not of the user's chain.
        """
        stage = Stage(self._name(rule, scope), len(self.stages), rule, scope, opens)
        stage.hidden = hidden
        self._choose(stage, scope)
        self._tap(stage, follows, beside)
        self._order.check(stage)
        for i in stage.members:
            self._accept(stage, i)
        self._find_constants(stage)
        self._find_layouts(stage)
        self.stages.append(stage)
        fills = declared(rule, "missing_is_zero")
        stage.missing_is_zero = fills or not self._filled.isdisjoint(stage.chosen)
        if stage.missing_is_zero and not (opens or stage.watches or stage.follows_missing):
            self._filled.update(stage.chosen)
        return stage

    def _name(self, rule: BaseRule, scope: Scope) -> str:
        name = ":".join((*scope.branch, type(rule).__name__))
        repeats = self._repeats[name] = self._repeats.get(name, 0) + 1
        return f"{name}_{repeats}" if repeats > 1 else name

    def _choose(self, stage: Stage, scope: Scope) -> None:
        rule, paths, forms = stage.rule, self.leaves.paths, self.leaves.forms
        stage.offered = self.unfrozen(scope.members)
        if defines(rule, "covers"):
            stage.offered = [i for i in stage.offered if rule.covers(paths[i], forms[i].example())]
        wanting = self.leaves.wanting_names
        known = len(wanting)
        stage.chosen = select(getattr(rule, "mask", None), self.leaves, stage.offered)
        if stage.idle:
            stage.wanting_names, wanting[known:] = wanting[known:], []
        if stage.labelled:
            self._label(stage)
        stage.members = [i for i in stage.chosen if i not in self.leaves.dormant]

    def _tap(self, stage: Stage, follows: int | None, beside: int | None) -> None:
        if follows is not None:
            stage.taps["grad"] = follows
        if beside is not None:
            stage.taps["beside"] = beside
        if "raw_grad" in stage.needs:
            stage.taps["raw_grad"] = len([other for other in self.stages if other.hidden])
        if "pattern" in stage.needs:
            # Behind a gate that gathers gradients, the last one's pattern is not that of them all.
            gates = [other for other in self.stages if other.name in stage.gates]
            gathered = any([declared(gate.rule, "missing_is_zero") for gate in gates])
            stage.taps["pattern"] = stage.index if gathered else PATTERN

    def _find_constants(self, stage: Stage) -> None:
        rule, leaves, members = stage.rule, self.leaves, stage.members
        layouts = () if stage.matrix_rule is None else ("stacked", "flattened")
        for field, clean in rule._cleaners:
            if clean is clean_selector and field not in ("mask", *layouts):
                picked = set(select(getattr(rule, field), leaves, stage.chosen))
                stage.constants[field] = Constant([i in picked for i in members], torch.bool)
            elif clean is clean_selectors:
                picks = [set(select(one, leaves, stage.chosen)) for one in getattr(rule, field)]
                firsts = [[*[i in picked for picked in picks], True].index(True) for i in members]
                stage.constants[field] = Constant([*firsts], torch.int64)
        if not defines(rule, "constants"):
            return
        if leaves.nameless and members:
            note_if_by_name(rule.constants, leaves, members, shown=rule, valueless=True)
        found = [rule.constants(leaves.paths[i], leaves.forms[i].example()) for i in members]
        for i, own in zip(members, found, strict=True):
            numbers = all([isinstance(value, (int, float)) for value in own.values()])
            if not numbers or list(own) != list(found[0]):
                raise TypeError(
                    f"{stage.name} needs plain numbers under the same names for every leaf; for "
                    f"{leaves.paths[i]!r} it got {dict(own)}"
                )
        if not members:  # Its scalar work still runs, and needs the names.
            with suppress(Exception):  # It may know only the model's own paths.
                found = [rule.constants(EXAMPLE_PATH, EXAMPLE_FORM.example())]
        for name, first in (found[0] if found else {}).items():
            dtype = torch.bool if isinstance(first, bool) else torch.float64
            stage.constants[name] = Constant([own[name] for own in found[: len(members)]], dtype)

    def _find_layouts(self, stage: Stage) -> None:
        """How each member is read as matrices, and cut into blocks of rows."""
        rule, leaves, stacks = stage.matrix_rule, self.leaves, {}
        if rule is not None:
            stacked, flattened = [
                set(() if selector is None else select(selector, leaves, stage.chosen))
                for selector in (rule.stacked, rule.flattened)
            ]
            for i in stage.members:
                what = stage.name, leaves.paths[i], leaves.forms[i].shape
                stacks[i] = stack_of(*what, i in stacked, i in flattened)
        for field in [field for field, clean in stage.rule._cleaners if clean is clean_blocks]:
            shapes = {i: leaves.forms[i].shape for i in stage.members}
            rows = {i: shape[stacks.get(i, 0)] for i, shape in shapes.items() if shape}
            blocks = getattr(stage.rule, field)
            stage.blocks[field] = block_sizes(blocks, leaves, rows, f"{stage.name}: {field}")
        stage.matrices = {i: Matrices(n, stage.blocks["split"].get(i)) for i, n in stacks.items()}

    def seal(self, gate: Stage) -> None:
        """Let no later stage have the gate's leaves."""
        self._order.seal(gate)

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
        labels = getattr(stage.rule, "labels", None)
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
        elif stage.peers is not None and labels != by_param_group:
            raise ValueError(
                f"{stage.name} has a process_group, so all ranks must know all its labels; use "
                "label(...), or give a dict with a value for each label"
            )
        else:
            stage.labels = list({name: None for name in assigned.values()})
        position = {name: k for k, name in enumerate(stage.labels)}
        stage.label_of = {i: position[name] for i, name in assigned.items()}
        stage.chosen = list(assigned)

    def _accept(self, stage: Stage, i: int) -> None:
        rule, path, form = stage.rule, self.leaves.paths[i], self.leaves.forms[i]
        whole = stage.matrix_rule is not None or not (rule.elementwise or stage.tree_rule)
        if whole and form.dtype.is_complex:
            raise real_leaves_only(stage.name, path)
        rule.accept(path, self.leaves.tensors[i])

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
            has_buffers = "buffers" in stage.needs  # They belong to no branch.
            is_whole = stage.fills_missing or has_buffers
            if is_whole and len({i in included for i in stage.members}) > 1:
                way_out = "put one in each branch of the partition instead"
                if stage.private or has_buffers:
                    way_out = "give each branch an optimizer of its own"
                raise ValueError(f"only={only!r} would split the leaves of {stage.name}; {way_out}")
        return included
