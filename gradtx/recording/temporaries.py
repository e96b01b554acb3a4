"""The tensors that a step makes for a leaf, between its passes."""

from __future__ import annotations

from typing import NamedTuple

from gradtx.graph.nodes import Value
from gradtx.step import plan as p


class Totals(NamedTuple):
    """Refers to the sums or maxima that a method takes along some axes."""

    method: str
    #: The statistic's name, or the number of a `reduce` node's result.
    name: str | int


class Temporary(NamedTuple):
    """Refers to a tensor that a step makes for a leaf."""

    #: The stage that takes or gives it; or "".
    stage: str
    #: What it holds, or replaces if that is a slot. None is the update that results.
    of: p.LeafTensor | Totals | Value | None


#: The update that a chain ends with, where that is not added to the parameter.
RESULT = Temporary("", None)
PATTERN = Temporary("", p.PATTERN)
#: For a leaf that goes by rows, where their elements are in the whole.
POSITIONS = Temporary("", p.POSITION)


def fed_to(call: p.MethodCall) -> list[p.LeafTensor]:
    """The updates that an opaque call reads: its own input, and those of earlier stages."""
    if call.on_matrices:
        return [p.APPLIED]
    taps = [
        key for key in call.on.tensors.values() if isinstance(key, p.Updates) or key == p.PATTERN
    ]
    return list(dict.fromkeys([p.Updates(call.on.stage.index), *taps]))


def result_of(call: p.MethodCall) -> Temporary:
    """Where the updates of an opaque call go. Those of matrices replace their input."""
    return Temporary(call.on.stage.name, p.APPLIED if call.on_matrices else None)
