"""Records what one pass does to the elements of leaves that share their stages."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.form import PATTERN
from gradtx.core.leafwise import as_operand
from gradtx.core.route import Stage
from gradtx.core.storage import OFFSET, ROW, SCALE, decode, dither, encode, lanes
from gradtx.core.view import View, checked_step
from gradtx.engine.layout import FILL, FIRST, GRADIENT, LANES, OUT, PARAM, ROWS, Kind
from gradtx.engine.tape import Tape

EXAMPLE_ROWS = 3


class Goal(NamedTuple):
    """What a pass is for: to `measure` for a stage, to `emit` a stage's input, or to `step`.

    Only a step writes parameters and state. The others redo the stages before theirs, which costs
    less than storing their results, and leaves everything as it was if a later stage raises.
    """

    action: str
    at: int = -1


STEP = Goal("step")


@dataclass(frozen=True)
class Variant:
    """What is known, before a pass, about the leaves that it will run on."""

    #: Flags that hold for none of the leaves, and for all. Any other is read per leaf.
    off: frozenset[sc.Key] = frozenset()
    on: frozenset[sc.Key] = frozenset()
    #: No row has padding.
    whole_rows: bool = False
    #: The one form of a statistic that is wanted, "rows" or "total", if not both.
    wanted: str | None = None


class _Recorder:
    def __init__(self, kind: Kind, variant: Variant, scalars: sc.Scalars) -> None:
        self.kind, self.variant, self.scalars = kind, variant, scalars
        self.tape = Tape()
        self.writes: dict[Any, Tensor] = {}
        self.streams: dict[int, Tensor] = {}
        self.slots: dict[tuple[Stage, str], Tensor] = {}
        self.noise: dict[Stage, Tensor] = {}

    def read(self, key: Any, dtype: torch.dtype, columns: int = ROW) -> Tensor:
        shape = (EXAMPLE_ROWS, columns)
        return self.tape.input(key, lambda: torch.ones(shape, dtype=dtype, device=self.kind.device))

    def scalar(self, key: sc.Key) -> Tensor:
        def example() -> Tensor:
            one = self.scalars[key].new_ones(EXAMPLE_ROWS, 1)
            return as_operand(key[1], one, self.kind.working, self.kind.device)

        return self.tape.input(("scalar", key, self.kind.working), example)

    def stored(self, stage: Stage, name: str) -> Tensor:
        dtype, columns = self.kind.slots[stage.name][name], 1 if name.endswith(SCALE) else ROW
        return self.read(("slot", stage.name, name), dtype, columns)

    def slot(self, stage: Stage, name: str) -> Tensor:
        if (stage, name) not in self.slots:
            slot = self.stored(stage, name)
            if slot.dtype is stage.storage:
                slot = decode(slot, lambda: self.stored(stage, name + SCALE), self.kind.working)
            self.slots[stage, name] = slot
        return self.slots[stage, name]

    def encoded(self, stage: Stage, name: str, value: Tensor) -> dict[str, Tensor]:
        if self.kind.slots[stage.name][name] is not stage.storage:
            return {"": value}
        value = self.unpadded(value) if stage.storage is torch.int8 else value
        return encode(stage.storage, value, self.dither(stage))  # type: ignore[arg-type]

    def unpadded(self, values: Tensor) -> Tensor:
        """The values, with zeros for whatever the padding has become."""
        if self.variant.whole_rows:
            return values
        column = torch.arange(ROW, dtype=torch.int32, device=self.kind.device)
        return torch.where(column < self.read(FILL, torch.int32, 1), values, 0)

    def param(self) -> Tensor:
        return self.read(PARAM, self.kind.dtype).to(self.kind.working)

    @functools.cached_property
    def row(self) -> Tensor:
        """Each row's number in its leaf."""
        rows = self.read(ROWS, torch.int32, 1)
        return rows + self.tape.input(FIRST, lambda: rows.new_zeros(()))

    def position(self) -> Tensor:
        with self.tape.written_by("the engine"):
            return self.row * ROW + torch.arange(ROW, dtype=torch.int32, device=self.kind.device)

    def dither(self, stage: Stage) -> Tensor:
        if stage not in self.noise:
            columns = self.tape.input(LANES, lambda: lanes(self.kind.device))
            self.noise[stage] = dither(self.scalar((stage.name, OFFSET)), self.row, columns)
        return self.noise[stage]

    def view(self, stage: Stage) -> View:
        def lookup(name: str) -> Tensor | None:
            if name in self.kind.slots[stage.name]:
                return self.slot(stage, name)
            if (stage.name, name) in self.scalars:
                return self.scalar((stage.name, name))
            if name == "position" and stage.rule._positional:
                return self.position()
            if name == "dither" and (stage.name, OFFSET) in self.scalars:
                return self.dither(stage)
            if stage.taps.get(name) == PATTERN:
                return self.read(("stream", PATTERN), self.kind.grad_dtype).to(self.kind.working)
            if name in stage.taps:
                return self.streams[stage.taps[name]]
            return self.param() if name == "param" else None

        return View(stage, lookup)

    def gate(self, flag: sc.Key, value: Tensor, otherwise: Any) -> Tensor:
        if flag in self.variant.off:
            return torch.zeros_like(value) + otherwise
        if flag in self.variant.on or flag not in self.scalars:
            return value
        return torch.where(self.scalar(flag), value, otherwise)

    def run_to(self, end: int) -> tuple[Tensor, sc.Key]:
        """The updates that reach the stage at index `end`, valid for the leaves with a flag."""
        update = self.read(GRADIENT, self.kind.grad_dtype).to(self.kind.working)
        flag, reached = ("", sc.ACTIVE), 0
        for stage in [stage for stage in self.kind.stages if stage.index < end]:
            self.streams.update(dict.fromkeys(range(reached, stage.index + 1), update))
            reached = stage.index + 1
            if sc.activity(stage) not in self.variant.off:
                if sc.activity(stage) != flag:
                    update = self.gate(flag, update, 0.0)
                update = self.apply(stage, update)
            flag = sc.outflow(stage)
        self.streams.update(dict.fromkeys(range(reached, end + 1), update))
        return update, flag

    def apply(self, stage: Stage, update: Tensor) -> Tensor:
        if not stage.rule.elementwise:
            return self.read(("stream", stage.index), self.kind.working)
        slots = self.kind.slots[stage.name]
        with self.tape.written_by(f"{stage.name}.apply", elementwise=True):
            result, changed = checked_step(stage, stage.rule.apply(update, self.view(stage)), slots)
        for name, value in changed.items():
            for suffix, part in self.encoded(stage, name, _fitted(stage, value, update)).items():
                old = self.stored(stage, name + suffix)
                part = self.gate(sc.activity(stage), part.to(old.dtype), old)
                if part is not old:
                    self.writes["slot", stage.name, name + suffix] = part
        return _fitted(stage, result, update)

    def step(self) -> Mapping[Any, Tensor]:
        update, flag = self.run_to(self.kind.stages[-1].index + 1 if self.kind.stages else 0)
        if not self.kind.frozen and flag not in self.variant.off:
            self.writes[PARAM] = (self.param() + self.gate(flag, update, 0.0)).to(self.kind.dtype)
        # A result that is itself an input must be read before that input is overwritten.
        return {k: v.clone() if self.tape.shows_input(v) else v for k, v in self.writes.items()}

    def measure(self, index: int) -> Mapping[Any, Tensor]:
        stage = next(stage for stage in self.kind.stages if stage.index == index)
        update, flag = self.run_to(index)
        update = update if sc.activity(stage) == flag else self.gate(flag, update, 0.0)
        with self.tape.written_by(f"{stage.name}.measure", elementwise=True):
            stats = stage.rule.measure(update, self.view(stage))
        results = {}
        for n, stat in enumerate(stats.values()):
            stat.values = self.unpadded(_fitted(stage, stat.values, update))
            terms = stat.terms(self.kind.pairs)
            # Rows are short, and are added up in float64, so a long sum loses nothing.
            rows = (terms.amax(-1) if stat.by_max else terms.sum(-1)).to(torch.float64)
            results["rows", n] = rows
            results["total", n] = rows.amax() if stat.by_max else rows.sum()
        return {k: v for k, v in results.items() if self.variant.wanted in (None, k[0])}

    def emit(self, index: int) -> Mapping[Any, Tensor]:
        update, flag = self.run_to(index)
        return {OUT: self.gate(flag, update, 0.0) if flag[0] else update}


def _fitted(stage: Stage, value: Any, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        raise ValueError(f"{stage.name} returned a value that does not have its leaf's shape")
    return value.to(like.dtype)


def record(kind: Kind, goal: Goal, variant: Variant, scalars: sc.Scalars) -> Tape:
    """The tape of a pass over rows of `ROW` elements. Each output's key says where it goes."""
    recorder = _Recorder(kind, variant, scalars)
    with recorder.tape.recording():
        if goal is STEP:
            outputs = recorder.step()
        else:
            outputs = getattr(recorder, goal.action)(goal.at)
    return recorder.tape.finish(outputs)
