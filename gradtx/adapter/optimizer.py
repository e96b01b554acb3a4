"""`Optimizer`: a chain that goes wherever a `torch.optim.Optimizer` does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.adapter import settings, torch_format
from gradtx.adapter.checkpoint import LoadReport, Match, as_numbers, header_of, lacks_float64
from gradtx.adapter.driver import Driver
from gradtx.adapter.ledger import COUNTER
from gradtx.adapter.parameters import params_in, reset_gradients
from gradtx.adapter.scaling import SCALER_INPUTS
from gradtx.api.transform import Transform, clean_transform
from gradtx.core.form import copy_of
from gradtx.core.torch_private import has_step_pre_hooks, run_hooks, with_hooks
from gradtx.core.tree import NAMESPACE
from gradtx.engine.choice import Fused, clean_fused
from gradtx.engine.explain import explain
from gradtx.plan.describe import Table, Text, describe
from gradtx.plan.lower import lower
from gradtx.plan.state import State


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a chain.

    Args:
        params: A module, `named_parameters()`, `parameters()`, or group dicts. Without group dicts
            there is one group for each learning rate. A given group's `lr`, `betas`, `momentum`
            and `weight_decay` replace the chain's number for its parameters, never its mask.
        tx: The chain.
        fused: With None, CPU tensors are stepped by compiled kernels, and others by torch's
            multi-tensor operations. With True, CUDA and ROCm tensors get kernels too, by Triton;
            "triton" insists on those. With False, nothing is compiled.
        names: A module in which to look up the names of parameters that come without them.

    >>> model = torch.nn.Linear(3, 1)
    >>> opt = gtx.Optimizer(model, gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(1e-3)))
    >>> model(torch.ones(3)).sum().backward()
    >>> opt.step()
    >>> float(opt.metrics()["grad_norm"])
    2.0
    """

    def __init__(
        self,
        params: Any,
        tx: Transform,
        *,
        fused: Fused = None,
        names: torch.nn.Module | None = None,
    ) -> None:
        driver = Driver(clean_transform(tx, "Optimizer: tx"), clean_fused(fused))
        roster = driver.ledger.roster
        groups, given = roster.groups_of(params)
        if names is not None:
            roster.look_up(groups, names)
        if len(groups) == 1:
            roster.order = roster.paths(groups)
        if not given:
            groups = settings.by_rate(driver.ledger.route(groups, ()), groups[0])
            if "param_names" in groups[0]:
                roster.looked_up = []
        super().__init__(groups, {})
        self._driver = driver
        route = driver.adopt_groups(self, 0)
        route.warn_of_doubts()
        if given:
            settings.warn_if_decay_is_zeroed(route, self.param_groups)

    @property
    def tx(self) -> Transform:
        """The chain."""
        return self._driver.ledger.tx

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` to leave unscaling and skipping to `step`, and so not to wait."""
        # Whatever runs before our own step has a right to unscaled gradients.
        if type(self).step is not Optimizer.step or has_step_pre_hooks(self):
            return False
        # Lightning asks too, and on a yes it would refuse `gradient_clip_val`. On a no it unscales
        # and clips, and the scaler then leaves only the skipping to us.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return "lightning" not in asker.partition(".")[0]

    def __getstate__(self) -> dict[str, Any]:
        # As torch does, leave out hooks and what schedulers patch in; but keep a subclass's own.
        patched = ("step", "_opt_called")
        kept = self.__dict__.items()
        return {k: v for k, v in kept if k not in patched and not k.startswith("_optimizer_")}

    def __repr__(self) -> str:
        hidden = ("params", "param_names", "gradtx")
        lines = [f"{self.tx!r},", f"fused={self._driver.fused},"]
        for n, group in enumerate(self.param_groups):
            values = ", ".join(f"{k}={v!r}" for k, v in group.items() if k not in hidden)
            lines.append(f"group {n}: {len(group['params'])} parameters, {values}")
        return f"{type(self).__name__}(\n" + "".join(f"    {line}\n" for line in lines) + ")"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. What it does not set comes from the chain."""
        groups, group = self.param_groups, param_group
        # In torch's constructor the groups are clean, and torch's own checks take quadratic time.
        constructed = hasattr(self, "_driver")
        if constructed:
            self._driver.ledger.roster.follow(groups)
            group = self._driver.ledger.roster.cleaned([group], groups, as_named=False)[0]
        if not all(param.is_leaf or param.retains_grad for param in group["params"]):
            raise ValueError("can't optimize a non-leaf Tensor")
        groups.append(group)
        if not constructed:
            return
        try:
            self._driver.adopt_groups(self, len(groups) - 1)
        except Exception:
            groups.pop()
            raise

    @with_hooks
    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        """Run `closure`, step on the gradients, and return what `closure` returned.

        `inputs` go to the stages. The closure serves a stage that needs `loss` or `value_fn`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if closure is not None or inputs:
            roster = self._driver.ledger.roster
            inputs = roster.inputs_for(
                self._driver.inputs, self.param_groups, closure, loss, inputs
            )
        try:
            with torch.set_grad_enabled(False):
                self._driver.step(self, inputs)
        except BaseException:
            for name in SCALER_INPUTS:  # The scaler would leave them, for the next step to apply.
                self.__dict__.pop(name, None)
            raise
        return loss

    def zero_grad(self, set_to_none: bool = True, *, only: Any = None) -> None:
        """Reset the gradients: all of them, or with `only=` those of that branch of a partition."""
        if only is None:
            super().zero_grad(set_to_none)
        else:
            route = self._driver.survey(self).route
            reset_gradients(route, params_in(self.param_groups), only, set_to_none)

    @torch.no_grad()
    def observe(self, **events: Any) -> None:
        """Tell the chain news between steps, such as `anchor=model` or `metric=value`."""
        self._driver.observe(self, events)

    def eval(self) -> None:
        """Put the evaluation weights in the model, if the chain keeps any, until `train()`."""
        self._driver.swap_weights(self, evaluating=True)

    def train(self) -> None:
        """Put the training weights back in the model."""
        self._driver.swap_weights(self, evaluating=False)

    def metrics(self) -> dict[str, Tensor]:
        """What the last step recorded: `lr`, `grad_norm` (each per label), `skipped_steps`."""
        return self._driver.ledger.metrics(header_of(self.param_groups) or {})

    def describe(self, *, max_names: int = 12) -> Table:
        """A table of which parameters get which treatment, with the groups' present numbers."""
        route, hyperparameters, _, running, _ = self._driver.survey(self)
        replaced = {}
        for key, stages in settings.users(route).items():
            values = hyperparameters.values(self.param_groups, key)
            group_of = enumerate(hyperparameters.group_of)
            own = {i: values[n] for i, n in group_of if values[n] is not None}
            replaced.update({(stage.name, key): own for stage in stages})
        return describe(route, max_names, running[1:], replaced)

    @torch.no_grad()
    def explain(self, *, code: bool = False) -> Text:
        """How a step runs: its passes, their stages and back ends, and why a stage does not fuse.

        With `code`, also the plan's steps and the generated code.
        """
        driver = self._driver
        route, hyperparameters, reading, stages, shared = driver.survey(self)
        plan = lower(route, stages, None, reading.overrides, hyperparameters.previews)
        state = driver.ledger.gather(route, stages, self.state, shared) if self.state else None
        return explain(
            route, plan, driver.fused, code, state, [p.grad for p in route.leaves.tensors]
        )

    @torch.no_grad()
    def functional_state(self) -> State:
        """A copy of the state as `tx.update` takes it, for `params_of(model)`.

        Numbers that groups or torch's schedulers have changed are not in it: they belong to the
        chain that it is used with.
        """
        state = self._driver.complete_state(self)[-1]
        copied: Any = {k: v for k, v in state.items() if k != COUNTER}
        return optree.tree_map(copy_of, copied, namespace=NAMESPACE)  # type: ignore[arg-type,return-value]

    @torch.no_grad()
    def load_functional_state(self, state: State) -> None:
        """Go on from a copy of a state that `tx.init` or `tx.update` returned."""
        self._driver.install(
            self,
            [{}] * len(self.param_groups),
            *self._driver.ledger.from_functional(self.param_groups, state),
        )

    @torch.no_grad()
    def to_torch(self) -> torch.optim.Optimizer:
        """A torch.optim `SGD`, `Adam` or `AdamW` that goes on from here, with a copy of the state.

        A group is split where a mask splits it. Stages that torch lacks, such as clipping, are left
        out with a warning, and a scheduled rate stays at its next value.
        """
        survey, state = self._driver.complete_state(self)
        return torch_format.exported(survey.route, survey.stages, self.param_groups, state)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, in torch's layout. As in torch, its tensors are the live ones."""
        if self._driver.ledger.early:  # An anchor set before the first step belongs in it too.
            self._driver.start(self)
        self._driver.ledger.roster.follow(self.param_groups)
        saved = super().state_dict()
        header = dict(header_of(self.param_groups) or {})  # Distributed loading writes into this.
        if lacks_float64(self.param_groups):
            header = as_numbers(header)
            saved["state"] = {key: as_numbers(held) for key, held in saved["state"].items()}
        for group in saved.get("param_groups", ()):
            group.update({"gradtx": header} if "gradtx" in group else {})
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load a copy of a checkpoint, matched by name where there are names.

        It may be from torch.optim's `SGD`, `Adam` or `AdamW`, if the chain matches that.
        One from another chain or model is refused, and changes nothing. With `strict=False`,
        what matches is loaded and the rest is reported.
        """
        saved = run_hooks(self, "load_state_dict_pre", dict(state_dict))
        driver = self._driver
        driver.ledger.roster.follow(self.param_groups)
        match = Match(saved, self.param_groups, driver.ledger)
        route, header = match.route(), header_of(saved["param_groups"])
        groups, entries = match.group_values(route), match.entries()
        if header is None:
            header, entries = torch_format.imported(match, route, groups)
        store, shared = match.state(route, header, entries)
        if strict:
            match.report.refuse()
        driver.install(self, groups, store, shared)
        run_hooks(self, "load_state_dict_post")
        return match.report
