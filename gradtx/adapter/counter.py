"""The stage that the adapter puts in front of every chain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.api.rule import Rule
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
