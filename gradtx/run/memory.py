"""Where one model's parameters and state lie in memory. A kernel trusts these addresses."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from operator import add, le

import torch
from torch import Tensor, UntypedStorage

from gradtx.backends.table import Strided
from gradtx.core.cache import Cache
from gradtx.core.tensors import memory
from gradtx.core.tensors.form import is_blank, is_sharded, to_local
from gradtx.core.tensors.storage import SCALE
from gradtx.program.layout import LeafLayout, StateLayout
from gradtx.run.snapshot import (
    Describe,
    Forms,
    Snapshot,
    addresses_to_read,
    form_in_memory,
    outward_form,
)
from gradtx.run.writable import unwritable
from gradtx.step.plan import GRADIENT, PARAM, LeafTensor, Slot

#: The parameters and then the state, real and local; and their addresses.
Located = tuple[list[Tensor], "array[int]"]


def needs_converting(grad: Tensor) -> bool:
    return grad.is_complex() or is_sharded(grad) or grad.layout is not torch.strided


def _with_tensor(leaf: LeafLayout, key: LeafTensor, tensor: Tensor, like: Tensor) -> LeafLayout:
    """Note how a tensor lies, unless it is dense as `like` is."""
    reason = memory.obstacle(tensor, like)
    if reason is None:
        return leaf
    if tensor.device == like.device and memory.obstacle(tensor, tensor) is None:
        strided = Strided(tuple(tensor.shape), tensor.stride())
        return leaf._replace(unlike=(*leaf.unlike, (key, strided)))
    return leaf._replace(obstacles=(*leaf.obstacles, (key, reason)))


def leaf_layouts(
    params: Sequence[Tensor], layout: StateLayout, state: Sequence[Tensor]
) -> list[LeafLayout]:
    """Of local tensors. Without `state`, it is taken to lie as a fresh one would."""
    leaves = []
    for i, param in enumerate(params):
        reason = memory.obstacle(param, param)
        obstacles = () if reason is None else ((PARAM, reason),)
        leaves.append(LeafLayout(i, tuple(param.shape), memory.axes_of(param), (), obstacles))
    if not state:
        return leaves
    for column in layout.columns:
        if column.is_scalar or not column.stage.rule.elementwise:
            continue
        slot = Slot(column.stage.name, column.key)
        for i, place in zip(column.leaves, column.places, strict=False):
            leaf, tensor, scales = leaves[i], state[place], slot.name.endswith(SCALE)
            if memory.is_plain(tensor) and is_blank(tensor) and not scales:
                leaves[i] = leaf._replace(repeated=(*leaf.repeated, slot))
            else:
                leaves[i] = _with_tensor(leaf, slot, tensor, tensor if scales else params[i])
    return leaves


def with_gradient(leaf: LeafLayout, param: Tensor, grad: Tensor) -> LeafLayout:
    """What is known of a leaf's memory, with its gradient's. `param` is local."""
    if not needs_converting(grad):
        leaf = _with_tensor(leaf, GRADIENT, grad, param)
    return leaf._replace(gradient=grad.dtype.to_real(), sparse=grad.is_sparse)


class Memory:
    """That of tensors which only torch's own operations read, as under `grad` and `vmap`.

    No kind of `Memory` holds a tensor.
    """

    describe: Describe = staticmethod(outward_form)
    has_addresses = False

    def __init__(
        self, params: Sequence[Tensor], layout: StateLayout, state: Sequence[Tensor]
    ) -> None:
        self._forms = Forms([*params, *state], self.describe)
        self._no_addresses = array("q", bytes(8 * (len(params) + len(state))))
        self.leaves = self._layouts(params, layout, state)

    def _layouts(
        self, params: Sequence[Tensor], layout: StateLayout, state: Sequence[Tensor]
    ) -> list[LeafLayout]:
        return [LeafLayout(i, tuple(t.shape), tuple(range(t.ndim))) for i, t in enumerate(params)]

    def locate(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Located | None:
        """The tensors of a step, if they lie as the first did, and else None."""
        tensors = [*params, *state]
        return (tensors, self._no_addresses) if self._forms.match(tensors) else None

    def is_unchanged(self, params: Sequence[Tensor], state: Sequence[Tensor], was: Located) -> bool:
        """Whether the tensors of a step are still where they were when it began."""
        now = self.locate(params, state)
        return now is not None and now[1] == was[1]

    def with_gradient(self, i: int, param: Tensor, grad: Tensor) -> LeafLayout:
        return self.leaves[i]._replace(gradient=grad.dtype)

    def locate_gradients(self, grads: Sequence[Tensor], extents: Sequence[int]) -> list[int] | None:
        """The addresses of plain tensors. None if one has been freed, or would be overwritten."""
        return [0] * len(grads)

    def overwrites(self, tensor: Tensor) -> bool:
        """Whether a step may change this tensor."""
        return False

    def conformed(self, tensor: Tensor, like: Tensor, what: str) -> Tensor:
        """`tensor` or a copy, which a kernel can walk in step with `like` and won't overwrite."""
        if not self.has_addresses:
            return tensor
        if tensor.shape != like.shape or memory.is_freed(tensor):
            raise ValueError(
                f"{what} does not have the memory of a tensor of shape {tuple(like.shape)}"
            )
        if memory.has_memory(like) and (memory.obstacle(tensor, like) or self.overwrites(tensor)):
            return memory.plain_copy(tensor, like)
        return tensor


class ReadMemory(Memory):
    """That of the plain, real tensors which `tx.update` reads. They are new at each step."""

    describe = staticmethod(form_in_memory)
    has_addresses = True

    def _layouts(
        self, params: Sequence[Tensor], layout: StateLayout, state: Sequence[Tensor]
    ) -> list[LeafLayout]:
        return leaf_layouts(params, layout, state)

    def locate(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Located | None:
        tensors = [*params, *state]
        addresses = addresses_to_read(tensors) if self._forms.match(tensors) else None
        return None if addresses is None else (tensors, array("q", addresses))

    def with_gradient(self, i: int, param: Tensor, grad: Tensor) -> LeafLayout:
        return with_gradient(self.leaves[i], param, grad)

    def locate_gradients(self, grads: Sequence[Tensor], extents: Sequence[int]) -> list[int] | None:
        return addresses_to_read(grads)


class WrittenMemory(ReadMemory):
    """That of a state which steps overwrite, and with `in_place` of parameters that they do."""

    def __init__(
        self, params: Sequence[Tensor], layout: StateLayout, state: Sequence[Tensor], in_place: bool
    ) -> None:
        tensors = [*params, *state]
        self._ids = list(map(id, tensors))
        #: The places of the tensors whose real, local numbers are another tensor's.
        self._indirect = [
            n
            for n, t in enumerate(tensors)
            if (t.is_complex() or is_sharded(t)) and not t.is_conj()
        ]
        self._outer = Snapshot([tensors[n] for n in self._indirect])
        self.sharded = any(is_sharded(tensors[n]) for n in self._indirect)
        local = self._local(tensors)
        self._snapshot = Snapshot(local)
        self._subsets: Cache[list[Snapshot]] = Cache(64)
        self.leaves = leaf_layouts(local[: len(params)], layout, local[len(params) :])

        plain = [tensor if memory.has_memory(tensor) else None for tensor in local]
        self._addresses = array("q", [0 if t is None else t.data_ptr() for t in plain])
        self._extents = array("q", [0 if t is None else memory.extent(t) for t in plain])
        self._starts = [0 if t is None else t.untyped_storage().data_ptr() for t in plain]
        #: The addresses of their storages. What a step reads must not be in one of them.
        self._storages = set(self._starts) - {0}

        #: The leaves that cannot be read, or written, or written outside inference mode.
        self.freed = [i for i in range(len(params)) if memory.is_freed(local[i])]
        stepped = list(enumerate(params)) if in_place else []
        self.unwritable = {i: why for i, param in stepped if (why := unwritable(param))}
        self.made_for_inference = [i for i, param in stepped if param.is_inference()]

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        for n in self._indirect:
            tensors[n] = to_local(tensors[n])
        return tensors

    def _moved(self, tensors: list[Tensor]) -> list[int] | None:
        """As `Snapshot.moved`. It makes the tensors local."""
        if len(tensors) != len(self._ids):
            return None
        if self._indirect and self._outer.moved([tensors[n] for n in self._indirect]) != []:
            return None
        return self._snapshot.moved(self._local(tensors))

    def locate(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Located | None:
        tensors = [*params, *state]
        moved = self._moved(tensors)
        if moved is None or (moved and not self._follow(tensors, moved)):
            return None
        return tensors, self._addresses

    def is_unchanged(self, params: Sequence[Tensor], state: Sequence[Tensor], was: Located) -> bool:
        return self._moved([*params, *state]) == [] and self._addresses == was[1]

    def are_unchanged(self, was: Located, places: tuple[int, ...]) -> bool:
        """The same for only some of the tensors."""
        if self._addresses is not was[1]:
            return False
        tensors = [was[0][n] for n in places]
        quick = self._subsets.get(places, list)
        if quick and quick[0].moved(tensors) == []:
            return True
        for n, tensor in zip(places, tensors, strict=True):
            if not self._snapshot.has_form(n, tensor) or memory.is_freed(tensor):
                return False
            if memory.has_memory(tensor) and tensor.data_ptr() != self._addresses[n]:
                return False
        quick[:] = [Snapshot(tensors)]
        return True

    def _follow(self, tensors: Sequence[Tensor], moved: Sequence[int]) -> bool:
        """Patch the addresses of tensors that have new memory, as after `p.data = ...`."""
        addresses = self._addresses[:]
        for n in moved:
            tensor = tensors[n]
            addresses[n] = tensor.data_ptr()
            if id(tensor) != self._ids[n] or memory.is_freed(tensor) or self.freed:
                return False
        if _overlap(addresses, self._extents):
            return False
        for n in moved:
            self._starts[n] = tensors[n].untyped_storage().data_ptr()
        self._addresses, self._storages = addresses, set(self._starts) - {0}
        self._snapshot.update(tensors, moved)
        self._subsets = Cache(64)
        return True

    def locate_gradients(self, grads: Sequence[Tensor], extents: Sequence[int]) -> list[int] | None:
        addresses, storages = (
            list(map(Tensor.data_ptr, grads)),
            list(map(Tensor.untyped_storage, grads)),
        )
        starts = list(map(UntypedStorage.data_ptr, storages))
        ends = map(add, starts, map(UntypedStorage.nbytes, storages))
        fit = all(map(le, map(add, addresses, extents), ends))
        return addresses if fit and self._storages.isdisjoint(starts) else None

    def overwrites(self, tensor: Tensor) -> bool:
        tensor = to_local(tensor)
        return memory.has_memory(tensor) and tensor.untyped_storage().data_ptr() in self._storages


def _overlap(addresses: array[int], extents: array[int]) -> bool:
    """Whether the stretch from any tensor's first byte to its last meets another's."""
    starts, sizes = (torch.frombuffer(words, dtype=torch.int64) for words in (addresses, extents))
    starts, order = starts[sizes > 0].sort()
    return bool(((starts + sizes[sizes > 0][order])[:-1] > starts[1:]).any())
