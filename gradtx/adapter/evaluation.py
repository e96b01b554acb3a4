"""Swapping a chain's evaluation weights into the model, and out again."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter.holding import refuse_evaluation
from gradtx.adapter.runner import Runner
from gradtx.adapter.state import EVALUATING, TRAINING_WEIGHTS
from gradtx.api.evaluation import evaluated, refuse_inner_evaluation
from gradtx.core.rules.maths import finite_part
from gradtx.core.tensors.form import is_sharded, to_local
from gradtx.core.torch_private import reshard_modules
from gradtx.core.trees.leaves import listing


def _set_mode(runner: Runner, opt: Optimizer, evaluating: bool, swapped: list[Tensor]) -> None:
    # After a forward with no backward, FSDP keeps a gathered copy, and would go on using that.
    if any(map(is_sharded, swapped)):
        reshard_modules()
    runner.evaluating, header = evaluating, runner.header(opt)
    runner.set_header(opt, {**header, EVALUATING: evaluating})


@torch.no_grad()
def to_evaluation(runner: Runner, opt: Optimizer) -> None:
    if EVALUATING in runner.header(opt):  # Also on a rank that has no state.
        refuse_evaluation(runner.groups(opt), runner.names)
    if runner.evaluating or not opt.state:
        return
    refuse_inner_evaluation(runner.route(opt))
    if EVALUATING not in runner.header(opt):
        return
    survey, state = runner.complete_state(opt)
    params = survey.route.leaves.tensors
    found = evaluated(survey.route, survey.stages, state)
    for i, values in found.items():
        opt.state[params[i]][TRAINING_WEIGHTS] = params[i].detach().clone()
        params[i].copy_(values)
    _set_mode(runner, opt, True, [params[i] for i in found])


def _is_still(param: Tensor, values: Tensor) -> bool:
    """But for the last bits, in which the device that a run was saved on may differ."""
    now, then = finite_part(to_local(param)), finite_part(to_local(values))
    if now.is_meta or not now.numel():
        return True
    return not (now - then).abs().amax() > 4 * torch.finfo(now.dtype).eps * then.abs().amax()


def training_weights(opt: Optimizer, params: Sequence[Tensor]) -> list[Tensor]:
    """Each parameter's, whether it holds them or its evaluation weights."""
    return [opt.state.get(param, {}).get(TRAINING_WEIGHTS, param).to(param) for param in params]


@torch.no_grad()
def to_training(runner: Runner, opt: Optimizer) -> list[str]:
    """Put the training weights back, bit for bit. Lists those that stay, having been changed."""
    if not runner.evaluating:
        return []
    leaves = runner.route(opt).leaves
    entries = {i: opt.state.get(param) or {} for i, param in enumerate(leaves.tensors)}
    kept = {i: own[TRAINING_WEIGHTS] for i, own in entries.items() if TRAINING_WEIGHTS in own}
    changed = {i for i in kept if kept[i].shape != leaves.tensors[i].shape}
    if kept and not changed:
        survey, state = runner.complete_state(opt)
        trained = training_weights(opt, leaves.tensors)
        shown = evaluated(survey.route.holding(trained), survey.stages, state)
        changed = {i for i in shown if i in kept and not _is_still(leaves.tensors[i], shown[i])}
    for i in kept:
        if i not in changed:
            leaves.tensors[i].copy_(kept[i])
        del entries[i][TRAINING_WEIGHTS]
    _set_mode(runner, opt, False, [leaves.tensors[i] for i in kept])
    changed = {
        i for i in changed if not torch.equal(leaves.tensors[i], kept[i].to(leaves.tensors[i]))
    }
    return [leaves.paths[i] for i in sorted(changed)]


def warn_of_changed(paths: list[str]) -> None:
    if paths:
        warnings.warn(
            f"{listing(paths)} changed after eval(), so training goes on from the new values. To "
            "resume a run, load the model and the optimizer as they were saved together",
            stacklevel=3,
        )


@contextmanager
def with_training_weights(runner: Runner, opt: Optimizer) -> Iterator[None]:
    evaluating = runner.evaluating
    warn_of_changed(to_training(runner, opt))
    try:
        yield
    finally:
        if evaluating:
            to_evaluation(runner, opt)
