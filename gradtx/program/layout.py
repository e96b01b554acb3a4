"""Where each tensor of a step is in its table: parameters, gradients, temporaries, then state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.schema import State, expected
from gradtx.step.plan import (
    APPLIED,
    GRADIENT,
    PARAM,
    POSITION,
    STORED,
    Held,
    Map,
    Operand,
    Slot,
    StagePlan,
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
                    self.slots[i] += [] if column.is_scalar else [place]
                self.size += len(column.places)

    def column(self, stage: str, key: str) -> Column:
        return self._of_stage[stage][key]

    def keys_of(self, stage: str) -> list[str]:
        return list(self._of_stage[stage])

    def place(self, slot: Slot, leaf: int) -> int:
        return self._places[slot.stage, slot.name, leaf]

    def tensors_of(self, tensors: Sequence[T], on: StagePlan, held: Held) -> Sequence[T]:
        """Those of a flat state, or of its places, that keep a scalar."""
        columns = self._of_stage[on.stage.name]
        if held.per == "leaf" and held.keys:
            return tensors[columns[held.name].start : columns[held.name].places.stop]
        return [tensors[columns[key].start] for key in held.keys]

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


class Temporary(NamedTuple):
    """Refers to a tensor that a step makes for a leaf."""

    #: The stage that runs on whole leaves and takes or gives it; or "".
    stage: str
    #: What it holds, or replaces if that is a slot. None is the update that results.
    of: Operand | None


#: The update that a chain ends with, where that is not added to the parameter.
RESULT = Temporary("", None)
PATTERN = Temporary("", STORED)
#: For a leaf that goes by rows, where their elements are in the whole.
POSITIONS = Temporary("", POSITION)


def result_of(step: Map) -> Temporary:
    """Where the updates of a map that does not fuse go. Those of matrices replace their input."""
    return Temporary(step.on.stage.name, APPLIED if step.extent == "matrices" else None)


class TableLayout:
    def __init__(self, leaves: int, state: StateLayout) -> None:
        self.leaves, self.state = leaves, state
        self.temporaries = 0
        self._places: dict[tuple[Temporary, int], int] = {}

    @property
    def state_start(self) -> int:
        """It is final once all temporaries are added."""
        return 2 * self.leaves + self.temporaries

    def add(self, key: Temporary, leaves: Iterable[int]) -> None:
        for i in leaves:
            self._places.setdefault((key, i), self.state_start)
            self.temporaries = len(self._places)

    def places_of(self, leaf: int) -> list[int]:
        """Those of a leaf's parameter and slots."""
        return [leaf, *[self.state_start + place for place in self.state.slots[leaf]]]

    def place(self, key: object, leaf: int) -> int:
        if isinstance(key, Temporary):
            return self._places[key, leaf]
        if isinstance(key, Slot):
            return self.state_start + self.state.place(key, leaf)
        assert key in (PARAM, GRADIENT)
        return leaf if key == PARAM else self.leaves + leaf
