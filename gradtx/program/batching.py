"""Arranges the stages that do not fuse into batches, and puts off those that can wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtx.program.passes import Pass
from gradtx.program.program import Batch, Instruction, OnWholeLeaves
from gradtx.step import plan as p
from gradtx.step.whole.batches import batches_of


class Arranged(NamedTuple):
    """See `Program`."""

    instructions: list[Instruction]
    batches: list[Batch]
    last: Pass
    unfused: list[OnWholeLeaves]


def _with_feeds(whole: OnWholeLeaves, batches: Sequence[Sequence[int]]) -> OnWholeLeaves:
    if whole.step.extent == "tree":
        return whole._replace(feeds={0: whole.feed})
    feeds = {n: whole.feed.restricted(leaves) for n, leaves in enumerate(batches)}
    return whole._replace(feeds={n: feed for n, feed in feeds.items() if feed.leaves})


def _can_wait(instructions: Sequence[Instruction]) -> set[int]:
    """The places of the maps whose results only the last pass and other such maps read."""
    waiting, read = set(), set[int]()
    for n, one in reversed(list(enumerate(instructions))):
        if isinstance(one, OnWholeLeaves):
            by_leaf = isinstance(one.step, p.Map) and one.step.extent != "tree"
            if by_leaf and read.isdisjoint(one.feed.leaves):
                waiting.add(n)
            else:
                read.update(one.feed.leaves)
        elif isinstance(one, Pass):
            read.update(one.leaves)
    return waiting


def in_batches(plan: p.Plan, instructions: Sequence[Instruction], last: Pass) -> Arranged:
    steps = [one.step for one in instructions if isinstance(one, OnWholeLeaves)]
    members = {i for step in steps if step.extent != "tree" for i in step.on.places}
    parts = batches_of(plan, sorted(members))
    every = [_with_feeds(x, parts) if isinstance(x, OnWholeLeaves) else x for x in instructions]
    unfused = {n: one for n, one in enumerate(every) if isinstance(one, OnWholeLeaves)}
    waiting = sorted(_can_wait(every)) if last.goal == "step" else []
    batches = []
    for n, leaves in enumerate(parts):
        maps = [(unfused[k], unfused[k].feeds[n]) for k in waiting if n in unfused[k].feeds]
        batches += [Batch(maps, last.restricted(leaves))] if maps else []
    batched = {i for batch in batches for i in batch.last.leaves}
    return Arranged(
        [one for n, one in enumerate(every) if n not in waiting],
        batches,
        last.restricted([i for i in last.leaves if i not in batched]),
        list(unfused.values()),
    )
