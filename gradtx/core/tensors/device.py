"""What a device can do, and how small tensors get there without making the host wait."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradtx.core.tensors.form import cast, compute_device
from gradtx.core.torch_private import constant_when_compiled, is_transformed

CPU = torch.device("cpu")


@constant_when_compiled
def _can_make_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (RuntimeError, TypeError):
        return False
    return True


def has_float64(device: torch.device) -> bool:
    return device.type == "cpu" or _can_make_float64(device)


def scalar_device(device: torch.device) -> torch.device:
    """Where float64 work for tensors on this device is done: there, or else on the CPU."""
    return device if has_float64(device) else CPU


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded in a CUDA graph, and not run."""
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def read_flag(flag: Tensor) -> bool | None:
    """It waits for the device. None on the meta device, which has no values to wait for."""
    try:
        return bool(flag)
    except RuntimeError:
        if flag.is_meta:
            return None
        raise


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`Tensor.to`, but from the CPU it does not wait, and either end may lack float64."""
    dtype = tensor.dtype if dtype is None else dtype
    if tensor.device == device:
        return cast(tensor, dtype)
    if device.type == "cpu":
        return cast(tensor.to(device), dtype)
    tensor = cast(tensor, dtype)
    # On MPS, a copy that does not block can read a temporary after it is gone (pytorch#189690).
    if not tensor.is_cpu or device.type == "mps":
        return tensor.to(device)
    if device.type == "cuda" and not (is_transformed() or tensor.requires_grad):
        # torch does not reuse pinned memory until the copy from it has run.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """A tensor on the CPU, after a wait. One on the meta device has no values, so it gets zeros."""
    return torch.zeros_like(tensor, device=CPU) if tensor.is_meta else tensor.cpu()


def tensor_on(device: torch.device, numbers: float | Sequence[Any], dtype: torch.dtype) -> Tensor:
    """`torch.tensor`, without a wait."""
    if torch.compiler.is_compiling():  # There it is a constant of the graph.
        return torch.tensor(numbers, dtype=dtype, device=device)
    return moved(torch.tensor(numbers, dtype=dtype, device="cpu"), device)


class Resident:
    """A CPU tensor that never changes, and that is copied to a device once."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._tensor, self._device = tensor, device
        self._copy: Tensor | None = None

    def get(self) -> Tensor:
        if self._device == CPU:
            return self._tensor
        # A CUDA graph gets a copy of its own: it may outlive ours, and fills its own only when
        # replayed. One that is made under `vmap` or `grad` belongs to that call.
        if is_capturing(self._device) or is_transformed():
            return moved(self._tensor, self._device)
        if self._copy is None:
            self._copy = moved(self._tensor, self._device)
        return self._copy


def same_random_state(params: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Afterwards puts back the generators that a forward on these parameters may draw from."""
    devices = list({compute_device(param) for param in params} - {CPU})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu")
