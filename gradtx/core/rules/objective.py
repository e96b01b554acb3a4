"""The loss as a function, for stages that evaluate it away from the present parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtx.core.deterministic import deterministic
from gradtx.core.tensors.device import same_random_state
from gradtx.core.trees.leaves import Flat, flatten_tensors

#: The input under which a stage gets an `Objective`.
VALUE_FN = "value_fn"


class Objective:
    """The input `value_fn(params) -> loss`. A point has new values for some leaves, by path."""

    def __init__(self, value_fn: Callable[[Any], Tensor], params: Any) -> None:
        if not callable(value_fn):
            raise TypeError(
                f"value_fn must be a function from params to the loss; got {value_fn!r}"
            )
        self._fn, (self._flat, self._spec) = value_fn, flatten_tensors(params, "params")

    def _tree(self, point: Flat) -> Any:
        leaves = [point[k].to(p.dtype) if k in point else p for k, p in self._flat.items()]
        return self._spec.unflatten(leaves)

    def value(self, point: Flat) -> Tensor:
        return self._fn(self._tree(point))

    def value_and_grad(self, point: Flat) -> tuple[Tensor, Flat]:
        if isinstance(self._fn, deterministic):
            value, tree = self._fn.value_and_grad(self._tree(point))
            found = flatten_tensors(tree, "the gradient")[0]
            return value, {path: found[path].to(p.dtype) for path, p in point.items()}
        grads, value = torch.func.grad_and_value(self.value)(point)
        return value, grads

    def hessian_times(self, point: Flat, vector: Flat) -> Flat:
        """The Hessian at `point`, times a vector with the same paths."""
        return torch.func.vjp(torch.func.grad(self.value), point)[1](vector)[0]


class ClosureObjective(Objective):
    """An optimizer's closure, which computes the loss and calls `backward`.

    The parameters and their `.grad` are put back after each evaluation, also if it raises.
    """

    def __init__(self, closure: Callable[[], Any], params: Flat) -> None:
        self._closure, self._params = closure, params

    @contextmanager
    def _at(self, point: Flat) -> Iterator[None]:
        values = {path: self._params[path].detach().clone() for path in point}
        grads = [param.grad for param in self._params.values()]
        try:
            for param in self._params.values():
                param.grad = None
            with torch.no_grad():
                for path, value in point.items():
                    self._params[path].copy_(value)
            with torch.enable_grad():
                yield
        finally:
            with torch.no_grad():
                for path, value in values.items():
                    self._params[path].copy_(value)
            for param, grad in zip(self._params.values(), grads, strict=True):
                param.grad = grad

    def value(self, point: Flat) -> Tensor:
        return self.value_and_grad(point)[0]

    def value_and_grad(self, point: Flat) -> tuple[Tensor, Flat]:
        point = {path: value.clone() for path, value in point.items()}
        with self._at(point):
            loss = self._closure()
            if loss is None:
                raise TypeError("the closure must return the loss")
            found = {path: self._params[path].grad for path in point}
        grads = {
            k: torch.zeros_like(point[k]) if g is None else g.to(point[k]) for k, g in found.items()
        }
        return torch.as_tensor(loss).detach(), grads

    def hessian_times(self, point: Flat, vector: Flat) -> Flat:
        """By central differences of the gradient, since the closure's `backward` keeps no graph."""
        eps = max(torch.finfo(self._params[path].dtype).eps for path in point)
        if eps > 1e-6:
            raise TypeError(
                "curvature from a closure needs float32 or float64 parameters; pass "
                "step(value_fn=...), a function from the dict of parameters to the loss"
            )
        h = eps ** (1 / 3) / 8
        with same_random_state(point.values()):  # Both must see one dropout mask.
            ahead = self.value_and_grad({k: p + h * vector[k] for k, p in point.items()})[1]
        behind = self.value_and_grad({k: p - h * vector[k] for k, p in point.items()})[1]
        return {path: (ahead[path] - behind[path]) / (2 * h) for path in point}


def with_objective(inputs: dict[str, Any], params: Any) -> dict[str, Any]:
    """The inputs, with a plain `value_fn` as an `Objective`."""
    value_fn = inputs.get(VALUE_FN)
    if value_fn is None or isinstance(value_fn, Objective):
        return inputs
    return {**inputs, VALUE_FN: Objective(value_fn, params)}
