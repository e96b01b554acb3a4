"""The `x` that a rule's methods read from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradtx.plan.stage import Stage


class View:
    """Looks attributes up on demand, so that only what a rule reads is cast, loaded or traced."""

    def __init__(self, stage: Stage, lookup: Callable[[str], Any]) -> None:
        self._stage, self._lookup = stage, lookup

    def __getattr__(self, name: str) -> Any:
        spec = self._stage.rule._specs.get(name)
        if spec is not None and spec.size is not None:
            return tuple([self._lookup(f"{name}.{i}") for i in range(spec.size)])
        value = self._lookup(name)
        if value is None:
            raise AttributeError(
                f"{self._stage.name} reads x.{name}, which is not available there. x has the "
                "fields declared with hyper(), inputs, tallies, shared values, count (with "
                "counts = True) and what earlier methods returned; measure and apply also get "
                "param and the slots, and only prepare and derive get size, rate and total. Read a "
                "plain field from self"
            )
        return value
