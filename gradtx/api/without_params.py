"""`tx.update(grads, state)`, as in Optax. The gradients then stand in for the parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from gradtx.api.update import Result, Router, UpdateArguments
from gradtx.core.trees.leaves import Leaves, flatten_tensors
from gradtx.state.schema import State


def _stand_in(grad: Tensor, per_example: bool) -> Tensor:
    if not per_example and grad.layout is torch.strided:
        return grad
    zero = torch.zeros((), dtype=grad.dtype, device=grad.device)
    return zero.expand(grad.shape[1:] if per_example else grad.shape)


def _without(state: State, paths: Collection[str]) -> State:
    def kept(entry: Any) -> Any:
        return (
            {k: t for k, t in entry.items() if k not in paths} if isinstance(entry, dict) else entry
        )

    return {name: {key: kept(entry) for key, entry in held.items()} for name, held in state.items()}


def _joined(old: State, new: State) -> State:
    def joined(before: Any, after: Any) -> Any:
        return {**before, **after} if isinstance(before, dict) else after

    return {
        name: {k: joined(e, new[name][k]) for k, e in held.items()} for name, held in old.items()
    }


def update_without_params(
    router: Router,
    update: Callable[[UpdateArguments], Result],
    grads: Any,
    state: State,
    inputs: dict[str, Any],
) -> Result:
    """A stage that reads the parameters raises an error that names it."""
    stages = router(Leaves({})).stages
    flat, spec = flatten_tensors(grads, "grads")
    per_example = any([stage.per_example for stage in stages])
    shapes = spec.unflatten(
        [None if g is None else _stand_in(g, per_example) for g in flat.values()]
    )
    missing = tuple([path for path, grad in flat.items() if grad is None])
    if not missing or not isinstance(state, dict):
        return update(UpdateArguments(grads, state, shapes, inputs, has_params=False))
    if filling := [stage.name for stage in stages if stage.missing_is_zero]:
        raise TypeError(
            f"{missing[0]!r} has no gradient, but {filling[0]} works on it anyway, and needs its "
            "shape; call update(grads, state, params)"
        )
    updates, new = update(
        UpdateArguments(grads, _without(state, missing), shapes, inputs, False, missing)
    )
    return updates, _joined(state, new)
