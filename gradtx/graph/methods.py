"""Tracing code that gradtx did not write, such as a rule's method.

That code may do what a graph cannot hold, such as reading a value. The trace then only has the
reason, and the code has to be called directly. Whatever is not known to be safe counts as such.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.core.tensors.memory import is_plain
from gradtx.core.tensors.primitives import PRIMITIVES
from gradtx.core.torch_private import hides_from_autograd, mutates
from gradtx.graph.nodes import Graph, Kind, Node, Port, Value
from gradtx.graph.reductions import REDUCTIONS, Reduce, Reducible, Shape, true_shapes
from gradtx.graph.tracer import FACTORIES, STAND_IN, Tracer, example

#: What traced code may ask about its leaf. A trace holds only for leaves with the same answers.
Fact: TypeAlias = Literal["rank", "shape", "path", "requires_grad"]


def _attributes(names: str) -> set[Any]:
    """Some methods and properties of a tensor, as a mode sees them."""
    found = [getattr(Tensor, name) for name in names.split()]
    return {item if callable(item) else item.__get__ for item in found}


_QUESTIONS: dict[Any, Fact] = {
    **dict.fromkeys(_attributes("ndim dim"), "rank"),
    **dict.fromkeys({torch.numel, *_attributes("shape size numel __len__ nbytes")}, "shape"),
    **dict.fromkeys(_attributes("requires_grad"), "requires_grad"),
}
ABOUT_DTYPE_OR_DEVICE = {
    *(torch.is_floating_point, torch.is_complex, torch.result_type),
    *_attributes("dtype device is_cpu is_cuda is_meta layout is_sparse itemsize element_size"),
    *_attributes("is_floating_point is_complex"),
}
#: These may return their operand, whatever its shape. `flatten` does so only for some shapes.
_MAY_DO_NOTHING = {
    *(torch.as_tensor, torch.real, torch.conj, torch.positive),
    *_attributes("to type_as float double contiguous real conj resolve_conj positive"),
}
# Pointwise in effect, though torch does not tag them so.
_ALSO_POINTWISE = {
    *("_to_copy", "alias", "clone", "detach", "where", "masked_fill"),
    *("full_like", "ones_like", "zeros_like", "floor_divide", "heaviside"),
}
_AS_IN_NUMPY = {"axis": "dim", "keepdims": "keepdim"}
_WIDE = torch.float32, torch.float64


class _Traits(NamedTuple):
    pointwise: bool
    draws: bool
    mutates: bool
    #: Its result, or the shape of that, is read from a tensor's values.
    reads_values: bool


@functools.cache
def _traits(name: str, op: Any) -> _Traits:
    tags = getattr(op, "tags", ())
    selects = torch.Tag.dynamic_output_shape in tags and name != "index"
    return _Traits(
        pointwise=op in PRIMITIVES or name in _ALSO_POINTWISE or torch.Tag.pointwise in tags,
        draws=torch.Tag.nondeterministic_seeded in tags,
        mutates=mutates(op),
        reads_values=selects or torch.Tag.data_dependent_output in tags,
    )


def is_pointwise(node: Node) -> bool:
    """Whether a node treats each number alone."""
    if node.name == "view" and isinstance(node.args[1], torch.dtype):
        return bool(node.args[0].dtype.itemsize == node.args[1].itemsize)
    return node.name not in ("total", "reduce") and _traits(node.name, node.op).pointwise


def _indexes_by_mask(node: Node) -> bool:
    return node.name == "index" and any([value.dtype is torch.bool for value in node.reads[1:]])


class Argument(NamedTuple):
    """A tensor that traced code gets, with its true shape."""

    kind: Kind
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Trace:
    """What one call did. The graph's inputs are its arguments, and the tensors `captured`."""

    graph: Graph
    #: All its operations on a leaf's tensors, and on scalars, had to be pointwise or `reduce`.
    pointwise: bool
    asked: frozenset[Fact] = frozenset()
    captured: tuple[Tensor, ...] = ()
    #: What it returned besides tensors.
    notes: Mapping[str, Any] = field(default_factory=dict)
    #: Why the graph is empty, as in "calls cumsum"; and the exception that was the cause, if any.
    obstacle: str | None = None
    error: Exception | None = None
    #: The obstacle is a draw from torch's generator; or a write to this argument.
    draws: bool = False
    overwrites: Port | None = None
    #: What a later trace can be compared with, if anything: see `repeats`.
    log: Any = None


EMPTY = Graph((), (), (), {})


class _GivenUp(BaseException):
    """Not an `Exception`, which traced code might catch."""


class MethodTracer(Tracer):
    """A tracer that gives up on what it cannot be sure of.

    With `pointwise`, a leaf's tensors are short stand-ins that claim their true shapes.
    """

    def __init__(self, pointwise: bool) -> None:
        super().__init__()
        self.asked: set[Fact] = set()
        self._pointwise = pointwise
        self._arguments: dict[Hashable, Tensor] = {}
        self._shapes: dict[Hashable, Shape] = {}
        self._operations = 0
        #: It stays, even if the traced code catches the exception and goes on.
        self._failure: Trace | None = None

    def give_up(self, reason: str, error: Exception | None = None, **cause: Any) -> NoReturn:
        if self._failure is None:
            asked = frozenset(self.asked)
            self._failure = Trace(EMPTY, self._pointwise, asked, (), {}, reason, error, **cause)
        raise _GivenUp

    def argument(self, key: Hashable, form: Argument, stand_in: Tensor | None = None) -> Tensor:
        """The stand-in for an argument."""
        if key not in self._arguments:
            is_scalar = form.kind < Kind.REDUCED
            if stand_in is None:
                shape = form.shape if is_scalar or not self._pointwise else STAND_IN
                stand_in = example(shape, form.dtype)
            access: Any = "scalar" if is_scalar else "element"
            self._arguments[key] = self.input(key, stand_in, form.kind, access)
            self._shapes[key] = form.shape
        return self._arguments[key]

    def _capture(self, tensor: Tensor) -> None:
        if not is_plain(tensor) or (self._pointwise and (tensor.ndim or tensor.itemsize == 2)):
            self.give_up(f"uses a tensor of its own, of shape {tuple(tensor.shape)}")
        super()._capture(tensor)

    def _true_shape(self, value: Value) -> Shape:
        return true_shapes(self.graph([]), self._shapes)[value]

    def _answer(self, function: Any, value: Value, args: Any, kwargs: Any) -> Any:
        """Ask a tensor of a value's true shape."""
        return function(example((), value.dtype).expand(self._true_shape(value)), *args, **kwargs)

    def _reduces_a_leaf(self, function: Any, args: Any) -> bool:
        if not (self._pointwise and function in REDUCTIONS and args):
            return False
        if any([isinstance(other, Tensor) for other in args[1:]]):  # As in `torch.max(a, b)`.
            return False
        known = self._known.get(id(args[0]))
        return known is not None and not known.value.is_scalar and known.value.dtype in _WIDE

    def _reduction(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def record(op: Reduce, terms: Tensor) -> Any:
            return self.add("reduce", op, (terms,), {}, Kind.REDUCED)

        self.asked.add("shape")
        reducible = Reducible(x, self._true_shape(self.value_of(x)), record)
        options = {_AS_IN_NUMPY.get(k, k): item for k, item in kwargs.items() if item is not None}
        try:
            return REDUCTIONS[function](reducible, *args, **options)
        except (TypeError, ValueError, IndexError):
            self.give_up(f"calls {function.__name__} without keepdim=True, or with other options")

    def _note_autograd(self, function: Any) -> None:
        if hides_from_autograd(function):
            self.asked.add("requires_grad")

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._recording or function in ABOUT_DTYPE_OR_DEVICE:
            return function(*args, **kwargs)
        self._note_autograd(function)
        if function in _QUESTIONS:
            known = self._known.get(id(args[0]))
            if _QUESTIONS[function] == "requires_grad":
                self.asked.add("requires_grad")
            elif self._pointwise and known and not known.value.is_scalar:
                self.asked.add(_QUESTIONS[function])
                return self.unrecorded(self._answer, function, known.value, args[1:], kwargs)
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "a function")
        if name == "__set__":
            self.give_up("sets an attribute of a tensor, such as data")
        before, call = self._operations, function
        if self._reduces_a_leaf(function, args):
            call = functools.partial(self._reduction, function)
        try:
            result = super()._on_function(call, args, kwargs)
        except Exception as error:
            self.give_up(f"cannot run on a stand-in ({error!r})", error)
        if not self._was_recorded(function, args, kwargs, result, self._operations > before):
            self.give_up(f"calls {name}")
        return result

    def _was_recorded(
        self, function: Any, args: Any, kwargs: Any, result: Any, operated: bool
    ) -> bool:
        """Whether the graph has all that a call's result depends on. `tolist` makes no node."""
        results = result if isinstance(result, (list, tuple)) and result else [result]
        if operated and all([isinstance(t, Tensor) and not self.is_constant(t) for t in results]):
            return True
        if args and result is args[0] and isinstance(result, Tensor):
            is_leaf = id(result) in self._known and not self.value_of(result).is_scalar
            return function in _MAY_DO_NOTHING or not is_leaf
        given = args[1:] if getattr(function, "__name__", "") in FACTORIES else args
        operands: Any = [given, kwargs]
        tensors = [t for t in optree.tree_leaves(operands) if isinstance(t, Tensor)]
        return all(map(self.is_constant, tensors))

    def _run(self, node: Node, args: Any, kwargs: Mapping[str, Any], kind: Kind | None) -> Any:
        self._operations += 1
        self._check(node)
        if node.name == "scalar_tensor" and kwargs.get("dtype") is torch.float32:
            return self._number(super()._run(node, args, kwargs, kind), args[0])
        return super()._run(node, args, kwargs, kind)

    def _number(self, tensor: Tensor, number: float) -> Tensor:
        """Keep all the digits of a number, as in `where(flag, 0.999, x.beta)`."""
        self.constants[self.value_of(tensor)] = example(()) * number
        return tensor

    def _check(self, node: Node) -> None:
        if node.name in ("total", "reduce"):  # gradtx's own, and a new function each time.
            return
        name, traits = node.name, _traits(node.name, node.op)
        if traits.draws:
            self.give_up(f"calls {name}", draws=True)
        if traits.mutates:
            written = [port for port in self.inputs if port.value is node.args[0]]
            given = [port for port in written if port.key in self._arguments]
            self.give_up(f"calls {name}", overwrites=given[0] if given else None)
        if all([value in self.constants for value in node.reads]):
            return
        if traits.reads_values or _indexes_by_mask(node):
            self.give_up("reads a tensor's value in Python (by item(), if, or a mask)")
        if not self._pointwise:
            return
        if not is_pointwise(node):
            self.give_up(f"calls {name}")
        for value in node.reads:
            if value.is_scalar and value.shape:
                self.give_up(f"uses a tensor of its own, of shape {value.shape}")

    def finished(self, tensors: Mapping[Any, Tensor], notes: Mapping[str, Any]) -> Trace:
        outputs = [Port(key, self.value_of(tensor), "element") for key, tensor in tensors.items()]
        asked, captured = frozenset(self.asked), tuple(self.captured)
        return Trace(self.graph(outputs), self._pointwise, asked, captured, notes)

    def traced(self, call: Callable[[], tuple[Mapping[Any, Tensor], Mapping[str, Any]]]) -> Trace:
        """Trace a call, which returns tensors by their keys, and some notes."""
        with suppress(_GivenUp):
            try:
                with self:
                    trace = self.finished(*call())
            except Exception as error:
                self.give_up(f"cannot run on a stand-in ({error!r})", error)
        return self._failure or trace
