"""Keeps a step inside backward in order with FSDP2, which reduces on streams of its own.

FSDP2 calls a parameter's hooks on the stream that makes its sharded gradient. So a bucket is
stepped on that stream, for which FSDP2 waits when backward ends.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradtx.core.tensors.form import compute_device, is_offloaded, is_sharded, to_local


def _current_stream(tensor: Tensor) -> Any:
    """None unless the tensor is sharded over devices that have streams."""
    kind = compute_device(tensor).type if is_sharded(tensor) else "cpu"
    if kind == "cpu":
        return None
    current = getattr(getattr(torch, kind, None), "current_stream", None)
    return None if current is None else current()


class StreamOrder:
    """The units of a model may reduce on different streams."""

    def __init__(self) -> None:
        self._last: Any = None

    def wait_for(self, param: Tensor) -> None:
        """In a parameter's hook: let later work see its gradient, and all the earlier ones."""
        stream = _current_stream(param)
        if stream is None:
            return
        if is_offloaded(param):
            stream.synchronize()  # The gradient's copy to the CPU may still be under way.
        if self._last is not None and self._last != stream:
            stream.wait_stream(self._last)
        self._last = stream


def keep_until_read(grads: Iterable[Tensor]) -> None:
    """Before gradients are freed: the stream that allocated them may not be the one that reads."""
    for grad in grads:
        if not grad.is_cpu and (stream := _current_stream(grad)) is not None:
            to_local(grad).record_stream(stream)
