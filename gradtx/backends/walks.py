"""How a tensor is stepped through, while a job goes through its elements in order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gradtx.backends.table import Job, Strided


class Axis(NamedTuple):
    length: int
    #: In elements. It is 0 where the tensor is repeated, or takes a sum.
    stride: int


#: The innermost axis first.
Walk = tuple[Axis, ...]


def merged(axes: Iterable[Axis]) -> Walk:
    """The same walk in as few axes as can be, and one at least."""
    found: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        if found and axis.stride == found[-1].length * found[-1].stride:
            found[-1] = Axis(found[-1].length * axis.length, found[-1].stride)
        else:
            found.append(axis)
    return tuple(found) or (Axis(1, 1),)


def walk_of(job: Job, strided: Strided, axes: Iterable[int]) -> Walk:
    """Along some of a job's axes, which are given from the outermost to the innermost."""
    strides = [0 if n == 1 else stride for n, stride in zip(*strided, strict=True)]
    return merged([Axis(job.shape[axis], strides[axis]) for axis in axes][::-1])


def walks_of(job: Job) -> dict[int, Walk]:
    """By the ports' places, those of all totals, and of the tensors that are not simply dense."""
    found = {}
    for n, strided in enumerate(job.strided):
        if strided is not None:
            walk = walk_of(job, strided, job.axes or ())
            if n in job.totals or len(walk) > 1 or walk[0].stride != 1:
                found[n] = walk
    return found
