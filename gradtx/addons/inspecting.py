"""`Optimizer.inspect`: an optimizer's next step, as `tx.inspect` would take it."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from gradtx.adapter.inputs import step_gradients
from gradtx.adapter.run_state import RunState, still_evaluating
from gradtx.core.select import Labels
from gradtx.inspection.measuring import NextStep, inspect, rows_for
from gradtx.inspection.report import Inspection
from gradtx.state.placement import placed
from gradtx.step.arguments import check_gradients, check_inputs, refuse_freed
from gradtx.step.lower import lower


@torch.no_grad()
def inspect_step(
    run_state: RunState, opt: Optimizer, by: Labels, inputs: dict[str, Any]
) -> Inspection:
    if run_state.hooks is not None:
        raise RuntimeError(
            "with in_backward=True, backward has taken the step and freed the gradients; to "
            "inspect a step, load the checkpoint into an optimizer with in_backward=False"
        )
    if run_state.evaluating:
        raise still_evaluating()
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
