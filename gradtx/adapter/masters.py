"""The master weights that an `Optimizer` gives 16-bit leaves by default."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gradtx.combine.precision import SIXTEEN_BITS, keep_master_weights, round_stochastically
from gradtx.routing.route import Routable, Route
from gradtx.routing.stage import Scope, Stage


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


def is_default_master(stage: Stage) -> bool:
    return stage.hidden and stage.keeps_master
