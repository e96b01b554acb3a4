"""Takes in a step's gradients. They are new tensors each time, but seldom of a new form."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.tensors import memory
from gradtx.core.tensors.form import to_local
from gradtx.core.tensors.resharding import dense_gradient
from gradtx.core.torch_private import FormGuard, form_guard
from gradtx.program.layout import LeafLayout
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.run.memory import Memory, needs_converting
from gradtx.run.sparse import Room, Touched, has_rows, room_for, rows_of
from gradtx.step.arguments import check_gradients


@dataclass(frozen=True, eq=False)
class GradientForms:
    """For each leaf, the form of the last gradient that it had. Those have passed the checks."""

    described: Sequence[object]
    layouts: Sequence[LeafLayout]
    extents: Sequence[int]
    #: The leaves whose gradients are not real tensors in plain memory.
    special: frozenset[int]


class Taken(NamedTuple):
    """Each leaf's gradient, dense, real and local, or None; and its address."""

    tensors: list[Any]
    addresses: array[int]
    #: For each leaf, whether it has one.
    present: bytes
    forms: GradientForms
    #: The leaves that go by rows. Their gradients are those rows alone.
    rows: Mapping[int, Touched] = {}

    def layout_of(self, i: int) -> LeafLayout:
        """That of a leaf with a gradient."""
        if i not in self.rows:
            return self.forms.layouts[i]
        shape = tuple(self.rows[i].values.shape)
        dtype = self.forms.layouts[i].gradient
        return LeafLayout(i, shape, tuple(range(len(shape))), (), (), (), dtype, True, True)


def _spread(numbers: list[int], present: bytes) -> array[int]:
    """With 0 for each leaf that has no gradient."""
    if len(numbers) == len(present):
        return array("q", numbers)
    given = iter(numbers)
    return array("q", [next(given) if has_one else 0 for has_one in present])


class Gradients:
    """Those of one binding. Threads may share it, unless leaves go by rows."""

    def __init__(self, route: Route, stages: list[Stage], memory: Memory) -> None:
        self._route, self._stages, self._memory = route, stages, memory
        count = len(memory.leaves)
        forms = GradientForms([None] * count, memory.leaves, [0] * count, frozenset())
        #: With a quick test for each leaf's form. They are replaced together.
        self._known = forms, [form_guard(None)] * count
        #: Their leaves' gradients must also have the same number of examples.
        self._per_example = any([stage.per_example for stage in stages])
        self._rooms: dict[int, Room] = {}

    def _learn(
        self, params: Sequence[Tensor], local: Sequence[Tensor], grads: Sequence[Any]
    ) -> GradientForms:
        """Check the gradients that are unlike their leaves' last."""
        forms, guards = self._known[0], list(self._known[1])
        unlike = [i for i, g in enumerate(grads) if g is not None and not guards[i].check(g)]
        new = {i: self._memory.describe(grads[i]) for i in unlike}
        new = {i: form for i, form in new.items() if form != forms.described[i]}
        if new or self._per_example:
            check_gradients(self._route.holding(list(params)), self._stages, grads)
        if new:
            described, layouts = list(forms.described), list(forms.layouts)
            extents, special = list(forms.extents), set(forms.special - new.keys())
            for i, form in new.items():
                self._refuse_freed(i, grads[i])
                described[i], layouts[i] = form, self._memory.with_gradient(i, local[i], grads[i])
                if needs_converting(grads[i]) or not memory.has_memory(grads[i]):
                    special.add(i)
                else:
                    extents[i] = memory.extent(grads[i])
            forms = GradientForms(described, layouts, extents, frozenset(special))
        for i in unlike:
            guards[i] = form_guard([grads[i]])
        self._known = forms, guards
        return forms

    def _refuse_freed(self, i: int, grad: Tensor) -> None:
        if self._memory.has_addresses and memory.is_freed(grad):
            raise ValueError(
                f"the storage of the gradient of {self._route.leaves.paths[i]!r} has been freed; "
                "set it to None"
            )

    def take(
        self,
        params: Sequence[Tensor],
        local: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        by_rows: Mapping[int, bool],
    ) -> Taken:
        """The gradients as passes read them. `by_rows` is as in `Program`."""
        forms, guards = self._known
        tensors: list[Any] = list(grads)
        present = bytes(map(is_not, tensors, repeat(None)))
        given = list(compress(tensors, present))
        if self._per_example or not all(map(FormGuard.check, compress(guards, present), given)):
            forms = self._learn(params, local, tensors)
        if not forms.special:
            extents = list(compress(forms.extents, present))
            if (addresses := self._memory.locate_gradients(given, extents)) is not None:
                return Taken(tensors, _spread(addresses, present), present, forms)

        rows = {}
        for i in compress(range(len(tensors)), present):
            grad = tensors[i]
            if i in by_rows and has_rows(grad):
                rows[i] = self._touched(i, grad, by_rows[i])
                tensors[i] = rows[i].values
            elif needs_converting(grad):
                what = f"the gradient of {self._route.leaves.paths[i]!r}"
                dense = to_local(dense_gradient(grad, params[i]))
                tensors[i] = self._memory.conformed(dense, local[i], what)
            else:
                self._refuse_freed(i, grad)
                if self._memory.overwrites(grad):  # As when one leaf is another's gradient.
                    tensors[i] = grad.clone()
        return Taken(tensors, self._addresses(tensors), present, forms, rows)

    def _addresses(self, tensors: Sequence[Tensor | None]) -> array[int]:
        if not self._memory.has_addresses:
            return array("q", bytes(8 * len(tensors)))
        return array(
            "q", [t.data_ptr() if t is not None and memory.has_memory(t) else 0 for t in tensors]
        )

    def _touched(self, i: int, grad: Tensor, adds: bool) -> Touched:
        rows, values = rows_of(grad, repeats=adds)
        room = self._rooms.get(i)
        if room is None or not room.suits(len(rows), adds):
            room = self._rooms[i] = Room(room_for(len(rows), varies=room is not None), adds)
        return Touched(room, rows, values)

    def are_unchanged(self, grads: Sequence[Tensor | None], taken: Taken) -> bool:
        """Whether what was taken from these gradients is still in the same memory."""
        forms, guards = self._known
        for i in compress(range(len(grads)), taken.present):
            grad: Any = grads[i]
            if not (forms is taken.forms and guards[i].check(grad)):
                if self._memory.describe(grad) != taken.forms.described[i]:
                    return False
            tensor = taken.tensors[i]
            if taken.addresses[i] and (
                tensor.data_ptr() != taken.addresses[i] or memory.is_freed(tensor)
            ):
                return False
        return True
