"""Running a trial: on a back end, and for comparison by plain torch operations on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradtx as gtx
from gradtx.check.trials import Shapes, Trial
from gradtx.core.tensors.device import has_float64
from gradtx.program.choice import Fused

Tree = dict[str, Tensor]
#: The elements on each side of a parameter, which no step may change, and their value.
MARGIN, GUARD = 16, 77.0


class Outcome(NamedTuple):
    #: How far the parameters have moved: their masters, if they have any.
    moves: Tree
    state: Any
    metrics: Any


def random_tree(shapes: Shapes, seed: int, dtype: torch.dtype = torch.float32) -> Tree:
    rng = torch.Generator().manual_seed(seed)
    return {
        path: torch.randn(shape, generator=rng, device="cpu").to(dtype)
        for path, shape in shapes.items()
    }


def _start(trial: Trial) -> Tree:
    """They are small, so that their rounding is small beside their moves."""
    return {path: leaf / 8 for path, leaf in random_tree(trial.shapes, 0, trial.dtype).items()}


def _gradients(trial: Trial) -> Iterator[Tree]:
    for step in range(trial.steps):
        grads = random_tree(trial.shapes, 1 + step, trial.dtype)
        if step in trial.spoiled:
            place, value = trial.spoiled[step]
            next(iter(grads.values())).view(-1)[place] = value
        yield grads


def _moves(trial: Trial, ends: Tree) -> Tree:
    start = _start(trial)
    return {path: end.cpu() - start[path].float() for path, end in ends.items()}


def expected_of(trial: Trial) -> Outcome:
    tx, params = trial.tx, _start(trial)
    state = tx.init(params)
    with gtx.interpreting():
        for step, grads in enumerate(_gradients(trial)):
            if trial.setting != "scaler" or step not in trial.spoiled:
                updates, state = tx.update(grads, state, params)
                params = gtx.apply_updates(params, updates)
        return Outcome(
            _moves(trial, gtx.master_params(tx, state, params)), state, tx.metrics(state)
        )


def _other_devices(device: torch.device) -> list[torch.device]:
    count = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    return [torch.device(device.type, n) for n in range(count) if n != (device.index or 0)]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """What replays some work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        work()
    return graph.replay


def obstacle(trial: Trial, device: torch.device) -> str | None:
    """Why a trial cannot run on a device, if so."""
    if trial.setting == "graph" and not has_graphs(device):
        return "it needs CUDA or ROCm"
    if trial.setting == "two devices" and not _other_devices(device):
        return "it needs two GPUs"
    if trial.setting == "scaler" and not has_float64(device):
        return "the device has no float64"
    return None


class _Leaf:
    """A parameter and its gradient, each between guards."""

    def __init__(self, trial: Trial, n: int, values: Tensor, device: torch.device) -> None:
        # The first has its parameter off a multiple of 16 bytes, the next its gradient, then both.
        offsets = [(1, 0), (0, 2), (3, 1)][n % 3] if trial.setting == "offsets" else (0, 0)
        self._guards: list[Tensor] = []
        self.param = nn.Parameter(self._guarded(values, offsets[0], device))
        if trial.setting == "transposed":
            self.grad = self._guarded(values.T, offsets[1], device).T
        else:
            self.grad = self._guarded(values, offsets[1], device)
        self.param.grad = self.grad

    def _guarded(self, values: Tensor, offset: int, device: torch.device) -> Tensor:
        start = MARGIN + offset
        size = start + values.numel() + MARGIN
        memory = torch.full((size,), GUARD, dtype=values.dtype, device=device)
        self._guards += [memory[:start], memory[-MARGIN:]]
        return memory[start:-MARGIN].view(values.shape).copy_(values)

    def guards_hold(self) -> bool:
        return bool((torch.cat(self._guards).cpu() == GUARD).all())


def _take_steps(trial: Trial, opt: gtx.Optimizer, leaves: list[_Leaf]) -> None:
    device = leaves[0].grad.device
    scaler = torch.amp.GradScaler(device.type, 256.0) if trial.setting == "scaler" else None
    step: Callable[[], object] = opt.step
    for n, grads in enumerate(_gradients(trial)):
        for leaf, grad in zip(leaves, grads.values(), strict=True):
            leaf.grad.copy_(grad if scaler is None else scaler.scale(grad.to(device)))
        if trial.setting == "graph" and n == 1:
            step = captured(opt.step, device)
        if scaler is None:
            step()
        else:
            scaler.step(opt)
            scaler.update()


def outcome_of(trial: Trial, fused: Fused, device: torch.device) -> Outcome:
    devices = [device, *(_other_devices(device) if trial.setting == "two devices" else ())][:2]
    start = _start(trial)
    leaves = [
        _Leaf(trial, n, values, devices[n % len(devices)])
        for n, values in enumerate(start.values())
    ]
    params = zip(start, [leaf.param for leaf in leaves], strict=True)
    opt = gtx.Optimizer(params, trial.tx, fused=fused, capturable=trial.setting == "graph")
    _take_steps(trial, opt, leaves)
    if not all([leaf.guards_hold() for leaf in leaves]):
        raise RuntimeError("a step wrote outside its tensors")
    if fused and "foreach" in opt.explain():
        raise RuntimeError("some of the step ran by foreach, and so did not try the kernels")
    return Outcome(_moves(trial, opt.master_params()), opt.functional_state(), opt.metrics())
