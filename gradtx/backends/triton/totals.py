"""Totals along axes on a GPU, with no atomic addition, so that they are the same in every run.

A program takes a *tile* of totals, and goes through a slice of their terms. If there are several
slices, each has partial totals of its own, which a second launch adds up in order.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

import torch

from gradtx.backends.table import Job, Strided, dense_strides
from gradtx.backends.triton.source import LANES, Source, pointer
from gradtx.backends.triton.vectors import F64, TritonVectors
from gradtx.backends.triton.workspace import ADDRESSES
from gradtx.backends.vectors import Vector
from gradtx.backends.walks import Walk, walk_of
from gradtx.graph.nodes import Graph, Port

#: The turns that a program takes through its slice.
TURNS = 64
#: Those of the second launch.
THREADS = 256


class Tile(NamedTuple):
    """How the lanes are shared out. Neighbouring lanes should read neighbouring memory."""

    totals: int
    #: Neighbours belong to different totals, as in the sums of columns.
    across: bool

    @property
    def terms(self) -> int:
        return LANES // self.totals


class Summing(NamedTuple):
    """A job whose outputs are all totals along the same axes."""

    tile: Tile
    totals: int
    terms: int
    #: From a total's number and a term's, to the two parts of an element's index in the job.
    by_total: Walk
    by_term: Walk
    #: From a total's number to its place in memory.
    to_memory: Walk

    @property
    def tiles(self) -> int:
        return -(-self.totals // self.tile.totals)

    @property
    def slices(self) -> int:
        return -(-self.terms // (TURNS * self.tile.terms))


def summing_of(job: Job) -> Summing:
    own = cast(Strided, job.strided[-1])
    axes = [axis for axis in job.axes or () if job.shape[axis] > 1]
    kept = [axis for axis in axes if own.shape[axis] > 1]
    summed = [axis for axis in axes if own.shape[axis] == 1]
    totals, terms = math.prod(own.shape), math.prod([job.shape[axis] for axis in summed])
    if kept and kept[-1] == axes[-1]:
        tile = Tile(64, across=True)
    else:
        tile = Tile(1 if terms >= LANES else 32 if terms > 8 else 512, across=False)
    index = Strided(job.shape, dense_strides(job.shape, job.axes))
    walks = walk_of(job, index, kept), walk_of(job, index, summed), walk_of(job, own, kept)
    return Summing(tile, totals, terms, *walks)


@functools.lru_cache(maxsize=256)
def _sliced(graph: Graph, outputs: tuple[Port, ...]) -> Graph:
    return graph.sliced(outputs)


def by_axes(job: Job) -> list[Job]:
    """One job for each set of axes that it takes totals along, and one for its other outputs."""
    if not job.totals:
        return [job]
    ports, outputs, jobs = job.graph.ports, dict[object, list[Port]](), []
    for n, port in enumerate(job.graph.outputs, len(job.graph.inputs)):
        outputs.setdefault(job.strided[n] if n in job.totals else None, []).append(port)
    for own in outputs.values():
        graph = _sliced(job.graph, tuple(own))
        old = [ports.index(port) for port in graph.ports]
        places, strided = [job.places[n] for n in old], [job.strided[n] for n in old]
        totals = {k: job.totals[n] for k, n in enumerate(old) if n in job.totals}
        jobs.append(Job(graph, job.shape, job.axes, tuple(places), tuple(strided), False, totals))
    return jobs


class Slices(NamedTuple):
    """What one program of the second launch adds up."""

    #: Where the partial totals of its first slice start; and the totals' place in the inbox.
    partials: int
    place: int
    by_max: int
    slices: int
    totals: int
    #: The first of the totals that it takes.
    first: int


@functools.cache
def source_of_second_launch() -> str:
    text = Source("table", "inbox", "partials")
    v, let = TritonVectors(text), text.let
    row = let(f"table + {len(Slices._fields)} * tl.program_id(0).to(tl.int64)")
    start, place, by_max, slices, totals, first = [
        let(f"tl.load({row} + {n})") for n in range(len(Slices._fields))
    ]
    at = let(f"{first} + tl.arange(0, {LANES})")
    mask, parts = let(f"{at} < {totals}"), let(f"{pointer('partials.to(tl.int64)', F64)} + {start}")
    total = v.read(f"{parts} + {at}", F64, mask)
    flag = v.cast(Vector(by_max, torch.int64), torch.bool)
    with text.loop(slices, 1, "1") as (turn, _):
        term = v.read(f"{parts} + {turn} * {totals} + {at}", F64, mask)
        text.do(f"{total.name} = {v.select(flag, v.maximum(total, term), v.add(total, term)).name}")
    v.write(f"{pointer(f'tl.load(inbox + {ADDRESSES} + {place})', F64)} + {at}", total, mask)
    return str(text)
