"""The sizes of tensors, added up over shards and over leaves."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradtx.ranks.collectives import over_shards

Key = TypeVar("Key", bound=Hashable)


class Size(NamedTuple):
    largest: float
    squares: float
    elements: float

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.elements) if self.elements else 0.0


def size_of(values: Tensor) -> Size:
    largest = float(values.abs().amax()) if values.numel() else 0.0
    # The squares themselves could overflow, just when they are of interest.
    is_plain = math.isfinite(largest) and largest > 0
    scaled = float((values / largest).square_().sum()) if is_plain else 1.0
    return Size(largest, largest * largest * scaled, values.numel())


def joined(sizes: Iterable[Size]) -> Size:
    largest, squares, elements = zip(Size(0.0, 0.0, 0), *sizes, strict=True)
    total = sum(squares)
    return Size(total if math.isnan(total) else max(largest), total, sum(elements))


def over_ranks(
    sizes: Mapping[Key, Mapping[int, Size]], params: Sequence[Tensor]
) -> dict[Key, dict[int, Size]]:
    """The sizes of whole leaves, from those of this rank's shards. Every rank has the same keys."""
    if not params:
        return {key: {} for key in sizes}
    nothing = Size(0.0, 0.0, 0)
    rows = [[own.get(i, nothing) for i in range(len(params))] for own in sizes.values()]
    table = torch.tensor(rows, dtype=torch.float64, device="cpu").reshape(-1, len(params), 3).mT
    largest, totals = over_shards(params, table[:, :1], True), table[:, 1:].contiguous()
    totals = over_shards(params, totals, False)
    largest = torch.where(totals[:, :1].isnan(), math.nan, largest)  # A maximum loses NaN.
    whole = torch.cat([largest, totals], 1).mT.tolist()
    return {
        key: {i: Size(*row[i]) for i in sorted(own)}
        for (key, own), row in zip(sizes.items(), whole, strict=True)
    }
