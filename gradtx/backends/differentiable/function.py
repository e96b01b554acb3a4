"""Carries the kernels into autograd and `vmap`, as one node for all the leaves."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from gradtx.backends.differentiable.by_torch import by_torch
from gradtx.backends.differentiable.calls import PureCall, batch_axis
from gradtx.backends.differentiable.compiled import on_kernels
from gradtx.core.tensors.device import CPU
from gradtx.core.torch_private import is_intercepted, is_transformed, only_grad_or_vmap


def evaluate(call: PureCall, inputs: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """A call's outputs, in a way that whatever watches tensor operations now can follow."""
    if device != CPU or not call.suits_kernels or is_intercepted() or not only_grad_or_vmap():
        return by_torch(call, inputs, device)
    if torch.is_grad_enabled() or is_transformed():
        return Update.apply(call, *inputs)  # type: ignore[no-any-return]
    return Update.forward(call, *inputs)


class Update(torch.autograd.Function):
    """Its backward and its `vmap` evaluate further calls, so they nest to any depth."""

    @staticmethod
    def forward(call: PureCall, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(on_kernels(call, inputs) or by_torch(call, inputs, CPU))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        call, *inputs = arguments
        wanted = tuple([tensor.requires_grad for tensor in inputs])
        varying = call.varying(wanted)
        ctx.call, ctx.wanted = call, wanted
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(outputs, [not flag for flag in varying]))
        ctx.saved = [n for n in call.derivative(wanted, varying).inputs if n < len(inputs)]
        ctx.save_for_backward(*[inputs[n] for n in ctx.saved])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.wanted)
        given = tuple([cotangent is not None for cotangent in cotangents])
        call, inputs, outputs = ctx.call.derivative(ctx.wanted, given)
        tensors = dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
        for n, cotangent in enumerate(cotangents, count):
            if cotangent is not None:  # That from a sparse embedding is sparse.
                tensors[n] = cotangent.to_dense() if cotangent.is_sparse else cotangent
        found = dict(zip(outputs, evaluate(call, [tensors[n] for n in inputs], CPU), strict=True))
        return None, *map(found.get, range(count))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: PureCall, *inputs: Tensor) -> Any:
        batched, tensors = tuple([axis is not None for axis in axes[1:]]), list(inputs)
        for n, (axis, form) in enumerate(zip(axes[1:], call.inputs, strict=True)):
            if axis is not None and axis != batch_axis(form):
                tensors[n] = tensors[n].movedim(axis, batch_axis(form))
        alike, differing = call.mapped(batched, info.batch_size)
        results: dict[int, Tensor] = {}
        for own, read, made in (alike, differing):
            results.update(zip(made, evaluate(own, [tensors[n] for n in read], CPU), strict=True))
        new_axes = {n: batch_axis(call.outputs[n]) for n in differing.outputs}
        places = range(len(call.outputs))
        return tuple([results[n] for n in places]), tuple(map(new_axes.get, places))


# torch asks for it at each call, and working it out takes as long as a small kernel.
Update.forward.__signature__ = inspect.signature(Update.forward)  # type: ignore[attr-defined]
