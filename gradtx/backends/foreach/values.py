"""Runs a graph's operations on one batch, in a number of calls that its leaves do not change.

torch's multi-tensor operations are one launch only on lists of dense tensors of equal shapes, with
Python numbers or one 0-d tensor as scalars. All else is done on the batch as one flat tensor.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.backends.foreach.batches import Batch
from gradtx.backends.foreach.schedule import TAKE_NUMBERS, ForeachCall, converts_floats
from gradtx.core.tensors.device import CPU, tensor_on
from gradtx.core.tensors.form import cast
from gradtx.core.torch_private import copy_each, foreach
from gradtx.graph.nodes import Value

#: The operations that take one 0-d tensor for all their tensors.
_TAKE_ONE_TENSOR = ("add", "mul", "div")
_ARITHMETIC = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
_TYPECODES = {torch.float32: "f", torch.float64: "d"}


class HostScalar:
    """A scalar that the host has: one number, or a list of them if the pieces' numbers differ."""

    def __init__(self, values: Sequence[float], dtype: torch.dtype) -> None:
        alike = len(values) == 1 or values.count(values[0]) == len(values)
        self.values, self.dtype = values[0] if alike else list(values), dtype
        self._tensors: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._tensors:
            if isinstance(self.values, list):
                self._tensors[device] = tensor_on(device, self.values, self.dtype)
            else:
                self._tensors[device] = torch.full((), self.values, dtype=self.dtype, device=device)
        return self._tensors[device]


class Elements:
    """A value for each element of a batch: as parts, as a flat tensor, or both."""

    def __init__(self, parts: list[Tensor] | None = None, flat: Tensor | None = None) -> None:
        self.parts, self.flat = parts, flat
        #: It began as the flat tensor, so its parts are views of that. Otherwise that is a copy.
        self.is_flat = flat is not None


#: A tensor is a scalar on the device: 0-d, or with an entry for each piece.
BatchValue: TypeAlias = "HostScalar | Tensor | Elements"


def _is_tame(number: float) -> bool:
    """Whether a float32 can hold its reciprocal."""
    return 1e-30 < abs(number) < 1e30


def _stays_flat(args: Sequence[Any], in_place: bool) -> bool:
    """Whether an operation can take flat tensors, so that its result need not be joined again."""
    for arg in args:
        if type(arg) is Elements and arg.flat is None:
            return False
        if type(arg) is HostScalar and isinstance(arg.values, list):
            return False
    return not in_place or args[0].is_flat


class BatchEvaluation:
    """The values of a graph on one batch."""

    def __init__(self, batch: Batch, values: dict[Value, BatchValue]) -> None:
        self._batch, self._values = batch, values
        self._on_cpu = batch.device.type == "cpu"

    def _tensor(self, scalar: HostScalar | Tensor) -> Tensor:
        return scalar.on(self._batch.device) if isinstance(scalar, HostScalar) else scalar

    def flat(self, held: BatchValue) -> Tensor:
        if not isinstance(held, Elements):
            return self._batch.spread(self._tensor(held))
        return self._batch.joined(held.parts or ()) if held.flat is None else held.flat

    def parts(self, held: BatchValue) -> list[Tensor]:
        if not isinstance(held, Elements):
            return self._batch.split(self.flat(held))
        if held.parts is None:
            held.parts = self._batch.split(self.flat(held))
        return held.parts

    def join(self, held: BatchValue) -> None:
        if isinstance(held, Elements):
            held.flat = self.flat(held)

    def run(self, operation: ForeachCall) -> None:
        node, values = operation.node, self._values
        args = [values[a] if type(a) is Value else a for a in node.args]
        result: BatchValue
        if operation.multi_tensor:
            result = self._multi_tensor(node.name, args, operation.in_place)
        elif node.name == "across":
            result = Elements(flat=self._batch.across(self.flat(args[0]), *node.args[1:]))
        elif operation.on_scalars:
            result = self._on_scalars(operation, args)
        elif converts_floats(node) and isinstance(args[0], Elements) and args[0].flat is None:
            result = Elements(flat=self._batch.empty(node.results[0].dtype))
            copy_each(self.parts(result), self.parts(args[0]))
        else:
            result = Elements(flat=self._called(operation, list(map(self._flat_operand, args))))
        values[node.results[0]] = result
        for value in operation.spent:
            del values[value]

    @staticmethod
    def _called(operation: ForeachCall, args: Sequence[Any]) -> Tensor:
        # Which operands are 0-d decides torch's result dtype, and is not as it was on the graph.
        result = operation.function(*args, **operation.node.kwargs)
        return cast(result, operation.node.results[0].dtype)

    def _on_scalars(self, operation: ForeachCall, args: list[Any]) -> HostScalar | Tensor:
        node = operation.node
        numbers = [arg.values if type(arg) is HostScalar else arg for arg in args]
        is_plain = node.name in _ARITHMETIC and not node.kwargs and len(numbers) == 2
        if is_plain and all([type(number) is float and number != 0 for number in numbers]):
            # This is done for each batch, and takes torch ten times as long.
            dtype = node.results[0].dtype
            if dtype in _TYPECODES:
                return HostScalar(
                    array(_TYPECODES[dtype], [_ARITHMETIC[node.name](*numbers)]), dtype
                )
        on_host = not any(isinstance(arg, Tensor) for arg in args)
        device = CPU if on_host else self._batch.device
        result = self._called(
            operation, [a.on(device) if type(a) is HostScalar else a for a in args]
        )
        return HostScalar(result.reshape(-1).tolist(), result.dtype) if on_host else result

    def _flat_operand(self, arg: Any) -> Any:
        if isinstance(arg, Elements):
            self.join(arg)
            return arg.flat
        if not isinstance(arg, (HostScalar, Tensor)):
            return arg
        scalar = self._tensor(arg)
        return self._batch.spread(scalar) if scalar.ndim else scalar

    def _multi_tensor(self, name: str, args: list[Any], in_place: bool) -> Elements:
        options: dict[str, float] = {}
        if name == "addcmul" and len(args) == 4:
            factor = args.pop()
            if type(factor) is HostScalar and isinstance(factor.values, float):
                options["value"] = factor.values
            else:
                args[1] = self._multi_tensor("mul", [args[1], factor], False)
        elif name == "addcmul" and type(args[1]) is Elements and type(args[2]) is not Elements:
            name, factor = "add", args.pop()
            if type(factor) is HostScalar and not isinstance(factor.values, list):
                options["alpha"] = factor.values
            else:
                args[1] = self._multi_tensor("mul", [args[1], factor], False)
        if name == "addcdiv" and len(args) == 4:
            divisor = args.pop()
            if (
                type(divisor) is HostScalar
                and isinstance(divisor.values, float)
                and _is_tame(divisor.values)
            ):
                options["value"] = 1 / divisor.values
            else:
                args[1] = self._multi_tensor("div", [args[1], divisor], False)
        first, is_flat = args[0], _stays_flat(args, in_place)
        tensors_of = (lambda held: [self.flat(held)]) if is_flat else self.parts
        last = args.pop()
        operands: list[Any] = list(map(tensors_of, args))
        if type(last) is HostScalar and name in _TAKE_ONE_TENSOR and self._on_cpu:
            # There torch would make a tensor of the number again for each part.
            last = last if isinstance(last.values, list) else last.on(CPU)
        if type(last) is Elements:
            operands.append(tensors_of(last))
        elif type(last) is HostScalar:
            operands.append(last.values if name in TAKE_NUMBERS else tensors_of(last))
        elif not isinstance(last, Tensor):
            operands.append(last)
        elif last.ndim or name not in _TAKE_ONE_TENSOR:
            operands.append(tensors_of(last))
        else:
            operands.append(last)
            if name == "add":  # Without it, torch would read the tensor's value.
                options["alpha"] = 1
        if not in_place:
            results = list(foreach(name)(*operands, **options))
            return Elements(flat=results[0]) if is_flat else Elements(results)
        foreach(name + "_")(*operands, **options)
        return first if first.is_flat else Elements(operands[0])
