"""`Optimizer.inspect`: an optimizer's next step, as `tx.inspect` would take it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter.inputs import step_gradients
from gradtx.adapter.names import params_in
from gradtx.adapter.run_state import RunState, still_evaluating
from gradtx.addons.closure import Closure, run_closure, sparing_buffers
from gradtx.core.select import Labels
from gradtx.core.tensors.device import same_random_state
from gradtx.inspection.measuring import NextStep, inspect, rows_for
from gradtx.inspection.report import Inspection
from gradtx.state.placement import placed
from gradtx.step.arguments import check_gradients, check_inputs, refuse_freed
from gradtx.step.lower import lower


@contextmanager
def _other_gradients(params: Sequence[Tensor]) -> Iterator[None]:
    """In this block the parameters start without gradients. After it they have their own again."""
    grads = [param.grad for param in params]
    for param in params:
        param.grad = None
    try:
        yield
    finally:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad


def inspect_step(
    run_state: RunState, opt: Optimizer, closure: Closure | None, by: Labels, inputs: dict[str, Any]
) -> Inspection:
    if run_state.hooks is not None:
        raise RuntimeError(
            "with in_backward=True, backward has taken the step and freed the gradients; to "
            "inspect a step, load the checkpoint into an optimizer with in_backward=False"
        )
    if run_state.evaluating:
        raise still_evaluating()
    if closure is None:
        return _inspect(run_state, opt, by, run_closure(run_state, opt, None, inputs)[1])
    if not callable(closure):
        raise TypeError(
            f"inspect's first argument is a closure; got {closure!r}. Pass labels as by="
        )
    params, model = params_in(opt.param_groups), run_state.names.model
    spared = closure if model is None else partial(sparing_buffers, closure, model)
    with _other_gradients(params), same_random_state(params):
        return _inspect(run_state, opt, by, run_closure(run_state, opt, spared, inputs)[1])


@torch.no_grad()
def _inspect(run_state: RunState, opt: Optimizer, by: Labels, inputs: dict[str, Any]) -> Inspection:
    (route, reader, reading, stages, header), state = run_state.complete_state(opt)
    groups, names, leaves = run_state.groups(opt), run_state.names, route.leaves
    if run_state.steps:
        reader.refuse_edits(groups, header)
    inputs = run_state.with_own_paths(opt, stages, inputs)
    grads = step_gradients(inputs, names, groups, leaves, stages)
    if all([grad is None for grad in grads]) and not inputs:
        raise RuntimeError(
            "no parameter has a gradient; call inspect() after backward() and before zero_grad()"
        )
    check_gradients(route, stages, grads)
    refuse_freed(leaves, state, grads)
    plan = lower(route, stages, check_inputs(route, inputs), reading.overrides)
    rows = rows_for(by, names.leaves(groups, run_state.with_state(opt)), plan)
    state = placed(leaves, stages, state)
    step = NextStep(plan, leaves.tensors, grads, state, inputs, reading.values)
    return inspect(step, rows, is_added=run_state.steps)
