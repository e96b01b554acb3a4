"""The scalars of a step in the GPU's memory, and the scalar work that has yet to be launched."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradtx.backends.cells import Cell, Cells
from gradtx.backends.table import FromHost, ScalarStore
from gradtx.core.tensors.device import Resident, moved

#: The inbox is all that the host sends for a step. It starts with where its `pairs_for` numbers
#: are and how many, and has the table's addresses from this word on.
ADDRESSES = 2


def as_tensor(words: array[int]) -> Tensor:
    return torch.frombuffer(words or array("q", [0]), dtype=torch.int64)


def pairs_for(cell: Cell, content: bytes) -> list[int]:
    """The place of each of a cell's words, and what it is to hold."""
    words = array("q", content.ljust(8 * len(cell.words), b"\0"))
    return [n for pair in zip(cell.words, words, strict=True) for n in pair]


class Segment(NamedTuple):
    """Some scalar work: the statements of a kernel, and the table that they read."""

    text: str
    table: Resident


class Launcher(Protocol):
    """Runs segments as one kernel."""

    def launch(self, segments: Sequence[Segment], *arguments: Tensor) -> None:
        """Given the inbox, the workspace and a pass's partial sums."""

    def compile_store(self, before: Sequence[Segment]) -> None:
        """Compile the kernel of these segments and the one that writes the state."""


class Inbox:
    """Sends words to a device, unless they are the last that it sent there."""

    def __init__(self) -> None:
        self._last: dict[torch.device, tuple[array[int], Tensor]] = {}

    def holding(self, words: array[int], device: torch.device) -> Tensor:
        last = self._last.get(device)
        if last is None or last[0] != words:
            last = self._last[device] = words, moved(as_tensor(words), device)
        return last[1]


class DeviceWorkspace(ScalarStore):
    """Work is put off until its results are read, so that all between two passes is one launch."""

    def __init__(
        self, layout: Cells, device: torch.device, start: Segment, launcher: Launcher, inbox: Inbox
    ) -> None:
        self._layout, self._device, self._launcher, self._inbox = layout, device, launcher, inbox
        self._start, self._waiting = start, [start]
        self._from_host: FromHost | None = None
        self._pairs = array("q")
        self._given: dict[Hashable, Tensor] = {}
        self._addresses = array("q")
        self._memory: Tensor | None = None
        self._partials: Tensor | None = None

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._layout.cells)

    def __len__(self) -> int:
        return len(self._layout.cells)

    def __contains__(self, key: object) -> bool:
        return key in self._layout.cells

    def _view(self, memory: Tensor, key: Hashable) -> Tensor:
        cell = self._layout.cells[key]
        return memory[cell.words.start :].view(cell.dtype)[: cell.size].view(cell.shape)

    def __getitem__(self, key: Hashable) -> Tensor:
        return self._view(self.finished(), key)

    def __setitem__(self, key: Hashable, value: Tensor) -> None:
        self[key].copy_(moved(value, self._device))

    def put(self, key: Hashable, value: float | Sequence[float] | Tensor) -> None:
        if isinstance(value, Tensor):
            self._given[key] = value
        else:
            cell = self._layout.cells[key]
            self._pairs.extend(pairs_for(cell, cell.packed(value)))

    def numbers(self, key: Hashable) -> Sequence[float] | None:
        return None if self._from_host is None else self._from_host(key)

    def copy(self, from_host: FromHost | None = None) -> DeviceWorkspace:
        other = DeviceWorkspace(
            self._layout, self._device, self._start, self._launcher, self._inbox
        )
        other._pairs, other._given, other._from_host = self._pairs[:], dict(self._given), from_host
        return other

    def defer(
        self, segment: Segment, addresses: array[int], partials: Tensor | None = None
    ) -> None:
        """Add work, which may read tensors at the table's addresses, or a pass's partial sums."""
        if segment.text:
            self._waiting.append(segment)
        self._addresses = addresses
        self._partials = self._partials if partials is None else partials

    def inbox(self, device: torch.device) -> Tensor:
        head = array("q", [ADDRESSES + len(self._addresses), len(self._pairs) // 2])
        return self._inbox.holding(head + self._addresses + self._pairs, device)

    def flush(self) -> None:
        self.finished()

    def compile_store(self) -> None:
        self._launcher.compile_store(self._waiting)

    def finished(self) -> Tensor:
        """The memory, once the work so far has been launched."""
        if self._memory is None:
            self._memory = torch.empty(self._layout.words, dtype=torch.int64, device=self._device)
            for key, value in self._given.items():
                self._view(self._memory, key).copy_(moved(value, self._device))
        if self._waiting:
            partials = self._memory if self._partials is None else self._partials
            self._launcher.launch(self._waiting, self.inbox(self._device), self._memory, partials)
            self._waiting, self._partials = [], None
        return self._memory
