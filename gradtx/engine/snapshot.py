"""Notices when tensors are no longer what they were, without keeping any of them alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from gradtx.core.torch_private import form_guard
from gradtx.engine.memory import has_memory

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
    def __init__(
        self, tensors: Sequence[Tensor], span: slice, where: Callable[[Tensor], int]
    ) -> None:
        self.span, self.forms, self.guard = span, _forms(tensors), _guard_for(tensors)
        plain = [n for n, tensor in enumerate(tensors) if has_memory(tensor)]
        #: The places of those that are plain memory, or None if all are.
        self.plain = None if len(plain) == len(tensors) else plain
        self.sizes = [tensors[n].untyped_storage().nbytes() for n in plain]
        self.where = [where(tensors[n]) for n in plain]


def _guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    if all([tensor.layout is torch.strided for tensor in tensors]):
        return form_guard(tensors)
    return lambda *_: False


class Snapshot:
    """The class, shape, strides, dtype, device and storage size of each of some tensors.

    `where` is compared too: their addresses, or if those may change, their offsets in storage.
    """

    def __init__(self, tensors: Sequence[Tensor], where: Callable[[Tensor], int]) -> None:
        self._where, self._count = where, len(tensors)
        spans = [slice(n, n + _AT_ONCE) for n in range(0, len(tensors), _AT_ONCE)]
        self._batches = [_Batch(tensors[span], span, where) for span in spans]

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != self._count:
            return False
        for batch in self._batches:
            some = tensors[batch.span]
            if not batch.guard(*some):
                if _forms(some) != batch.forms:
                    return False
                batch.guard = _guard_for(some)  # It also minds things that we don't.
            if batch.plain is not None:
                some = [some[n] for n in batch.plain]
            sizes = list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, some)))
            if sizes != batch.sizes or list(map(self._where, some)) != batch.where:
                return False
        return True
