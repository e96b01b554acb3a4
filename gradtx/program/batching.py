"""Arranges the opaque calls into batches of leaves, and puts off those that can wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtx.program.passes import Pass
from gradtx.program.program import DirectCall, LeafBatch, Measuring, Task
from gradtx.step import plan as p
from gradtx.step.whole.batches import batches_of


class Arranged(NamedTuple):
    """See `Program`."""

    tasks: list[Task]
    batches: list[LeafBatch]
    last: Pass
    calls: list[DirectCall]


def _with_feeds(direct: DirectCall, batches: Sequence[Sequence[int]]) -> DirectCall:
    if direct.call.on.stage.tree_rule:
        return direct._replace(feeds={0: direct.feed})
    feeds = {n: direct.feed.restricted(leaves) for n, leaves in enumerate(batches)}
    return direct._replace(feeds={n: feed for n, feed in feeds.items() if feed.leaves})


def _can_wait(tasks: Sequence[Task]) -> set[int]:
    """The places of the calls whose results only the last pass and other such calls read."""
    waiting, read = set(), set[int]()
    for n, task in reversed(list(enumerate(tasks))):
        if isinstance(task, DirectCall):
            by_leaf = not (task.call.measures or task.call.on.stage.tree_rule)
            if by_leaf and read.isdisjoint(task.feed.leaves):
                waiting.add(n)
            else:
                read.update(task.feed.leaves)
        elif isinstance(task, Measuring):
            read.update(task.pass_.leaves)
    return waiting


def in_batches(plan: p.Plan, tasks: Sequence[Task], last: Pass) -> Arranged:
    stages = [task.call.on for task in tasks if isinstance(task, DirectCall)]
    parts = batches_of(
        plan, sorted({i for on in stages if not on.stage.tree_rule for i in on.places})
    )
    every = [_with_feeds(task, parts) if isinstance(task, DirectCall) else task for task in tasks]
    calls = {n: task for n, task in enumerate(every) if isinstance(task, DirectCall)}
    waiting = sorted(_can_wait(every)) if last.goal == "step" else []
    batches = []
    for n, leaves in enumerate(parts):
        if own := [(calls[k], calls[k].feeds[n]) for k in waiting if n in calls[k].feeds]:
            batches.append(LeafBatch(own, last.restricted(leaves)))
    batched = {i for batch in batches for i in batch.last.leaves}
    return Arranged(
        [task for n, task in enumerate(every) if n not in waiting],
        batches,
        last.restricted([i for i in last.leaves if i not in batched]),
        list(calls.values()),
    )
