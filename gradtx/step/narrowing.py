"""Takes arithmetic on scalars alone, such as `1 - beta**count`, out of the loop over the leaves.

It is then done once a step and in float64, so a rule can be written as its paper has it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.rules.view import Lookup, View
from gradtx.core.tensors.form import cast
from gradtx.core.torch_private import constant_when_compiled
from gradtx.step.plan import Scalar

# They treat each element alone, so on a vector they give every leaf what it would get by itself.
_LIFTED = {
    *("add", "sub", "mul", "div", "neg", "pow", "remainder", "reciprocal", "square", "lerp"),
    *("__rsub__", "__rdiv__", "__rpow__", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("abs", "sign", "floor", "ceil", "sin", "cos", "tanh", "maximum", "minimum", "clamp"),
    *("where", "masked_fill", "__eq__", "eq", "ne", "lt", "le", "gt", "ge"),
    *("__invert__", "__and__", "__or__"),
}


@constant_when_compiled
def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "")


class Formula(NamedTuple):
    """One operation on `Scalar`s and plain numbers."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def evaluated(self, value_of: Callable[[Scalar], Tensor]) -> Tensor:
        def filled(item: Any) -> Any:
            if not isinstance(item, Scalar):
                return item
            value = value_of(item)
            return cast(value, torch.float64) if is_numeric(item, value.dtype) else value

        options = {name: filled(item) for name, item in self.kwargs.items()}
        return self.function(*[filled(item) for item in self.args], **options)

    def result(self, stage: str) -> Scalar:
        """The scalar that it gives. Equal formulas give the same."""
        texts = [_text(item) for item in self.args]
        texts += [f"{name}={_text(item)}" for name, item in self.kwargs.items()]
        return Scalar(stage, f"{_name_of(self.function).strip('_')}({', '.join(texts)})", "lifted")


def _text(item: object) -> str:
    if not isinstance(item, Scalar):
        return repr(item)
    return item.name if item.role in ("prepared", "lifted") else f"{item.role} {item.name}"


def is_numeric(scalar: Scalar, dtype: torch.dtype) -> bool:
    """Whether rules get a scalar as a float. Flags and random keys stay as they are."""
    return dtype.is_floating_point or scalar.name in ("count", "step")


class Lifting(TorchFunctionMode):
    """While active, an operation on one leaf's scalars gives that leaf's entry of its formula.

    Leaves may share an entry, so a rule that might work on it in place gets `copies`.
    """

    def __init__(self, entry_of: Callable[[Scalar, Formula], Tensor], copies: bool) -> None:
        super().__init__()
        self._entry_of, self._copies = entry_of, copies
        self._entries: list[tuple[Tensor, Scalar]] = []
        self._fetching = False

    def noted(self, scalar: Scalar, entry: Tensor) -> Tensor:
        """Note that `entry` is the leaf's entry of a scalar, and return it."""
        if not entry.ndim:
            self._entries.append((entry, scalar))
        return entry

    def outside(self, x: View) -> View:
        """`x`, with nothing lifted out of the work of fetching its values."""

        def fetch(lookup: Lookup, name: str) -> Any:
            self._fetching = True
            value = lookup(name)
            self._fetching = False
            return value

        return x._through(fetch)

    def _operand(self, item: object) -> object:
        """An argument as a formula has it, or `NotImplemented` if it cannot."""
        if not isinstance(item, Tensor):
            return item if item is None or isinstance(item, (int, float)) else NotImplemented
        for entry, scalar in self._entries:  # torch.compile cannot follow a dict by id.
            if entry is item:
                return scalar
        return NotImplemented

    def _follow(self, name: str, first: object, result: Tensor) -> None:
        """A copy of an entry is an entry too, and one that was overwritten is one no longer."""
        if name == "clone" and isinstance(scalar := self._operand(first), Scalar):
            self.noted(scalar, result)
        elif name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            self._entries = [pair for pair in self._entries if pair[0] is not first]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if self._fetching or not self._entries:
            return func(*args, **kwargs)
        if name not in _LIFTED:
            result = func(*args, **kwargs)
            if self._copies and args:
                self._follow(name, args[0], result)
            return result
        operands = []
        for item in [*args, *kwargs.values()]:
            operands.append(self._operand(item))
            if operands[-1] is NotImplemented:
                return func(*args, **kwargs)
        options = dict(zip(kwargs, operands[len(args) :], strict=True))
        formula = Formula(func, tuple(operands[: len(args)]), options)
        scalar = formula.result(self._entries[0][1].stage)
        entry = self._entry_of(scalar, formula)
        return self.noted(scalar, entry.clone() if self._copies else entry)
