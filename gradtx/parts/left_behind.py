"""Refuses a step when sharding, after the optimizer was built, has left something behind."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import nn

from gradtx.adapter.names import Group, ParameterNames, params_in
from gradtx.core.tensors.form import is_sharded
from gradtx.core.torch_private import unsharded_size_of
from gradtx.core.trees.leaves import listing
from gradtx.core.trees.names import named_tensors
from gradtx.ranks.collectives import is_distributed


def refuse_replaced_parameters(groups: Sequence[Group], names: ParameterNames) -> None:
    """Raise if the model has shards in place of the optimizer's parameters, which then rest."""
    if names.model is None or not is_distributed():
        return
    in_model = dict(named_tensors(names.model))
    flat = {id(param) for param in in_model.values() if unsharded_size_of(param) is not None}
    params = params_in(groups)
    flattened_since = bool(flat) and flat.isdisjoint(map(id, params))
    for path, param in zip(names.paths(groups), params, strict=True):
        if not isinstance(param, nn.Parameter) or is_sharded(param) or param.grad is not None:
            continue
        is_replaced = is_sharded(in_model[path]) if path in in_model else flattened_since
        if is_replaced:
            raise RuntimeError(
                f"the model was sharded after the optimizer was built, and no longer uses this "
                f"{path!r}, so nothing would train it; build the optimizer after sharding"
            )


def refuse_ties_to_old_leaves(
    names: ParameterNames, observed: Collection[str], linked: bool
) -> None:
    """Raise if flat buffers have come, and something still belongs to the former parameters.

    Args:
        observed: The paths for which `observe` set state before the first step.
        linked: A group follows a hyperparameter that was given as a tensor.
    """
    if names.flattened and observed:
        raise ValueError(
            f"observe() gave state to {listing(list(observed), 3)}, but flat buffers have since "
            "replaced the parameters, as under DeepSpeed's ZeRO; shard with FSDP2 instead"
        )
    if names.flattened and linked:
        raise ValueError(
            "a hyperparameter is a tensor, which cannot be followed while DeepSpeed's ZeRO steps "
            "one group at a time; give a number, and change that in the parameter groups"
        )
