"""The stages that the adapter adds to a chain: a counter in front, masters for 16-bit leaves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.combine.precision import SIXTEEN_BITS, keep_master_weights, round_stochastically
from gradtx.core.rules.base import Step
from gradtx.core.rules.view import View
from gradtx.routing.route import Routable, Route
from gradtx.routing.stage import Scope

COUNTER = "_step"


class _step(Rule):
    """Counts each parameter's gradients, so that every trained parameter has some state.

    Under a `GradScaler` it also unscales them, and is a gate that an overflow shuts.
    """

    scaled: bool = False

    counts = True
    sparse = touched_rows_only = True

    @property
    def inputs(self) -> Mapping[str, float | bool]:  # type: ignore[override]
        return {"grad_scale": 1.0, "found_inf": False} if self.scaled else {}

    def derive(self, x: View) -> dict[str, Tensor]:
        if not self.scaled:
            return {}
        count = torch.where(x.found_inf, x.count - 1, x.count)
        return {"open": ~x.found_inf, "count": count, "inverse": 1 / x.grad_scale}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.inverse if self.scaled else g, {}


class Counted(NamedTuple):
    """A chain behind the counter."""

    tx: Routable

    def _route(self, route: Route, scope: Scope) -> None:
        route.add(_step(), scope, hidden=True)
        self.tx._route(route, scope)


class Unscaled(NamedTuple):
    """A chain behind the counter, under a `GradScaler`."""

    tx: Routable

    def _route(self, route: Route, scope: Scope) -> None:
        gate = route.add(_step(scaled=True), scope, opens=True, hidden=True)
        self.tx._route(route, scope.behind(gate))


class _Mastered(NamedTuple):
    """A chain, and then masters for the 16-bit leaves that it neither masters nor rounds itself."""

    tx: Routable

    def _route(self, route: Route, scope: Scope) -> None:
        self.tx._route(route, scope)
        served = {
            i
            for stage in route.stages
            if stage.keeps_master or isinstance(stage.rule, round_stochastically)
            for i in stage.chosen
        }
        narrow = [i for i in scope.members if route.leaves.forms[i].dtype in SIXTEEN_BITS]
        left = [
            i for i in route.unfrozen(narrow) if i not in served and i not in route.leaves.dormant
        ]
        if left:
            route.add(keep_master_weights(), scope.narrowed(left), hidden=True)


@dataclass(frozen=True)
class WithMasters:
    """What the adapter puts `around` a chain, followed by the default masters."""

    around: Callable[[Routable], Routable]

    def __call__(self, tx: Routable) -> Routable:
        return _Mastered(self.around(tx))
