"""How a leaf and its slots are spread over ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.record import cleaned
from gradtx.core.tensors.form import is_sharded, on_mesh

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: For each of a leaf's dims, the axis of a tensor that it splits, or None if all ranks have it.
Splits: TypeAlias = "tuple[int | None, ...]"


def _clean_replicas(value: Any, where: str) -> ProcessGroup | None:
    if value is None or isinstance(value, torch.distributed.ProcessGroup):
        return value
    raise TypeError(
        f"{where} must be a process group of replicas, such as torch.distributed.group.WORLD or "
        f"mesh.get_group(); got {value!r}. Sharded leaves need none"
    )


def replicas_field() -> Any:
    """Declare the field `process_group` of a rule that `shares_work`."""
    return cleaned(_clean_replicas, None)


class MeshDim(NamedTuple):
    """The ranks along one dimension of a mesh, or some replicas. This rank is one of them."""

    group: ProcessGroup
    size: int
    rank: int
    #: Its dimension of the mesh, and the axis of the leaf that it splits.
    index_in_mesh: int = 0
    axis: int | None = None

    def span(self, length: int, rank: int) -> tuple[int, int]:
        """The start and length of a rank's part of an axis, as `torch.chunk` cuts it."""
        step = -(-length // self.size)
        start = min(rank * step, length)
        return start, min(step, length - start)

    def part(self, tensor: Tensor, axis: int | None, rank: int) -> Tensor:
        return tensor if axis is None else tensor.narrow(axis, *self.span(tensor.size(axis), rank))


def mesh_dims_of(tensor: Any) -> list[MeshDim]:
    """In the order in which they split the tensor, and then those that replicate it."""
    if not is_sharded(tensor):
        return []
    mesh, placements = tensor.device_mesh, tensor.placements
    dims = [
        MeshDim(
            mesh.get_group(dim), mesh.size(dim), rank, dim, getattr(placements[dim], "dim", None)
        )
        for dim, rank in enumerate(mesh.get_coordinate() or ())
        if mesh.size(dim) > 1
    ]
    # FSDP2 marks its placement as strided where tensor parallelism has split that axis first.
    strided = [getattr(placement, "split_factor", 1) > 1 for placement in placements]
    return sorted(dims, key=lambda dim: (dim.axis is None, strided[dim.index_in_mesh]))


def is_split(dims: Sequence[MeshDim]) -> bool:
    return any([dim.axis is not None for dim in dims])


def is_aligned(shape: Sequence[int], leaf: Sequence[int]) -> bool:
    """Whether a shape is a leaf's, but for some axes of length 1."""
    return len(shape) == len(leaf) and all([n in (m, 1) for n, m in zip(shape, leaf, strict=True)])


def aligned_splits(dims: Sequence[MeshDim], shape: Sequence[int]) -> Splits:
    """A tensor that broadcasts against its leaf is split along the axes that it shares with it."""
    return tuple([None if one.axis is None or shape[one.axis] == 1 else one.axis for one in dims])


def slot_splits(
    dims: Sequence[MeshDim], shape: Sequence[int], leaf: Sequence[int], along: int | None = None
) -> Splits:
    """How a slot is split. One that is a vector runs `along` that axis of the leaf."""
    if tuple(shape) == tuple(leaf):
        return tuple([dim.axis for dim in dims])
    if along is not None:
        return tuple([0 if dim.axis == along and shape[0] != 1 else None for dim in dims])
    if is_aligned(shape, leaf):
        return aligned_splits(dims, shape)
    # No rule can use a part of it, so any cut will do that spares memory.
    return tuple([None if n or dim.axis is None else 0 for n, dim in enumerate(dims)])


def splits_of(tensor: Any, dims: Sequence[MeshDim]) -> Splits:
    """How a leaf, or one of its slots, is split along the leaf's dims."""
    if not is_sharded(tensor):
        return (None,) * len(dims)
    return tuple([getattr(tensor.placements[dim.index_in_mesh], "dim", None) for dim in dims])


def own_part(whole: Tensor, dims: Sequence[MeshDim], splits: Splits) -> Tensor:
    for dim, axis in zip(dims, splits, strict=True):
        whole = dim.part(whole, axis, dim.rank)
    return whole


def shard_for(whole: Tensor, param: Tensor) -> Tensor:
    """This rank's part of a plain tensor that has a leaf's shape, but for axes of length 1."""
    dims = mesh_dims_of(param)
    return own_part(whole, dims, aligned_splits(dims, whole.shape))


def as_slot_of(param: Any, local: Tensor, shape: Sequence[int], splits: Splits) -> Tensor:
    """This rank's part of a slot as a tensor on the mesh of its sharded leaf."""
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = [Replicate()] * param.device_mesh.ndim
    for dim, axis in zip(mesh_dims_of(param), splits, strict=True):
        if axis is not None:
            placement = param.placements[dim.index_in_mesh]
            factor = getattr(placement, "split_factor", 1)
            nested = factor > 1 and splits.count(axis) > 1
            placements[dim.index_in_mesh] = (
                type(placement)(axis, split_factor=factor) if nested else Shard(axis)
            )
    return on_mesh(local, param.device_mesh, placements, shape)
