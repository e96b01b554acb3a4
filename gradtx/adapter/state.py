"""A chain's state in torch's layout: flat entries for each parameter, and a header for the rest.

The functions here move between that and the functional layout without copying tensors.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.adapter.counterparts import TORCH_NAMES, counterpart, stages_by_leaf, torch_name
from gradtx.adapter.hidden import COUNTER
from gradtx.adapter.names import HEADER, Group
from gradtx.adapter.parameter_state import STEP, ParameterState, as_count, as_slot, stored
from gradtx.core.tensors.form import is_blank
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, rule_name
from gradtx.state import schema as states
from gradtx.state.schema import State
from gradtx.state.slots import Form
from gradtx.state.upgrade import has_exact_slots
from gradtx.transforms.moments import WEIGHT

# Between eval() and train(), the header says so and each parameter's entry has its other weights.
# Otherwise the entry has a 0 there, since torch's distributed loader fills only keys that exist.
EVALUATING, TRAINING_WEIGHTS = "evaluating", "training_weights"
VERSIONS = (1, 2)
Entry: TypeAlias = "dict[str, Any]"
#: An optimizer's `state`.
Store: TypeAlias = "MutableMapping[Tensor, Entry]"


def flat_key(stage: str, name: str) -> str:
    return STEP if stage == COUNTER else f"{stage}/{name}"


def _splits(key: object) -> Iterator[tuple[str, str]]:
    """Each way to read a flat key as a stage and a name. A label in either may have a slash."""
    if key == STEP:
        yield COUNTER, "count"
    elif isinstance(key, str):
        yield from ((key[: slash.start()], key[slash.end() :]) for slash in re.finditer("/", key))


def stage_of(key: object, stages: Collection[str]) -> tuple[str, str] | None:
    """A flat key as one of these stages and a name, unless it is someone else's."""
    return next((split for split in _splits(key) if split[0] in stages), None)


def stages_with_state(store: Mapping[Any, Entry], header: Mapping[str, Any]) -> set[str]:
    """The stages that the stored keys may belong to."""
    keys = {*header, *(key for entry in store.values() for key in _keys(entry))}
    return {stage for key in keys for stage, _ in _splits(key)}


def _keys(entry: object) -> Collection[Any]:
    return dict.keys(entry) if isinstance(entry, dict) else ()


def has_stepped(store: Mapping[Any, Entry]) -> bool:
    return any(STEP in _keys(entry) for entry in store.values())


def header_of(groups: Sequence[Group], key: str = HEADER) -> dict[str, Any] | None:
    """The shared state. Distributed checkpoints may drop it from an empty group."""
    for group in groups:
        if key in group and group["params"]:
            return group[key]
    return next((group[key] for group in groups if key in group), None)


def fingerprint(route: Route) -> str:
    """The chain's structure. The order of a partition's branches plays no part."""

    def make() -> str:
        stages = sorted(route.stages, key=lambda stage: stage.branch)
        return ",".join(stage.name for stage in stages if not stage.hidden)

    return route.derived("fingerprint", make)


def version_for(route: Route) -> int:
    """The oldest format that has all of a chain's state."""

    def find() -> int:
        return 2 if any(map(_needs_version_2, route.stages)) else 1

    return route.derived("format version", find)


def _needs_version_2(stage: Stage) -> bool:
    follows_weight = any(name.endswith(WEIGHT) for name in (*stage.tallies, *stage.shared))
    is_default_master = stage.hidden and stage.keeps_master
    return follows_weight or is_default_master or has_exact_slots(stage) or stage.rule.evaluates


def full_header(route: Route, header: Mapping[str, Any]) -> dict[str, Any]:
    """`header`, with the format's version and whatever first values it lacks."""
    first = {}
    for stage in route.running(()):
        forms = states.expected(route, stage).items()
        if any(flat_key(stage.name, k) not in header for k, f in forms if not isinstance(f, dict)):
            shared = states.initial_shared(stage, route.leaves)
            first.update({flat_key(stage.name, key): tensor for key, tensor in shared.items()})
    mode = {EVALUATING: False} if any(s.rule.evaluates for s in route.stages) else {}
    return {**first, **mode, **header, "version": version_for(route), "chain": fingerprint(route)}


class Unflattened(NamedTuple):
    state: State
    #: What else the entries hold, by path.
    others: dict[str, Entry]


def unflattened(
    entries: Mapping[str, Entry], header: Mapping[str, Any], stages: Collection[str]
) -> Unflattened:
    """Entries by path and a header, where they belong to these stages, as a functional state."""
    result = Unflattened({}, {})
    for key, value in header.items():
        if found := stage_of(key, stages):
            result.state.setdefault(found[0], {})[found[1]] = value
    homes = {key: stage_of(key, stages) for key in {k for e in entries.values() for k in e}}
    for path, entry in entries.items():
        for key, value in entry.items():
            if found := homes[key]:
                result.state.setdefault(found[0], {}).setdefault(found[1], {})[path] = value
            else:
                result.others.setdefault(path, {})[key] = value
    return result


def translated(given: Mapping[str, Any], stages: Sequence[Stage], path: str) -> Entry:
    """An entry as anyone may have written it, under gradtx's keys."""
    entry = stored(given)
    for name in TORCH_NAMES.intersection(entry):
        tables = [(stage, theirs.entries) for stage in stages if (theirs := counterpart(stage))]
        keys = [flat_key(s.name, k) for s, names in tables for k in names if names[k] == name]
        if len(keys) > 1:
            raise ValueError(f"the {name!r} of {path!r} could be any of {keys}; use one of those")
        for key in keys:
            value = as_slot(entry.pop(name))
            entry.pop(key, None)
            if value is not None:
                entry[key] = value
    return entry | ({STEP: as_count(entry[STEP])} if STEP in entry else {})


def held_state(
    route: Route, store: Store, header: Mapping[str, Any], early: Mapping[str, Entry]
) -> Unflattened:
    """What an optimizer holds, made consistent after others' edits. Some of it may be missing."""
    leaves, by_leaf = route.leaves, stages_by_leaf(route)
    entries, edited = {}, set()
    for path, param, stages in zip(leaves.paths, leaves.tensors, by_leaf, strict=True):
        given = store.get(param) or {}
        entries[path] = {**early.get(path, {}), **translated(given, stages, path)}
        if type(given) is not ParameterState:
            edited.add(path)
    held = unflattened(entries, header, {stage.name for stage in route.stages})
    for stage in [stage for stage in route.stages if stage.tallies and not stage.hidden]:
        own = held.state.setdefault(stage.name, {})
        slots = [e for name, e in own.items() if isinstance(e, dict) and name not in stage.tallies]
        for path in [leaves.paths[i] for i in stage.members]:
            started = any(path in slot for slot in slots)
            if stage.has_slots and not started:  # Its counts must not outlive its moments.
                for name in stage.tallies:
                    own.get(name, {}).pop(path, None)
            elif stage.rule.counts and path not in own.get("count", ()):
                # SGD keeps no count. All that its momentum needs to know is that it has started.
                step = entries[path].get(STEP, 1 if rule_name(stage.name) == "trace" else None)
                if step is not None and path not in early and (started or path in edited):
                    own.setdefault("count", {})[path] = as_count(step).clone()
    return held


def _recast(old: Any, form: Form) -> Any:
    # The state follows a model that was cast to another dtype.
    floats = isinstance(old, Tensor) and old.is_floating_point() and form[1].is_floating_point
    return old.to(form[1]) if floats and old.dtype != form[1] else old


def completed(route: Route, stages: Sequence[Stage], held: State) -> State:
    """The functional state of some stages, with first values for what is not there yet."""
    state = states.completed(route, stages, held)
    for stage in stages:
        for name, form in states.forms_of_state(route, stage).items():
            entry = state[stage.name][name]
            state[stage.name][name] = (
                {path: _recast(entry[path], form[path]) for path in form}
                if isinstance(form, dict)
                else _recast(entry, form)
            )
    return state


def refuse_misfits(route: Route, stages: Sequence[Stage], state: State) -> None:
    """Raise if an edit has left state that does not fit its parameter."""
    for stage in [stage for stage in stages if not stage.tree_rule]:
        per_leaf = [(k, f) for k, f in states.expected(route, stage).items() if isinstance(f, dict)]
        for name, path, form in [(k, path, f) for k, fs in per_leaf for path, f in fs.items()]:
            value = state[stage.name][name][path]
            if not isinstance(value, Tensor) or states.form_of(value) != form:
                found = repr(value)
                if isinstance(value, Tensor):
                    found = f"{value.dtype} of shape {tuple(value.shape)}"
                raise ValueError(
                    f"the state {flat_key(stage.name, name)!r} of {path!r} is {found}, but should "
                    f"be {form[1]} of shape {form[0]}; if the parameter was resized, call "
                    f"opt.replace_param(p, p), or opt.reset_state({path!r}) to start it afresh"
                )


def flattened(state: State) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The inverse of `unflattened`: entries by path, and a header."""
    entries: dict[str, Entry] = {}
    header = {}
    for stage, held in state.items():
        for name, value in held.items():
            if isinstance(value, dict):
                for path, tensor in value.items():
                    entries.setdefault(path, {})[flat_key(stage, name)] = tensor
            else:
                header[flat_key(stage, name)] = value
    return entries, header


def no_weights() -> Tensor:
    return torch.zeros((), device="cpu")


def publish(route: Route, entries: Mapping[str, Entry], store: Store) -> None:
    """Add entries by path to an optimizer's state, in place of what torch's names held there."""
    swapped = {i for stage in route.stages if stage.rule.evaluates for i in stage.members}
    for i, (path, param) in enumerate(zip(route.leaves.paths, route.leaves.tensors, strict=True)):
        if not entries.get(path):
            continue
        own = store.get(param)
        if not isinstance(own, ParameterState):
            own = store[param] = ParameterState(own)
        own.is_complex = param.is_complex()
        dict.update(own, entries[path])
        if i in swapped:
            dict.setdefault(own, TRAINING_WEIGHTS, no_weights())
        for name in TORCH_NAMES.intersection(dict.keys(own)):
            if name in map(torch_name, entries[path]):
                dict.__delitem__(own, name)


def overwrite(home: dict[str, Any], key: str, new: Tensor, old: Tensor) -> None:
    """Store a new value, in the old one's memory if possible, so that the binding stays current."""
    if new is old:
        return
    if dict.get(home, key) is old and not is_blank(old) and not is_blank(new):
        old.copy_(new)
    else:
        home[key] = new
