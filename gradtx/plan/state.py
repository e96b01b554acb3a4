"""A chain's state: `{stage: {shared name: tensor, slot name: {path: tensor}}}`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.device import moved
from gradtx.core.form import LeafForm, is_sharded, sharded_like, to_local, working, working_dtype
from gradtx.core.hyper import Adaptive, as_scalar, is_fixed, is_zero, value_at
from gradtx.core.noise import positions
from gradtx.core.rule import BaseTreeRule
from gradtx.core.storage import SCALE, blocks_for, dither, encode, per_block
from gradtx.core.tree import Flat, Leaves, listing
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage, key_of, whole_leaves_only

State: TypeAlias = dict[str, dict[str, Any]]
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
    like = to_local(leaves.tensors[0]) if leaves.tensors else torch.empty(0, device=leaves.device)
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


def initial_shared(stage: Stage, leaves: Leaves) -> dict[str, Any]:
    """The part of a stage's first state that belongs to no leaf."""
    held = {
        key_of(name, group): _start(first, leaves)
        for name, first in stage.shared.items()
        for group in stage.labels
    }
    for _, adaptive, keys in adaptives(stage, stage.labels):
        held.update({keys[k]: _start(first, leaves) for k, first in adaptive.start().items()})
    for name in stage.reports.values():
        for group in stage.labels if name in stage.hypers else ():
            first = resolve(stage, name, group, held, leaves.device)
            held[key_of(name, group)] = _start(first.detach(), leaves)
    return held


def _slots(stage: Stage, param: Tensor) -> Mapping[str, float | Tensor]:
    slots = stage.rule.slots(param)
    stage.refuse_namesakes(slots)
    return slots


def initial_slots(stage: Stage, path: str, param: Tensor) -> dict[str, Tensor]:
    """One leaf's slots at their first values."""
    values = working(param)
    slots = {}
    for name, first in _slots(stage, values).items():
        if stage.storage is not None and is_zero(first):  # Spare a model's worth of rounding.
            slots[name] = sharded_like(torch.zeros_like(values, dtype=stage.storage), param)
            if stage.storage is torch.int8:
                blocks = blocks_for(values.numel())
                slots[name + SCALE] = values.new_zeros(blocks, dtype=torch.float32)
            continue
        if not isinstance(first, Tensor):
            slot = torch.full_like(values, first)
        elif first.ndim == 0 and values.ndim:
            slot = torch.zeros_like(values) + first.to(values.dtype)
        else:
            slot = first.clone()
        if slot.shape != values.shape and is_sharded(param):
            raise whole_leaves_only(stage, path, "sharded")
        parts = {"": slot}
        if stage.storage is not None and first is not values and slot.is_floating_point():
            noise = dither(slot.new_zeros((), dtype=torch.int32), positions(slot))
            parts = encode(stage.storage, slot, noise)
            parts |= {SCALE: per_block(parts[SCALE])} if SCALE in parts else {}
        slots.update({name + k: sharded_like(part, param) for k, part in parts.items()})
    return slots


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


def initial_per_leaf(route: Route, stage: Stage, members: list[int]) -> dict[str, Any]:
    """The rest of a stage's first state, for these leaves."""
    leaves = route.leaves
    held: dict[str, Any] = {}
    if stage.tree_rule:
        params = {leaves.paths[i]: leaves.tensors[i] for i in members}
        return initial_of_tree(stage.tree_rule, params)
    for name, first in stage.tallies.items() if members else ():
        start = _start(first, leaves)
        held[name] = {leaves.paths[i]: start.clone() for i in members}
    for i in members if stage.has_slots else ():
        path = leaves.paths[i]
        for name, tensor in initial_slots(stage, path, leaves.tensors[i]).items():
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


def slot_forms(stage: Stage, leaf: LeafForm) -> dict[str, Form]:
    """The shape and dtype of each of a leaf's slots, without making them."""
    if not stage.has_slots:
        return {}
    shape, dtype = leaf.real_shape, working_dtype(leaf.dtype)
    probe = torch.empty(shape, dtype=dtype, device="meta")
    forms = {}
    for name, first in _slots(stage, probe).items():
        if not isinstance(first, Tensor) or (first.ndim == 0 and shape):
            forms[name] = (shape, dtype)
        else:
            forms[name] = (tuple(first.shape), first.dtype)
        if stage.storage is not None and first is not probe and forms[name][1].is_floating_point:
            forms[name] = (forms[name][0], stage.storage)
            if stage.storage is torch.int8:
                forms[name + SCALE] = ((blocks_for(math.prod(forms[name][0])),), torch.float32)
    return forms


def expected(route: Route, stage: Stage) -> dict[str, Any]:
    """The shape and dtype of every entry of a stage's state."""
    return route.derived(("state forms", stage.name), lambda: _forms(route.leaves, stage))


def template(route: Route, stage: Stage) -> dict[str, Any]:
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
        forms, have = template(route, stage), partial.get(stage.name, {})
        per_leaf = {name: form for name, form in forms.items() if isinstance(form, dict)}
        lacking = {p for name, form in per_leaf.items() for p in form.keys() - have.get(name, ())}
        members, first = [i for i in stage.members if paths[i] in lacking], {}
        if members or forms.keys() - per_leaf.keys() - have.keys():
            first = initial_shared(stage, route.leaves)
            first |= initial_per_leaf(route, stage, stage.members if stage.tree_rule else members)
        held = {name: have[name] if name in have else first.get(name) for name in forms}
        for name, form in per_leaf.items():
            found = first.get(name, {}) | have.get(name, {})
            held[name] = {path: found[path] for path in form}
        state.update({stage.name: held} if held else {})
    return state


def _forms(leaves: Leaves, stage: Stage) -> dict[str, Any]:
    forms: dict[str, Any] = {}
    for name, first in stage.shared.items():
        form = (tuple(first.shape) if isinstance(first, Tensor) else (), scalar_dtype(first))
        forms.update({key_of(name, group): form for group in stage.labels})
    for _, adaptive, keys in adaptives(stage, stage.labels):
        forms.update({keys[k]: ((), scalar_dtype(v)) for k, v in adaptive.start().items()})
    tallies = {name: ((), scalar_dtype(first)) for name, first in stage.tallies.items()}
    known: dict[LeafForm | None, dict[str, Form]] = {}
    for i in stage.members:
        like: LeafForm | None = leaves.forms[i]
        if torch.compiler.is_compiling():
            known, like = {}, None  # Symbolic sizes are not hashable.
        if like not in known:
            known[like] = {**tallies, **slot_forms(stage, leaves.forms[i])}
        for name, form in known[like].items():
            forms.setdefault(name, {})[leaves.paths[i]] = form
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
