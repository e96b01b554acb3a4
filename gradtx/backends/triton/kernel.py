"""The graphs of a pass as one kernel. Each of its programs runs one graph on one chunk of one leaf.

    kernel(table, inbox, workspace, partials)

`table` starts with two words for each program: where its leaf's row is, and its first element.
`inbox` has the addresses of the step's tensors. So a kernel depends on no model and no number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradtx.backends.operations import Operand, operation_for
from gradtx.backends.triton.source import Source, pointer, type_of
from gradtx.backends.triton.vectors import F64, IN_MEMORY, TritonVectors
from gradtx.backends.triton.workspace import ADDRESSES
from gradtx.backends.vectors import Vector
from gradtx.core.tensors.storage import BLOCK
from gradtx.graph.nodes import Graph, Port, Value

#: A thread takes 16 elements at a time, so that even int8 moves 128 bits at once.
THREADS, LANES = 128, 2048
CHUNK = 8 * LANES


class KernelRow(NamedTuple):
    """Describes a job. A word for each port follows: a tensor's place in the inbox, a scalar's
    offset in the workspace, or where the partial sums of the leaf's chunks start.
    """

    #: Which of the kernel's branches has its graph.
    branch: int
    size: int
    #: Where in the table `floats_of(graph)` are.
    floats: int


class KernelBranch(NamedTuple):
    graph: Graph
    #: The dtypes of its scalars in the workspace.
    scalars: tuple[torch.dtype, ...]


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


def floats_of(graph: Graph) -> list[float]:
    """They are not in the text, so `g / g.shape[-1]` is one branch for all shapes."""
    return [number for _, _, number in _float_operands(graph)]


class _ChunkCode:
    """Writes the work of one graph on the chunk at `start`, of `length` elements, of `row`."""

    def __init__(self, source: Source, branch: KernelBranch) -> None:
        self._source, self._v, self._tape = source, TritonVectors(source), branch.graph
        graph, let = branch.graph, source.let
        self._words = [
            let(f"tl.load(row + {len(KernelRow._fields) + n})") for n in range(len(graph.ports))
        ]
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
            if port.access in ("sum", "max"):
                dtype = torch.float32 if port.value.dtype is torch.float32 else F64
                self._totals[n] = Vector(let(f"tl.full([{LANES}], 0, {type_of(dtype)})"), dtype)

        # Loads are vectorised only where Triton sees that they are aligned and not masked.
        elements = [a for n, a in self._addresses.items() if graph.ports[n].access == "element"]
        aligned = f"(({' | '.join(['start', *elements])}) & 15) == 0"
        whole = let(f"tl.where({aligned}, length // {LANES}, 0)")
        with source.loop(f"{whole} * {LANES}", LANES) as (turn, at):
            self._turn(turn, at, None)
        with source.loop("length", LANES, whole) as (turn, at):
            self._turn(turn, at, let(f"{at} < length"))
        for n, total in self._totals.items():
            total = self._v.total(self._v.cast(total, F64), graph.ports[n].access == "max", 0)
            self._v.store(
                f"partials.to(tl.int64) + ({self._words[n]} + start // {CHUNK}) * 8", total
            )

    def _locate(self, n: int, port: Port, stored: torch.dtype) -> None:
        """Read a port that is one number, or find the chunk's part of a tensor."""
        word, v = self._words[n], self._v
        base = f"tl.load(inbox + {ADDRESSES} + {word})"
        if port.access in ("scalar", "repeated"):
            address = f"workspace.to(tl.int64) + {word}" if port.access == "scalar" else base
            self._steady[port.value] = v.cast(v.load(address, stored), port.value.dtype)
        elif port.access in ("element", "block"):
            first = "start" if port.access == "element" else f"start // {BLOCK}"
            self._addresses[n] = self._source.let(f"{base} + {first} * {stored.itemsize}")

    def _pointers(self, n: int, at: str, mask: str | None) -> str:
        port, address = self._tape.ports[n], self._addresses[n]
        dtype = IN_MEMORY.get(port.value.dtype, port.value.dtype)
        if mask is None and port.access == "element":
            # The hint sticks to a value, so it needs one that the other loop does not use.
            return f"tl.multiple_of({pointer(f'{address} & -16', dtype)}, 16) + {at}"
        return f"{pointer(address, dtype)} + {at}"

    def _turn(self, turn: str, at: str, mask: str | None) -> None:
        """The graph on the elements `at`."""
        graph, v, values = self._tape, self._v, dict(self._steady)
        blocks = f"({turn} * {LANES // BLOCK} + tl.arange(0, {LANES // BLOCK}))"
        blocks_mask = mask and f"{blocks} * {BLOCK} < length"

        def vector(value: Value) -> Vector:
            known = values.get(value)
            return (
                v.constant(graph.constants[value].item(), value.dtype) if known is None else known
            )

        def counted(value: Value) -> Vector:
            every = Vector(self._source.let(f"{at} >= 0") if mask is None else mask, torch.bool)
            return v.select(every, vector(value), v.constant(0, value.dtype))

        for n, (_, value, access) in enumerate(graph.inputs):
            if access == "position":
                values[value] = Vector(self._source.let(f"start.to(tl.int32) + {at}"), torch.int32)
            elif access == "block":
                scales = v.read(self._pointers(n, blocks, mask), value.dtype, blocks_mask)
                values[value] = self._repeated(scales, BLOCK)
            elif access == "element":
                values[value] = v.read(self._pointers(n, at, mask), value.dtype, mask)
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
        for n, (_, value, access) in enumerate(graph.outputs, len(graph.inputs)):
            if access == "element":
                v.write(self._pointers(n, at, mask), vector(value), mask)
            elif access == "block":
                scales = self._totals_of(counted(value), BLOCK, True)  # None is negative.
                v.write(self._pointers(n, blocks, mask), scales, blocks_mask)
            else:
                total, combine = self._totals[n], v.maximum if access == "max" else v.add
                combined = combine(total, v.cast(counted(value), total.dtype))
                self._source.do(f"{total.name} = {combined.name}")

    def _computed(self, n: int, values: dict[Value, Vector]) -> Vector:
        operation, places = operation_for(self._tape.nodes[n]), iter(range(4))
        assert operation is not None

        def vector_for(operand: Operand) -> Vector:
            place, number = next(places), _number(self._tape, operand)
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
            _ChunkCode(text, branch)
    return str(text)
