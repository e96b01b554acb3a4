"""Finds out whether a rule can run on a rank's part of a leaf, and gathers the leaf if not."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.rules.view import View
from gradtx.core.tensors.shards import (
    Lane,
    aligned_splits,
    is_aligned,
    is_split,
    lanes_of,
    splits_of,
)
from gradtx.core.torch_private import Spy
from gradtx.ranks.exchange import Piece
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.checks import on_trial
from gradtx.step.watch import NotElementwise, Watch, is_pointwise, name_of, tensors_in
from gradtx.step.whole.frame import Frame, WholeLeaf

T = TypeVar("T")

#: For each stage, whether its methods have been found to treat the elements of a leaf alone.
_verdicts: WeakKeyDictionary[Stage, dict[Hashable, bool]] = WeakKeyDictionary()


def lanes_for(stage: Stage, param: Tensor) -> tuple[Lane, ...]:
    """The ranks that share in a stage's work on a leaf."""
    lanes, group = lanes_of(param), stage.replicas
    if not lanes and group is not None and dist.get_world_size(group) > 1:
        return (Lane(group, dist.get_world_size(group), dist.get_rank(group)),)
    return tuple(lanes)


class Shard(WholeLeaf):
    """This rank's part of a leaf, whose tensors claim the shape of the whole."""

    def call(self, stage: Stage, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        whole = torch.empty(self.form.real_shape, dtype=g.dtype, device="meta")
        self.watch = Watch(g.shape, whole)
        return self.watch.call(partial(on_trial, stage, self.index, method), g, x)


def slot_piece(leaf: WholeLeaf, on: p.StagePlan, name: str, lanes: tuple[Lane, ...]) -> Piece:
    held = leaf.frame.state[on.stage.name][name][leaf.path]
    return Piece(leaf.decoded(on.stage, name), tuple(held.shape), splits_of(held, lanes))


def leaf_piece(leaf: WholeLeaf, local: Tensor, lanes: tuple[Lane, ...]) -> Piece:
    """For a tensor that is laid out like the leaf."""
    piece = Piece(local, leaf.form.real_shape, tuple([lane.axis for lane in lanes]))
    expected = list(piece.shape)
    for lane in lanes:
        if lane.axis is not None:
            expected[lane.axis] = lane.span(expected[lane.axis], lane.rank)[1]
    if list(local.shape) != expected:
        raise ValueError(
            f"this rank's shard of {leaf.path!r} has the shape {tuple(local.shape)}, not "
            f"{tuple(expected)} as torch.chunk would cut it; shard it with distribute_tensor"
        )
    return piece


def pieces_of(
    leaf: WholeLeaf, on: p.StagePlan, update: Tensor, lanes: tuple[Lane, ...]
) -> dict[Hashable, Piece]:
    """All the tensors that a rule could read of a leaf. The update is under `None`."""
    name, frame = on.stage.name, leaf.frame
    pieces: dict[Hashable, Piece] = {None: leaf_piece(leaf, update, lanes)}
    for operand in [o for o in on.operands.values() if o not in (p.POSITION, p.PARAM)]:
        if (local := leaf.read(operand)) is not None:
            pieces[operand] = leaf_piece(leaf, local.to(leaf.dtype), lanes)
    pieces[p.PARAM] = leaf_piece(leaf, leaf.param(), lanes)
    for slot in on.slots_of(leaf.path):
        pieces[p.Slot(name, slot)] = slot_piece(leaf, on, slot, lanes)
    for key, (local, shape) in frame.statistics.get((name, leaf.index), {}).items():
        pieces[key] = Piece(local, shape, aligned_splits(lanes, shape))
    return pieces


class Gathered(WholeLeaf):
    """A leaf whose tensors have been made whole, from `pieces_of`."""

    def __init__(self, frame: Frame, index: int, tensors: Mapping[Hashable, Tensor]) -> None:
        super().__init__(frame, index)
        self._tensors = tensors

    def read(self, operand: p.Operand) -> Tensor | None:
        return self._tensors.get(operand)

    def param(self) -> Tensor:
        return self._tensors[p.PARAM]

    def decoded(self, stage: Stage, name: str) -> Tensor:
        return self._tensors[p.Slot(stage.name, name)]

    def statistic(self, stage: Stage, name: str) -> Tensor | None:
        return self._tensors.get(name)


class _Valueless(Gathered):
    """A whole leaf of meta tensors, on which every rank comes to the same verdict."""

    read_path = False

    def own_path(self) -> str:
        self.read_path = True
        return self.path

    def slot(self, on: p.StagePlan, name: str) -> Tensor:
        slot = super().slot(on, name)
        if not is_aligned(slot.shape, self.form.real_shape):
            raise NotElementwise(f"has the slot {name!r}")
        return slot

    def scalar(self, scalar: p.Scalar) -> Tensor:
        entry = super().scalar(scalar)
        return entry if entry.ndim else entry.to("meta")

    def call(self, stage: Stage, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        watch = self.watch = Watch(g.shape, g)

        def checked(op: Any, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            shaped = [tensor for tensor in tensors_in((args, kwargs, result)) if tensor.ndim]
            alone = is_pointwise(op, args) and all([tensor.is_meta for tensor in shaped])
            if shaped and not (alone or watch.paused):
                raise NotElementwise(f"calls {name_of(op)}")
            return result

        with Spy(checked):
            return watch.call(method, g, x)

    def fits_shards(self, step: p.Reduce | p.Map) -> bool:
        update = self._tensors[None]
        try:
            if isinstance(step, p.Map):
                self.computed(step.on, update)
                return True
            found = self.measure(step, update).values()
            return all([s.is_along_axes or terms.shape == update.shape for s, terms in found])
        except Exception:  # If the fault is the rule's own, whole leaves will show it.
            return False


def needs_gathering(
    step: p.Reduce | p.Map, leaf: WholeLeaf, update: Tensor, lanes: tuple[Lane, ...]
) -> bool:
    """Whether the ranks of a leaf's lanes must work together for one step of a plan."""
    on, stage = step.on, step.on.stage
    if not stage.rule.elementwise:
        return is_split(lanes) or (isinstance(step, p.Map) and bool(lanes))
    if not is_split(lanes):
        return False
    known, method = _verdicts.setdefault(stage, {}), step.method
    alike = method, leaf.form.shape, leaf.form.dtype, stage.layout_of(leaf.index)
    key = alike if alike in known else (method, leaf.index)
    if key not in known:
        whole = {
            key: torch.empty(piece.shape, dtype=piece.local.dtype, device="meta")
            for key, piece in pieces_of(leaf, on, update, lanes).items()
        }
        trial = _Valueless(leaf.frame, leaf.index, whole)
        verdict = trial.fits_shards(step)
        key = key if trial.read_path else alike
        known[key] = verdict
    return not known[key]
