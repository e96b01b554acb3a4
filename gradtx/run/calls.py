"""A step's opaque calls. They run a batch of leaves at a time.

Those that nothing later measures are put off to the end, and each batch is then written as soon
as it is done. So the step's temporaries are those of one batch.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradtx.core.tensors.form import working
from gradtx.core.trees.leaves import listing
from gradtx.program.passes import Pass
from gradtx.program.program import DirectCall, LeafBatch
from gradtx.recording.temporaries import Temporary, fed_to, result_of
from gradtx.routing.stage import Stage
from gradtx.run.step_table import StepTable
from gradtx.step import plan as p
from gradtx.step.whole.apply import apply
from gradtx.step.whole.frame import Frame
from gradtx.step.whole.measure import measure

#: Places in the flat state, each with its next value, by their leaf or None.
Changes = dict[int | None, list[tuple[int, Tensor]]]


class StatisticsChanged(ValueError):
    """An opaque call takes other statistics than when the step was traced."""


class CallHistory:
    """What earlier steps on one model have shown."""

    def __init__(self) -> None:
        #: The leaves that opaque calls have been seen to take.
        self.proven: set[int] = set()
        #: Whether a method has run under vmap, on leaves of one kind.
        self.stacks: dict[Hashable, bool] = {}


class DirectCalls:
    """Makes them for one step, and holds their next state until it is written."""

    def __init__(self, step: StepTable, history: CallHistory) -> None:
        program = self._program = step.program
        self._step, self._history, self._leaves_of = step, history, step.selection.leaves_of
        self._changes: Changes = {}
        self._batches = [batch for batch in program.batches if self._leaves_of(batch.last)]
        self._index = {path: i for i, path in enumerate(program.plan.paths)}
        read = [*[one.call.on for one in program.calls], *program.plan.masters.values()]
        stages = dict.fromkeys([on.stage.name for on in read])
        self._frame = Frame(
            program.plan,
            step.bound.params,
            {name: program.layout.state.nested(step.state, name) for name in stages},
            step,
            program.graph.arrays,
            step.arguments.inputs,
            step.numbers,
            history.stacks,
            pure=program.ending == "update",
        )

    def _fed(self, direct: DirectCall, feed: Pass) -> Sequence[int]:
        """Work out a call's input for the leaves of a pass, and put it in the frame."""
        step, streams, on = self._step, self._frame.streams, direct.call.on
        tensors, place = step.table.tensors, self._program.layout.place
        leaves = self._leaves_of(feed)
        for key in on.tensors.values():
            if isinstance(key, p.TreeInput):
                streams[key] = {i: tensors[place(Temporary("", key), i)] for i in leaves}
        if on.stage.per_example:  # No pass can run on gradients with an axis of examples.
            raw = {i: tensors[place(p.GRADIENT, i)] for i in leaves}
            wide = {i: None if grad is None else working(grad) for i, grad in raw.items()}
            streams[p.Updates(on.stage.index)] = wide
            return leaves
        step.work(feed)(step.table)
        for key in fed_to(direct.call):
            streams[key] = {i: step.take(Temporary(on.stage.name, key), i) for i in leaves}
        return leaves

    def _done(self, direct: DirectCall) -> None:
        """After a method has run on a batch."""
        self._frame.streams.clear()
        stage = direct.call.on.stage
        if stage.tree_rule or not stage.is_built_in:
            self._step.check_memory()

    def _each_fed(self, direct: DirectCall) -> Iterator[Sequence[int]]:
        for feed in filter(self._leaves_of, direct.feeds.values()):
            yield self._fed(direct, feed)
            self._done(direct)

    def _apply(self, direct: DirectCall, feed: Pass, changes: Changes) -> list[int]:
        """Returns the leaves that have got an update."""
        call, stage = direct.call, direct.call.on.stage
        updates, changed = apply(self._frame, call, self._fed(direct, feed))
        self._done(direct)
        if not stage.vouched and not call.on_matrices:
            self._frame.check_use(call.on)
        for i, update in updates.items():
            self._step.keep(result_of(call), i, update, fresh=call.on_matrices and stage.vouched)
        self._note(stage, changed, changes)
        return list(updates)

    def _note(self, stage: Stage, new: Mapping[str, Any], changes: Changes) -> None:
        step, layout = self._step, self._program.layout.state
        for key, entry in new.items():
            own = (
                {self._index[k]: t for k, t in entry.items()}
                if type(entry) is dict
                else {None: entry}
            )
            for i, value in own.items():
                place = layout.place_of(stage.name, key, i)
                if value is not step.state[place]:
                    value = value.clone() if step.memory.overwrites(value) else value
                    changes.setdefault(i, []).append((place, value))

    def run(self, direct: DirectCall) -> None:
        """One that is not put off. It writes nothing."""
        call = direct.call
        if self._frame.is_shut(call.on):
            return
        if not call.measures:
            for feed in filter(self._leaves_of, direct.feeds.values()):
                self._apply(direct, feed, self._changes)
            return
        parts = dict(zip(direct.opaque.statistics, direct.parts, strict=True))
        for name, (stat, found) in measure(self._frame, call, self._each_fed(direct)).items():
            expected = direct.opaque.statistics.get(name)
            if type(stat) is not type(expected) or vars(stat) != vars(expected):
                raise StatisticsChanged(
                    f"{call!r} returns {name!r}, which it did not in that form for leaves of ones; "
                    "let the statistics that it takes not depend on the leaves' values"
                )
            self._step.table.scalars[parts[name]] = found

    def _computed(self, batch: LeafBatch) -> Changes:
        changes: Changes = {}
        for direct, feed in batch.calls:
            if not self._frame.is_shut(direct.call.on):
                self._history.proven.update(self._apply(direct, feed, changes))
        return changes

    def _drop_results(self, batch: LeafBatch) -> None:
        for direct, feed in batch.calls:
            for i in feed.leaves:
                self._step.take(result_of(direct.call), i)

    def _try(self, batch: LeafBatch) -> None:
        self._computed(batch)
        self._drop_results(batch)

    def check_batches(self) -> None:
        """Do, before the first write, all that could find a fault in a later batch.

        The passes are compiled. A user's rule is tried on each leaf that it has not yet had.
        """
        step, present = self._step, self._step.taken.present
        for n, batch in enumerate(self._batches):
            running = [pair for pair in batch.calls if not self._frame.is_shut(pair[0].call.on)]
            for pass_ in [batch.last, *[feed for _, feed in running]]:
                step.work(pass_)
            users = [feed for direct, feed in running if not direct.call.on.stage.vouched]
            leaves = {i for feed in users for i in feed.leaves if present[i]}
            if n > 0 and not leaves <= self._history.proven:
                self._try(batch)

    def has_tried(self, stage: Stage) -> bool:
        """Let a stage's `apply` have all its leaves now. Whether any has a gradient."""
        for batch in self._batches:
            self._try(batch)
        return bool(self._frame.applied.get(stage.name)) or stage.tree_rule is not None

    def changes(self) -> list[tuple[int, Tensor]]:
        return [change for own in self._changes.values() for change in own]

    def _write(self, changes: Sequence[tuple[int, Tensor]]) -> None:
        for place, value in changes:
            self._step.state[place].copy_(value)

    def write_batches(self) -> None:
        """Finish the leaves of the calls that were put off."""
        step, paths, batches = self._step, self._program.plan.paths, self._batches
        stepped: list[int] = []
        try:
            for n, batch in enumerate(batches):
                changes, last = self._computed(batch), step.work(batch.last)
                step.mark_written(last.written)
                written = set(last.written)
                stepped += [i for i in batch.last.leaves if i in written or step.taken.present[i]]
                for i in batch.last.leaves:
                    self._write([*changes.pop(i, ()), *self._changes.pop(i, ())])
                last(step.table)
                # One batch late, or malloc would give back all its pages and fault them in again.
                if n > 0:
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
        step, layout = self._step, self._program.layout.state
        for name, on in self._program.plan.stages.items():
            for tally in on.stage.tallies:
                key, own = p.Scalar(name, tally, "next"), [i for i in leaves if i in on.places]
                if key in step:
                    values = step[key]
                    self._write(
                        [(layout.place_of(name, tally, i), values[on.places[i]]) for i in own]
                    )

    def write_changes(self) -> None:
        """Write the rest of the state of these stages."""
        self._write(self.changes())
