"""Runs a rule that is written for one leaf on several of one shape at once, by `vmap`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.torch_private import as_batched, own_vmap
from gradtx.routing.stage import Stage
from gradtx.step import plan as p
from gradtx.step.whole.batches import capacity
from gradtx.step.whole.frame import WholeLeaf
from gradtx.step.whole.sharing import LeafUpdate

Outputs: TypeAlias = "dict[Hashable, Tensor]"
LeafFunction: TypeAlias = Callable[[WholeLeaf, Tensor], Outputs]


def branches_taken(call: p.MethodCall, leaf: WholeLeaf) -> tuple[float, ...]:
    """The leaf's entries of the flags that the rule branches on."""
    stage = call.on.stage
    if not stage.branches_on:
        return ()
    flags = [leaf.named(stage, name, call.phases) for name in stage.branches_on]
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

    def read(self, key: p.LeafTensor) -> Tensor | None:
        return self._stacked(key, lambda leaf: leaf.read(key))

    def param(self) -> Tensor:
        return self._present("master", lambda leaf: leaf.param())

    def decoded(self, stage: Stage, name: str) -> Tensor:
        return self._present(p.Slot(stage.name, name), lambda leaf: leaf.decoded(stage, name))

    def statistic(self, stage: Stage, name: str) -> Tensor:
        return self._present(name, lambda leaf: leaf.statistic(stage, name))

    def scalar(self, key: p.Scalar) -> Tensor:
        if self.frame.branches_on(key):
            return super().scalar(key)
        return self._present(key, lambda leaf: leaf.scalar(key))

    def entry(self, key: p.Scalar) -> Tensor:
        return self._present(("entry", key), lambda leaf: leaf.entry(key))

    def own_path(self) -> str:
        self.has_failed = True
        raise LookupError("a stack has no one path")


def _stacked(work: LeafFunction, leaves: Sequence[LeafUpdate]) -> list[Outputs] | None:
    """None if the rule does what vmap cannot follow, such as reading a value or the path."""
    stack = _Stack([leaf for leaf, _ in leaves])
    try:
        results = own_vmap(lambda g: work(stack, g), torch.stack([update for _, update in leaves]))
    except Exception:  # If the fault is the rule's own, single leaves will show it.
        return None
    if stack.has_failed:  # The rule has caught an error that single leaves would not raise.
        return None
    parts = {key: tensor.unbind() for key, tensor in results.items()}
    return [{key: own[n] for key, own in parts.items()} for n in range(len(leaves))]


def _together(
    work: LeafFunction, leaves: Sequence[LeafUpdate], known: dict[Any, bool], kind: Hashable
) -> list[Outputs]:
    found = None
    if len(leaves) > 1 and kind not in known:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop.
            found = _stacked(work, leaves)
        known[kind] = found is not None
    elif len(leaves) > 1 and known[kind]:
        found = _stacked(work, leaves)
    return found or [work(*one) for one in leaves]


def for_each(call: p.MethodCall, work: LeafFunction, leaves: Sequence[LeafUpdate]) -> list[Outputs]:
    """`work` on each whole leaf. In a program, small ones that are alike go together."""
    known = leaves[0][0].frame.stacks if len(leaves) > 1 else None
    if known is None:
        return [work(*one) for one in leaves]
    kinds: dict[Hashable, list[int]] = {}
    for n, (leaf, _) in enumerate(leaves):
        layout = call.on.stage.layout_of(leaf.index)
        kinds.setdefault((call.key, leaf.form, layout, branches_taken(call, leaf)), []).append(n)
    results: dict[int, Outputs] = {}
    for kind, places in kinds.items():
        update = leaves[places[0]][1]
        most = max(1, capacity(update.device, False) // max(1, update.numel()))
        for start in range(0, len(places), most):
            some = places[start : start + most]
            found = _together(work, [leaves[n] for n in some], known, kind)
            results.update(zip(some, found, strict=True))
    return [results[n] for n in range(len(leaves))]
