"""The direct way, a batch of leaves at a time, so that no stage's results are all held at once.

As in a program's passes, each statistic redoes the stages before it. The next state is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.tensors.form import pattern_of, working
from gradtx.core.tensors.resharding import dense_gradient
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.direct import DirectStep
from gradtx.step.whole.batches import batches_of
from gradtx.step.whole.frame import WholeLeaf


class Output(NamedTuple):
    """What a stage has made for one leaf."""

    update: Tensor
    #: The tensors of its next state, by name.
    state: Mapping[str, Tensor]
    #: The update that it was given, if it keeps masters.
    entered: Tensor | None = None


#: Hears of each stage's output for a leaf. The stage is None for the gradient.
Watcher = Callable[[Stage | None, WholeLeaf, Output], None]


class StepByBatches(DirectStep):
    """`run` does the scalar work, and `watch` then goes through the leaves."""

    def take_gradients(self, grads: Sequence[Tensor | None]) -> None:
        self.updates = list(grads)  # They stay as they came.
        self._done: list[p.StagePlan] = []
        #: The outputs of the stages that take whole trees, which are worked out once.
        self._of_trees: dict[str, dict[int, Output]] = {}

    def show_updates(self, on: p.StagePlan) -> None:
        """`_feed` does that."""

    def _outputs(self, on: p.StagePlan, members: Sequence[int]) -> dict[int, Output]:
        """A stage's, for leaves that it has been fed."""
        stage, streams = on.stage, self.frame.streams
        entering = streams[p.Updates(stage.index)]
        updates = {i: entering[i] for i in members}
        state: dict[str, Any] = {}
        for call in on.applies:
            streams[p.APPLIED] = updates
            results, changed = self.applied(call, members, entering)
            updates, state = updates | results, state | changed
        per_leaf = {name: entry for name, entry in state.items() if isinstance(entry, dict)}
        outputs = {}
        for i, update in updates.items():
            path = self.plan.paths[i]
            own = {name: entry[path] for name, entry in per_leaf.items() if path in entry}
            if update is not None:
                outputs[i] = Output(update, own, entering[i] if stage.keeps_master else None)
        return outputs

    def _feed(self, on: p.StagePlan, updates: Mapping[int, Tensor | None]) -> None:
        """Make these the updates that enter a stage, and drop those that no stage reads again."""
        streams, index = self.frame.streams, on.stage.index
        for key in [key for key in streams if isinstance(key, p.Updates)]:
            if key.before not in self.taps:
                del streams[key]
        for before in [index, *[tap for tap in self.taps if tap <= index]]:
            streams.setdefault(p.Updates(before), updates)

    def _walk(self, batch: Sequence[int], watcher: Watcher | None) -> dict[int, Tensor | None]:
        """Take some leaves through the stages so far. Returns their updates."""
        frame, updates = self.frame, dict[int, Tensor | None].fromkeys(batch)
        for key in [key for key in frame.streams if isinstance(key, p.Updates)]:
            del frame.streams[key]
        given = {i: grad for i in batch if (grad := self.updates[i]) is not None}
        if self.reads_pattern:
            patterns = {i: pattern_of(grad, frame.params[i]) for i, grad in given.items()}
            frame.streams[p.PATTERN] = updates | patterns
        for i, grad in given.items():
            updates[i] = first = working(dense_gradient(grad, frame.params[i]))
            if watcher is not None:
                watcher(None, WholeLeaf(frame, i), Output(first, {}))
        for on in self._done:
            self._feed(on, updates)
            members = [i for i in batch if i in on.places]
            if on.stage.tree_rule:
                whole = self._of_trees[on.stage.name]
                outputs = {i: whole[i] for i in members if i in whole}
            else:
                outputs = self._outputs(on, members) if members else {}
            updates = updates | {i: output.update for i, output in outputs.items()}
            if watcher is not None:
                for i in list(outputs):
                    watcher(on.stage, WholeLeaf(frame, i), outputs.pop(i))
        return updates

    def batches(self, on: p.StagePlan) -> Iterator[Sequence[int]]:
        for batch in batches_of(self.plan, on.stage.members):
            self._feed(on, self._walk(batch, None))
            yield batch

    def apply(self, call: p.MethodCall) -> None:
        on, streams = call.on, self.frame.streams
        if not on.stage.tree_rule:
            return
        fed: dict[p.LeafTensor, dict[int, Tensor | None]] = {}
        for batch in self.batches(on):
            for key in [key for key in streams if isinstance(key, p.Updates) or key == p.PATTERN]:
                fed.setdefault(key, {}).update({i: streams[key][i] for i in batch})
        streams.update(fed)
        self._of_trees[on.stage.name] = self._outputs(on, on.stage.members) if fed else {}

    def leave(self, on: p.StagePlan) -> None:
        self._done.append(on)

    def watch(self, watcher: Watcher) -> Iterator[tuple[WholeLeaf, Tensor]]:
        """Show each stage's outputs to `watcher`. Yields each leaf that is stepped, and by what."""
        leaves = {i for on in self._done for i in on.places}
        for batch in batches_of(self.plan, sorted(leaves)):
            for i, update in self._walk(batch, watcher).items():
                if update is not None and i not in self.plan.frozen:
                    yield WholeLeaf(self.frame, i), update
