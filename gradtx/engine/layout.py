"""How leaves are laid out: as rows of `ROW` elements, small leaves packed together.

A row belongs to one leaf, so scalars that differ between leaves are looked up once a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.core.form import bare, working_dtype
from gradtx.core.route import Route, Stage
from gradtx.core.state import State

# Keys of a pass's arguments. There are also ("slot", stage, name), ("scalar", key, dtype),
# ("stream", stage index), ("rows", n), ("total", n) and ("scratch", dtype, n).
GRADIENT = ("stream", -1)
PARAM = ("param",)
OUT = ("out",)
OWNER = ("owner",)  # For each row, its leaf's index less BASE.
BASE = ("base",)
ROWS = ("rows of leaf",)  # For each row, its number in its leaf less FIRST.
FIRST = ("first",)
LANES = ("lanes",)
FILL = ("fill",)  # For each row, how many of its elements are not padding.


@dataclass(frozen=True)
class Limits:
    """Sizes, in elements."""

    #: Up to here, copying a leaf into a pack costs less than calls of its own.
    small: int
    #: The most that one call handles.
    block: int

    @staticmethod
    def of(device: torch.device, fused: bool) -> Limits:
        if device.type != "cpu":
            return Limits(1 << 18, 1 << 25 if fused else 1 << 23)
        # Unfused, the temporaries of a block must stay in cache.
        return Limits(1 << 12, 1 << 22) if fused else Limits(1 << 14, 1 << 18)


@dataclass(eq=False)
class Kind:
    """Leaves that one program serves: they have the same stages, dtypes and device."""

    stages: tuple[Stage, ...]
    frozen: bool
    dtype: torch.dtype
    grad_dtype: torch.dtype
    device: torch.device
    #: Neighbouring elements are the two parts of a complex number.
    pairs: bool
    #: The dtype of each slot that is laid out in rows, by stage.
    slots: dict[str, dict[str, torch.dtype]]
    members: list[int]

    @property
    def in_order(self) -> bool:
        """Whether elements must be laid out in row-major order, whatever the leaf's strides."""
        return any(s.rule._positional or (s.storage and s.rule.elementwise) for s in self.stages)

    @property
    def working(self) -> torch.dtype:
        return working_dtype(self.dtype)


def kinds_of(
    route: Route, stages: Sequence[Stage], state: State, grad_dtypes: Sequence[torch.dtype]
) -> list[Kind]:
    """Sort the leaves that a step touches into kinds."""
    leaves = route.leaves
    routes: list[list[Stage]] = [[] for _ in leaves.paths]
    for stage in stages:
        for i in stage.members:
            routes[i].append(stage)
    kinds: dict[Any, Kind] = {}
    for i, param in enumerate(leaves.tensors):
        frozen = i in route.frozen
        if i in leaves.dormant or not (param.is_floating_point() or param.is_complex()):
            continue
        if frozen and not any(_touches_elements(stage) for stage in routes[i]):
            continue
        dtypes = param.dtype.to_real(), grad_dtypes[i].to_real()
        key = (tuple(routes[i]), frozen, *dtypes, bare(param).device, param.is_complex())
        if key not in kinds:
            slots = {stage.name: _row_slots(stage, state, leaves.paths[i]) for stage in routes[i]}
            kinds[key] = Kind(*key, slots, [])  # type: ignore[call-arg,arg-type]
        kinds[key].members.append(i)
    return list(kinds.values())


def _touches_elements(stage: Stage) -> bool:
    return stage.rule._measures() or stage.rule._has_slots() or not stage.rule.elementwise


def _row_slots(stage: Stage, state: State, path: str) -> dict[str, torch.dtype]:
    held = state.get(stage.name, {}) if stage.rule.elementwise else {}
    return {
        name: entry[path].dtype
        for name, entry in held.items()
        if isinstance(entry, dict) and name not in stage.tallies
    }


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor fills a stretch of memory exactly, in some order of its dimensions."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements in the same order in memory."""
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def window(buffer: Tensor, start: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    """A dense view of `buffer` whose storage is only its own part.

    `torch.save`, pickle and deepcopy take a whole storage, so an ordinary view would drag the rest
    of the buffer along.
    """
    size, count = buffer.element_size(), torch.Size(shape).numel()
    if buffer.untyped_storage().device.type == "meta":  # There is no memory to slice.
        return buffer.new_empty_strided(shape, strides) if strides else buffer.new_empty(shape)
    storage = buffer.untyped_storage()[start * size : (start + count) * size]
    return buffer.new_empty(0).set_(storage, 0, shape, strides)  # type: ignore[call-overload,no-any-return]


def rehome(tensor: Tensor, home: Tensor) -> None:
    """Move a tensor's values to `home`, and make the same Python object show that memory."""
    tensor = bare(tensor)
    home.copy_(tensor)
    tensor.data = home
