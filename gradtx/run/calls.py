"""The stages of a step that do not fuse. They run a batch of leaves at a time.

Those that nothing later measures are put off to the end, and each batch is then written as soon
as it is done. So the step's temporaries are those of one batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradtx.core.tensors.form import working
from gradtx.core.trees.leaves import listing
from gradtx.program.layout import Temporary, result_of
from gradtx.program.passes import Pass
from gradtx.program.program import Batch, OnWholeLeaves
from gradtx.run.step import Step
from gradtx.run.tracing import fed_to
from gradtx.step import plan as p
from gradtx.step.whole import apply as whole
from gradtx.step.whole.frame import Frame
from gradtx.step.whole.reduce import reduce

#: Tensors of the state, each with its next value, by their leaf's path or None.
Changes = dict[str | None, list[tuple[Tensor, Tensor]]]


class Unfused:
    """Runs them for one step, and holds their next state until it is written."""

    def __init__(self, step: Step) -> None:
        self._step, self._program = step, step.program
        self._changes: Changes = {}
        self._batches = [batch for batch in step.program.batches if step.leaves_of(batch.last)]
        program, params, state = step.program, step.bound.params, step.state
        read = [*[one.step.on for one in program.unfused], *program.plan.masters.values()]
        stages = dict.fromkeys([on.stage.name for on in read])
        held = {name: program.layout.state.nested(state, name) for name in stages}
        arguments = program.plan, params, held, step.table.scalars, step.inputs, step.known
        self._frame = Frame(*arguments, stacks=True, pure=False)

    def _fed(self, instruction: OnWholeLeaves, feed: Pass) -> Sequence[int]:
        """Work out a stage's input for the leaves of a pass, and put it in the frame."""
        step, streams, on = self._step, self._frame.streams, instruction.step.on
        tensors, place = step.table.tensors, self._program.layout.place
        leaves = step.leaves_of(feed)
        for given in [o for o in on.operands.values() if isinstance(o, p.Given)]:
            streams[given] = {i: tensors[place(Temporary("", given), i)] for i in leaves}
        if on.stage.per_example:  # No pass can run on gradients with an axis of examples.
            raw = {i: tensors[place(p.GRADIENT, i)] for i in leaves}
            wide = {i: None if grad is None else working(grad) for i, grad in raw.items()}
            streams[p.Updates(on.stage.index)] = wide
            return leaves
        step.work(feed)(step.table)
        for operand in dict.fromkeys(fed_to(instruction.step)):
            key = Temporary(on.stage.name, operand)
            streams[operand] = {i: step.take(key, i) for i in leaves}
        return leaves

    def _done(self, instruction: OnWholeLeaves) -> None:
        """After a stage has run on a batch."""
        self._frame.streams.clear()
        stage = instruction.step.on.stage
        if not stage.vouched or stage.tree_rule:
            self._step.check_memory()

    def _each_fed(self, instruction: OnWholeLeaves) -> Iterator[Sequence[int]]:
        for feed in filter(self._step.leaves_of, instruction.feeds.values()):
            yield self._fed(instruction, feed)
            self._done(instruction)

    def _map(self, instruction: OnWholeLeaves, feed: Pass, changes: Changes) -> list[int]:
        """Returns the leaves that have got an update."""
        step = instruction.step
        assert isinstance(step, p.Map)
        updates, changed = whole.apply(self._frame, step, self._fed(instruction, feed))
        self._done(instruction)
        key, fresh = result_of(step), step.extent == "matrices" and step.on.stage.vouched
        for i, update in updates.items():
            self._step.keep(key, i, update, fresh)
        self._note(self._frame.state[step.on.stage.name], changed, changes)
        return list(updates)

    def _note(self, old: Mapping[str, Any], new: Mapping[str, Any], changes: Changes) -> None:
        for key, entry in new.items():
            own = entry if isinstance(entry, dict) else {None: entry}
            for path, value in own.items():
                home = old[key] if path is None else old[key][path]
                if value is not home:
                    shared = self._step.setup.binding.overwrites(value)
                    changes.setdefault(path, []).append((home, value.clone() if shared else value))

    def run(self, instruction: OnWholeLeaves) -> None:
        """One that is not put off. It writes nothing."""
        step = instruction.step
        if self._frame.is_shut(step.on):
            return
        if isinstance(step, p.Map):
            for feed in filter(self._step.leaves_of, instruction.feeds.values()):
                self._map(instruction, feed, self._changes)
            return
        found = reduce(self._frame, step, self._each_fed(instruction))
        for name, (_, parts) in found.items():
            self._step.table.scalars[p.Scalar(step.on.stage.name, name, "part")] = parts

    def _computed(self, batch: Batch) -> Changes:
        changes: Changes = {}
        for instruction, feed in batch.maps:
            if not self._frame.is_shut(instruction.step.on):
                self._step.setup.proven.update(self._map(instruction, feed, changes))
        return changes

    def _drop_results(self, batch: Batch) -> None:
        for instruction, feed in batch.maps:
            assert isinstance(instruction.step, p.Map)
            key = result_of(instruction.step)
            for i in feed.leaves:
                self._step.take(key, i)

    def check_batches(self) -> None:
        """Do, before the first write, all that could find a fault in a later batch.

        The passes are compiled. A user's rule is tried on each leaf that it has not yet had.
        """
        step = self._step
        for n, batch in enumerate(self._batches):
            running = [
                (one, feed) for one, feed in batch.maps if not self._frame.is_shut(one.step.on)
            ]
            for pass_ in [batch.last, *[feed for _, feed in running]]:
                step.work(pass_)
            untried = [
                i
                for one, feed in running
                if n and not one.step.on.stage.vouched
                for i in feed.leaves
                if i not in step.setup.proven and step.grads[i] is not None
            ]
            if untried:
                self._computed(batch)
                self._drop_results(batch)

    def write_batches(self) -> None:
        """Finish the leaves of the stages that were put off."""
        step, paths, batches = self._step, self._program.plan.paths, self._batches
        stepped: list[int] = []
        try:
            for n, batch in enumerate(batches):
                changes, last = self._computed(batch), step.work(batch.last)
                step.mark_written(last.written)
                written = set(last.written)
                stepped += [
                    i for i in batch.last.leaves if i in written or step.grads[i] is not None
                ]
                for path in [paths[i] for i in batch.last.leaves]:
                    _write([*changes.pop(path, ()), *self._changes.pop(path, ())])
                last(step.table)
                # One batch late, or malloc would give back all its pages and fault them in again.
                if n:
                    self._drop_results(batches[n - 1])
        except BaseException as error:
            if not stepped:
                raise
            self._write_tallies(stepped)
            done = (
                "These leaves have been stepped, with their state: "
                f"{listing([paths[i] for i in stepped], len(stepped))}. The others, and the "
                "schedules, are as they were. To step them too, set the gradients of those "
                "named to None and step again"
            )
            if isinstance(error, Exception):
                raise RuntimeError(f"the step failed part way: {error}. {done}") from error
            error.args += (done,)  # An interrupt must stay one.
            raise

    def _write_tallies(self, leaves: Sequence[int]) -> None:
        """Keep the counts of some leaves in step with their slots."""
        scalars, layout = self._step.table.scalars, self._program.layout.state
        for on in self._program.plan.stages.values():
            for held in [held for held in on.held if held.per == "leaf"]:
                key = p.Scalar(on.stage.name, held.name, "next")
                homes = layout.tensors_of(self._step.bound.state, on, held)
                places = [on.places[i] for i in leaves if i in on.places and key in scalars]
                _write([(homes[place], scalars[key][place]) for place in places])

    def write_changes(self) -> None:
        """Write the rest of the state of these stages."""
        for pairs in self._changes.values():
            _write(pairs)


def _write(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for old, new in pairs:
        old.copy_(new)
