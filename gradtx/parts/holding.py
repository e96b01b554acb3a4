"""What an optimizer holds of a model, and which chains that is enough for.

It may hold all the parameters, some of them (ZeRO), or flat slices (FSDP1, DeepSpeed). No verdict
here takes a collective, since the optimizer may belong to one rank alone; and each follows from
what is the same on all ranks, so they refuse alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradtx.adapter.names import Group, ParameterNames, params_in, stand_in
from gradtx.api.transform import Transform
from gradtx.core.record import same
from gradtx.core.tensors.form import is_sharded
from gradtx.core.torch_private import is_fsdp_flattened, unsharded_size_of
from gradtx.core.trees.leaves import Leaves
from gradtx.parts.no_sync import refuse_unwatchable
from gradtx.ranks.collectives import overlap, world_size
from gradtx.recording.needs import Dependence, needs_of
from gradtx.routing.stage import Stage

_SAY_WHOLE = (
    "If it has all the parameters, as under plain DDP, pass whole_model=True to optimizer_class, "
    "Optimizer or wrap"
)
_USE_FSDP2 = "shard with FSDP2 (fully_shard), which keeps each leaf's shape, or use plain DDP"
_USE_GROUPS = "put the leaves in parameter groups, each with its own lr and weight_decay"
_SELECTING = Dependence.NAMES, Dependence.IDENTITY, Dependence.SHAPES


class Holding(NamedTuple):
    """Less than all the parameters, whole."""

    #: What the optimizer has, for a message.
    what: str
    #: The needs that it cannot meet, each with the way out.
    unmet: dict[Dependence, str]


def _some_leaves(named: bool) -> Holding:
    unmet = {
        Dependence.TOTAL: f"{_SAY_WHOLE}. Otherwise give the stage the ranks' process_group=",
        Dependence.ALL_LEAVES: f"{_SAY_WHOLE}. Otherwise use plain DDP",
    }
    if not named:
        unmet[Dependence.NAMES] = f"{_SAY_WHOLE}. Otherwise pass names=model"
    what = "this optimizer may have only one rank's leaves, as under ZeroRedundancyOptimizer"
    return Holding(what, unmet)


def _fsdp_slices(named: bool, sharded: bool) -> Holding:
    unmet = dict.fromkeys((Dependence.WHOLE_LEAF, Dependence.ALL_LEAVES), f"Instead, {_USE_FSDP2}")
    if named:
        unmet[Dependence.SHAPES] = f"Select by name, as in mask='*.weight'; or {_USE_FSDP2}"
    else:
        way_out = f"Pass use_orig_params=True and select by name; or {_USE_FSDP2}"
        unmet |= dict.fromkeys(_SELECTING, way_out)
    if sharded:
        unmet[Dependence.TOTAL] = (
            f"Give the stage the process_group= that the model is sharded over; or {_USE_FSDP2}"
        )
    return Holding("FullyShardedDataParallel has flattened the parameters", unmet)


def _flat_buffers() -> Holding:
    unmet = dict.fromkeys(Dependence, f"Instead, {_USE_FSDP2}")
    unmet |= dict.fromkeys(
        (*_SELECTING, Dependence.GROUPS), f"Instead, {_USE_GROUPS}; or {_USE_FSDP2}"
    )
    unmet |= dict.fromkeys(
        (Dependence.TOTAL, Dependence.TOTAL_OVER_GROUP),
        f"To clip, set DeepSpeed's gradient_clipping; for anything else, {_USE_FSDP2}",
    )
    what = "the parameters have been replaced by flat buffers, as under DeepSpeed's ZeRO"
    return Holding(what, unmet)


def _under_fsdp(params: Sequence[Tensor]) -> Holding | None:
    marked = [param for param in params if is_fsdp_flattened(param) and not is_sharded(param)]
    flat = [(param, size) for param in marked if (size := unsharded_size_of(param)) is not None]
    if flat:
        return _fsdp_slices(False, any(param.numel() < size for param, size in flat))
    # With use_orig_params, a unit's parameters are views of one buffer. A unit that is not sharded
    # leaves them their shapes.
    unsharded = {param.untyped_storage().data_ptr() for param in marked if param.ndim != 1}
    sliced = any(param.untyped_storage().data_ptr() not in unsharded for param in marked)
    return _fsdp_slices(True, True) if sliced and world_size() > 1 else None


def holding_of(groups: Sequence[Group], names: ParameterNames) -> Holding | None:
    """None if the groups have all the parameters, whole or as DTensors."""
    if names.flattened:
        return _flat_buffers()
    if (slices := _under_fsdp(params_in(groups))) is not None:
        return slices
    if names.may_be_partial:
        return _some_leaves(named=not names.nameless(groups) and names.has_any(groups))
    return None


def may_be_partial(
    groups: Sequence[Group],
    model: nn.Module | None,
    *,
    whole_model: bool,
    as_groups: bool,
    by_others: bool,
) -> bool:
    """Whether other ranks may have been given other leaves of a new optimizer.

    Args:
        whole_model: The user says that they have not.
        as_groups: The parameters came in group dicts.
        by_others: The optimizer is of a class that was made for other code to build.
    """
    if not isinstance(whole_model, bool):
        raise TypeError(f"whole_model must be True or False; got {whole_model!r}")
    params = params_in(groups)
    if whole_model or world_size() == 1 or any(map(is_sharded, params)):
        return False
    if _has_all_of(model, params):
        return False
    return by_others or (as_groups and all(map(_is_as_zero_makes_it, groups)))


def inner_may_be_partial(inner: Optimizer, whole_model: bool) -> bool:
    """The same for an optimizer that is being wrapped."""
    groups = inner.param_groups
    if not may_be_partial(groups, None, whole_model=whole_model, as_groups=True, by_others=False):
        return False
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It takes long to import.

    return not isinstance(inner, ZeroRedundancyOptimizer)  # Its own groups have all the leaves.


def _is_as_zero_makes_it(group: Group) -> bool:
    """`ZeroRedundancyOptimizer` builds any optimizer on unnamed groups, each sorted by size."""
    sizes = [stand_in(param).numel() for param in group["params"]]
    return "param_names" not in group and sizes == sorted(sizes, reverse=True)


def _has_all_of(model: nn.Module | None, params: Sequence[Tensor]) -> bool:
    if model is None:
        return False
    return {id(p) for p in model.parameters() if p.requires_grad} <= set(map(id, params))


def refuse_unmet_needs(tx: Transform, groups: Sequence[Group], names: ParameterNames) -> None:
    """Raise if the chain would not give these parameters the result of one process."""
    holding, params = holding_of(groups, names), params_in(groups)
    if holding is None and world_size() == 1:
        return
    bare = tx._routed(Leaves({}))
    if holding is None:
        _refuse_sums_over_replicas(bare.stages, params, names.model)
        refuse_unwatchable(bare.stages, params)
        return
    leaves = dict(zip(names.paths(groups), map(stand_in, params), strict=True))
    for need, source in needs_of(bare, leaves):
        if need in holding.unmet:
            raise ValueError(f"{source} {need.value}, but {holding.what}. {holding.unmet[need]}")
    for stage in bare.stages:
        if stage.replicas is not None and dist.get_world_size(stage.replicas) == world_size() > 1:
            raise ValueError(
                f"{stage.name} shares its work in a process_group whose ranks must all have the "
                f"same leaves, but {holding.what}. {_SAY_WHOLE}. Otherwise leave out that "
                "process_group="
            )


def _refuse_sums_over_replicas(
    stages: Sequence[Stage], params: Sequence[Tensor], model: nn.Module | None
) -> None:
    summing = [stage for stage in stages if stage.peers is not None]
    if not summing or model is None:
        return
    for module in model.modules():
        if isinstance(module, DistributedDataParallel) and _has_all_of(module, params):
            for stage in summing:
                if overlap(stage.peers, module.process_group):
                    raise ValueError(
                        f"{stage.name} adds up over a process_group whose ranks must have "
                        "different leaves, but under DDP they have the same, so each would count "
                        "several times; leave out its process_group="
                    )


def refuse_rates_in_one_group(tx: Transform, groups: Sequence[Group]) -> None:
    """For one rank's share. Otherwise only the ranks that have several rates would raise."""
    if len(groups) > 1 or groups[0].get("lr") is not None:
        return
    stages = [stage for stage in tx._routed(Leaves({})).stages if stage.role == "rate"]
    rates = [stage.hyper("lr", label) for stage in stages for label in stage.labels]
    if not all(same(rate, rates[0]) for rate in rates):
        raise ValueError(
            f"the chain has several rates, {rates}, but ZeroRedundancyOptimizer keeps one for each "
            "parameter group; give it a group for each rate. If this optimizer has all the "
            "parameters, pass the model in place of the group"
        )


def refuse_evaluation(groups: Sequence[Group], names: ParameterNames) -> None:
    """Raise if to write this optimizer's tensors would not change the whole model."""
    if (holding := holding_of(groups, names)) is not None:
        is_unsure = names.may_be_partial and Dependence.WHOLE_LEAF not in holding.unmet
        way_out = f"{_SAY_WHOLE}. Otherwise" if is_unsure else "Instead,"
        raise RuntimeError(
            f"eval() cannot put the evaluation weights in the whole model, since {holding.what}. "
            f"{way_out} {_USE_FSDP2}"
        )
