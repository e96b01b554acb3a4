"""A pure call as torch's own operations, on any device and under any of torch's transforms."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.backends.differentiable.calls import LeafLoop, PureCall, TensorForm, Use, takes_maxima
from gradtx.core.rules.maths import reduced
from gradtx.core.tensors.device import moved, scalar_device
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.noise import positions
from gradtx.graph.replay import Replay

_replay = functools.lru_cache(maxsize=512)(Replay)
#: For each entry of an output, what the loops add to it.
_Parts = dict[int | None, list[Tensor]]


def _read(use: Use, tensors: Sequence[Tensor | Sequence[Tensor]], device: torch.device) -> Tensor:
    if use.tensor is None:
        return positions(torch.empty((), device=device).expand(use.shape))
    tensor = tensors[use.tensor]
    if not isinstance(tensor, Tensor):
        tensor = tensor[use.entry or 0]
    return tensor if not tensor.ndim or tensor.shape == use.shape else tensor.reshape(use.shape)


def _totals(terms: Tensor, loop: LeafLoop, use: Use, by_max: bool) -> Tensor:
    if terms.shape != loop.shape:
        terms = terms.expand(loop.shape)
    if use.shape == loop.shape:
        return terms
    return reduced(terms, [axis for axis, n in enumerate(use.shape) if n == 1], by_max)


def _joined(parts: _Parts, form: TensorForm, device: torch.device) -> Tensor:
    """A scalar. It is on the CPU if it is float64, and the device has none."""
    shape = form.shape[1:] if form.sharing == "entries" else form.shape
    sums = {}
    for entry, own in parts.items():
        sums[entry] = functools.reduce(torch.add, [part.reshape(shape) for part in own])
    device = scalar_device(device)
    if form.sharing == "shared":
        return moved(sums[None], device, form.dtype)
    if len(sums) < form.shape[0] or len({total.dtype for total in sums.values()}) > 1:
        zeros = torch.zeros(shape, dtype=form.dtype, device=device)
        sums = {entry: moved(total, device, form.dtype) for entry, total in sums.items()}
        sums = {entry: sums.get(entry, zeros) for entry in range(form.shape[0])}
    return moved(torch.stack([sums[entry] for entry in range(form.shape[0])]), device, form.dtype)


def by_torch(call: PureCall, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    tensors = [
        tensor.unbind() if form.sharing == "entries" else tensor
        for tensor, form in zip(inputs, call.inputs, strict=True)
    ]
    outputs: dict[int | None, Tensor] = {}
    parts: dict[int, _Parts] = {}
    for loop in call.loops:
        results = _replay(loop.graph, device)([_read(use, tensors, device) for use in loop.inputs])
        for port, use, result in zip(loop.graph.outputs, loop.outputs, results, strict=True):
            assert use.tensor is not None
            result, form = _totals(result, loop, use, takes_maxima(port)), call.outputs[use.tensor]
            if form.sharing != "own":
                parts.setdefault(use.tensor, {}).setdefault(use.entry, []).append(result)
                continue
            result = result if result.shape == form.shape else result.reshape(form.shape)
            outputs[use.tensor] = cast(result, form.dtype)
    outputs.update({n: _joined(own, call.outputs[n], device) for n, own in parts.items()})
    return [outputs[n] for n in range(len(call.outputs))]
