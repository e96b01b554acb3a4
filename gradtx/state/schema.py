"""A chain's state: `{stage: {shared name: tensor, slot name: {path: tensor}}}`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.core.hyper import Adaptive, Tunable, as_scalar, is_fixed, value_at
from gradtx.core.rules.base import BaseTreeRule
from gradtx.core.tensors.device import CPU, moved
from gradtx.core.tensors.form import to_local, unwrapped
from gradtx.core.trees.leaves import Flat, Leaves, listing, refuse_sparse
from gradtx.routing.nested import starting
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, key_of
from gradtx.state.masters import master_of
from gradtx.state.moved import moved_matrices
from gradtx.state.slots import Form, Slots, initial_slots, slots_for

State: TypeAlias = dict[str, dict[str, Any]]


def scalar_dtype(first: Any) -> torch.dtype:
    """The dtype in which a tally or shared value is kept."""
    if isinstance(first, Tensor):
        return torch.float64 if first.is_floating_point() else first.dtype
    return {bool: torch.bool, int: torch.int64}.get(type(first), torch.float64)


def _start(first: Any, leaves: Leaves) -> Tensor:
    # Made from a leaf, so that under vmap each member has its own from the start. One that members
    # shared would change strides after a step, and a compiled step would compile again.
    dense = leaves.tensors and leaves.tensors[0].layout is torch.strided
    like = unwrapped(to_local(leaves.tensors[0])) if dense else torch.empty(0, device=leaves.device)
    dtype, device = scalar_dtype(first), leaves.device
    if isinstance(first, Tensor):
        return like.new_zeros(first.shape, dtype=dtype, device=device) + moved(first, device, dtype)
    return like.new_full((), first, dtype=dtype, device=device)


def adaptives(stage: Stage, groups: list[Any]) -> Iterator[tuple[Any, Adaptive, dict[str, str]]]:
    """Each hyperparameter with a memory: its group, itself, and the memory's state keys."""
    for name in [name for name, given in stage.hypers.items() if not is_fixed(given)]:
        for group in groups:
            value = stage.hyper(name, group)
            if isinstance(value, Adaptive):
                yield group, value, {k: key_of(f"{name}_{k}", group) for k in value.start()}


def schedule_keys(stage: Stage, group: str | None) -> list[str]:
    """The keys of all that `resolve` reads from a stage's state, for one group."""
    memory = [key for _, _, keys in adaptives(stage, [group]) for key in keys.values()]
    return [key_of("step", group), *memory]


def resolve(
    stage: Stage, name: str, group: str | None, held: dict[str, Any], device: torch.device
) -> Tensor:
    """One hyperparameter's value for one group at the next update, as a 0-d float64 tensor."""
    value = stage.hyper(name, group)
    if not (isinstance(value, Adaptive) or callable(value)):
        return as_scalar(value, device)
    step = as_scalar(held[key_of("step", group)], device)
    step = step + stage.spec(name).ahead if stage.spec(name).ahead else step
    if isinstance(value, Adaptive):
        memory = {k: moved(held[key_of(f"{name}_{k}", group)], device) for k in value.start()}
        return value.at(step, memory)
    return value_at(value, step)


def _needs_device(value: object) -> bool:
    """Whether a hyperparameter has a tensor on a device anywhere inside it."""
    if isinstance(value, Tunable):
        fields: Any = [getattr(value, name) for name in value._fields]
        return any(map(_needs_device, optree.tree_leaves(fields)))
    return isinstance(value, Tensor) and not value.is_cpu


def resolve_without_wait(
    stage: Stage, name: str, group: str | None, held: dict[str, Any], device: torch.device
) -> Tensor:
    """The same, on the CPU if the step is there and the hyperparameter needs no device."""
    value, step = stage.hyper(name, group), held.get(key_of("step", group))
    if device == CPU or _needs_device(value) or (step is not None and not step.is_cpu):
        return resolve(stage, name, group, held, device)
    if isinstance(value, Adaptive) or not callable(value):
        return resolve(stage, name, group, held, CPU)
    try:
        found = value(as_scalar(step, CPU) + stage.spec(name).ahead)
    except RuntimeError:  # A user's function may mix the step with a device's tensors.
        return resolve(stage, name, group, held, device)
    return as_scalar(found, CPU if not isinstance(found, Tensor) or found.is_cpu else device)


def initial_shared(stage: Stage, leaves: Leaves) -> dict[str, Any]:
    """The part of a stage's first state that belongs to no leaf."""
    if leaves.tensors and not stage.hidden:
        for i in stage.members:
            refuse_sparse(leaves.paths[i], leaves.tensors[i])
    held = {
        key_of(name, group): _start(first, leaves)
        for name, first in stage.shared.items()
        for group in stage.labels
    }
    for _, adaptive, keys in adaptives(stage, stage.labels):
        held.update({keys[k]: _start(first, leaves) for k, first in adaptive.start().items()})
    for name in stage.reports.values():
        if name in stage.hypers:
            for group in stage.labels:
                first = resolve(stage, name, group, held, leaves.device)
                held[key_of(name, group)] = _start(first.detach(), leaves)
    return held


def initial_of_tree(rule: BaseTreeRule, params: Flat) -> dict[str, Any]:
    """A copy of the first state of a rule that takes whole trees."""
    wide = {k: p.to(torch.promote_types(p.dtype, torch.float32)) for k, p in params.items()}
    held: dict[str, Any] = {}
    for name, entry in rule.start(wide).items():
        if isinstance(entry, Tensor):
            held[name] = entry.clone()
        elif not is_per_leaf(entry, params):
            raise TypeError(
                f"{rule!r}: the slot {name!r} must be a tensor or {{path: tensor}}, with paths "
                f"among {listing(list(params))}; got {entry!r}"
            )
        elif entry:
            held[name] = {path: tensor.clone() for path, tensor in entry.items()}
    return held


def is_per_leaf(entry: object, params: Flat) -> bool:
    """Whether an entry of a state has a tensor for each of some leaves."""
    return isinstance(entry, Mapping) and all(
        [path in params and isinstance(tensor, Tensor) for path, tensor in entry.items()]
    )


def _slots_of(held: Mapping[str, Any], stage: Stage, path: str) -> dict[str, Tensor]:
    """One leaf's slots, from a stage's state."""
    per_leaf = {k: v for k, v in held.items() if isinstance(v, dict) and k not in stage.tallies}
    return {name: slots[path] for name, slots in per_leaf.items() if path in slots}


def _weights(route: Route, stage: Stage, i: int, others: State) -> Tensor:
    """The leaf from which a stage starts: its master, if the `others` have one."""
    path, param = route.leaves.paths[i], route.leaves.tensors[i]
    for keeper in route.stages:
        if keeper.keeps_master and not stage.keeps_master and keeper.name in others:
            slots, forms = _slots_of(others[keeper.name], keeper, path), expected(route, keeper)
            if slots and all([form_of(t) == forms.get(k, {}).get(path) for k, t in slots.items()]):
                return master_of(keeper, path, param, slots)
    return param


def initial_per_leaf(
    route: Route, stage: Stage, members: list[int], others: State | None = None
) -> dict[str, Any]:
    """The rest of a stage's first state, for these leaves. `others` is the state so far."""
    leaves = route.leaves
    held: dict[str, Any] = {}
    if stage.tree_rule:
        params = {leaves.paths[i]: _weights(route, stage, i, others or {}) for i in members}
        with starting(route, stage):
            return initial_of_tree(stage.tree_rule, params)
    if members:
        for name, first in stage.tallies.items():
            start = _start(first, leaves)
            held[name] = {leaves.paths[i]: start.clone() for i in members}
    if stage.has_slots:
        for i in members:
            path = leaves.paths[i]
            weights = _weights(route, stage, i, others or {})
            for name, tensor in initial_slots(stage, i, weights).items():
                held.setdefault(name, {})[path] = tensor
    return held


def initial_stage(route: Route, stage: Stage) -> dict[str, Any]:
    return initial_shared(stage, route.leaves) | initial_per_leaf(route, stage, stage.members)


def initial(route: Route, stages: list[Stage]) -> State:
    """The first state. A stage that keeps nothing has no entry."""
    state = {stage.name: initial_stage(route, stage) for stage in stages}
    return {name: held for name, held in state.items() if held}


def copy_containers(state: State) -> State:
    """New dicts around the same tensors."""
    return {
        name: {
            key: dict(entry) if isinstance(entry, dict) else entry for key, entry in held.items()
        }
        for name, held in state.items()
    }


def form_of(tensor: Tensor) -> Form:
    return tuple(tensor.shape), tensor.dtype


def expected(route: Route, stage: Stage) -> dict[str, Any]:
    """The shape and dtype of every entry of a stage's state."""
    return route.derived(("state forms", stage.name), lambda: _forms(route, stage))


def forms_of_state(route: Route, stage: Stage) -> dict[str, Any]:
    """As `expected`, and also for a stage that takes whole trees, whose `start` it runs."""

    def forms() -> dict[str, Any]:
        return {
            name: form_of(e) if isinstance(e, Tensor) else {p: form_of(t) for p, t in e.items()}
            for name, e in initial_stage(route, stage).items()
        }

    if not stage.tree_rule:
        return expected(route, stage)
    return route.derived(("tree state forms", stage.name), forms)


def completed(route: Route, stages: Sequence[Stage], partial: State) -> State:
    """The state of some stages, with first values for whatever `partial` lacks."""
    state, paths = {}, route.leaves.paths
    for stage in stages:
        forms, have = forms_of_state(route, stage), partial.get(stage.name, {})
        per_leaf = {name: form for name, form in forms.items() if isinstance(form, dict)}
        lacking = {p for name, form in per_leaf.items() for p in form.keys() - have.get(name, ())}
        members, first = [i for i in stage.members if paths[i] in lacking], {}
        if members or forms.keys() - per_leaf.keys() - have.keys():
            first = initial_shared(stage, route.leaves)
            members = stage.members if stage.tree_rule else members
            first |= initial_per_leaf(route, stage, members, partial)
        held = {name: have[name] if name in have else first.get(name) for name in forms}
        for name, form in per_leaf.items():
            found = first.get(name, {}) | have.get(name, {})
            held[name] = {path: found[path] for path in form}
        if held:
            state[stage.name] = held
    return state


def _declared_slots(route: Route, stage: Stage) -> dict[int, Slots]:
    """Each member's slots. The rule is asked once for all leaves that are alike."""

    def make() -> dict[int, Slots]:
        known: dict[Hashable, Slots] = {}
        found = {}
        for i in stage.members:
            form = route.leaves.forms[i]
            # Symbolic sizes are not hashable.
            like = i if torch.compiler.is_compiling() else (form, stage.matrices.get(i))
            found[i] = known[like] = known[like] if like in known else slots_for(stage, i, form)
        return found

    return route.derived(("slots", stage.name), make)


def vector_axes(route: Route, stage: Stage) -> dict[tuple[str, str], int]:
    """For each slot that is a vector along an axis of its leaf, by name and path, that axis."""
    slots, paths = _declared_slots(route, stage), route.leaves.paths
    return {(name, paths[i]): axis for i, own in slots.items() for name, axis in own.along.items()}


def _forms(route: Route, stage: Stage) -> dict[str, Any]:
    forms: dict[str, Any] = {}
    for name, first in stage.shared.items():
        form = (tuple(first.shape) if isinstance(first, Tensor) else (), scalar_dtype(first))
        forms.update({key_of(name, group): form for group in stage.labels})
    for _, adaptive, keys in adaptives(stage, stage.labels):
        forms.update({keys[k]: ((), scalar_dtype(v)) for k, v in adaptive.start().items()})
    tallies = {name: ((), scalar_dtype(first)) for name, first in stage.tallies.items()}
    for i, slots in _declared_slots(route, stage).items():
        for name, form in {**tallies, **slots.forms}.items():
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
            isinstance(entry := held[key], Tensor) and (entry.shape, entry.dtype) == form
        ):
            _compare(entry, form, f"{where}[{key!r}]", problems)
    extra = [key for key in held if key not in forms and not _is_empty(held[key])]
    problems.extend([f"{where}[{key!r}] is not expected" for key in extra])


def _is_empty(entry: object) -> bool:
    """Whether it has no tensor, as when the leaves of a stage have all been left out."""
    return isinstance(entry, dict) and all([_is_empty(part) for part in entry.values()])


def check(route: Route, state: Any, stages: list[Stage] | None = None) -> list[Stage]:
    """The stages that run, by default those that are on or have state. Raises unless it fits."""
    if not isinstance(state, dict):
        raise TypeError(f"state must be the dict that tx.init returned; got {type(state).__name__}")
    stages = route.running(state) if stages is None else stages
    forms: dict[str, Any] = {}
    for stage in stages:
        if stage.tree_rule:
            wanted = _expected_of_tree_rule(route, stage, state.get(stage.name, {}))
        else:
            wanted = expected(route, stage)
        if wanted:
            forms[stage.name] = wanted
    problems: list[str] = []
    _compare(state, forms, "state", problems)
    if problems:
        problems = moved_matrices(route, state) or problems
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise ValueError(
            f"this state was not made for this chain and these params: {'; '.join(problems[:8])}"
            f"{more}. The order is update(grads, state, params); to start anew use tx.init(params)"
        )
    return stages


def _expected_of_tree_rule(route: Route, stage: Stage, held: dict[str, Any]) -> dict[str, Any]:
    # Only running the user's init would tell more than that the paths are this stage's.
    paths = {route.leaves.paths[i] for i in stage.members}
    return {
        name: {path: None for path in entry if path in paths} if isinstance(entry, dict) else None
        for name, entry in held.items()
    }
