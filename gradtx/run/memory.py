"""A binding ties a plan to the memory of one model's parameters and state. It holds no tensor."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.tensors import memory
from gradtx.core.tensors.form import is_blank, is_sharded, to_local
from gradtx.core.tensors.storage import SCALE
from gradtx.core.trees.leaves import Leaves
from gradtx.program.layout import StateLayout
from gradtx.run.snapshot import Snapshot
from gradtx.run.writable import unwritable
from gradtx.step.plan import PARAM, Operand, Slot
from gradtx.step.whole.scales import Debt


class LeafMemory(NamedTuple):
    """All that a pass needs to know of how one leaf's tensors lie in memory."""

    #: The shape of this rank's part.
    shape: tuple[int, ...]
    #: Its axes, from the outermost in memory to the innermost.
    axes: tuple[int, ...]
    #: The slots whose elements are all one number in memory.
    repeated: tuple[Slot, ...] = ()
    #: The tensors that a kernel cannot walk, each with the reason.
    obstacles: tuple[tuple[Operand, str], ...] = ()
    #: The real dtype of its gradient, if it has one; and whether that was sparse.
    gradient: torch.dtype | None = None
    sparse: bool = False
    #: The table has only the rows that the gradient has, so `shape` is that of the room for them.
    by_rows: bool = False
    #: The int8 slots in whose place the table has their values: see `plan.loans`.
    lent: tuple[Slot, ...] = ()
    #: It is in another portion of the step, so no pass touches it.
    elsewhere: bool = False

    @property
    def row_major(self) -> bool:
        return self.axes == tuple(range(len(self.axes)))


def leaf_memory(
    params: Sequence[Tensor], layout: StateLayout, state: Sequence[Tensor]
) -> list[LeafMemory]:
    """Of local tensors. Without `state`, it is taken to lie as a fresh one would."""
    leaves = []
    for param in params:
        reason = memory.obstacle(param, param)
        obstacles = () if reason is None else ((PARAM, reason),)
        leaves.append(LeafMemory(tuple(param.shape), memory.axes_of(param), (), obstacles))
    for column in layout.columns if state else ():
        if column.is_scalar or not column.stage.rule.elementwise:
            continue
        slot = Slot(column.stage.name, column.key)
        for i, place in zip(column.leaves, column.places, strict=False):
            leaf, tensor, scales = leaves[i], state[place], slot.name.endswith(SCALE)
            if memory.is_plain(tensor) and is_blank(tensor) and not scales:
                leaves[i] = leaf._replace(repeated=(*leaf.repeated, slot))
            elif reason := memory.obstacle(tensor, tensor if scales else params[i]):
                leaves[i] = leaf._replace(obstacles=(*leaf.obstacles, (slot, reason)))
    return leaves


class Bound(NamedTuple):
    """The parameters and state of one step, held while it runs."""

    params: Sequence[Tensor]
    state: Sequence[Tensor]
    #: Both, real and local.
    local: list[Tensor]


class Binding:
    """Where some parameters and their state were, and what was found out about that memory."""

    def __init__(
        self,
        leaves: Leaves,
        layout: StateLayout,
        state: Sequence[Tensor],
        in_place: bool,
        debts: Sequence[Debt],
    ) -> None:
        params, tensors = leaves.tensors, [*leaves.tensors, *state]
        self._paths = leaves.paths
        #: The places of the tensors whose real, local numbers are another tensor's.
        self._indirect = [
            n
            for n, t in enumerate(tensors)
            if (t.is_complex() or is_sharded(t)) and not t.is_conj()
        ]
        self._outer = Snapshot([tensors[n] for n in self._indirect])
        local = self.localized(params, state).local
        self._snapshot = Snapshot(local)
        self.sharded = any(is_sharded(tensors[n]) for n in self._indirect)

        plain = {n for n, tensor in enumerate(local) if memory.has_memory(tensor)}
        addresses = array("q", [t.data_ptr() if n in plain else 0 for n, t in enumerate(local)])
        self.param_addresses = addresses[: len(params)]
        self.state_addresses = addresses[len(params) :]
        #: The addresses of their storages. What a step reads must not be in one of them.
        self.storages = {local[n].untyped_storage().data_ptr() for n in plain} - {0}
        self.leaves = leaf_memory(local[: len(params)], layout, local[len(params) :])
        self.debts = debts
        for slot, i, _ in [debt for debt in debts if debt.fit == "cut"]:
            self.leaves[i] = self.leaves[i]._replace(lent=(*self.leaves[i].lent, slot))
        self._freed = {i for i in range(len(params)) if memory.is_freed(local[i])}
        stepped = list(enumerate(params)) if in_place else []
        self._unwritable = {i: why for i, param in stepped if (why := unwritable(param))}
        self.made_for_inference = [i for i, param in stepped if param.is_inference()]

    def localized(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Bound:
        tensors = [*params, *state]
        for n in self._indirect:
            tensors[n] = to_local(tensors[n])
        return Bound(params, state, tensors)

    def bind(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Bound | None:
        """The tensors of a step, if they are in the same memory as the first, and else None."""
        if len(params) != len(self.param_addresses) or len(state) != len(self.state_addresses):
            return None
        if self._indirect:
            tensors = [*params, *state]
            if not self._outer.matches([tensors[n] for n in self._indirect]):
                return None
        bound = self.localized(params, state)
        return bound if self._snapshot.matches(bound.local) else None

    def refuse_faults(self, read: Collection[int], frozen: Collection[int]) -> None:
        """Raise if one of these leaves cannot be stepped."""
        for i in [i for i in self._freed if i in read]:
            raise ValueError(
                f"the storage of {self._paths[i]!r} has been freed, so it cannot be stepped; "
                "restore it first, or give it no gradient"
            )
        for i in [i for i in self._unwritable if i in read and i not in frozen]:
            raise ValueError(
                f"{self._paths[i]!r} cannot be stepped in place: it {self._unwritable[i]}"
            )

    def conformed(self, tensor: Tensor, like: Tensor, what: str) -> Tensor:
        """`tensor` or a copy, which a kernel can walk in step with `like` and won't overwrite."""
        if tensor.shape != like.shape or memory.is_freed(tensor):
            raise ValueError(
                f"{what} does not have the memory of a tensor of shape {tuple(like.shape)}"
            )
        if memory.has_memory(like) and (memory.obstacle(tensor, like) or self.overwrites(tensor)):
            return memory.plain_copy(tensor, like)
        return tensor

    def overwrites(self, tensor: Tensor) -> bool:
        """Whether a step may change this tensor."""
        tensor = to_local(tensor)
        return memory.has_memory(tensor) and tensor.untyped_storage().data_ptr() in self.storages
