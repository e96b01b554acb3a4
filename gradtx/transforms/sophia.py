"""Sophia, and the estimate of the Hessian's diagonal that it divides by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.api.custom import Flat, TreeRule
from gradtx.api.rule import Rule
from gradtx.core import noise
from gradtx.core.device import moved
from gradtx.core.form import from_local, shard_of, to_local
from gradtx.core.hyper import Hyper, hyper, whole
from gradtx.core.objective import VALUE_FN
from gradtx.core.record import cleaned
from gradtx.core.rule import Step
from gradtx.core.torch_private import is_transformed
from gradtx.plan.route import Route
from gradtx.plan.stage import Scope

#: From flat dicts of the gradients and the parameters to one of the Hessian's diagonal.
Estimator: TypeAlias = "Callable[[Flat, Flat], Flat] | None"


def _clean_estimator(value: Any, where: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(
            f"{where} must be a function (grads, params) -> {{path: diagonal}}; got {value!r}"
        )
    return value


class hessian_diagonal(TreeRule):
    """Replaces the updates with an estimate of the Hessian's diagonal when one is due, else zeros.

    It is the part of `scale_by_sophia` that needs whole trees, kept apart so that the rest fuses.
    """

    update_interval: int
    estimator: Estimator
    seed: int

    clocked = True
    _branches = ("due",)

    def shared(self) -> Mapping[str, int]:
        return {"seed": self.seed}

    def _takes(self) -> Mapping[str, bool]:
        return {VALUE_FN: True} if self.estimator is None else {}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"due": x.step % self.update_interval == 0}

    def _hutchinson(self, params: Flat, inputs: dict[str, Any]) -> Flat:
        x, signs = inputs["x"], {}
        for path, param in params.items():
            values = to_local(param)
            key = noise.key_for(x.seed, x.step, noise.salt_of(path, shard_of(param)))
            heads = (
                noise.uniform(moved(key, values.device), noise.positions(values), values.dtype)
                < 0.5
            )
            signs[path] = heads.to(values.dtype) * 2 - 1
        probe = {path: from_local(z, params[path]) for path, z in signs.items()}
        product = inputs[VALUE_FN].hessian_times(params, probe)
        return {
            path: from_local(z * to_local(product[path]), params[path]) for path, z in signs.items()
        }

    def _update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, inputs: dict[str, Any]
    ) -> tuple[Flat, dict[str, Any]]:
        due = inputs["x"].due
        traced = is_transformed() or not due.is_cpu
        if not traced and not due:
            return {path: torch.zeros_like(g) for path, g in grads.items()}, state
        if self.estimator is None:
            found = self._hutchinson(params, inputs)
        else:
            found = self.estimator(grads, params)
            if not (isinstance(found, Mapping) and all(path in found for path in grads)):
                raise TypeError(
                    "scale_by_sophia: hessian_diagonal_fn must return {path: diagonal}, with "
                    "every path of the gradients that it gets"
                )
        if traced:
            found = {k: torch.where(moved(due, g.device), found[k], 0.0) for k, g in grads.items()}
        return found, state


class scale_by_sophia(Rule):
    """Momentum over the Hessian's diagonal, clipped element by element.

        m = b1 m + (1 - b1) g
        u = clip((m / (1 - b1^t)) / max(gamma h, eps), clip_threshold)
        h = b2 h + (1 - b2) z (H z)  after the first step and every `update_interval`-th from there

    `z` is random signs drawn from `seed`, and `H` is the Hessian of the input `value_fn` or of the
    optimizer's closure. `hessian_diagonal_fn(grads, params)`, on flat `{path: tensor}` dicts,
    replaces `z (H z)`, and then neither is needed. Under torch.func and torch.compile the estimate
    is computed on every step, and used only when due.
    Liu et al., "Sophia: A Scalable Stochastic Second-order Optimizer", 2023.

    >>> tx = gtx.chain(gtx.scale_by_sophia(), gtx.scale_by_lr(1e-4))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.965, 0.99), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, "(0, inf)", group=True)
    gamma: Hyper = hyper(0.01)
    clip_threshold: Hyper | None = hyper(1.0, "[0, inf]", none=math.inf)
    update_interval: int = whole(10)
    hessian_diagonal_fn: Estimator = cleaned(_clean_estimator, None)
    _: KW_ONLY
    seed: int = whole(0, least=0)

    counts = True
    clocked = True

    def _route(self, route: Route, scope: Scope) -> None:
        estimate = hessian_diagonal(self.update_interval, self.hessian_diagonal_fn, self.seed)
        before = route.add(estimate, scope).index
        route.add(self, scope).taps["grad"] = before

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "h": 0.0}

    def derive(self, x: Any) -> dict[str, Tensor]:
        b1, b2 = x.betas
        w2 = torch.where(x.step % self.update_interval == 0, 1 - b2, 0.0)
        return {"w1": 1 - b1, "w2": w2, "gain": 1 / (1 - b1**x.count)}

    def apply(self, g: Tensor, x: Any) -> Step:
        # `g` is the estimate from the stage before, and `x.grad` is what entered that stage.
        m = x.m.lerp(x.grad, x.w1)
        ratio = m * x.gain / (x.h * x.gamma).maximum(x.eps)
        update = ratio.minimum(x.clip_threshold).maximum(-x.clip_threshold)
        return update, {"m": m, "h": x.h.lerp(g, x.w2)}
