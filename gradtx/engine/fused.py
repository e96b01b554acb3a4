"""Compiles an elementwise tape into one kernel that serves any number of rows and leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from gradtx.core import torch_private
from gradtx.core.storage import ROW
from gradtx.engine.layout import BASE, OWNER
from gradtx.engine.program import EXAMPLE_ROWS
from gradtx.engine.tape import Tape, Value

# The sizes that the compiler plans for. Only the choice of threading depends on them.
_ROWS, _LEAVES = 4096, 37

#: Kernels by what they compute, so that chains, models and optimizers share them.
_kernels: dict[Any, Callable[[list[Tensor]], Any]] = {}


def _signature(tape: Tape, keys: list[Any], device: torch.device) -> Hashable:
    order: dict[Value, int] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, Value):
            return order.setdefault(item, len(order)), item.dtype, item.shape
        if isinstance(item, (list, tuple)):
            return tuple(map(plain, item))
        return repr(item)

    arguments = [(key[0], tape.inputs.get(key), tape.outputs.get(key)) for key in keys]
    calls = [(c.op, c.args, list(c.kwargs.items()), c.results) for c in tape.calls]
    constants = [(value, tensor.tolist()) for value, tensor in tape.constants.items()]
    return device, plain(arguments), plain(calls), plain(constants)


def _example(key: Any, value: Value, device: torch.device) -> Tensor:
    shape = [_ROWS if size == EXAMPLE_ROWS else size for size in value.shape]
    return torch.empty([_LEAVES] if key[0] == "scalar" else shape, dtype=value.dtype, device=device)


def build(tape: Tape, device: torch.device) -> tuple[list[Hashable], Callable[[list[Any]], Any]]:
    """The keys of the arguments, and a kernel that writes each output to the argument of its key.

    A scalar comes as a vector over all leaves, and each row looks up its own leaf's.
    """
    keys: list[Any] = list({**tape.inputs, **tape.outputs})

    def run(owner: Tensor, base: Tensor, *tensors: Tensor) -> tuple[()]:
        given = dict(zip(keys, tensors, strict=True))
        leaf = owner + base
        inputs = {k: t[leaf][:, None] if k[0] == "scalar" else t for k, t in given.items()}
        for key, result in tape.replay(inputs).items():
            given[key].copy_(result)
        return ()

    signature = _signature(tape, keys, device)
    if signature not in _kernels:
        examples = [torch.empty(shape, dtype=torch.int32, device=device) for shape in (_ROWS, ())]
        examples += [_example(key, {**tape.outputs, **tape.inputs}[key], device) for key in keys]
        try:
            _kernels[signature] = torch_private.compile_kernel(run, examples, (_ROWS, _LEAVES), ROW)
        except Exception as error:
            needs = "a C++ compiler" if device.type == "cpu" else "Triton and a C compiler"
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            raise RuntimeError(
                f"fused=True needs a working compiler ({needs} for {device.type}), but compiling "
                f"failed with {cause}. Nothing was changed; use fused=False, which needs none"
            ) from error
    return [OWNER, BASE, *keys], _kernels[signature]
