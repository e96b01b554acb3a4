"""Notices when tensors are no longer what they were, without keeping any of them alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from gradtx.core.tensors.memory import has_memory, is_freed
from gradtx.core.torch_private import form_guard

# Most of the cost is fetching each tensor's header. This many stay in cache from test to test.
_AT_ONCE = 128
Describe: TypeAlias = Callable[[Any], object]


def outward_form(tensor: Any) -> object:
    """All that torch's own operations need to be the same."""
    if not isinstance(tensor, Tensor):
        return None
    return type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.layout


def form_in_memory(tensor: Any) -> object:
    """All that a kernel needs to be the same, but for the address."""
    if not isinstance(tensor, Tensor):
        return None
    flags = tensor.is_neg(), tensor.is_conj(), tensor.is_inference()
    strides = (tensor.stride(), not tensor.data_ptr()) if has_memory(tensor) else None
    return outward_form(tensor), flags, strides


class Forms:
    """The forms of some tensors."""

    def __init__(self, tensors: Sequence[Tensor], describe: Describe = form_in_memory) -> None:
        self._describe, self.described = describe, list(map(describe, tensors))
        self._guards = [form_guard(tensors)]

    def match(self, tensors: Sequence[Tensor]) -> bool:
        for guard in self._guards:
            if guard.check(*tensors):
                return True
        if list(map(self._describe, tensors)) != self.described:
            return False
        # A guard also minds things that we don't, such as `requires_grad`.
        self._guards = [form_guard(tensors), *self._guards[:3]]
        return True


class _Stretch:
    def __init__(self, tensors: Sequence[Tensor], start: int) -> None:
        self.span = slice(start, start + _AT_ONCE)
        tensors = tensors[self.span]
        self.forms, plain = Forms(tensors), [has_memory(tensor) for tensor in tensors]
        #: Which are plain memory, or None if all are; and their places.
        self.plain = None if all(plain) else plain
        self.places = list(compress(range(start, start + len(tensors)), plain))
        self._note(list(compress(tensors, plain)))

    def _note(self, tensors: Sequence[Tensor]) -> None:
        self.addresses = list(map(Tensor.data_ptr, tensors))
        # A storage that has not moved still has room for the number at its start.
        self.sized = [tensor.ndim > 0 or tensor.storage_offset() > 0 for tensor in tensors]
        self.sizes = [t.untyped_storage().nbytes() for t in compress(tensors, self.sized)]

    def moved(self, tensors: Sequence[Tensor]) -> list[int] | None:
        if not self.forms.match(tensors):
            return None
        if self.plain is not None:
            tensors = list(compress(tensors, self.plain))
        addresses = list(map(Tensor.data_ptr, tensors))
        storages = map(Tensor.untyped_storage, compress(tensors, self.sized))
        sizes = list(map(UntypedStorage.nbytes, storages))
        if addresses == self.addresses and sizes == self.sizes:
            return []
        pairs = zip(self.places, addresses, self.addresses, strict=True)
        moved = {place for place, new, old in pairs if new != old}
        pairs = zip(compress(self.places, self.sized), sizes, self.sizes, strict=True)
        return sorted(moved.union([place for place, new, old in pairs if new != old]))

    def update(self, tensors: Sequence[Tensor]) -> None:
        self._note(tensors if self.plain is None else list(compress(tensors, self.plain)))


class Snapshot:
    """The form, storage size and address of each of some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        self._parts = [_Stretch(tensors, start) for start in range(0, len(tensors), _AT_ONCE)]

    def moved(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """The places of those that have other memory now. None if any has another form."""
        if len(tensors) != self._count:
            return None
        found: list[int] = []
        for part in self._parts:
            if (own := part.moved(tensors[part.span])) is None:
                return None
            found += own
        return found

    def has_form(self, place: int, tensor: Tensor) -> bool:
        part, n = divmod(place, _AT_ONCE)
        return self._parts[part].forms.described[n] == form_in_memory(tensor)

    def update(self, tensors: Sequence[Tensor], places: Sequence[int]) -> None:
        """Take note of where the tensors at some places are now."""
        for part in [self._parts[n] for n in {place // _AT_ONCE for place in places}]:
            part.update(tensors[part.span])


def addresses_to_read(tensors: Sequence[Tensor]) -> list[int] | None:
    """Those of plain tensors, or None if a storage has been freed.

    Like torch's own operations, this does not notice one that has merely shrunk. Asking a new
    tensor for its storage takes a tenth of a small leaf's update.
    """
    addresses = list(map(Tensor.data_ptr, tensors))
    # Where a storage has been freed, the address is just the offset.
    largest = torch.complex128.itemsize * max(map(Tensor.storage_offset, tensors), default=0)
    if min(addresses, default=1) <= largest and any(map(is_freed, tensors)):
        return None
    return addresses
