"""The form in which rules see a tensor: dense, real, local to this rank, float32 at least."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.torch_private import dtensor_in_place


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Duck-typed, since importing the class takes a second."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def to_local(tensor: Tensor) -> Tensor:
    """The real numbers that this rank holds, in the same memory. Complex gains a last axis of 2."""
    if is_sharded(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a class with operations of its own, as a quantized weight is."""
    if type(tensor) is Tensor or torch.compiler.is_compiling() or is_sharded(tensor):
        return False
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def unwrapped(tensor: Tensor) -> Tensor:
    """A wrapper's values, in the kind of tensor that torch's optimizers keep its state in.

    A wrapper may lack most operations. gradtx needs only `zeros_like` and `copy_`.
    """
    return torch.zeros_like(tensor).copy_(tensor) if is_wrapper(tensor) else tensor


class LeafForm(NamedTuple):
    """All that a plan knows of a parameter."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    #: If it is sharded: this rank's place along each mesh dimension that splits it.
    shard: tuple[int, ...] | None
    #: How many ranks have a part or a copy of it.
    ranks: int = 1

    @property
    def real_shape(self) -> tuple[int, ...]:
        """The shape that rules see."""
        return (*self.shape, 2) if self.dtype.is_complex else tuple(self.shape)

    def example(self) -> Tensor:
        """A tensor of this shape and dtype, without values."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def shard_of(tensor: Any) -> tuple[int, ...] | None:
    """See `LeafForm.shard`."""
    if not is_sharded(tensor):
        return None
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return tuple([place for place, placement in places if not placement.is_replicate()])


def leaf_form(tensor: Any) -> LeafForm:
    ranks = tensor.device_mesh.size() if is_sharded(tensor) else 1
    return LeafForm(tensor.shape, tensor.dtype, tensor.device, shard_of(tensor), ranks)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The real dtype of the arithmetic on a leaf."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which takes a microsecond even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def working(tensor: Tensor) -> Tensor:
    """A tensor as rules see it."""
    if type(tensor) is Tensor and tensor.dtype is torch.float32:
        return tensor
    return cast(unwrapped(to_local(tensor)), working_dtype(tensor.dtype))


def is_offloaded(tensor: Any) -> bool:
    """Whether this is a DTensor on the CPU whose mesh is an accelerator's, as FSDP2 offloads."""
    return is_sharded(tensor) and tensor.is_cpu and tensor.device_mesh.device_type != "cpu"


def compute_device(param: Any) -> torch.device:
    """Where forward and backward run for a parameter."""
    return torch.device(param.device_mesh.device_type) if is_offloaded(param) else param.device


def on_mesh(
    local: Tensor,
    mesh: Any,
    placements: Sequence[Any],
    shape: Sequence[int],
    stride: tuple[int, ...] | None = None,
) -> Tensor:
    """A DTensor of this shard, which stays on the CPU if it is there. By default contiguous."""
    from torch.distributed.tensor import DTensor

    shape = torch.Size(shape)
    if stride is None:
        stride = torch.empty(shape, device="meta").stride()
    if local.is_cpu and mesh.device_type != "cpu":
        return dtensor_in_place(local, mesh, placements, shape, stride)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def sharded_like(local: Tensor, param: Any) -> Tensor:
    """`local` as a shard laid out like `param`, if that is sharded."""
    if not is_sharded(param):
        return local
    return on_mesh(local, param.device_mesh, param.placements, param.shape, param.stride())


def from_local(values: Tensor, param: Tensor) -> Tensor:
    """The inverse of `to_local`: complex if `param` is, sharded if `param` is."""
    if param.is_complex():
        values = torch.view_as_complex(values.contiguous())
    return sharded_like(values, param)


def pattern_of(grad: Tensor, param: Tensor) -> Tensor:
    """1 for the elements that a sparse gradient stores, zeros included; for a dense one, all 0."""
    if not grad.is_sparse:
        return torch.zeros_like(to_local(param), dtype=to_local(grad).dtype)
    grad = grad.coalesce()
    ones = torch.full_like(grad.values(), 1 + 1j if grad.is_complex() else 1)
    stored = torch.sparse_coo_tensor(grad.indices(), ones, grad.shape, check_invariants=False)
    return to_local(stored.to_dense())


def blank(like: Tensor) -> Tensor:
    """Zeros of this shape that take the memory of one element."""
    if is_sharded(like):
        return torch.zeros_like(like)
    return like.new_zeros(()).expand(like.shape)


def is_blank(tensor: Tensor) -> bool:
    """Whether all the elements of this tensor are one number in memory."""
    return tensor.numel() > 1 and not any(tensor.stride())


def copy_of(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A detached copy that shares nothing with the original. A blank stays small."""
    tensor = tensor.detach()
    if is_blank(tensor):
        return tensor[(0,) * tensor.ndim].to(device, copy=True).expand(tensor.shape)
    return tensor.to(device, copy=True)
