"""Sharpness-aware minimization."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from gradtx.api.custom import Flat, TreeRule
from gradtx.api.transform import Transform, clean_transform
from gradtx.core.device import moved
from gradtx.core.form import from_local, to_local, working_dtype
from gradtx.core.hyper import Hyper, hyper, whole
from gradtx.core.objective import VALUE_FN
from gradtx.core.record import cleaned
from gradtx.plan.route import Route
from gradtx.plan.stage import Scope
from gradtx.transforms.scaling import normalize_by_update_norm

_RHO = 0.05
_UNIT = normalize_by_update_norm(eps=0.0)


def _clean_optional(value: Any, where: str) -> Transform | None:
    return None if value is None else clean_transform(value, where)


class sam(TreeRule):
    """Steps `optimizer` on the gradient at a nearby point of higher loss.

        q = p + rho g(p) / |g(p)|
        u = optimizer(g(q)), applied at p

    `g(q)` comes from the input `value_fn`, or from the optimizer's closure. The ascent is made
    `sync_period - 1` times. `adv_optimizer` replaces it: the ascent is then against that
    optimizer's updates, from a fresh state on each step. Clipping, penalties and `accumulate` go
    inside `optimizer`, since the gradient that enters `sam` only sets the first ascent.
    Foret et al., "Sharpness-Aware Minimization for Efficiently Improving Generalization", 2021.

    >>> tx = gtx.sam(gtx.sgd(0.1, momentum=0.9), rho=0.1)
    """

    optimizer: Transform = cleaned(clean_transform)
    adv_optimizer: Transform | None = cleaned(_clean_optional, None)
    sync_period: int = whole(2)
    _: KW_ONLY
    rho: Hyper = hyper(_RHO)

    def validate(self) -> None:
        if self.adv_optimizer is not None and not (
            isinstance(self.rho, float) and self.rho == _RHO
        ):
            raise ValueError(
                "sam: rho is the radius of the default ascent, which adv_optimizer replaces; give "
                "one of them, and set the radius with adv_optimizer's learning rate"
            )

    def _takes(self) -> Mapping[str, bool]:
        return {VALUE_FN: self.sync_period > 1}

    def _route(self, route: Route, scope: Scope) -> None:
        mine = set(scope.members) if self.sync_period > 1 else set()
        for stage in route.stages:
            rule = stage.rule
            lost = rule._clips or rule._missing_is_zero or rule._placement() in ("penalty", "rate")
            if lost and not stage.idle and any(i in mine for i in stage.members):
                raise ValueError(
                    f"{stage.name} comes before sam, which replaces the gradient, so its work "
                    "would be lost; move it inside sam's optimizer"
                )
        route.add(self, scope)
        self.optimizer._route(route, scope)

    def _update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, inputs: dict[str, Any]
    ) -> tuple[Flat, dict[str, Any]]:
        ascent = _UNIT if self.adv_optimizer is None else self.adv_optimizer
        point, memory = dict(params), ascent.init(params)
        for _ in range(self.sync_period - 1):
            moves, memory = ascent.update(grads, memory, point)
            for path, move in moves.items():
                if move is None:
                    continue
                if self.adv_optimizer is None:
                    rho = moved(inputs["x"].rho, move.device, working_dtype(move.dtype))
                    move = from_local(to_local(move) * -rho, move)
                point[path] = point[path] - move
            grads = inputs[VALUE_FN].value_and_grad(point)[1]
        return grads, state
