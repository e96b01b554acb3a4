"""Noticing a selector that goes by name on leaves that have only positions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from gradtx.core.trees.leaves import Leaves


class _Unreadable:
    """In place of a path, it makes a function raise unless that ignores the path."""

    def _refuse(self, *_: object) -> Any:
        raise TypeError

    __eq__ = __hash__ = __str__ = _refuse


def reads_path(function: Callable[[Any, Tensor], object], leaf: Tensor) -> bool:
    """Whether a `(path, leaf)` function looks at the path, when it is asked about this leaf."""
    return _answer(function, _Unreadable(), leaf) is _Unreadable


def note_nameless(selector: object, leaves: Leaves, paths: Iterable[str]) -> None:
    """Note a selector that goes by name, if one of the leaves that it chooses among has none."""
    if nameless := [path for path in paths if path in leaves.nameless]:
        path = nameless[0]
        leaves.wanting_names.append(f"{selector!r} goes by name, but parameter {path} has none")


def refuse_nameless(noted: Sequence[str]) -> None:
    if noted:
        raise ValueError(
            f"{noted[0]}; pass the model or its named_parameters(), in every group, or add "
            "names=model"
        )


def note_if_by_name(
    function: Callable[[Any, Tensor], object],
    leaves: Leaves,
    members: list[int],
    *,
    shown: object = None,
    valueless: bool = False,
) -> None:
    """Note a `(path, leaf)` function that reads the path, yet answers alike for every position."""
    for i in [i for i in members if leaves.paths[i] in leaves.nameless]:
        leaf = leaves.forms[i].example() if valueless else leaves.tensors[i]
        if reads_path(function, leaf):
            own = function(leaves.paths[i], leaf)
            positions = map(str, range(len(leaves) + 1))
            if all(_answer(function, position, leaf) == own for position in positions):
                note_nameless(shown or function, leaves, [leaves.paths[i]])
            return


def _answer(function: Callable[[Any, Tensor], object], path: object, leaf: Tensor) -> object:
    try:
        return function(path, leaf)
    except Exception:
        return _Unreadable
