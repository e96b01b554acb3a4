"""The tensors that a stage keeps for one leaf: their forms, first values and shards."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.declarations import Along
from gradtx.core.hyper import is_zero
from gradtx.core.rules.maths import finite_part
from gradtx.core.rules.matrices import Matrices
from gradtx.core.tensors.form import (
    LeafForm,
    is_sharded,
    leaf_form,
    sharded_like,
    working,
    working_dtype,
)
from gradtx.core.tensors.noise import positions
from gradtx.core.tensors.resharding import placed_like, whole
from gradtx.core.tensors.scales import placed_scales
from gradtx.core.tensors.shards import as_slot_of, mesh_dims_of, own_part, slot_splits
from gradtx.core.tensors.storage import (
    SCALE,
    blocks_for,
    draws_for,
    per_block,
    to_bfloat16,
    to_int8,
)
from gradtx.core.torch_private import is_transformed
from gradtx.graph.methods import Argument, MethodTracer
from gradtx.graph.nodes import Kind
from gradtx.graph.tracer import example
from gradtx.routing.stage import Stage

#: A tensor's shape and dtype.
Form: TypeAlias = "tuple[tuple[int, ...], torch.dtype]"
Firsts: TypeAlias = "Mapping[str, float | Tensor | Along]"


class Slots(NamedTuple):
    #: As they are stored, with the scales of those in int8.
    forms: dict[str, Form]
    #: For those that are vectors along an axis of the leaf, that axis.
    along: dict[str, int]


def _firsts(stage: Stage, i: int, param: Tensor) -> Firsts:
    firsts = dict(stage.rule.slots(param))
    for name, first in stage.row_slots.items():
        if name in firsts:
            raise ValueError(f"{stage.name} has {name!r} in slots() and row_slots(); rename one")
        firsts[name] = param.new_full(
            stage.matrices.get(i, Matrices(0)).row_shape(param.shape), first
        )
    stage.refuse_namesakes(firsts)
    return firsts


def _storage_of(stage: Stage, name: str) -> torch.dtype | None:
    return None if stage.rule.keeps_exact(name) else stage.storage


def _valueless(leaf: LeafForm) -> Tensor:
    """Zeros that take no memory. A meta tensor would not mix with a rule's own tensors."""
    zero = torch.zeros((), dtype=working_dtype(leaf.dtype), device=leaf.device)
    return zero.expand(leaf.real_shape)


def slots_for(stage: Stage, i: int, leaf: LeafForm) -> Slots:
    """A member's slots, were it of this form, without making them."""
    forms: dict[str, Form] = {}
    along: dict[str, int] = {}
    if not stage.has_slots:
        return Slots(forms, along)
    shape, dtype, probe = leaf.real_shape, working_dtype(leaf.dtype), _valueless(leaf)
    for name, first in _firsts(stage, i, probe).items():
        if not isinstance(first, Tensor):
            stage.filled_slots.add(name)
        if isinstance(first, Along):
            if not -len(shape) <= first.axis < len(shape):
                raise ValueError(f"{stage.name}: {name!r} is {first}, but a leaf has shape {shape}")
            forms[name], along[name] = ((shape[first.axis],), dtype), first.axis % len(shape)
        elif not isinstance(first, Tensor) or (first.ndim == 0 and shape):
            forms[name] = (shape, dtype)
        else:
            forms[name] = (tuple(first.shape), first.dtype)
        storage = _storage_of(stage, name)
        if storage is not None and first is not probe and forms[name][1].is_floating_point:
            forms[name] = (forms[name][0], storage)
            if storage is torch.int8:
                forms[name + SCALE] = ((blocks_for(math.prod(forms[name][0])),), torch.float32)
    return Slots(forms, along)


def _stored(
    storage: torch.dtype | None, first: float | Tensor | Along, values: Tensor
) -> dict[str, Tensor]:
    """A slot's first value as it is stored, by suffix of its name. `values` are the leaf's."""
    if first is values:
        return {"": finite_part(values)}
    if storage is not None and is_zero(first):  # Spare a model's worth of rounding.
        parts = {"": torch.zeros_like(values, dtype=storage)}
        if storage is torch.int8:
            parts[SCALE] = values.new_zeros(blocks_for(values.numel()), dtype=torch.float32)
        return parts
    if isinstance(first, Along):
        slot = values.new_full((values.shape[first.axis],), first.first)
    elif not isinstance(first, Tensor):
        slot = torch.full_like(values, first)
    elif first.ndim == 0 and values.ndim:
        slot = torch.zeros_like(values) + first.to(values.dtype)
    else:
        slot = first.clone()
    if storage is None or not slot.is_floating_point():
        return {"": slot}
    draws = draws_for(slot.new_zeros((), dtype=torch.int32), positions(slot))
    if storage is torch.bfloat16:
        return {"": to_bfloat16(slot, draws)}
    parts = to_int8(slot, draws)
    return parts | {SCALE: per_block(parts[SCALE])}


def _reads_values(stage: Stage, i: int, probe: Tensor) -> bool:
    """Whether `slots` computes with its leaf's values. A slot may also be the leaf itself."""
    tracer = MethodTracer(pointwise=False)
    form = Argument(Kind.ELEMENT, probe.dtype, tuple(probe.shape))
    leaf = tracer.argument("param", form, example((), probe.dtype).expand(probe.shape))

    def call() -> tuple[dict[str, Tensor], dict[str, Any]]:
        _firsts(stage, i, leaf)
        return {}, {}

    trace = tracer.traced(call)
    readers = [node for node in trace.graph.nodes if tracer.value_of(leaf) in node.reads]
    return trace.obstacle is not None or not all([n.name.endswith("_like") for n in readers])


def _needs_values(stage: Stage, i: int, probe: Tensor, firsts: Firsts) -> bool:
    computed = [first for first in firsts.values() if isinstance(first, Tensor)]
    if all([first is probe for first in computed]):
        return False
    return is_transformed() or _reads_values(stage, i, probe)


def _shown(stage: Stage, i: int, param: Tensor) -> Tensor:
    """What `slots` gets. A float32 copy of a large 16-bit leaf could be a run's peak of memory."""
    if param.dtype.itemsize == 2 and not is_transformed() and param.is_contiguous():
        probe = _valueless(leaf_form(param))
        firsts = _firsts(stage, i, probe)
        copies = any([first is probe for first in firsts.values()])
        if not (copies or _needs_values(stage, i, probe, firsts)):
            return probe
    return working(param)


def initial_slots(stage: Stage, i: int, param: Tensor) -> dict[str, Tensor]:
    """One member's slots at their first values."""
    if is_sharded(param):
        return _initial_shards(stage, i, param, working(param))
    values = _shown(stage, i, param)
    return {
        name + suffix: part
        for name, first in _firsts(stage, i, values).items()
        for suffix, part in _stored(_storage_of(stage, name), first, values).items()
    }


def _initial_shards(stage: Stage, i: int, param: Any, local: Tensor) -> dict[str, Tensor]:
    """The rule sees the whole leaf's shape. It is gathered only if the rule reads its values."""
    probe = _valueless(leaf_form(param))
    firsts = _firsts(stage, i, probe)
    plain = {name: local if first is probe else first for name, first in firsts.items()}
    plain = {k: v for k, v in plain.items() if v is local or not isinstance(v, (Tensor, Along))}
    slots: dict[str, dict[str, Tensor]] = {}
    for name, first in plain.items():
        parts = slots[name] = _stored(_storage_of(stage, name), first, local)
        parts[""] = sharded_like(parts[""], param)
        if SCALE in parts and isinstance(first, (int, float)):  # All the elements are one number.
            size = (blocks_for(probe.numel()),)
            parts[SCALE] = local.new_full(size, abs(first), dtype=torch.float32)
    if len(plain) < len(firsts):
        shown = working(whole(param)) if _needs_values(stage, i, probe, firsts) else probe
        for name, first in _firsts(stage, i, shown).items():
            if name not in plain:
                parts = slots[name] = _stored(_storage_of(stage, name), first, shown)
                parts[""] = _cut(stage, i, name, parts[""], param)
    for parts in [parts for parts in slots.values() if SCALE in parts]:
        parts[SCALE] = placed_scales(parts[SCALE], parts[""])
    return {name + suffix: part for name in firsts for suffix, part in slots[name].items()}


def _cut(stage: Stage, i: int, name: str, slot: Tensor, param: Tensor) -> Tensor:
    """A whole slot of a sharded leaf, as this rank keeps it."""
    form, dims = leaf_form(param), mesh_dims_of(param)
    splits = slot_splits(
        dims, slot.shape, form.real_shape, slots_for(stage, i, form).along.get(name)
    )
    local = own_part(slot, dims, splits).clone(memory_format=torch.contiguous_format)
    if slot.shape == param.shape:
        return sharded_like(local, param)
    return as_slot_of(param, local, slot.shape, splits)


def placed_as_slot(stage: Stage, i: int, name: str, slot: Any, param: Tensor) -> Tensor:
    """A whole or sharded slot, sharded as the stage keeps it for `param`. All ranks must call."""
    if stage.tree_rule or not is_sharded(param) or slot.shape == param.shape:
        return placed_like(slot, param)
    if not is_sharded(slot):
        return _cut(stage, i, name, slot, param)
    like = _cut(stage, i, name, torch.empty(slot.shape, device="meta"), param)
    return placed_like(slot, like)
