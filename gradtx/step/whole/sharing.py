"""Running a method on a rank's shard of a leaf, or gathering the leaf if that would be wrong."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.tensors.device import moved, scalar_device
from gradtx.core.tensors.shards import MeshDim, aligned_splits, is_split, mesh_dims_of, splits_of
from gradtx.graph.methods import Trace
from gradtx.graph.nodes import Kind
from gradtx.graph.reductions import reductions_of
from gradtx.graph.replay import call_trace
from gradtx.graph.tracer import Captured
from gradtx.ranks.collectives import refuse_transforms
from gradtx.ranks.exchange import Exchange, Gathered, LocalPart
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.leaf import Results
from gradtx.step.traces import argument_of
from gradtx.step.whole.frame import Frame, WholeLeaf

T = TypeVar("T")
#: A leaf, with its update so far.
LeafUpdate: TypeAlias = "tuple[WholeLeaf, Tensor]"


def mesh_dims_for(stage: Stage, param: Tensor) -> tuple[MeshDim, ...]:
    """The ranks that share in a stage's work on a leaf."""
    dims, group = mesh_dims_of(param), stage.replicas
    if not dims and group is not None and dist.get_world_size(group) > 1:
        return (MeshDim(group, dist.get_world_size(group), dist.get_rank(group)),)
    return tuple(dims)


def runs_on_shards(trace: Trace) -> bool:
    """Whether a method is pointwise, and no rank would add terms that another adds too."""
    totals = [name for name, stat in trace.notes.items() if not stat.is_along_axes]
    terms = [port.value for port in trace.graph.outputs if port.key in totals]
    is_pointwise = trace.obstacle is None and not reductions_of(trace.graph)
    return is_pointwise and all([value.kind is Kind.ELEMENT for value in terms])


class _ShardCaller:
    def __init__(self, leaf: WholeLeaf, call: p.MethodCall, g: Tensor | None, trace: Trace) -> None:
        self._leaf, self._call, self._g, self._trace = leaf, call, g, trace

    def argument(self, key: Hashable) -> Tensor:
        if isinstance(key, Captured):
            return self.constant(self._trace.captured[key.number])
        return argument_of(self._leaf, self._call, self._g, key)

    def constant(self, tensor: Tensor) -> Tensor:
        return moved(tensor, scalar_device(self._leaf.form.device))

    def entry(self, scalar: Tensor, dtype: torch.dtype) -> Tensor:
        return moved(scalar, self._leaf.form.device, dtype)


class Shard(WholeLeaf):
    """This rank's part of a leaf. A method's trace runs in its place: that saw the true shape."""

    def __init__(self, frame: Frame, index: int, trace: Trace) -> None:
        super().__init__(frame, index)
        self._trace = trace

    def call(self, call: p.MethodCall, g: Tensor | None) -> Results:
        if call.method == "master_param":
            return super().call(call, g)
        caller = _ShardCaller(self, call, g, self._trace)
        return Results(call_trace(self._trace, caller), self._trace.notes)


def slot_part(leaf: WholeLeaf, on: p.StagePlan, name: str, dims: tuple[MeshDim, ...]) -> LocalPart:
    held = leaf.frame.state[on.stage.name][name][leaf.path]
    return LocalPart(leaf.decoded(on.stage, name), tuple(held.shape), splits_of(held, dims))


def leaf_part(leaf: WholeLeaf, local: Tensor, dims: tuple[MeshDim, ...]) -> LocalPart:
    """For a tensor that is laid out like the leaf."""
    part = LocalPart(local, leaf.form.real_shape, tuple([dim.axis for dim in dims]))
    expected = list(part.shape)
    for dim in dims:
        if dim.axis is not None:
            expected[dim.axis] = dim.span(expected[dim.axis], dim.rank)[1]
    if list(local.shape) != expected:
        raise ValueError(
            f"this rank's shard of {leaf.path!r} has the shape {tuple(local.shape)}, not "
            f"{tuple(expected)} as torch.chunk would cut it; shard it with distribute_tensor"
        )
    return part


def _parts_of(
    leaf: WholeLeaf, on: p.StagePlan, update: Tensor, dims: tuple[MeshDim, ...]
) -> dict[Hashable, LocalPart]:
    """All the tensors that a rule could read of a leaf. The update is under `None`."""
    parts: dict[Hashable, LocalPart] = {None: leaf_part(leaf, update, dims)}
    for key in on.tensors.values():
        if key not in (p.POSITION, p.PARAM) and (local := leaf.read(key)) is not None:
            parts[key] = leaf_part(leaf, local.to(leaf.dtype), dims)
    parts[p.PARAM] = leaf_part(leaf, leaf.param(), dims)
    for slot in on.slots_of(leaf.path):
        parts[p.Slot(on.stage.name, slot)] = slot_part(leaf, on, slot, dims)
    for name, (local, shape) in leaf.along_axes(on.stage).items():
        parts[name] = LocalPart(local, shape, aligned_splits(dims, shape))
    return parts


class _GatheredLeaf(WholeLeaf):
    """A leaf whose tensors have been made whole."""

    def __init__(self, frame: Frame, index: int, tensors: Mapping[Hashable, Tensor]) -> None:
        super().__init__(frame, index)
        self._tensors = tensors

    def read(self, key: p.LeafTensor) -> Tensor | None:
        return self._tensors.get(key)

    def param(self) -> Tensor:
        return self._tensors[p.PARAM]

    def decoded(self, stage: Stage, name: str) -> Tensor:
        return self._tensors[p.Slot(stage.name, name)]

    def statistic(self, stage: Stage, name: str) -> Tensor:
        return self._tensors[name]


def gather(
    on: p.StagePlan, leaves: Sequence[LeafUpdate], dims: tuple[MeshDim, ...], to_all: bool
) -> tuple[Exchange, dict[int, LeafUpdate], Gathered]:
    """An exchange of some leaves, those that it gives this rank, and their tensors."""
    exchange = Exchange(
        dims, [_parts_of(leaf, on, update, dims) for leaf, update in leaves], to_all
    )
    gathered, frame = exchange.gathered(), leaves[0][0].frame
    own: dict[int, LeafUpdate] = {
        n: (_GatheredLeaf(frame, leaves[n][0].index, tensors), tensors[None])
        for n, tensors in sorted(gathered.items())
    }
    return exchange, own, gathered


def leaves_for(frame: Frame, call: p.MethodCall, members: Sequence[int]) -> list[LeafUpdate]:
    """Those of some leaves that a method gets, each with its update so far."""
    on, found = call.on, []
    updates = frame.streams[p.APPLIED if call.on_matrices else p.Updates(on.stage.index)]
    for i in members:
        leaf = WholeLeaf(frame, i)
        update = leaf.entering(on, updates[i])
        if update is not None:
            found.append((leaf, _spared(leaf, call, update)))
    return found


def _spared(leaf: WholeLeaf, call: p.MethodCall, update: Tensor) -> Tensor:
    """Zeros, if this is the update of a skipped step and the method might not bear its NaN."""
    on, i = call.on, leaf.index
    if i not in on.on_skip.gets or i in on.on_skip.passes or leaf.flag(on.works) is True:
        return update
    if call.measures and on.on_skip.runs:
        is_known = on.stage.vouched or torch.compiler.is_compiling()
        if is_known or leaf.frame.traces.on_leaf(leaf, call).obstacle is None:
            return update
    return leaf.gated(on.works, update)


def in_full_precision(kinds: Sequence[str], work: Callable[[], T]) -> T:
    """Autocast, on any of these kinds of device, would run a rule's matrix products in 16 bits."""
    for kind in kinds:
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return in_full_precision(kinds, work)
    return work()


class ByPlacement:
    """Some leaves, sorted by how one method runs on them. Every rank sorts them alike."""

    def __init__(self, call: p.MethodCall, leaves: Sequence[LeafUpdate]) -> None:
        #: This rank works on the whole of them; or on its shards, which these dimensions split.
        self.whole: list[LeafUpdate] = []
        self.shards: list[tuple[LeafUpdate, tuple[MeshDim, ...]]] = []
        #: They must be gathered, along these dimensions.
        self.gathered: dict[tuple[MeshDim, ...], list[LeafUpdate]] = {}
        stage = call.on.stage
        for leaf, update in leaves:
            if leaf.form.ranks == 1 and stage.replicas is None:
                self.whole.append((leaf, update))
            elif torch.compiler.is_compiling():  # Nothing can be traced or gathered there.
                if not (stage.rule.elementwise and stage.vouched):
                    refuse_transforms([update])
                self.whole.append((leaf, update))
            else:
                self._add(call, leaf, update)

    def _add(self, call: p.MethodCall, leaf: WholeLeaf, update: Tensor) -> None:
        stage, frame = call.on.stage, leaf.frame
        dims = mesh_dims_for(stage, frame.params[leaf.index])
        if not is_split(dims):  # Replicas share out the work that is declared to be costly.
            shares = dims and not (call.measures or stage.rule.elementwise)
            (self.gathered.setdefault(dims, []) if shares else self.whole).append((leaf, update))
        elif runs_on_shards(trace := frame.traces.on_leaf(leaf, call)):
            self.shards.append(((Shard(frame, leaf.index, trace), update), dims))
        else:
            self.gathered.setdefault(dims, []).append((leaf, update))
