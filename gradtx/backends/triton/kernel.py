"""The graphs of a pass as one kernel. Each of its programs runs one graph on one chunk of one leaf.

    kernel(table, inbox, workspace, partials)

`table` starts with two words for each program: where its leaf's row is, and its first element.
For totals along axes, that is instead its number among the leaf's programs.
`inbox` has the addresses of the step's tensors. So a kernel depends on no model and no number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradtx.backends.operations import Operand, operation_for
from gradtx.backends.triton.source import LANES, Source, pointer, type_of
from gradtx.backends.triton.totals import TURNS, Tile
from gradtx.backends.triton.vectors import F64, IN_MEMORY, TritonVectors
from gradtx.backends.triton.workspace import ADDRESSES
from gradtx.backends.vectors import Vector
from gradtx.core.tensors.storage import BLOCK
from gradtx.graph.nodes import ALONG_AXES, Graph, Port, Value

CHUNK = 8 * LANES


class KernelRow(NamedTuple):
    """Describes a job. A word for each port follows: a tensor's place in the inbox, a scalar's
    offset in the workspace, or where the partial sums of the leaf's chunks start. Then come
    the lengths and strides of its branch's `walks`; and for totals along axes, a `SummingRow`.
    """

    #: Which of the kernel's branches has its graph.
    branch: int
    size: int
    #: Where in the table `floats_of(graph)` are.
    floats: int


class SummingRow(NamedTuple):
    """The walks of a `Summing` follow, and then where each output's partial totals start."""

    totals: int
    terms: int
    tiles: int
    slices: int


class SummingBranch(NamedTuple):
    tile: Tile
    #: The axes in each of the three walks; and the outputs' dtypes in memory.
    ranks: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]


class KernelBranch(NamedTuple):
    graph: Graph
    #: The dtypes of its scalars in the workspace.
    scalars: tuple[torch.dtype, ...]
    #: The places of the ports that are not dense in its order, each with the axes in its walk.
    walks: tuple[tuple[int, int], ...]
    summing: SummingBranch | None


def _number(graph: Graph, operand: Operand) -> float | None:
    """The number that an operand is, if it is one."""
    if not isinstance(operand.item, Value):
        return operand.item
    return graph.constants[operand.item].item() if operand.item in graph.constants else None


def _float_operands(graph: Graph) -> list[tuple[int, int, float]]:
    """Each float among the operands, after the place of its call and its own."""
    found = []
    for n, node in enumerate(graph.nodes):
        operation = operation_for(node)
        for k, operand in enumerate(filter(None, operation.operands if operation else ())):
            if operand.dtype.is_floating_point and (number := _number(graph, operand)):
                found.append((n, k, float(number)))
    return found


def threads_for(branches: Sequence[KernelBranch]) -> int:
    """Each takes 8 elements at a time, or 16 if some are bytes. So all move 128 bits at once."""
    ports = [port for branch in branches for port in branch.graph.ports]
    has_bytes = any([p.access == "element" and p.value.dtype.itemsize == 1 for p in ports])
    return LANES // (16 if has_bytes else 8)


def floats_of(graph: Graph) -> list[float]:
    """They are not in the text, so `g / g.shape[-1]` is one branch for all shapes."""
    return [number for _, _, number in _float_operands(graph)]


class _BranchCode:
    """Writes the work of one graph on the leaf of `row`. Indices count from the element `start`."""

    def __init__(self, source: Source, branch: KernelBranch, start: str) -> None:
        self._source, self._v, self._graph = source, TritonVectors(source), branch.graph
        self._start, self._next_word = start, len(KernelRow._fields)
        graph, let = branch.graph, source.let
        self._words = [self._word() for _ in graph.ports]
        self._walks = {n: self._walk(rank) for n, rank in branch.walks}
        self._steady: dict[Value, Vector] = {}
        self._addresses: dict[int, str] = {}
        stored = iter(branch.scalars)
        for n, port in enumerate(graph.ports):
            self._locate(n, port, next(stored) if port.access == "scalar" else port.value.dtype)
        floats = let(f"table + tl.load(row + {KernelRow._fields.index('floats')})")
        self._floats = {
            (n, k): Vector(let(f"tl.load({floats} + {place}).to(tl.float64, bitcast=True)"), F64)
            for place, (n, k, _) in enumerate(_float_operands(graph))
        }
        # A lane adds up a few terms as they are. From there on, sums are in float64.
        self._totals: dict[int, Vector] = {}
        for n, port in enumerate(graph.ports):
            if port.access in ("sum", "max", *ALONG_AXES):
                dtype = torch.float32 if port.value.dtype is torch.float32 else F64
                zeros = Vector(let(f"tl.full([{LANES}], 0, {type_of(dtype)})"), dtype)
                self._totals[n] = self._v.add(zeros, self._nothing(port, dtype))

    def _word(self) -> str:
        """The row's next."""
        self._next_word += 1
        return self._source.let(f"tl.load(row + {self._next_word - 1})")

    def _walk(self, rank: int) -> list[tuple[str, str]]:
        return [(self._word(), self._word()) for _ in range(rank)]

    def _offsets(self, walk: Sequence[tuple[str, str]], index: str) -> str:
        """Where a walk is after `index` elements."""
        let, terms = self._source.let, []
        for length, stride in walk[:-1]:
            terms.append(f"({index}) % {length} * {stride}")
            index = let(f"({index}) // {length}")
        return let(" + ".join([*terms, f"({index}) * {walk[-1][1]}"]))

    def _nothing(self, port: Port, dtype: torch.dtype) -> Vector:
        """The term that changes no total."""
        return self._v.constant(-torch.inf if port.access == "max along" else 0, dtype)

    def _base(self, n: int) -> str:
        return f"tl.load(inbox + {ADDRESSES} + {self._words[n]})"

    def _locate(self, n: int, port: Port, stored: torch.dtype) -> None:
        """Read a port that is one number, or find a tensor."""
        v, let = self._v, self._source.let
        if port.access in ("scalar", "repeated"):
            in_workspace = f"workspace.to(tl.int64) + {self._words[n]}"
            address = in_workspace if port.access == "scalar" else self._base(n)
            self._steady[port.value] = v.cast(v.load(address, stored), port.value.dtype)
        elif port.access == "element" and n in self._walks:
            self._addresses[n] = let(self._base(n))
        elif port.access in ("element", "block"):
            first = self._start if port.access == "element" else f"{self._start} // {BLOCK}"
            self._addresses[n] = let(f"{self._base(n)} + {first} * {stored.itemsize}")

    def _pointers(self, n: int, at: str, mask: str | None) -> str:
        port, address = self._graph.ports[n], self._addresses[n]
        dtype = IN_MEMORY.get(port.value.dtype, port.value.dtype)
        if n in self._walks:
            at = self._offsets(self._walks[n], f"{self._start} + {at}")
        elif mask is None and port.access == "element":
            # The hint sticks to a value, so it needs one that the other loop does not use.
            return f"tl.multiple_of({pointer(f'{address} & -16', dtype)}, 16) + {at}"
        return f"{pointer(address, dtype)} + {at}"

    def _blocks(self, turn: str, mask: str | None) -> tuple[str, str | None]:
        """Those of a turn through a chunk, and their mask."""
        blocks = f"({turn} * {LANES // BLOCK} + tl.arange(0, {LANES // BLOCK}))"
        return blocks, mask and f"{blocks} * {BLOCK} < length"

    def _read(self, n: int, turn: str | None, at: str, mask: str | None) -> Vector:
        v, (_, value, access) = self._v, self._graph.ports[n]
        if access == "position":
            index = f"{self._start} + {at}"
            index = self._offsets(self._walks[n], index) if n in self._walks else index
            return Vector(self._source.let(f"({index}).to(tl.int32)"), torch.int32)
        if access == "element":
            return v.read(self._pointers(n, at, mask), value.dtype, mask)
        if turn is None:
            return v.read(self._pointers(n, f"{at} // {BLOCK}", mask), value.dtype, mask)
        blocks, blocks_mask = self._blocks(turn, mask)
        return self._repeated(
            v.read(self._pointers(n, blocks, mask), value.dtype, blocks_mask), BLOCK
        )

    def _turn(self, turn: str | None, at: str, mask: str | None) -> None:
        """The graph on the elements `at`. Without a `turn`, they need not follow each other."""
        graph, v, values = self._graph, self._v, dict(self._steady)

        def vector(value: Value) -> Vector:
            known = values.get(value)
            return (
                v.constant(graph.constants[value].item(), value.dtype) if known is None else known
            )

        def counted(value: Value, otherwise: Vector | None = None) -> Vector:
            every = Vector(self._source.let(f"{at} >= 0") if mask is None else mask, torch.bool)
            return v.select(every, vector(value), otherwise or v.constant(0, value.dtype))

        for n, port in enumerate(graph.inputs):
            if port.value not in values:
                values[port.value] = self._read(n, turn, at, mask)
        for n, node in enumerate(graph.nodes):
            if node.name == "across":
                terms, width, by_max = node.args
                values[node.results[0]] = self._repeated(
                    self._totals_of(counted(terms), width, by_max), width
                )
            else:
                values[node.results[0]] = self._computed(n, values)
        if any(n >= len(graph.inputs) for n in self._addresses):
            # The thread that writes an element need not be the one that has read it.
            self._source.do("tl.debug_barrier()")
        for n, port in enumerate(graph.outputs, len(graph.inputs)):
            if port.access == "element":
                v.write(self._pointers(n, at, mask), vector(port.value), mask)
            elif port.access == "block":
                blocks, blocks_mask = self._blocks(str(turn), mask)
                scales = self._totals_of(counted(port.value), BLOCK, True)  # None is negative.
                v.write(self._pointers(n, blocks, mask), scales, blocks_mask)
            else:
                total, terms = (
                    self._totals[n],
                    counted(port.value, self._nothing(port, port.value.dtype)),
                )
                combine = v.maximum if port.access in ("max", "max along") else v.add
                self._source.do(f"{total.name} = {combine(total, v.cast(terms, total.dtype)).name}")

    def over_chunk(self) -> None:
        """The `length` elements from `start` on."""
        source, ports = self._source, self._graph.ports
        # Loads are vectorised only where Triton sees that they are aligned and not masked.
        dense = [
            n for n in self._addresses if ports[n].access == "element" and n not in self._walks
        ]
        aligned = f"(({' | '.join(['start', *[self._addresses[n] for n in dense]])}) & 15) == 0"
        whole = source.let(f"tl.where({aligned}, length // {LANES}, 0)")
        with source.loop(f"{whole} * {LANES}", LANES) as (turn, at):
            self._turn(turn, at, None)
        with source.loop("length", LANES, whole) as (turn, at):
            self._turn(turn, at, source.let(f"{at} < length"))
        for n, total in self._totals.items():
            total = self._v.total(self._v.cast(total, F64), ports[n].access == "max", 0)
            self._v.store(
                f"partials.to(tl.int64) + ({self._words[n]} + start // {CHUNK}) * 8", total
            )

    def over_tile(self, branch: SummingBranch) -> None:
        """One slice of the terms of one tile of totals."""
        source, v, let, tile = self._source, self._v, self._source.let, branch.tile
        totals, terms, tiles, slices = [self._word() for _ in SummingRow._fields]
        by_total, by_term, to_memory = map(self._walk, branch.ranks)
        first_total, slice_ = let(f"start % {tiles} * {tile.totals}"), let(f"start // {tiles}")
        width, lanes = tile.totals if tile.across else tile.terms, f"tl.arange(0, {LANES})"
        inner, outer = f"{lanes} % {width}", f"{lanes} // {width}"
        total = let(f"{first_total} + {inner if tile.across else outer}")
        first_term, start = let(f"{slice_} * {TURNS * tile.terms}"), self._offsets(by_total, total)
        count = let(f"tl.minimum({terms} - {first_term}, {TURNS * tile.terms}).to(tl.int32)")
        with source.loop(count, tile.terms) as (turn, _):
            term = let(f"{first_term} + {turn} * {tile.terms} + {outer if tile.across else inner}")
            at = let(f"{start} + {self._offsets(by_term, term)}")
            self._turn(None, at, let(f"({total} < {totals}) & ({term} < {terms})"))

        own = let(f"{first_total} + tl.arange(0, {tile.totals})")
        mask, places = let(f"{own} < {totals}"), self._offsets(to_memory, own)
        for (n, found), dtype in zip(self._totals.items(), branch.dtypes, strict=True):
            square = let(f"tl.reshape({v.cast(found, F64).name}, {[LANES // width, width]})")
            by_max = self._graph.ports[n].access == "max along"
            found = v.total(Vector(square, F64), by_max, 0 if tile.across else 1)
            partial = f"partials.to(tl.int64) + ({self._word()} + {slice_} * {totals}) * 8"
            address = let(f"tl.where({slices} > 1, {partial}, {self._base(n)})")
            v.write(f"{pointer(address, dtype)} + {places}", v.cast(found, dtype), mask)

    def _computed(self, n: int, values: dict[Value, Vector]) -> Vector:
        operation, places = operation_for(self._graph.nodes[n]), iter(range(4))
        assert operation is not None

        def vector_for(operand: Operand) -> Vector:
            place, number = next(places), _number(self._graph, operand)
            if number is None:
                assert isinstance(operand.item, Value)
                return values[operand.item]
            return self._floats.get((n, place)) or self._v.constant(number, operand.dtype)

        return operation.emit(self._v, vector_for)

    def _totals_of(self, a: Vector, width: int, by_max: bool) -> Vector:
        """The sum or maximum of each block of `width` lanes."""
        blocks = self._source.let(f"tl.reshape({a.name}, {[LANES // width, width]})")
        return self._v.total(Vector(blocks, a.dtype), by_max, 1)

    def _repeated(self, a: Vector, width: int) -> Vector:
        """One number for each block, in each of its lanes."""
        blocks = f"tl.broadcast_to({a.name}[:, None], {[LANES // width, width]})"
        return Vector(self._source.let(f"tl.reshape({blocks}, [{LANES}])"), a.dtype)


def source(branches: Sequence[KernelBranch]) -> str:
    text = Source("table", "inbox", "workspace", "partials")
    text.do("program = table + 2 * tl.program_id(0).to(tl.int64)")
    text.do("row = table + tl.load(program)")
    text.do("start = tl.load(program + 1)")
    text.do(f"branch = tl.load(row + {KernelRow._fields.index('branch')})")
    text.do(f"size = tl.load(row + {KernelRow._fields.index('size')})")
    text.do(f"length = tl.minimum(size - start, {CHUNK}).to(tl.int32)")
    for n, branch in enumerate(branches):
        with text.block(f"if branch == {n}"):
            if branch.summing is None:
                _BranchCode(text, branch, "start").over_chunk()
            else:
                _BranchCode(text, branch, "0").over_tile(branch.summing)
    return str(text)
