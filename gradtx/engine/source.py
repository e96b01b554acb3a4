"""Writes a tape's calls as a Python function, which has the least overhead that eager torch has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.engine.tape import Call, Tape, Value

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}
# The common operations that torch has as functions with `out=`. Any other makes a new tensor.
_WITH_OUT = {
    *(
        "abs",
        "add",
        "addcdiv",
        "addcmul",
        "bitwise_and",
        "bitwise_not",
        "bitwise_or",
        "clamp",
        "cos",
    ),
    *(
        "div",
        "eq",
        "exp",
        "floor",
        "ge",
        "gt",
        "le",
        "lerp",
        "log",
        "lt",
        "maximum",
        "minimum",
        "mul",
    ),
    *("ne", "neg", "pow", "reciprocal", "rsqrt", "sign", "sqrt", "sub", "tanh", "where"),
}


class Source:
    """The text of one function, and the objects that it refers to."""

    def __init__(self, tape: Tape, device: torch.device) -> None:
        self.device = device
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {repr(value): t for value, t in tape.constants.items()}

    def text(self, item: Any) -> str:
        if isinstance(item, Value):
            return repr(item)
        if isinstance(item, (list, tuple)):
            return f"[{', '.join(map(self.text, item))}]"
        name = f"c{len(self.scope)}"
        self.scope[name] = item
        return name

    def _with_tensor_operands(self, call: Call) -> tuple[str, Sequence[Any]]:
        # torch wraps a Python number in a new tensor each time, which doubles a small call's cost.
        name, args, dtype = call.name, call.args, call.results[0].dtype
        if name not in _ARITHMETIC or len(args) != 2 or call.kwargs:
            return name, args
        if not isinstance(args[1], Value) and args[0].dtype == dtype and dtype.itemsize >= 4:
            args = (args[0], torch.full((), args[1], dtype=dtype, device=self.device))
        return ("sub", args[::-1]) if name == "rsub" and _all_tensors(args) else (name, args)

    def takes_out(self, call: Call) -> bool:
        """Whether the call can be made through torch's own function, which takes `out=`."""
        name, args = self._with_tensor_operands(call)
        plain = _all_tensors(args[:1] if name in ("clamp", "pow", "ne", "eq", "lt", "gt") else args)
        return plain and name in _WITH_OUT

    def call(self, call: Call, out: Any = None) -> None:
        """Add a line for a call. `out` is the text of a tensor to write its result to."""
        if self.takes_out(call):
            name, args = self._with_tensor_operands(call)
            function = getattr(torch, name)
        else:
            function, args = call.op, call.args
        parts = [*map(self.text, args), *(f"{k}={self.text(v)}" for k, v in call.kwargs.items())]
        parts += [f"out={out}"] if out is not None else []
        results = self.text(call.results if call.several else call.results[0])
        self.lines.append(f"{results} = {self.text(function)}({', '.join(parts)})")

    def function(self, parameters: Sequence[Any], returns: Any = ()) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {self.text(returns)}"])
        exec(f"def run({', '.join(map(str, parameters))}):\n{body}", self.scope)
        return self.scope.pop("run")  # type: ignore[no-any-return]


def _all_tensors(args: Sequence[Any]) -> bool:
    return all(isinstance(arg, (Value, Tensor)) for arg in args)
