"""The chains that a stage on whole trees starts inside its own functions, as `transform` may.

Nothing outside can run their rules, so what only works from outside is refused.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gradtx.core.rules.base import BaseRule
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage


class _Listening(threading.local):
    lists: tuple[list[BaseRule], ...] = ()


_listening = _Listening()


def note_start(route: Route) -> None:
    """Tell the stages that are starting around it that a chain's `init` has been called."""
    for rules in _listening.lists:
        rules += [stage.rule for stage in route.stages]


@contextmanager
def starting(route: Route, stage: Stage) -> Iterator[None]:
    """Around a stage's `start`: notes the rules that it starts, and refuses those that round."""
    if torch.compiler.is_compiling():
        yield
        return
    rules: list[BaseRule] = []
    before, _listening.lists = _listening.lists, (*_listening.lists, rules)
    try:
        yield
    finally:
        _listening.lists = before
    for rule in rules:
        for i in stage.members:
            path, leaf = route.leaves.paths[i], route.leaves.forms[i].example()
            if leaf.itemsize < 4 and rule.covers(path, leaf) and not rule.covers(path, _wide(leaf)):
                raise ValueError(
                    f"{type(rule).__name__} is inside {stage.name}, whose functions get {path!r} "
                    "as float32, so it would have no effect; move it out, to the end of the chain"
                )
    route.derived(("inner rules", stage.name), lambda: rules)


def _wide(leaf: torch.Tensor) -> torch.Tensor:
    return torch.empty(leaf.shape, dtype=torch.float32, device="meta")


def inner_rules(route: Route, stage: Stage, start: Callable[[], object]) -> list[BaseRule]:
    """The rules that a stage starts. `start` starts it, if that has not been seen on this route."""

    def found() -> list[BaseRule]:
        start()
        return route.derived(("inner rules", stage.name), list)

    return route.derived(("inner rules", stage.name), found)
