"""Checks on what a step is given, made before anything is computed or overwritten."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.declarations import OTHER_INPUTS
from gradtx.core.hyper import Spec, as_scalar
from gradtx.core.rules.objective import VALUE_FN
from gradtx.core.spelling import keyword_hints
from gradtx.core.tensors.device import CPU, moved, scalar_device
from gradtx.core.tensors.form import is_sharded, to_local, working_dtype
from gradtx.core.tensors.memory import is_freed
from gradtx.core.tensors.resharding import placed_like
from gradtx.core.torch_private import is_transformed
from gradtx.core.trees.leaves import Leaves, flatten, is_trainable, listing, refuse_sparse
from gradtx.core.trees.weights import by_path
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.step.plan import Plan, Scalar, TreeInput


def _traits(tensor: Tensor) -> tuple[object, ...]:
    """All that the checks below look at."""
    return tensor.shape, tensor.dtype, tensor.layout, tensor.device, is_sharded(tensor)


def _one_example(stage: Stage, leaves: Leaves, grads: Sequence[Any], i: int) -> Tensor | None:
    grad, shape = grads[i], tuple(leaves.tensors[i].shape)
    if grad is None:
        return None
    examples = next(grads[k].shape[:1] for k in stage.members if grads[k] is not None)
    if not grad.ndim or grad.shape != (*examples, *shape):
        raise ValueError(
            f"{stage.name} takes one gradient for each example, so {leaves.paths[i]!r} needs "
            f"the shape (examples, *{shape}), with as many examples as the others; got "
            f"{tuple(grad.shape)}. Use vmap(grad(...)); with an Optimizer, pass the result as "
            "step(per_example_grads=...)"
        )
    return grad[0] if len(grad) else grad.new_empty(shape)


def check_gradients(route: Route, stages: list[Stage], grads: Sequence[Tensor | None]) -> None:
    """Raise unless each gradient fits its parameter."""
    leaves = route.leaves
    batched = {i: stage for stage in stages if stage.per_example for i in stage.members}
    grads = [
        _one_example(batched[i], leaves, grads, i) if i in batched else g
        for i, g in enumerate(grads)
    ]
    if batched:  # `vmap(grad(...))` gives frozen leaves an axis of examples too. Nothing reads it.
        grads = [None if i in route.frozen else g for i, g in enumerate(grads)]
    for i, (path, param, grad) in enumerate(zip(leaves.paths, leaves.tensors, grads, strict=True)):
        if grad is not None:
            refuse_sparse(path, param)
        if grad is None or (_traits(grad) == _traits(param) and grad.is_floating_point()):
            continue
        if not is_trainable(param):
            raise TypeError(
                f"{path!r} is {param.dtype}, which cannot be trained; give it a gradient of None, "
                "or leave it out of params"
            )
        if grad.shape != param.shape:
            raise ValueError(
                f"the gradient of {path!r} has shape {tuple(grad.shape)}, but the parameter has "
                f"shape {tuple(param.shape)}"
            )
        if grad.dtype not in (param.dtype, torch.promote_types(param.dtype, torch.float32)):
            raise TypeError(
                f"the gradient of {path!r} is {grad.dtype}, but the parameter is {param.dtype}; "
                "cast the gradient"
            )
        if grad.device != param.device or is_sharded(grad) != is_sharded(param):
            raise ValueError(
                f"the gradient of {path!r} is a {type(grad).__name__} on {grad.device}, but the "
                f"parameter is a {type(param).__name__} on {param.device}; move the gradient"
            )
        if grad.layout == torch.strided:
            continue
        for stage in stages:
            if i in stage.members and not stage.takes_sparse:
                raise TypeError(
                    f"the gradient of {path!r} is sparse, which {stage.name} does not take; build "
                    "the embedding with sparse=False, or use partition() to send it past that "
                    "stage, to sparse_adam, or to adagrad or sgd without decay"
                )


def refuse_freed(leaves: Leaves, state: Any, grads: Sequence[Tensor | None] | None = None) -> None:
    """Raise if torch would read past the end of a storage. With `grads`, of the leaves with one."""
    if is_transformed():
        return
    read = {f"the state's {path!r}": tensor for path, tensor in flatten(state, "state")[0].items()}
    for i, (path, param) in enumerate(zip(leaves.paths, leaves.tensors, strict=True)):
        if grads is None or grads[i] is not None:
            read[repr(path)] = param
        if grads is not None and grads[i] is not None:
            read[f"the gradient of {path!r}"] = grads[i]
    for what, tensor in read.items():
        if is_freed(tensor.to_local() if is_sharded(tensor) else tensor):
            raise ValueError(f"the storage of {what} has been freed; restore it first")


def taken(route: Route) -> frozenset[str]:
    """The names of the inputs that the chain takes."""

    def names() -> frozenset[str]:
        found = [name for stage in route.stages for name in stage.inputs]
        return frozenset(found + (["only"] if route.branches else []))

    return route.derived("inputs", names)


def check_inputs(route: Route, inputs: Mapping[str, Any]) -> str | tuple[str, ...] | None:
    """Raise if no stage uses one of the inputs. Returns the branches that `only=` names."""
    names = taken(route)
    unknown = [name for name in inputs if name not in names]
    if unknown and OTHER_INPUTS not in names:
        name, takes = unknown[0], listing(sorted(names)) or "no inputs"
        raise TypeError(
            f"no stage uses the input {name!r}; this chain takes {takes}"
            + keyword_hints([name], names)
        )
    only = inputs.get("only") if route.branches else None
    return only if only is None or isinstance(only, str) else tuple(only)


def _missing(stage: Stage, name: str) -> TypeError:
    closure = ", or give step a closure" if name in ("loss", VALUE_FN) else ""
    return TypeError(f"{stage.name} needs the input {name!r}; pass {name}= with each step{closure}")


def _given(stage: Stage, name: str, inputs: Mapping[str, Any]) -> Any:
    """A number or a tree. None counts as not given."""
    if inputs.get(name) is not None:
        return inputs[name]
    if stage.inputs[name].required:
        raise _missing(stage, name)
    return stage.inputs[name].default


def numbers_for(stage: Stage, inputs: Mapping[str, Any]) -> dict[Scalar, float | Tensor]:
    """A stage's inputs that are numbers, each a float or a 0-d float64 tensor.

    Raises if any of its required inputs is missing.
    """
    for name in stage.inputs_of("object"):
        if stage.inputs[name].required and name not in inputs:
            raise _missing(stage, name)
    numbers: dict[Scalar, float | Tensor] = {}
    for name in stage.inputs_of("number"):
        value, within = _given(stage, name, inputs), stage.inputs[name].within
        if isinstance(value, (int, float)):
            value = float(value)
            if within is not None:
                Spec(within).check(value, f"the input {name}")
        else:
            device = scalar_device(value.device) if isinstance(value, Tensor) else CPU
            value = as_scalar(value, device, f"the input {name}")
        numbers[Scalar(stage.name, name, "given")] = value
    return numbers


def objects_for(plan: Plan, stage: Stage, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's inputs that it gets as they are."""
    found = {k: inputs.get(k, stage.inputs[k].default) for k in stage.inputs_of("object")}
    if OTHER_INPUTS in found:
        named = {name for on in plan.stages.values() for name in on.stage.inputs}
        if plan.included is not None:
            named.add("only")
        found[OTHER_INPUTS] = {k: value for k, value in inputs.items() if k not in named}
    return found


def trees_for(
    plan: Plan,
    stage: Stage,
    inputs: Mapping[str, Any],
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> dict[TreeInput, dict[int, Tensor]]:
    """A stage's inputs that are trees, as rules see them, for the leaves that it may work on."""
    trees = {}
    for name in stage.inputs_of("tree"):
        every = stage.missing_is_zero or stage.level
        members = [i for i in stage.members if every or grads[i] is not None]
        tree, paths = _given(stage, name, inputs), [plan.paths[i] for i in members]
        single = isinstance(tree, (int, float)) or (isinstance(tree, Tensor) and not tree.ndim)
        found = dict.fromkeys(paths, tree) if single else by_path(tree, paths, f"the input {name}")
        trees[TreeInput(stage.name, name)] = {
            i: _like_leaf(found[path], params[i], f"the input {name} of {path!r}")
            for i, path in zip(members, paths, strict=True)
        }
    return trees


def _like_leaf(value: float | Tensor, param: Tensor, what: str) -> Tensor:
    local, dtype = to_local(param), working_dtype(param.dtype)
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype, device=local.device).expand(local.shape)
    if value.is_complex() != param.is_complex() and (value.ndim or value.is_complex()):
        raise TypeError(f"{what} is {value.dtype}, but the parameter is {param.dtype}; cast it")
    if value.ndim and value.shape != param.shape:
        raise ValueError(
            f"{what} has shape {tuple(value.shape)}; it needs the parameter's, "
            f"{tuple(param.shape)}, or must be 0-d"
        )
    if value.ndim and (is_sharded(value) or is_sharded(param)):
        value = placed_like(value, param)
    value = moved(to_local(value), local.device, dtype)
    return value if value.shape == local.shape else value.expand(local.shape)
