"""Reading a leaf as matrices: a stack of them, a flattened one, or blocks of rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from gradtx.core.hyper import is_whole
from gradtx.core.record import cleaned
from gradtx.core.select import Selector, clean_selector, select
from gradtx.core.spelling import refuse_text
from gradtx.core.trees.leaves import Leaves

#: By selector, the number of equal blocks of rows, or each block's number of rows.
Blocks: TypeAlias = Mapping[Any, int | Sequence[int]] | None


def _count(value: Any, where: str) -> int:
    refuse_text(value, where)
    if not is_whole(value, 1):
        raise ValueError(
            f"{where} must be a number of equal blocks, or a list of each block's rows, all whole "
            f"and 1 or more; got {value!r}"
        )
    return int(value)


def clean_blocks(value: object, where: str) -> dict[Selector, int | tuple[int, ...]] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{where} must be a dict of {{selector: a count or sizes}}, such as "
            f"{{'*.qkv.weight': 3}}; got {value!r}"
        )
    blocks: dict[Selector, int | tuple[int, ...]] = {}
    for selector, given in value.items():
        own, key = f"{where}[{selector!r}]", clean_selector(selector, f"{where}: a key")
        listed = isinstance(given, Sequence) and not isinstance(given, str) and len(given) > 0
        blocks[key] = tuple([_count(n, own) for n in given]) if listed else _count(given, own)
    return blocks


def blocks_field(*, least_rank: int = 1) -> Any:
    """Declare a field that cuts leaves into blocks of rows: `{selector: a count or sizes}`.

    In `measure` and `apply`, `x` has the sizes of the leaf's blocks, or None if it has none.
    A selector that picks no leaf of at least `least_rank` axes is refused.
    """
    return cleaned(clean_blocks, None, least_rank=least_rank)


def block_sizes(
    blocks: Blocks, leaves: Leaves, rows: Mapping[int, int], where: str
) -> dict[int, tuple[int, ...]]:
    """The sizes of the blocks of those leaves that have any, given each leaf's number of rows."""
    found: dict[int, tuple[int, ...]] = {}
    for selector, given in (blocks or {}).items():
        for i in select(selector, leaves, list(rows)):
            path = leaves.paths[i]
            if leaves.kinds.get(path) == "in_out" and given not in (1, (rows[i],)):
                raise ValueError(
                    f"{where} cuts rows, but the layer of {path!r} stores its weight as (in, out), "
                    "so those are its inputs; leave it uncut, or use a layer that stores "
                    "(out, in), such as nn.Linear"
                )
            sizes = (rows[i] // given,) * given if isinstance(given, int) else tuple(given)
            if sum(sizes) != rows[i]:
                asked = f"{given} equal blocks" if isinstance(given, int) else f"blocks of {given}"
                raise ValueError(
                    f"{where}: {path!r} has {rows[i]} rows, which cannot be cut into {asked}; "
                    "give a count that divides them, or sizes that add up to them"
                )
            if found.setdefault(i, sizes) != sizes:
                raise ValueError(f"{where}: two selectors cut {path!r} differently; keep one")
    return found


def refuse_ambiguous_blocks(
    blocks: Blocks, leaves: Leaves, stacks: Mapping[int, int], where: str
) -> None:
    """Raise if a count would cut a weight of no known layer that looks to be stored (in, out).

    A fused projection has at least as many outputs in each block as it has inputs. Here it is the
    columns that fit that. `stacks` has each leaf's `Matrices.stack`.
    """
    unknown = [i for i in stacks if leaves.paths[i] not in leaves.kinds]
    for selector, count in (blocks or {}).items():
        if not isinstance(count, int) or count == 1:
            continue
        for i in select(selector, leaves, unknown):
            shape = tuple(leaves.forms[i].shape)
            rows, columns, *_ = (*shape[stacks[i] :], 0, 0)
            if columns % count == 0 and 0 < count * rows <= columns:
                raise ValueError(
                    f"{where} cuts rows, but {leaves.paths[i]!r}, of shape {shape}, may be stored "
                    f"as (in, out), with its {count} blocks side by side. If so, leave it uncut. "
                    "If its rows are its outputs, say so by giving their sizes, "
                    f"[{rows // count}] * {count}, in place of the count"
                )


class Matrices(NamedTuple):
    """How one leaf is read as matrices."""

    #: How many leading axes number the matrices. The next is their rows; the rest, their columns.
    stack: int
    #: The rows of each block that counts as a matrix of its own, or None for all rows as one.
    blocks: tuple[int, ...] | None = None

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a slot with one number for each row."""
        return (*shape[: self.stack + 1], *[1] * (len(shape) - self.stack - 1))

    def cut(self, leaf: Tensor) -> list[Tensor]:
        """A leaf, or a slot for its rows, as batches of the shape (matrices, rows, columns)."""
        if leaf.ndim == 2 and self.blocks is None:
            return [leaf.unsqueeze(0)]
        count, rows = math.prod(leaf.shape[: self.stack]), leaf.shape[self.stack]
        columns, sizes = math.prod(leaf.shape[self.stack + 1 :]), self.blocks or (rows,)
        if all([size == sizes[0] for size in sizes]):
            return [leaf.reshape(count * len(sizes), sizes[0], columns)]
        return list(leaf.reshape(count, rows, columns).split(list(sizes), 1))


def stack_of(stage: str, path: str, shape: Sequence[int], stacked: bool, flattened: bool) -> int:
    """`Matrices.stack` for a leaf that the selectors `stacked` and `flattened` pick, or not."""
    what = f"{path!r}, of shape {tuple(shape)}"
    if len(shape) < 2:
        raise ValueError(
            f"{stage} works on matrices, so it cannot take {what}; send it to another rule with "
            "matrices= or partition()"
        )
    if len(shape) > 2 and stacked and flattened:
        raise ValueError(f"{stage}: {what}, is in both stacked= and flattened=; keep it in one")
    if len(shape) == 3 and not (stacked or flattened):
        raise ValueError(
            f"{stage} cannot tell how to read {what}; select it with stacked= if its first axis "
            "numbers matrices, as for experts, or with flattened= if it is one, as for a Conv1d. "
            "If it is neither, as a table is, leave it out of matrices="
        )
    return len(shape) - 2 if stacked else 0
