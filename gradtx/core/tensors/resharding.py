"""Gathering and cutting tensors. An offloaded one stays on the CPU, but for a collective."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradtx.core.tensors.form import is_offloaded, is_sharded, on_mesh
from gradtx.core.tensors.shards import mesh_dims_of, own_part, splits_of


def whole(tensor: Any) -> Tensor:
    """All of a tensor, on the device of its shard. If it is sharded, every rank must call this."""
    if is_offloaded(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor().cpu()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _redistributed(tensor: Any, placements: Any) -> Tensor:
    if tensor.placements == placements:
        return tensor
    if is_offloaded(tensor):
        return tensor.to(tensor.device_mesh.device_type).redistribute(placements=placements).cpu()
    return tensor.redistribute(placements=placements)


def placed_like(tensor: Any, like: Any) -> Any:
    """A whole or sharded tensor, sharded as `like` is. Every rank must call this."""
    if not is_sharded(like):
        return whole(tensor)
    if is_sharded(tensor):
        return _redistributed(tensor, like.placements)
    if is_offloaded(like):  # distribute_tensor would first send all of it to the accelerator.
        dims = mesh_dims_of(like)
        local = own_part(tensor, dims, splits_of(like, dims))
        local = local.to(like.device, copy=True, memory_format=torch.contiguous_format)
        return on_mesh(local, like.device_mesh, like.placements, tensor.shape)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def dense_gradient(grad: Tensor, param: Tensor) -> Tensor:
    """A gradient with the layout and placements of its parameter."""
    if grad.layout != torch.strided:
        return grad.to_dense()
    return placed_like(grad, param) if is_sharded(grad) else grad
