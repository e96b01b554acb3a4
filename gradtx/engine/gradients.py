"""Takes in a step's gradients. They are new tensors each time, but seldom of a new form."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from gradtx.core.form import dense_gradient, is_sharded, to_local
from gradtx.engine import memory
from gradtx.engine.binding import Binding, Bound, LeafMemory
from gradtx.engine.snapshot import Snapshot
from gradtx.plan.plan import GRADIENT, Plan


def _needs_converting(grad: Tensor) -> bool:
    return grad.is_complex() or is_sharded(grad) or grad.layout is not torch.strided


def with_gradient(leaf: LeafMemory, param: Tensor, grad: Tensor | None) -> LeafMemory:
    """What is known of a leaf's memory, with its gradient's. `param` is local."""
    if grad is None:
        return leaf
    reason = None if _needs_converting(grad) else memory.obstacle(grad, param)
    obstacles = leaf.obstacles if reason is None else (*leaf.obstacles, (GRADIENT, reason))
    dtype = grad.dtype.to_real() if grad.is_complex() else grad.dtype
    return LeafMemory(leaf.shape, leaf.row_major, leaf.repeated, obstacles, dtype, grad.is_sparse)


class Taken(NamedTuple):
    """Each leaf's gradient, dense, real and local, and its address."""

    tensors: list[Tensor | None]
    addresses: array[int]


class GradientForms:
    """Which leaves had gradients, and in what form. They must have passed `check_gradients`."""

    def __init__(
        self, plan: Plan, binding: Binding, bound: Bound, grads: Sequence[Tensor | None]
    ) -> None:
        self._binding, self._paths = binding, plan.paths
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        for i in [i for i, grad in given.items() if memory.is_freed(grad)]:
            raise ValueError(
                f"the storage of the gradient of {plan.paths[i]!r} has been freed; set it to None"
            )
        filled = {i for on in plan.stages.values() if on.stage.missing_is_zero for i in on.places}
        binding.refuse_faults(given.keys() | filled, plan.frozen)
        self.present = bytes(map(is_not, grads, repeat(None)))
        self.leaves = tuple(map(with_gradient, binding.leaves, bound.local, grads))
        self._snapshot = Snapshot(list(given.values()), Tensor.storage_offset)
        self._converted = [i for i, grad in given.items() if _needs_converting(grad)]
        self._plain = [i for i, grad in given.items() if memory.has_memory(grad)]

    def match(self, grads: Sequence[Tensor | None]) -> bool:
        """Whether the same leaves have gradients of the same forms."""
        if bytes(map(is_not, grads, repeat(None))) != self.present:
            return False
        return self._snapshot.matches(list(compress(grads, self.present)))  # type: ignore[arg-type]

    def take(self, bound: Bound, grads: Sequence[Tensor | None]) -> Taken:
        """Gradients that `match`, as passes read them."""
        tensors: list[Tensor] = list(grads)  # type: ignore[arg-type]
        binding, plain = self._binding, map(tensors.__getitem__, self._plain)
        storages = map(UntypedStorage.data_ptr, map(Tensor.untyped_storage, plain))
        if not binding.storages.isdisjoint(storages):
            for i in [i for i in self._plain if binding.overwrites(tensors[i])]:
                tensors[i] = tensors[i].clone()  # As when one leaf is another's gradient.
        for i in self._converted:
            local = to_local(dense_gradient(tensors[i], bound.params[i]))
            tensors[i] = binding.conformed(
                local, bound.local[i], f"the gradient of {self._paths[i]!r}"
            )
        if len(self._plain) == len(tensors):
            addresses = array("q", map(Tensor.data_ptr, tensors))
        else:
            addresses = array("q", bytes(8 * len(tensors)))
            for i in self._plain + [i for i in self._converted if memory.has_memory(tensors[i])]:
                addresses[i] = tensors[i].data_ptr()
        return Taken(tensors, addresses)  # type: ignore[arg-type]
