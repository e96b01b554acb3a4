"""What to call for a tape: multi-tensor operations where torch has them, in place where safe."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.eager import function_for
from gradtx.backends.foreach.decay import with_decay_first
from gradtx.graph.nodes import Call, Tape, Value

_UNARY = {"abs", "cos", "exp", "floor", "log", "neg", "reciprocal", "sign", "sin", "sqrt", "tanh"}
#: How many operands each takes. A number, or one for each tensor, may be the last of these.
TAKE_NUMBERS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "maximum", "minimum"), 2),
    "lerp": 3,
}
_OPERANDS = {**dict.fromkeys(_UNARY, 1), **TAKE_NUMBERS, "addcmul": 3, "addcdiv": 3}
#: A fourth operand of these is a scalar, which multiplies the product or divides the quotient.
_SCALED = ("addcmul", "addcdiv")
#: The bytes an element that a call of gradtx's own takes while it runs.
_SCRATCH = {"to_bfloat16": 20}
_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}


class Operation(NamedTuple):
    call: Call
    #: The call for single tensors.
    function: Callable[..., Tensor]
    #: It reads only scalars; or else torch has it for lists of tensors, or has not.
    on_scalars: bool
    multi_tensor: bool
    #: It may overwrite its first operand.
    in_place: bool
    #: The values that nothing reads after it.
    spent: tuple[Value, ...]


def _is_multi_tensor(call: Call, elements: Collection[Value]) -> bool:
    dtype = call.results[0].dtype
    return (
        _OPERANDS.get(call.name) == len(call.args[:3] if call.name in _SCALED else call.args)
        and not call.kwargs
        and dtype.is_floating_point
        and all(value.dtype == dtype for value in call.reads)
        and isinstance(call.args[0], Value)
        and call.args[0] in elements
    )


def _elements_first(call: Call, elements: Collection[Value]) -> Call:
    if call.name in _COMMUTATIVE and len(call.args) == len(call.reads) == 2 and not call.kwargs:
        if call.args[0] not in elements:
            return call._replace(args=call.args[::-1], reads=call.reads[::-1])
    return call


def _merged(tape: Tape, elements: Collection[Value]) -> list[Call]:
    """The calls, with `a + b * c` and `a + b / c` as one each, also where `b` is scaled first."""
    uses = Counter([port.value for port in tape.outputs] + [v for c in tape.calls for v in c.reads])
    calls: dict[Value, Call] = {}

    def only_use_of(name: str, value: Value) -> tuple[Value, ...]:
        """The two operands of the call that gives `value`, if it has this name and can go."""
        call = calls.get(value)
        fits = call and call.name == name and uses[value] == 1 and _is_multi_tensor(call, elements)
        return call.reads if call and fits and len(call.reads) == 2 else ()

    def merges(base: Value, term: Value) -> Iterator[tuple[str, tuple[Value, ...], list[Value]]]:
        """Each call that could give `base + term`: its name, operands, and the values it spares."""
        if product := only_use_of("mul", term):
            yield "addcmul", (base, *product), [term]
            left = only_use_of("mul", product[0])
            if left and left[1] not in elements and product[1] in elements:
                yield "addcmul", (base, left[0], product[1], left[1]), [term, product[0]]
        if (quotient := only_use_of("div", term)) and quotient[1] in elements:
            yield "addcdiv", (base, *quotient), [term]
            if (top := only_use_of("div", quotient[0])) and top[1] not in elements:
                yield "addcdiv", (base, top[0], quotient[1], top[1]), [term, quotient[0]]

    for call in [_elements_first(call, elements) for call in tape.calls]:
        if call.name == "add" and _is_multi_tensor(call, elements) and len(call.reads) == 2:
            orders = [pair for pair in (call.reads, call.reads[::-1]) if pair[0] in elements]
            if found := [merge for base, term in orders for merge in merges(base, term)]:
                name, args, spared = max(found, key=lambda merge: len(merge[2]))
                call = Call(name, getattr(torch, name), args, {}, call.results, args)
                for value in spared:
                    del calls[value]
        calls[call.results[0]] = call
    return list(calls.values())


def converts_floats(call: Call) -> bool:
    dtypes = [value.dtype for value in (*call.reads, *call.results)]
    return call.name == "_to_copy" and all(dtype.is_floating_point for dtype in dtypes)


def _without_last_casts(tape: Tape) -> Tape:
    """The copy to an output's memory converts too."""
    computed = {call.results[0] for call in tape.calls}
    sources = {
        c.results[0]: c.reads[0]
        for c in tape.calls
        if converts_floats(c) and c.reads[0] in computed
    }
    outputs = [
        port._replace(value=sources.get(port.value, port.value)) if port.span == "element" else port
        for port in tape.outputs
    ]
    return dataclasses.replace(tape.sliced(outputs), inputs=tape.inputs)


def _elements_of(tape: Tape) -> set[Value]:
    """The values that differ from element to element."""
    sources = [port.value for port in tape.inputs if port.span not in ("scalar", "repeated")]
    return tape.dependents(sources)


def _fill_where(values: Tensor, mask: Tensor, filling: Any) -> Tensor:
    """`masked_fill`, which would read a tensor's value on the host."""
    return torch.where(mask, filling, values)


class Schedule:
    """The operations of one tape."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape = with_decay_first(_without_last_casts(tape), _elements_of(tape))
        self.constants = [(value, tensor.item()) for value, tensor in tape.constants.items()]
        elements = _elements_of(tape)
        calls = _merged(tape, elements)
        last = {value: n for n, call in enumerate(calls) for value in call.reads}
        last |= {port.value: len(calls) for port in tape.outputs}
        viewing = [call for call in calls if getattr(call.op, "is_view", False)]
        views = {value for call in viewing for value in (*call.reads, *call.results)}
        own = {call.results[0] for call in calls if call.name != "across"} - views

        # For each result that could take the memory of its call's first operand, that operand.
        reused = {
            call.results[0]: call.args[0]
            for n, call in enumerate(calls)
            if _is_multi_tensor(call, elements)
            if last[call.args[0]] == n and call.args[0] not in views
        }
        #: The keys of the outputs that the operations leave in their places.
        self.placed: set[Hashable] = set()
        homes = {port.key: port.value for port in tape.inputs if port.span == "element"}
        for key, value, _ in tape.outputs:
            first = value
            while first in reused:
                first = reused[first]
            if first is not value and first is homes.get(key):
                self.placed.add(key)
                own.add(first)

        self.operations: list[Operation] = []
        for n, call in enumerate(calls):
            spent = tuple({value: None for value in call.reads if last[value] == n})
            multi_tensor = _is_multi_tensor(call, elements)
            result = call.results[0]
            in_place = result in reused and reused[result] in own
            function = _fill_where if call.name == "masked_fill" else function_for(call)
            self.operations.append(
                Operation(call, function, result not in elements, multi_tensor, in_place, spent)
            )
        #: The terms of sums that cannot be negative.
        self.sizes = {call.results[0] for call in calls if _is_size(call)}

    def bytes_per_element(self) -> int:
        """About how much its temporaries take at their peak."""
        live: dict[Value, int] = {}
        peak = 1
        for call, _, on_scalars, multi_tensor, in_place, spent in self.operations:
            joins_operands = not (on_scalars or multi_tensor or converts_floats(call))
            if joins_operands:
                live.update({value: value.dtype.itemsize for value in call.reads})
            if in_place:
                live[call.results[0]] = live.pop(call.args[0], 0)
            elif not on_scalars:
                live[call.results[0]] = call.results[0].dtype.itemsize
            peak = max(peak, sum(live.values()) + _SCRATCH.get(call.name, 0))
            for value in spent:
                live.pop(value, None)
        return peak


def _is_size(call: Call) -> bool:
    return call.name in ("abs", "sqrt") or (call.name == "mul" and call.args[0] is call.args[1])
