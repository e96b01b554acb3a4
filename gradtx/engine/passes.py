"""Passes over the leaves: which program each piece runs, with which arguments."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.leafwise import Stream, as_operand
from gradtx.core.maths import Sum
from gradtx.core.route import Route, Stage
from gradtx.core.state import State
from gradtx.core.storage import ROW, lanes
from gradtx.core.torch_private import copy_each
from gradtx.engine import fused, unfused
from gradtx.engine.holders import Holder, Piece, Pool, holders_of
from gradtx.engine.layout import LANES, OUT, OWNER, PARAM, Kind
from gradtx.engine.program import STEP, Goal, Variant, record


@dataclass
class Step:
    """What one step knows so far."""

    scalars: sc.Scalars
    streams: dict[Any, Stream]
    present: Sequence[bool]
    included: set[int] | None
    #: Equal for steps with the same `present` and `included`.
    pattern: Any
    steady: set[sc.Key]


@dataclass
class Program:
    keys: list[Any]
    run: Callable[[list[Any]], Any]
    writes: set[Any]
    #: The stream that an emitting pass would only copy, if so.
    echoes: Any = None


class Job:
    """One holder's part of a pass, with every argument that lasts from step to step in place."""

    def __init__(self, holder: Holder, flowing: list[int]) -> None:
        self.holder = holder
        #: The positions in the holder of the leaves that have an update where the pass ends.
        self.flowing = flowing
        self.calls: list[tuple[Program, list[Any], list[tuple[int, Any]], list[Any]]] = []
        self.streams: dict[Any, list[int]] = {}
        self.load: tuple[list[Tensor], list[Tensor]] = [], []
        self.gather: tuple[list[Tensor], Tensor] | None = None
        self.store: tuple[list[Tensor], list[Tensor]] = [], []

    def run(self, streams: Mapping[Any, Stream], out: Tensor | None = None) -> None:
        holder = self.holder
        rows = {key: holder.split(key, streams[key], have) for key, have in self.streams.items()}
        if out is not None:
            rows[OUT] = [piece.cut(out) for piece in holder.pieces]
        if self.gather is not None:
            torch.cat(self.gather[0], out=self.gather[1])
        elif self.load[0]:
            copy_each(*self.load)
        for n, (program, lasting, changing, lookups) in enumerate(self.calls):
            arguments = lasting.copy()
            for position, key in changing:
                arguments[position] = rows[key][n]
            for column, owner, per_row in lookups:
                torch.index_select(column, 0, owner, out=per_row)
            program.run(arguments)
        if self.store[0]:
            copy_each(*self.store)


class Passes:
    """The laid-out leaves of one model, and the programs that run on them."""

    def __init__(
        self, route: Route, stages: list[Stage], kinds: list[Kind], state: State, fuse: bool
    ) -> None:
        self.leaves, self.fuse, self.pool = route.leaves, fuse, Pool()
        self.gates = [stage.name for stage in stages if stage.opens]
        self.holders = [
            h for k in kinds for h in holders_of(k, self.leaves, state, fuse, self.pool)
        ]
        #: Set when a pass has moved some state.
        self.moved = False
        self._programs: dict[Any, Program | None] = {}
        self._jobs: dict[Any, tuple[list[Job], list[Any]]] = {}
        self._columns: dict[Any, list[Any]] = {}
        self._cells: dict[Any, Tensor] = {}
        self._number_cells()

    def _number_cells(self) -> None:
        counts: list[int] = []
        order = [-1] * len(self.leaves)
        cell = 0
        for holder in self.holders:
            for piece in holder.pieces:
                piece.cell = cell
                cell += piece.rows if piece.leaf is None else 1
            for i, count in zip(holder.members, holder.cells, strict=True):
                order[i] = len(counts)
                counts.append(count)
        # A last, empty segment serves the leaves that are not laid out.
        offsets = list(itertools.accumulate([*counts, 0], initial=0))
        order = [len(counts) if n < 0 else n for n in order]
        self._cell_count = cell + 1
        self._offsets = torch.tensor(offsets, dtype=torch.int64, device=self.leaves.device)
        self._order = torch.tensor(order, dtype=torch.int64, device=self.leaves.device)

    def _cells_of(self, goal: Goal, n: int, device: torch.device) -> Tensor:
        if (goal, n, device) not in self._cells:
            zeros = torch.zeros(self._cell_count, dtype=torch.float64, device=device)
            self._cells[goal, n, device] = zeros
        return self._cells[goal, n, device]

    def _known_flags(self, scalars: sc.Scalars) -> tuple[Any, ...]:
        """The gates' flags so far, where reading them does not mean waiting for a device."""
        if not self.gates or self.leaves.device.type != "cpu":
            return ()
        known: list[Any] = []
        for gate in [gate for gate in self.gates if (gate, sc.LIVE) in scalars]:
            live = bool(scalars[gate, sc.LIVE])
            known.append(((gate, sc.LIVE), live))
            if not (live and self.fuse):
                known.append(((gate, sc.ACTIVE), live and tuple(scalars[gate, sc.ACTIVE].tolist())))
        return tuple(known)

    def _variant(self, holder: Holder, piece: Piece, flags: dict[sc.Key, Any]) -> Variant:
        if self.fuse:  # One kernel serves every case, but a shut gate saves too much to pass up.
            return Variant(off=frozenset(key for key, flag in flags.items() if flag is False))
        seen = {
            key: {flag} if isinstance(flag, bool) else {flag[i] for i in holder.members}
            for key, flag in flags.items()
        }
        off = frozenset(key for key, values in seen.items() if values == {False})
        on = frozenset(key for key, values in seen.items() if values == {True})
        return Variant(off, on, not piece.padded, "rows" if piece.leaf is None else "total")

    def _program(self, kind: Kind, goal: Goal, variant: Variant, scalars: sc.Scalars) -> Any:
        if (kind, goal, variant) not in self._programs:
            tape = record(kind, goal, variant, scalars)
            program = None
            if OUT in tape.outputs and not tape.calls:
                program = Program([], list.clear, set(), echoes=next(iter(tape.inputs)))
            elif tape.outputs:
                keys, run = (fused if self.fuse else unfused).build(tape, kind.device)
                program = Program(keys, run, set(tape.outputs))
            self._programs[kind, goal, variant] = program
        return self._programs[kind, goal, variant]

    def _argument(
        self,
        goal: Goal,
        kind: Kind,
        piece: Piece,
        key: Any,
        scalars: sc.Scalars,
        lookups: list[Any],
    ) -> Any:
        if key in piece.tensors or key[0] == "stream" or key == OUT:
            return piece.tensors.get(key)
        if key == LANES:
            return piece.tensors.setdefault(key, lanes(kind.device))
        if key[0] == "scratch":
            return self.pool.get(key, (piece.rows, ROW), 0, dtype=key[1], device=kind.device)
        if key[0] != "scalar":
            cells = self._cells_of(goal, key[1], kind.device)
            if key[0] == "rows" and piece.leaf is None:
                return cells[piece.cell : piece.cell + piece.rows]
            if key[0] == "total" and piece.leaf is not None:
                return cells[piece.cell]
            unread = self.pool.get(key, (piece.rows,), 0, dtype=torch.float64, device=kind.device)
            return unread if key[0] == "rows" else unread[0]
        column = self._column(key, kind.device, scalars)[0]
        if self.fuse:
            return column
        if piece.leaf is not None or scalars[key[1]].ndim == 0:
            return column[piece.leaf or 0]
        per_row = self.pool.get(key, (piece.rows,), 0, dtype=column.dtype, device=kind.device)
        lookups.append((column, piece.tensors[OWNER], per_row))
        return per_row[:, None]

    def _column(self, key: Any, device: torch.device, scalars: sc.Scalars) -> list[Any]:
        """A scalar as programs read it: [vector over the leaves, its key, its last source]."""
        if (key, device) not in self._columns:
            like = as_operand(key[1][1], scalars[key[1]], key[2], device)
            self._columns[key, device] = [like.new_empty(len(self.leaves)), key[1], None]
        return self._columns[key, device]

    def _job(
        self, holder: Holder, goal: Goal, flags: dict[sc.Key, Any], scalars: sc.Scalars
    ) -> Job:
        kind = holder.kind
        present = [n for n, i in enumerate(holder.members) if flags["", sc.ACTIVE][i]]

        def flowing(index: int) -> list[int]:
            fills = any(stage.fills and stage.index < index for stage in kind.stages)
            return list(range(len(holder.members))) if fills else present

        job = Job(holder, flowing(sys.maxsize if goal is STEP else goal.at))
        for piece in holder.pieces if job.flowing else ():
            variant = self._variant(holder, piece, flags)
            if self.fuse and goal is STEP:  # Compile at the first step what an open gate will need.
                self._program(kind, goal, Variant(), scalars)
            program = self._program(kind, goal, variant, scalars)
            if program is None:
                break
            for key in holder.blank & program.writes:
                holder.blank.remove(key)
                holder.adopt(key)
                self.moved, self._jobs = True, {}
            lookups: list[Any] = []
            lasting = [self._argument(goal, kind, piece, k, scalars, lookups) for k in program.keys]
            changing = [(n, key) for n, key in enumerate(program.keys) if lasting[n] is None]
            job.calls.append((program, lasting, changing, lookups))
            job.streams.update({key: flowing(key[1] + 1) for _, key in changing if key != OUT})
        if job.calls and PARAM in job.calls[0][0].keys:
            moving = {holder.members[n] for n in job.flowing}
            staged = [pair for i, *pair in holder.staged if i in moving]
            job.load = [copy for copy, _ in staged], [param for _, param in staged]
            job.gather = holder.gather
            if PARAM in job.calls[0][0].writes:
                job.store = job.load[1], job.load[0]
        return job

    def _plan(self, goal: Goal, stage: Stage | None, known: Any, step: Step) -> Any:
        flags = {("", sc.ACTIVE): step.present, **dict(known)}
        jobs = [
            self._job(holder, goal, flags, step.scalars)
            for holder in self.holders
            if stage is None or stage in holder.kind.stages
            if step.included is None or not step.included.isdisjoint(holder.members)
        ]
        jobs = [job for job in jobs if job.calls or goal.action == "emit"]
        used = {
            (key, job.holder.kind.device): None
            for job in jobs
            for program, *_ in job.calls[:1] + job.calls[-1:]
            for key in program.keys
            if key[0] == "scalar"
        }
        return jobs, [self._columns[key] for key in used]

    def jobs(self, goal: Goal, stage: Stage | None, step: Step) -> list[Job]:
        """The jobs of a pass, compiled and with their scalars filled in. Nothing is written yet."""
        known = self._known_flags(step.scalars)
        situation = (goal, stage, step.pattern, known)
        if situation not in self._jobs:
            planned = self._plan(goal, stage, known, step)
            self._jobs = {**(self._jobs if len(self._jobs) < 64 else {}), situation: planned}
        jobs, columns = self._jobs[situation]
        targets, sources = [], []
        for column in columns:
            source = step.scalars[column[1]]
            if source is not column[2]:
                targets.append(column[0])
                sources.append(source)
                column[2] = source if column[1] in step.steady else None
        copy_each(targets, sources)
        return jobs

    def forget_scalars(self) -> None:
        """Plan again: a scalar that was the same for all leaves may no longer be."""
        self._jobs = {}

    def is_shut(self, stage: Stage, scalars: sc.Scalars) -> bool:
        """Whether a gate is known to keep this stage from stepping."""
        return ((stage.level, sc.LIVE), False) in self._known_flags(scalars)

    def measure(self, stage: Stage, stats: Mapping[str, Sum], step: Step) -> None:
        """Put each leaf's part of a stage's statistics among the scalars."""
        goal, device = Goal("measure", stage.index), self.leaves.device
        # Cells that a pass leaves out keep old values, but those leaves are not active.
        if stats and not self.is_shut(stage, step.scalars):
            # Backwards, so that the next pass starts on what is still in cache.
            for job in reversed(self.jobs(goal, stage, step)):
                job.run(step.streams)
        for n, (name, stat) in enumerate(stats.items()):
            cells = self._cells_of(goal, n, device)
            for (_, _, other), more in [c for c in self._cells.items() if c[0][:2] == (goal, n)]:
                cells = cells if other == device else cells + more.to(device)
            reduce = "max" if stat.by_max else "sum"
            parts = torch.segment_reduce(
                cells, reduce, offsets=self._offsets, unsafe=True, initial=0
            )
            step.scalars[stage.name, sc.part(name)] = parts.index_select(0, self._order)

    def emit(self, stage: Stage, index: int, step: Step) -> Stream:
        """For the leaves of `stage`, their updates at the stage with this index."""
        stream: Stream = [None] * len(self.leaves)
        for job in self.jobs(Goal("emit", index), stage, step):
            holder = job.holder
            echoed = job.calls[0][0].echoes if job.calls else None
            if echoed is not None:
                parts: Sequence[Any] = [step.streams[echoed][i] for i in holder.members]
            else:
                out = holder.new_rows(holder.kind.working, zeroed=not job.calls)
                job.run(step.streams, out)
                parts = holder.unsplit(out)
            for n in job.flowing:
                stream[holder.members[n]] = parts[n]
        return stream
