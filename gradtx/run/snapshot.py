"""Notices when tensors are no longer what they were, without keeping any of them alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import eq

import torch
from torch import Tensor, UntypedStorage

from gradtx.core.tensors.memory import has_memory, is_freed
from gradtx.core.torch_private import form_guard

# Most of the cost is fetching each tensor's header. This many stay in cache from test to test.
_AT_ONCE = 128


def _forms(tensors: Sequence[Tensor]) -> list[object]:
    return [
        (type(t), t.shape, t.dtype, t.device, t.layout, t.is_neg(), t.is_conj(), t.is_inference())
        + ((t.stride(), not t.data_ptr()) if has_memory(t) else ())
        if isinstance(t, Tensor)
        else None
        for t in tensors
    ]


class _Batch:
    def __init__(self, tensors: Sequence[Tensor], span: slice) -> None:
        self.span, self._forms, self._guard = span, _forms(tensors), _guard_for(tensors)

    def has_forms(self, tensors: Sequence[Tensor]) -> bool:
        if not self._guard(*tensors):
            if _forms(tensors) != self._forms:
                return False
            self._guard = _guard_for(tensors)  # It also minds things that we don't.
        return True


class _SizedBatch(_Batch):
    def __init__(self, tensors: Sequence[Tensor], span: slice, moving: bool) -> None:
        super().__init__(tensors, span)
        plain = [has_memory(tensor) for tensor in tensors]
        #: Which are plain memory, or None if all are.
        self.plain = None if all(plain) else plain
        tensors = list(compress(tensors, plain))
        self.where = list(map(Tensor.storage_offset if moving else Tensor.data_ptr, tensors))
        # A storage that has not moved still has room for the number at its start.
        self.sized = [moving or t.ndim > 0 or t.storage_offset() > 0 for t in tensors]
        self.sizes = [t.untyped_storage().nbytes() for t in compress(tensors, self.sized)]


class _ReadBatch(_Batch):
    def __init__(self, tensors: Sequence[Tensor], span: slice) -> None:
        super().__init__(tensors, span)
        self.plain = [has_memory(tensor) and tensor.numel() > 0 for tensor in tensors]
        tensors = list(compress(tensors, self.plain))
        self.offsets = list(map(Tensor.storage_offset, tensors))
        #: The address that each would have, were its storage freed.
        self.nulls = [tensor.storage_offset() * tensor.itemsize for tensor in tensors]


def _spans(count: int) -> list[slice]:
    return [slice(n, n + _AT_ONCE) for n in range(0, count, _AT_ONCE)]


def _guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    if all([tensor.layout is torch.strided for tensor in tensors]):
        return form_guard(tensors)
    return lambda *_: False


class Snapshot:
    """The class, shape, strides, dtype, device, storage size and address of each of some tensors.

    If they are `moving`, as gradients are, it has their offsets in storage in place of addresses.
    """

    def __init__(self, tensors: Sequence[Tensor], moving: bool = False) -> None:
        self._count = len(tensors)
        self._where = Tensor.storage_offset if moving else Tensor.data_ptr
        self._batches = [_SizedBatch(tensors[span], span, moving) for span in _spans(len(tensors))]

    def matches(self, tensors: Sequence[Tensor], starts: list[int] | None = None) -> bool:
        """Whether these are alike. `starts` gets the address of each plain one's storage."""
        if len(tensors) != self._count:
            return False
        for batch in self._batches:
            some = tensors[batch.span]
            if not batch.has_forms(some):
                return False
            if batch.plain is not None:
                some = list(compress(some, batch.plain))
            storages = list(map(Tensor.untyped_storage, compress(some, batch.sized)))
            if list(map(UntypedStorage.nbytes, storages)) != batch.sizes:
                return False
            if list(map(self._where, some)) != batch.where:
                return False
            if starts is not None:
                starts += map(UntypedStorage.data_ptr, storages)
        return True


class ReadSnapshot:
    """As a moving `Snapshot`, for tensors that are only read, and that are new at each step.

    It notices a storage that has been freed, but like torch's own operations not one that has
    merely shrunk. Asking a new tensor for its storage takes a tenth of a small leaf's update.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        self._batches = [_ReadBatch(tensors[span], span) for span in _spans(len(tensors))]
        self._freed = any(map(is_freed, tensors))

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != self._count or self._freed:
            return False
        for batch in self._batches:
            some = tensors[batch.span]
            if not batch.has_forms(some):
                return False
            some = list(compress(some, batch.plain))
            if list(map(Tensor.storage_offset, some)) != batch.offsets:
                return False
            if any(map(eq, map(Tensor.data_ptr, some), batch.nulls)):
                return False
        return True
