"""Scalar work on the GPU, where the counts are. The host only launches it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gradtx.backends import assembly
from gradtx.backends.table import Homes, Routine, Table
from gradtx.backends.triton import instructions, jit
from gradtx.backends.triton.workspace import DeviceWorkspace, Inbox, Segment, pairs_for


class TritonScalars(assembly.CompiledScalars):
    """A `ScalarBackend` for CUDA and ROCm."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._start: Segment | None = None
        self._store: Segment | None = None
        self._kernels: dict[tuple[str, ...], jit.Kernel] = {}

    def compiled(self, work: Sequence[assembly.Instruction]) -> Routine:
        segment = instructions.computing(work, self.device)
        return lambda table: cast(DeviceWorkspace, table.scalars).defer(segment, table.addresses)

    def storer(self, homes: Homes) -> Routine:
        segment = self._store = instructions.computing(self.copies("store", homes), self.device)

        def run(table: Table) -> None:
            workspace = cast(DeviceWorkspace, table.scalars)
            workspace.defer(segment, table.addresses)
            workspace.flush()

        return run

    def _kernel(self, segments: Sequence[Segment]) -> jit.Kernel:
        texts = tuple([segment.text for segment in segments])
        if texts not in self._kernels:
            text = instructions.source(texts)
            self._kernels[texts] = jit.Kernel(text, instructions.THREADS, self.device)
        return self._kernels[texts]

    def launch(self, segments: Sequence[Segment], *arguments: Tensor) -> None:
        self._kernel(segments)(1, *arguments, *[segment.table.get() for segment in segments])

    def compile_store(self, before: Sequence[Segment]) -> None:
        segments = [*before, self._store] if self._store and self._store.text else before
        if segments:
            self._kernel(segments)

    def new_store(self, steady: Mapping[Any, Sequence[float] | Tensor]) -> DeviceWorkspace:
        if self._start is None:
            pairs = [n for cell, content in self.layout.first for n in pairs_for(cell, content)]
            self._start = instructions.starting(pairs, self.device)
        workspace = DeviceWorkspace(self.layout, self.device, self._start, self, Inbox())
        for key, values in steady.items():
            workspace.put(key, values)
        return workspace
