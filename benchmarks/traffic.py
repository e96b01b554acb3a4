"""Counts what a default step on a GPU would move through memory: python -m benchmarks.traffic

It steps meta tensors of GPT-2's shapes, so it needs no GPU. A step is bound by memory, so the bytes
predict its time. A fused float32 AdamW moves 28 for each element.

A call that is off torch's fast path counts once for each tensor. So a parameter takes calls of its
own if its memory has gaps or is laid out unlike its gradient's, and a stage with sums along axes
takes calls for each shape of leaf. AdamW takes 8 more calls for each 131 million elements. LAMB and
Adafactor work out their direction twice, once for its norm, so that they need not hold it for the
whole model.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch
from tabulate import tabulate
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from benchmarks.trees import TREES

ADAMW, F32, BF16 = gtx.adamw(1e-3), torch.float32, torch.bfloat16
#: Each chain, with the dtype of the weights.
CHAINS = {
    "AdamW": (ADAMW, F32),
    "A clip and AdamW": (gtx.chain(gtx.clip_by_global_norm(1.0), ADAMW), F32),
    "`skip_nonfinite(adamw)`": (gtx.skip_nonfinite(ADAMW), F32),
    "LAMB": (gtx.lamb(1e-3), F32),
    "Adafactor": (gtx.adafactor(), F32),
    "bfloat16 weights, with masters": (ADAMW, BF16),
    "bfloat16 state": (gtx.store_state(ADAMW, BF16), F32),
    "24-bit masters, int8 state": (
        gtx.chain(gtx.store_state(ADAMW, "int8"), gtx.keep_master_weights(24)),
        BF16,
    ),
}


def _on_device(arguments: Any) -> list[Tensor]:
    found = [x for x in optree.tree_leaves(arguments) if isinstance(x, Tensor) and x.is_meta]
    return list({id(tensor): tensor for tensor in found}.values())


def _bytes_of(tensors: list[Tensor]) -> int:
    """An axis along which a tensor is repeated takes no memory."""
    lengths = [[n for n, step in zip(t.shape, t.stride(), strict=True) if step] for t in tensors]
    return sum([math.prod(own) * t.itemsize for own, t in zip(lengths, tensors, strict=True)])


class Counter(TorchDispatchMode):
    """Each operation reads its operands once, and writes its results once."""

    def __init__(self) -> None:
        super().__init__()
        self.moved = self.held = self.peak = 0
        self.calls: list[str] = []

    def _release(self, size: int) -> None:
        self.held -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, read = op.overloadpacket.__name__, _on_device((args, kwargs))
        if name == "_local_scalar_dense" and read:
            return True  # A gate's flag.
        result = op(*args, **(kwargs or {}))
        written, old = _on_device(result), {id(tensor.untyped_storage()) for tensor in read}
        new = {id(t.untyped_storage()): t.untyped_storage() for t in written}
        for storage in [storage for key, storage in new.items() if key not in old]:
            self.held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        if op._schema.is_mutable:
            written = [] if "copy" in name else _on_device(args[0])
        if (read or written) and not (op.is_view or "empty" in name):
            self.moved += _bytes_of(read) + _bytes_of(written)
            self.calls.append(name)
        return result


class Traffic(NamedTuple):
    bytes_per_element: int
    calls: list[str]
    mebibytes_held: int


def traffic_of(
    make: Callable[[list[Tensor]], torch.optim.Optimizer], dtype: torch.dtype
) -> Traffic:
    """That of an optimizer's third step."""
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in TREES["gpt2"]]
    for param in params:
        param.requires_grad_().grad = torch.empty_like(param)
    optimizer = make(params)
    optimizer.step()
    optimizer.step()
    with Counter() as counter:
        optimizer.step()
    elements = sum([param.numel() for param in params])
    return Traffic(round(counter.moved / elements), counter.calls, counter.peak >> 20)


def main() -> None:
    found = {"torch's foreach AdamW": traffic_of(lambda p: torch.optim.AdamW(p, foreach=True), F32)}
    for name, (tx, dtype) in CHAINS.items():
        found[name] = traffic_of(lambda params, tx=tx: gtx.Optimizer(params, tx), dtype)
    rows = [[name, moved, len(calls), held] for name, (moved, calls, held) in found.items()]
    print(tabulate(rows, ["", "Bytes an element", "Calls", "Temporaries, MiB"], "github"))


if __name__ == "__main__":
    main()
