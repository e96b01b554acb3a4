"""Cutting a job into chunks for threads to take. The cuts follow from the job's shapes alone."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

from gradtx.backends.table import Job, Strided
from gradtx.core.tensors.storage import BLOCK

#: The elements of a chunk, a multiple of every kernel's lanes.
CHUNK = 1 << 16
#: The fewest rows in a chunk that needs totals of its own, so that those take little memory.
_ROWS = 256


class Chunks(NamedTuple):
    length: int
    #: The places among the ports of the totals that several chunks add to.
    shared: tuple[int, ...]


def chunks_of(job: Job) -> Chunks:
    """With totals along axes, a chunk is whole rows. So most totals are one chunk's alone."""
    if not job.totals or math.prod(job.shape) <= CHUNK:
        return Chunks(CHUNK, job.shared)
    totals = {n: cast(Strided, job.strided[n]).shape for n in job.totals}
    axes = [axis for axis in job.axes or () if job.shape[axis] > 1]

    def summing(axis: int) -> tuple[int, ...]:
        return tuple([n for n, shape in totals.items() if shape[axis] == 1])

    shared = summing(axes[0])
    while axes and summing(axes[0]) == shared:
        del axes[0]
    row = math.prod([job.shape[axis] for axis in axes])
    rows = max(CHUNK // row, _ROWS if shared else 1)
    whole_blocks = BLOCK // math.gcd(row, BLOCK)
    length = row * whole_blocks * -(-rows // whole_blocks)
    return Chunks(length, (*job.shared, *(shared if length < math.prod(job.shape) else ())))
