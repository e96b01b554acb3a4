"""Projected gradient descent, as the last stage of a chain."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Adaptive,
    Flat,
    ScheduleRecord,
    Selector,
    TreeRule,
    View,
    call_text,
    flatten,
    from_local,
    selector_field,
    to_local,
)
from gradtx.projections import boxes

_BOXES = (
    boxes.projection_box,
    boxes.projection_hypercube,
    boxes.projection_linf_ball,
    boxes.projection_non_negative,
)


def _copied(value: Any) -> Any:
    """The argument in containers of its own. Tensors are shared, so gradients reach them."""
    if isinstance(value, Adaptive):
        raise TypeError(f"project_params cannot take {type(value).__name__}; use a schedule")
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    if type(value) is tuple or isinstance(value, MutableSequence):
        return tuple(_copied(part) for part in value)
    return value


def _check_call(projection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not callable(projection):
        raise TypeError(
            "project_params takes the function itself and then its arguments, as in "
            f"project_params(projection_l2_ball, 2.0); got {projection!r}"
        )
    if inspect.isfunction(projection) and not torch.compiler.is_compiling():
        try:
            inspect.signature(projection).bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"project_params: {projection.__name__}: {error}") from None


def _resolved(value: Any, params: Flat, step: Any) -> Any:
    """An argument as the projection gets it on this step."""
    if isinstance(value, ScheduleRecord):
        return value(step)
    flat, _ = flatten(value, "an argument of project_params")
    if all(path in flat for path in params) and "" not in flat:
        return {
            k: flat[k](step) if isinstance(flat[k], ScheduleRecord) else flat[k] for k in params
        }
    return value


def _update_to(target: Tensor, param: Tensor, moved: Tensor) -> Tensor:
    """`target - param`, rounded so that adding it to `param` does not stop short of the set."""
    update = target - param
    push = (target - moved).detach().sign()
    short = (target - (param + update)) * push > 0
    ulp = update.detach().abs() * torch.finfo(update.dtype).eps
    return update + torch.where(short, push * ulp, 0.0)


class project_params(TreeRule):
    """Changes the updates so that `params + updates` is in a set. It goes after the learning rate.

        updates = projection(params + updates, *args, **kwargs) - params

    `projection` is one of the `projection_*` functions, or any function from a flat
    `{path: tensor}` dict to another. It gets the leaves that `mask` selects as one tree, including
    those with no gradient on this step, which may therefore move. An argument that is a tree is
    paired by path and may cover more leaves than those. One that is a gradtx schedule is replaced
    by its value at this step. The result is in the set up to the rounding of each leaf's dtype.

    >>> tx = gtx.chain(gtx.sgd(1.0), gtx.project_params(gtx.projection_box, 0.0, 2.0))
    >>> params = torch.ones(2)
    >>> params + tx.update(torch.tensor([5.0, -0.5]), tx.init(params), params)[0]
    tensor([0.0000, 1.5000])
    """

    projection: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Selector = selector_field()

    role = "constraint"
    # A norm or a sum over only the leaves with a gradient would describe another set.
    missing_is_zero = True

    def __init__(
        self, projection: Callable[..., Any], *args: Any, mask: Selector = None, **kwargs: Any
    ) -> None:
        _check_call(projection, args, kwargs)
        object.__setattr__(self, "projection", projection)
        object.__setattr__(self, "args", _copied(args))
        object.__setattr__(self, "kwargs", _copied(kwargs))
        object.__setattr__(self, "mask", mask)
        self.__post_init__()

    @property
    def separable(self) -> bool:  # type: ignore[override]
        bounds = (*self.args, *self.kwargs.values())
        same_for_all = all(b is None or isinstance(b, (int, float, ScheduleRecord)) for b in bounds)
        return self.projection in _BOXES and same_for_all

    def __repr__(self) -> str:
        ours = getattr(self.projection, "__module__", None) or ""
        name = self.projection.__name__ if ours.startswith("gradtx.") else repr(self.projection)
        kwargs = self.kwargs if self.mask is None else {**self.kwargs, "mask": self.mask}
        rest = call_text("", self.args, kwargs)[1:-1]
        return f"project_params({name}, {rest})" if rest else f"project_params({name})"

    def start(self, params: Flat) -> Flat:
        arguments, _ = flatten((self.args, self.kwargs), "the arguments of project_params")
        if not any(isinstance(value, ScheduleRecord) for value in arguments.values()):
            return {}
        device = next(iter(params.values())).device if params else "cpu"
        return {"step": torch.zeros((), dtype=torch.int64, device=device)}

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        step, params = state.get("step"), x.param  # It has 0 for an infinite weight.
        args = [_resolved(value, params, step) for value in self.args]
        kwargs = {name: _resolved(value, params, step) for name, value in self.kwargs.items()}
        moved = {path: params[path] + update for path, update in grads.items()}
        targets = self.projection(dict(moved), *args, **kwargs)
        updates = {}
        for path, param in params.items():
            target = targets.get(path) if isinstance(targets, Mapping) else None
            if not isinstance(target, Tensor) or target.shape != param.shape:
                raise ValueError(
                    f"{self!r}: the projection must return {{path: tensor}}, with shape "
                    f"{tuple(param.shape)} for {path!r}"
                )
            update = _update_to(
                to_local(target.to(param.dtype)), to_local(param), to_local(moved[path])
            )
            updates[path] = from_local(update, param)
        return updates, {} if step is None else {"step": step + 1}
