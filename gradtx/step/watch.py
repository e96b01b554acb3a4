"""Watches what a rule does with tensors that are not its whole leaf: a shard, or stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.rules.view import Lookup, View

T = TypeVar("T")

# Elementwise in effect, though torch does not tag them so.
_ALSO_ELEMENTWISE = {
    *("_to_copy", "alias", "clone", "detach", "lift_fresh", "where", "masked_fill"),
    *("full_like", "ones_like", "zeros_like", "floor_divide", "heaviside"),
}
_SHAPE_QUERIES = {
    *(Tensor.shape.__get__, Tensor.nbytes.__get__),  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.numel, Tensor.nelement, Tensor.__len__, Tensor.stride, torch.numel),
}
# The others make no ATen call if they would keep all of a tensor, as `g[:9]` does of a stand-in.
_LOOK_AT_SHAPE = {*_SHAPE_QUERIES, Tensor.__getitem__, Tensor.sum_to_size, Tensor.is_same_size}
# They read a tensor's memory without an ATen call.
_VALUE_QUERIES = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}


class NotElementwise(Exception):
    """A rule needs its whole leaf. The message says what it does, as in "calls mean"."""


class ReadsValues(NotElementwise):
    def __init__(self, how: str) -> None:
        super().__init__(f"reads a tensor's value in Python (by item(), if, or {how})")


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def is_pointwise(op: Any, args: Sequence[Any]) -> bool:
    """Whether an ATen call treats each element alone."""
    if op is torch.ops.aten.view.dtype:
        return bool(args[0].itemsize == args[1].itemsize)
    return torch.Tag.pointwise in op.tags or name_of(op) in _ALSO_ELEMENTWISE


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Watch(TorchFunctionMode):
    """While active, no value can be read, and tensors of shape `seen` claim that of `true`."""

    def __init__(self, seen: Sequence[int] = (), true: Tensor | None = None) -> None:
        super().__init__()
        self._seen, self._true = tuple(seen), true
        #: Whether a tensor was asked for its shape.
        self.asked = False
        self.paused = False

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def call(self, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        """Watch a rule's method, but not the work of fetching what it reads from `x`."""

        def unwatched(lookup: Lookup, name: str) -> Any:
            with self.pausing():
                return lookup(name)

        with self:
            return method(g, x._through(unwatched))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.paused and func in _VALUE_QUERIES:
            raise ReadsValues(func.__name__)
        if not self.paused and self._true is not None and args and func in _LOOK_AT_SHAPE:
            if args[0].shape == self._seen:
                if func not in _SHAPE_QUERIES:
                    raise NotElementwise(f"calls {func.__name__}")
                self.asked, args = True, (self._true, *args[1:])
        return func(*args, **(kwargs or {}))
