"""A pure function of tensors, made of loops. Its derivative is another, and so is its `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from gradtx.backends.operations import lacks
from gradtx.core.cache import Cache, cached_property
from gradtx.graph import rewrites
from gradtx.graph.derivative import Cotangent, Given, derivative, has_derivative, varying
from gradtx.graph.nodes import Graph, Port
from gradtx.graph.reductions import Shape

#: A tensor is one loop's own; or shared by all; or has an entry for each on its first axis.
Sharing: TypeAlias = Literal["own", "shared", "entries"]


class TensorForm(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    sharing: Sharing = "own"


class Use(NamedTuple):
    """What one of a loop's ports is."""

    #: A place among the call's inputs or outputs. None stands for the elements' positions.
    tensor: int | None
    #: That of the tensor or its entry, with as many axes as the loop has. Along one of length 1 an
    #: input is repeated, and an output takes the totals.
    shape: Shape
    entry: int | None = None


class LeafLoop(NamedTuple):
    graph: Graph
    shape: Shape
    #: One for each of the graph's ports.
    uses: tuple[Use, ...]

    @property
    def inputs(self) -> tuple[Use, ...]:
        return self.uses[: len(self.graph.inputs)]

    @property
    def outputs(self) -> tuple[Use, ...]:
        return self.uses[len(self.graph.inputs) :]

    def places_of(self, tensors: Collection[int | None], of_outputs: bool) -> tuple[int, ...]:
        """The ports that are some of the call's inputs, or some of its outputs."""
        uses, first = (self.outputs, len(self.graph.inputs)) if of_outputs else (self.inputs, 0)
        return tuple([n for n, use in enumerate(uses, first) if use.tensor in tensors])


class SubCall(NamedTuple):
    call: PureCall
    #: For each of its inputs and outputs, a place among some other tensors.
    inputs: list[int]
    outputs: list[int]


def takes_maxima(port: Port) -> bool:
    return port.access in ("max", "max along")


@functools.lru_cache(maxsize=512)
def _sliced(graph: Graph, outputs: tuple[int, ...]) -> Graph:
    return graph.sliced([graph.ports[n] for n in outputs])


@functools.lru_cache(maxsize=512)
def _gains_by_kernel(graph: Graph) -> bool | None:
    """None if it cannot have one, with a derivative. One operation is as fast by torch."""
    if any(map(takes_maxima, graph.outputs)) or not has_derivative(graph):
        return None
    if lacks(rewrites.without_aliases(graph), [torch.float16, torch.bfloat16]):
        return None
    return len(graph.nodes) + sum([port.access != "element" for port in graph.outputs]) > 1


def _renumbered(
    loops: Sequence[LeafLoop], inputs: Sequence[TensorForm], outputs: Sequence[TensorForm]
) -> SubCall:
    """The call of some loops, with only the tensors that they use."""
    read = sorted({use.tensor for loop in loops for use in loop.inputs if use.tensor is not None})
    made = sorted({use.tensor for loop in loops for use in loop.outputs if use.tensor is not None})
    of_read: dict[Any, Any] = {None: None} | {old: new for new, old in enumerate(read)}
    of_made: dict[Any, Any] = {old: new for new, old in enumerate(made)}
    own = []
    for loop in loops:
        uses = [use._replace(tensor=of_read[use.tensor]) for use in loop.inputs]
        uses += [use._replace(tensor=of_made[use.tensor]) for use in loop.outputs]
        own.append(loop._replace(uses=tuple(uses)))
    return SubCall(PureCall(own, [inputs[n] for n in read], [outputs[n] for n in made]), read, made)


def batch_axis(form: TensorForm) -> int:
    """Where a tensor gets the axis of `vmap`."""
    return 1 if form.sharing == "entries" else 0


def _stacked(form: TensorForm, size: int) -> TensorForm:
    axis = batch_axis(form)
    return form._replace(shape=(*form.shape[:axis], size, *form.shape[axis:]))


class PureCall:
    """No loop reads another's outputs. An output that no loop adds to is zeros."""

    def __init__(
        self, loops: Sequence[LeafLoop], inputs: Sequence[TensorForm], outputs: Sequence[TensorForm]
    ) -> None:
        self.loops, self.inputs, self.outputs = loops, inputs, outputs
        self._derived: Cache[Any] = Cache(16)
        #: How it has been compiled, for tensors that lie in some way.
        self.compiled: list[Any] = []

    @cached_property
    def suits_kernels(self) -> bool:
        gains = {_gains_by_kernel(loop.graph) for loop in self.loops}
        return None not in gains and True in gains

    def dtype_at(self, loop: LeafLoop, port: int) -> torch.dtype:
        """That of the tensor at one of a loop's ports."""
        tensor = loop.uses[port].tensor
        if tensor is None:
            return loop.graph.ports[port].value.dtype
        return (self.inputs if port < len(loop.graph.inputs) else self.outputs)[tensor].dtype

    def varying(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        """For each output, whether it has a derivative with respect to the wanted inputs."""
        return self._derived.get(("varying", wanted), self._varying, wanted)  # type: ignore[no-any-return]

    def _varying(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        sources, found = _chosen(wanted), set()
        values_of = functools.cache(varying)
        for loop in self.loops:
            values = values_of(loop.graph, loop.places_of(sources, of_outputs=False))
            pairs = zip(loop.graph.outputs, loop.outputs, strict=True)
            found.update([use.tensor for port, use in pairs if port.value in values])
        return tuple([n in found for n in range(len(self.outputs))])

    def derivative(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> SubCall:
        """It takes some of the inputs and then the outputs' cotangents, and gives the inputs'."""
        return self._derived.get(("derivative", wanted, given), self._derivative, wanted, given)  # type: ignore[no-any-return]

    def _derivative(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> SubCall:
        sources, targets, loops = _chosen(wanted), _chosen(given), []
        for loop in self.loops:
            outputs = [Given(n, self.dtype_at(loop, n)) for n in loop.places_of(targets, True)]
            graph = derivative(loop.graph, loop.places_of(sources, False), tuple(outputs))
            if graph.outputs:
                uses = [self._use_in_derivative(loop, port) for port in graph.ports]
                loops.append(LeafLoop(graph, loop.shape, tuple(uses)))
        return _renumbered(loops, [*self.inputs, *self.outputs], self.inputs)

    def _use_in_derivative(self, loop: LeafLoop, port: Port) -> Use:
        place: Any = port.key.port if isinstance(port.key, Cotangent) else port.key
        use: Any = loop.uses[place]
        if place >= len(loop.graph.inputs):
            use = use._replace(tensor=len(self.inputs) + use.tensor)
        return use  # type: ignore[no-any-return]

    def mapped(self, batched: tuple[bool, ...], size: int) -> tuple[SubCall, SubCall]:
        """Under `vmap`: the call for the outputs that all members share, and that for the rest."""
        return self._derived.get(("mapped", batched, size), self._mapped, batched, size)  # type: ignore[no-any-return]

    def _mapped(self, batched: tuple[bool, ...], size: int) -> tuple[SubCall, SubCall]:
        sources, differing = _chosen(batched), set()
        for loop in self.loops:
            ports = [loop.graph.inputs[n] for n in loop.places_of(sources, of_outputs=False)]
            values = loop.graph.dependents([port.value for port in ports])
            pairs = zip(loop.graph.outputs, loop.outputs, strict=True)
            differing.update([use.tensor for port, use in pairs if port.value in values])
        loops = []
        for loop in self._loops_for(differing):
            sizes = [size if use.tensor in sources else 1 for use in loop.inputs]
            pairs_ = zip(loop.uses, sizes + [size] * len(loop.outputs), strict=True)
            uses = [use._replace(shape=(n, *use.shape)) for use, n in pairs_]
            loops.append(LeafLoop(loop.graph, (size, *loop.shape), tuple(uses)))
        inputs = [_stacked(f, size) if n in sources else f for n, f in enumerate(self.inputs)]
        alike = self._loops_for(set(range(len(self.outputs))) - differing)
        return (
            _renumbered(alike, self.inputs, self.outputs),
            _renumbered(loops, inputs, [_stacked(form, size) for form in self.outputs]),
        )

    def _loops_for(self, outputs: Collection[int | None]) -> list[LeafLoop]:
        loops = []
        for loop in self.loops:
            if places := loop.places_of(outputs, of_outputs=True):
                graph = _sliced(loop.graph, places)
                old = [*map(loop.graph.inputs.index, graph.inputs), *places]
                loops.append(LeafLoop(graph, loop.shape, tuple([loop.uses[n] for n in old])))
        return loops


def _chosen(flags: Sequence[bool]) -> set[int]:
    return {n for n, flag in enumerate(flags) if flag}
