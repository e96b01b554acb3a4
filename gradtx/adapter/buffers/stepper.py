"""The buffers' step, which follows each of the optimizer's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter.buffers.averages import BufferAverages, can_take
from gradtx.adapter.buffers.entries import TRAINING, held_in, key_for
from gradtx.adapter.names import params_in
from gradtx.adapter.run_state import RunState
from gradtx.adapter.state import Entry, flat_key
from gradtx.core.tensors.form import to_local
from gradtx.core.torch_private import copy_each
from gradtx.core.trees.leaves import Flat
from gradtx.graph.tracer import building
from gradtx.run.binding import Binding
from gradtx.run.step_table import Bound, moved_during_step


class BufferStepper:
    """It serves as long as the parameters' binding does. Make it before their step is written."""

    def __init__(self, run_state: RunState, averages: BufferAverages, opt: Optimizer) -> None:
        self._run_state, self._averages = run_state, averages
        self._binding: Binding | None = None
        #: The index of the parameter whose entry has the buffers' state.
        self._holder = 0
        #: The chain's own clocks. They keep pace with the followed stage's, so they are not saved.
        clock = run_state.header(opt)[flat_key(averages.followed, "step")]
        self._clocks = {"seen": clock.clone(), "step": clock.clone()}

    def _shared(self, opt: Optimizer, key: str) -> tuple[Entry, str]:
        """The dict and key of a value that is no buffer's. A plateau's memory is only read."""
        if key in self._clocks:
            return self._clocks, key
        return {key: self._run_state.header(opt)[flat_key(self._averages.followed, key)]}, key

    def _bind(self, opt: Optimizer, params: Sequence[Tensor], buffers: Flat) -> Bound | None:
        """The tensors for a step, or None if the buffers or their state need another binding."""
        binding, entry = self._binding, opt.state.get(params[self._holder], {})
        if binding is None or binding.route.leaves.paths != list(buffers):
            return None
        homes: list[tuple[Entry, str]] = []
        for column in binding.layout.columns:
            if column.paths is None:
                homes.append(self._shared(opt, column.key))
            else:
                homes += [(entry, key_for(column.key, path)) for path in column.paths]
        # The chain runs on the copies: buffers may overlap, or be new tensors at each step.
        copies: list[Any] = [dict.get(entry, key_for(TRAINING, path)) for path in buffers]
        if not all(dict.__contains__(*home) for home in homes):
            return None
        if not all(map(can_take, copies, buffers.values())):
            return None
        copy_each(list(map(to_local, copies)), list(map(to_local, buffers.values())))

        def put(place: int, tensor: Tensor) -> None:
            dict.__setitem__(*homes[place], tensor)

        state = [dict.__getitem__(*home) for home in homes]
        return binding.bind(copies, state, replace=put)

    @building()
    def _prepare(self, opt: Optimizer, params: Sequence[Tensor]) -> None:
        held = held_in(opt.state.values())
        route, state = self._averages.completed(held)
        copies = self._averages.copies(route, held, evaluating=False)
        shared = [(own, k) for own in state.values() for k in own if not isinstance(own[k], dict)]
        for own, key in shared:
            own[key] = dict.__getitem__(*self._shared(opt, key))
        route = route.holding(list(copies.values()))
        target = self._run_state.target_for(route)
        self._binding = Binding(route, route.stages, state, "step", target)
        self._clocks |= {key: own[key] for own, key in shared if key in self._clocks}
        self._averages.store(state, copies, params, opt.state)
        self._holder = self._averages.holder(params, opt.state) or 0

    def step(self, opt: Optimizer) -> None:
        params, buffers = params_in(opt.param_groups), self._averages.buffers()
        if not buffers:
            return
        if (bound := self._bind(opt, params, buffers)) is None:
            self._prepare(opt, params)
            bound = self._bind(opt, params, buffers)
        if bound is None or self._binding is None:
            raise moved_during_step()
        clock = self._run_state.header(opt)[flat_key(self._averages.followed, "step")]
        self._binding.run(bound, [None] * len(buffers), {"clock": clock}).write_in_place()
