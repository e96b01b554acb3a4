"""Checks on what a step is given, made before anything is computed or overwritten."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.device import CPU, scalar_device
from gradtx.core.form import is_sharded
from gradtx.core.hyper import as_scalar
from gradtx.core.objective import VALUE_FN
from gradtx.core.tree import Leaves, is_trainable, listing
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage


def _traits(tensor: Tensor) -> tuple[object, ...]:
    """All that the checks below look at."""
    return tensor.shape, tensor.dtype, tensor.layout, tensor.device, is_sharded(tensor)


def _one_example(stage: Stage, leaves: Leaves, grads: Sequence[Any], i: int) -> Tensor | None:
    grad, shape = grads[i], tuple(leaves.tensors[i].shape)
    if grad is None:
        return None
    examples = next(grads[k].shape[:1] for k in stage.members if grads[k] is not None)
    if not grad.ndim or not len(grad) or grad.shape != (*examples, *shape):
        raise ValueError(
            f"{stage.name} takes one gradient for each example, so {leaves.paths[i]!r} needs "
            f"the shape (examples, *{shape}), with as many examples as the others; got "
            f"{tuple(grad.shape)}. Use vmap(grad(...)); with an Optimizer, pass the result as "
            "step(per_example_grads=...)"
        )
    return grad[0]


def check_gradients(route: Route, stages: list[Stage], grads: Sequence[Tensor | None]) -> None:
    """Raise unless each gradient fits its parameter."""
    leaves = route.leaves
    batched = {i: stage for stage in stages if stage.rule._batched for i in stage.members}
    grads = [
        _one_example(batched[i], leaves, grads, i) if i in batched else g
        for i, g in enumerate(grads)
    ]
    for i, (path, param, grad) in enumerate(zip(leaves.paths, leaves.tensors, grads, strict=True)):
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
        for stage in stages if grad.layout != torch.strided else ():
            if i in stage.members and not stage.rule.sparse:
                raise TypeError(
                    f"the gradient of {path!r} is sparse, which {stage.name} does not take; build "
                    "the embedding with sparse=False, or send it to sgd without decay through "
                    "partition()"
                )


def taken(route: Route) -> frozenset[str]:
    """The names of the inputs that the chain takes."""

    def names() -> frozenset[str]:
        found = [name for stage in route.stages for name in stage.rule._takes()]
        return frozenset(found + (["only"] if route.branches else []))

    return route.derived("inputs", names)


def check_inputs(route: Route, inputs: Mapping[str, Any]) -> str | tuple[str, ...] | None:
    """Raise if no stage uses one of the inputs. Returns the branches that `only=` names."""
    for name in inputs:
        if name not in taken(route):
            takes = listing(sorted(taken(route))) or "no inputs"
            raise TypeError(f"no stage uses the input {name!r}; this chain takes {takes}")
    only = inputs.get("only")
    return only if only is None or isinstance(only, str) else tuple(only)


def missing_input(stage: Stage, name: str) -> TypeError:
    closure = ", or give step a closure" if name in ("loss", VALUE_FN) else ""
    return TypeError(f"{stage.name} needs the input {name!r}; pass {name}= with each step{closure}")


def input_value(stage: Stage, name: str, inputs: Mapping[str, Any]) -> float | Tensor:
    """One of a rule's inputs at this step: a number, or a 0-d float64 tensor."""
    value = stage.rule.inputs[name] if inputs.get(name) is None else inputs[name]
    if value is None:
        raise missing_input(stage, name)
    if not isinstance(value, (int, float)):
        device = scalar_device(value.device) if isinstance(value, Tensor) else CPU
        return as_scalar(value, device, f"the input {name}")
    if name in stage.rule._input_specs:
        stage.rule._input_specs[name].check(value, f"the input {name}")
    return float(value)
