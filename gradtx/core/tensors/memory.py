"""Questions about a tensor's memory, which must be answered before a kernel gets its address."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


def _is_plain_class(cls: type) -> bool:
    if cls is Tensor or cls is nn.Parameter:
        return True
    hooks = "__torch_dispatch__", "__torch_function__"
    return issubclass(cls, nn.Parameter) and all(
        getattr(cls, hook) is getattr(nn.Parameter, hook) for hook in hooks
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's shape and strides say how its elements lie."""
    return _is_plain_class(type(tensor)) and tensor.layout is torch.strided


def has_memory(tensor: Tensor) -> bool:
    """Whether, with its address, they say where its elements are."""
    return is_plain(tensor) and not tensor.is_meta


def plain_copy(tensor: Tensor, like: Tensor) -> Tensor:
    """A copy of any kind of tensor in plain memory, laid out as the plain tensor `like` is."""
    copy = torch.empty_like(like, dtype=tensor.dtype)
    copy.copy_(tensor)  # It returns an instance of `tensor`'s own class.
    return copy


def axes_of(tensor: Tensor) -> tuple[int, ...]:
    """A tensor's axes, from the outermost in memory to the innermost."""
    axes = range(tensor.ndim)
    if not is_plain(tensor) or tensor.is_contiguous():
        return tuple(axes)
    return tuple(sorted(axes, key=tensor.stride, reverse=True))


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_freed(tensor: Tensor) -> bool:
    """Whether a tensor's storage is too small for it, as after FSDP's `resize_(0)`."""
    if not has_memory(tensor) or not (size := extent(tensor)):
        return False
    return tensor.storage_offset() * tensor.itemsize + size > tensor.untyped_storage().nbytes()


def repeats_itself(tensor: Tensor) -> bool:
    """Whether two of a tensor's elements may be one in memory, as after `expand`."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and stride < reach:
            return True
        reach += (n - 1) * stride
    return False


def obstacle(tensor: Tensor, like: Tensor) -> str | None:
    """Why a kernel cannot walk a tensor in step with `like`, if so."""
    if not is_plain(tensor):
        return "is not plain memory"
    if tensor.is_neg() or (has_memory(tensor) and not tensor.data_ptr() and tensor.numel()):
        return "is a lazy view"
    if tensor.shape != like.shape or tensor.device != like.device:
        return "is not laid out like its parameter"
    if tensor.is_contiguous() and like.is_contiguous():
        return None
    if repeats_itself(tensor) or extent(tensor) != tensor.nbytes:
        return "has gaps or repeats in its memory"
    strides = zip(tensor.shape, tensor.stride(), like.stride(), strict=True)
    return (
        None
        if all(n == 1 or a == b for n, a, b in strides)
        else "has other strides than its parameter"
    )


class _Interval(NamedTuple):
    device: str
    start: int
    end: int
    place: int


def overlaps(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The place of each tensor that shares memory with an earlier one, after that one's.

    A tensor that is named here second is taken to be gone.
    """
    intervals = [
        _Interval("" if t.is_cpu else str(t.device), start, start + size, n)
        for n, t in enumerate(tensors)
        if has_memory(t) and (size := extent(t)) and (start := t.data_ptr())
    ]
    near: list[_Interval] = []
    end = 0
    for interval in sorted(intervals):
        if near and (interval.start >= end or interval.device != near[0].device):
            if len(near) > 1:
                yield from _painted(tensors, near, end)
            near = []
        end = max(end, interval.end) if near else interval.end
        near.append(interval)
    if len(near) > 1:
        yield from _painted(tensors, near, end)


def _painted(
    tensors: Sequence[Tensor], near: list[_Interval], end: int
) -> Iterator[tuple[int, int]]:
    """Exactly, since the columns of one matrix lie among each other and share nothing."""
    first = near[0].start
    placed = sorted(
        (s.place, s.start - first, tensors[s.place]) for s in near if not is_freed(tensors[s.place])
    )
    unit = math.gcd(
        end - first, *(n for _, offset, tensor in placed for n in (offset, tensor.itemsize))
    )
    owners = torch.full(((end - first) // unit,), -1, dtype=torch.int32, device="cpu")
    for place, offset, tensor in placed:
        width = tensor.itemsize // unit
        strides = [stride * width for stride in tensor.stride()]
        own = owners.as_strided((*tensor.shape, width), (*strides, 1), offset // unit)
        earlier = int(own.max())
        if earlier < 0:
            own.fill_(place)
        else:
            yield earlier, place
