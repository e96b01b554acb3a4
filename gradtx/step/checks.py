"""Checks on what a rule's methods do and return."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.base import Step
from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.form import cast
from gradtx.core.torch_private import version_of
from gradtx.core.trees.leaves import listing
from gradtx.routing.stage import Stage
from gradtx.step.plan import MethodCall, Scalar, StagePlan
from gradtx.step.scalars import OFFSET


def needs_params(stage: Stage) -> TypeError:
    return TypeError(f"{stage.name} needs the parameters; call update(grads, state, params)")


def overwritten(stage: Stage, method: str, what: str) -> ValueError:
    return ValueError(
        f"{stage.name}.{method} overwrites {what}, but a rule must be pure: use out-of-place "
        "operations, and return the new value"
    )


def fitted(
    stage: Stage,
    name: str,
    path: str | None,
    value: object,
    like: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """What a stage returned, if it has the shape of `like`; by default in its dtype too."""
    if not isinstance(value, Tensor) or value.shape != like.shape:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        what = repr(name) if path is None else f"{name!r} for {path!r}"
        raise ValueError(
            f"{stage.name} returned {got} as {what}; it needs shape {tuple(like.shape)}"
        )
    return cast(value, dtype or like.dtype)


def check_statistics(stage: Stage, stats: object) -> Mapping[str, Sum]:
    if not (isinstance(stats, Mapping) and all([isinstance(s, Sum) for s in stats.values()])):
        raise TypeError(
            f"{stage.name}.measure must return {{name: Sum(values) or Norm(values)}}, and leave "
            "the adding up to those, as in {'norm': gradtx.Norm(g)}"
        )
    return stats


def checked_step(call: MethodCall, result: object, slots: Collection[str], path: str) -> Step:
    """What a method returned, if that is an update and these slots."""
    stage = call.on.stage
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{call!r} must return (update, {{slot: tensor}})")
    update, changed = result
    if unknown := [name for name in changed if name not in slots]:
        declarer = "row_slots" if call.on_matrices else "slots"
        raise ValueError(f"{call!r} returned {unknown[0]!r}, which {declarer}() does not declare")
    for name, value in (("update", update), *changed.items()):
        if not isinstance(value, Tensor):
            raise ValueError(f"{call!r} returned {value!r} as {name!r} for {path!r}, not a tensor")
    if changed and not call.on_matrices and not stage.vouched:
        # Events and built-in rules keep copies of the weights that no step changes.
        _refuse_unreturned(stage, [k for k in slots if k not in changed], stage.has_built_in_maths)
    return update, changed


def _refuse_unreturned(stage: Stage, slots: Iterable[str], has_constants: bool) -> None:
    missing = [name for name in slots if name not in stage.row_slots]
    if has_constants or stage.events:
        missing = [name for name in missing if name in stage.filled_slots]
    if missing and not stage.branches_on:
        raise ValueError(
            f"{stage.name}.apply does not return {listing(missing)}, which would keep its first "
            f"value; return every slot, and one that is meant to stay as it is as "
            f"{{{missing[0]!r}: x.{missing[0]}}}"
        )


def refuse_stuck_slots(on: StagePlan, written: Collection[str]) -> None:
    """Once `apply` has run on all its leaves. Slots that start as tensors may be constants."""
    stage = on.stage
    if not (written or stage.vouched or stage.events):
        _refuse_unreturned(stage, on.slots, has_constants=True)


def warn_of_unread(on: StagePlan, scalars: Iterable[Scalar], read: Collection[str]) -> None:
    """Warn of a result of `derive` that has no effect. `apply` has `read` some names from `x`."""
    stage = on.stage
    # A matrix rule has a second method, which may read the rest.
    if stage.vouched or stage.matrix_rule is not None or torch.compiler.is_compiling():
        return
    used = {*read, *stage.tallies, *stage.shared, OFFSET}
    if stage.role == "rate":
        used.add("lr")
    if stage.opens:
        used |= {"open", "present"}
    derived = [key.name for key in scalars if key.stage == stage.name and key.phase == "derived"]
    if unread := [name for name in derived if name not in used]:
        warnings.warn(
            f"{stage.name}.derive returns {listing(unread)}, which apply does not read and which "
            "is not kept; to keep a value from step to step, declare it in tallies() or shared()",
            stacklevel=2,
        )


class OverwriteGuard:
    """Notices if one call of a user's method overwrites a tensor that it was given.

    Until that call has once passed, it gets copies, so that nothing is spoilt.
    """

    def __init__(self, stage: Stage, method: str, leaf: int | None) -> None:
        self._stage, self._method, self._leaf = stage, method, leaf
        self._copies = torch.compiler.is_compiling() or (method, leaf) not in stage.tried
        self._given: dict[str, tuple[Tensor, int]] = {}
        self._grad_enabled = torch.is_grad_enabled()

    def given(self, what: str, value: Any) -> Any:
        """What to give the method for a value."""
        if not isinstance(value, Tensor):
            return value
        if torch.compiler.is_compiling():  # Versions cannot be read there.
            return value.clone()
        if what not in self._given:
            if self._copies or value.is_inference():  # An inference tensor has no version.
                with torch.inference_mode(False), torch.set_grad_enabled(self._grad_enabled):
                    value = value.clone()
            self._given[what] = value, version_of(value)
        return self._given[what][0]

    def check(self) -> None:
        """Call it after the method."""
        for what, (tensor, version) in self._given.items():
            if version_of(tensor) != version:
                self._stage.tried.discard((self._method, self._leaf))
                raise overwritten(self._stage, self._method, what)
        if not torch.compiler.is_compiling():
            self._stage.tried.add((self._method, self._leaf))
