"""A pure call on the LLVM kernels, for plain CPU tensors with any strides."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from gradtx.backends.cells import Cells
from gradtx.backends.differentiable.calls import LeafLoop, PureCall, TensorForm, Use
from gradtx.backends.llvm.launch import LlvmKernels
from gradtx.backends.table import CACHED, Job, Strided, dense_strides, dtype_of_totals
from gradtx.core.tensors import memory
from gradtx.core.tensors.device import CPU
from gradtx.core.tensors.form import cast
from gradtx.core.torch_private import form_guard, has_storage
from gradtx.graph import rewrites
from gradtx.graph.nodes import Access, Graph
from gradtx.graph.reductions import Shape

#: How many ways of lying in memory are remembered for one call.
_LAYOUTS = 4


@functools.lru_cache(maxsize=512)
def _with_accesses(graph: Graph, accesses: tuple[Access, ...]) -> Graph:
    """No input drops out, though `detach` does."""
    plain, count = rewrites.without_aliases(graph), len(graph.inputs)
    pairs = zip((*graph.inputs, *plain.outputs), accesses, strict=True)
    ports = tuple([port._replace(access=access) for port, access in pairs])
    return replace(plain, inputs=ports[:count], outputs=ports[count:])


def _strided(use: Use, shape: Shape, strides: Sequence[int]) -> Strided:
    """How a tensor of this shape and these strides lies, with the axes of its use."""
    first = 0 if use.entry is None else 1
    return Strided(shape[first:], tuple(strides[first:])).seen_as(use.shape)


def _strides_for(shape: Shape, strided: Strided) -> Shape:
    """Those of an output, which may lack some axes of length 1 that its use has."""
    return strided.strides if shape == strided.shape else strided.seen_as(shape).strides


def _order(loop: LeafLoop, inputs: Sequence[Strided]) -> tuple[int, ...]:
    """That of the first input which is dense, as torch's own results would have it."""
    axes = range(len(loop.shape))
    for use, (shape, strides) in zip(loop.inputs, inputs, strict=True):
        order = tuple(sorted(axes, key=lambda axis: -strides[axis]))
        is_dense = Strided(shape, dense_strides(shape, order)).seen_as(shape).strides == strides
        if use.tensor is not None and shape == loop.shape and is_dense:
            longer = [axis for axis in order if shape[axis] > 1]
            return tuple(axes) if longer == sorted(longer) else order
    return tuple(axes)


def _freed() -> RuntimeError:
    return RuntimeError(
        "the storage of a tensor that an update or its derivative reads has been freed; keep it "
        "until backward has run"
    )


class _Compiled:
    """A call, for inputs that lie as some first ones do."""

    def __init__(self, call: PureCall, inputs: Sequence[Tensor]) -> None:
        self._call, self.guard = call, form_guard(inputs)
        self.strides = list(map(Tensor.stride, inputs))
        self._has_elements = [tensor.numel() > 0 for tensor in inputs]
        #: How each output is made: its strides, its dtype at first, and if it starts as zeros.
        self._outputs = [(dense_strides(form.shape), form.dtype, True) for form in call.outputs]
        #: The places after the inputs and outputs: each is so many bytes into one of those.
        self._entries: list[tuple[int, int]] = []
        self._streams = sum([math.prod(loop.shape) for loop in call.loops]) > CACHED
        kernels = LlvmKernels(Cells())
        jobs = [self._job(loop, inputs) for loop in call.loops if 0 not in loop.shape]
        self._launch = kernels.launch(list(map(kernels.prepare, jobs))) if jobs else None

    def _place(self, tensor: int, use: Use, step: int) -> int:
        if not use.entry:
            return tensor
        self._entries.append((tensor, use.entry * step))
        return len(self._call.inputs) + len(self._call.outputs) + len(self._entries) - 1

    def _input(self, use: Use, inputs: Sequence[Tensor]) -> tuple[int | None, Strided, Access]:
        if use.tensor is None:
            return None, Strided(use.shape, dense_strides(use.shape)), "position"
        tensor = inputs[use.tensor]
        strided = _strided(use, tuple(tensor.shape), tensor.stride())
        place = self._place(use.tensor, use, tensor.stride(0) * tensor.itemsize if use.entry else 0)
        return place, strided, "element" if any(strided.strides) else "repeated"

    def _output(self, use: Use, loop: LeafLoop, axes: Shape) -> tuple[int, Strided, Access]:
        assert use.tensor is not None
        form, place = self._call.outputs[use.tensor], len(self._call.inputs) + use.tensor
        if form.sharing == "own" and use.shape == loop.shape:
            strided = Strided(use.shape, dense_strides(use.shape, axes))
            self._outputs[use.tensor] = _strides_for(form.shape, strided), form.dtype, False
            return place, strided, "element"
        dtype, strides = torch.float64, dense_strides(form.shape)
        if form.sharing == "own":
            dtype = dtype_of_totals(form.dtype, math.prod(loop.shape) // math.prod(use.shape))
        self._outputs[use.tensor] = strides, dtype, True
        place = self._place(place, use, strides[0] * dtype.itemsize if use.entry else 0)
        return place, _strided(use, form.shape, strides), "sum along"

    def _job(self, loop: LeafLoop, inputs: Sequence[Tensor]) -> Job:
        ports = [self._input(use, inputs) for use in loop.inputs]
        axes = _order(loop, [strided for _, strided, _ in ports])
        ports += [self._output(use, loop, axes) for use in loop.outputs]
        places, strided, accesses = zip(*ports, strict=True)
        strided = tuple([None if a == "repeated" else s for _, s, a in ports])
        totals, shared = {}, []
        for n, use in enumerate(loop.uses):
            if accesses[n] == "sum along" and use.tensor is not None:
                totals[n] = self._outputs[use.tensor][1]
                if self._call.outputs[use.tensor].sharing != "own":
                    shared.append(n)
            else:  # A kernel takes the memory to be of the graph's dtype.
                assert self._call.dtype_at(loop, n) == loop.graph.ports[n].value.dtype
        graph = _with_accesses(loop.graph, accesses)
        streams = self._streams and not totals
        return Job(graph, loop.shape, axes, places, strided, streams, totals, tuple(shared))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        addresses = list(map(Tensor.data_ptr, inputs))
        if not all(compress(addresses, self._has_elements)):
            raise _freed()
        outputs = []
        for form, (strides, dtype, zeros) in zip(self._call.outputs, self._outputs, strict=True):
            tensor = torch.empty_strided(form.shape, strides, dtype=dtype, device=CPU)
            outputs.append(tensor.zero_() if zeros else tensor)
        addresses += map(Tensor.data_ptr, outputs)
        addresses += [addresses[place] + offset for place, offset in self._entries]
        if self._launch is not None:
            self._launch.run(array("q", addresses), 0)
        return [cast(t, form.dtype) for t, form in zip(outputs, self._call.outputs, strict=True)]


def _fits(tensor: Tensor, form: TensorForm) -> bool:
    if not (memory.has_memory(tensor) and tensor.is_cpu and has_storage(tensor)):
        return False
    if memory.is_freed(tensor):
        raise _freed()
    return not tensor.is_neg() and (tensor.shape, tensor.dtype) == (form.shape, form.dtype)


def on_kernels(call: PureCall, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """None if an input is not plain memory."""
    for compiled in call.compiled:
        if compiled.guard.check(*inputs):
            return compiled(inputs)  # type: ignore[no-any-return]
    if not all(map(_fits, inputs, call.inputs)):
        return None
    strides = list(map(Tensor.stride, inputs))
    for compiled in call.compiled:  # A guard also says no if one tensor comes twice.
        if compiled.strides == strides:
            return compiled(inputs)  # type: ignore[no-any-return]
    compiled = _Compiled(call, inputs)
    call.compiled = [compiled, *call.compiled[: _LAYOUTS - 1]]
    return compiled(inputs)
