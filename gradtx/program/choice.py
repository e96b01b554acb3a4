"""The argument `fused`, and the back end that it selects on each device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.backends.triton import jit
from gradtx.core.tensors.memory import has_memory

Fused: TypeAlias = 'bool | Literal["triton"] | None'
Backend: TypeAlias = Literal["llvm", "triton", "foreach", "torch"]


def clean_fused(fused: object) -> Fused:
    if fused is None or isinstance(fused, bool):
        return fused
    if isinstance(fused, str) and fused == "triton":
        return "triton"
    raise ValueError(
        f'fused must be None (the best for the device), True, False or "triton"; got {fused!r}'
    )


def clean_flag(flag: object, name: str) -> bool:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be True or False; got {flag!r}")
    return flag


class Target(NamedTuple):
    """What a program is made for."""

    backend: Backend
    #: If the leaves are on a device, what does the host's scalar work. See `HostScalars`.
    host: Backend | None = None
    #: All of the state's scalars live on the device, so that a CUDA graph can capture a step.
    capturable: bool = False
    #: The host waits to read the flag of a gate that looks at the gradients.
    reads_flags: bool = False


#: Under `grad` and `vmap`.
DIFFERENTIABLE = Target("torch")


def target_for(
    fused: Fused, device: torch.device, scalars: Sequence[Tensor], capturable: bool = False
) -> Target:
    """Given where the scalars are, and the tensors that keep them."""
    backend = _backend_for(fused, device, scalars)
    if device.type == "cpu" and backend != "triton":  # Triton's interpreter counts as a device.
        return Target(backend)
    # Doing a gate's work and discarding it would take foreach several times as long as the wait.
    reads_flags = backend == "foreach" and not (capturable or fused)
    return Target(backend, "foreach" if fused is False else "llvm", capturable, reads_flags)


def _backend_for(fused: Fused, device: torch.device, scalars: Sequence[Tensor]) -> Backend:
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
