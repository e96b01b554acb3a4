"""The in-place step of one chain on one model's memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.engine.binding import Binding, Bound
from gradtx.engine.builder import program_for
from gradtx.engine.gradients import GradientForms
from gradtx.engine.layout import state_layout
from gradtx.engine.memory import has_memory
from gradtx.engine.program import GroupValues, Program
from gradtx.engine.run import Run, Setup
from gradtx.engine.writable import make_writable
from gradtx.plan import plan as p
from gradtx.plan.arguments import check_gradients, check_inputs
from gradtx.plan.cache import Recent
from gradtx.plan.lower import lower
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage
from gradtx.plan.state import State, check

_NO_GROUPS: GroupValues = {}


def clean_fused(fused: object) -> bool | None:
    if fused is None or isinstance(fused, bool):
        return fused
    raise ValueError(f"fused must be None (the best for the device), True or False; got {fused!r}")


def compiles(fused: bool | None, scalars: Sequence[Tensor], device: torch.device) -> bool:
    """Whether a program uses LLVM, given the tensors that keep its scalars."""
    return fused is not False and device.type == "cpu" and all(map(has_memory, scalars))


class _Last(NamedTuple):
    """The last step's arguments, and what served them."""

    only: str | tuple[str, ...] | None
    groups: GroupValues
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
        fused: bool | None,
        stages: list[Stage] | None = None,
        overrides: tuple[p.Override, ...] = (),
        previews: tuple[str, ...] = (),
        in_place: bool = True,
    ) -> None:
        self.route, self.stages = route.holding([]), check(route, state, stages)
        self.layout = layout = state_layout(route, self.stages, state)
        self._overrides, self._previews, self._in_place = overrides, previews, in_place
        tensors = layout.flatten(state)
        scalars = [
            tensors[n] for column in layout.columns if column.is_scalar for n in column.places
        ]
        self._compiled = compiles(fused, scalars, route.leaves.device)
        make_writable(route, layout, state, self._program(None).written, in_place)
        self._binding = Binding(route.leaves, layout, layout.flatten(state), in_place)
        self._last: _Last | None = None

    def _program(self, only: str | tuple[str, ...] | None) -> Program:
        plan = lower(self.route, self.stages, only, self._overrides, self._previews)
        return program_for(self.route, plan, self.layout, self._compiled, self._in_place)

    def bind(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Bound | None:
        """The tensors for a step, or None if this engine is not for them.

        This is the one test of whether an engine is current. `state` is flat, as `layout` says.
        """
        return self._binding.bind(params, state)

    def bound_to(self, route: Route, state: State) -> Bound:
        """The tensors for a step, from the arguments that the engine has just been made with."""
        return self._binding.localized(route.leaves.tensors, self.layout.flatten(state))

    def _set_up(
        self, bound: Bound, grads: Sequence[Tensor | None], program: Program, groups: GroupValues
    ) -> Setup:
        """Check gradients that are unlike the last step's."""
        check_gradients(self.route.holding(list(bound.params)), self.stages, grads)
        forms = GradientForms(program.plan, self._binding, bound, grads)
        work = program.work.get(forms.leaves, lambda: Recent(8 * len(program.instructions) + 8))
        scalars = program.first_scalars(forms.present, groups)
        return Setup(program, self._binding, forms, work, scalars)

    def run(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
        groups: GroupValues = _NO_GROUPS,
    ) -> Run:
        """Begin a step, under `torch.no_grad()`.

        When this returns, every check has passed, every kernel is compiled and every scalar is
        known, and nothing has been written. So a step that is refused leaves all as it was.
        """
        only, last = check_inputs(self.route, inputs) if inputs else None, self._last
        setup = last.setup if last is not None and last.only == only else None
        program = self._program(only) if setup is None else setup.program
        if program.plan.included is not None:
            grads = [g if i in program.plan.included else None for i, g in enumerate(grads)]
        taken = setup and setup.gradients.take(bound, grads)
        if last is None or setup is None or taken is None:
            setup = self._set_up(bound, grads, program, groups)
            taken = setup.gradients.take(bound, grads)
            assert taken is not None
            self._last = _Last(only, groups, setup)
        elif last.groups is not groups:
            setup = setup._replace(scalars=program.first_scalars(setup.gradients.present, groups))
            self._last = _Last(only, groups, setup)
        for i in self._binding.made_for_inference:
            if grads[i] is not None and not torch.is_inference_mode_enabled():
                raise ValueError(
                    f"{program.plan.paths[i]!r} was made in inference mode, so it cannot be "
                    "stepped outside it; call clone() on it"
                )
        return Run(setup, bound, grads, taken, inputs)
