"""Errors that a stage raises after a step, as a gate does that has skipped too many."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.rules.base import defines
from gradtx.core.tensors.device import is_capturing, read_flag
from gradtx.core.torch_private import is_intercepted, is_vmapped, raise_later
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage

#: To read a flag on a device is to wait for it, so that is done once in this many steps.
_INTERVAL = 32


class Alarms:
    """Those of some stages, over the steps of one run."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = [stage for stage in stages if defines(stage.rule, "alarms")]
        self._steps = 0

    def check(self, state_of: Callable[[str], Mapping[str, Any]]) -> None:
        """Call it after each step. `state_of` gives a stage's new state."""
        if not self.stages or is_vmapped():
            return
        is_traced = torch.compiler.is_compiling() or is_intercepted()
        self._steps += 1
        for stage in self.stages:
            for message, flag in stage.rule.alarms(state_of(stage.name)).items():
                if is_traced:
                    raise_later(flag, message)
                elif self._is_true(flag):
                    raise RuntimeError(message)

    def _is_true(self, flag: Tensor) -> bool:
        if flag.is_cpu:
            return bool(flag)
        is_due = self._steps % _INTERVAL == 0 and not is_capturing(flag.device)
        return is_due and bool(read_flag(flag))


def alarms_of(route: Route, stages: Sequence[Stage]) -> Alarms:
    """Those for the steps on a route that have no binding."""
    if torch.compiler.is_compiling():
        return Alarms(stages)
    return route.derived(("alarms", tuple(stages)), lambda: Alarms(stages))
