"""Which optimizers take the sparse gradients of embeddings."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.names import Group


def takes_sparse(optimizer: Optimizer, group: Group, leaf: int) -> bool:
    """Whether an optimizer is known to take a sparse gradient for a parameter of this group."""
    if isinstance(optimizer, ChainOptimizer):
        stages = optimizer._stepper.begin(optimizer, {})[0].binding.stages
        inner = getattr(optimizer, "inner", None)
        own = all(stage.takes_sparse for stage in stages if leaf in stage.members)
        return own and (inner is None or takes_sparse(inner, group, leaf))
    if isinstance(optimizer, (torch.optim.SGD, torch.optim.Adagrad)):
        return not any(group.get(key) for key in ("momentum", "weight_decay", "fused"))
    return isinstance(optimizer, torch.optim.SparseAdam)
