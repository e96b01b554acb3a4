"""A chain's state in torch's layout: flat entries for each parameter, and one dict for the rest."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.adapter.parameters import Group, Roster
from gradtx.api.rule import Rule
from gradtx.api.transform import Transform
from gradtx.core.form import copy_of, is_blank
from gradtx.core.names import unwrapped
from gradtx.core.rule import Step
from gradtx.core.tree import Leaves
from gradtx.core.view import View
from gradtx.plan import events as between_steps, state as states
from gradtx.plan.route import Routable, Route
from gradtx.plan.stage import Scope, Stage
from gradtx.plan.state import State

VERSION = 1
#: The name of the stage that is put first, which counts gradients.
COUNTER = "_step"
# Between eval() and train(), the header says so and each parameter's entry has its other weights.
EVALUATING, TRAINING_WEIGHTS = "evaluating", "training_weights"
Store: TypeAlias = "MutableMapping[Tensor, dict[str, Any]]"


class _step(Rule):
    """Counts each parameter's gradients, so that every trained parameter has some state.

    Under a `GradScaler` it also unscales them, and is a gate that an overflow shuts.
    """

    scaled: bool = False

    counts = True
    sparse = True

    @property
    def inputs(self) -> Mapping[str, float | bool]:  # type: ignore[override]
        return {"grad_scale": 1.0, "found_inf": False} if self.scaled else {}

    def derive(self, x: View) -> dict[str, Tensor]:
        if not self.scaled:
            return {}
        count = torch.where(x.found_inf, x.count - 1, x.count)
        return {"open": ~x.found_inf, "count": count, "inverse": 1 / x.grad_scale}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.inverse if self.scaled else g, {}


class _Counted(NamedTuple):
    tx: Routable

    def _route(self, route: Route, scope: Scope) -> None:
        route.add(_step(), scope, hidden=True)
        self.tx._route(route, scope)


class _Unscaled(NamedTuple):
    tx: Routable

    def _route(self, route: Route, scope: Scope) -> None:
        gate = route.add(_step(scaled=True), scope, opens=True, hidden=True)
        self.tx._route(route, scope.behind(gate))


def flat_key(stage: str, name: str) -> str:
    return "step" if stage == COUNTER else f"{stage}/{name}"


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to read a flat key as a stage and a name. A label in either may have a slash."""
    return ((key[: slash.start()], key[slash.end() :]) for slash in re.finditer("/", key))


def prefixes(keys: Iterable[Any]) -> set[str]:
    """The stages that these flat keys may belong to."""
    return {stage for key in keys if isinstance(key, str) for stage, _ in _splits(key)}


def fingerprint(route: Route) -> str:
    """The chain's structure. The order of a partition's branches plays no part."""

    def make() -> str:
        stages = sorted(route.stages, key=lambda stage: stage.branch)
        return ",".join(stage.name for stage in stages if not stage.hidden)

    return route.derived("fingerprint", make)


def template(route: Route, stage: Stage) -> dict[str, Any]:
    """The shape and dtype of each entry of a stage's state."""
    if not stage.tree_rule:
        return states.expected(route, stage)
    return {
        name: states.form_of(e) if isinstance(e, Tensor) else {p: states.form_of(e[p]) for p in e}
        for name, e in states.initial_stage(route, stage).items()
    }


def _kept(old: Any, form: states.Form) -> Any:
    # The state follows a model that was cast to another dtype.
    recast = isinstance(old, Tensor) and old.is_floating_point() and old.dtype != form[1]
    return old.to(form[1]) if recast else old


def _lacks_shared(route: Route, stage: Stage, shared: dict[str, Any]) -> bool:
    forms = states.expected(route, stage).items()
    return any(flat_key(stage.name, k) not in shared for k, f in forms if not isinstance(f, dict))


class Ledger:
    """Moves state between torch's layout and the functional one. The tensors are not copied."""

    def __init__(self, tx: Transform) -> None:
        self.tx, self.roster = tx, Roster()
        #: Entries that events set before the first step, by path. An optimizer's `state` must stay
        #: empty until then, or distributed checkpoints would take it for complete.
        self.early: dict[str, dict[str, Tensor]] = {}

    def route(
        self, groups: Sequence[Group], store: Collection[Tensor], scaled: bool = False
    ) -> Route:
        return self.tx._routed(self.roster.leaves(groups, store), _Unscaled if scaled else _Counted)

    def header(self, route: Route, shared: dict[str, Any]) -> dict[str, Any]:
        """`shared`, with the format's version and whatever first values it lacks."""
        first = {
            flat_key(stage.name, key): tensor
            for stage in route.running(())
            if _lacks_shared(route, stage, shared)
            for key, tensor in states.initial_shared(stage, route.leaves).items()
        }
        mode = {EVALUATING: False} if any(s.rule.evaluates for s in route.stages) else {}
        return {**first, **mode, **shared, "version": VERSION, "chain": fingerprint(route)}

    def stages_with_state(self, store: Store, shared: dict[str, Any]) -> set[str]:
        keys = {*shared, *(key for entries in store.values() for key in entries)}
        return prefixes(keys)

    def gather(
        self, route: Route, stages: Sequence[Stage], store: Store, shared: dict[str, Any]
    ) -> State:
        """The functional state of some stages, with first values for what is not there yet."""
        leaves, state = route.leaves, {}
        entries = {
            path: {**self.early.get(path, {}), **store.get(param, {})}
            for path, param in zip(leaves.paths, leaves.tensors, strict=True)
        }
        for stage in stages:
            forms = template(route, stage)
            keys = {name: flat_key(stage.name, name) for name in forms}
            lacking = {
                p
                for k, f in forms.items()
                if isinstance(f, dict)
                for p in f
                if keys[k] not in entries[p]
            }
            members = [i for i in stage.members if stage.tree_rule or leaves.paths[i] in lacking]
            held = (
                states.initial_shared(stage, leaves) if _lacks_shared(route, stage, shared) else {}
            )
            held |= states.initial_per_leaf(route, stage, members)
            for name, form in forms.items():
                key = keys[name]
                if isinstance(form, dict):
                    held[name] = {
                        path: _kept(entries[path][key], f)
                        if key in entries[path]
                        else held[name][path]
                        for path, f in form.items()
                    }
                elif key in shared:
                    held[name] = _kept(shared[key], form)
            if held:
                state[stage.name] = held
        return state

    def publish(self, route: Route, state: State, store: Store, shared: dict[str, Any]) -> None:
        """Put a complete functional state into torch's layout."""
        param_of = dict(zip(route.leaves.paths, route.leaves.tensors, strict=True))
        for stage, held in state.items():
            for name, entry in held.items():
                key = flat_key(stage, name)
                if isinstance(entry, Tensor):
                    shared[key] = entry
                    continue
                for path, tensor in entry.items():
                    store.setdefault(param_of[path], {})[key] = tensor
        self.early.clear()

    def from_functional(
        self, groups: Sequence[Group], state: State
    ) -> tuple[Store, dict[str, Any]]:
        """A copy of a functional state in torch's layout. Raises unless it fits."""
        paths = {
            p for held in state.values() for e in held.values() if isinstance(e, dict) for p in e
        }
        everything = self.roster.leaves(groups, ())
        known = dict(zip(everything.paths, everything.tensors, strict=True))
        # Functional training may have had other names for the parameters, or none.
        bare = dict(zip(paths, unwrapped(list(paths)), strict=True))
        names = {path: path if path in known else bare[path] for path in paths}
        names |= {other: path for path, others in self.roster.aliases.items() for other in others}
        copied = {
            stage: {
                name: {names[p]: copy_of(t) for p, t in e.items()}
                if isinstance(e, dict)
                else copy_of(e)
                for name, e in held.items()
            }
            for stage, held in state.items()
        }
        trained = {known[name] for name in names.values() if name in known and name in paths}
        route = self.route(groups, trained)
        copied |= states.initial(route, route.stages[:1])
        counts: list[Any] = [
            held["count"] for held in copied.values() if isinstance(held.get("count"), dict)
        ]
        states.check(route, copied)
        for path in counts[-1] if counts else ():
            counts[-1][path] = max(count[path] for count in counts if path in count).clone()
        store: Store = {}
        shared: dict[str, Any] = {}
        self.publish(route, copied, store, shared)
        return store, shared

    def shared_state(self, route: Route, shared: dict[str, Any]) -> State:
        """The part of the functional state that belongs to no leaf."""
        state: State = {stage.name: {} for stage in route.stages}
        for key, tensor in shared.items():
            for stage, name in _splits(key):
                if stage in state:
                    state[stage][name] = tensor
        return {name: held for name, held in state.items() if held}

    def metrics(self, shared: dict[str, Any]) -> dict[str, Tensor]:
        route = self.tx._routed(Leaves({}))
        return between_steps.metrics(route, self.shared_state(route, shared))

    def observe(
        self, groups: Sequence[Group], store: Store, shared: dict[str, Any], events: dict[str, Any]
    ) -> None:
        """Apply events to the stored state, in place where possible."""
        route = self.route(groups, store)
        listening = [s for s in route.running(()) if any(e in events for e in s.rule.events)]
        for name in {name for stage in listening for name in stage.rule.events} & set(events):
            if not (events[name] is None or isinstance(events[name], (int, float, Tensor))):
                events = {**events, name: self.roster.by_path(events[name], groups, f"the {name}")}
        before = {
            **self.shared_state(route, shared),
            **self.gather(route, listening, store, shared),
        }
        param_of = dict(zip(route.leaves.paths, route.leaves.tensors, strict=True))
        for stage, held in between_steps.observe(route, before, events, shrink=True).items():
            for name, entry in held.items():
                key, old = flat_key(stage, name), before[stage][name]
                if isinstance(entry, Tensor):
                    _overwrite(shared, key, entry, old)
                    continue
                for path, tensor in entry.items():
                    home = store.get(param_of[path]) or self.early.setdefault(path, {})
                    _overwrite(home, key, tensor, old[path])


def _overwrite(home: dict[str, Any], key: str, new: Tensor, old: Tensor) -> None:
    if new is old:
        return
    if home.get(key) is old and not is_blank(old) and not is_blank(new):
        old.copy_(new)  # So the engine need not be made again.
    else:
        home[key] = new
