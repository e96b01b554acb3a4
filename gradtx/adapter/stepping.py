"""What `Optimizer.step` does: a whole step, or the end of one that backward has begun."""

from __future__ import annotations

import warnings
import weakref
from functools import partial
from typing import Any

import torch

from gradtx.adapter.backward import BackwardHooks
from gradtx.adapter.backward_limits import WAY_OUT
from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.changes import refuse_evaluating
from gradtx.adapter.inputs import step_gradients
from gradtx.adapter.open_step import OpenStep
from gradtx.adapter.parameters import params_in
from gradtx.adapter.scaling import SCALER_INPUTS, scaler_inputs, unscale
from gradtx.adapter.stepper import Stepper
from gradtx.core.trees.leaves import listing
from gradtx.run.executor import Run
from gradtx.run.step_table import Bound

_SCALED = "a GradScaler is in use, since gradients that it may have scaled must wait for step()"


def step(opt: ChainOptimizer, inputs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():  # It runs between the graphs, with its own kernels.
        return torch.compiler.disable(step)(opt, inputs)
    runner = opt._runner
    if not opt.state and runner.is_fake_step(opt):
        runner.start(opt, {}, fake=True)
        return None
    scaling = {} if opt.__dict__.keys().isdisjoint(SCALER_INPUTS) else scaler_inputs(opt)
    if runner.hooks is None:
        _whole_step(opt, inputs, scaling)
    else:
        _step_after_backward(opt, runner.hooks, inputs, scaling)
    return None


def _begin(
    opt: ChainOptimizer, inputs: dict[str, Any], scaled: bool = False
) -> tuple[Stepper, Bound]:
    runner = opt._runner
    refuse_evaluating(runner)
    stepper, bound = runner.ready(opt, inputs, scaled)
    stepper.hyperparameters.refuse_edits(opt.param_groups, runner.header(opt))
    return stepper, bound


def _end(opt: ChainOptimizer, stepper: Stepper, run: Run) -> None:
    runner, schedules = opt._runner, stepper.hyperparameters.schedules
    if schedules.sources:
        schedules.show(opt.param_groups, runner.header(opt), run.step)


def _whole_step(opt: ChainOptimizer, inputs: dict[str, Any], scaling: dict[str, Any]) -> None:
    runner, (stepper, bound) = opt._runner, _begin(opt, inputs, bool(scaling))
    binding, grads = stepper.binding, [param.grad for param in bound.params]
    if inputs:
        inputs = runner.with_own_paths(opt, binding.stages, dict(inputs))
        grads = step_gradients(inputs, runner.names, opt.param_groups, binding)
    run = binding.run(bound, grads, inputs | scaling, stepper.reading.values)
    run.write_in_place()
    if "grad_scale" in scaling:
        unscale([param.grad for param in bound.params], scaling["grad_scale"])
    _end(opt, stepper, run)


def _open_step(optimizer: weakref.ref[ChainOptimizer]) -> OpenStep | None:
    opt = optimizer()
    return None if opt is None else OpenStep(*_begin(opt, {}))


def hook_into_backward(opt: ChainOptimizer) -> None:
    hooks = opt._runner.hooks
    if hooks is not None:
        hooks.begin = hooks.begin or partial(_open_step, weakref.ref(opt))
        hooks.attach(params_in(opt.param_groups))


def _step_after_backward(
    opt: ChainOptimizer, hooks: BackwardHooks, inputs: dict[str, Any], scaling: dict[str, Any]
) -> None:
    if scaling or hooks.surroundings.is_scaled(opt):
        raise ValueError(
            "in_backward=True does not run under a GradScaler, which must see every gradient "
            f"before any is used; train in bfloat16, which needs none, {WAY_OUT}"
        )
    if any(isinstance(newer, BackwardHooks) for newer in hooks.successors):
        raise RuntimeError(
            "a newer optimizer with in_backward=True has some of these parameters, and takes "
            f"their gradients; step that one, or delete it, {WAY_OUT}"
        )
    if hooks.open is None:
        if hooks.surroundings.scalers or hooks.successors:
            cause = "a newer optimizer has its parameters" if hooks.successors else _SCALED
            warnings.warn(f"in_backward=True saves no memory while {cause}", stacklevel=5)
        _whole_step(opt, inputs, {})
        if not hooks.successors:
            ChainOptimizer.zero_grad(opt, only=inputs.get("only"))
    elif inputs:
        raise ValueError(
            f"step() got {listing(list(inputs))}, but with in_backward=True backward has stepped "
            f"already; call step() without inputs to end this step, {WAY_OUT}"
        )
    else:
        begun, run = hooks.open, hooks.open.end()
        hooks.close()
        _end(opt, begun.stepper, run)
        begun.warn_of_edits(opt, opt._runner.header(opt))
    hooks.attach(params_in(opt.param_groups))
