"""The executor: one step of a program, whether it is in place, pure, for `wrap` or in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, empty_like

from gradtx.core.tensors.form import from_local, pattern_of, to_local, working, working_dtype
from gradtx.core.torch_private import copy_each
from gradtx.graph.nodes import Value
from gradtx.program.program import DirectCall, Measuring, ScalarWork
from gradtx.recording.temporaries import PATTERN, POSITIONS, RESULT, Temporary
from gradtx.run.calls import CallHistory, DirectCalls
from gradtx.run.sparse import Touched
from gradtx.run.step_table import StepTable
from gradtx.run.totals import complete
from gradtx.run.work import Bucket
from gradtx.step import plan as p
from gradtx.step.alarms import Alarms
from gradtx.step.whole.scales import LocalSlot, SharedScales, written_back

#: The leaves' tensors for each input that is a tree.
Trees = Mapping[p.TreeInput, Mapping[int, Tensor]]
#: What a bucket hands on: the scalars of the state, and the parts of the statistics so far.
HandedOn = Mapping[Value, Tensor]


class Transformed(NamedTuple):
    #: In each parameter's dtype and layout; or sparse, for a leaf that has gone by rows.
    updates: list[Tensor | None]
    #: A gate has kept some leaf from having an update.
    held_back: bool
    #: Writes the next state.
    commit: Callable[[], None]


class Run:
    """On construction it computes all but the last pass and its batches, and writes nothing.

    Then call `write_in_place`, `transformed` or `results`, as the program's ending says.
    """

    def __init__(
        self,
        step: StepTable,
        trees: Trees,
        shared_scales: Sequence[SharedScales],
        history: CallHistory,
        alarms: Alarms,
        bucket: Bucket | None,
        earlier: HandedOn,
    ) -> None:
        self.step, self._bucket, self.handed_on = step, bucket, dict(earlier)
        self._alarms, self._ends_step = alarms, bucket is None or bucket.is_last
        program, table = self._program, self._table = step.program, step.table
        #: For each place that has only some rows of a tensor: which, and the tensor.
        self._cut: dict[int, tuple[Touched, Tensor]] = {}
        if trees or program.patterned:
            self._take_trees(trees)
        if step.taken.rows:
            self._cut_to_rows()
        self._local_slots = self._take_local_slots(shared_scales) if shared_scales else []
        self._start_scalars()
        self.calls = calls = DirectCalls(step, history) if program.calls else None
        for task in program.tasks:
            if isinstance(task, ScalarWork):
                task.run(table)
            elif isinstance(task, Measuring):
                work = step.work(task.pass_)
                work(table)
                if work.unfinished:
                    complete(work.unfinished, table.tensors, step.bound.params)
            elif isinstance(task, DirectCall):
                assert calls is not None
                calls.run(task)
            else:
                values = step.on_device(task.reads[0])
                table.scalars[task.results[0]] = task.op.collective(values, step.bound.params)
            if bucket is not None and isinstance(task, (Measuring, DirectCall)):
                self._add_earlier_parts(task.parts)
        self._last = step.work(program.last)
        if calls is not None:
            calls.check_batches()
        if program.ending == "step":
            self._compile_last_scalars()

    def _compile_last_scalars(self) -> None:
        """The work that is left goes with the store, unless a pass would come between the two."""
        scalars = self._table.scalars
        if self._program.batches or not self._ends_step:
            scalars.flush()
        if self._ends_step:
            scalars.compile_store()

    def _start_scalars(self) -> None:
        """Give each home its inputs and state, and let the host do its work."""
        step, host, earlier = self.step, self._program.host, self.handed_on
        for home, table in step.homes:
            scalars = table.scalars
            for key, value in step.arguments.given.items():
                if key in home.inputs:
                    scalars.put(home.inputs[key], value)
            if host is not None and home is not host.home:
                for sent in host.sent:
                    scalars.put(sent, scalars.numbers(sent))  # type: ignore[arg-type]
            if earlier and home.held and home.held[0][0] in earlier:
                for held, _ in home.held:
                    scalars.put(held, earlier[held])
            else:
                home.load(table)
            if host is not None and home is host.home:
                host.work.run(table)
        if self._bucket is not None:
            for home, table in step.homes:
                earlier.update({held: table.scalars[held] for held, _ in home.held})

    def _add_earlier_parts(self, parts: Sequence[Value]) -> None:
        """Each leaf is in one bucket, and has zeros in the others."""
        for part in parts:
            total = self._table.scalars[part] + self.handed_on.get(part, 0)
            self._table.scalars[part] = self.handed_on[part] = total

    def _take_trees(self, trees: Trees) -> None:
        step, program = self.step, self._program
        params, grads = step.bound.params, step.arguments.grads
        for key, tree in trees.items():
            for i, tensor in tree.items():
                step.keep(Temporary("", key), i, tensor)
        for i in program.patterned:
            if i in step.taken.rows:
                pattern = step.taken.rows[i].pattern(working_dtype(params[i].dtype))
                step.put(program.layout.place(PATTERN, i), pattern)
            elif (grad := grads[i]) is not None and grad.is_sparse:
                step.keep(PATTERN, i, working(pattern_of(grad, params[i])))

    def _cut_to_rows(self) -> None:
        step, layout, tensors = self.step, self._program.layout, self._table.tensors
        for i, touched in step.taken.rows.items():
            for place in layout.places_of(i):
                self._cut[place] = touched, tensors[place]
                step.put(place, touched.gathered(place, tensors[place]))
            if i in self._program.positioned:
                step.put(layout.place(POSITIONS, i), touched.positions())

    def _take_local_slots(self, shared: Sequence[SharedScales]) -> list[LocalSlot]:
        step, plan, layout = self.step, self._program.plan, self._program.layout
        state, slots = list(step.state), []
        for one in shared:
            is_stepped = self._bucket is None or one.leaf in self._bucket.leaves
            if is_stepped and one.slot.stage in plan.stages:
                stored = [state[layout.state.place(s, one.leaf)] for s in (one.slot, one.scales)]
                slots.append(LocalSlot(plan, one, *stored))
                state[layout.state.place(one.replaced, one.leaf)] = slots[-1].tensor
                step.put(layout.place(one.replaced, one.leaf), to_local(slots[-1].tensor))
        step.state = state
        return slots

    def _write_local_slots(self) -> None:
        state, place = self.step.bound.state, self._program.layout.state.place
        for slot, i, values in written_back(self._program.plan, self._local_slots, self.step):
            to_local(state[place(slot, i)]).copy_(values)

    def _write_rows(self, places: Iterable[int]) -> None:
        for place in self._cut.keys() & places:
            touched, whole = self._cut[place]
            touched.scatter(self._table.tensors[place], whole)
        for touched in self.step.taken.rows.values():
            touched.give_back()

    def _write_scalars_and_changes(self) -> None:
        if self.calls is not None:
            self.calls.write_changes()
        if self._ends_step:
            self.step.mark_written(self._program.stored)
            for home, table in self.step.homes:
                home.store(table)

    def write_in_place(self) -> None:
        """Overwrite the parameters and the state."""
        last = self._last
        if self.calls is not None:
            self.calls.write_batches()
        self.step.mark_written(last.written)
        # The long call goes last: an interrupt during it is raised when all has been written.
        self._write_scalars_and_changes()
        last(self._table)
        if self._cut:
            self._write_rows(last.written)
        if self._local_slots:
            self._write_local_slots()
        if self._alarms.stages and self._ends_step:
            self._check_alarms(self.step.state)

    def _check_alarms(self, state: Sequence[Tensor]) -> None:
        self._alarms.check(partial(self._program.layout.state.nested, state, per_leaf=False))

    def transformed(self) -> Transformed:
        """The updates, and a way to write the state later."""
        step, last, tensors = self.step, self._last, self._table.tensors
        last(self._table)
        self._table.scalars.flush()  # So `commit` compiles nothing.
        updates: list[Tensor | None] = []
        for i, param in enumerate(step.bound.params):
            update = step.take(RESULT, i)
            if update is not None and i in step.taken.rows:
                updates.append(step.taken.rows[i].as_sparse(update, param))
            else:
                updates.append(None if update is None else from_local(update, param))

        def commit() -> None:
            self._write_scalars_and_changes()
            homes = [home for _, home in last.replaced]
            copy_each([tensors[home] for home in homes], [tensors[new] for new, _ in last.replaced])
            self._write_rows(homes)
            self._write_local_slots()
            self._check_alarms(step.state)

        return Transformed(updates, last.held_back, commit)

    def results(self) -> tuple[list[Tensor | None], list[Tensor]]:
        """The updates and the next flat state. Nothing that the step was given changes."""
        program, (tensors, addresses, _) = self._program, self._table
        self._last(self._table)
        for made, replaced in self._last.replaced:
            new, old = tensors[made], tensors[replaced]
            tensors[replaced] = new if new.ndim == old.ndim else new.reshape(old.shape)
        leaves = program.layout.leaves
        if self.calls is not None:
            for place, tensor in self.calls.changes():
                tensors[leaves + place] = tensor
        for home, table in self.step.homes:
            for value, places in home.changed:
                old = tensors[places[0]]
                if program.differentiable:
                    new = table.scalars[value].clone()  # It may be a constant, or the caller's.
                    parts = new.unbind() if new.ndim > old.ndim else [new]
                elif len(places) > 1:  # Views of one tensor take half as long to make.
                    parts = old.new_empty(len(places), *old.shape).unbind()
                else:
                    parts = [empty_like(old)]
                for place, part in zip(places, parts, strict=True):
                    tensors[place] = part
                    addresses[place] = 0 if program.differentiable else part.data_ptr()
            if not program.differentiable:
                home.store(table)
        end = leaves + program.layout.state.size
        if self._alarms.stages:
            self._check_alarms(tensors[leaves:end])
        return tensors[end + leaves : end + 2 * leaves], tensors[leaves:end]
