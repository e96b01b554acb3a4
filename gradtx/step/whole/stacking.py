"""Runs a rule that is written for one leaf on several of one shape at once, by `vmap`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradtx.core.torch_private import as_batched, own_vmap
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.whole.batches import capacity
from gradtx.step.whole.frame import WholeLeaf

#: A leaf, with its update so far.
Busy: TypeAlias = "tuple[WholeLeaf, Tensor]"
Results: TypeAlias = "dict[Hashable, Tensor]"
Work: TypeAlias = Callable[[WholeLeaf, Tensor], Results]

#: For each stage, whether a method has run under vmap, on leaves of one kind.
_stacks: WeakKeyDictionary[Stage, dict[Hashable, bool]] = WeakKeyDictionary()


def branches_taken(step: p.Reduce | p.Map, leaf: WholeLeaf) -> tuple[float, ...]:
    """The leaf's entries of the flags that the rule branches on."""
    stage = step.on.stage
    if not stage.branches_on:
        return ()
    flags = [leaf.named(stage, name, step.roles) for name in stage.branches_on]
    entries = [leaf.scalar(flag) for flag in flags if flag is not None]
    return tuple([0 if entry.is_meta else entry.item() for entry in entries])


class _Stack(WholeLeaf):
    """Leaves of one form, as `vmap` shows them. Only what the rule reads is stacked."""

    def __init__(self, leaves: Sequence[WholeLeaf]) -> None:
        super().__init__(leaves[0].frame, leaves[0].index)
        self._leaves = leaves
        self._known: dict[Hashable, Tensor | None] = {}

    def _stacked(self, key: Hashable, get: Callable[[WholeLeaf], Tensor | None]) -> Tensor | None:
        if key not in self._known:
            parts = [get(leaf) for leaf in self._leaves]
            if all([part is parts[0] for part in parts]):
                self._known[key] = parts[0]
            else:
                pairs = zip(self._leaves, parts, strict=True)
                filled = [leaf.zeros() if part is None else part for leaf, part in pairs]
                self._known[key] = as_batched(torch.stack(filled))
        return self._known[key]

    def _present(self, key: Hashable, get: Callable[[WholeLeaf], Tensor]) -> Tensor:
        stacked = self._stacked(key, get)
        assert stacked is not None
        return stacked

    def read(self, operand: p.Operand) -> Tensor | None:
        return self._stacked(operand, lambda leaf: leaf.read(operand))

    def param(self) -> Tensor:
        return self._present("master", lambda leaf: leaf.param())

    def decoded(self, stage: Stage, name: str) -> Tensor:
        return self._present(p.Slot(stage.name, name), lambda leaf: leaf.decoded(stage, name))

    def statistic(self, stage: Stage, name: str) -> Tensor | None:
        return self._stacked(name, lambda leaf: leaf.statistic(stage, name))

    def scalar(self, scalar: p.Scalar) -> Tensor:
        if self.frame.branches_on(scalar):
            return super().scalar(scalar)
        return self._present(scalar, lambda leaf: leaf.scalar(scalar))

    def own_path(self) -> str:
        raise LookupError("a stack has no one path")


def _stacked(work: Work, busy: Sequence[Busy]) -> list[Results]:
    stack = _Stack([leaf for leaf, _ in busy])
    results = own_vmap(lambda g: work(stack, g), torch.stack([update for _, update in busy]))
    parts = {key: tensor.unbind() for key, tensor in results.items()}
    return [{key: own[n] for key, own in parts.items()} for n in range(len(busy))]


def _tried(work: Work, busy: Sequence[Busy]) -> list[Results] | None:
    """None if the rule does what vmap cannot follow, such as reading a value or the path."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop.
            return _stacked(work, busy)
    except Exception:  # If the fault is the rule's own, single leaves will show it.
        return None


def for_each(step: p.Reduce | p.Map, work: Work, busy: Sequence[Busy]) -> list[Results]:
    """`work` on each whole leaf. In an in-place step, small ones that are alike go together."""
    if len(busy) < 2 or not busy[0][0].frame.stacks:
        return [work(*one) for one in busy]
    on, groups = step.on, dict[Hashable, list[int]]()
    for n, (leaf, _) in enumerate(busy):
        layout = on.stage.layout_of(leaf.index)
        groups.setdefault((step.method, leaf.form, layout, branches_taken(step, leaf)), []).append(
            n
        )
    known, results = _stacks.setdefault(on.stage, {}), dict[int, Results]()
    for kind, places in groups.items():
        update = busy[places[0]][1]
        most = max(1, capacity(update.device, False) // max(1, update.numel()))
        for some in [places[start : start + most] for start in range(0, len(places), most)]:
            alike, found = [busy[n] for n in some], None
            if len(some) > 1 and kind not in known:
                found = _tried(work, alike)
                known[kind] = found is not None
            elif len(some) > 1 and known[kind]:
                found = _stacked(work, alike)
            results.update(zip(some, found or [work(*one) for one in alike], strict=True))
    return [results[n] for n in range(len(busy))]
