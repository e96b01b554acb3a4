"""An elementwise graph as a kernel: a function that runs it on one chunk of one leaf.

    kernel(row, addresses, workspace, start, length, sums)

`row` has the address of the graph's numbers, and then a word for each port: a tensor's place in
`addresses`, or a scalar's offset in `workspace`. So a kernel depends on no model and no number.
Last comes the address of a `staging.Plan` for each *staged* port: one that goes through a buffer, a
tile at a time, since it is not dense in the kernel's order.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from gradtx.backends.llvm import staging
from gradtx.backends.llvm.halves import Carried, halves
from gradtx.backends.llvm.ir import Function, module
from gradtx.backends.llvm.vectors import TYPES, LlvmVectors
from gradtx.backends.operations import Operand, operation_for
from gradtx.backends.vectors import Vector
from gradtx.core.tensors.storage import BLOCK
from gradtx.graph.nodes import ALONG_AXES, Graph, Port, Value

#: The same on every processor, so that sums are taken in the same order.
LANES = 16
#: The elements in a buffer: for a staged port, or between the halves of a graph.
TILE = 12 * BLOCK
F64 = torch.float64


class KernelText(NamedTuple):
    text: str
    #: The floats of the graph. They are not in the text, so `g / g.shape[-1]` is one kernel.
    numbers: array[float]


class _Body:
    """The loop over whole vectors. Of each, only the first `valid` lanes count in a sum."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        scalar_dtypes: Mapping[Hashable, torch.dtype],
        numbers: array[float],
        lanes: int,
        streaming: bool,
        buffered: Collection[Port],
    ) -> None:
        self.ports, self._numbers, self._streaming = graph.ports, numbers, streaming
        self._buffered = buffered
        self._looks_ahead = bool(buffered) and not any([_is_carried(p) for p in graph.inputs])
        places = [f"at{n}" for n in range(len(graph.ports))]
        self.function = f = Function(name, "floats", "start", "count", "valid", "sums", *places)
        self._v = v = LlvmVectors(f, lanes)
        self._values: dict[Value, Vector] = {}
        self._constants = {value: tensor.item() for value, tensor in graph.constants.items()}
        self._lane = v.constants(range(lanes), torch.int32)
        self._valid = v.compare("lt", self._lane, self._int32("%valid", steady=True))
        addresses = f.parameters[-len(places) :]

        with f.loop("%count") as loop:
            for port, address in zip(graph.inputs, addresses, strict=False):
                stored = scalar_dtypes[port.key] if port.access == "scalar" else port.value.dtype
                self._values[port.value] = self._read(port, stored, address, loop.index)
            for node in graph.nodes:
                if node.name == "across":
                    result = self._across(*node.args)
                else:
                    operation = operation_for(node)
                    assert operation is not None
                    result = operation.emit(v, self._vector_for)
                self._values[node.results[0]] = result
            totals = []
            for port, address in zip(graph.outputs, addresses[len(graph.inputs) :], strict=True):
                if port.access not in ("sum", "max"):
                    self._write(port, address, loop.index)
                    continue
                combine = v.maximum if port.access == "max" else v.add
                total = Vector(loop.carry(v.type(F64), "zeroinitializer"), F64, False)
                loop.update(total.name, combine(total, v.cast(self._counted(port.value), F64)).name)
                totals.append((total, combine))
        for n, (total, combine) in enumerate(totals):
            address = f.offset("%sums", n, 8)
            total = combine(v.load_one(address, F64, False), v.across(total, lanes, combine))
            f.store("double", v.first(total), address)

    def _int32(self, value: str, steady: bool) -> Vector:
        narrow = self.function.let(f"trunc i64 {value} to i32", steady)
        return self._v.splat(narrow, torch.int32, steady)

    def _vector_for(self, operand: Operand) -> Vector:
        item = operand.item
        if isinstance(item, Value) and item in self._values:
            return self._values[item]
        number = self._constants[item] if isinstance(item, Value) else item
        if not operand.dtype.is_floating_point or number == 0:
            return self._v.constant(number, operand.dtype)
        self._numbers.append(number)
        address = self.function.offset("%floats", len(self._numbers) - 1, 8, hoist=True)
        return self._v.load_one(address, F64, steady=True)

    def _vector(self, value: Value) -> Vector:
        return self._v.cast(self._vector_for(Operand(value, value.dtype)), value.dtype)

    def _counted(self, value: Value) -> Vector:
        return self._v.select(self._valid, self._vector(value), self._v.constant(0, value.dtype))

    def _across(self, value: Value, width: int, by_max: bool) -> Vector:
        v, terms = self._v, self._counted(value)
        if by_max and width == v.lanes and value.dtype is torch.float32:
            return v.largest(terms)
        return v.across(terms, width, v.maximum if by_max else v.add)

    def _read(self, port: Port, stored: torch.dtype, address: str, turn: str) -> Vector:
        f, v = self.function, self._v
        if port.access == "element" or port in self._buffered:
            address = f.offset(address, turn, v.lanes * stored.itemsize)
            if self._looks_ahead and port not in self._buffered:
                # Memory would idle during the work on buffers, so this asks for a later tile.
                for line in range(0, v.lanes * stored.itemsize, 64):
                    f.prefetch(f.offset(address, 2 * TILE * stored.itemsize + line))
            return v.load(address, stored)
        if port.access == "block":
            return v.load_one(f.offset(address, turn, stored.itemsize), stored, steady=False)
        if port.access == "position":
            return v.add(self._int32(f.offset("%start", turn, v.lanes), steady=False), self._lane)
        return v.cast(v.load_one(address, stored, steady=True), port.value.dtype)

    def _write(self, port: Port, address: str, turn: str) -> None:
        f, v, dtype = self.function, self._v, port.value.dtype
        if port.access != "block":
            address = f.offset(address, turn, v.lanes * dtype.itemsize)
            v.store(self._vector(port.value), address, self._streaming)
        else:
            one = v.first(self._vector(port.value))
            f.store(TYPES[dtype], one, f.offset(address, turn, dtype.itemsize))


def _is_carried(port: Port) -> bool:
    return isinstance(port.key, Carried)


def _address(f: Function, port: Port, word: str, start: str) -> str:
    """Where a port's memory is for the element `start`."""
    if port.access == "scalar":
        return f.offset("%workspace", word)
    if port.access not in ("element", "block", "repeated"):
        return "0"
    base, size = f.word("%addresses", word), port.value.dtype.itemsize
    if port.access == "repeated":
        return base
    return f.offset(
        base, start if port.access == "element" else f.let(f"udiv i64 {start}, {BLOCK}"), size
    )


def _buffer(f: Function, size: int) -> str:
    """The address of some bytes on the stack."""
    type_ = f"[{size} x i8]"
    return f.let(f"ptrtoint {type_}* {f.let(f'alloca {type_}, align 64', True)} to i64", True)


class _Staged:
    """Writes the calls that fill or empty one port's buffer."""

    def __init__(self, f: Function, port: Port, word: str, plan: str) -> None:
        self._f, self._plan, self._mover = f, plan, f.word(plan, 0)
        self.buffer = _buffer(f, (TILE + staging.LANES) * port.value.dtype.itemsize)
        self._base = "0" if port.access == "position" else f.word("%addresses", word)
        if port.access in ALONG_AXES:
            own = f.word(plan, staging.Plan._fields.index("own_totals"))
            choice = f"i64 {self._base}, i64 {f.offset('%sums', own)}"
            self._base = f.let(f"select i1 {f.let(f'icmp slt i64 {own}, 0')}, {choice}")

    def move(self, start: str, count: str) -> None:
        self._f.call(self._mover, self._plan, self._base, self.buffer, start, count)


def source(
    graph: Graph,
    scalar_dtypes: Mapping[Hashable, torch.dtype],
    streaming: bool,
    staged: Sequence[int],
) -> KernelText:
    """The kernel of a graph whose scalars have these dtypes in the workspace.

    A `streaming` one writes past the cache, and needs its outputs aligned. `staged` are places
    among the graph's ports.
    """
    lanes = BLOCK if any(port.access == "block" for port in graph.ports) else LANES
    parts, numbers = halves(graph), array("d")
    streaming &= len(parts) == 1
    f = Function("kernel", "row", "addresses", "workspace", "start", "length", "sums")
    floats, *words = [f.word("%row", n) for n in range(1 + len(graph.ports))]
    movers = {
        n: _Staged(f, graph.ports[n], words[n], f.word("%row", 1 + len(words) + k))
        for k, n in enumerate(staged)
    }
    buffers = {graph.ports[n]: mover.buffer for n, mover in movers.items()}
    for port in filter(_is_carried, parts[0].outputs):
        buffers[port] = _buffer(f, TILE * port.value.dtype.itemsize)
    bodies = [
        _Body(f"vectors{n}", part, scalar_dtypes, numbers, lanes, streaming, buffers)
        for n, part in enumerate(parts)
    ]

    def addresses_at(start: str) -> dict[Port, str]:
        ports = zip(graph.ports, words, strict=True)
        return {port: _address(f, port, word, start) for port, word in ports} | buffers

    def run(start: str, turns: str, valid: str, addresses: Mapping[Port, str]) -> None:
        count = f.let(f"mul i64 {turns}, {valid}")
        for n in [n for n in movers if n < len(graph.inputs)]:
            movers[n].move(start, count)
        for body in bodies:
            own = [addresses[port] for port in body.ports]
            f.call(body.function.name, floats, start, turns, valid, "%sums", *own)
        for n in [n for n in movers if n >= len(graph.inputs)]:
            movers[n].move(start, count)

    whole, rest = f.let(f"udiv i64 %length, {lanes}"), f.let(f"urem i64 %length, {lanes}")
    if not buffers:
        run("%start", whole, str(lanes), addresses_at("%start"))
    else:
        most = TILE // lanes
        with f.loop(f.let(f"udiv i64 {f.offset(whole, most - 1)}, {most}")) as tiles:
            start, left = f.offset("%start", tiles.index, TILE), f.offset(whole, tiles.index, -most)
            run(start, f.smaller(left, str(most)), str(lanes), addresses_at(start))

    # The last few elements go through buffers, so that no vector reaches past a tensor's end.
    with f.when(f.let(f"icmp ne i64 {rest}, 0")):
        start = f.offset("%start", whole, lanes)
        addresses, written = addresses_at(start), []
        for n, port in enumerate(graph.ports):
            if port.access != "element" or n in movers:
                continue
            width = lanes * port.value.dtype.itemsize
            buffer, size = _buffer(f, width), f.let(f"mul i64 {rest}, {port.value.dtype.itemsize}")
            if n < len(graph.inputs):
                f.store(f"<{width} x i8>", "zeroinitializer", buffer)
                f.copy(buffer, addresses[port], size)
            else:
                written.append((addresses[port], buffer, size))
            addresses[port] = buffer
        run(start, "1", rest, addresses)
        for copy in written:
            f.copy(*copy)
    if streaming:
        f.do("fence seq_cst")  # Other threads may not see such stores before it.
    return KernelText(module(*[body.function for body in bodies], f), numbers)
