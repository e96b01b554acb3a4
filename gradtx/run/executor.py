"""One step in progress: a program's instructions, run on a table of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradtx.core.tensors.form import from_local, pattern_of, to_local, working, working_dtype
from gradtx.core.torch_private import copy_each
from gradtx.program.layout import PATTERN, POSITIONS, RESULT, Temporary
from gradtx.program.passes import Pass
from gradtx.program.program import Exchange, OnWholeLeaves, Stretch
from gradtx.run.calls import Unfused
from gradtx.run.portions import Parts
from gradtx.run.sparse import Touched
from gradtx.run.step import Step
from gradtx.step import direct as interpreter
from gradtx.step.arguments import trees_for
from gradtx.step.plan import Map, Reduce
from gradtx.step.scalars import StageScalars
from gradtx.step.whole.scales import Loan, repaid


class Transformed(NamedTuple):
    #: In each parameter's dtype and layout; or sparse, for a leaf that has gone by rows.
    updates: list[Tensor | None]
    #: A gate has kept some leaf from having an update.
    held_back: bool
    #: Writes the next state.
    commit: Callable[[], None]


class Run:
    """On construction it computes all but the last pass and its batches, and writes nothing."""

    def __init__(self, step: Step, earlier: Parts) -> None:
        self._step, self._sight = step, step.sight
        program, table = self._program, self.table = step.program, step.table
        #: For each place that has only some rows of a tensor: which, and the tensor.
        self._cut: dict[int, tuple[Touched, Tensor]] = {}
        #: In a portion, the leaves' parts of the statistics so far.
        self.parts = earlier
        if program.listening or program.patterned:
            self._take_inputs()
        if step.taken.rows:
            self._cut_to_rows()
        self._loans = self._take_loans() if step.setup.binding.debts else []
        program.load(table)
        self._unfused = unfused = Unfused(step) if program.unfused else None
        for instruction in program.instructions:
            if type(instruction) is Stretch:
                instruction.run(table)
            elif isinstance(instruction, Pass):
                step.work(instruction)(table)
            elif isinstance(instruction, Exchange):
                scalars = StageScalars(program.plan, instruction.on, table.scalars)
                scalars.total(instruction.stats, step.bound.params)
            elif unfused is not None and not isinstance(instruction, Stretch):
                unfused.run(instruction)
            if step.setup.portion is not None and isinstance(instruction, (Pass, OnWholeLeaves)):
                self._add_earlier_parts(instruction.step)
        self._last = step.work(program.last)
        if unfused is not None:
            unfused.check_batches()

    def _add_earlier_parts(self, step: Reduce | Map | None) -> None:
        """Each leaf is in one portion, and has zeros in the others."""
        if isinstance(step, Reduce):
            scalars, keys = self.table.scalars, self._program.parts
            own = keys.get((step.on.stage.name, step.method), ())
            found = {key: scalars[key] + self.parts.get(key, 0) for key in own}
            scalars.update(found)
            self.parts = {**self.parts, **found}

    def _take_inputs(self) -> None:
        step, program = self._step, self._program
        params, state, _ = step.bound
        given = {} if self._sight is None else dict(self._sight.given)
        for on in program.listening if self._sight is None else ():
            name = on.stage.name
            shared = {name: program.layout.state.nested(state, name, per_leaf=False)}
            given |= interpreter.given(program.plan, on, shared, step.inputs)
        for key, value in given.items():
            self.table.scalars.put(key, value)
        for on in program.listening:
            trees = trees_for(program.plan, on.stage, step.inputs, params, step.grads)
            for operand, tree in trees.items():
                for i, tensor in tree.items():
                    step.keep(Temporary("", operand), i, tensor)
        if program.calls_users:
            step.check_memory()
        for i in program.patterned:
            if i in step.taken.rows:
                pattern = step.taken.rows[i].pattern(working_dtype(params[i].dtype))
                step.put(program.layout.place(PATTERN, i), pattern)
            elif (grad := step.grads[i]) is not None and grad.is_sparse:
                step.keep(PATTERN, i, working(pattern_of(grad, params[i])))

    def _cut_to_rows(self) -> None:
        step, layout = self._step, self._program.layout
        for i, touched in step.taken.rows.items():
            for place in layout.places_of(i):
                self._cut[place] = touched, self.table.tensors[place]
                step.put(place, touched.gathered(place, self.table.tensors[place]))
            if i in self._program.positioned:
                step.put(layout.place(POSITIONS, i), touched.positions())

    def _take_loans(self) -> list[Loan]:
        step, plan, layout = self._step, self._program.plan, self._program.layout
        state, loans = list(step.state), []
        for debt in [debt for debt in step.setup.binding.debts if debt.slot.stage in plan.stages]:
            stored = [state[layout.state.place(s, debt.leaf)] for s in (debt.slot, debt.scales)]
            loans.append(Loan(plan, debt, *stored))
            state[layout.state.place(debt.lent, debt.leaf)] = loans[-1].tensor
            step.put(layout.place(debt.lent, debt.leaf), to_local(loans[-1].tensor))
        step.state = state
        return loans

    def _repay(self) -> None:
        state, place = self._step.bound.state, self._program.layout.state.place
        for slot, i, values in repaid(self._program.plan, self._loans, self.table.scalars):
            to_local(state[place(slot, i)]).copy_(values)

    def _write_rows(self, places: Iterable[int]) -> None:
        for place in self._cut.keys() & places:
            touched, whole = self._cut[place]
            touched.scatter(self.table.tensors[place], whole)
        for touched in self._step.taken.rows.values():
            touched.give_back()

    def _write_scalars_and_changes(self) -> None:
        if self._unfused is not None:
            self._unfused.write_changes()
        portion = self._step.setup.portion
        if portion is not None and not portion.is_last:
            return
        self._step.mark_written(self._program.stored)
        self._program.store(self.table)
        if self._sight is not None:
            state = self._step.bound.state
            self._sight.remember(partial(self._program.layout.state.tensors_of, state))

    def write_in_place(self) -> None:
        """Overwrite the parameters and the state."""
        last = self._last
        if self._unfused is not None:
            self._unfused.write_batches()
        self._step.mark_written(last.written)
        # The long call goes last: an interrupt during it is raised when all has been written.
        self._write_scalars_and_changes()
        last(self.table)
        if self._cut:
            self._write_rows(last.written)
        if self._loans:
            self._repay()

    def transformed(self) -> Transformed:
        """The updates, and a way to write the state later."""
        step, last, tensors = self._step, self._last, self.table.tensors
        last(self.table)
        updates: list[Tensor | None] = []
        for i, param in enumerate(step.bound.params):
            update = step.take(RESULT, i)
            if update is not None and i in step.taken.rows:
                updates.append(step.taken.rows[i].as_sparse(update, param))
            else:
                updates.append(None if update is None else from_local(update, param))

        def commit() -> None:
            self._write_scalars_and_changes()
            homes = last.replaced
            copy_each([tensors[home] for home in homes.values()], [tensors[n] for n in homes])
            self._write_rows(homes.values())
            self._repay()

        return Transformed(updates, last.held_back, commit)
