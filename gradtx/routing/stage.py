"""A stage: one rule at one place in a chain, with its leaves."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import torch
from torch import Tensor

from gradtx.core.cache import cached_property
from gradtx.core.declarations import Input, Need, Role
from gradtx.core.hyper import Seed, Spec, is_scheduled, is_zero
from gradtx.core.record import Record, is_vouched, plain_data
from gradtx.core.rules.base import BaseMatrixRule, BaseRule, BaseTreeRule, defines
from gradtx.core.rules.matrices import Matrices, clean_blocks
from gradtx.core.rules.view import Lookup, View
from gradtx.core.select import clean_labels, clean_selector, clean_selectors
from gradtx.core.trees.leaves import leaves_of, listing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def declared(rule: BaseRule, name: str) -> Any:
    """One of a rule's declarations. A field of that name is the rule's own business."""
    return getattr(BaseRule, name) if name in rule._fields else getattr(rule, name)


def words(declaration: str | Iterable[str]) -> tuple[Any, ...]:
    """The names in a declaration. One may stand alone, as it does when a tuple lacks its comma."""
    return (declaration,) if isinstance(declaration, str) else tuple(declaration)


def _has_built_in_maths(rule: BaseRule) -> bool:
    """Whether a rule is one of gradtx's, or a subclass of one."""
    own = [cls for cls in type(rule).__mro__ if cls not in (BaseRule, BaseTreeRule)]
    with_maths = [cls for cls in own if "apply" in vars(cls) or "update_tree" in vars(cls)]
    return any([is_vouched(cls) for cls in with_maths])


def _has_methods(cls: type) -> bool:
    own = [
        item for name, item in vars(cls).items() if not name.startswith("__") or "getattr" in name
    ]
    return any([callable(item) or hasattr(item, "__get__") for item in own])


def _as_input(declaration: Input | float | None) -> Input:
    if isinstance(declaration, Input):
        return declaration
    return Input() if declaration is None else Input(declaration)


class Constant(NamedTuple):
    """A number for each of a stage's leaves."""

    values: list[float | int | bool]
    dtype: torch.dtype


class Scope:
    """Where in the nest of combinators a stage stands."""

    def __init__(
        self,
        members: list[int],
        branch: tuple[str, ...] = (),
        gates: tuple[str, ...] = (),
        storage: tuple[torch.dtype, Seed] | None = None,
    ) -> None:
        self.members, self.branch, self.gates, self.storage = members, branch, gates, storage

    def narrowed(self, members: list[int], *branch: str) -> Scope:
        return Scope(members, self.branch + branch, self.gates, self.storage)

    def behind(self, gate: Stage) -> Scope:
        return Scope(self.members, self.branch, (*self.gates, gate.name), self.storage)

    def stored_as(self, dtype: torch.dtype, seed: Seed) -> Scope:
        return Scope(self.members, self.branch, self.gates, (dtype, seed))


class Stage:
    """One rule at one place in a chain."""

    def __init__(self, name: str, index: int, rule: BaseRule, scope: Scope, opens: bool) -> None:
        self.name, self.index, self.rule, self.opens = name, index, rule, opens
        self.branch, self.gates = scope.branch, scope.gates
        #: The innermost gate around the stage, or "".
        self.level = scope.gates[-1] if scope.gates else ""
        #: It is not of the user's chain: whoever runs that has put it in front, or at the end.
        self.hidden = False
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
        #: Numbers that routing has found, each with a value for every member.
        self.constants: dict[str, Constant] = {}
        #: For each field of blocks, their sizes in the leaves that have any.
        self.blocks: dict[str, dict[int, tuple[int, ...]]] = {}
        #: If the rule works on matrices, how it reads each member.
        self.matrices: dict[int, Matrices] = {}
        #: If it is idle: the selectors that would need names that its leaves lack, were it to run.
        self.wanting_names: list[str] = []
        #: The slots that start as a plain number, once `slots` has been asked.
        self.filled_slots: set[str] = set()
        #: The calls of its methods that have been seen to overwrite nothing.
        self.tried: set[Hashable] = set()
        #: What has been found out about its methods, if they are traced only once.
        self.traces: dict[Hashable, Any] = {}
        self._read_declarations()
        self._read_hyperparameters()
        self._lay_out_state(scope.storage if self.has_slots and not self.keeps_master else None)

    def _refuse_misshapen(self) -> None:
        if not isinstance(self.rule.inputs, Mapping):
            raise TypeError(f"{self.name}.inputs must be a dict, such as {{'loss': None}}")
        for method in ("slots", "tallies", "shared"):
            if not callable(getattr(self.rule, method)):
                raise TypeError(f"{self.name}.{method} must be a method that returns the dict")

    def _read_declarations(self) -> None:
        rule = self.rule
        self._refuse_misshapen()
        self.role: Role | None = declared(rule, "role")
        self.needs: tuple[Need, ...] = words(declared(rule, "needs"))
        self.branches_on: tuple[str, ...] = words(declared(rule, "branches_on"))
        self.events: tuple[str, ...] = words(declared(rule, "events"))
        self.draws: int = declared(rule, "draws")
        self.inputs = {name: _as_input(one) for name, one in rule.inputs.items()}
        #: The scalar that each of its metrics shows.
        reports = rule.reports
        self.reports = (
            dict(reports) if isinstance(reports, Mapping) else {k: k for k in words(reports)}
        )
        self.tree_rule = rule if isinstance(rule, BaseTreeRule) else None
        self.per_example = isinstance(rule, BaseTreeRule) and rule.per_example
        self.private = isinstance(rule, BaseTreeRule) and rule.private
        #: Its taps that lie before a private stage's noise, each with that stage's name.
        self.barred: dict[str, str] = {}
        self.matrix_rule = rule if isinstance(rule, BaseMatrixRule) else None
        self.row_slots = dict(rule.row_slots()) if isinstance(rule, BaseMatrixRule) else {}
        self.has_slots = defines(rule, "slots") or bool(self.row_slots)
        #: The methods that it has for statistics.
        self.measures: tuple[str, ...] = ("measure",) if defines(rule, "measure") else ()
        if defines(rule, "measure_again"):
            self.measures = "measure", "measure_again"
        self.keeps_master = defines(rule, "master_param")
        #: It leaves the updates as they are, so it has no map.
        own_kind = isinstance(rule, (BaseTreeRule, BaseMatrixRule))
        self.watches = not (self.opens or own_kind or defines(rule, "apply"))
        #: `x.param` has 0 for an infinite weight, which would make a built-in rule's update NaN.
        changes_updates = not (self.watches or self.opens or self.keeps_master)
        self.has_built_in_maths = _has_built_in_maths(rule)
        self.sees_finite_weights = changes_updates and self.has_built_in_maths
        #: It gives a leaf without a gradient an update, or only moves that leaf's state on.
        takes_missing = declared(rule, "missing_is_zero") and not self.watches
        self.fills_missing = takes_missing and self.role != "final"
        #: It is a gate that joins the gradients of several steps.
        self.accumulates = self.opens and self.fills_missing
        self.follows_missing = takes_missing and self.role == "final"
        #: Its process group: of ranks that hold the same leaves, or of those that hold others.
        group, shares = getattr(rule, "process_group", None), declared(rule, "shares_work")
        self.replicas: ProcessGroup | None = group if shares else None
        self.peers: ProcessGroup | None = None if shares else group
        #: Its class is gradtx's own, or is declared to be as pure: see `vouch_for`.
        self.vouched = is_vouched(type(rule))

        if self.role is not None:
            self._refuse_unknown("role", self.role, get_args(Role))
        for need in self.needs:
            self._refuse_unknown("need", need, get_args(Need))
        if self.role == "rate" and "lr" not in rule._specs:
            raise ValueError(f"{self.name} has the role 'rate', but no field lr; subclass Descent")

    def _refuse_unknown(self, what: str, word: str, known: Sequence[str]) -> None:
        if word not in known:
            raise ValueError(f"{self.name} has the {what} {word!r}; use {listing(known, 20)}")

    def _read_hyperparameters(self) -> None:
        #: The hyperparameters as given, with a tuple's parts as `betas.0`, `betas.1`.
        self.hypers: dict[str, Any] = {}
        #: A hyperparameter of 0 turns the stage off.
        self.idle = False
        for key, spec in self.rule._specs.items():
            value = getattr(self.rule, key)
            self.idle = self.idle or (spec.off and is_zero(value))
            if isinstance(value, str):  # One of its words, which the rule reads from itself.
                continue
            if spec.size is None:
                self.hypers[key] = value
            else:
                self.hypers.update({f"{key}.{i}": part for i, part in enumerate(value)})
        #: The same, or a group's 0 could.
        self.may_be_off = self.idle or any([s.off and s.group for s in self.rule._specs.values()])
        #: In a user's rule, those that a group may set and that it has not yet read from `x`.
        self.unread = [k for k, spec in self.rule._specs.items() if spec.group and not self.vouched]
        self.labelled = getattr(self.rule, "labels", None) is not None

    def _lay_out_state(self, stored: tuple[torch.dtype, Seed] | None) -> None:
        rule = self.rule
        #: The dtype in which its slots are stored, if not that of the arithmetic.
        self.storage = None if stored is None else stored[0]
        #: Whether the rule reads `x.step`; and whether anything does.
        self.shows_step = rule.clocked or (self.draws > 0 and not rule.counts)
        ticks = self.shows_step or self.role == "rate" or stored is not None
        self.clocked = ticks or is_scheduled(tuple(self.hypers.values()))
        #: The shared values that `x` shows as the state has them.
        self.own_shared = {**({"seed": getattr(rule, "seed", 0)} if self.draws else {})}
        self.own_shared.update(rule.shared())
        self.tallies = {**({"count": 0} if rule.counts else {}), **rule.tallies()}
        self.shared: dict[str, Any] = {
            **({"step": 0} if self.clocked else {}),
            **{name: 0.0 for name in self.reports.values()},
            **({} if stored is None else {"storage_seed": stored[1]}),
            **self.own_shared,
        }
        #: The shared values that no step reads: they are kept for `metrics` alone.
        self.only_reported = [
            name for name in self.reports.values() if name not in (*self.own_shared, "step")
        ]
        self.refuse_namesakes(())

    def refuse_namesakes(self, slots: Iterable[str]) -> None:
        """Raise if `x` would have two things under one name."""
        kinds: dict[str, Iterable[str]] = {
            "a hyperparameter": self.rule._specs,
            "an input": self.inputs,
            "a tally": self.tallies,
            "a shared value": self.own_shared,
            "the leaf itself": ["param"],
            "the incoming gradient": self.taps,
            "a slot": slots,
        }
        seen: dict[str, str] = {}
        for kind, names in kinds.items():
            for name in names:
                if name in seen:
                    raise ValueError(
                        f"{self.name}: x.{name} would be both {seen[name]} and {kind}; rename one"
                    )
                seen[name] = kind

    @property
    def touched_rows_only(self) -> bool:
        """A subclass with other maths must declare it anew, or rows would be skipped in silence."""
        for cls in type(self.rule).__mro__:
            if "touched_rows_only" in vars(cls):
                return bool(declared(self.rule, "touched_rows_only"))
            if any([method in vars(cls) for method in ("apply", "measure", "measure_again")]):
                break
        return False

    def _held_objects(self) -> list[Any]:
        """What the rule's methods can reach through `self`, besides hyperparameters and data."""
        rule, selectors = self.rule, (clean_selector, clean_selectors, clean_labels, clean_blocks)
        routed = {*rule._specs, *[name for name, clean in rule._cleaners if clean in selectors]}
        fields: Any = [getattr(rule, name) for name in rule._fields if name not in routed]
        items = [x for x in leaves_of(fields)[0] if callable(x) or isinstance(x, Tensor)]
        return [item for item in items if plain_data(item) is None]

    @property
    def is_built_in(self) -> bool:
        """Whether all its maths is vouched for, and reads no function or tensor from outside."""
        return self.vouched and not self._held_objects()

    @cached_property
    def trace_once(self) -> bool:
        """Whether its methods do the same at every step. New methods need a new declaration."""
        for cls in type(self.rule).__mro__:
            if is_vouched(cls) or cls in (Record, object):
                continue
            if "trace_once" in vars(cls):
                return bool(declared(self.rule, "trace_once"))
            if _has_methods(cls):
                return False
        return not any(map(callable, self._held_objects()))

    @property
    def takes_sparse(self) -> bool:
        return self.rule.sparse or self.touched_rows_only

    def layout_of(self, leaf: int) -> Hashable:
        """All that its methods can tell leaves of one form apart by, but for the path."""
        return self.matrices.get(leaf), *[sizes.get(leaf) for sizes in self.blocks.values()]

    def inputs_of(self, kind: str) -> list[str]:
        """The names of its inputs of one kind."""
        return [name for name, one in self.inputs.items() if one.kind == kind]

    def view(self, lookup: Lookup) -> View:
        def guarded(name: str) -> Any:
            if name in self.barred:
                raise ValueError(
                    f"{self.name} reads the gradients before {self.barred[name]} adds its noise, "
                    "so its steps would not be private; use a rule that reads only what comes "
                    "after that stage, and put wrappers after it too"
                )
            return lookup(name)

        def noting(name: str) -> Any:
            self.unread = [key for key in self.unread if key != name.partition(".")[0]]
            return guarded(name)

        watched = not torch.compiler.is_compiling() and self.unread
        return View(self.name, self.rule._specs, noting if watched else guarded)

    def given(self, name: str, leaf: int) -> Any:
        """The field `name` as the chain gives it to one leaf."""
        value = getattr(self.rule, name)
        return value[self.labels[self.label_of[leaf]]] if isinstance(value, dict) else value

    def hyper(self, name: str, label: str | None) -> Any:
        """The hyperparameter `name` for one label, with None as the number that it stands for."""
        given = self.hypers[name]
        value = given[label] if isinstance(given, dict) else given
        return self.spec(name).none if value is None else value

    def spec(self, name: str) -> Spec:
        """What the hyperparameter `name`, or the tuple that it is part of, may hold."""
        return self.rule._specs[name.partition(".")[0]]

    def shares_array(self, name: str) -> bool:
        """Whether a shared value is a tensor with axes."""
        first = self.shared.get(name)
        return isinstance(first, Tensor) and first.ndim > 0

    def is_scalar(self, key: str, per_leaf: bool) -> bool:
        """Whether an entry of its state is part of the scalar work, rather than of its own."""
        if per_leaf:
            return key in self.tallies
        return self.tree_rule is None or key in self.shared

    def outcome(self) -> tuple[object, ...]:
        """What selectors decided for this stage."""
        layouts = self.blocks, self.matrices
        return self.offered, self.chosen, self.labels, self.label_of, self.constants, layouts


def bypassed_gates(stages: Sequence[Stage]) -> set[str]:
    """The gates that stop no step, since a fallback hands on their input while they are shut."""
    spans = [range(s.taps["grad"], s.index) for s in stages if s.role == "fallback" and s.taps]
    return {s.name for s in stages if s.opens and any([s.index in span for span in spans])}


def key_of(name: str, group: str | None) -> str:
    """The state key of a shared value."""
    return name if group is None else f"{name}/{group}"


def rule_name(stage: str) -> str:
    """The name of a stage's rule: its own, without branches in front or a repeat's number."""
    return re.sub(r"_\d+$", "", stage.rpartition(":")[2])
