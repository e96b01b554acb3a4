"""The chains that a stage on whole trees starts inside its own functions, as `transform` may.

Nothing outside can run their rules, so what only works from outside is refused.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradtx.core.rule import BaseRule
from gradtx.plan.route import Route


class _Listening(threading.local):
    lists: tuple[list[BaseRule], ...] = ()


_listening = _Listening()


def note_start(route: Route) -> None:
    """Tell the stages that are starting around it that a chain's `init` has been called."""
    for rules in _listening.lists:
        rules += [stage.rule for stage in route.stages]


@contextmanager
def rules_started() -> Iterator[list[BaseRule]]:
    """Collects the rules of the chains that are started in this block and thread."""
    rules: list[BaseRule] = []
    if torch.compiler.is_compiling():
        yield rules
        return
    before, _listening.lists = _listening.lists, (*_listening.lists, rules)
    try:
        yield rules
    finally:
        _listening.lists = before
