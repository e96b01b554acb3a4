"""The in-place step of one chain on one set of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.arguments import check_gradients, check_inputs, scalar_inputs
from gradtx.core.form import PATTERN, bare, dense_gradient, is_sharded, pattern_of, working
from gradtx.core.hyper import is_fixed
from gradtx.core.leafwise import Leafwise, probe_stats
from gradtx.core.maths import Sum
from gradtx.core.ranks import is_distributed
from gradtx.core.route import Route, Stage
from gradtx.core.state import State, check
from gradtx.core.torch_private import copy_each
from gradtx.engine import custody
from gradtx.engine.holders import Whole
from gradtx.engine.layout import GRADIENT, PARAM, kinds_of
from gradtx.engine.passes import Passes, Step
from gradtx.engine.phase import Phase, Task
from gradtx.engine.program import STEP

_FORM = attrgetter("shape", "dtype", "layout", "device", "__class__")
_GIVEN, _REPLACED = "<given>", "<replaced>"


class _Script:
    """A step's scalar work, cut wherever a stage must first see the leaves."""

    def __init__(self) -> None:
        #: Scalar work; then what to do with the leaves, for which stage.
        self.acts: list[tuple[list[Task], str, Any]] = []
        self.phases: dict[int, Phase] = {}
        self.stats: dict[str, Mapping[str, Sum]] = {}
        self.steady: set[sc.Key] = set()
        self.moving: list[tuple[Stage, str, Any]] = []
        self.listening: list[Stage] = []
        self.commits: tuple[list[Tensor], list[sc.Key]] | None = None


class Engine:
    """Overwrites the parameters of `route`, and `state`, whose tensors it may move in memory.

    Nothing is overwritten until every check has passed, every kernel is compiled and every scalar
    is known, so a step that raises leaves all values as they were.
    """

    def __init__(self, route: Route, state: State, fused: bool) -> None:
        self.route, self.state, self.fused = route, state, fused
        self.stages = check(route, state)
        self._fixed: sc.Scalars = {}
        self._replaced: dict[sc.Key, tuple[Sequence[int], Sequence[bool]]] = {}
        self._version = 0
        self._patterned = any(PATTERN in stage.taps.values() for stage in self.stages)
        self._seen: Any = None
        self._patterns: dict[Any, int] = {}
        tensors = route.leaves.tensors
        self._lay_out([(tensor.shape, tensor.dtype) for tensor in tensors])

    @torch.inference_mode(False)
    @torch.no_grad()
    def _lay_out(self, forms: list[tuple[torch.Size, torch.dtype]]) -> None:
        route, state = self.route, self.state
        custody.separate(route, self.stages, state)
        self._fixed.update(custody.hold_scalars(route, self.stages, state))
        for stage in self.stages:
            for name, given in stage.hypers.items():
                if is_fixed(given):
                    values = sc.hyper_by_label(route, stage, name, given, {})
                    self._fixed[stage.name, _GIVEN + name] = values
        kinds = kinds_of(route, self.stages, state, [dtype for _, dtype in forms])
        self._forms, self._scripts = forms, {}  # type: ignore[var-annotated]
        self._passes = Passes(route, self.stages, kinds, state, self.fused)
        self._remember_memory()

    def _remember_memory(self) -> None:
        params = self.route.leaves.tensors
        # `p.data = p.data.T` keeps the address. A vector has no other order.
        self._strided = [param for param in params if param.ndim > 1]
        self._strides = list(map(Tensor.stride, self._strided))
        held = [holder[key] for holder, key in custody.entries(self.state)]
        # Counts are many, and whatever moves them in bulk moves the first and the last too.
        watched = params + [tensor for tensor in held if tensor.ndim] + held[:1] + held[-1:]
        self._plain = [tensor for tensor in watched if not is_sharded(tensor)]
        self._sharded = [tensor for tensor in watched if is_sharded(tensor)]
        self._addresses = self._current_addresses()
        # While these live, no other tensor can be given one of the addresses.
        self._kept = [bare(tensor).detach() for tensor in watched]
        self._passes.moved = False

    def _current_addresses(self) -> list[int]:
        addresses = list(map(Tensor.data_ptr, self._plain))
        if self._sharded:
            addresses += [bare(tensor).data_ptr() for tensor in self._sharded]
        return addresses

    def is_current(self) -> bool:
        """Whether its tensors are still where they were: `.to()` or `.data =` moves them."""
        return (
            self._current_addresses() == self._addresses
            and list(map(Tensor.stride, self._strided)) == self._strides
        )

    def replace(
        self, key: sc.Key, values: Tensor, group_of: Sequence[int], valid: Sequence[bool]
    ) -> None:
        """From now on, leaf `i`'s hyperparameter is `values[group_of[i]]`, where that is valid."""
        if self._replaced.get(key, (None, None))[1] != valid:
            self._scripts.clear()
            self._passes.forget_scalars()
        self._replaced[key] = group_of, valid
        self._fixed[key[0], _REPLACED + key[1]] = values
        self._version += 1

    def _is_replaced(self, stage: Stage, name: str) -> bool:
        if (stage.name, name) not in self._replaced or not stage.members:
            return False
        group_of, valid = self._replaced[stage.name, name]
        return all(valid[group_of[i]] for i in stage.members)

    def _prepare(self, stage: Stage, scalars: sc.Scalars) -> None:
        device = self.route.leaves.device
        for name in stage.hypers:
            key = stage.name, name
            if not self._is_replaced(stage, name):
                scalars[key] = sc.spread(self.route, stage, scalars[stage.name, _GIVEN + name])
            if key not in self._replaced or not stage.members:
                continue
            group_of, valid = self._replaced[key]
            values, used = scalars[key[0], _REPLACED + name], {group_of[i] for i in stage.members}
            if not any(valid[group] for group in used):
                continue
            if len(used) == 1:
                scalars[key] = values[used.pop()]
                continue
            # Leaves outside the stage borrow a member's value, so that no scalar is out of range.
            index = [g if g in used else group_of[stage.members[0]] for g in group_of]
            value = values.index_select(0, torch.tensor(index, device=device))
            if not self._is_replaced(stage, name):
                flags = torch.tensor([valid[group] for group in index], device=device)
                value = torch.where(flags, value, scalars[key])
            scalars[key] = value
        sc.prepare(self.route, stage, scalars)

    def _script(self, included: set[int] | None) -> _Script:
        route, script = self.route, _Script()
        script.steady = {key for key in self._fixed if not key[1].startswith(sc.held(""))}
        tasks: list[Task] = []

        def add(stage: Stage, task: Callable[[sc.Scalars], None]) -> None:
            tasks.append((f"{stage.name}.derive", task))

        def cut(action: str, stage: Stage | None) -> None:
            script.acts.append((tasks.copy(), action, stage))
            tasks.clear()

        for stage in [stage for stage in self.stages if sc.steps(stage, included)]:
            for name, given in stage.hypers.items():
                if not is_fixed(given) and not self._is_replaced(stage, name):
                    script.moving.append((stage, name, given))
            script.listening += [stage] if stage.rule.inputs else []
            add(stage, partial(self._prepare, stage))
            if stage.rule._measures():
                cut("measure", stage)
                if not is_distributed(route.leaves, stage):
                    add(stage, partial(self._total, script, stage))
            add(stage, partial(sc.derive, route, stage, included=included))
            if not stage.rule.elementwise:
                cut("whole", stage)
        cut("step", None)
        return script

    def _total(self, script: _Script, stage: Stage, scalars: sc.Scalars) -> None:
        sc.total(self.route, stage, scalars, script.stats[stage.name])

    def _survey(self, grads: Sequence[Tensor | None], only: Any) -> None:
        """Check gradients unlike the last step's, and note which are there."""
        leaves = self.route.leaves
        check_gradients(self.route, self.stages, grads)
        self._included = included = self.route.included(only)
        forms = [
            (param.shape, old[1] if grad is None else grad.dtype)
            for param, grad, old in zip(leaves.tensors, grads, self._forms, strict=True)
        ]
        if forms != self._forms:
            self.route.checked[0] = None  # It held for the parameters' old shapes.
            check(self.route, self.state)
            self._lay_out(forms)
        self._present = tuple(
            grad is not None and (included is None or i in included) for i, grad in enumerate(grads)
        )
        self._unusual = [
            i
            for i, grad in enumerate(grads)
            if grad is not None
            and (grad.is_complex() or is_sharded(grad) or grad.layout != torch.strided)
        ]
        if len(self._patterns) > 64:
            self._patterns.clear()
        self._version += 1
        self._pattern = self._patterns.setdefault((self._present, only), self._version)
        present = torch.tensor(self._present, dtype=torch.bool, device="cpu")
        present = present.to(leaves.device, non_blocking=True)
        self._fixed["", sc.PRESENT] = self._fixed["", sc.ACTIVE] = present

    def step(self, grads: Sequence[Tensor | None], inputs: dict[str, Any]) -> None:
        """Take one step. Call it under `torch.no_grad()`."""
        if torch.is_inference_mode_enabled():  # Buffers made in that mode could not be reused.
            with torch.inference_mode(False), torch.no_grad():
                return self.step(grads, inputs)
        route, only = self.route, None
        if inputs:
            check_inputs(route, inputs)
            only = inputs.get("only")
            only = only if only is None or isinstance(only, str) else tuple(only)
        seen = [grad if grad is None else _FORM(grad) for grad in grads], only
        if seen != self._seen:
            self._seen = None
            self._survey(grads, only)
            self._seen = seen
        stream = list(grads)
        for i in self._unusual:
            stream[i] = bare(dense_gradient(grads[i], route.leaves.tensors[i]))  # type: ignore[arg-type]
        if only not in self._scripts:
            self._scripts[only] = self._script(self._included)
        script = self._scripts[only]

        scalars = self._fixed.copy()
        for stage, name, given in script.moving:
            held = self.state.get(stage.name)
            scalars[stage.name, _GIVEN + name] = sc.hyper_by_label(route, stage, name, given, held)
        for stage in script.listening:
            for name, value in scalar_inputs(stage, inputs, route.leaves.device).items():
                scalars[stage.name, name] = value
        step = Step(
            scalars, {GRADIENT: stream}, self._present, self._included, self._pattern, script.steady
        )
        if self._patterned:
            pairs = zip(grads, route.leaves.tensors, strict=True)
            step.streams["stream", PATTERN] = [
                g if g is None else pattern_of(g, p) for g, p in pairs
            ]
        later: list[tuple[Tensor, Tensor]] = []
        for n, (tasks, action, stage) in enumerate(script.acts):
            if n not in script.phases:
                script.phases[n] = Phase(tasks, scalars, script.steady, route.leaves.device)
            script.phases[n].run(scalars, self._version)
            if action == "measure":
                self._measure(script, stage, step)
            elif action == "whole":
                later += self._apply_whole(stage, step, inputs)
        self._write(script, step, later)
        return None

    def _leafwise(self, stage: Stage, step: Step) -> Leafwise:
        """The plain runner of a stage that is not elementwise, with its input made whole."""
        if ("input", stage.index) not in step.streams:
            if stage.rule._batched:
                pairs = zip(step.streams[GRADIENT], step.present, strict=True)
                raw: Any = [working(g) if there else None for g, there in pairs]  # type: ignore[arg-type]
                return Leafwise(
                    self.route,
                    stage,
                    self.state.get(stage.name, {}),
                    step.scalars,
                    {stage.index: raw},
                )
            shut = self._passes.is_shut(stage, step.scalars)
            nothing: Any = [None] * len(self.route.leaves)
            step.streams["input", stage.index] = {  # type: ignore[assignment]
                index: nothing if shut else self._passes.emit(stage, index, step)
                for index in {stage.index, *stage.taps.values()}
            }
        streams: Any = step.streams["input", stage.index]
        return Leafwise(self.route, stage, self.state.get(stage.name, {}), step.scalars, streams)

    def _measure(self, script: _Script, stage: Stage, step: Step) -> None:
        if stage.name not in script.stats:
            script.stats[stage.name] = probe_stats(stage, step.scalars, self.route.leaves.device)
        if stage.rule.elementwise:
            self._passes.measure(stage, script.stats[stage.name], step)
        else:
            self._leafwise(stage, step).measure()
        if is_distributed(self.route.leaves, stage):
            self._total(script, stage, step.scalars)

    def _apply_whole(
        self, stage: Stage, step: Step, inputs: dict[str, Any]
    ) -> list[tuple[Tensor, Tensor]]:
        """Run a stage that is not elementwise. Returns what to write to its state."""
        step.streams["stream", stage.index], changed = self._leafwise(stage, step).apply(inputs)
        step.streams.pop(("input", stage.index), None)
        held, pairs = self.state.get(stage.name, {}), []
        for name, entry in changed.items():
            if isinstance(entry, dict):
                pairs += [(held[name][path], value) for path, value in entry.items()]
            else:
                pairs.append((held[name], entry))
        old = {id(target) for target, _ in pairs}
        return [(t, v.clone() if id(v) in old else v) for t, v in pairs if v is not t]

    def _write(self, script: _Script, step: Step, later: list[tuple[Tensor, Tensor]]) -> None:
        jobs = self._passes.jobs(STEP, None, step)
        params, written = self.route.leaves.tensors, []
        for job in jobs:
            job.run(step.streams)
            if PARAM in job.calls[0][0].writes and (self._sharded or isinstance(job.holder, Whole)):
                written += [params[job.holder.members[n]] for n in job.flowing]
        if written:  # Autograd cannot see a kernel's writes, and must refuse a stale backward.
            torch.autograd.graph.increment_version(written)
        if script.commits is None:
            prefix = sc.new("")
            keys = [key for key in step.scalars if key[1].startswith(prefix)]
            homes = [self._fixed[stage, sc.held(name[len(prefix) :])] for stage, name in keys]
            script.commits = homes, keys
        copy_each(script.commits[0], [step.scalars[key] for key in script.commits[1]])
        for target, value in later:
            target.copy_(value)
        if self._passes.moved:
            self._remember_memory()
