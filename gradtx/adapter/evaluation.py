"""Swapping a chain's evaluation weights into the model, and out again."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter.buffers.averages import BufferAverages
from gradtx.adapter.buffers.entries import TRAINING, held_in
from gradtx.adapter.run_state import RunState
from gradtx.adapter.state import EVALUATING, TRAINING_WEIGHTS, no_weights
from gradtx.api.evaluation import evaluated, refuse_inner_evaluation
from gradtx.core.rules.maths import finite_part
from gradtx.core.tensors.form import is_sharded, is_wrapper, to_local, unwrapped
from gradtx.core.trees.leaves import Flat, listing
from gradtx.parts.holding import refuse_evaluation


def _reshard(run_state: RunState, params: Sequence[Tensor]) -> None:
    """After a forward with no backward, FSDP2 keeps a gathered copy, and would go on using that."""
    if not any(map(is_sharded, params)):
        return
    if run_state.names.model is None:
        raise RuntimeError(
            "to swap sharded weights, the model must drop the copies that it has gathered; build "
            "the optimizer on the model itself, or pass names=model"
        )
    from torch.distributed.fsdp import FSDPModule  # It takes long to import.

    for module in run_state.names.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _set_mode(run_state: RunState, opt: Optimizer, evaluating: bool) -> None:
    run_state.evaluating, header = evaluating, run_state.header(opt)
    run_state.set_header(opt, {**header, EVALUATING: evaluating})


@torch.no_grad()
def to_evaluation(run_state: RunState, opt: Optimizer) -> None:
    if EVALUATING in run_state.header(opt):  # Also on a rank that has no state.
        refuse_evaluation(run_state.groups(opt), run_state.names)
    if run_state.evaluating or not opt.state:
        return
    refuse_inner_evaluation(run_state.route(opt))
    if EVALUATING not in run_state.header(opt):
        return
    survey, state = run_state.complete_state(opt)
    params = survey.route.leaves.tensors
    found = evaluated(survey.route, survey.stages, state)
    for i, values in found.items():
        _refuse_rounding(survey.route.leaves.paths[i], params[i], values)
    _reshard(run_state, params)
    if run_state.buffers is not None:
        run_state.publish_buffers(opt)
        _write_buffers(run_state.buffers, run_state.buffers.evaluated(held_in(opt.state.values())))
    for i, param in enumerate(params):
        if i in found or TRAINING_WEIGHTS in opt.state.get(param, ()):
            opt.state[param][TRAINING_WEIGHTS] = param.detach().clone()
    for i, values in found.items():
        params[i].copy_(values)
    _set_mode(run_state, opt, True)


def _refuse_rounding(path: str, param: Tensor, values: Tensor) -> None:
    """`train()` could not tell a weight that was rounded from one that was changed since."""
    if is_wrapper(param) and not _is_still(param.clone().copy_(values), values):
        raise RuntimeError(
            f"eval() cannot swap {path!r}, a {type(param).__name__} that rounds what is copied to "
            "it; copy gradtx.eval_params(tx, opt.functional_state(), params) to another model"
        )


def _is_still(param: Tensor, values: Tensor) -> bool:
    """But for the last bits, in which the device that a run was saved on may differ."""
    now, then = [finite_part(unwrapped(to_local(tensor))) for tensor in (param, values)]
    if now.is_meta or not now.numel():
        return True
    return not (now - then).abs().amax() > 4 * torch.finfo(now.dtype).eps * then.abs().amax()


def _write_buffers(averages: BufferAverages, values: Flat) -> None:
    with torch.inference_mode():  # A forward may have assigned a buffer in that mode.
        for path, buffer in averages.buffers().items():
            if path in values:
                buffer.copy_(values[path])


def _restore_buffers(averages: BufferAverages, opt: Optimizer, were_loaded: bool) -> list[str]:
    """Lists those that stay. A forward changes buffers too, if only by DDP's broadcast."""
    held, buffers = held_in(opt.state.values()), averages.buffers()
    kept = {
        path: values.to(buffers[path])
        for path, values in held.get(TRAINING, {}).items()
        if path in buffers and buffers[path].shape == values.shape
    }
    shown = averages.evaluated(held) if were_loaded else {}
    changed = [k for k in kept if k in shown and not _is_still(buffers[k], shown[k])]
    _write_buffers(averages, {path: kept[path] for path in kept if path not in changed})
    return [path for path in changed if not torch.equal(buffers[path], kept[path])]


def training_weights(opt: Optimizer, params: Sequence[Tensor]) -> list[Tensor]:
    """Each parameter's, while it holds its evaluation weights."""
    return [opt.state.get(param, {}).get(TRAINING_WEIGHTS, param).to(param) for param in params]


@torch.no_grad()
def to_training(run_state: RunState, opt: Optimizer) -> list[str]:
    """Put the training weights back, bit for bit. Lists those that stay, having been changed."""
    if not run_state.evaluating:
        return []
    leaves = run_state.route(opt).leaves
    _reshard(run_state, leaves.tensors)
    entries = {i: opt.state.get(param) or {} for i, param in enumerate(leaves.tensors)}
    kept = {i: own[TRAINING_WEIGHTS] for i, own in entries.items() if TRAINING_WEIGHTS in own}
    changed = {i for i in kept if kept[i].shape != leaves.tensors[i].shape}
    if kept and not changed:
        survey, state = run_state.complete_state(opt)
        trained = training_weights(opt, leaves.tensors)
        shown = evaluated(survey.route.holding(trained), survey.stages, state)
        changed = {i for i in shown if i in kept and not _is_still(leaves.tensors[i], shown[i])}
    for i in kept:
        if i not in changed:
            leaves.tensors[i].copy_(kept[i])
        entries[i][TRAINING_WEIGHTS] = no_weights()
    averages = run_state.buffers
    buffers = [] if averages is None else _restore_buffers(averages, opt, bool(changed))
    _set_mode(run_state, opt, False)
    changed = {
        i for i in changed if not torch.equal(leaves.tensors[i], kept[i].to(leaves.tensors[i]))
    }
    return [leaves.paths[i] for i in sorted(changed)] + buffers


def warn_of_changed(paths: list[str]) -> None:
    if paths:
        warnings.warn(
            f"{listing(paths)} changed after eval(), so training goes on from the new values. To "
            "resume a run, load the model and the optimizer as they were saved together",
            stacklevel=3,
        )


@contextmanager
def evaluating(
    eval: Callable[[], None], train: Callable[[], None], is_evaluating: Callable[[], bool]
) -> Iterator[None]:
    restore = eval if is_evaluating() else train
    eval()
    try:
        yield
    finally:
        restore()


@contextmanager
def with_training_weights(run_state: RunState, opt: Optimizer) -> Iterator[None]:
    evaluating = run_state.evaluating
    warn_of_changed(to_training(run_state, opt))
    try:
        yield
    finally:
        if evaluating:
            to_evaluation(run_state, opt)
