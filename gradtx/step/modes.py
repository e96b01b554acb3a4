"""Following scalars through a method that is called directly. In a graph, their kind does this."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.tensors.device import moved
from gradtx.core.torch_private import constant_when_compiled

#: By a function and its arguments: its result, and those arguments.
ScalarMemory: TypeAlias = dict[Hashable, tuple[Any, Any]]


@constant_when_compiled
def _overwrites(function: Callable[..., Any]) -> bool:
    """Whether a function of torch's changes its first argument."""
    name = getattr(function, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")


@constant_when_compiled
def _is_about_form(function: Callable[..., Any]) -> bool:
    """Whether a function of torch's reads an attribute, or makes a tensor of some form."""
    name = getattr(function, "__name__", "")
    return name in ("__get__", "to", "double", "type", "result_type") or name.startswith("new_")


def _tensors_in(items: Any) -> list[Tensor]:
    if isinstance(items, (list, tuple)):
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [items] if isinstance(items, Tensor) else []


def _mapped(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)([_mapped(function, part) for part in item])
    return function(item) if isinstance(item, Tensor) else item


class PerLeafValues(TorchFunctionMode):
    """In `prepare` and `derive`: marks each tensor with an axis that comes from a marked one."""

    def __init__(self) -> None:
        super().__init__()
        self._marked: list[Tensor] = []  # torch.compile cannot follow a set of ids.

    def mark(self, tensor: Tensor) -> Tensor:
        self._marked.append(tensor)
        return tensor

    def is_marked(self, tensor: Tensor) -> bool:
        for other in self._marked:
            if other is tensor:
                return True
        return False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any([self.is_marked(t) for t in _tensors_in([args, list((kwargs or {}).values())])]):
            self._marked += [tensor for tensor in _tensors_in(result) if tensor.ndim]
        return result


class WideScalars(TorchFunctionMode):
    """In `measure` and `apply`: scalars have the leaf's dtype, but work on them alone is float64.

    So `1 - beta**count` keeps its digits, and a rule can be written as its paper has it.

    Args:
        shared: If given, it keeps such work for the other leaves. The rule must overwrite none.
    """

    def __init__(
        self, dtype: torch.dtype, device: torch.device, shared: ScalarMemory | None
    ) -> None:
        super().__init__()
        self._dtype, self._device, self._shared = dtype, device, shared
        #: Each scalar as the rule has it, and with all its digits.
        self._pairs: list[tuple[Tensor, Tensor]] = []
        #: Whether a call has raised. The rule may have caught that.
        self.has_raised = False

    def _once(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._shared is None:
            return function(*args)
        key = function, *[id(arg) if isinstance(arg, Tensor) else repr(arg) for arg in args]
        if key not in self._shared:
            self._shared[key] = function(*args), args  # Holding them keeps their ids unique.
        return self._shared[key][0]

    def narrowed(self, wide: Tensor) -> Tensor:
        """A scalar in the leaf's dtype, and on its device."""
        dtype = self._dtype if wide.dtype is torch.float64 else None
        return self._once(moved, wide, self._device, dtype)  # type: ignore[no-any-return]

    def paired(self, narrow: Tensor, wide: Tensor) -> Tensor:
        """Note that `narrow` stands for `wide`, and return it."""
        if not wide.ndim:
            self._pairs.append((narrow, wide))
        return narrow

    def _wide(self, tensor: Tensor) -> Any:
        for narrow, wide in self._pairs:
            if narrow is tensor:
                return wide
        return None

    def _is_on_scalars(self, args: Any, kwargs: Any) -> bool:
        tensors = _tensors_in([args, list(kwargs.values())])
        return len(tensors) > 0 and all([self._wide(tensor) is not None for tensor in tensors])

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._shared is None and _overwrites(func):
            self._pairs = [pair for pair in self._pairs if pair[0] is not args[0]]
        if not self._is_on_scalars(args, kwargs) or _is_about_form(func):
            return func(*args, **kwargs)
        wide = _mapped(self._wide, args)
        if kwargs or any([type(arg) in (list, tuple) for arg in wide]):
            result = func(*wide, **{key: _mapped(self._wide, item) for key, item in kwargs.items()})
        else:
            result = self._once(func, *wide)
        return _mapped(lambda wide: self.paired(self.narrowed(wide), wide), result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if args and isinstance(args[0], Tensor) and args[0].ndim:  # As in most calls.
                return func(*args, **(kwargs or {}))
            return self._call(func, args, kwargs or {})
        except Exception:
            self.has_raised = True
            raise
