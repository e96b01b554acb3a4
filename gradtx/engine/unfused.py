"""Runs an elementwise tape with torch's eager operations, writing into memory that is in cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from gradtx.core.storage import ROW
from gradtx.engine.source import Source
from gradtx.engine.tape import Call, Tape, Value

aten = torch.ops.aten
_MERGED = {aten.mul.Tensor: aten.addcmul.default, aten.div.Tensor: aten.addcdiv.default}


def _is_full(value: Value) -> bool:
    return value.shape[1:] == (ROW,)


def _merge(tape: Tape) -> list[Call]:
    """Turn `a + b * c` and `a + b / c` into one pass each, and `(a * a).sum(-1)` too."""
    uses = Counter([*tape.outputs.values(), *(v for call in tape.calls for v in call.reads)])
    calls: dict[Value, Call] = {}
    for call in tape.calls:
        dtype = call.results[0].dtype
        plain = [
            arg
            for arg in call.args
            if isinstance(arg, Value) and arg.dtype == dtype and dtype.is_floating_point
        ]
        inner = [
            calls[arg]
            for arg in plain
            if uses[arg] == 1 and arg in calls and _is_full(arg) and not calls[arg].kwargs
            if [v.dtype for v in calls[arg].reads] == [dtype, dtype]
        ]
        inner = [c for c in inner if c.op in _MERGED]
        if inner and call.op is aten.add.Tensor and len(plain) == 2 and not call.kwargs:
            product = calls.pop(inner[-1].results[0])
            other = plain[0] if plain[1] is product.results[0] else plain[1]
            call = Call(_MERGED[product.op], (other, *product.args), {}, call.results)
        elif inner and call.op is aten.sum.dim_IntList and len(set(inner[0].args)) == 1:
            if inner[0].op is aten.mul.Tensor and call.args[1:] == ([-1],):
                square, norm = calls.pop(inner[0].results[0]), tape.fresh(call.results[0])
                calls[norm] = Call(
                    aten.linalg_vector_norm.default, (square.args[0], 2, [-1]), {}, [norm]
                )
                call = Call(aten.mul.Tensor, (norm, norm), {}, call.results)
        calls[call.results[0]] = call
    return list(calls.values())


def build(tape: Tape, device: torch.device) -> tuple[list[Hashable], Callable[[list[Any]], Any]]:
    """The keys of the arguments, and a function that writes each output to the argument of its key.

    Temporaries are further arguments, with keys `("scratch", dtype, n)`.
    """
    calls = _merge(tape)
    source = Source(tape, device)
    arguments: dict[Hashable, str] = {key: repr(value) for key, value in tape.inputs.items()}
    for n, key in enumerate(tape.outputs):
        arguments.setdefault(key, f"out{n}")
    last_read = {value: n for n, call in enumerate(calls) for value in call.reads}
    for call in reversed(calls):
        if call.op.is_view:  # A view keeps its base in use.
            base = call.reads[0]
            shown = call.results[0] in tape.outputs.values()
            until = len(calls) if shown else last_read.get(call.results[0], 0)
            last_read[base] = max(last_read[base], until)
    pending = dict(tape.outputs)
    scratch: dict[Value, Hashable] = {}

    for n, call in enumerate(calls):
        for value in [v for v in scratch if last_read.get(v, n) <= n and v not in pending.values()]:
            if value not in call.reads or torch.Tag.pointwise in call.op.tags:
                del scratch[value]
        result = call.results[0]
        cast = call.op is aten._to_copy.default and list(call.kwargs) == ["dtype"]
        if not (_is_full(result) and (cast or source.takes_out(call))):
            source.call(call)
            continue
        # Straight into its home, if nothing still needs what is there.
        homes = [key for key, value in pending.items() if value is result]
        homes = [key for key in homes if last_read.get(tape.inputs.get(key), 0) <= n]  # type: ignore[arg-type]
        if homes:
            key = homes[0]
            del pending[key]
        else:
            keys = (("scratch", result.dtype, k) for k in range(len(scratch) + 1))
            key = scratch[result] = next(key for key in keys if key not in scratch.values())
            arguments.setdefault(key, f"scratch{len(arguments)}")
        if cast:
            source.lines.append(f"{result} = {arguments[key]}.copy_({call.args[0]})")
        else:
            source.call(call, arguments[key])
    source.lines += [f"{arguments[key]}.copy_({value})" for key, value in pending.items()]
    source.lines.insert(0, f"{', '.join(arguments.values())}, = arguments")
    return list(arguments), source.function(["arguments"])
