"""Runs a rule's `apply_to_matrices`: each matrix on one rank, in a batch of its shape."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from gradtx.core.tensors.shards import Lane
from gradtx.core.torch_private import is_transformed
from gradtx.ranks.exchange import Deal, Hand, Item, Piece
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.leaf import checked_step, fitted
from gradtx.step.whole.batches import capacity
from gradtx.step.whole.frame import WholeLeaf
from gradtx.step.whole.sharing import lanes_for, leaf_piece, slot_piece
from gradtx.step.whole.stacking import Busy, branches_taken

#: A leaf's update under `None`, and its slots for rows by name.
Tensors = dict[Hashable, Tensor]


def _joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


class _Run(NamedTuple):
    """Some matrices of one shape from one leaf. A batch replaces the tensors with its results."""

    leaf: WholeLeaf
    tensors: Tensors


class _Batch(WholeLeaf):
    """What `apply_to_matrices` reads. A scalar that differs has an entry for each matrix."""

    def __init__(self, runs: Sequence[_Run]) -> None:
        super().__init__(runs[0].leaf.frame, runs[0].leaf.index)
        self._runs, self._counts = runs, [run.tensors[None].shape[0] for run in runs]
        self._tensors = {key: _joined([r.tensors[key] for r in runs]) for key in runs[0].tensors}

    def _refuse(self, what: str) -> NoReturn:
        raise AttributeError(
            f"apply_to_matrices reads {what}, but it has only scalars and row_slots(); do the work "
            "on elements in apply"
        )

    def read(self, operand: p.Operand) -> Tensor | None:
        self._refuse(f"the leaf's {operand}")

    def own_path(self) -> str:
        self._refuse("x.path")

    def decoded(self, stage: Stage, name: str) -> Tensor:
        return self._tensors[name] if name in self._tensors else self._refuse(f"x.{name}")

    def statistic(self, stage: Stage, name: str) -> Tensor | None:
        return None

    def scalar(self, scalar: p.Scalar) -> Tensor:
        entries = [run.leaf.scalar(scalar) for run in self._runs]
        if self.frame.branches_on(scalar) or all([entry is entries[0] for entry in entries]):
            return entries[0]
        each = [entry for entry, n in zip(entries, self._counts, strict=True) for _ in range(n)]
        return torch.stack(each).reshape(len(each), 1, 1)

    def apply_to_matrices(self, on: p.StagePlan) -> None:
        stage, rule = on.stage, on.stage.matrix_rule
        assert rule is not None
        found = self.run(on, rule.apply_to_matrices, self._tensors[None], p.AFTER_MEASURE)
        names = [str(name) for name in self._tensors if name is not None]
        update, slots = checked_step(stage, "apply_to_matrices", found, names, "row_slots")
        for key, value in [(None, update), *slots.items()]:
            value = fitted(stage, key or "update", self.path, value, self._tensors[key], self.dtype)
            for run, part in zip(self._runs, value.split_with_sizes(self._counts), strict=True):
                run.tensors[key] = part


def _most(matrices: Tensor) -> int:
    """How many matrices like these go in a batch."""
    return max(1, capacity(matrices.device, True) // math.prod(matrices.shape[1:]))


def _in_batches(on: p.StagePlan, runs: Sequence[_Run]) -> None:
    # A transform's flags cannot be read, and the compiler's sizes cannot be hashed.
    apart = torch.compiler.is_compiling() or (is_transformed() and on.stage.branches_on)
    step, batches = p.Map(on, "matrices"), [[run] for run in runs] if apart else []
    open_: dict[Hashable, tuple[list[_Run], int]] = {}
    for run in () if apart else runs:
        own = run.tensors[None]
        count, rows, columns = own.shape
        key = rows, columns, run.leaf.dtype, own.device, branches_taken(step, run.leaf)
        batch, room = open_.get(key, ([], 0))
        if count > room:
            batch, room = [], _most(own)
            batches.append(batch)
        batch.append(run)
        open_[key] = batch, room - count
    for batch in batches:
        _Batch(batch).apply_to_matrices(on)


def _runs(leaf: WholeLeaf, block: Tensors) -> list[_Run]:
    """Some matrices of one shape, cut so that each run fits in a batch."""
    if block[None].shape[0] == 1:
        return [_Run(leaf, block)]
    parts = zip(*[tensor.split(_most(block[None])) for tensor in block.values()], strict=True)
    return [_Run(leaf, dict(zip(block, own, strict=True))) for own in parts]


def _worked(on: p.StagePlan, leaves: Sequence[WholeLeaf], hand: Hand) -> Hand:
    """The results for whole matrices. `leaves` has the leaf of each item."""
    blocks: dict[int, list[list[_Run]]] = {}
    for n, tensors in [(n, own) for n, own in hand.items() if own[None].numel()]:
        cut = map(on.stage.matrices[leaves[n].index].cut, tensors.values())
        blocks[n] = [
            _runs(leaves[n], dict(zip(tensors, own, strict=True))) for own in zip(*cut, strict=True)
        ]
    _in_batches(on, [run for own in blocks.values() for runs in own for run in runs])
    results = dict(hand)
    for n, own in blocks.items():
        results[n] = {}
        for key, like in hand[n].items():
            joined = _joined([_joined([run.tensors[key] for run in runs]) for runs in own], 1)
            results[n][key] = joined.reshape_as(like)
    return results


def _items(
    on: p.StagePlan, leaf: WholeLeaf, update: Tensor, lanes: tuple[Lane, ...]
) -> tuple[tuple[Lane, ...], list[Item]]:
    """The lanes along which a leaf's matrices are to be dealt, and the items that they make."""
    stack, shape = on.stage.matrices[leaf.index].stack, leaf.form.real_shape
    pieces: dict[Hashable, Piece] = {None: leaf_piece(leaf, update, lanes)}
    pieces |= {name: slot_piece(leaf, on, name, lanes) for name in on.stage.row_slots}
    # A lane that splits the stack leaves each matrix whole, and on one rank.
    settled = [axis for axis in range(stack) if shape[axis] > 1]
    dealt = [n for n, lane in enumerate(lanes) if lane.axis not in settled]
    ranks = math.prod([lanes[n].size for n in dealt])

    def slabs(piece: Piece) -> list[Piece]:
        splits = tuple([piece.splits[n] for n in dealt])
        return [
            Piece(
                slab,
                tuple([slab.shape[k] if k in settled else n for k, n in enumerate(piece.shape)]),
                splits,
            )
            for slab in (piece.local.tensor_split(ranks) if 0 in settled else [piece.local])
        ]

    parts = zip(*map(slabs, pieces.values()), strict=True)
    return tuple([lanes[n] for n in dealt]), [dict(zip(pieces, s, strict=True)) for s in parts]


def apply_to_matrices(on: p.StagePlan, busy: Sequence[Busy]) -> Mapping[int, Tensors]:
    """This rank's part of each leaf's update and slots for rows."""
    stage, names = on.stage, on.stage.row_slots
    alone: Hand = {}
    shared: dict[tuple[Lane, ...], list[tuple[WholeLeaf, Item]]] = {}
    for n, (leaf, update) in enumerate(busy):
        update = leaf.for_matrices(stage, update)
        lanes = lanes_for(stage, leaf.frame.params[leaf.index])
        if lanes:
            lanes, items = _items(on, leaf, update, lanes)
            # Each piece says how it is split, so leaves that are split otherwise can go together.
            lanes = tuple([lane._replace(axis=None) for lane in lanes])
            shared.setdefault(lanes, []).extend([(leaf, item) for item in items])
        else:
            alone[n] = {None: update, **{name: leaf.decoded(stage, name) for name in names}}
    leaves = [leaf for leaf, _ in busy]
    results = {leaves[n].index: own for n, own in _worked(on, leaves, alone).items()}
    for lanes, owned in shared.items():
        deal, leaves = Deal(lanes, [item for _, item in owned]), [leaf for leaf, _ in owned]
        worked = _worked(on, leaves, deal.gathered())
        back = deal.returned(worked, (None, *names), [leaf.dtype for leaf in leaves])
        slabs: dict[int, list[Tensors]] = {}
        for n, leaf in enumerate(leaves):
            slabs.setdefault(leaf.index, []).append(back[n])
        for i, own in slabs.items():
            results[i] = {key: _joined([slab[key] for slab in own]) for key in own[0]}
    return results
