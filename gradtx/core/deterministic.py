"""A loss that remembers its last evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradtx.core.torch_private import is_transformed
from gradtx.core.trees.leaves import flatten_tensors, is_trainable

T = TypeVar("T")


def _copies(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach().clone() for tensor in tensors]


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


class _Evaluation(NamedTuple):
    point: list[Tensor | None]
    value: Tensor
    grads: list[Tensor | None]


class deterministic:
    """Says that a loss depends on the parameters alone, so that it need not be evaluated twice.

    A step then starts from the value and gradient that the last line search ended on. Wrap a
    function of the parameters and call `value_and_grad`, or wrap a closure with the `params` that
    it reads. When the data change, wrap it anew.

    >>> loss = gtx.deterministic(lambda p: (p - 3).square().sum())
    >>> tx, p = gtx.lbfgs(), torch.zeros(1)
    >>> state = tx.init(p)
    >>> for _ in range(2):
    ...     value, grad = loss.value_and_grad(p)
    ...     update, state = tx.update(grad, state, p, value_fn=loss, loss=value)
    ...     p = gtx.apply_updates(p, update)
    >>> p
    tensor([3.])
    """

    def __init__(self, fn: Callable[..., Tensor], params: Iterable[Tensor] | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"deterministic takes a loss function or a closure; got {fn!r}")
        self._fn, self._params = fn, None if params is None else list(params)
        if self._params == [] or not all(isinstance(p, Tensor) for p in self._params or ()):
            raise TypeError("deterministic: params must be tensors, such as model.parameters()")
        self._last: _Evaluation | None = None

    def _known_at(self, point: Sequence[Tensor | None]) -> _Evaluation | None:
        last = self._last
        same = last and len(point) == len(last.point) and all(map(_equal, point, last.point))
        return last if same else None

    def __call__(self, *params: Any) -> Tensor:
        """The loss. As a closure it also sets each `.grad`."""
        if params:
            return self._fn(*params)
        if self._params is None:
            raise TypeError("for a closure, use deterministic(closure, model.parameters())")
        if known := self._known_at(self._params):
            for param, grad in zip(self._params, _copies(known.grads), strict=True):
                param.grad = grad
            return known.value.clone()
        value, grads = self._fn(), [param.grad for param in self._params]
        if value is not None:
            kept = torch.as_tensor(value).detach().clone()
            self._last = _Evaluation(_copies(self._params), kept, _copies(grads))
        return value

    def value_and_grad(self, params: T) -> tuple[Tensor, T]:
        """The loss at `params`, and its gradient."""
        flat, spec = flatten_tensors(params, "params")
        trained = {path: p for path, p in flat.items() if p is not None and is_trainable(p)}
        tracked = torch.is_grad_enabled() and any(p.requires_grad for p in trained.values())
        followed = tracked or is_transformed()
        known = None if followed else self._known_at(list(flat.values()))
        if known is None:
            found, value = torch.func.grad_and_value(
                lambda point: self._fn(spec.unflatten({**flat, **point}.values()))
            )(trained)
            grads = [found.get(path) for path in flat]
            if followed:
                return value, spec.unflatten(grads)  # type: ignore[return-value]
            known = self._last = _Evaluation(_copies(flat.values()), value.detach(), grads)
        return known.value.clone(), spec.unflatten(_copies(known.grads))  # type: ignore[return-value]
