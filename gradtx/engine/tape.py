"""Tapes: the tensor operations of a pure function, recorded once so they can be run other ways."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core.torch_private import Spy, mutates, shares_memory

# Elementwise in effect, though torch does not tag them so.
_ALSO_ELEMENTWISE = {
    *("_to_copy", "alias", "clone", "detach", "lift_fresh", "scalar_tensor", "where"),
    *("full_like", "ones_like", "zeros_like", "floor_divide", "heaviside", "masked_fill"),
}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor on a tape."""

    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"v{self.number}"


@dataclass
class Call:
    """One ATen operation, with `Value`s in place of tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    #: The operation returns a sequence of tensors.
    several: bool = False

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def reads(self) -> list[Value]:
        leaves = optree.tree_leaves((self.args, self.kwargs))  # type: ignore[arg-type,var-annotated]
        return [leaf for leaf in leaves if isinstance(leaf, Value)]


def _mapped(fn: Callable[[Any], Any], *trees: Any) -> Any:
    return optree.tree_map(fn, trees)  # type: ignore[arg-type]


def _is_elementwise(op: Any, args: Any, result: Any) -> bool:
    if torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _ALSO_ELEMENTWISE:
        return True
    if op is torch.ops.aten.view.dtype:
        return bool(result.shape == args[0].shape)
    # Making or handling single numbers is harmless.
    tensors = [t for t in optree.tree_leaves((args, result)) if isinstance(t, Tensor)]  # type: ignore[arg-type,var-annotated]
    return all(tensor.ndim == 0 for tensor in tensors)


class Tape:
    """Record with `with tape.recording():`, naming inputs by `input`; then call `finish`."""

    def __init__(self) -> None:
        self.inputs: dict[Hashable, Value] = {}
        self.constants: dict[Value, Tensor] = {}
        self.calls: list[Call] = []
        self.outputs: dict[Hashable, Value] = {}
        self._seen: dict[int, tuple[Value, Tensor]] = {}
        self._given: dict[Hashable, Tensor] = {}
        self._count = 0
        self._paused = False
        self._author, self._elementwise = "", False

    def fresh(self, like: Tensor | Value) -> Value:
        """A value that nothing has defined yet."""
        self._count += 1
        return Value(self._count, like.dtype, tuple(like.shape))

    def _define(self, tensor: Tensor) -> Value:
        value = self.fresh(tensor)
        self._seen[id(tensor)] = value, tensor  # Holding the tensor keeps its id unique.
        return value

    def _value(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._seen:
            self.constants[self._define(leaf)] = leaf
        return self._seen[id(leaf)][0]

    def input(self, key: Hashable, example: Callable[[], Tensor]) -> Tensor:
        """The tensor that stands for the input `key` while recording."""
        if key not in self._given:
            self._paused = True
            self._given[key] = example().detach()
            self._paused = False
            self.inputs[key] = self._define(self._given[key])
        return self._given[key]

    def shows_input(self, tensor: Tensor) -> bool:
        """Whether a tensor is an input, or a view of one."""
        return any(shares_memory(tensor, given) for given in self._given.values())

    def recording(self) -> Spy:
        return Spy(self._on_call)

    @contextmanager
    def written_by(self, author: str, elementwise: bool = False) -> Iterator[None]:
        """Whom to blame for what follows, and whether it claims to be elementwise."""
        before = self._author, self._elementwise
        self._author, self._elementwise = author, elementwise
        try:
            yield
        finally:
            self._author, self._elementwise = before

    def _on_call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._paused:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if mutates(op) or torch.Tag.nondeterministic_seeded in op.tags:
            raise ValueError(
                f"{self._author} calls {name}, but a rule must be pure: use out-of-place "
                "operations (the engine makes them in-place) and no hidden random state"
            )
        result = op(*args, **kwargs)
        several = isinstance(result, (list, tuple))
        if not all(isinstance(r, Tensor) for r in (result if several else [result])):
            raise ValueError(
                f"{self._author} reads a tensor's value in Python (by item(), if, or {name}); use "
                "torch.where, so that it can fuse and run under vmap"
            )
        if self._elementwise and not _is_elementwise(op, args, result):
            raise ValueError(
                f"{self._author} calls {name}, which is not elementwise. For a sum or norm, return "
                "Sum or Norm from measure(); otherwise set elementwise = False on the rule"
            )
        args, kwargs = _mapped(self._value, args, kwargs)
        results = [self._define(r) for r in (result if several else [result])]
        self.calls.append(Call(op, args, kwargs, results, several))
        return result

    def finish(self, outputs: Mapping[Any, Tensor]) -> Tape:
        """Name the results, and drop all that they do not depend on."""
        self.outputs = {key: self._value(tensor) for key, tensor in outputs.items()}
        needed, calls = set(self.outputs.values()), []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                needed.update(call.reads)
                calls.append(call)
        self.calls = calls[::-1]
        self.inputs = {key: value for key, value in self.inputs.items() if value in needed}
        self.constants = {value: t for value, t in self.constants.items() if value in needed}
        self._seen, self._given = {}, {}
        return self

    def replay(self, inputs: Mapping[Any, Tensor]) -> dict[Hashable, Tensor]:
        """Run the operations as recorded."""
        known = {**self.constants, **{value: inputs[key] for key, value in self.inputs.items()}}
        for call in self.calls:
            args, kwargs = _mapped(
                lambda v: known[v] if isinstance(v, Value) else v, call.args, call.kwargs
            )
            result = call.op(*args, **kwargs)
            known.update(zip(call.results, result if call.several else [result], strict=True))
        return {key: known[value] for key, value in self.outputs.items()}
