"""A binding: a chain's programs on one model's memory. It owns all that is particular to that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from gradtx.core.cache import Cache
from gradtx.core.hyper import as_scalar
from gradtx.core.tensors.device import is_capturing, to_host
from gradtx.graph.tracer import building
from gradtx.program.choice import DIFFERENTIABLE, Target
from gradtx.program.layout import LeafLayout, state_layout
from gradtx.program.passes import Ending
from gradtx.program.program import Program
from gradtx.program.schedule import program_for
from gradtx.recording.queries import pooling_stage
from gradtx.recording.retracing import Graphs, graphs_for
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.run.calls import CallHistory, StatisticsChanged
from gradtx.run.executor import HandedOn, Run, Trees
from gradtx.run.gradients import Gradients, Taken
from gradtx.run.memory import Located, Memory, ReadMemory, WrittenMemory
from gradtx.run.refusals import refuse_capture, refuse_ignored_groups, refuse_unsteppable
from gradtx.run.step_table import Bound, StepArguments, StepTable, moved_during_step
from gradtx.run.work import Bucket, LeafWorks, Selection
from gradtx.run.writable import make_writable, replacements
from gradtx.state.schema import State, resolve_without_wait
from gradtx.step import plan as p
from gradtx.step.alarms import Alarms
from gradtx.step.arguments import check_inputs, numbers_for, trees_for
from gradtx.step.lower import lower
from gradtx.step.whole.scales import shared_scales

_NOTHING: Mapping[Any, Any] = {}


class FollowedByAutograd(Exception):
    """A pure update has got a tensor that needs a derivative, from outside its arguments."""


class Binding:
    """Steps tensors that lie as the parameters of `route`, and `state`, lie now. It keeps none.

    Unless it is for pure updates, entries of `state` that could not be overwritten are replaced by
    copies. A step is `bind`, then `run`, and then one of the `Run`'s endings.

    Args:
        stages: Those that run. The state must have been checked against them.
        overrides: The hyperparameters that come as `groups` with each step.
        previews: The stages that also work out their next learning rate.
    """

    def __init__(
        self,
        route: Route,
        stages: list[Stage],
        state: State,
        ending: Ending,
        target: Callable[[Sequence[Tensor]], Target],
        overrides: tuple[p.Override, ...] = (),
        previews: tuple[str, ...] = (),
    ) -> None:
        self.route, self.stages = route.holding([]), stages
        self.layout = layout = state_layout(route, stages, state)
        self._ending, self._overrides, self._previews = ending, overrides, previews
        if ending != "update":
            make_writable(route, layout, state, in_place=ending == "step")
        tensors = layout.flatten(state)
        self._target = target([tensors[n] for c in layout.columns if c.is_scalar for n in c.places])
        self._shared_scales = shared_scales(lower(route, stages), state)
        self._graphs: dict[Hashable, Graphs] = {}
        #: The inputs that have been tensors on the device. What depends on them stays there.
        self._on_device: frozenset[Hashable] = frozenset()
        self._history, self._alarms = CallHistory(), Alarms(stages)
        self._inspect(route.leaves.tensors, tensors)

    def _inspect(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self._memory: Memory
        if self._ending != "update":
            self._memory = WrittenMemory(params, self.layout, state, self._ending == "step")
        else:
            kind = Memory if self._target is DIFFERENTIABLE else ReadMemory
            self._memory = kind(params, self.layout, state)
        self._gradients = Gradients(self.route, self.stages, self._memory)
        self._works: Cache[LeafWorks] = Cache(8)
        self._selections: Cache[Selection] = Cache(64)
        #: The last program, if the state is where that needs it; and what it was made for.
        self._last: tuple[Hashable, Program] | None = None

    def graphs(self, inputs: Mapping[str, Any]) -> Graphs:
        only = inputs.get("only") if self.route.branches else None
        only = only if only is None or isinstance(only, str) else tuple(only)
        if only not in self._graphs:
            cut = [(one.slot, one.leaf) for one in self._shared_scales if one.fit == "cut"]
            self._graphs[only] = graphs_for(
                self.route, self.stages, only, self._overrides, self._previews, frozenset(cut)
            )
        return self._graphs[only]

    def bind(
        self,
        params: Sequence[Tensor],
        state: Sequence[Tensor],
        inputs: Mapping[str, Any] = _NOTHING,
        replace: Callable[[int, Tensor], None] | None = None,
    ) -> Bound | None:
        """Start a step. None if this binding is not for these tensors. `state` is flat.

        The rules are traced first: that runs users' code, which could move a tensor.
        """
        current = self.graphs(inputs).current(self.route)
        located = self._memory.locate(params, state)
        return None if located is None else Bound(params, state, located, current, replace)

    def locate(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Located | None:
        """The second half of `bind`, for a caller that has several bindings to choose from."""
        return self._memory.locate(params, state)

    def is_unchanged(self, bound: Bound, bucket: Bucket | None = None) -> bool:
        """Whether the tensors are still where they were: all, or those of a bucket's leaves."""
        if bucket is None or not isinstance(self._memory, WrittenMemory):
            return self._memory.is_unchanged(bound.params, bound.state, bound.located)
        leaves, slots = len(bound.params), self.layout.slots
        places = *bucket.leaves, *[leaves + n for i in bucket.leaves for n in slots[i]]
        return self._memory.are_unchanged(bound.located, places)

    def _from_python(
        self, bound: Bound, grads: Sequence[Tensor | None], inputs: Mapping[str, Any]
    ) -> tuple[Mapping[Hashable, Any], Trees]:
        """The step's inputs, and the hyperparameters that Python evaluates."""
        graph, given = bound.current.graph, dict(bound.current.inputs)
        plan, trees = graph.plan, dict[p.TreeInput, dict[int, Tensor]]()
        for on in graph.listening:
            stage = on.stage
            given.update(numbers_for(stage, inputs).items())
            trees.update(trees_for(plan, stage, inputs, bound.params, grads))
            for name in on.called:
                held = self.layout.nested(bound.state, stage.name, per_leaf=False)
                if self._last is None and self._target.host and not self._target.capturable:
                    # The counts may be about to move there, which a value on the device would bar.
                    held = {key: to_host(tensor) for key, tensor in held.items()}
                values = [
                    resolve_without_wait(stage, name, k, held, plan.device) for k in stage.labels
                ]
                given[p.Scalar(stage.name, name, "given")] = _joined(values, stage, plan.device)
        if graph.calls_schedules and not self.is_unchanged(bound):
            raise moved_during_step()
        return given, trees

    def _program(
        self, bound: Bound, given: Mapping[Hashable, Any], groups: p.GroupValues
    ) -> tuple[Program, Bound]:
        """The step's program, and its tensors once the state is as that needs it."""
        graph, on_device = bound.current.graph, self._on_device
        if self._target.host is not None:
            values = [*given.items(), *groups.items()]
            found = [key for key, v in values if isinstance(v, Tensor) and not v.is_cpu]
            on_device = on_device.union(found)
            if self._ending != "update":
                self._on_device = on_device
        last = self._last
        if last is not None and last[0] == (graph, on_device):
            return last[1], bound
        program = program_for(self.route, graph, self.layout, self._target, self._ending, on_device)
        if moves := replacements(program, bound.params, bound.state):
            bound = self._with_state(bound, moves)
        if not (moves and self._ending == "update"):
            self._last = (graph, on_device), program
        return program, bound

    def _with_state(self, bound: Bound, moves: Mapping[int, Tensor]) -> Bound:
        state = [moves.get(place, tensor) for place, tensor in enumerate(bound.state)]
        if bound.replace is None:  # Only scalars move in a pure update, so all else still holds.
            addresses, leaves = bound.located[1][:], len(bound.params)
            if self._memory.has_addresses:
                for place, tensor in moves.items():
                    addresses[leaves + place] = tensor.data_ptr()
            return bound._replace(state=state, located=([*bound.params, *state], addresses))
        for place, tensor in moves.items():
            bound.replace(place, tensor)
        with building():
            self._inspect(bound.params, state)
        located = self._memory.locate(bound.params, state)
        assert located is not None
        return bound._replace(state=state, located=located)

    def _select(self, program: Program, taken: Taken, bucket: Bucket | None) -> Selection:
        with_gradients = taken.forms.layouts
        if taken.rows:
            with_gradients = list(map(taken.layout_of, range(len(with_gradients))))
        layouts: list[LeafLayout | None]
        present: list[int]
        if bucket is None:
            pairs = zip(self._memory.leaves, with_gradients, strict=True)
            layouts, present = list(map(getitem, pairs, taken.present)), list(taken.present)
        else:
            layouts, present = [None] * len(taken.present), [bucket.is_last] * len(taken.present)
            for i in bucket.leaves:
                present[i] = taken.present[i]
                layouts[i] = with_gradients[i] if present[i] else self._memory.leaves[i]
        works = self._works.get(program, LeafWorks, program)
        return Selection(works, layouts, list(map(bool, present)))

    def _selection(self, program: Program, taken: Taken, bucket: Bucket | None) -> Selection:
        # What a CUDA graph makes is filled in only when it is replayed, so none of it is kept.
        if self._target.host is not None and is_capturing(program.plan.device):
            return self._select(program, taken, bucket)
        key = program, taken.present, taken.forms, bucket, *map(taken.layout_of, taken.rows)
        return self._selections.get(key, self._select, program, taken, bucket)

    def run(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
        groups: p.GroupValues = _NOTHING,
        bucket: Bucket | None = None,
        earlier: HandedOn = _NOTHING,
    ) -> Run:
        """Go on with a step, or with a `bucket` of one after those that handed on `earlier`.

        When this returns, every check has passed and every pass is compiled, and nothing has been
        written. So a step that is refused leaves all as it was. Only the maths of an opaque call
        can still fail: see `DirectCalls.write_batches`.
        """
        try:
            return self._run(bound, grads, inputs, groups, bucket, earlier)
        except StatisticsChanged:
            self.graphs(inputs).forget()
            if earlier:
                raise
        bound = bound._replace(current=self.graphs(inputs).current(self.route))
        if not self.is_unchanged(bound):
            raise moved_during_step()
        return self._run(bound, grads, inputs, groups, bucket, earlier)

    def _run(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
        groups: p.GroupValues,
        bucket: Bucket | None,
        earlier: HandedOn,
    ) -> Run:
        graph = bound.current.graph
        if inputs:
            check_inputs(self.route, inputs)
        if self._target.host is not None:
            refuse_capture(self._target, graph.plan.device)
        if bucket is not None and graph.traced and (stage := pooling_stage(graph)):
            raise ValueError(f"{stage.name} now needs all the leaves; leave in_backward=False")
        grads = graph.plan.stepped(grads)
        given, trees = bound.current.inputs, _NOTHING
        if graph.listening:
            given, trees = self._from_python(bound, grads, inputs)
        if (given or trees) and self._memory.has_addresses and torch.is_grad_enabled():
            _refuse_derivatives(given, trees)
        program, bound = self._program(bound, given, groups)
        taken = self._gradients.take(bound.params, bound.located[0], grads, program.by_rows)
        if isinstance(self._memory, WrittenMemory):
            refuse_unsteppable(self._memory, graph.plan, taken.present)
        selection = self._selection(program, taken, bucket)
        arguments = StepArguments(grads, inputs, groups, given)
        step = StepTable(selection, self._memory, self._gradients, bound, taken, arguments)
        run = Run(step, trees, self._shared_scales, self._history, self._alarms, bucket, earlier)
        if groups and graph.users_stages:
            refuse_ignored_groups(graph, groups, run.calls)
        return run


def _joined(values: list[Tensor], stage: Stage, device: torch.device) -> Tensor:
    """A hyperparameter's value for each label. They go to the device only if one is there."""
    if not stage.labelled:
        return values[0]
    if not all([value.is_cpu for value in values]):
        values = [as_scalar(value, device) for value in values]
    return torch.stack(values) if values else torch.zeros(0, dtype=torch.float64, device="cpu")


def _refuse_derivatives(given: Mapping[Hashable, Any], trees: Trees) -> None:
    tensors = [*given.values(), *[tensor for tree in trees.values() for tensor in tree.values()]]
    if any([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors]):
        raise FollowedByAutograd
