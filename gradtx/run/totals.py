"""Completing the totals along axes that a pass has taken: over blocks of rows, and over ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from gradtx.core.rules.maths import Norm, Sum
from gradtx.core.tensors.shards import mesh_dims_of
from gradtx.program.leaf_work import Unfinished
from gradtx.step.whole.axes import AxisPart, completed


def complete(
    unfinished: Sequence[Unfinished], tensors: Sequence[Tensor], params: Sequence[Tensor]
) -> None:
    """`tensors` are the step's table."""
    parts = []
    for leaf, place, shape, how in unfinished:
        totals = tensors[place].view(shape)
        as_it_is = Norm(totals, math.inf) if how.by_max else Sum(totals)
        parts.append(AxisPart(as_it_is, how.span, totals, mesh_dims_of(params[leaf])))
    for part, whole in zip(parts, completed(parts), strict=True):
        part.values.copy_(whole.local)
