"""What optimizers must know of embeddings: Muon is not for them, and gradients may be sparse."""

from __future__ import annotations

import re
import warnings

import torch
from torch import nn
from torch.optim import Optimizer

from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.parameters import Group
from gradtx.core.hidden import embeddings_of
from gradtx.core.tree import listing
from gradtx.plan.route import Route

_USUAL_NAME = re.compile(r"(^|[._])(emb(ed(ding)?s?)?(_tokens)?|wte|wpe)\.weight$")


def warn_of_embeddings(route: Route, model: nn.Module | None) -> None:
    """Warn if a default takes an embedding for a matrix. Without the model, it goes by names."""
    leaves, tables = route.leaves, set(() if model is None else embeddings_of(model))
    taken = {i for stage in route.stages for i in stage.matrices}
    found = [
        path
        for i, path in enumerate(leaves.paths)
        if i in taken and path in leaves.by_rank
        if (_USUAL_NAME.search(path) if model is None else leaves.tensors[i] in tables)
    ]
    if found:
        warnings.warn(
            f"Muon takes every matrix by default, and so the embedding {listing(found)}, which "
            "does better with AdamW; pass matrices=gradtx.hidden_matrices(model)",
            stacklevel=3,
        )


def takes_sparse(optimizer: Optimizer, group: Group, leaf: int) -> bool:
    """Whether an optimizer is known to take a sparse gradient for a parameter of this group."""
    if isinstance(optimizer, ChainOptimizer):
        runner = optimizer._runner
        stages = runner.ready(optimizer)[0].engine.stages
        inner = getattr(optimizer, "inner", None)
        own = all(stage.takes_sparse for stage in stages if leaf in stage.members)
        return own and (inner is None or takes_sparse(inner, group, leaf))
    if isinstance(optimizer, (torch.optim.SGD, torch.optim.Adagrad)):
        return not any(group.get(key) for key in ("momentum", "weight_decay", "fused"))
    return isinstance(optimizer, torch.optim.SparseAdam)
