"""Taking an optimizer's step."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtx.adapter.buffers.stepper import BufferStepper
from gradtx.adapter.groups.reading import GroupReader, Reading
from gradtx.adapter.inputs import SCALER_INPUTS, scaler_inputs, step_gradients, unscale
from gradtx.adapter.names import Group, params_in
from gradtx.adapter.parameter_state import ParameterState
from gradtx.adapter.run_state import RunState, lazy_leaves, still_evaluating
from gradtx.adapter.state import Entry, Store, flat_key
from gradtx.core.tensors.form import to_local
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.graph.tracer import building
from gradtx.parts.left_behind import refuse_replaced_parameters, refuse_ties_to_old_leaves
from gradtx.parts.step_guard import guard_for
from gradtx.program.passes import Ending
from gradtx.routing.route import Route
from gradtx.run.binding import Binding
from gradtx.run.executor import Run
from gradtx.run.step_table import Bound, moved_during_step
from gradtx.state.schema import check


def _arrangement(groups: Sequence[Group]) -> list[Any]:
    """All that routing takes from the groups, but for the parameters' forms."""
    return [(len(g["params"]), g.get("name"), g.get("param_names")) for g in groups]


@dataclass
class Prepared:
    """What serves an optimizer's steps until it changes. It keeps neither parameters nor state."""

    binding: Binding
    reader: GroupReader
    #: The groups' numbers at the last step.
    reading: Reading
    #: The `RunState`'s revision, and the sizes of the groups in its table.
    revision: tuple[int, tuple[int, ...]]
    arrangement: list[Any]
    #: The steps come from a `GradScaler`.
    scaled: bool
    #: The binding's leaves for the parameters of lazy modules, by index.
    stand_ins: Mapping[int, Tensor]
    #: The key of each column of the state, with its leaves; or None if it is in the header.
    columns: list[tuple[str, Sequence[int] | None]]
    buffers: BufferStepper | None

    def state_in(self, entries: list[Any], header: Mapping[str, Any]) -> list[Tensor] | None:
        """The flat state, if the parameters' entries and the header have all of it."""
        state: list[Tensor] = []
        try:
            for key, leaves in self.columns:
                if leaves is None:
                    state.append(header[key])
                elif len(leaves) == len(entries):
                    state += map(dict.__getitem__, entries, repeat(key))
                else:
                    state += map(dict.__getitem__, map(entries.__getitem__, leaves), repeat(key))
        except (KeyError, TypeError):
            return None
        # Any other dict has been put there since, and may hold new values under torch's names.
        trained = self.binding.stages[0].members
        own = entries if len(entries) == len(trained) else map(entries.__getitem__, trained)
        return state if {ParameterState}.issuperset(map(type, own)) else None

    def put(
        self, params: Sequence[Tensor], store: Store, header: Entry, place: int, tensor: Tensor
    ) -> None:
        """Replace the tensor that the optimizer has at a place of the flat state."""
        column, n = self.binding.layout.key_at(place)
        home = header if column.paths is None else store[params[column.leaves[n]]]
        dict.__setitem__(home, flat_key(column.stage.name, column.key), tensor)

    def takes_numbers(self, groups: Sequence[Group], header: Mapping[str, Any]) -> bool:
        """Read the groups. False if they set other stages, or turn one on that is not running."""
        reading, last = self.reader.read(groups, header), self.reading
        if reading is not last:
            turned_on = last.off - reading.off
            if reading.overrides != last.overrides or not turned_on.issubset(self.binding.stages):
                return False
            self.reading = reading
        return True


class Stepper:
    """A step is `begin`, then `run`, one of that run's endings, and `end`. `step` does all four."""

    def __init__(self, run_state: RunState) -> None:
        self._run_state = run_state
        self._prepared: Prepared | None = None

    def prepared_for(self, groups: Sequence[Group]) -> Prepared | None:
        """What the last step used, unless the chain or the groups' parameters have changed."""
        last, run_state = self._prepared, self._run_state
        if last is None or last.revision != (run_state.revision, run_state.numbers.sizes):
            return None
        return last if last.arrangement == _arrangement(groups) else None

    def route(self, opt: Optimizer) -> Route:
        """That of the last step if it still serves, which is quicker than routing again."""
        last = self.prepared_for(opt.param_groups)
        return self._run_state.route(opt) if last is None else last.binding.route

    def _bind(self, opt: Optimizer, last: Prepared, inputs: Mapping[str, Any]) -> Bound | None:
        """The tensors for a step, or None if anything has changed that needs another binding."""
        groups, store = opt.param_groups, self._run_state.store(opt)
        params, header = params_in(groups), self._run_state.header(opt)
        for i in last.binding.route.leaves.dormant:
            if i in last.stand_ins and nn.parameter.is_lazy(params[i]):
                params[i] = last.stand_ins[i]
            elif params[i].requires_grad or params[i].grad is not None:
                return None
        state = last.state_in(list(map(store.get, params)), header)
        if state is None or not last.takes_numbers(groups, header):
            return None
        return last.binding.bind(params, state, inputs, partial(last.put, params, store, header))

    @building()
    def prepare(
        self, opt: Optimizer, inputs: Mapping[str, Any], scaled: bool = False, fake: bool = False
    ) -> tuple[Prepared, Bound]:
        """Give every trained parameter its state, and make a binding for it."""
        run_state, groups = self._run_state, opt.param_groups
        names = run_state.names
        (route, reader, reading, stages, header), state = run_state.complete_state(opt, scaled)
        run_state.refuse_misuse(route)
        refuse_replaced_parameters(groups, names)
        refuse_ties_to_old_leaves(names, run_state.early, run_state.numbers.has_links)
        if run_state.steps and not fake:
            reader.refuse_edits(groups, header)
        refuse_nameless([selector for stage in stages for selector in stage.wanting_names])
        ending: Ending = "step" if run_state.steps else "transform"
        target, previews = run_state.target_for(route), run_state.numbers.previews
        stages = check(route, state, stages)
        binding = Binding(route, stages, state, ending, target, reading.overrides, previews)
        bound = binding.bind(route.leaves.tensors, binding.layout.flatten(state), inputs)
        if bound is None:
            raise moved_during_step()

        run_state.publish(opt, route, state)
        guard = guard_for(route, run_state.names, run_state.guard)
        if guard is not None and guard is not run_state.guard:
            guard.before_step(groups, run_state.header(opt))
        run_state.guard, averages = guard, run_state.buffers
        prepared = self._prepared = Prepared(
            binding=binding,
            reader=reader,
            reading=reading,
            revision=(run_state.revision, run_state.numbers.sizes),
            arrangement=copy.deepcopy(_arrangement(groups)),
            scaled=scaled,
            stand_ins={i: route.leaves.tensors[i] for i in lazy_leaves(groups)},
            columns=[
                (flat_key(one.stage.name, one.key), None if one.paths is None else one.leaves)
                for one in binding.layout.columns
            ],
            buffers=None if averages is None else BufferStepper(run_state, averages, opt),
        )
        put = partial(prepared.put, bound.params, run_state.store(opt), run_state.header(opt))
        return prepared, bound._replace(replace=put)

    def begin(
        self, opt: Optimizer, inputs: Mapping[str, Any], scaled: bool = False
    ) -> tuple[Prepared, Bound]:
        """A binding for the optimizer as it is now, and the tensors for its step."""
        run_state, groups = self._run_state, opt.param_groups
        if run_state.evaluating:
            raise still_evaluating()
        if run_state.numbers.has_links:
            run_state.numbers.follow_links(groups)
        if run_state.guard is not None:
            run_state.guard.before_step(groups, run_state.header(opt))
        last = self.prepared_for(groups)
        bound = None if last is None or last.scaled != scaled else self._bind(opt, last, inputs)
        if last is None or bound is None:
            return self.prepare(opt, inputs, scaled)
        if run_state.steps:
            last.reader.refuse_edits(groups, run_state.header(opt))
        return last, bound

    def run(self, opt: Optimizer, inputs: dict[str, Any], scaling: Mapping[str, Any]) -> Run:
        """Begin a step, and take it as far as it goes without writing."""
        prepared, bound = self.begin(opt, inputs, bool(scaling))
        binding, run_state = prepared.binding, self._run_state
        grads = [param.grad for param in bound.params]
        if inputs:
            inputs = run_state.with_own_paths(opt, binding.stages, inputs)
            groups, leaves = run_state.groups(opt), binding.route.leaves
            grads = step_gradients(inputs, run_state.names, groups, leaves, binding.stages)
        return binding.run(bound, grads, {**inputs, **scaling}, prepared.reading.values)

    def end(self, opt: Optimizer, run: Run) -> None:
        numbers = self._run_state.numbers
        if numbers.sources:
            numbers.show(opt.param_groups, self._run_state.header(opt), run.step)
        if self._prepared is not None and self._prepared.buffers is not None:
            self._prepared.buffers.step(opt)

    def is_fake_step(self, opt: Optimizer) -> bool:
        """Whether this is the step with which torch.distributed.checkpoint makes a state appear."""
        groups = opt.param_groups
        # A rate of the chain's may be 0 in a warm-up, and to read it may wait for a device.
        if opt.state or self._run_state.numbers.shows_a_rate(groups):
            return False
        if not all(group.get("lr") == 0 for group in groups):
            return False
        grads = [param.grad for param in params_in(groups) if param.requires_grad]
        return all(g is not None and not g.is_sparse and not to_local(g).any() for g in grads)

    def step(self, opt: Optimizer, inputs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():  # It runs between the graphs, with its own kernels.
            torch.compiler.disable(self.step)(opt, inputs)
        elif not opt.state and self.is_fake_step(opt):
            self.prepare(opt, {}, fake=True)
        else:
            is_scaled = not opt.__dict__.keys().isdisjoint(SCALER_INPUTS)
            self.step_on_gradients(opt, inputs, scaler_inputs(opt) if is_scaled else {})

    def step_on_gradients(
        self, opt: Optimizer, inputs: dict[str, Any], scaling: Mapping[str, Any]
    ) -> None:
        run = self.run(opt, inputs, scaling)
        run.write_in_place()
        if "grad_scale" in scaling:
            unscale([param.grad for param in run.step.bound.params], scaling["grad_scale"])
        self.end(opt, run)
