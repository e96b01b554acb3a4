"""Scheduling a graph's scalar work: on the host or on the device, and between which barriers."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import torch

from gradtx.backends import eager
from gradtx.backends.table import Homes, ScalarBackend, Start
from gradtx.core.tensors.device import CPU
from gradtx.graph.nodes import Graph, Node, Port, Value, scalar_port
from gradtx.program.layout import TableLayout
from gradtx.program.program import HostScalars, ScalarHome, ScalarWork
from gradtx.recording import queries
from gradtx.recording.step_graph import AcrossRanks, Barrier, Reduction, StepGraph
from gradtx.step import plan as p
from gradtx.step.scalars import OFFSET

#: In place of the number of barriers that come before some scalar work: it is the host's.
_HOST = -1


def _stage_of(node: Node) -> p.StagePlan:
    return node.op.on if isinstance(node.op, AcrossRanks) else node.op.call.on  # type: ignore[no-any-return]


def _start_of(port: Port) -> Start:
    if isinstance(port.key, p.Scalar) and port.key.phase in ("flag", "group"):
        return "steady"
    return "zeros" if 0 in port.value.shape else "set"


class ScalarSchedule:
    """Make `host` first, then call `work` for each number of barriers in turn, then `home`.

    Args:
        host: The back end for the scalars that need no device, if the leaves are on one.
        on_device: The keys of the inputs, and of the state's scalars, that must be there.
        reads_flags: See `Target`.
    """

    def __init__(
        self,
        graph: StepGraph,
        layout: TableLayout,
        backend: ScalarBackend,
        host: ScalarBackend | None,
        on_device: Collection[Hashable],
        reads_flags: bool,
    ) -> None:
        self._graph, self._layout, self._backend, self._host = graph, layout, backend, host
        made = [value for node in graph.barriers for value in node.results if value.is_scalar]
        self._made = {value: scalar_port(value) for value in made}
        leaf_values = [v for pair in set(graph.leaves) for leaf in pair for v in leaf.values()]
        entries = [port.key for port in graph.on_elements(leaf_values).inputs]
        #: What passes and collectives read; and all that anything but scalar work reads.
        self._beside_leaves = {key for key in entries if isinstance(key, Value)}
        self._wanted = set(self._beside_leaves)
        for node in graph.barriers:
            if not isinstance(node.op, Reduction):
                self._wanted.update([value for value in node.reads if value.is_scalar])
            if isinstance(node.op, AcrossRanks):
                self._beside_leaves.update(node.reads)
        for key, value in graph.scalars.items():
            if key.phase in ("next", "preview") or key.name == OFFSET:
                self._wanted.add(value)
            elif key.phase == "flag" and key.stage:
                self._wanted.add(value)
        ordered = sorted(self._wanted, key=lambda value: value.number)
        self._work = graph.graph.sliced(list(map(scalar_port, ordered)), self._made)

        self._on_device = set(self._made)
        self._conditions: dict[Value, list[Value]] = {}
        self._to_read: dict[Value, list[Value]] = {}
        if host is not None:
            self._on_device = queries.on_device(graph, self._work, on_device)
            for key, flag in graph.scalars.items():
                if key.phase == "flag" and key.stage and flag in self._on_device:
                    self._add_conditions(flag, reads_flags)
        self._pieces = self._cut()
        for value in self._made:
            self._backend.declare(value, "zeros")
        for port in self._work.inputs:
            if port.value not in self._made:
                owner = host if host and self._is_hosts(port.value) else backend
                owner.declare(port.value, _start_of(port))

    def _add_conditions(self, flag: Value, reads_flags: bool) -> None:
        every = queries.conditions_of(flag, self._work, self._on_device)
        self._conditions[flag] = list(filter(self._is_hosts, every))
        self._wanted.update(self._conditions[flag])
        others = [value for value in every if not self._is_hosts(value)]
        is_measured = not self._work.dependents(self._made).isdisjoint(others)
        if reads_flags and is_measured:
            self._to_read[flag] = others
            self._wanted.update([value for value in others if not value.shape])

    def _is_hosts(self, value: Value) -> bool:
        return self._host is not None and value not in self._on_device

    def _cut(self) -> dict[int, Graph]:
        """The scalar work, by the number of barriers before it."""
        live, barriers = {id(node) for node in self._work.nodes}, 0
        first = 0 if self._host is None else _HOST
        nodes: dict[int, list[Node]] = {first: []}
        for node in self._graph.graph.nodes:
            if isinstance(node.op, Barrier):
                barriers += 1
            elif id(node) in live:
                piece = _HOST if self._is_hosts(node.results[0]) else barriers
                nodes.setdefault(piece, []).append(node)
        constants = self._work.constants
        made = {n: [v for node in own for v in node.results] for n, own in nodes.items()}
        read = {
            n: dict.fromkeys([v for node in own for v in node.reads]) for n, own in nodes.items()
        }
        inputs = {n: read[n].keys() - set(made[n]) - constants.keys() for n in nodes}
        wanted = self._wanted.union(*inputs.values())
        made[first] += constants
        pieces = {}
        for n, own in nodes.items():
            outputs = [value for value in made[n] if value in wanted]
            pieces[n] = Graph(
                tuple([scalar_port(value) for value in read[n] if value in inputs[n]]),
                tuple(map(scalar_port, outputs)),
                tuple(own),
                {value: constants[value] for value in (*read[n], *outputs) if value in constants},
            )
        return pieces

    def _stage_names(self, barriers: int) -> tuple[str, ...]:
        stages, nodes = self._graph.plan.stages.values(), self._graph.barriers
        first = _stage_of(nodes[barriers - 1]).stage.index if barriers > 0 else 0
        ends = 0 <= barriers < len(nodes)
        last = _stage_of(nodes[barriers]).stage.index if ends else float("inf")
        return tuple([on.stage.name for on in stages if first <= on.stage.index <= last])

    def work(self, barriers: int) -> ScalarWork | None:
        """What comes after so many barriers, and before the next."""
        graph = self._pieces.get(barriers)
        if graph is None or not (graph.outputs or barriers == _HOST):
            return None
        backend = self._host if self._host and barriers == _HOST else self._backend
        return ScalarWork(self._stage_names(barriers), graph, *backend.routine(graph))

    def _state(self, on_host: bool) -> tuple[Homes, Homes]:
        """The scalars that one home reads from the state, and those that it writes."""
        scalars, read = self._graph.scalars, {port.value for port in self._work.inputs}
        held, changed = [], []
        for on in self._graph.plan.stages.values():
            for stored in on.stored:
                key = p.Scalar(on.stage.name, stored.name, "held")
                if not stored.keys or self._is_hosts(scalars[key]) != on_host:
                    continue
                places = self._layout.places_of_scalar(on, stored)
                if scalars[key] in read:
                    held.append((scalars[key], places))
                if key._replace(phase="next") in scalars:
                    changed.append((scalars[key._replace(phase="next")], places))
        return held, changed

    def home(self, device: torch.device, by_torch: bool, on_host: bool = False) -> ScalarHome:
        """`by_torch`, the state is written by torch's operations, and not through addresses."""
        backend = self._host if self._host and on_host else self._backend
        held, changed = self._state(on_host)
        inputs = {k: v for k, v, _ in self._work.inputs if self._is_hosts(v) == on_host}
        store = (eager if by_torch else backend).storer(changed)
        return ScalarHome(device, backend, inputs, held, changed, backend.loader(held), store)

    def host(self, by_torch: bool, sends: bool) -> HostScalars | None:
        """`sends`, the device's back end must be given the host's values that it reads."""
        work = None if self._host is None else self.work(_HOST)
        if work is None:
            return None
        own: Sequence[Value] = [port.value for port in (*self._work.inputs, *work.graph.outputs)]
        values = [value for value in own if self._is_hosts(value)]
        read = self._beside_leaves | {value for value, _ in self._state(on_host=False)[1]}
        for n, piece in self._pieces.items():
            if n != _HOST:
                read.update([port.value for port in piece.inputs])
        sent = [value for value in values if value in read]
        for value in sent:
            self._backend.declare(value, "set")
        home = self.home(CPU, by_torch, on_host=True)
        conditions = self._conditions, self._to_read
        return HostScalars(home, work, frozenset(values), *conditions, sent if sends else ())
