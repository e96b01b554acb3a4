"""Makes sure, once for each binding, that overwriting one tensor cannot spoil another."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from gradtx.core.tensors import memory
from gradtx.core.tensors.device import CPU, moved, to_host
from gradtx.core.tensors.form import copy_of, is_blank, is_sharded, to_local
from gradtx.core.trees.leaves import is_trainable, stepped_twice
from gradtx.graph.tracer import building
from gradtx.program.layout import Column, StateLayout
from gradtx.program.program import Program
from gradtx.routing.route import Route
from gradtx.state.placement import moves
from gradtx.state.schema import State
from gradtx.step.plan import Slot


def unwritable(param: Tensor) -> str | None:
    """Why a parameter cannot be overwritten, and the way out, if so."""
    if param.layout is not torch.strided:
        return "is sparse; make it dense"
    if param.is_conj() or param.is_neg():
        return "is a conjugated or negated view; call clone() on it"
    if memory.repeats_itself(to_local(param)):
        return "has elements that share memory, as after expand(); call clone() on it"
    return None


def _overlapping(route: Route, state: Sequence[Tensor], in_place: bool) -> set[int]:
    """The places of the state's tensors that share memory. Raises if two stepped leaves do."""
    leaves = route.leaves
    if in_place:
        leaves.refuse_repeats()
    left_alone = {*route.frozen, *leaves.dormant}
    idle = {
        i
        for i, param in enumerate(leaves.tensors)
        if not (in_place and is_trainable(param)) or i in left_alone or unwritable(param)
    }
    order = sorted(range(len(leaves)), key=idle.__contains__)
    params = [to_local(leaves.tensors[i]) if i not in idle else leaves.tensors[i] for i in order]
    shared = set()
    for first, second in memory.overlaps([*params, *state]):
        if second >= len(order):
            shared.add(second - len(order))
        elif order[second] not in idle:
            raise stepped_twice(leaves.paths[order[first]], leaves.paths[order[second]])
    return shared


def _refuse_broken(column: Column, n: int, tensor: Tensor, param: Tensor | None) -> None:
    what = f"{column.stage.name}'s {column.key!r}" + (
        f" for {column.paths[n]!r}" if column.paths else ""
    )
    if memory.is_freed(to_local(tensor)):
        raise ValueError(f"the storage of {what} has been freed; restore it before the step")
    if (
        param is not None
        and tensor.shape == param.shape
        and (is_sharded(tensor) or is_sharded(param))
    ):
        if to_local(tensor.detach()).shape[: param.ndim] != to_local(param).shape[: param.ndim]:
            raise ValueError(f"{what} is not sharded as its parameter is; redistribute it")


def _dense_copy(tensor: Tensor, param: Tensor | None, device: torch.device) -> Tensor:
    if param is not None and param.shape == tensor.shape:
        return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)
    return tensor.detach().contiguous().to(device)


def make_writable(route: Route, layout: StateLayout, state: State, in_place: bool) -> None:
    """Refuse overlaps of parameters stepped `in_place`. Replace the state that is in the way.

    That is a tensor that shares memory with another, cannot be written, or is on the wrong device.
    A slot that is one number in memory stays so until a program writes it: see `replacements`.
    """
    leaves, tensors = route.leaves, layout.flatten(state)
    shared = _overlapping(route, [to_local(tensor) for tensor in tensors], in_place)
    stages = list({column.stage: None for column in layout.columns})
    devices = {move[:3]: move.device for move in moves(leaves, stages, state)}
    copies: list[tuple[dict[str, Tensor], str, Tensor]] = []
    for column in layout.columns:
        held, scalar = state[column.stage.name], column.is_scalar
        home, keys = (
            (held, [column.key]) if column.paths is None else (held[column.key], column.paths)
        )
        for n, (key, place) in enumerate(zip(keys, column.places, strict=True)):
            tensor = tensors[place]
            param = leaves.tensors[column.leaves[n]] if column.paths and not scalar else None
            path = None if column.paths is None else key
            device = devices.get((column.stage.name, column.key, path), tensor.device)
            _refuse_broken(column, n, tensor, param)
            if scalar:
                scattered = not tensor.is_contiguous()
            else:
                scattered = memory.repeats_itself(to_local(tensor)) and not is_blank(tensor)
            lazy = tensor.is_inference() or tensor.is_conj() or tensor.is_neg()
            if scattered:
                copies.append((home, key, _dense_copy(tensor, param, device)))
            elif lazy or place in shared or tensor.device != device:
                copies.append((home, key, copy_of(tensor, device)))
    for home, key, tensor in copies:
        home[key] = tensor


def _moved_together(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Scalars of one form. From a device, one wait serves them all."""
    stacked = torch.stack([moved(tensor, tensors[0].device) for tensor in tensors])
    arrived = to_host(stacked) if device == CPU else moved(stacked, device)
    return [part.clone() for part in arrived.unbind()]


def replacements(
    program: Program, params: Sequence[Tensor], state: Sequence[Tensor]
) -> dict[int, Tensor]:
    """By place, copies of the state's tensors that a program cannot take as they are.

    Those are scalars that are not in their home, and slots to overwrite that take no memory.
    """
    found: dict[int, Tensor] = {}
    with nullcontext() if program.differentiable else building():
        for home in program.homes:
            for _, table_places in (*home.held, *home.changed):
                places = [place - len(params) for place in table_places]
                away = [n for n in places if state[n].device != home.device and n not in found]
                if away:
                    copies = _moved_together([state[n] for n in away], home.device)
                    found.update(zip(away, copies, strict=True))
        if program.ending == "update":
            return found
        for column in program.layout.state.columns:
            if Slot(column.stage.name, column.key) in program.written or column.stage.tree_rule:
                for n, place in enumerate(column.places):
                    tensor, param = state[place], params[column.leaves[n]] if column.paths else None
                    if memory.is_plain(tensor) and is_blank(tensor):
                        found[place] = _dense_copy(tensor, param, tensor.device)
    return found
