"""What a pass has to do for one leaf."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gradtx.backends.table import Job
from gradtx.graph.reductions import Shape
from gradtx.recording.step_graph import AxisSum


class Fresh(NamedTuple):
    """A tensor to make before a pass, laid out like the one at another place."""

    place: int
    like: int
    #: None if it is that of the other tensor. Naming one doubles the time to make a small tensor.
    dtype: torch.dtype | None


class Scratch(NamedTuple):
    """A reduced tensor to make before a pass: flat, in row-major order, and full of `first`."""

    place: int
    size: int
    dtype: torch.dtype
    device: torch.device
    first: float


class Unfinished(NamedTuple):
    """Totals that a pass leaves to be completed, over blocks of rows or over ranks."""

    leaf: int
    place: int
    shape: Shape
    how: AxisSum


class LeafJob(NamedTuple):
    job: Job
    #: Why it does not run on the kernel, if so. It is "" if nothing does.
    obstacle: str | None


class LeafWork(NamedTuple):
    """A pass's work on one leaf. Places are in the step's table."""

    leaf: int
    #: They must run in this order.
    jobs: list[LeafJob]
    fresh: list[Fresh]
    scratch: list[Scratch]
    unfinished: list[Unfinished]
    #: The places that take the tensor at another place, as it is.
    aliases: list[tuple[int, int]]
    #: The parameter and slots that it overwrites.
    written: list[int]
    #: The next slots that it makes, each with the one that it replaces.
    replaced: list[tuple[int, int]]
    #: A gate keeps the leaf from having an update.
    held_back: bool
