"""What a group shows where its leaves have different values. Loggers need a number there."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from typing_extensions import Self

from gradtx.adapter.groups.chain import STRUCTURE
from gradtx.adapter.names import Group


class _ShownFloat(float):
    """To a step it means what None does: each leaf keeps the chain's value."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        # ZeRO on one rank saves the live groups, and a plain number would come back for all leaves.
        return OrderedDict, ()  # A blank, which `torch.load(weights_only=True)` will build.


class _ShownTuple(tuple[float, ...]):
    __copy__: Any = _ShownFloat.__copy__
    __deepcopy__: Any = _ShownFloat.__deepcopy__
    __reduce_ex__: Any = _ShownFloat.__reduce_ex__


STAND_INS = frozenset({_ShownFloat, _ShownTuple, OrderedDict})


def stand_in_for(value: Any) -> Any:
    return _ShownTuple(value) if isinstance(value, tuple) else _ShownFloat(value)


def is_shown(value: Any) -> bool:
    return isinstance(value, (_ShownFloat, _ShownTuple))


def as_shown(stand_in: Any) -> Any:
    """The plain number or tuple that it shows."""
    return tuple(stand_in) if isinstance(stand_in, tuple) else float(stand_in)


def without_stand_ins(group: Group) -> Group:
    """A copy of a group, with None wherever each leaf keeps the chain's value."""
    return {
        key: None if is_stand_in(value) and key not in STRUCTURE else value
        for key, value in group.items()
    }


def is_stand_in(value: Any) -> bool:
    return type(value) in STAND_INS and not (isinstance(value, dict) and value)
