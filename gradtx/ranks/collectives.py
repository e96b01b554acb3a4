"""Reductions across processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.tensors.device import tensor_on
from gradtx.core.tensors.form import is_sharded
from gradtx.core.torch_private import is_transformed


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """How many ranks there are: 1 without `torch.distributed`."""
    return dist.get_world_size() if is_distributed() else 1


def overlap(first: Any, second: Any) -> bool:
    """Whether two of this rank's process groups have another rank in common."""
    ranks = set(dist.get_process_group_ranks(first))
    return len(ranks.intersection(dist.get_process_group_ranks(second))) > 1


def refuse_transforms(tensors: Sequence[Tensor]) -> None:
    followed = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    if followed or is_transformed():
        raise RuntimeError(
            "work across ranks cannot be differentiated, vmapped or compiled; detach the "
            "parameters, or use inplace_step or Optimizer"
        )


def carrier(group: Any, device: torch.device) -> torch.device:
    """Where a tensor on `device` must be for a collective. NCCL takes none on the CPU."""
    if device.type != "cpu":
        return device
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if "cpu" in kinds else torch.device(kinds[0])


def all_reduce(values: Tensor, group: Any, by_max: bool) -> Tensor:
    """The sum of a tensor over the ranks of a group, or its maximum."""
    refuse_transforms([values])
    # Backends differ on whether MAX keeps a NaN.
    values = values.nan_to_num(math.inf, math.inf, -math.inf) if by_max else values.clone()
    sent = values.to(carrier(group, values.device))
    dist.all_reduce(sent, dist.ReduceOp.MAX if by_max else dist.ReduceOp.SUM, group)
    return sent.to(values.device)


def over_shards(params: Sequence[Any], values: Tensor, by_max: bool) -> Tensor:
    """Complete each sharded leaf's entry, with one collective for each mesh dimension in use."""
    split: dict[Any, list[bool]] = {}
    for i, tensor in enumerate(params):
        for dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
            if not placement.is_replicate():
                group = tensor.device_mesh.get_group(dim)
                split.setdefault(group, [False] * len(params))[i] = True
    for group, flags in split.items():
        sharded = tensor_on(values.device, flags, torch.bool)
        values = torch.where(sharded, all_reduce(values, group, by_max), values)
    return values
