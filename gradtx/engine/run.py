"""One step in progress: a program's instructions, run on a table of tensors."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import ScalarStore, Table
from gradtx.core.form import from_local, pattern_of, working
from gradtx.core.torch_private import copy_each
from gradtx.engine.binding import Binding, Bound
from gradtx.engine.forecast import Sight
from gradtx.engine.gradients import GradientForms, Taken
from gradtx.engine.layout import PATTERN, RESULT, Temporary
from gradtx.engine.memory import has_memory
from gradtx.engine.passes import Pass, Work
from gradtx.engine.program import Exchange, OnWholeLeaves, Program, Stretch
from gradtx.engine.tracing import fed_to
from gradtx.plan import interpreter, plan as p, whole
from gradtx.plan.arguments import trees_for
from gradtx.plan.cache import Recent
from gradtx.plan.frame import Frame
from gradtx.plan.scalars import StageScalars


class Setup(NamedTuple):
    """What serves every step whose gradients and groups are alike."""

    program: Program
    binding: Binding
    gradients: GradientForms
    #: The work of each pass, by the flags of its gates.
    work: Recent[Work]
    #: The scalars before any work.
    scalars: ScalarStore


class Transformed(NamedTuple):
    #: In each parameter's dtype and layout.
    updates: list[Tensor | None]
    #: A gate has kept some leaf from having an update.
    held_back: bool
    #: Writes the next state.
    commit: Callable[[], None]


class Run:
    """On construction it computes all but the last pass, and writes nothing."""

    def __init__(
        self,
        setup: Setup,
        bound: Bound,
        grads: Sequence[Tensor | None],
        taken: Taken,
        inputs: Mapping[str, Any],
        sight: Sight | None,
    ) -> None:
        self._sight = sight
        program, binding, _, _, scalars = self._setup = setup
        self._program, self._bound, self._grads, self._inputs = program, bound, grads, inputs
        tensors, addresses = self._taken = taken
        if spare := program.layout.temporaries:
            tensors, addresses = tensors + [None] * spare, addresses + array("q", bytes(8 * spare))
        leaves = len(grads)
        tensors = bound.local[:leaves] + tensors + bound.local[leaves:]
        addresses = binding.param_addresses + addresses + binding.state_addresses
        scalars = scalars.copy(None if sight is None else sight.numbers)
        self.table = table = Table(tensors, addresses, scalars)
        #: The state's tensors that stages on whole leaves change, each with its next value.
        self._changes: list[tuple[Tensor, Tensor]] = []

        if program.listening or program.patterned:
            self._take_inputs()
        program.load(table)
        for instruction in program.instructions:
            if type(instruction) is Stretch:
                instruction.run(table)
            elif isinstance(instruction, Pass):
                self._work(instruction)(table)
            elif isinstance(instruction, Exchange):
                self._exchange(instruction)
            elif isinstance(instruction, OnWholeLeaves):
                self._on_whole_leaves(instruction)
        self._last = self._work(program.last)

    def _take_inputs(self) -> None:
        program, (params, state, _) = self._program, self._bound
        given = {} if self._sight is None else dict(self._sight.given)
        for on in program.listening if self._sight is None else ():
            name = on.stage.name
            shared = {name: program.layout.state.nested(state, name, per_leaf=False)}
            given |= interpreter.given(program.plan, on, shared, self._inputs)
        for key, value in given.items():
            self.table.scalars.put(key, value)
        for on in program.listening:
            trees = trees_for(program.plan, on.stage, self._inputs, params, self._grads)
            for operand, tree in trees.items():
                for i, tensor in tree.items():
                    self._keep(Temporary("", operand), i, tensor)
        if program.calls_users:
            self._check_memory()
        for i in program.patterned:
            if (grad := self._grads[i]) is not None and grad.is_sparse:
                self._keep(PATTERN, i, working(pattern_of(grad, params[i])))

    def _check_memory(self) -> None:
        """Call it after users' code, which can do anything: the addresses were read before."""
        _, binding, gradients, _, _ = self._setup
        params, state, _ = self._bound
        if binding.bind(params, state) is None or not gradients.still_fit(self._grads, self._taken):
            raise RuntimeError(
                "a parameter, gradient or state tensor was moved or resized during the step, by a "
                "schedule, stage or closure; write to it in place, as by copy_()"
            )

    def _flag(self, flag: p.Scalar) -> bytes | None:
        """A flag's elements, if the host has them. To transform it must, even if it has to wait."""
        scalars = self.table.scalars
        numbers: Any = scalars.numbers(flag)
        if numbers is None and self._program.ending == "transform":
            numbers = scalars[flag].reshape(-1).tolist()
        return None if numbers is None else bytes(numbers)

    def _known(self, scalar: p.Scalar) -> Sequence[float] | None:
        return self._flag(scalar) if scalar.role == "flag" else self.table.scalars.numbers(scalar)

    def _work(self, pass_: Pass) -> Work:
        flags = tuple(map(self._flag, pass_.flags)) if pass_.flags else ()
        leaves = self._setup.gradients.leaves
        return self._setup.work.get((pass_, flags), lambda: pass_.work(leaves, flags))

    def _exchange(self, exchange: Exchange) -> None:
        scalars = StageScalars(self._program.plan, exchange.on, self.table.scalars)
        scalars.total(exchange.stats, self._bound.params)

    def _keep(self, key: Temporary, i: int, tensor: Tensor) -> None:
        """Put a tensor in the table, for later passes to read."""
        what = f"the update of {self._program.plan.paths[i]!r}"
        tensor = self._setup.binding.conformed(tensor, self._bound.local[i], what)
        place = self._program.layout.place(key, i)
        self.table.tensors[place] = tensor
        self.table.addresses[place] = tensor.data_ptr() if has_memory(tensor) else 0

    def _take(self, key: Temporary, i: int) -> Tensor | None:
        place, tensors = self._program.layout.place(key, i), self.table.tensors
        tensor, tensors[place] = tensors[place], None
        return tensor

    def _frame(self, on: p.StagePlan, feed: Pass) -> Frame:
        """The interpreter's view of a stage's state and input."""
        program, table, name = self._program, self.table, on.stage.name
        state = {name: program.layout.state.nested(self._bound.state, name)}
        params = self._bound.params
        frame = Frame(program.plan, params, state, table.scalars, self._inputs, self._known)
        for given in [o for o in on.operands.values() if isinstance(o, p.Given)]:
            places = {i: program.layout.place(Temporary("", given), i) for i in on.places}
            frame.streams[given] = {i: table.tensors[place] for i, place in places.items()}
        if on.stage.per_example:  # No pass can run on gradients with an axis of examples.
            raw = {i: table.tensors[program.layout.place(p.GRADIENT, i)] for i in on.places}
            wide = {i: None if grad is None else working(grad) for i, grad in raw.items()}
            frame.streams[p.Updates(on.stage.index)] = wide
            return frame
        self._work(feed)(table)
        for operand in dict.fromkeys(fed_to(on)):
            frame.streams[operand] = {i: self._take(Temporary(name, operand), i) for i in on.places}
        return frame

    def _on_whole_leaves(self, instruction: OnWholeLeaves) -> None:
        on, scalars = instruction.step.on, self.table.scalars
        name, gate = on.stage.name, on.stage.level
        if gate and (live := self._flag(p.live(gate))) is not None and not any(live):
            return
        frame = self._frame(on, instruction.feed)
        if isinstance(instruction.step, p.Reduce):
            for stat, (_, parts) in whole.reduce(frame, on).items():
                scalars[p.Scalar(name, stat, "part")] = parts
        else:
            updates, changed = whole.apply(frame, on)
            for i, update in updates.items():
                self._keep(Temporary(name, None), i, update)
            self._note_changes(frame.state[name], changed)
        self._check_memory()

    def _note_changes(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        for key, value in new.items():
            if isinstance(value, dict):
                self._note_changes(old[key], value)
            elif value is not old[key]:
                shared = self._setup.binding.overwrites(value)
                self._changes.append((old[key], value.clone() if shared else value))

    def _write_scalars_and_changes(self) -> None:
        self._program.store(self.table)
        for old, new in self._changes:
            old.copy_(new)
        if self._sight is not None:
            self._sight.remember(partial(self._program.layout.state.tensors_of, self._bound.state))

    def write_in_place(self) -> None:
        """Overwrite the parameters and the state."""
        last, params = self._last, self._bound.params
        written = list(map(self.table.tensors.__getitem__, last.written + self._program.stored))
        if self._setup.binding.sharded:
            written += [params[i] for i in last.written if i < len(params)]
        # Autograd cannot see a kernel's writes, and must refuse a stale backward.
        torch.autograd.graph.increment_version(written)
        # The long call goes last: an interrupt during it is raised when all has been written.
        self._write_scalars_and_changes()
        last(self.table)

    def transformed(self) -> Transformed:
        """The updates, and a way to write the state later."""
        last, tensors = self._last, self.table.tensors
        last(self.table)
        updates = [
            None if (update := self._take(RESULT, i)) is None else from_local(update, param)
            for i, param in enumerate(self._bound.params)
        ]

        def commit() -> None:
            self._write_scalars_and_changes()
            homes = last.replaced
            copy_each([tensors[home] for home in homes.values()], [tensors[n] for n in homes])

        return Transformed(updates, last.held_back, commit)
