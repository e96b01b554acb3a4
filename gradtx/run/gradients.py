"""Takes in a step's gradients. They are new tensors each time, but seldom of a new form."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.tensors import memory
from gradtx.core.tensors.form import dense_gradient, is_sharded, to_local
from gradtx.run.memory import Binding, Bound, LeafMemory
from gradtx.run.portions import Portion
from gradtx.run.snapshot import Snapshot
from gradtx.run.sparse import Room, Touched, has_rows, room_for, rows_of
from gradtx.step.plan import GRADIENT, Plan


def _needs_converting(grad: Tensor) -> bool:
    return grad.is_complex() or is_sharded(grad) or grad.layout is not torch.strided


def with_gradient(leaf: LeafMemory, param: Tensor, grad: Tensor | None) -> LeafMemory:
    """What is known of a leaf's memory, with its gradient's. `param` is local."""
    if grad is None:
        return leaf
    reason = None if _needs_converting(grad) else memory.obstacle(grad, param)
    obstacles = leaf.obstacles if reason is None else (*leaf.obstacles, (GRADIENT, reason))
    dtype = grad.dtype.to_real() if grad.is_complex() else grad.dtype
    return leaf._replace(obstacles=obstacles, gradient=dtype, sparse=grad.is_sparse)


def with_rows(leaf: LeafMemory, room: int) -> LeafMemory:
    """The same for a leaf of which only some rows are copied out."""
    shape = room, *leaf.shape[1:]
    return LeafMemory(shape, tuple(range(len(shape))), (), (), leaf.gradient, True, True)


class Taken(NamedTuple):
    """Each leaf's gradient, dense, real and local, or None; and its address."""

    tensors: list[Any]
    addresses: array[int]
    #: The leaves that go by rows. Their gradients are those rows alone.
    rows: Mapping[int, Touched] = {}


class GradientForms:
    """Which leaves had gradients, and in what form. They must have passed `check_gradients`.

    Args:
        by_rows: The leaves that go by rows if their gradients are sparse, as in `Program`.
        varies: Earlier steps have had gradients of other forms or numbers of rows.
    """

    def __init__(
        self,
        plan: Plan,
        binding: Binding,
        bound: Bound,
        grads: Sequence[Tensor | None],
        by_rows: Mapping[int, bool],
        varies: bool,
        portion: Portion | None,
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
        sparse = {i: grad for i, grad in given.items() if i in by_rows and has_rows(grad)}
        self._rooms = {
            i: Room(room_for(len(rows_of(grad, by_rows[i])[0]), varies), by_rows[i])
            for i, grad in sparse.items()
        }
        leaves = enumerate(map(with_gradient, binding.leaves, bound.local, grads))
        self.leaves = tuple(
            [with_rows(x, self._rooms[i].size) if i in sparse else x for i, x in leaves]
        )
        if portion is not None:
            self.leaves = tuple(
                [x._replace(elsewhere=i not in portion.leaves) for i, x in enumerate(self.leaves)]
            )
        self._snapshot = Snapshot(list(given.values()), moving=True)
        self._converted = [i for i, g in given.items() if _needs_converting(g) and i not in sparse]
        self._plain = [i for i, grad in given.items() if memory.has_memory(grad)]
        #: Every leaf has a gradient that can be read as it is, from the start of its storage.
        self._simple = len(self._plain) == len(grads) and not (
            self._converted or any(map(Tensor.storage_offset, given.values()))
        )

    def take(self, bound: Bound, grads: Sequence[Tensor | None]) -> Taken | None:
        """The gradients as passes read them, or None unless the same leaves have the same forms."""
        tensors: list[Any] = list(grads)
        starts: list[int] = []
        if bytes(map(is_not, grads, repeat(None))) != self.present or not self._snapshot.matches(
            list(compress(tensors, self.present)), starts
        ):
            return None
        binding = self._binding
        aliased = not binding.storages.isdisjoint(starts)
        if self._simple and not aliased:
            return Taken(tensors, array("q", starts))
        for i in [i for i in self._plain if binding.overwrites(tensors[i])] if aliased else ():
            tensors[i] = tensors[i].clone()  # As when one leaf is another's gradient.
        rows = {}
        for i, room in self._rooms.items():
            if (touched := room.take(tensors[i])) is None:
                return None
            rows[i], tensors[i] = touched, touched.values
        for i in self._converted:
            local = to_local(dense_gradient(tensors[i], bound.params[i]))
            what = f"the gradient of {self._paths[i]!r}"
            tensors[i] = binding.conformed(local, bound.local[i], what)
        addresses, made = array("q", bytes(8 * len(tensors))), [*self._converted, *rows]
        for i in self._plain + [i for i in made if memory.has_memory(tensors[i])]:
            addresses[i] = tensors[i].data_ptr()
        return Taken(tensors, addresses, rows)

    def still_fit(self, grads: Sequence[Tensor | None], taken: Taken) -> bool:
        """Whether what was taken from these gradients is still in the same memory."""
        given: list[Any] = list(compress(grads, self.present))
        tensors, addresses, _ = taken
        return self._snapshot.matches(given) and all(
            tensors[i].data_ptr() == addresses[i] for i in self._plain if tensors[i].numel()
        )
