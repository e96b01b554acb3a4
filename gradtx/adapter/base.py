"""What `Optimizer` and `wrap` both offer besides torch's methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.adapter import state as layout
from gradtx.adapter.groups.chain import users
from gradtx.adapter.names import params_in
from gradtx.adapter.run_state import RunState
from gradtx.adapter.stepper import Stepper
from gradtx.addons.backward import BackwardStepper
from gradtx.addons.inspecting import inspect_step
from gradtx.api.transform import Transform, clean_transform
from gradtx.checkpoint import changes
from gradtx.checkpoint.report import LoadReport
from gradtx.core.select import Labels
from gradtx.graph.tracer import building
from gradtx.inspection.report import Inspection
from gradtx.recording.retracing import graphs_for
from gradtx.run.explain import explain
from gradtx.state.describe import Text, TextTable, describe


class ChainOptimizer(torch.optim.Optimizer):
    """A torch optimizer with a chain in it."""

    _run_state: RunState
    _stepper: Stepper

    @property
    def tx(self) -> Transform:
        """The chain."""
        return self._run_state.tx

    def zero_grad(self, set_to_none: bool = True, *, only: Any = None) -> None:
        """Reset the gradients: all of them, or with `only=` those of that branch of a partition."""
        if only is None:
            if isinstance(self._stepper, BackwardStepper):
                self._stepper.drop_gradients()
            super().zero_grad(set_to_none)
            return
        included, params = self._run_state.route(self).included(only), params_in(self.param_groups)
        for param in [params[i] for i in included or ()]:
            param.grad = None if set_to_none or param.grad is None else param.grad.detach().zero_()

    @torch.no_grad()
    def observe(self, **events: Any) -> None:
        """Tell the chain news between steps, such as `anchor=model` or `metric=value`."""
        self._run_state.observe(self, events)

    def metrics(self) -> dict[str, Tensor]:
        """The last step's `lr`, `grad_norm` and so on, also if a gate skipped it."""
        return self._run_state.metrics(self)

    def describe(self, *, max_names: int = 12) -> TextTable:
        """A table of which parameters get which treatment, with the groups' present numbers."""
        route, reader, _, running, _ = self._run_state.survey(self)
        replaced = {}
        if self._run_state.steps:
            for key, stages in users(route).items():
                values = self._run_state.numbers.values(self.param_groups, key)
                group_of = enumerate(reader.group_of)
                own = {i: values[n] for i, n in group_of if values[n] is not None}
                replaced.update({(stage.name, key): own for stage in stages})
        return describe(route, max_names, running[1:], replaced)

    def inspect(
        self, closure: Callable[[], Any] | None = None, *, by: Labels = None, **inputs: Any
    ) -> Inspection:
        """What `step` would do now, measured after each stage, for each leaf or `by` some labels.

        Call it between `backward` and `step`, and under a `GradScaler` after `unscale_`. It changes
        nothing, and holds the results of only a few leaves at a time. With sharded parameters,
        every rank must call it. No privacy accounting covers what it shows.

        A `closure` is run as by `step`, but the gradients and torch's generators are put back, and
        so are the model's buffers if the optimizer was given the model.
        """
        return inspect_step(self._run_state, self, closure, by, inputs)

    @torch.no_grad()
    def explain(self, *, code: bool = False) -> Text:
        """How a step runs: its passes, their stages and back ends, and why a stage does not fuse.

        With `code`, also the graphs and the generated code.
        """
        run_state = self._run_state
        route, _, reading, stages, _ = run_state.survey(self)
        previews = run_state.numbers.previews
        graphs = graphs_for(route, stages, None, reading.overrides, previews)
        state = (
            run_state.complete_state(self)[1] if layout.has_stepped(run_state.store(self)) else None
        )
        grads = [param.grad for param in route.leaves.tensors]
        return explain(
            route, graphs, run_state.target_for(route), code, state, grads, in_place=run_state.steps
        )

    @building()
    def set_chain(self, tx: Transform) -> LoadReport:
        """Go on with another chain, whose stages keep the state of those of the same rule.

        Counts and schedule positions go on. The groups take the numbers that the chain changes,
        except those that they were given. Returns a report of what starts afresh or was dropped.
        Groups that gradtx made are made again, one for each rate. Where that merges groups whose
        numbers differ, the chain's number holds.
        """
        return changes.set_chain(self._run_state, self, clean_transform(tx, "set_chain: tx"))

    @building()
    def replace_param(
        self, old: Tensor, new: Tensor, rows: Sequence[int] | Tensor | None = None
    ) -> None:
        """Train `new` in place of `old`, which may be the same object after a resize.

        `rows[i]` is the old row that row `i` goes on from, or -1 for a fresh one. By default the
        leading rows stay. The leaf's step count goes on. Factored and int8 state follow the rows,
        and keys that others have added come along unchanged.
        """
        changes.Replacement(self._run_state, self, old, new, rows).commit()

    @building()
    def reset_state(self, mask: Any = None) -> None:
        """Start some leaves afresh: those of a selector, module or list; by default all.

        Schedules stay where they are. So do anchors, the digits that masters keep, and the keys
        that others have added to `state`.
        """
        changes.reset_state(self._run_state, self, mask)
