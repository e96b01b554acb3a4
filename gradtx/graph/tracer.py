"""The tracer: it runs Python on small CPU tensors that stand in for the real ones, and records."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from gradtx.core.tensors.device import CPU
from gradtx.core.tensors.primitives import PRIMITIVES
from gradtx.core.torch_private import FunctionHook, OperatorHook, ones_unseen, outside_transforms
from gradtx.graph.nodes import Access, Graph, Kind, Node, Port, Value

#: The shape of a stand-in for a leaf's elements.
STAND_IN = (2,)
#: Their results do not depend on their tensor argument's values.
FACTORIES = {"lift_fresh", "new_full", "new_ones", "new_zeros"}
# Where a result goes is the back end's business.
_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking", "memory_format")


class _Lock:
    """One thread traces at a time, since torch's modes keep flags for the whole process."""

    held = threading.RLock()

    @classmethod
    def renew(cls) -> None:
        cls.held = threading.RLock()


if hasattr(os, "register_at_fork"):  # The thread that holds it may not exist in a child.
    os.register_at_fork(after_in_child=_Lock.renew)


@contextmanager
def building() -> Iterator[None]:
    """For making tensors that outlast a step, whatever mode the caller is in."""
    with outside_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


def example(shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
    return ones_unseen(shape, dtype)


class Captured(NamedTuple):
    """The key of a tensor that traced code took from elsewhere, such as a field or a closure."""

    number: int


class _Known(NamedTuple):
    value: Value
    #: What operations run on in its place.
    stand_in: Tensor
    #: Holding it keeps its id unique.
    tensor: Tensor


class Tracer:
    """Records the tensor operations inside `with tracer:`. Work on constants is done at once."""

    def __init__(self) -> None:
        self.inputs: list[Port] = []
        self.nodes: list[Node] = []
        self.constants: dict[Value, Tensor] = {}
        self.captured: list[Tensor] = []
        self._known: dict[int, _Known] = {}
        self._recording = True
        self._hooks: list[Any] = []

    def __enter__(self) -> Self:
        _Lock.held.acquire()
        self._hooks = [FunctionHook(self._on_function), OperatorHook(self._on_operator)]
        for hook in self._hooks:
            hook.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        while self._hooks:
            self._hooks.pop().__exit__(None, None, None)
        _Lock.held.release()

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, of which nothing is recorded."""
        before, self._recording = self._recording, False
        try:
            return function(*args)
        finally:
            self._recording = before

    def _define(self, tensor: Tensor, kind: Kind, stand_in: Tensor | None = None) -> Value:
        value = Value(len(self._known), tensor.dtype, tuple(tensor.shape), kind)
        self._known[id(tensor)] = _Known(value, tensor if stand_in is None else stand_in, tensor)
        return value

    def input(self, key: Hashable, stand_in: Tensor, kind: Kind, access: Access) -> Tensor:
        """Make a tensor an input, and return it."""
        self.inputs.append(Port(key, self.unrecorded(self._define, stand_in, kind), access))
        return stand_in

    def constant(self, tensor: Tensor) -> Tensor:
        """Make a CPU tensor a constant, and return it."""
        if id(tensor) not in self._known:
            self.constants[self.unrecorded(self._define, tensor, Kind.SCALAR)] = tensor
        return tensor

    def _capture(self, tensor: Tensor) -> None:
        value = self._define(tensor, Kind.SCALAR, example(tensor.shape, tensor.dtype))
        self.inputs.append(Port(Captured(len(self.captured)), value, "scalar"))
        self.captured.append(tensor)

    def value_of(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._known:
            self.unrecorded(self._capture, tensor)
        return self._known[id(tensor)].value

    def is_constant(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known and self._known[id(tensor)].value in self.constants

    def _symbolic(self, item: Any, reads: list[Value]) -> Any:
        """An argument as a node has it. `reads` gets the values in it."""
        if isinstance(item, Tensor):
            reads.append(self.value_of(item))
            return reads[-1]
        if type(item) in (list, tuple):
            return [self._symbolic(part, reads) for part in item]
        return item

    def _concrete(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self._known[id(item)].stand_in
        if type(item) in (list, tuple):
            return [self._concrete(part) for part in item]
        return CPU if isinstance(item, torch.device) else item

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._recording and function in PRIMITIVES:
            return self.add(PRIMITIVES[function], function, args, kwargs)
        return function(*args, **kwargs)

    def _on_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not self._recording:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name in FACTORIES:
            return self.constant(self._made(name, op, args, kwargs))
        return self.add(name, op, args, kwargs)

    def _made(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor:
        if name != "lift_fresh":
            return op(*args, **{**kwargs, "device": CPU})  # type: ignore[no-any-return]
        if args[0].is_meta:
            return example(args[0].shape, args[0].dtype)
        return args[0].to(CPU, copy=True)  # type: ignore[no-any-return]  # It may view an array.

    def add(
        self, name: str, op: Any, args: Any, kwargs: Mapping[str, Any], kind: Kind | None = None
    ) -> Any:
        """Run an operation on the stand-ins, and record it. Its `kind` is that of its operands."""
        reads: list[Value] = []
        symbols = tuple([self._symbolic(arg, reads) for arg in args])
        options = {k: self._symbolic(v, reads) for k, v in kwargs.items() if k not in _PLACEMENT}
        node = Node(name, op, symbols, options, (), tuple(reads))
        return self.unrecorded(self._run, node, args, kwargs, kind)

    def _run(self, node: Node, args: Any, kwargs: Mapping[str, Any], kind: Kind | None) -> Any:
        options = {key: self._concrete(item) for key, item in kwargs.items()}
        result = node.op(*map(self._concrete, args), **options)
        tensors = result if isinstance(result, (list, tuple)) else [result]
        if not all([isinstance(tensor, Tensor) for tensor in tensors]):
            return result
        if isinstance(result, Tensor) and id(result) in self._known:  # It returns an operand.
            return result
        if kind is None and all([value in self.constants for value in node.reads]):
            self.constants.update({self._define(t, Kind.SCALAR): t for t in tensors})
            return result
        kind = max([value.kind for value in node.reads]) if kind is None else kind
        results = [self._define(t, kind if t.ndim else Kind.SCALAR) for t in tensors]
        self.nodes.append(node._replace(results=tuple(results)))
        return result

    def graph(self, outputs: Sequence[Port]) -> Graph:
        """All that has been recorded."""
        return Graph(tuple(self.inputs), tuple(outputs), tuple(self.nodes), self.constants)
