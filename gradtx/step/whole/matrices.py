"""Runs a rule's `apply_to_matrices`: each matrix on one rank, in a batch of its shape."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from gradtx.core.tensors.shards import MeshDim
from gradtx.core.torch_private import is_transformed
from gradtx.ranks.exchange import Exchange, Gathered, Item, LocalPart
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.checks import fitted
from gradtx.step.whole.batches import capacity
from gradtx.step.whole.frame import AxisStatistic, WholeLeaf
from gradtx.step.whole.sharing import LeafUpdate, leaf_part, mesh_dims_for, slot_part
from gradtx.step.whole.stacking import branches_taken

#: A leaf's update under `None`, and its slots for rows by name.
Tensors = dict[Hashable, Tensor]


def _joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


class _SameShape(NamedTuple):
    """Some matrices of one shape from one leaf. A batch replaces the tensors with its results."""

    leaf: WholeLeaf
    tensors: Tensors


class _MatrixBatch(WholeLeaf):
    """What `apply_to_matrices` reads. A scalar that differs has an entry for each matrix."""

    def __init__(self, runs: Sequence[_SameShape]) -> None:
        super().__init__(runs[0].leaf.frame, runs[0].leaf.index)
        self._runs, self._counts = runs, [run.tensors[None].shape[0] for run in runs]
        self._tensors = {key: _joined([r.tensors[key] for r in runs]) for key in runs[0].tensors}

    def _refuse(self, what: str) -> NoReturn:
        raise AttributeError(
            f"apply_to_matrices reads {what}, but it has only scalars and row_slots(); do the work "
            "on elements in apply"
        )

    def read(self, key: p.LeafTensor) -> Tensor | None:
        self._refuse(f"the leaf's {key}")

    def own_path(self) -> str:
        self._refuse("x.path")

    def decoded(self, stage: Stage, name: str) -> Tensor:
        return self._tensors[name] if name in self._tensors else self._refuse(f"x.{name}")

    def along_axes(self, stage: Stage) -> Mapping[str, AxisStatistic]:
        return {}

    def scalar(self, key: p.Scalar) -> Tensor:
        entries = [run.leaf.scalar(key) for run in self._runs]
        if self.frame.branches_on(key) or all([entry is entries[0] for entry in entries]):
            return entries[0]
        each = [entry for entry, n in zip(entries, self._counts, strict=True) for _ in range(n)]
        return torch.stack(each).reshape(len(each), 1, 1)

    def apply_to_matrices(self, on: p.StagePlan) -> None:
        stage, call = on.stage, p.MethodCall(on, "apply_to_matrices")
        for key, value in self.call(call, self._tensors[None]).tensors.items():
            value = fitted(stage, key or "update", self.path, value, self._tensors[key], self.dtype)
            for run, part in zip(self._runs, value.split_with_sizes(self._counts), strict=True):
                run.tensors[key] = part


def _most(matrices: Tensor) -> int:
    """How many matrices like these go in a batch."""
    return max(1, capacity(matrices.device, True) // math.prod(matrices.shape[1:]))


def _in_batches(on: p.StagePlan, runs: Sequence[_SameShape]) -> None:
    # A transform's flags cannot be read, and the compiler's sizes cannot be hashed.
    if torch.compiler.is_compiling() or (is_transformed() and on.stage.branches_on):
        for run in runs:
            _MatrixBatch([run]).apply_to_matrices(on)
        return
    call = p.MethodCall(on, "apply_to_matrices")
    batches: list[list[_SameShape]] = []
    open_: dict[Hashable, tuple[list[_SameShape], int]] = {}
    for run in runs:
        own = run.tensors[None]
        count, rows, columns = own.shape
        key = rows, columns, run.leaf.dtype, own.device, branches_taken(call, run.leaf)
        batch, room = open_.get(key, ([], 0))
        if count > room:
            batch, room = [], _most(own)
            batches.append(batch)
        batch.append(run)
        open_[key] = batch, room - count
    for batch in batches:
        _MatrixBatch(batch).apply_to_matrices(on)


def _runs(leaf: WholeLeaf, block: Tensors) -> list[_SameShape]:
    """Some matrices of one shape, cut so that each run fits in a batch."""
    if block[None].shape[0] == 1:
        return [_SameShape(leaf, block)]
    parts = zip(*[tensor.split(_most(block[None])) for tensor in block.values()], strict=True)
    return [_SameShape(leaf, dict(zip(block, own, strict=True))) for own in parts]


def _worked(on: p.StagePlan, leaves: Sequence[WholeLeaf], gathered: Gathered) -> Gathered:
    """The results for whole matrices. `leaves` has the leaf of each item."""
    blocks: dict[int, list[list[_SameShape]]] = {}
    for n, tensors in [(n, own) for n, own in gathered.items() if own[None].numel()]:
        cut = map(on.stage.matrices[leaves[n].index].cut, tensors.values())
        blocks[n] = [
            _runs(leaves[n], dict(zip(tensors, own, strict=True))) for own in zip(*cut, strict=True)
        ]
    _in_batches(on, [run for own in blocks.values() for runs in own for run in runs])
    results = dict(gathered)
    for n, own in blocks.items():
        results[n] = {}
        for key, like in gathered[n].items():
            joined = _joined([_joined([run.tensors[key] for run in runs]) for runs in own], 1)
            results[n][key] = joined.reshape_as(like)
    return results


def _items(
    on: p.StagePlan, leaf: WholeLeaf, update: Tensor, dims: tuple[MeshDim, ...]
) -> tuple[tuple[MeshDim, ...], list[Item]]:
    """The dims along which a leaf's matrices are to be gather, and the items that they make."""
    stack, shape = on.stage.matrices[leaf.index].stack, leaf.form.real_shape
    pieces: dict[Hashable, LocalPart] = {None: leaf_part(leaf, update, dims)}
    pieces |= {name: slot_part(leaf, on, name, dims) for name in on.stage.row_slots}
    # A dim that splits the stack leaves each matrix whole, and on one rank.
    settled = [axis for axis in range(stack) if shape[axis] > 1]
    dealt = [n for n, dim in enumerate(dims) if dim.axis not in settled]
    ranks = math.prod([dims[n].size for n in dealt])

    def slabs(piece: LocalPart) -> list[LocalPart]:
        splits = tuple([piece.splits[n] for n in dealt])
        return [
            LocalPart(
                slab,
                tuple([slab.shape[k] if k in settled else n for k, n in enumerate(piece.shape)]),
                splits,
            )
            for slab in (piece.local.tensor_split(ranks) if 0 in settled else [piece.local])
        ]

    parts = zip(*map(slabs, pieces.values()), strict=True)
    return tuple([dims[n] for n in dealt]), [dict(zip(pieces, s, strict=True)) for s in parts]


def apply_to_matrices(on: p.StagePlan, entering: Sequence[LeafUpdate]) -> Mapping[int, Tensors]:
    """This rank's part of each leaf's update and slots for rows."""
    stage, names = on.stage, on.stage.row_slots
    alone: Gathered = {}
    shared: dict[tuple[MeshDim, ...], list[tuple[WholeLeaf, Item]]] = {}
    for n, (leaf, update) in enumerate(entering):
        update = leaf.for_matrices(stage, update)
        dims = mesh_dims_for(stage, leaf.frame.params[leaf.index])
        if dims:
            dims, items = _items(on, leaf, update, dims)
            # Each piece says how it is split, so leaves that are split otherwise can go together.
            dims = tuple([dim._replace(axis=None) for dim in dims])
            shared.setdefault(dims, []).extend([(leaf, item) for item in items])
        else:
            alone[n] = {None: update, **{name: leaf.decoded(stage, name) for name in names}}
    leaves = [leaf for leaf, _ in entering]
    results = {leaves[n].index: own for n, own in _worked(on, leaves, alone).items()}
    for dims, owned in shared.items():
        exchange, leaves = Exchange(dims, [item for _, item in owned]), [leaf for leaf, _ in owned]
        worked = _worked(on, leaves, exchange.gathered())
        back = exchange.returned(worked, (None, *names), [leaf.dtype for leaf in leaves])
        slabs: dict[int, list[Tensors]] = {}
        for n, leaf in enumerate(leaves):
            slabs.setdefault(leaf.index, []).append(back[n])
        for i, own in slabs.items():
            results[i] = {key: _joined([slab[key] for slab in own]) for key in own[0]}
    return results
