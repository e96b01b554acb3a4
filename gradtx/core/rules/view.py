"""The `x` that a rule's methods read from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gradtx.core.hyper import Spec

#: Gives what a name stands for, or None if it stands for nothing.
Lookup = Callable[[str], Any]
#: What a lookup gives for a name that stands for None.
ABSENT = object()

_WAYS_OUT = {
    "grad": "a Follower has it, in measure and apply. In another rule, the gradient is g",
    "lr": "a Descent has it. In derive, x.rate is the rate of an earlier stage",
    **{
        k: f"declare needs = ({k!r},), and read it in measure or apply"
        for k in ("raw_grad", "pattern")
    },
}


class View:
    """The type of `x`, from which a rule's methods read hyperparameters, inputs and state.

    Attributes are looked up on demand, so only what a rule reads is cast, loaded or traced.
    """

    def __init__(self, stage: str, specs: Mapping[str, Spec], lookup: Lookup) -> None:
        self._stage, self._specs, self._lookup = stage, specs, lookup

    def __getattr__(self, name: str) -> Any:
        spec = self._specs.get(name)
        if spec is not None and spec.size is not None:
            return tuple([self._lookup(f"{name}.{i}") for i in range(spec.size)])
        value = self._lookup(name)
        if value is None and name in _WAYS_OUT:
            raise AttributeError(
                f"{self._stage} reads x.{name}, which is not available there; {_WAYS_OUT[name]}"
            )
        if value is None:
            raise AttributeError(
                f"{self._stage} reads x.{name}, which is not available there. x has the fields "
                "declared with hyper(), inputs, tallies, shared values, count (with counts = "
                "True), step (with clocked = True) and what earlier methods returned; only measure "
                "and apply get param, path, the slots and statistics along an axis, and only "
                "prepare and derive get size, rate and total. Read a plain field from self"
            )
        return None if value is ABSENT else value
