"""What the host remembers of counts that are on a device, so that it need not wait to read them.

The device's tensors stay the truth. A memo holds only while they are the same objects at the same
versions, and goes when the first of them does.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradtx.core.tensors.memory import has_memory
from gradtx.core.torch_private import version_of


class _Memo(NamedTuple):
    tensors: list[weakref.ref[Tensor]]
    versions: list[int]
    numbers: Sequence[float]


_memos = WeakIdKeyDictionary()
#: The tensors that a CUDA graph writes. A replay changes no version, so no memo can hold.
_captured = WeakIdKeyDictionary()


def remember(tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
    """Note that these are the tensors' elements."""
    if can_follow(tensors):
        versions = list(map(version_of, tensors))
        _memos[tensors[0]] = _Memo(list(map(weakref.ref, tensors)), versions, numbers)


def recall(tensors: Sequence[Tensor]) -> Sequence[float]:
    """The tensors' elements. Without a memo that holds, this waits for the device."""
    memo = _memos.get(tensors[0])
    # A tensor has only one plain weak reference, so comparing those compares the tensors.
    if memo and all(map(is_, map(weakref.ref, tensors), memo.tensors)):
        if list(map(version_of, tensors)) == memo.versions:
            return memo.numbers
    joined = torch.stack(list(tensors)).reshape(-1)
    # Meta tensors have no values, and zeros are as good as any.
    numbers = (joined if has_memory(joined) else torch.zeros_like(joined, device="cpu")).tolist()
    remember(tensors, numbers)
    return numbers


def mark_captured(tensors: Sequence[Tensor]) -> None:
    _captured[tensors[0]] = True


def can_follow(tensors: Sequence[Tensor]) -> bool:
    """Whether every change to the tensors shows in their versions."""
    return not (tensors[0] in _captured or any(map(Tensor.is_inference, tensors)))
