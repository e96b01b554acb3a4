"""`Optimizer`: a chain that goes wherever a `torch.optim.Optimizer` does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.adapter import evaluation
from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.buffers.limits import refuse_other_parameters
from gradtx.adapter.groups import regroup
from gradtx.adapter.groups.chain import STRUCTURE, defaults_of, refuse_zeroed_decay, users
from gradtx.adapter.groups.shown import without_stand_ins
from gradtx.adapter.groups.table import Row, admit, fill, is_written
from gradtx.adapter.inputs import SCALER_INPUTS
from gradtx.adapter.names import HEADER, Group, ParameterNames, params_in, spans
from gradtx.adapter.parameter_state import ParameterState, stored
from gradtx.adapter.run_state import RunState
from gradtx.adapter.stepper import Stepper
from gradtx.addons.backward import BackwardStepper
from gradtx.addons.backward_limits import refuse_ranks
from gradtx.addons.branch import Branch
from gradtx.addons.closure import run_closure
from gradtx.api.evaluation import masters, widened
from gradtx.api.transform import Transform, clean_transform
from gradtx.checkpoint import loading, pickles
from gradtx.checkpoint.changes import load_master_params, refuse_evaluating
from gradtx.checkpoint.format import saved_header, written
from gradtx.checkpoint.older import upgraded_pickle
from gradtx.checkpoint.report import LoadReport
from gradtx.checkpoint.to_torch import exported
from gradtx.core.record import same
from gradtx.core.tensors.form import copy_of
from gradtx.core.torch_private import run_hooks, with_hooks
from gradtx.core.trees.leaves import NAMESPACE
from gradtx.graph.tracer import building
from gradtx.parts.holding import may_be_partial, refuse_rates_in_one_group
from gradtx.program.choice import Fused, clean_flag, clean_fused
from gradtx.routing.options import check_options
from gradtx.routing.route import Route
from gradtx.state.schema import State


class Optimizer(ChainOptimizer):
    """A `torch.optim.Optimizer` that runs a chain.

    A step leaves each parameter's storage and strides as they are, and its `.grad` too, but for a
    `GradScaler`'s scale. Lazy modules may be given before their first forward.

    Args:
        params: A module, `named_parameters()`, `parameters()`, or group dicts. Without group dicts
            there is one group for each learning rate. A given group's `lr`, `betas`, `momentum`
            and `weight_decay` replace the chain's number for its parameters, never its mask.
        tx: The chain.
        fused: With None, CPU tensors are stepped by compiled kernels, and others by torch's
            multi-tensor operations. With True, CUDA and ROCm tensors get kernels too, by Triton;
            "triton" insists on those. With False, nothing is compiled.
        names: A module in which to look up the names of parameters that come without them.
        in_backward: Step each leaf inside `backward()`, soon after its gradient has arrived, and
            free that gradient. `step()` must follow each backward, and ends the step. Stages that
            need all the leaves first are refused, as are DDP and `GradScaler`. FSDP2 works.
        master_weights: Keep the digits that bfloat16 and float16 leaves lack, in 2 more bytes an
            element, unless the chain has `keep_master_weights` or `round_stochastically` for them.
            With False, an update below half the gap between two 16-bit values is lost.
        whole_model: On several ranks, says that unnamed group dicts have all the parameters, as
            under DDP, and not one rank's share. Where that is in doubt and matters, an error asks.
        capturable: Keep all counts on the device, so that a CUDA graph can capture `step()`.

    >>> model = torch.nn.Linear(3, 1)
    >>> opt = gtx.Optimizer(model, gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(1e-3)))
    >>> model(torch.ones(3)).sum().backward()
    >>> opt.step()
    >>> float(opt.metrics()["grad_norm"])
    2.0
    """

    _is_built_by_others = False

    def __init__(
        self,
        params: Any,
        tx: Transform,
        *,
        fused: Fused = None,
        names: torch.nn.Module | None = None,
        in_backward: bool = False,
        master_weights: bool = True,
        whole_model: bool = False,
        capturable: bool = False,
    ) -> None:
        run_state = RunState(
            clean_transform(tx, "Optimizer: tx"),
            clean_fused(fused),
            clean_flag(master_weights, "master_weights"),
            clean_flag(capturable, "capturable"),
        )
        groups, given = run_state.names.groups_of(params)
        if clean_flag(in_backward, "in_backward"):
            refuse_ranks(params_in(groups), run_state.names.paths(groups))
        if given:
            refuse_zeroed_decay(run_state.tx, groups)
        if names is not None:
            run_state.names.look_up(groups, names)
        run_state.names.may_be_partial = may_be_partial(
            groups,
            run_state.names.model,
            whole_model=whole_model,
            as_groups=given,
            by_others=self._is_built_by_others,
        )
        if given and run_state.names.may_be_partial:
            refuse_rates_in_one_group(run_state.tx, groups)
        if len(groups) == 1:
            run_state.names.order = run_state.names.paths(groups)
        if not given:
            made = [Row(is_made=True)]
            parts = regroup.parts_by_rate(run_state.route_over(groups, ()), groups, made, ())
            groups, _, _, run_state.names = regroup.rearranged(groups, made, run_state.names, parts)
        super().__init__(groups, {})
        self.state = defaultdict(ParameterState)
        self._take_on(run_state, in_backward)
        self._set_defaults(self._adopt([], groups, run_state.names, is_made=not given))

    def _take_on(self, run_state: RunState, in_backward: bool) -> None:
        self._run_state = run_state
        self._stepper = BackwardStepper(run_state, self) if in_backward else Stepper(run_state)
        # As in torch: a `GradScaler` then leaves unscaling and skipping to `step`.
        self._step_supports_amp_scaling = run_state.fused is True

    def _adopt(
        self, before: list[Group], added: list[Group], names: ParameterNames, is_made: bool = False
    ) -> Route:
        """Check some further groups, give them the chain's numbers, and take them in."""
        run_state, groups = self._run_state, [*before, *added]
        if not all(param.is_leaf or param.retains_grad for param in params_in(added)):
            raise ValueError("can't optimize a non-leaf Tensor")
        route = run_state.route_over(groups, run_state.with_state(self), names=names)
        run_state.refuse_misuse(route)
        check_options(route, names.model)
        if not before:
            refuse_other_parameters(route, names)
        rows = list(run_state.numbers.rows(before))
        for n, span in list(enumerate(spans(groups)))[len(before) :]:
            rows.append(Row(is_made=True) if is_made else admit(route, groups[n], n, span))
            fill(route, groups[n], n, span, rows[n])
        self.param_groups[:] = groups
        run_state.commit_groups(self, regroup.Regrouped(groups, rows, [*range(len(groups))], names))
        run_state.refresh(self, route)
        BackwardStepper.yield_to(self._stepper, params_in(added))
        return route

    def _set_defaults(self, route: Route) -> None:
        """Only keys that the chain uses, since schedulers go by them. A schedule has its number."""
        groups = map(without_stand_ins, reversed(self.param_groups))
        shown = {key: group[key] for group in groups for key in users(route) if key in group}
        constants = defaults_of(route)
        if all(is_written(group, "lr") for group in self.param_groups):
            del constants["lr"]
        for key in self._run_state.defaults:
            self.defaults.pop(key, None)
        self._run_state.defaults = {k: v for k, v in shown.items() if v is not None} | constants
        self.defaults.update(self._run_state.defaults)

    def __getstate__(self) -> dict[str, Any]:
        # As torch does, leave out hooks and what schedulers patch in; but keep a subclass's own.
        own = ("step", "_opt_called", "_run_state", "_stepper")
        kept = {k: v for k, v in vars(self).items() if k not in own}
        kept = {k: v for k, v in kept.items() if not k.startswith("_optimizer_")}
        state = {
            k: stored(e) if isinstance(e, ParameterState) else e for k, e in self.state.items()
        }
        data = pickles.as_data(self._run_state, self.param_groups)
        return {**kept, "state": state, pickles.KEY: data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded_pickle(state)
        data = state.pop(pickles.KEY, None)
        super().__setstate__(state)
        self.state = defaultdict(ParameterState, self.state)
        for param in params_in(self.param_groups):
            if param in self.state:
                self.state[param] = ParameterState(self.state[param], param.is_complex())
        if data is not None:
            self._take_on(pickles.from_data(RunState, data, self.param_groups), data["in_backward"])

    def __repr__(self) -> str:
        lines = [f"{self.tx!r},", f"fused={self._run_state.fused},"]
        if self._run_state.hooks:
            lines.append("in_backward=True,")
        if not self._run_state.master_weights:
            lines.append("master_weights=False,")
        if self._run_state.capturable:
            lines.append("capturable=True,")
        for n, group in enumerate(self.param_groups):
            shown = [key for key in group if key == "name" or key not in STRUCTURE]
            values = ", ".join(f"{key}={group[key]!r}" for key in shown)
            lines.append(f"group {n}: {len(group['params'])} parameters, {values}")
        return f"{type(self).__name__}(\n" + "".join(f"    {line}\n" for line in lines) + ")"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. What it does not set comes from the chain, or from edits to `defaults`."""
        # In torch's constructor the groups are clean, and torch's own checks take quadratic time.
        if not hasattr(self, "_run_state"):
            self.param_groups.append(param_group)
            return
        run_state = self._run_state
        run_state.refuse_open_step()
        groups, names = run_state.groups(self), run_state.names.fork()
        [group] = names.cleaned([param_group], groups, as_named=False)
        for key, value in self.defaults.items():
            if not same(value, run_state.defaults.get(key, False)):
                group.setdefault(key, value)
            elif group.get(key) is value and any(is_written(other, key) for other in groups):
                del group[key]  # It was copied from the defaults, and stands for the schedule.
        self._adopt(groups, [group], names)

    @with_hooks
    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        """Run `closure`, step on the gradients, and return what `closure` returned.

        `inputs` go to the stages. The closure serves a stage that needs `loss` or `value_fn`.
        Its further runs work on copies of the model's buffers. If the optimizer was not given the
        model or `names=`, buffers of your own move at each run.
        """
        loss = None
        if closure is not None or inputs:
            loss, inputs = run_closure(self._run_state, self, closure, inputs)
        try:
            with torch.set_grad_enabled(False):
                self._stepper.step(self, inputs)
        except BaseException:
            for name in SCALER_INPUTS:  # The scaler would leave them, for the next step to apply.
                self.__dict__.pop(name, None)
            raise
        return loss

    def eval(self) -> None:
        """Put the evaluation weights in the model, if the chain keeps any, until `train()`.

        A step before that raises. Save the optimizer with the model: it has the training weights.
        """
        evaluation.to_evaluation(self._run_state, self)

    def train(self) -> None:
        """Put the training weights back. Weights that were changed since `eval()` stay.

        Averaged buffers come back too. Those that were changed stay only if weights were too, as
        by a load, so a forward between the two calls leaves no trace in them.
        """
        evaluation.warn_of_changed(evaluation.to_training(self._run_state, self))

    def evaluating(self) -> AbstractContextManager[None]:
        """A `with` block in which the model has its evaluation weights, as after `eval()`.

        The earlier mode comes back at its end, also after an exception, so blocks may nest.

        >>> model = torch.nn.Linear(3, 1)
        >>> opt = gtx.Optimizer(model, gtx.average_params(gtx.sgd(0.1)))
        >>> with opt.evaluating():
        ...     prediction = model(torch.ones(3))
        """
        return evaluation.evaluating(self.eval, self.train, lambda: self._run_state.evaluating)

    def share_memory(self) -> None:
        """Make the slots now, in shared memory, for Hogwild workers. Counts stay each one's own."""
        self._stepper.prepare(self, {})
        for entry in self.state.values():
            for slot in [value for value in entry.values() if getattr(value, "ndim", 0)]:
                slot.share_memory_()

    def set_chain(self, tx: Transform) -> LoadReport:
        report = super().set_chain(tx)
        self._set_defaults(self._run_state.route(self))
        return report

    def branch(self, label: str) -> torch.optim.Optimizer:
        """A partition's branch as an optimizer of its own, for a torch scheduler to drive.

        It shares its groups and state with this one. Its `step` is `step(only=label)`. A group
        with parameters both in and out of the branch is split in two.
        """
        return Branch(self, label)

    @torch.no_grad()
    def master_params(self) -> dict[str, Tensor]:
        """A copy of the parameters by name, with float32 in place of 16 bits, for export.

        It has the digits that the masters have kept. After `eval()` it has the evaluation
        weights. Sharded parameters give sharded tensors.
        """
        run_state = self._run_state
        route = run_state.route(self)
        if self.state or run_state.early:
            survey, state = run_state.complete_state(self)
            route = survey.route
            if run_state.evaluating:
                route = route.holding(evaluation.training_weights(self, route.leaves.tensors))
            found = masters(route, survey.stages, state, run_state.evaluating)
        else:
            found = [widened(param, param) for param in route.leaves.tensors]
        return dict(zip(route.leaves.paths, found, strict=True))

    @building()
    def load_master_params(self, weights: Any) -> None:
        """Set the parameters from float32 `weights`, and keep the other digits in their masters.

        `weights` is a module, a state dict or what `master_params` returned, matched by name.
        Entries of other names, such as buffers, are ignored. The rest of the state stays.
        """
        load_master_params(self._run_state, self, weights)

    @torch.no_grad()
    def functional_state(self) -> State:
        """A copy of the state as `tx.update` takes it, for `params_of(model)`.

        Numbers that groups or torch's schedulers have changed are not in it: they belong to the
        chain that it is used with. Nor are the default masters: `master_params` has their digits.
        Nor are the averages of buffers, which start afresh after `load_functional_state`.
        """
        survey, state = self._run_state.complete_state(self)
        own = {stage.name for stage in survey.stages if stage.hidden}
        copied: Any = {k: v for k, v in state.items() if k not in own}
        return optree.tree_map(copy_of, copied, namespace=NAMESPACE)  # type: ignore[arg-type,return-value]

    @torch.no_grad()
    def load_functional_state(self, state: State) -> None:
        """Go on from a copy of a state that `tx.init` or `tx.update` returned."""
        loading.from_functional(self._run_state, self, state).commit(self._run_state, self)

    @torch.no_grad()
    def from_torch(
        self, *optimizers: torch.optim.Optimizer, strict: bool = True, step: int | None = None
    ) -> LoadReport:
        """Go on from a copy of the state and numbers of torch optimizers over the same parameters.

        Stages and parameters that they lack stay as they are. A difference in the maths is refused,
        or with `strict=False` reported. Schedules go on from their step count, or from `step`.
        The chain's masks hold. A proximal term still needs its anchor from `observe`.
        """
        for given in optimizers or [None]:
            if not isinstance(given, torch.optim.Optimizer) or HEADER in given.param_groups[0]:
                raise TypeError(
                    f"from_torch takes one or more of torch.optim's optimizers; got {type(given)}. "
                    "A checkpoint, or the state_dict() of a gradtx one, goes to load_state_dict"
                )
        refuse_evaluating(self._run_state)
        load = loading.from_optimizers(self._run_state, self, optimizers, step)
        report = load.settle(strict)
        load.commit(self._run_state, self)
        return report

    @torch.no_grad()
    def to_torch(self, *, strict: bool = True) -> torch.optim.Optimizer:
        """A torch.optim `SGD`, `Adam` or `AdamW` that goes on from here, with a copy of the state.

        A group is split where a mask splits it. A chain with more than torch has is refused. With
        `strict=False`, clips, penalties and gates are left out, and a scheduled rate stays at its
        next value.
        """
        survey, state = self._run_state.complete_state(self)
        return exported(survey.route, survey.stages, self.param_groups, state, strict)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, in torch's layout. As in torch, its tensors are the live ones."""
        run_hooks(self, "state_dict_pre")
        header = saved_header(self._run_state, self)
        saved = written(self.param_groups, self.state, header)
        return run_hooks(self, "state_dict_post", saved)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load a copy of a checkpoint, matched by name where there are names.

        It may be from a class of torch.optim, if the chain matches that. One from another recipe or
        model, or one that is incomplete, is refused and changes nothing; but clips, `track_norm`
        and wrappers that skip steps may be added or removed. With `strict=False`, what matches is
        loaded, as `set_chain` matches it, and the rest is reported.
        """
        saved = run_hooks(self, "load_state_dict_pre", dict(state_dict))
        load = loading.from_checkpoint(self._run_state, self, saved)
        report = load.settle(strict)
        load.commit(self._run_state, self)
        run_hooks(self, "load_state_dict_post")
        return report
