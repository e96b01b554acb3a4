"""ATen's pointwise operations, in terms of `Vectors`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from gradtx.backends.vectors import DTYPES, Vector, Vectors
from gradtx.core.tensors.storage import EXPONENT
from gradtx.graph.nodes import Graph, Node, Value

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SAME_BITS = {torch.float32, torch.int32}, {torch.float64, torch.int64}
_FILLS = {"zeros_like": 0, "ones_like": 1}


def _scaled(v: Vectors, b: Vector, alpha: Vector | None) -> Vector:
    return b if alpha is None else v.mul(b, alpha)


def _one(v: Vectors, a: Vector) -> Vector:
    return v.constant(1, a.dtype)


def _reciprocal(v: Vectors, a: Vector) -> Vector:
    return v.div(_one(v, a), a)


def _rsqrt(v: Vectors, a: Vector) -> Vector:
    return _reciprocal(v, v.maths("sqrt", a))


def _abs(v: Vectors, a: Vector) -> Vector:
    return v.maths("fabs", a) if a.dtype.is_floating_point else v.maximum(a, v.neg(a))


def _sign(v: Vectors, a: Vector) -> Vector:
    zero = v.constant(0, a.dtype)
    below = v.select(v.compare("lt", a, zero), v.constant(-1, a.dtype), zero)
    return v.select(v.compare("gt", a, zero), _one(v, a), below)


def _clamp(v: Vectors, a: Vector, low: Vector | None = None, high: Vector | None = None) -> Vector:
    a = a if low is None else v.maximum(a, low)
    return a if high is None else v.minimum(a, high)


def _clamp_to_numbers(
    v: Vectors, a: Vector, low: Vector | None = None, high: Vector | None = None
) -> Vector:
    """Bounds that cannot be NaN take one instruction each."""
    a = a if low is None else v.select(v.compare("gt", low, a), low, a)
    return a if high is None else v.select(v.compare("lt", high, a), high, a)


def _lerp(v: Vectors, start: Vector, end: Vector, weight: Vector) -> Vector:
    # From the nearer end, as torch does, so that a weight of 1 gives `end` exactly.
    near = v.compare("lt", _abs(v, weight), v.constant(0.5, weight.dtype))
    share = v.select(near, weight, v.sub(weight, _one(v, weight)))
    return v.maths("fma", share, v.sub(end, start), v.select(near, start, end))


def _remainder(v: Vectors, a: Vector, b: Vector) -> Vector:
    left, zero = v.maths("fmod", a, b), v.constant(0, a.dtype)
    signs = v.compare("ne", v.compare("lt", left, zero), v.compare("lt", b, zero))
    return v.select(v.mul(signs, v.compare("ne", left, zero)), v.add(left, b), left)


def _nan_to_num(v: Vectors, a: Vector, nan: Vector, high: Vector, low: Vector) -> Vector:
    for number, replacement in ((torch.inf, high), (-torch.inf, low)):
        infinite = v.compare("eq", a, v.constant(number, a.dtype))
        nan = v.select(infinite, replacement, nan)
    finite = v.compare("lt", _abs(v, a), v.constant(torch.inf, a.dtype))
    return v.select(finite, a, nan)


def _without_fraction(v: Vectors, a: Vector) -> Vector:
    bits = v.bitwise("and", v.reinterpret(a, torch.int32), v.constant(EXPONENT, torch.int32))
    return v.reinterpret(bits, torch.float32)


def _viewed(dtype: torch.dtype, v: Vectors, a: Vector) -> Vector:
    return v.reinterpret(a, dtype)


def _bitwise(instruction: str) -> Callable[..., Vector]:
    return lambda v, a, b: v.bitwise(instruction, a, b)


def _maths(name: str) -> Callable[..., Vector]:
    return lambda v, *operands: v.maths(name, *operands)


def _comparison(test: str) -> Callable[..., Vector]:
    return lambda v, a, b: v.compare(test, a, b)


# Each takes `Vectors`, then its operands in one dtype.
_FOR_ALL: dict[str, Callable[..., Vector]] = {
    "add": lambda v, a, b, alpha=None: v.add(a, _scaled(v, b, alpha)),
    "sub": lambda v, a, b, alpha=None: v.sub(a, _scaled(v, b, alpha)),
    "rsub": lambda v, a, b, alpha=None: v.sub(b, _scaled(v, a, alpha)),
    "addcmul": lambda v, a, b, c, value=None: v.add(a, v.mul(_scaled(v, b, value), c)),
    "mul": Vectors.mul,
    "neg": lambda v, a: v.neg(a),
    "maximum": Vectors.maximum,
    "minimum": Vectors.minimum,
    "clamp_min": Vectors.maximum,
    "clamp_max": Vectors.minimum,
    "clamp": _clamp,
    "relu": lambda v, a: v.maximum(a, v.constant(0, a.dtype)),
    "where": lambda v, condition, a, b: v.select(condition, a, b),
    "masked_fill": lambda v, a, mask, value: v.select(mask, value, a),
    "isnan": Vectors.is_nan,
    "random_bits": Vectors.random_bits,
    "copy": lambda v, a: a,
    "logical_not": lambda v, a: v.compare("eq", a, v.constant(0, a.dtype)),
    "bitwise_not": lambda v, a: v.bitwise(
        "xor", a, v.constant(1 if a.dtype is torch.bool else -1, a.dtype)
    ),
    **{
        f"{kind}_{name}": _bitwise(name)
        for kind in ("bitwise", "logical")
        for name in ("and", "or", "xor")
    },
    **{test: _comparison(test) for test in _COMPARISONS},
}
_FOR_SIGNED: dict[str, Callable[..., Vector]] = {"abs": _abs, "sign": _sign, "sgn": _sign}
_FOR_FLOATS: dict[str, Callable[..., Vector]] = {
    "isinf": lambda v, a: v.compare("eq", _abs(v, a), v.constant(torch.inf, a.dtype)),
    "div": Vectors.div,
    "addcdiv": lambda v, a, b, c, value=None: v.add(a, v.div(_scaled(v, b, value), c)),
    "reciprocal": _reciprocal,
    "rsqrt": _rsqrt,
    "lerp": _lerp,
    "to_bfloat16": Vectors.drawn_to_bfloat16,
    "without_fraction": _without_fraction,
    "remainder": _remainder,
    "nan_to_num": _nan_to_num,
    "round": _maths("nearbyint"),
    **{
        name: _maths(name)
        for name in (
            *("ceil", "copysign", "floor", "sqrt", "trunc"),
            *("atan", "atan2", "cos", "cosh", "erf", "exp", "exp2", "expm1", "fmod", "hypot"),
            *("log", "log10", "log1p", "log2", "pow", "sigmoid", "sin", "sinh", "tan", "tanh"),
        )
    },
}
# The powers that torch too takes without `pow`.
_POWERS: dict[float, Callable[..., Vector]] = {
    2: lambda v, a: v.mul(a, a),
    3: lambda v, a: v.mul(v.mul(a, a), a),
    0.5: _FOR_FLOATS["sqrt"],
    -0.5: _rsqrt,
    -1: _reciprocal,
    -2: lambda v, a: _reciprocal(v, v.mul(a, a)),
}
_SHIFTS = {
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), "shl"),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), "ashr"),
}
# The arguments, by their places, that keep a dtype whatever that of the others.
_OWN_DTYPES = {
    ("where", 0): torch.bool,
    ("masked_fill", 1): torch.bool,
    ("to_bfloat16", 1): torch.int32,
}


class Operand(NamedTuple):
    """A `Value` or a Python number, and the dtype in which an operation takes it."""

    item: Value | float
    dtype: torch.dtype


class Operation(NamedTuple):
    """A call that compiled code can make."""

    name: str
    function: Callable[..., Vector]
    operands: tuple[Operand | None, ...]
    dtype: torch.dtype

    def emit(self, v: Vectors, vector_for: Callable[[Operand], Vector]) -> Vector:
        args = [o and v.cast(vector_for(o), o.dtype) for o in self.operands]
        return v.cast(self.function(v, *args), self.dtype)


def _common_dtype(args: list[Any]) -> torch.dtype:
    """The dtype in which torch compares two operands."""
    a, b = (
        torch.empty(x.shape, dtype=x.dtype, device="cpu") if isinstance(x, Value) else x
        for x in args
    )
    return torch.result_type(a, b)


def _may_be_nan(bound: Value | float | None) -> bool:
    return isinstance(bound, Value) or (bound is not None and math.isnan(bound))


def _shift(instruction: str, by: int, v: Vectors, a: Vector) -> Vector:
    return v.bitwise(instruction, a, v.constant(by, a.dtype))


def operation_for(node: Node) -> Operation | None:
    """How to make a call, or None if compiled code cannot."""
    if len(node.results) != 1 or any(v.dtype not in DTYPES for v in (*node.reads, *node.results)):
        return None
    name, args, result = node.name, list(node.args), node.results[0].dtype
    options = {key: value for key, value in node.kwargs.items() if value is not None}
    if name == "view" and {args[0].dtype, result} in _SAME_BITS:
        return Operation(name, partial(_viewed, result), (Operand(args[0], args[0].dtype),), result)
    if name in _FILLS or name == "full_like":
        name, args, options = "copy", [_FILLS.get(name, args[-1])], {}
    elif name in ("_to_copy", "clone"):
        name, options = "copy", {}
    elif name == "nan_to_num" and result.is_floating_point:
        defaults = [0.0, torch.finfo(result).max, torch.finfo(result).min]
        given = [*args[1:], None, None, None]
        args[1:] = [old if new is None else new for old, new in zip(defaults, given, strict=False)]
    args += [options.pop(key) for key in ("alpha", "value") if key in options]
    if options or not all(isinstance(a, (Value, int, float, type(None))) for a in args):
        return None

    dtype = result
    if name in _COMPARISONS:
        dtype = _common_dtype(args)
    elif name in ("isnan", "isinf"):
        dtype = args[0].dtype
    elif name.startswith("logical_"):
        dtype = torch.bool
    if dtype in (torch.float16, torch.bfloat16) and name not in (*_COMPARISONS, "copy"):
        dtype = torch.float32  # As torch does; the result is rounded.

    signed = dtype not in (torch.bool, torch.uint8)
    function = _FOR_ALL.get(name) or (_FOR_SIGNED.get(name) if signed else None)
    function = function or (_FOR_FLOATS.get(name) if dtype.is_floating_point else None)
    if name == "pow" and function and args[1] in _POWERS:
        function = _POWERS[args.pop()]
    elif name == "clamp" and not any(map(_may_be_nan, args[1:])):
        function = _clamp_to_numbers
    elif name in _SHIFTS and signed and args[1] in range(8 * dtype.itemsize):
        function = partial(_shift, _SHIFTS[name], args.pop())
    if function is None:
        return None
    operands = tuple(
        None if item is None else Operand(item, _OWN_DTYPES.get((name, n), dtype))
        for n, item in enumerate(args)
    )
    return Operation(name, function, operands, result)


def lacks(graph: Graph, missing: Collection[torch.dtype] = ()) -> str | None:
    """Why an elementwise graph cannot be a kernel, if so. The back end has none of `missing`."""
    for node in graph.nodes:
        if node.name != "across" and operation_for(node) is None:
            return f"the kernel has no {node.name}"
    values = [*(port.value for port in graph.ports), *(node.results[0] for node in graph.nodes)]
    for dtype in {value.dtype for value in values}:
        if dtype not in DTYPES or dtype in missing:
            return f"the kernel has no {dtype}"
    return None
