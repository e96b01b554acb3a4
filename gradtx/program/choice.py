"""The argument `fused`, and the back end that it selects on each device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from gradtx.backends.triton import jit
from gradtx.core.tensors.memory import has_memory

Fused: TypeAlias = 'bool | Literal["triton"] | None'
Backend: TypeAlias = Literal["llvm", "triton", "foreach"]


def clean_fused(fused: object) -> Fused:
    if fused is None or isinstance(fused, bool):
        return fused
    if isinstance(fused, str) and fused == "triton":
        return "triton"
    raise ValueError(
        f'fused must be None (the best for the device), True, False or "triton"; got {fused!r}'
    )


def is_on_host(backend: Backend, device: torch.device) -> bool:
    """Whether the host does the scalar work itself. Triton's interpreter counts as a device."""
    return device.type == "cpu" and backend != "triton"


def backend_for(fused: Fused, device: torch.device, scalars: Sequence[Tensor]) -> Backend:
    """The back end, given where the scalars are and the tensors that keep them."""
    plain = all(map(has_memory, scalars))
    if fused == "triton":
        kind = "cpu" if jit.is_interpreting() else "cuda"
        if device.type != kind or not plain:
            raise ValueError(
                f'fused="triton" cannot step these tensors on {device}. It takes CUDA or ROCm '
                "tensors, or CPU tensors if the process is started with TRITON_INTERPRET=1; "
                "otherwise leave fused=None"
            )
        return "triton"
    if fused is False or not plain:
        return "foreach"
    if device.type == "cuda" and fused and not jit.is_interpreting():
        return "triton"
    return "llvm" if device.type == "cpu" else "foreach"
