"""Steps that are refused, since a program could not take them rightly."""

from __future__ import annotations

import torch
from torch import Tensor

from gradtx.core.tensors.device import is_capturing
from gradtx.program.choice import Target
from gradtx.recording.step_graph import StepGraph
from gradtx.routing.stage import Stage
from gradtx.run.calls import DirectCalls
from gradtx.run.memory import WrittenMemory
from gradtx.step import plan as p


def refuse_capture(target: Target, device: torch.device) -> None:
    if not target.capturable and is_capturing(device):
        raise RuntimeError(
            "this step keeps its counts on the CPU, where a CUDA graph's replays would not advance "
            "them; build the Optimizer or inplace_step with capturable=True"
        )


def refuse_unsteppable(memory: WrittenMemory, plan: p.Plan, present: bytes) -> None:
    """Raise if a leaf that this step works on cannot be read, or cannot be written."""
    if not (memory.freed or memory.unwritable or memory.made_for_inference):
        return
    read = {i for i, has_gradient in enumerate(present) if has_gradient}
    for i in read.intersection(memory.made_for_inference):
        if not torch.is_inference_mode_enabled():
            raise ValueError(
                f"{plan.paths[i]!r} was made in inference mode, so it cannot be stepped outside "
                "it; call clone() on it"
            )
    read |= {i for on in plan.stages.values() if on.stage.missing_is_zero for i in on.places}
    if freed := sorted(read.intersection(memory.freed)):
        raise ValueError(
            f"the storage of {plan.paths[freed[0]]!r} has been freed, so it cannot be stepped; "
            "restore it first, or give it no gradient"
        )
    if stuck := sorted(read.intersection(memory.unwritable) - plan.frozen):
        raise ValueError(
            f"{plan.paths[stuck[0]]!r} cannot be stepped in place: it {memory.unwritable[stuck[0]]}"
        )


def _ignored(stage: Stage, groups: p.GroupValues) -> str | None:
    """A hyperparameter that the groups have changed, and that the rule has never read from `x`."""
    for name in stage.hypers:
        field, values = name.partition(".")[0], groups.get(p.Scalar(stage.name, name, "group"))
        if field not in stage.unread or values is None:
            continue
        own = [stage.hyper(name, label) for label in stage.labels]
        own = [value.item() if isinstance(value, Tensor) else value for value in own]
        if any(
            [
                value not in own
                for value in (values.tolist() if isinstance(values, Tensor) else values)
            ]
        ):
            return field
    return None


def refuse_ignored_groups(
    graph: StepGraph, groups: p.GroupValues, calls: DirectCalls | None
) -> None:
    """Raise if a rule would go on with `self.lr`, though a group or scheduler has changed it."""
    for stage in graph.users_stages:
        if not (stage.unread and stage.members and _ignored(stage, groups)):
            continue
        is_opaque = any([one.call.on.stage is stage for one in graph.opaque_calls])
        if calls is not None and is_opaque and not calls.has_tried(stage):
            continue
        if field := _ignored(stage, groups):  # An opaque call may have read it by now.
            raise ValueError(
                f"a parameter group has another {field} than {stage.name} was built with, but that "
                f"never reads x.{field}, so it has no effect; use x.{field}, not self.{field}"
            )
