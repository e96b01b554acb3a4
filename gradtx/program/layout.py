"""Where each tensor of a step is in its table: parameters, state, gradients, then temporaries."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradtx.backends.table import Strided
from gradtx.recording.temporaries import Temporary
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.schema import State, expected
from gradtx.step.plan import (
    GRADIENT,
    PARAM,
    LeafTensor,
    Slot,
    StagePlan,
    StoredScalar,
)

T = TypeVar("T")


class Column(NamedTuple):
    """One entry of a stage's state: a tensor, or one for each of some leaves."""

    stage: Stage
    key: str
    paths: tuple[str, ...] | None
    leaves: tuple[int, ...]
    start: int

    @property
    def places(self) -> range:
        return range(self.start, self.start + (1 if self.paths is None else len(self.paths)))

    @property
    def is_scalar(self) -> bool:
        return self.stage.is_scalar(self.key, per_leaf=self.paths is not None)


class StateLayout:
    """A state as a flat list of tensors, column by column."""

    def __init__(self, paths: Sequence[str], entries: Mapping[Stage, Mapping[str, Any]]) -> None:
        index = {path: i for i, path in enumerate(paths)}
        self.columns: list[Column] = []
        self.size = 0
        self._of_stage: dict[str, dict[str, Column]] = {stage.name: {} for stage in entries}
        self._places: dict[tuple[str, str, int], int] = {}
        #: The places of each leaf's slots.
        self.slots: list[list[int]] = [[] for _ in paths]
        for stage, held in entries.items():
            for key, entry in held.items():
                own = tuple(entry) if isinstance(entry, dict) else None
                leaves = tuple([index[path] for path in own or ()])
                column = Column(stage, key, own, leaves, self.size)
                self.columns.append(column)
                self._of_stage[stage.name][key] = column
                for place, i in enumerate(leaves, self.size):
                    self._places[stage.name, key, i] = place
                    if not column.is_scalar:
                        self.slots[i].append(place)
                self.size += len(column.places)

    def column(self, stage: str, key: str) -> Column:
        return self._of_stage[stage][key]

    def place(self, slot: Slot, leaf: int) -> int:
        return self._places[slot.stage, slot.name, leaf]

    def place_of(self, stage: str, key: str, leaf: int | None) -> int:
        """That of one leaf's entry, or with None of an entry that belongs to no leaf."""
        return self._of_stage[stage][key].start if leaf is None else self._places[stage, key, leaf]

    def key_at(self, place: int) -> tuple[Column, int]:
        """The column that has a place, and how far into it that is."""
        column = self.columns[bisect_right(self.columns, place, key=attrgetter("start")) - 1]
        return column, place - column.start

    def put(self, state: State, place: int, tensor: Tensor) -> None:
        """Replace the tensor that a nested state has at a place."""
        column, n = self.key_at(place)
        if column.paths is None:
            state[column.stage.name][column.key] = tensor
        else:
            state[column.stage.name][column.key][column.paths[n]] = tensor

    def tensors_of(self, tensors: Sequence[T], on: StagePlan, stored: StoredScalar) -> Sequence[T]:
        """Those of a flat state, or of its places, that keep a scalar."""
        columns = self._of_stage[on.stage.name]
        if stored.per == "leaf" and stored.keys:
            return tensors[columns[stored.name].start : columns[stored.name].places.stop]
        return [tensors[columns[key].start] for key in stored.keys]

    def flatten(self, state: State) -> list[Tensor]:
        """Raises `KeyError` or `TypeError` if the state lacks a tensor."""
        tensors: list[Tensor] = []
        for stage, key, paths, _, _ in self.columns:
            entry = state[stage.name][key]
            if paths is None:
                tensors.append(entry)
            else:
                tensors += map(entry.__getitem__, paths)
        return tensors

    def nested(
        self, tensors: Sequence[Tensor], stage: str, per_leaf: bool = True
    ) -> dict[str, Any]:
        """One stage's state; without `per_leaf`, only the part that belongs to no leaf."""
        held: dict[str, Any] = {}
        for key, column in self._of_stage[stage].items():
            if column.paths is None:
                held[key] = tensors[column.start]
            elif per_leaf:
                own = tensors[column.start : column.places.stop]
                held[key] = dict(zip(column.paths, own, strict=True))
        return held


def state_layout(route: Route, stages: Sequence[Stage], state: State) -> StateLayout:
    """The layout of a checked state. Only a stage that takes whole trees can hold surprises."""
    own = {s: state.get(s.name, {}) for s in stages if s.tree_rule}
    keys = [
        (k, tuple(e) if isinstance(e, dict) else None)
        for held in own.values()
        for k, e in held.items()
    ]

    def make() -> StateLayout:
        entries = {stage: {**expected(route, stage), **own.get(stage, {})} for stage in stages}
        return StateLayout(route.leaves.paths, entries)

    return route.derived(("layout", tuple(stages), tuple(map(len, own.values())), *keys), make)


class TableLayout:
    def __init__(self, leaves: int, state: StateLayout) -> None:
        self.leaves, self.state = leaves, state
        self._places: dict[tuple[Temporary, int], int] = {}

    @property
    def temporaries(self) -> int:
        return len(self._places)

    def add(self, key: Temporary, leaves: Iterable[int]) -> None:
        for i in leaves:
            self._places.setdefault((key, i), 2 * self.leaves + self.state.size + self.temporaries)

    def has(self, key: Temporary, leaf: int) -> bool:
        return (key, leaf) in self._places

    def places_of(self, leaf: int) -> list[int]:
        """Those of a leaf's parameter and slots."""
        return [leaf, *[self.leaves + place for place in self.state.slots[leaf]]]

    def places_of_scalar(self, on: StagePlan, stored: StoredScalar) -> Sequence[int]:
        return self.state.tensors_of(range(self.leaves, self.leaves + self.state.size), on, stored)

    def place(self, key: object, leaf: int) -> int:
        if isinstance(key, Temporary):
            return self._places[key, leaf]
        if isinstance(key, Slot):
            return self.leaves + self.state.place(key, leaf)
        assert key in (PARAM, GRADIENT)
        return leaf if key == PARAM else self.leaves + self.state.size + leaf


class LeafLayout(NamedTuple):
    """All that a pass needs to know of how one leaf's tensors lie in memory."""

    leaf: int
    #: The shape of this rank's part.
    shape: tuple[int, ...]
    #: Its axes, from the outermost in memory to the innermost.
    axes: tuple[int, ...]
    #: The slots whose elements are all one number in memory.
    repeated: tuple[Slot, ...] = ()
    #: The tensors that a kernel cannot walk, each with the reason.
    obstacles: tuple[tuple[LeafTensor, str], ...] = ()
    #: Those that it can, but that have another shape or other strides than the parameter.
    unlike: tuple[tuple[LeafTensor, Strided], ...] = ()
    #: The real dtype of its gradient, if it has one; and whether that was sparse.
    gradient: torch.dtype | None = None
    sparse: bool = False
    #: The table has only the rows that the gradient has, so `shape` is that of the room for them.
    by_rows: bool = False
