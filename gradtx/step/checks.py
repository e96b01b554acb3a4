"""Checks on what a user's rule does when it runs. Rules that are vouched for skip them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradtx.core.hyper import is_zero
from gradtx.core.rules.view import Lookup
from gradtx.core.torch_private import version_of
from gradtx.core.trees.leaves import listing
from gradtx.routing.stage import Stage
from gradtx.step.plan import Plan, Scalar, StagePlan
from gradtx.step.scalars import OFFSET

T = TypeVar("T")
#: For each stage, the methods and leaves that have passed `on_trial`.
_passed: WeakKeyDictionary[Stage, set[tuple[str, int | None]]] = WeakKeyDictionary()


class Overwrites(ValueError):
    """A rule changes a tensor that it was given."""

    def __init__(self, author: str, what: str) -> None:
        super().__init__(
            f"{author} overwrites {what}, but a rule must be pure: use out-of-place operations, "
            "and return the new value (the engine makes them in-place)"
        )


def on_trial(stage: Stage, leaf: int | None, method: Callable[..., T], *arguments: Any) -> T:
    """Call a rule's method on `x`, or on `g` and `x`, and raise if it overwrites what it reads.

    The first call for each leaf gets copies, so that nothing is spoilt.
    """
    compiling, key = torch.compiler.is_compiling(), (method.__name__, leaf)
    if stage.vouched or (not compiling and key in _passed.get(stage, ())):
        return method(*arguments)
    copies: dict[str, tuple[Tensor, int]] = {}
    grad_enabled = torch.is_grad_enabled()

    def copy(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if compiling:  # Versions cannot be read there.
            return value.clone()
        if name not in copies:
            # An inference tensor would have no version.
            with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
                own = value.clone()
            copies[name] = own, version_of(own)
        return copies[name][0]

    def lookup(inner: Lookup, name: str) -> Any:
        return copy(f"x.{name}", inner(name))

    *gradient, x = arguments
    result = method(*[copy("g", g) for g in gradient], x._through(lookup))
    for name, (tensor, version) in copies.items():
        if version_of(tensor) != version:
            raise Overwrites(f"{stage.name}.{method.__name__}", name)
    if not compiling:
        _passed.setdefault(stage, set()).add(key)
    return result


def warn_of_waste(
    plan: Plan,
    on: StagePlan,
    scalars: Iterable[Scalar],
    read: Iterable[Scalar | None] = (),
    written: Collection[str] = (),
) -> None:
    """Warn of what a rule has, once all its methods have run, that has had no effect.

    `apply` has `read` some of the step's `scalars`, and `written` some slots.
    """
    stage = on.stage
    # A matrix rule has a second method, which may read and write the rest.
    if stage.vouched or stage.matrix_rule is not None or torch.compiler.is_compiling():
        return
    if unread := _unread_scalars(stage, scalars, read):
        warnings.warn(
            f"{stage.name}.derive returns {listing(unread)}, which apply does not read and which "
            "is not kept; to keep a value from step to step, declare it in tallies() or shared()",
            stacklevel=2,
        )
    if stage.branches_on or not stage.members:  # Other steps may do other things.
        return
    for name in stage.unread[:1]:
        warnings.warn(
            f"{stage.name} never reads x.{name}, so parameter groups and schedulers have no effect "
            f"on it; use x.{name}, not self.{name}",
            stacklevel=2,
        )
    if stuck := _stuck_slots(plan, on, written):
        warnings.warn(
            f"{stage.name}.apply never returns {listing(stuck)}, which will keep its first value; "
            f"return the update and {{{stuck[0]!r}: its new value}}",
            stacklevel=2,
        )


def _unread_scalars(
    stage: Stage, scalars: Iterable[Scalar], read: Iterable[Scalar | None]
) -> list[str]:
    used = {scalar.name for scalar in read if scalar is not None and scalar.stage == stage.name}
    used |= {*stage.tallies, *stage.shared, OFFSET, *(["lr"] if stage.role == "rate" else [])}
    used |= {"open", "present"} if stage.opens else set()
    derived = [s.name for s in scalars if s.stage == stage.name and s.role == "derived"]
    return [name for name in derived if name not in used]


def _stuck_slots(plan: Plan, on: StagePlan, written: Collection[str]) -> list[str]:
    """If a rule changes no slot, those that start at 0. Any other may be meant as a constant."""
    if written or not on.slots or on.stage.events:
        return []
    form = plan.forms[on.stage.members[0]]
    firsts = on.stage.rule.slots(torch.empty(form.real_shape, device="meta"))
    return [name for name, first in firsts.items() if is_zero(first)]
