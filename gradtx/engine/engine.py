"""The in-place step of one chain on one model's memory."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.backends.table import ScalarStore, Table
from gradtx.core.form import from_local, pattern_of, working
from gradtx.core.torch_private import copy_each
from gradtx.engine.binding import Binding, Bound, make_writable
from gradtx.engine.gradients import GradientForms
from gradtx.engine.layout import Temporary, state_layout
from gradtx.engine.memory import has_memory
from gradtx.engine.passes import Pass, Work
from gradtx.engine.program import Exchange, OnWholeLeaves, Program, Stretch, program_for
from gradtx.engine.tracing import PATTERN, RESULT, fed_to
from gradtx.plan import interpreter, plan as p
from gradtx.plan.arguments import check_gradients, check_inputs
from gradtx.plan.cache import Recent
from gradtx.plan.lower import lower
from gradtx.plan.route import Route
from gradtx.plan.scalars import StageScalars
from gradtx.plan.stage import Stage
from gradtx.plan.state import State, check

#: The values of the hyperparameters that parameter groups set. To change one, pass a new mapping.
GroupValues = Mapping[p.Scalar, Sequence[float] | Tensor]
_NO_GROUPS: GroupValues = {}


def clean_fused(fused: object) -> bool | None:
    if fused is None or isinstance(fused, bool):
        return fused
    raise ValueError(f"fused must be None (the best for the device), True or False; got {fused!r}")


def compiles(fused: bool | None, scalars: Sequence[Tensor], device: torch.device) -> bool:
    """Whether a program uses LLVM, given the tensors that keep its scalars."""
    return fused is not False and device.type == "cpu" and all(map(has_memory, scalars))


class _Setting(NamedTuple):
    """What the last step found out, and the next can use if its arguments are alike."""

    only: str | tuple[str, ...] | None
    program: Program
    gradients: GradientForms
    work: Recent[Work]
    groups: GroupValues
    #: The scalars before any work.
    scalars: ScalarStore


class Engine:
    """Steps tensors that lie where the parameters of `route`, and `state`, lie now.

    It keeps none of them. Entries of `state` that could not be overwritten are replaced by copies.

    Args:
        stages: Those that run, if not the chain's own choice.
        overrides: The hyperparameters that come as `groups` with each step.
        previews: The stages that also work out their next learning rate.
        in_place: For `step`. Otherwise it is for `transform`.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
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
        make_writable(route, layout, state, self._program(None).written)
        self._binding = Binding(route.leaves, layout, layout.flatten(state))
        self._last: _Setting | None = None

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

    def _begin(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
        groups: GroupValues,
    ) -> _Run:
        only, last = check_inputs(self.route, inputs) if inputs else None, self._last
        same = last is not None and last.only == only
        program = last.program if last and same else self._program(only)
        if program.plan.included is not None:
            grads = [g if i in program.plan.included else None for i, g in enumerate(grads)]
        if last is None or not (same and last.gradients.match(grads)):
            check_gradients(self.route.holding(list(bound.params)), self.stages, grads)
            forms = GradientForms(program.plan, self._binding, bound, grads)
            work = program.work.get(forms.leaves, lambda: Recent(8 * len(program.instructions) + 8))
            last = _Setting(
                only, program, forms, work, groups, _first_scalars(program, forms, groups)
            )
        elif last.groups is not groups:
            last = last._replace(
                groups=groups, scalars=_first_scalars(program, last.gradients, groups)
            )
        self._last = last
        for i in self._binding.made_for_inference if self._in_place else ():
            if grads[i] is not None and not torch.is_inference_mode_enabled():
                raise ValueError(
                    f"{program.plan.paths[i]!r} was made in inference mode, so it cannot be stepped "
                    "outside it; call clone() on it"
                )
        return _Run(last, self._binding, bound, grads, inputs)

    def step(
        self,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
        groups: GroupValues = _NO_GROUPS,
    ) -> ScalarStore:
        """Take one step, under `torch.no_grad()`, and return its scalars.

        Nothing is written until every check has passed, every kernel is compiled and every scalar
        is known, so a step that raises leaves all values as they were.
        """
        run = self._begin(bound, grads, inputs, groups)
        run.write_in_place(run.compute())
        return run.table.scalars

    def transform(
        self, bound: Bound, grads: Sequence[Tensor | None], inputs: Mapping[str, Any]
    ) -> Transformed:
        """Work out a step, under `torch.no_grad()`, and write nothing yet."""
        run = self._begin(bound, grads, inputs, _NO_GROUPS)
        return run.transformed(run.compute())


def _first_scalars(program: Program, gradients: GradientForms, groups: GroupValues) -> ScalarStore:
    scalars = program.scalars.new_store()
    scalars.put(p.present(""), list(map(bool, gradients.present)))
    for key, values in groups.items():
        if key.stage in program.plan.stages:
            scalars.put(key, values)
    return scalars


class Transformed(NamedTuple):
    #: In each parameter's dtype and layout.
    updates: list[Tensor | None]
    #: A gate has kept some leaf from having an update.
    held_back: bool
    #: Writes the next state.
    commit: Callable[[], None]


class _Run:
    """One step in progress."""

    def __init__(
        self,
        setting: _Setting,
        binding: Binding,
        bound: Bound,
        grads: Sequence[Tensor | None],
        inputs: Mapping[str, Any],
    ) -> None:
        self._setting, self._binding, self._bound = setting, binding, bound
        self._grads, self._inputs = grads, inputs
        self._program = program = setting.program
        taken = setting.gradients.take(bound, grads)
        leaves, spare = program.layout.leaves, program.layout.temporaries
        self.table = Table(
            [*bound.local[:leaves], *taken.tensors, *[None] * spare, *bound.local[leaves:]],
            binding.param_addresses
            + taken.addresses
            + array("q", bytes(8 * spare))
            + binding.state_addresses,
            setting.scalars.copy(),
        )
        #: The state's tensors that stages on whole leaves change, each with its next value.
        self._changes: list[tuple[Tensor, Tensor]] = []
        self._users_ran = False

    def compute(self) -> Work:
        """All but the last pass, which it returns ready to run."""
        program, table, state = self._program, self.table, self._bound.state
        for on in program.listening:
            own = {on.stage.name: program.layout.state.nested(state, on.stage.name, per_leaf=False)}
            for key, value in interpreter.given(program.plan, on, own, self._inputs).items():
                table.scalars.put(key, value)
        for i in program.patterned:
            if (grad := self._grads[i]) is not None and grad.is_sparse:
                self._keep(PATTERN, i, working(pattern_of(grad, self._bound.params[i])))
        self._users_ran = program.calls_users
        self._check_memory()
        program.load(table)
        for instruction in program.instructions:
            if isinstance(instruction, Stretch):
                instruction.run(table)
            elif isinstance(instruction, Pass):
                self._work(instruction)(table)
            elif isinstance(instruction, Exchange):
                scalars: Any = table.scalars
                StageScalars(program.plan, instruction.on, scalars).total(
                    instruction.stats, self._bound.params
                )
            else:
                self._on_whole_leaves(instruction)
        return self._work(program.last)

    def _check_memory(self) -> None:
        """A schedule or a closure can do anything, and addresses were read before it ran."""
        if self._users_ran:
            bound, self._users_ran = self._bound, False
            if not self._binding.bind(
                bound.params, bound.state
            ) or not self._setting.gradients.match(self._grads):
                raise RuntimeError(
                    "a parameter, gradient or state tensor was moved or resized during the step, "
                    "by a schedule, stage or closure; write to it in place, as by copy_()"
                )

    def _knows_flags(self) -> bool:
        """Reading a flag from an accelerator would make the step wait for it."""
        return self._program.plan.device.type == "cpu" or self._program.last.goal == "transform"

    def _work(self, pass_: Pass) -> Work:
        self._check_memory()
        flags = pass_.flags(self.table.scalars) if self._knows_flags() else None
        leaves = self._setting.gradients.leaves
        return self._setting.work.get((pass_, flags), lambda: pass_.work(leaves, flags))

    def _keep(self, key: Temporary, i: int, tensor: Tensor) -> None:
        """Put a tensor in the table, for later passes to read."""
        place, what = (
            self._program.layout.place(key, i),
            f"the update of {self._program.plan.paths[i]!r}",
        )
        self.table.tensors[place] = tensor = self._binding.conformed(
            tensor, self._bound.local[i], what
        )
        self.table.addresses[place] = tensor.data_ptr() if has_memory(tensor) else 0

    def _take(self, key: Temporary, i: int) -> Tensor | None:
        place, tensors = self._program.layout.place(key, i), self.table.tensors
        tensor, tensors[place] = tensors[place], None
        return tensor

    def _on_whole_leaves(self, instruction: OnWholeLeaves) -> None:
        program, table, step = self._program, self.table, instruction.step
        on, name, gate = step.on, step.on.stage.name, step.on.stage.level
        if gate and self._knows_flags() and not any(table.scalars.flags(p.live(gate))):
            return
        held, scalars = program.layout.state.nested(self._bound.state, name), table.scalars
        frame = interpreter.Frame(
            program.plan, self._bound.params, {name: held}, scalars, self._inputs
        )  # type: ignore[arg-type]
        if on.stage.rule._batched:  # No pass can run on gradients with an axis of examples.
            raw = {i: table.tensors[program.layout.place(p.GRADIENT, i)] for i in on.places}
            frame.streams[p.Updates(on.stage.index)] = {
                i: g if g is None else working(g) for i, g in raw.items()
            }
        else:
            self._work(instruction.feed)(table)
            for operand in dict.fromkeys(fed_to(on)):
                frame.streams[operand] = {
                    i: self._take(Temporary(name, operand), i) for i in on.places
                }
        self._users_ran = True
        if isinstance(step, p.Reduce):
            for stat, (_, parts) in interpreter.reduce(frame, on).items():
                scalars[p.Scalar(name, stat, "part")] = parts
            return
        updates, changed = interpreter.apply(frame, on)
        for i, update in updates.items():
            self._keep(Temporary(name, None), i, update)
        for key, entry in changed.items():
            pairs = (
                [(held[key][k], t) for k, t in entry.items()]
                if isinstance(entry, dict)
                else [(held[key], entry)]
            )
            self._changes += [
                (old, new.clone() if self._binding.overwrites(new) else new)
                for old, new in pairs
                if new is not old
            ]

    def _write_scalars_and_changes(self) -> None:
        self._program.store(self.table)
        for old, new in self._changes:
            old.copy_(new)

    def write_in_place(self, last: Work) -> None:
        # Autograd cannot see a kernel's writes, and must refuse a stale backward.
        program, tensors = self._program, self.table.tensors
        written = list(map(tensors.__getitem__, last.written + program.stored))
        if self._binding.sharded:
            written += [self._bound.params[i] for i in last.written if i < program.layout.leaves]
        torch.autograd.graph.increment_version(written)
        # The long call goes last: an interrupt during it is raised when all has been written.
        self._write_scalars_and_changes()
        last(self.table)

    def transformed(self, last: Work) -> Transformed:
        last(self.table)
        tensors, params = self.table.tensors, self._bound.params
        results = [self._take(RESULT, i) for i in range(len(params))]
        updates = [
            u if u is None else from_local(u, param)
            for u, param in zip(results, params, strict=True)
        ]
        slots = [(tensors[home], tensors[place]) for place, home in last.replaced.items()]

        def commit() -> None:
            self._write_scalars_and_changes()
            copy_each([old for old, _ in slots], [new for _, new in slots])

        return Transformed(updates, last.held_back, commit)
