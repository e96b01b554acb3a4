"""The table of one step in progress, and what its instructions ask of it."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import ScalarStore, Table
from gradtx.core.tensors.memory import has_memory
from gradtx.program.layout import Temporary
from gradtx.program.passes import Pass, Work
from gradtx.program.program import Program
from gradtx.routing.routes import Recent
from gradtx.run.forecast import Sight
from gradtx.run.gradients import GradientForms, Taken
from gradtx.run.memory import Binding, Bound
from gradtx.run.portions import Portion
from gradtx.step import plan as p


class Setup(NamedTuple):
    """What serves every step whose gradients and groups are alike."""

    program: Program
    binding: Binding
    gradients: GradientForms
    #: The work of each pass, by the flags of its gates.
    work: Recent[Work]
    #: The scalars before any work.
    scalars: ScalarStore
    #: The leaves that users' unfused rules have been seen to take. It grows with the steps.
    proven: set[int]
    portion: Portion | None


class Step:
    """The tensors and scalars of one step. `sight` is what the host knows of a device's."""

    def __init__(
        self,
        setup: Setup,
        bound: Bound,
        grads: Sequence[Tensor | None],
        taken: Taken,
        inputs: Mapping[str, Any],
        sight: Sight | None,
    ) -> None:
        program, binding, _, _, scalars, _, _ = self.setup = setup
        self.program, self.bound, self.grads, self.inputs = program, bound, grads, inputs
        self.sight = sight
        #: The flat state as stages see it, with loans in it.
        self.state = bound.state
        tensors, addresses, _ = self.taken = taken
        if spare := program.layout.temporaries:
            tensors, addresses = tensors + [None] * spare, addresses + array("q", bytes(8 * spare))
        leaves = len(grads)
        tensors = bound.local[:leaves] + tensors + bound.local[leaves:]
        addresses = binding.param_addresses + addresses + binding.state_addresses
        self.table = Table(
            tensors, addresses, scalars.copy(None if sight is None else sight.numbers)
        )

    def check_memory(self) -> None:
        """Call it after users' code, which can do anything: the addresses were read before."""
        binding, gradients, (params, state, _) = (
            self.setup.binding,
            self.setup.gradients,
            self.bound,
        )
        if binding.bind(params, state) is None or not gradients.still_fit(self.grads, self.taken):
            raise RuntimeError(
                "a parameter, gradient or state tensor was moved or resized during the step, by a "
                "schedule, stage or closure; write to it in place, as by copy_()"
            )

    def leaves_of(self, pass_: Pass) -> Sequence[int]:
        """Those of a pass's leaves that are in this portion of the step."""
        portion = self.setup.portion
        return pass_.leaves if portion is None else [i for i in pass_.leaves if i in portion.leaves]

    def flag(self, flag: p.Scalar) -> bytes | None:
        """A flag's elements, if the host has them. To transform it must, even if it has to wait."""
        scalars = self.table.scalars
        numbers: Any = scalars.numbers(flag)
        if numbers is None and self.program.ending == "transform":
            numbers = scalars[flag].reshape(-1).tolist()
        return None if numbers is None else bytes(numbers)

    def known(self, scalar: p.Scalar) -> Sequence[float] | None:
        return self.flag(scalar) if scalar.role == "flag" else self.table.scalars.numbers(scalar)

    def work(self, pass_: Pass) -> Work:
        flags = tuple(map(self.flag, pass_.flags)) if pass_.flags else ()
        leaves = self.setup.gradients.leaves
        return self.setup.work.get((pass_, flags), lambda: pass_.work(leaves, flags))

    def put(self, place: int, tensor: Tensor) -> None:
        self.table.tensors[place] = tensor
        self.table.addresses[place] = tensor.data_ptr() if has_memory(tensor) else 0

    def keep(self, key: Temporary, i: int, tensor: Tensor, fresh: bool = False) -> None:
        """Put a leaf's tensor in the table, for later passes to read.

        A `fresh` one is known to have the leaf's shape, and memory of its own.
        """
        like = self.bound.local[i]
        if not (fresh and has_memory(tensor) and tensor.is_contiguous() and like.is_contiguous()):
            what = f"the update of {self.program.plan.paths[i]!r}"
            tensor = self.setup.binding.conformed(tensor, like, what)
        self.put(self.program.layout.place(key, i), tensor)

    def mark_written(self, places: Sequence[int]) -> None:
        """Autograd cannot see a kernel's writes, and must refuse a stale backward."""
        written, params = list(map(self.table.tensors.__getitem__, places)), self.bound.params
        if self.setup.binding.sharded:
            written += [params[i] for i in places if i < len(params)]
        torch.autograd.graph.increment_version(written)

    def take(self, key: Temporary, i: int) -> Tensor | None:
        place, tensors = self.program.layout.place(key, i), self.table.tensors
        tensor, tensors[place] = tensors[place], None
        return tensor
