"""The in-place step of one chain on one model's memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.tensors.device import is_capturing
from gradtx.program.choice import Fused, backend_for, is_on_host
from gradtx.program.layout import state_layout
from gradtx.program.program import GroupValues, Program
from gradtx.program.schedule import program_for
from gradtx.routing.route import Route
from gradtx.routing.routes import Recent
from gradtx.routing.stage import Stage
from gradtx.run.executor import Run
from gradtx.run.forecast import Forecast, Sight, forecast_for, scope_for
from gradtx.run.gradients import GradientForms
from gradtx.run.memory import Binding, Bound
from gradtx.run.outlook import Outlook
from gradtx.run.portions import Parts, Portion, presence
from gradtx.run.step import Setup, Step
from gradtx.run.tracing import Ending
from gradtx.run.writable import make_writable
from gradtx.state.schema import State, check
from gradtx.step import plan as p
from gradtx.step.arguments import check_gradients, check_inputs
from gradtx.step.lower import lower
from gradtx.step.whole.scales import debts_of

_NO_GROUPS: GroupValues = {}
_NO_PARTS: Parts = {}


class _Last(NamedTuple):
    """The last step's arguments, and what served them."""

    only: str | tuple[str, ...] | None
    groups: GroupValues
    outlook: Outlook | None
    setup: Setup


class Engine:
    """Steps tensors that lie where the parameters of `route`, and `state`, lie now.

    Make it under `building()`. It keeps none of them. Entries of `state` that could not be
    overwritten are replaced by copies.

    Args:
        stages: Those that run, if not the chain's own choice.
        overrides: The hyperparameters that come as `groups` with each step.
        previews: The stages that also work out their next learning rate.
        in_place: Its runs end in `write_in_place`, rather than in `transformed`.
    """

    def __init__(
        self,
        route: Route,
        state: State,
        fused: Fused,
        stages: list[Stage] | None = None,
        overrides: tuple[p.Override, ...] = (),
        previews: tuple[str, ...] = (),
        in_place: bool = True,
    ) -> None:
        self.route, self.stages = route.holding([]), check(route, state, stages)
        self.layout = layout = state_layout(route, self.stages, state)
        self._overrides, self._previews = overrides, previews
        self._ending: Ending = "step" if in_place else "transform"
        tensors = layout.flatten(state)
        scalars = [
            tensors[n] for column in layout.columns if column.is_scalar for n in column.places
        ]
        self._fused, self._backend = fused, backend_for(fused, route.leaves.device, scalars)
        self._on_host = is_on_host(self._backend, route.leaves.device)
        plan = self._plan(None)
        program = self._program(plan, None if self._on_host else self._forecast(plan).outlook())
        make_writable(route, layout, state, program.written, in_place)
        debts = list(debts_of(plan, state))
        self._binding = Binding(route.leaves, layout, layout.flatten(state), in_place, debts)
        #: For whole steps under None, and for the latest portions.
        self._last: Recent[_Last] = Recent(256)
        self._proven: set[int] = set()

    def _plan(self, only: str | tuple[str, ...] | None) -> p.Plan:
        return lower(self.route, self.stages, only, self._overrides, self._previews)

    def _forecast(self, plan: p.Plan) -> Forecast:
        return forecast_for(self.route, plan, scope_for(self._backend), self._fused is not False)

    def _program(self, plan: p.Plan, outlook: Outlook | None) -> Program:
        return program_for(self.route, plan, self.layout, self._backend, outlook, self._ending)

    def bind(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Bound | None:
        """The tensors for a step, or None if this engine is not for them.

        This is the one test of whether an engine is current. `state` is flat, as `layout` says.
        """
        return self._binding.bind(params, state)

    def bound_to(self, route: Route, state: State) -> Bound:
        """The tensors for a step, from the arguments that the engine has just been made with."""
        return self._binding.localized(route.leaves.tensors, self.layout.flatten(state))

    def _set_up(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        program: Program,
        groups: GroupValues,
        portion: Portion | None,
    ) -> Setup:
        """Check gradients that are unlike the last step's."""
        check_gradients(self.route.holding(list(bound.params)), self.stages, grads)
        varies = self._last.find(portion) is not None
        forms = GradientForms(
            program.plan, self._binding, bound, grads, program.by_rows, varies, portion
        )
        work = program.work_for(forms.leaves)
        scalars = program.first_scalars(presence(grads, portion), groups)
        return Setup(program, self._binding, forms, work, scalars, self._proven, portion)

    def run(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
        groups: GroupValues = _NO_GROUPS,
        portion: Portion | None = None,
        earlier: Parts = _NO_PARTS,
    ) -> Run:
        """Begin a step, or a `portion` of one after those that gave `earlier`, under `no_grad()`.

        When this returns, every check has passed and every pass is compiled, and nothing has been
        written. So a step that is refused leaves all as it was. Only the maths of a stage that
        does not fuse can still fail: see `Unfused.write_batches`.
        """
        only, last = check_inputs(self.route, inputs) if inputs else None, self._last.find(portion)
        last = last if last is not None and last.only == only else None
        plan = self._plan(only) if last is None else last.setup.program.plan
        grads = grads if only is None else plan.stepped(grads)
        sight: Sight | None = None
        outlook, capturing = None, False
        if not self._on_host:
            homes = partial(self.layout.tensors_of, bound.state)
            sight = self._forecast(plan).look(homes, presence(grads, portion), inputs, groups)
            # What a CUDA graph makes is filled in only when it is replayed, so none of it is kept.
            outlook, capturing = sight.outlook, is_capturing(plan.device)
        setup = last.setup if last and last.outlook is outlook and not capturing else None
        taken = setup and setup.gradients.take(bound, grads)
        if last is None or setup is None or taken is None:
            setup = self._set_up(bound, grads, self._program(plan, outlook), groups, portion)
            taken = setup.gradients.take(bound, grads)
            assert taken is not None
            if not capturing:
                self._last.put(portion, _Last(only, groups, outlook, setup))
        elif last.groups is not groups:
            scalars = setup.program.first_scalars(presence(grads, portion), groups)
            setup = setup._replace(scalars=scalars)
            self._last.put(portion, _Last(only, groups, outlook, setup))
        for i in self._binding.made_for_inference:
            if grads[i] is not None and not torch.is_inference_mode_enabled():
                raise ValueError(
                    f"{plan.paths[i]!r} was made in inference mode, so it cannot be "
                    "stepped outside it; call clone() on it"
                )
        return Run(Step(setup, bound, grads, taken, inputs, sight), earlier)
