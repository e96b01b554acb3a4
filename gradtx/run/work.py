"""A program's passes, made ready for the leaves that have gradients at a step."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, chain, compress, repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, empty_like

from gradtx.backends.table import Job, Routine, ScalarStore, Table
from gradtx.core.tensors.form import unwrapped
from gradtx.graph.tracer import building
from gradtx.program.layout import LeafLayout
from gradtx.program.leaf_work import Fresh, Scratch, Unfinished
from gradtx.program.passes import KnownFlags, Pass
from gradtx.program.program import Program
from gradtx.recording.temporaries import Temporary
from gradtx.step.plan import GroupValues

T = TypeVar("T")
_NEW: Any = object()
_PLAIN = Tensor, torch.nn.Parameter


class _Ready(NamedTuple):
    """A `LeafWork` as a `Work` puts it together. Most fields are lists, which it joins."""

    fresh: list[Fresh]
    scratch: list[Scratch]
    unfinished: list[Unfinished]
    aliases: list[tuple[int, int]]
    written: list[int]
    replaced: list[tuple[int, int]]
    #: The places that its kernels walk, and whose tensors are made during the step.
    made: list[int]
    #: Its jobs, each with its turn: as the kernels have prepared it, or else with its device.
    compiled: list[tuple[int, Any]]
    uncompiled: list[tuple[int, Job, torch.device]]
    held_back: bool


_NOTHING = _Ready([], [], [], [], [], [], [], [], [], False)


class _Arena:
    """Some scratch tensors that are alike, as parts of one."""

    def __init__(self, parts: Sequence[Scratch]) -> None:
        _, _, self._dtype, self._device, self._first = parts[0]
        self._places, self._sizes = [one.place for one in parts], [one.size for one in parts]
        *starts, self._size = accumulate(self._sizes, initial=0)
        self._offsets = [start * self._dtype.itemsize for start in starts]

    def make(self, table: Table) -> None:
        tensors, addresses, _ = table
        whole = torch.full((self._size,), self._first, dtype=self._dtype, device=self._device)
        address = whole.data_ptr() if type(whole) is Tensor else 0
        parts = whole.split_with_sizes(self._sizes)
        for place, offset, part in zip(self._places, self._offsets, parts, strict=True):
            tensors[place], addresses[place] = part, address and address + offset


def _joined(lists: Iterable[list[T]]) -> list[T]:
    return list(chain.from_iterable(filter(None, lists)))


class Work:
    """One pass over some leaves. See `LeafWork`."""

    def __init__(self, program: Program, leaves: Sequence[_Ready]) -> None:
        *lists, held_back = zip(*leaves, _NOTHING, strict=True)
        own = _Ready(*map(_joined, lists), any(held_back))  # type: ignore[arg-type,call-arg]
        self._fresh, self._aliases, self._made = own.fresh, own.aliases, own.made
        self.written, self.replaced, self.held_back = own.written, own.replaced, own.held_back
        self.unfinished = own.unfinished
        alike: dict[Hashable, list[Scratch]] = {}
        for one in own.scratch:
            alike.setdefault((one.dtype, one.device, one.first), []).append(one)
        self._arenas = list(map(_Arena, alike.values()))

        # The first jobs of all leaves run together, then the second, and so on.
        self._routines: list[Routine] = []
        for turn in sorted(set(map(itemgetter(0), [*own.compiled, *own.uncompiled]))):
            by_device: dict[torch.device, list[Job]] = {}
            for _, job, device in [one for one in own.uncompiled if one[0] == turn]:
                by_device.setdefault(device, []).append(job)
            self._routines += [program.foreach.launch(v, k) for k, v in by_device.items()]
            compiled = [job for n, job in own.compiled if n == turn]
            if compiled and program.kernels is not None:
                self._routines.append(program.kernels.launch(compiled))

    def __call__(self, table: Table) -> None:
        tensors, addresses, _ = table
        for arena in self._arenas:
            arena.make(table)
        for place, like, dtype in self._fresh:
            model = tensors[like]
            if type(model) not in _PLAIN:
                model = unwrapped(model)
            made = empty_like(model) if dtype is None else empty_like(model, dtype=dtype)
            tensors[place] = made
            addresses[place] = made.data_ptr() if type(made) is Tensor else 0
        for place, source in self._aliases:
            tensors[place] = tensors[source]
        if not all(map(addresses.__getitem__, self._made)):
            raise RuntimeError(
                "a tensor that this step made has no plain memory for its kernel, as under a mode "
                "that wraps new tensors; step outside that mode, or pass fused=False"
            )
        for routine in self._routines:
            routine(table)


class LeafWorks:
    """Each leaf's part of a program's passes, as far as steps have needed it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._ready: dict[Hashable, dict[Hashable, _Ready | None]] = {}

    def _made_ready(self, pass_: Pass, leaf: LeafLayout, flags: KnownFlags) -> _Ready | None:
        """None if the pass has nothing to do for the leaf."""
        program, work = self.program, pass_.work_on(leaf, flags)
        ready = _Ready(
            fresh=work.fresh,
            scratch=work.scratch,
            unfinished=work.unfinished,
            aliases=work.aliases,
            written=work.written,
            replaced=work.replaced,
            made=[],
            compiled=[],
            uncompiled=[],
            held_back=work.held_back,
        )
        for turn, (job, obstacle) in enumerate(work.jobs):
            if obstacle is not None or program.kernels is None:
                ready.uncompiled.append((turn, job, program.plan.forms[leaf.leaf].device))
                continue
            ready.compiled.append((turn, program.kernels.prepare(job)))
            for port, place in zip(job.graph.ports, job.places, strict=True):
                is_made = leaf.sparse or isinstance(port.key, Temporary)
                if isinstance(place, int) and is_made and not program.differentiable:
                    ready.made.append(place)
        return ready if any(ready) else None

    def work(self, pass_: Pass, leaves: list[LeafLayout], flags: Sequence[bytes | None]) -> Work:
        known, by_leaf = self._ready.setdefault(pass_.key, {}), pass_.known_flags(flags)
        keys: Sequence[Hashable] = leaves
        if by_leaf:
            keys = [(leaf, by_leaf.get(leaf.leaf, ())) for leaf in leaves]
        with building():
            found = list(map(known.get, keys, repeat(_NEW)))
            for n in compress(range(len(found)), map(is_, found, repeat(_NEW))):
                own = by_leaf.get(leaves[n].leaf, ())
                found[n] = known[keys[n]] = self._made_ready(pass_, leaves[n], own)
            return Work(self.program, list(filter(None, found)))


class Bucket(NamedTuple):
    """Some leaves that are stepped before the others, as inside backward.

    Each bucket does all the scalar work, but writes only its own leaves' parameters and slots, and
    hands on their parts of the statistics. The last then has what an ordinary step has, and it
    alone writes counts, schedules and metrics.
    """

    leaves: frozenset[int]
    #: The last takes all the leaves that are left, and counts the others as having had gradients.
    is_last: bool = False


class Selection:
    """What serves every step at which the same leaves have gradients, of the same forms.

    Args:
        layouts: Each leaf's, or None if it is in another bucket.
        present: For each leaf, whether the scalar work counts it as having a gradient.
    """

    def __init__(
        self, works: LeafWorks, layouts: Sequence[LeafLayout | None], present: Sequence[bool]
    ) -> None:
        self.program, self._works = works.program, works
        self._layouts, self._present = layouts, present
        self._work: dict[Hashable, Work] = {}
        self._scalars: tuple[GroupValues, list[ScalarStore]] | None = None

    def leaves_of(self, pass_: Pass) -> list[int]:
        return [i for i in pass_.leaves if self._layouts[i] is not None]

    def work(self, pass_: Pass, flags: tuple[bytes | None, ...]) -> Work:
        work = self._work.get((pass_, flags))
        if work is None:
            leaves = list(filter(None, map(self._layouts.__getitem__, pass_.leaves)))
            work = self._works.work(pass_, leaves, flags)
            if len(self._work) > 8 * self.program.pass_count:  # A gate may vary without end.
                self._work = {}
            self._work[pass_, flags] = work
        return work

    def first_scalars(self, groups: GroupValues) -> list[ScalarStore]:
        """For each of the program's homes, the scalars that a step starts with."""
        last, homes = self._scalars, self.program.homes
        if last is not None and last[0] is groups:
            return last[1]
        if any([isinstance(values, Tensor) for values in groups.values()]):
            return [home.first_scalars(self._present, groups) for home in homes]
        with building():
            stores = [home.first_scalars(self._present, groups) for home in homes]
        self._scalars = groups, stores
        return stores
