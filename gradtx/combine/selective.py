"""Wrappers that apply their transform only in part."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.api.rule import Follower, Gate
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.maths import Sum, safe_div
from gradtx.core.rule import BaseRule, Step
from gradtx.core.tree import Leaves
from gradtx.plan.route import Route
from gradtx.plan.stage import Scope


def _negates(rule: BaseRule) -> bool:
    values = [getattr(rule, name) for name in rule._specs]
    return rule._placement() == "signed" and any(
        isinstance(v, (int, float)) and v < 0 for v in values
    )


def _rules_of(tx: Any) -> list[BaseRule]:
    return [stage.rule for stage in Route(tx, Leaves({})).stages]


class cautious(Follower):
    """Zeroes the elements of `tx`'s update that go against the gradient, and scales up the rest.

    The factor is one over the share of each leaf that is kept, or over `eps` if that is larger.
    Around `scale_by_adam` alone it leaves decay out, as the paper does. Liang et al., "Cautious
    Optimizers", 2024.

    >>> direction = gtx.cautious(gtx.scale_by_adam())
    >>> tx = gtx.chain(direction, gtx.add_decayed_weights(0.1), gtx.scale_by_lr(1e-3))
    """

    eps: Hyper = hyper(1e-3, "(0, 1]")

    def prepare(self, x: Any) -> dict[str, Tensor]:
        rules = _rules_of(self.tx)
        flips = any(r._role == "rate" for r in rules) != any(map(_negates, rules))
        return {"sense": torch.full_like(x.eps, -1.0 if flips else 1.0)}

    def measure(self, g: Tensor, x: Any) -> dict[str, Sum]:
        return {"kept": Sum(self._kept(g, x), per_leaf=True)}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"boost": 1 / safe_div(x.kept, x.size).maximum(x.eps)}

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * self._kept(g, x) * x.boost, {}

    def _kept(self, g: Tensor, x: Any) -> Tensor:
        return (g.sign() * x.grad * x.sense > 0).to(g.dtype)


class conditionally_mask(Gate):
    """Steps `tx` when `when(step)` and the input `condition=` are both true; else emits zeros.

    `when` gets the number of calls so far, as a 0-d tensor. `tx`'s own schedules count its steps.

    >>> tx = gtx.conditionally_mask(gtx.adam(1e-3), lambda step: step % 5 == 0)
    """

    when: Hyper = hyper(1.0)

    inputs: ClassVar = {"condition": True}
    sparse = True

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"open": (x.when != 0) & x.condition}


class conditionally_transform(Follower):
    """As `conditionally_mask`, but on the other steps the updates pass through unchanged.

    >>> early_clip = gtx.conditionally_transform(gtx.clip(1.0), lambda step: step < 100)
    >>> tx = gtx.chain(early_clip, gtx.adam(1e-3))
    """

    when: Hyper = hyper(1.0)

    inputs: ClassVar = {"condition": True}
    sparse = True
    _keeps_step = True

    def _route(self, route: Route, scope: Scope) -> None:
        if any(rule._role == "rate" for rule in _rules_of(self.tx)):
            raise ValueError(
                "conditionally_transform holds a learning rate, so on the other steps the gradient "
                "would be added as it is; move the rate after it, or use conditionally_mask"
            )
        gate = route.add(conditionally_mask(self.tx, self.when), scope, opens=True)
        self.tx._route(route, scope.behind(gate))
        route.add(self, scope).taps["grad"] = gate.index

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"ran": (x.when != 0) & x.condition}

    def apply(self, g: Tensor, x: Any) -> Step:
        return torch.where(x.ran, g, x.grad), {}
