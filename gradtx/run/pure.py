"""`tx.update` by the engine: the same passes as in place, but the last one writes new tensors."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, empty_like

from gradtx.backends.table import ScalarStore, Table
from gradtx.core.tensors import memory
from gradtx.program.choice import backend_for, is_on_host
from gradtx.program.layout import RESULT, Temporary, state_layout
from gradtx.program.passes import Pass, Work
from gradtx.program.program import GroupValues, Program, Stretch
from gradtx.program.schedule import program_for
from gradtx.routing.route import Route
from gradtx.routing.routes import Recent
from gradtx.routing.stage import Stage
from gradtx.run.forecast import Given, Sight, forecast_for
from gradtx.run.gradients import with_gradient
from gradtx.run.memory import leaf_memory
from gradtx.run.outlook import Outlook
from gradtx.run.recorder import building
from gradtx.state.schema import State
from gradtx.step import direct as interpreter
from gradtx.step.arguments import trees_for
from gradtx.step.checks import Overwrites
from gradtx.step.plan import Plan


def is_walkable(tensor: Tensor) -> bool:
    """Whether the engine can read a tensor where it is."""
    plain = memory.has_memory(tensor) and not (tensor.is_complex() or tensor.is_neg())
    return plain and not memory.is_freed(tensor) and bool(tensor.data_ptr() or not tensor.numel())


def _is_followed(values: Sequence[object]) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


class PureEngine:
    """Updates tensors that lie as these do, wherever they are. It keeps none of them.

    All that a call changes is its own, so several threads may share one. The arguments must have
    been checked, and be walkable.
    """

    def __init__(
        self,
        route: Route,
        stages: Sequence[Stage],
        plan: Plan,
        grads: Sequence[Tensor | None],
        state: State,
    ) -> None:
        params, self._route, self._plan = route.leaves.tensors, route.holding([]), plan
        self.layout = state_layout(route, stages, state)
        self._backend = backend_for(None, plan.device, ())
        self._on_host = is_on_host(self._backend, plan.device)
        leaves = leaf_memory(params, self.layout, self.layout.flatten(state))
        self._leaves = tuple(map(with_gradient, leaves, params, grads))
        self._present = [grad is not None for grad in grads]
        self._work: Recent[Work] = Recent(64)
        self._first: tuple[Program, GroupValues, ScalarStore] | None = None
        #: The program, if the host does the scalar work. None if the plan does not fuse.
        self.program = self._route.derived(("fuses", id(plan), self.layout), self._first_program)

    def _first_program(self) -> Program | None:
        if any(not on.stage.rule.elementwise for on in self._plan.stages.values()):
            return None
        try:
            outlook = None
            if not self._on_host:
                outlook = forecast_for(self._route, self._plan, "all", True).outlook()
            program = self._program(outlook)
        except Overwrites:
            raise
        except Exception:  # The interpreter runs more, and reports a rule's own faults.
            return None
        sharing = any(type(step) not in (Stretch, Pass) for step in program.instructions)
        return program if program.self_contained and not sharing else None

    def _program(self, outlook: Outlook | None) -> Program:
        return program_for(self._route, self._plan, self.layout, self._backend, outlook, "update")

    def _scalars(self, program: Program, groups: GroupValues, sight: Sight | None) -> ScalarStore:
        first = self._first
        if first is None or first[0] is not program or first[1] is not groups:
            first = program, groups, program.first_scalars(self._present, groups)
            if not any([isinstance(value, Tensor) for value in groups.values()]):
                self._first = first
        return first[2].copy(None if sight is None else sight.numbers)

    def _run(self, program: Program, pass_: Pass, table: Table) -> Work:
        known: list[Any] = [table.scalars.numbers(flag) for flag in pass_.flags]
        key = pass_, tuple([None if numbers is None else bytes(numbers) for numbers in known])

        def shared() -> Work:
            with building():
                return program.work_for(self._leaves).get(
                    key, partial(pass_.work, self._leaves, key[1])
                )

        work = self._work.get(key, shared)
        work(table)
        return work

    def __call__(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        state: Sequence[Tensor],
        inputs: Mapping[str, Any],
        groups: GroupValues,
        unchanged: Callable[[], bool],
    ) -> tuple[list[Tensor | None], list[Tensor]] | None:
        """The updates and the next flat state, or None if the interpreter must take this step.

        Args:
            groups: The values of the plan's overrides.
            unchanged: Whether the tensors still lie as they did. It is asked after users' code.
        """
        program, plan, sight = self.program, self._plan, None
        assert program is not None
        given: Given = {}
        if self._on_host:
            for on in program.listening:
                shared = {on.stage.name: self.layout.nested(state, on.stage.name, per_leaf=False)}
                given |= interpreter.given(plan, on, shared, inputs)
        else:
            forecast = forecast_for(self._route, plan, "all", True)
            held = partial(self.layout.tensors_of, state)
            sight = forecast.look(held, self._present, inputs, groups)
            program, given = self._program(sight.outlook), sight.given

        tensors: list[Any] = [*params, *grads, *[None] * program.layout.temporaries, *state]
        if program.listening:
            trees = self._place_trees(program, tensors, inputs)
            if _is_followed([*given.values(), *trees]) or not all(map(is_walkable, trees)):
                return None
            if program.calls_users and not unchanged():
                return None
        addresses = array("q", [0 if t is None else t.data_ptr() for t in tensors])
        table = Table(tensors, addresses, self._scalars(program, groups, sight))
        for key, value in given.items():
            table.scalars.put(key, value)

        program.load(table)
        for instruction in program.instructions:
            if isinstance(instruction, Pass):
                self._run(program, instruction, table)
            elif isinstance(instruction, Stretch):
                instruction.run(table)
        last = self._run(program, program.last, table)

        for place, home in last.replaced.items():
            tensors[home] = tensors[place]
        for homes in program.changed:
            old = tensors[homes[0]]
            # Views of one tensor take half as long to make as tensors of their own.
            parts = (
                old.new_empty(len(homes), *old.shape).unbind() if homes[1:] else [empty_like(old)]
            )
            for home, part in zip(homes, parts, strict=True):
                tensors[home], addresses[home] = part, part.data_ptr()
        program.store(table)
        after, first = tensors[program.layout.state_start :], program.layout.place(RESULT, 0)
        if sight is not None:
            sight.remember(partial(self.layout.tensors_of, after))
        return tensors[first : first + len(params)], after

    def _place_trees(
        self, program: Program, tensors: list[Any], inputs: Mapping[str, Any]
    ) -> list[Tensor]:
        """Put the inputs that are trees in the table, laid out like the parameters."""
        count, placed = len(self._leaves), []
        params, grads = tensors[:count], tensors[count : 2 * count]
        for on in program.listening:
            for operand, tree in trees_for(self._plan, on.stage, inputs, params, grads).items():
                for i, tensor in tree.items():
                    if not memory.is_freed(tensor) and memory.obstacle(tensor, params[i]):
                        tensor = memory.plain_copy(tensor, params[i])
                    tensors[program.layout.place(Temporary("", operand), i)] = tensor
                    placed.append(tensor)
        return placed
