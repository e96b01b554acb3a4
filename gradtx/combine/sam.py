"""Sharpness-aware minimization."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from gradtx.kit import (
    Flat,
    Hyper,
    Input,
    Role,
    Transform,
    TreeRule,
    View,
    clean_transform,
    cleaned,
    from_local,
    hyper,
    moved,
    required,
    to_local,
    whole,
    working_dtype,
)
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

    optimizer: Transform = required(cleaned(clean_transform))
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

    @property
    def role(self) -> Role | None:  # type: ignore[override]
        return "replace" if self.sync_period > 1 else None

    @property
    def inputs(self) -> Mapping[str, Input]:  # type: ignore[override]
        return {"value_fn": Input(kind="object") if self.sync_period > 1 else Input(None, "object")}

    def runs_before(self) -> Transform:
        return self.optimizer

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, dict[str, Any]]:
        ascent = _UNIT if self.adv_optimizer is None else self.adv_optimizer
        point, memory = dict(params), ascent.init(params)
        for _ in range(self.sync_period - 1):
            moves, memory = ascent.update(grads, memory, point)
            for path, move in moves.items():
                if move is None:
                    continue
                if self.adv_optimizer is None:
                    rho = moved(x.rho, move.device, working_dtype(move.dtype))
                    move = from_local(to_local(move) * -rho, move)
                point[path] = point[path] - move
            grads = x.value_fn.value_and_grad(point)[1]
        return grads, {}
