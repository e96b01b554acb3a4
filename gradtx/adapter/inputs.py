"""A step's inputs and the news between steps, under the optimizer's own paths."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradtx.adapter.names import Group, ParameterNames, is_unnamed, params_in
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import to_local
from gradtx.core.torch_private import foreach
from gradtx.core.trees.leaves import Leaves
from gradtx.core.trees.weights import by_path, read
from gradtx.routing.stage import Stage

#: The attributes that a `GradScaler` sets for the length of a step, if that unscales by itself.
SCALER_INPUTS = ("grad_scale", "found_inf")
# The buffers of torch's normalization layers, which a state dict does not tell from parameters.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def with_trees(
    values: Mapping[str, Any],
    trees: Collection[str],
    names: ParameterNames,
    groups: Sequence[Group],
    what: str,
) -> dict[str, Any]:
    """Inputs or events, with those that are named in `trees` under the optimizer's own paths."""
    return {
        name: under_own_paths(value, names, groups, f"{what} {name}")
        if name in trees and not (value is None or isinstance(value, (int, float, Tensor)))
        else value
        for name, value in values.items()
    }


def step_gradients(
    inputs: dict[str, Any],
    names: ParameterNames,
    groups: Sequence[Group],
    leaves: Leaves,
    stages: Sequence[Stage],
) -> list[Tensor | None]:
    """Each leaf's gradient: its `.grad`, or from `per_example_grads`, which is popped."""
    params, stages = params_in(groups), [stage for stage in stages if stage.per_example]
    if not (stages and "per_example_grads" in inputs):
        return [param.grad for param in params]
    given = under_own_paths(inputs.pop("per_example_grads"), names, groups, "per_example_grads")
    # Beside a name that is not the optimizer's, a leaf that is left out may just be misspelt.
    if given.keys() <= {name for own in leaves.names for name in own}:
        given = dict.fromkeys(leaves.paths) | given
    trained = [path for i, path in enumerate(leaves.paths) if i not in leaves.dormant]
    wanted = [path for path in trained if given.get(path, path) is not None]
    found = by_path(given, wanted, "per_example_grads")
    for stage in [stage for stage in stages if stage.missing_is_zero]:
        for i in stage.members:
            if not (params[i].requires_grad or leaves.paths[i] in found):
                raise ValueError(
                    f"{leaves.paths[i]!r} was frozen after a step, but {stage.name} moves every "
                    f"leaf that has state; call opt.reset_state({leaves.paths[i]!r})"
                )
    return [found.get(path) for path in leaves.paths]


def under_own_paths(
    weights: Any, names: ParameterNames, groups: Sequence[Group], what: str
) -> dict[str, Any]:
    """A module, state dict, tree or groups, under the optimizer's own paths.

    If either side has no names, a module that holds the optimizer's own parameters is paired by
    identity. Failing that, groups of the same sizes are paired by position; a state dict counts as
    one group, without its statistics, integers and repeats of tied weights. Then comes the order in
    which the optimizer was given its parameters, or its trainable ones. For several groups, that is
    settled by shape if no shape occurs in two of them.
    """
    paths, params = names.paths(groups), params_in(groups)
    found = read(weights, what)
    if isinstance(found, dict) and not (is_unnamed(paths) and not is_unnamed(found)):
        others = {path: found[n] for path, ns in names.aliases.items() for n in ns if n in found}
        return {**others, **found}
    if isinstance(weights, nn.Module):
        found = [[param.detach() for param in weights.parameters()]]
        if {id(param) for param in params} <= {id(param) for param in weights.parameters()}:
            return dict(zip(paths, params, strict=True))
    elif isinstance(found, dict):
        kept = [t for name, t in found.items() if not name.endswith(_STATISTICS)]
        kept = [t for t in kept if isinstance(t, Tensor) and t.dtype.is_floating_point]
        # Tied ones count once. Empty ones all have the address 0.
        found = [list({(t.data_ptr() or id(t), t.shape): t for t in kept}.values())]
    tensors = [tensor for group in found for tensor in group]
    if [len(group) for group in found] == [len(group["params"]) for group in groups]:
        return dict(zip(paths, tensors, strict=True))
    order = names.order if len(names.order) == len(paths) else _by_shape(paths, groups, tensors)
    trainable = {path for path, param in zip(paths, params, strict=True) if param.requires_grad}
    for candidates in (order, [path for path in order if path in trainable]):
        if len(candidates) == len(tensors):
            return dict(zip(candidates, tensors, strict=True))
    raise ValueError(
        f"cannot tell which of the {len(tensors)} tensors of {what} belongs to which of the "
        f"optimizer's {len(paths)} parameters; build the optimizer from named_parameters() and "
        "pass a module or state dict, or pass groups laid out like the optimizer's"
    )


def _by_shape(paths: list[str], groups: Sequence[Group], tensors: list[Tensor]) -> list[str]:
    """The paths in the order of `tensors`, if shapes settle it, or else none."""
    remaining = iter(paths)
    waiting: dict[Any, list[str]] = {}
    home: dict[Any, int] = {}
    for n, group in enumerate(groups):
        for param in group["params"]:
            if home.setdefault(param.shape, n) != n:
                return []
            waiting.setdefault(param.shape, []).append(next(remaining))
    return [waiting[t.shape].pop(0) for t in tensors if waiting.get(t.shape)]


def scaler_inputs(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What a scaler has set for this step."""
    own = optimizer.__dict__
    return {name: own[name] for name in SCALER_INPUTS if own.get(name) is not None}


def unscale(grads: Sequence[Tensor | None], scale: Tensor | float) -> None:
    """Leave the gradients unscaled after a step, as they are with any of torch's optimizers."""
    inverse = torch.as_tensor(scale, dtype=torch.float32).reshape(()).reciprocal()
    alike: dict[tuple[object, ...], list[Tensor]] = {}
    for grad in [grad for grad in grads if grad is not None]:
        alike.setdefault((grad.device, grad.dtype, grad.layout), []).append(to_local(grad))
    for some in alike.values():
        foreach("mul_")(some, moved(inverse, some[0].device))
