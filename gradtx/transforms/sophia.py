"""Sophia, and the estimate of the Hessian's diagonal that it divides by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    Hyper,
    Input,
    Noise,
    Seed,
    Step,
    Transform,
    TreeRule,
    View,
    cleaned,
    from_local,
    hyper,
    is_transformed,
    seed_field,
    to_local,
    whole,
)
from gradtx.transforms.moments import Debiasing, averaged

#: From flat dicts of the gradients and the parameters to one of the Hessian's diagonal.
Estimator: TypeAlias = "Callable[[Flat, Flat], Flat] | None"


def _clean_estimator(value: Any, where: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(
            f"{where} must be a function (grads, params) -> {{path: diagonal}}; got {value!r}"
        )
    return value


class hessian_diagonal(TreeRule):
    """Replaces the updates with an estimate of the Hessian's diagonal when one is due.

    It is the part of `scale_by_sophia` that needs whole trees, kept apart so that the rest fuses.
    """

    update_interval: int
    estimator: Estimator
    seed: Seed

    clocked = True
    branches_on = ("due",)

    def shared(self) -> Mapping[str, Seed]:
        return {"seed": self.seed}

    @property
    def inputs(self) -> Mapping[str, Input]:  # type: ignore[override]
        return {"value_fn": Input(kind="object")} if self.estimator is None else {}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"due": x.step % self.update_interval == 0}

    def _hutchinson(self, params: Flat, x: View) -> Flat:
        draws = {path: Noise(x.seed, x.step, path, p).uniform() for path, p in params.items()}
        signs = {path: (draw < 0.5).to(draw.dtype) * 2 - 1 for path, draw in draws.items()}
        probe = {path: from_local(z, params[path]) for path, z in signs.items()}
        product = x.value_fn.hessian_times(params, probe)
        return {
            path: from_local(z * to_local(product[path]), params[path]) for path, z in signs.items()
        }

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, dict[str, Any]]:
        due = x.due
        if not is_transformed() and due.is_cpu and not due:
            return grads, {}
        if self.estimator is None:
            found = self._hutchinson(params, x)
        else:
            found = self.estimator(grads, params)
            if not (isinstance(found, Mapping) and all(path in found for path in grads)):
                raise TypeError(
                    "scale_by_sophia: hessian_diagonal_fn must return {path: diagonal}, with "
                    "every path of the gradients that it gets"
                )
        return found, {}


class scale_by_sophia(Debiasing):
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
    seed: Seed = seed_field()

    clocked = True

    def runs_after(self) -> Transform:
        return hessian_diagonal(self.update_interval, self.hessian_diagonal_fn, self.seed)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0, "h": 0.0}

    def debiased(self) -> Sequence[str]:
        return ("betas.0",)

    def apply(self, g: Tensor, x: View) -> Step:
        # When one is due, `g` is the estimate from the stage before, which got `x.grad`.
        (b1, b2), due = x.betas, x.step % self.update_interval == 0
        m = averaged(x.m, x.grad, b1)
        ratio = m / self.weight(x, "betas.0") / (x.gamma * x.h).maximum(x.eps)
        update = ratio.minimum(x.clip_threshold).maximum(-x.clip_threshold)
        h = averaged(x.h, torch.where(due, g, 0.0), torch.where(due, b2, 1.0))
        return update, {"m": m, "h": h}
