"""A chain's state: `{stage: {shared name: tensor, slot name: {path: tensor}}}`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.core.form import bare, blank, sharded_like, working, working_dtype
from gradtx.core.hyper import Adaptive, as_scalar, value_at
from gradtx.core.route import Route, Stage, key_of
from gradtx.core.storage import SCALE, rows_for, stored_whole
from gradtx.core.tree import NAMESPACE, Leaves, listing

State: TypeAlias = "dict[str, dict[str, Any]]"
#: A tensor's shape and dtype.
Form: TypeAlias = "tuple[tuple[int, ...], torch.dtype]"


def scalar_dtype(first: Any) -> torch.dtype:
    """The dtype in which a tally or shared value is kept."""
    if isinstance(first, Tensor):
        return torch.float64 if first.is_floating_point() else first.dtype
    return {bool: torch.bool, int: torch.int64}.get(type(first), torch.float64)


def _start(first: Any, leaves: Leaves) -> Tensor:
    # Made from a leaf, so that under vmap each member has its own from the start. One that members
    # shared would change strides after a step, and a compiled step would compile again.
    like = bare(leaves.tensors[0]) if leaves.tensors else torch.empty(0, device=leaves.device)
    if isinstance(first, Tensor):
        return like.new_zeros(first.shape, dtype=scalar_dtype(first)) + first.to(
            like.device, scalar_dtype(first)
        )
    return like.new_full((), first, dtype=scalar_dtype(first))


def _per_label(value: Any, group: str | None) -> Any:
    return value[group] if isinstance(value, dict) else value


def _adaptives(stage: Stage, groups: list[Any]) -> Iterator[tuple[Any, Adaptive, dict[str, str]]]:
    """Each hyperparameter with a memory: its group, itself, and the memory's state keys."""
    for name, given in stage.hypers.items():
        for group in groups:
            value = _per_label(given, group)
            if isinstance(value, Adaptive):
                yield group, value, {k: key_of(f"{name}_{k}", group) for k in value.start()}


def resolve(
    stage: Stage, name: str, given: Any, group: Any, held: dict[str, Any], device: torch.device
) -> Tensor:
    """One hyperparameter's value for one group at the next update, as a 0-d float64 tensor."""
    value = _per_label(given, group)
    if value is None:
        value = stage.rule._specs[name.partition(".")[0]].none
    if not (isinstance(value, Adaptive) or callable(value)):
        return as_scalar(value, device)
    step = as_scalar(held[key_of("step", group)], device)
    step = step + stage.rule._ahead if stage.rule._ahead else step
    if isinstance(value, Adaptive):
        memory = {k: held[key_of(f"{name}_{k}", group)].to(device) for k in value.start()}
        return value.at(step, memory)
    return value_at(value, step)


def initial_shared(stage: Stage, leaves: Leaves) -> dict[str, Any]:
    """The part of a stage's first state that belongs to no leaf."""
    held = {
        key_of(name, group): _start(first, leaves)
        for name, first in stage.shared.items()
        for group in stage.labels
    }
    for _, adaptive, keys in _adaptives(stage, stage.labels):
        held.update({keys[k]: _start(first, leaves) for k, first in adaptive.start().items()})
    hypers = stage.hypers
    for name in stage.rule.reports:
        for group in stage.labels if name in hypers else ():
            first = resolve(stage, name, hypers[name], group, held, leaves.device)
            held[key_of(name, group)] = _start(first.detach(), leaves)
    return held


def initial_slots(stage: Stage, param: Tensor) -> dict[str, Tensor]:
    """One leaf's slots at their first values."""
    if not stage.rule._has_slots():
        return {}
    values = working(param)
    slots = {}
    for name, first in stage.rule.slots(values).items():
        if not isinstance(first, Tensor):
            slot = torch.full_like(values, first)
        elif first.ndim == 0 and values.ndim:
            slot = torch.zeros_like(values) + first.to(values.dtype)
        else:
            slot = first.clone()
        if stage.rule.elementwise and slot.shape != values.shape:
            raise ValueError(
                f"{stage.name}'s slot {name!r} does not have its leaf's shape; set "
                "elementwise = False on the rule"
            )
        parts = {"": slot}
        if stage.storage is not None and first is not values and slot.is_floating_point():
            parts = stored_whole(stage.storage, slot, slot.new_zeros((), dtype=torch.int32))
        slots.update({name + k: sharded_like(part, param) for k, part in parts.items()})
    return slots


def initial_stage(route: Route, stage: Stage, members: list[int]) -> dict[str, Any]:
    """A stage's first state, with entries for these leaves."""
    leaves = route.leaves
    held = initial_shared(stage, leaves)
    if stage.rule._opaque:
        params = {leaves.paths[i]: leaves.tensors[i] for i in members}
        return {**held, **stage.rule._init_tree(params)}  # type: ignore[attr-defined]
    for i in members:
        entries = {name: _start(first, leaves) for name, first in stage.tallies.items()}
        for name, tensor in {**entries, **initial_slots(stage, leaves.tensors[i])}.items():
            held.setdefault(name, {})[leaves.paths[i]] = tensor
    return held


def initial(route: Route, stages: list[Stage]) -> State:
    """The first state. A stage that keeps nothing has no entry."""
    state = {stage.name: initial_stage(route, stage, stage.members) for stage in stages}
    return {name: held for name, held in state.items() if held}


def form_of(tensor: Tensor) -> Form:
    return tuple(tensor.shape), tensor.dtype


def slot_forms(stage: Stage, param: Tensor) -> dict[str, Form]:
    """The shape and dtype of each of a leaf's slots, without making them."""
    if not stage.rule._has_slots():
        return {}
    dtype = working_dtype(param.dtype)
    shape = tuple(param.shape) + ((2,) if param.is_complex() else ())
    # An elementwise rule's slots do not depend on the shape, so one element tells them all.
    probe_shape = (1,) if stage.rule.elementwise else shape
    probe = torch.empty(probe_shape, dtype=dtype, device="meta")
    forms = {}
    for name, first in stage.rule.slots(probe).items():
        if not isinstance(first, Tensor) or first.ndim == 0:
            forms[name] = (shape, dtype)
        else:
            forms[name] = (shape if stage.rule.elementwise else tuple(first.shape), first.dtype)
        if stage.storage is not None and first is not probe and forms[name][1].is_floating_point:
            forms[name] = (forms[name][0], stage.storage)
            if stage.storage is torch.int8:
                forms[name + SCALE] = ((rows_for(math.prod(forms[name][0])),), torch.float32)
    return forms


def expected(route: Route, stage: Stage) -> dict[str, Any]:
    """The shape and dtype of every entry of a stage's state."""
    forms: dict[str, Any] = {}
    for name, first in stage.shared.items():
        form = (tuple(first.shape) if isinstance(first, Tensor) else (), scalar_dtype(first))
        forms.update({key_of(name, group): form for group in stage.labels})
    for _, adaptive, keys in _adaptives(stage, stage.labels):
        forms.update({keys[k]: ((), scalar_dtype(v)) for k, v in adaptive.start().items()})
    tallies = {name: ((), scalar_dtype(first)) for name, first in stage.tallies.items()}
    known: dict[Any, dict[str, Form]] = {}
    for i in stage.members:
        param = route.leaves.tensors[i]
        like = (tuple(param.shape), param.dtype)
        if torch.compiler.is_compiling():
            known, like = {}, ((), param.dtype)  # Symbolic sizes are not hashable.
        if like not in known:
            known[like] = {**tallies, **slot_forms(stage, param)}
        for name, form in known[like].items():
            forms.setdefault(name, {})[route.leaves.paths[i]] = form
    return forms


def _compare(held: Any, forms: Any, where: str, problems: list[str]) -> None:
    if not isinstance(forms, dict):
        if not isinstance(held, Tensor):
            problems.append(f"{where} is a {type(held).__name__}, not a tensor")
        elif form_of(held) != forms:
            problems.append(
                f"{where} is {held.dtype} of shape {tuple(held.shape)}, but should be {forms[1]} "
                f"of shape {forms[0]}"
            )
        return
    if not isinstance(held, dict):
        problems.append(f"{where} is a {type(held).__name__}, not a dict")
        return
    for key, form in forms.items():
        if key not in held:
            inside = f" (for {listing(list(form), 3)})" if isinstance(form, dict) and form else ""
            problems.append(f"{where}[{key!r}]{inside} is missing")
        elif form is not None and not (
            isinstance(held[key], Tensor) and form_of(held[key]) == form
        ):
            _compare(held[key], form, f"{where}[{key!r}]", problems)
    problems.extend([f"{where}[{key!r}] is not expected" for key in held if key not in forms])


def check(route: Route, state: Any) -> list[Stage]:
    """The stages that run on this state. Raises unless it is a state of this chain and leaves."""
    if not isinstance(state, dict):
        raise TypeError(f"state must be the dict that tx.init returned; got {type(state).__name__}")
    seen = None
    if not torch.compiler.is_compiling():
        tensors, spec = optree.tree_flatten(state, namespace=NAMESPACE)  # type: ignore[arg-type,var-annotated]
        seen = spec, [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in tensors]
        if seen == route.checked[0]:
            return route.checked[1]
    stages = route.running(state)
    forms: dict[str, Any] = {}
    for stage in stages:
        if stage.rule._opaque:
            wanted = _expected_opaque(route, stage, state.get(stage.name, {}))
        else:
            wanted = expected(route, stage)
        if wanted:
            forms[stage.name] = wanted
    problems: list[str] = []
    _compare(state, forms, "state", problems)
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise ValueError(
            f"this state was not made for this chain and these params: {'; '.join(problems[:8])}"
            f"{more}. The order is update(grads, state, params); to start anew use tx.init(params)"
        )
    if seen is not None:
        route.checked[:] = seen, stages
    return stages


def _expected_opaque(route: Route, stage: Stage, held: dict[str, Any]) -> dict[str, Any]:
    # Only running the user's init would tell more than that the paths are this stage's.
    paths = {route.leaves.paths[i] for i in stage.members}
    return {
        name: {path: None for path in entry if path in paths} if isinstance(entry, dict) else None
        for name, entry in held.items()
    }


def _held_labels(stage: Stage, held: dict[str, Any], name: str) -> list[Any]:
    """The groups that the state has a value of `name` for: without leaves, routing cannot tell."""
    if not stage.labelled:
        return [None] if name in held else []
    return [key[len(name) + 1 :] for key in held if key.startswith(f"{name}/")]


def _require(route: Route, state: State) -> None:
    names = [stage.name for stage in route.stages]
    foreign = [name for name in state if name not in names]
    lacking = [
        stage.name
        for stage in route.running(state)
        if stage.shared and stage.labels and stage.name not in state
    ]
    if foreign or lacking:
        raise ValueError(
            f"this state was not made for this chain: they differ in {listing(foreign + lacking)}"
        )


def heard(route: Route) -> list[str]:
    """The events that some stage listens for."""
    events = []
    for stage in route.stages:
        events += list(stage.rule.events)
        for given in stage.hypers.values():
            for value in given.values() if isinstance(given, dict) else [given]:
                events += list(value.events) if isinstance(value, Adaptive) else []
    return events


def observe(route: Route, state: State, events: dict[str, Any], shrink: bool = False) -> State:
    """The state after `events`. Entries that they do not touch are the same tensors.

    With `shrink`, a slot that a stage no longer needs takes no memory. That changes its strides,
    which would make a compiled `update` compile again.
    """
    _require(route, state)
    known = heard(route)
    for event in events:
        if event not in known:
            listens = listing(sorted(set(known))) or "no events"
            raise TypeError(f"no stage listens for {event!r}; this chain listens for {listens}")
    new = {}
    for name, held in state.items():
        new[name] = {k: dict(v) if isinstance(v, dict) else v for k, v in held.items()}
    for stage in route.stages:
        if stage.name not in new:
            continue
        held = new[stage.name]
        mine = {event: events[event] for event in stage.rule.events if event in events}
        for key, entry in stage.rule.hear(held, mine).items() if mine else ():
            if isinstance(entry, dict):
                empty = blank if shrink else torch.zeros_like
                entry = {p: empty(held[key][p]) if t is None else t for p, t in entry.items()}
            held[key] = entry
        for group, adaptive, keys in _adaptives(stage, _held_labels(stage, held, "step")):
            if any(event in events for event in adaptive.events):
                step = held[key_of("step", group)].to(torch.float64)
                memory = adaptive.hear(step, {k: held[key] for k, key in keys.items()}, events)
                held.update({key: memory[k].to(held[key].dtype) for k, key in keys.items()})
    return new


def metrics(route: Route, state: State) -> dict[str, Tensor]:
    """Copies of the reported values, so that a later in-place step leaves them alone."""
    _require(route, state)
    found: dict[str, Tensor] = {}
    for stage in route.stages:
        held = state.get(stage.name, {})
        for name in stage.rule.reports:
            for group in _held_labels(stage, held, name):
                suffix = "".join(
                    [f"/{part}" for part in (*stage.branch, group) if part is not None]
                )
                key, repeat = name + suffix, 1
                while key in found:
                    repeat += 1
                    key = f"{name}_{repeat}{suffix}"
                found[key] = held[key_of(name, group)].clone()
    return found
