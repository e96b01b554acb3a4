"""The loops that scalar work is made of. One program runs them in turn, with barriers between.

    kernel(inbox, workspace, partials, table0, table1, ...)

The work comes in segments, each with a table of its own: a few words for each loop, and then the
lists that those words point to.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from gradtx.backends import assembly
from gradtx.backends.triton.source import Source, pointer, type_of
from gradtx.backends.triton.vectors import F64, TritonVectors
from gradtx.backends.triton.workspace import ADDRESSES, Segment, as_tensor
from gradtx.backends.vectors import Vector
from gradtx.core.tensors.device import Resident

THREADS = LANES = 256
#: A reduction takes this many results at a time, and as many terms of each.
TILE = 64


class Fold(NamedTuple):
    """Some terms that follow each other in a list, and the offset of their total."""

    first: int
    terms: int
    target: int


class _Writer:
    """Writes one segment. Its text calls the workspace's address `base`."""

    def __init__(self) -> None:
        self._source = Source()
        self._v, self._let = TritonVectors(self._source), self._source.let
        self._words: list[int | Sequence[int]] = []

    def _word(self, value: int | Sequence[int]) -> str:
        """A number from the table; or for a list, a pointer to it."""
        self._words.append(value)
        loaded = f"tl.load(table + {len(self._words) - 1})"
        return self._let(loaded if isinstance(value, int) else f"table + {loaded}")

    def segment(self, device: torch.device) -> Segment:
        head, lists = array("q"), array("q")
        for word in self._words:
            head.append(word if isinstance(word, int) else len(self._words) + len(lists))
            lists.extend(() if isinstance(word, int) else word)
        return Segment(self._source.body(), Resident(as_tensor(head + lists), device))

    @contextmanager
    def _loop(self, count: str, lanes: int = LANES) -> Iterator[tuple[str, str]]:
        """Yields indices, and the mask of those in range. All threads see its results after it."""
        with self._source.loop(count, lanes) as (_, at):
            yield at, self._let(f"{at} < {count}")
        self._source.do("tl.debug_barrier()")

    def pointwise(self, work: assembly.Pointwise) -> None:
        if not work.result.shape:  # Most are, and without a loop they compile much faster.
            self._pointwise(
                work,
                [f"base + {self._word(cell.offset)}" for cell in (*work.operands, work.result)],
                None,
            )
            self._source.do("tl.debug_barrier()")
            return
        count, size = self._word(work.result.size), work.result.dtype.itemsize
        words = [self._word(word) for word in (*work.words, work.result.offset, size)]
        with self._loop(count) as (at, mask):
            pairs = zip(words[::2], words[1::2], strict=True)
            self._pointwise(
                work, [f"base + {start} + {at} * {step}" for start, step in pairs], mask
            )

    def _pointwise(self, work: assembly.Pointwise, addresses: list[str], mask: str | None) -> None:
        """With the addresses of the operands, and then of the result."""
        operands = iter(zip(addresses, [cell.dtype for cell in work.operands], strict=False))
        result = work.operation.emit(self._v, lambda _: self._v.load(*next(operands), mask))
        self._v.store(addresses[-1], result, mask)

    def move(self, work: assembly.Copy) -> None:
        dtype = work.result.dtype
        count, offset = self._word(work.result.size), self._word(work.result.offset)
        table = self._word(work.table)
        with self._loop(count) as (at, mask):
            own = f"base + {offset} + {at} * {dtype.itemsize}"
            other = f"base + tl.load({table} + {at}, {mask}, 0)"
            if work.kind != "gather":
                place, inside = (f"tl.load({table} + 2 * {at} + {n}, {mask}, 0)" for n in (0, 1))
                other = f"tl.load(inbox + {ADDRESSES} + {place}, {mask}, 0) + {inside}"
            source, target = (own, other) if work.kind == "store" else (other, own)
            self._v.store(target, self._v.load(source, dtype, mask), mask)

    def reduction(self, work: assembly.ScalarSum) -> None:
        cell, width = work.result, work.width
        size = cell.dtype.itemsize
        folds = [Fold(n * width, width, cell.offset + n * size) for n in range(cell.size)]
        self.totals(folds, work.by_max, work.stored, cell.dtype, self._word(work.table))

    def totals(
        self,
        folds: Sequence[Fold],
        by_max: bool,
        stored: torch.dtype,
        dtype: torch.dtype,
        offsets: str | None,
    ) -> None:
        """The terms are in the workspace at `offsets`, or with None they are the partial sums."""
        v, let, source = self._v, self._let, self._source
        count, table = self._word(len(folds)), self._word([n for fold in folds for n in fold])
        wide = F64 if dtype.is_floating_point else torch.int64
        with self._loop(count, TILE) as (at, mask):
            first, terms, target = (
                let(f"tl.load({table} + 3 * {at} + {n}, {mask}, 0)") for n in range(3)
            )
            total = Vector(let(f"tl.full([{TILE}, {TILE}], 0, {type_of(wide)})"), wide)
            if by_max:
                lowest = v.constant(-torch.inf if wide is F64 else -(2**62), wide)
                source.do(f"{total.name} += {lowest.name}")
            with source.loop(let(f"tl.max({terms}, 0)"), TILE) as (_, along):
                index = let(f"{first}[:, None] + {along}[None, :]")
                taken = let(f"{along}[None, :] < {terms}[:, None]")
                address = f"partials.to(tl.int64) + {index} * 8"
                if offsets is not None:
                    address = f"base + tl.load({offsets} + {index}, {taken}, 0)"
                term = v.cast(v.load(address, stored, taken), wide)
                combined = v.maximum(total, term) if by_max else v.add(total, term)
                source.do(f"{total.name} = tl.where({taken}, {combined.name}, {total.name})")
            v.store(f"base + {target}", v.cast(v.total(total, by_max, 1), dtype), mask)

    def scatter(self, pairs: str, count: str) -> None:
        """Write words to the workspace, from pairs of a place and a word."""
        with self._loop(count) as (at, mask):
            place, word = (f"tl.load({pairs} + 2 * {at} + {n}, {mask}, 0)" for n in (0, 1))
            self._source.do(f"tl.store({pointer('base', torch.int64)} + {place}, {word}, {mask})")

    def start(self, pairs: Sequence[int]) -> None:
        self.scatter(self._word(pairs), self._word(len(pairs) // 2))
        self.scatter(self._let("inbox + tl.load(inbox)"), self._let("tl.load(inbox + 1)"))


def starting(pairs: Sequence[int], device: torch.device) -> Segment:
    """Puts a program's constants in the workspace, and the numbers that come in the inbox."""
    writer = _Writer()
    writer.start(pairs)
    return writer.segment(device)


def computing(work: Sequence[assembly.Instruction], device: torch.device) -> Segment:
    writer = _Writer()
    for instruction in work:
        if isinstance(instruction, assembly.Pointwise):
            writer.pointwise(instruction)
        elif isinstance(instruction, assembly.Copy):
            writer.move(instruction)
        else:
            writer.reduction(instruction)
    return writer.segment(device)


def folding(folds: Mapping[bool, Sequence[Fold]], device: torch.device) -> Segment:
    """Totals a pass's partial sums. The keys of `folds` say whether by their maximum."""
    writer = _Writer()
    for by_max, own in sorted(folds.items()):
        writer.totals(own, by_max, F64, F64, None)
    return writer.segment(device)


@functools.cache
def source(texts: tuple[str, ...]) -> str:
    """The kernel of some segments."""
    text = Source("inbox", "workspace", "partials", *(f"table{n}" for n in range(len(texts))))
    text.do("base = workspace.to(tl.int64)")
    for n, body in enumerate(texts):
        text.do(f"table = table{n}")
        text.include(body, f"s{n}")
    return str(text)
