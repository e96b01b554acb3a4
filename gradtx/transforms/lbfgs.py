"""The limited-memory BFGS direction."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    TreeRule,
    View,
    flag,
    is_sharded,
    moved,
    safe_div,
    scalar_device,
    to_local,
    whole,
    working_dtype,
)


def dot(a: Flat, b: Flat) -> Tensor:
    """The real inner product of two trees, as a 0-d float64 tensor."""
    device = scalar_device(next(iter(a.values())).device)
    parts = [(to_local(a[path]) * to_local(b[path])).sum() for path in a]
    return torch.stack([moved(part, device, torch.float64) for part in parts]).sum()


def _times(factor: Tensor, leaf: Tensor) -> Tensor:
    return leaf * moved(factor, leaf.device, working_dtype(leaf.dtype))


def _plus(base: Flat, factor: Tensor, other: Flat) -> Flat:
    return {path: leaf + _times(factor, other[path]) for path, leaf in base.items()}


class WholeVectorRule(TreeRule):
    """A stage that takes inner products over all its leaves, which must be on this rank."""

    def accept(self, path: str, param: Tensor) -> None:
        if is_sharded(param):
            raise ValueError(
                f"{type(self).__name__} cannot serve the sharded leaf {path!r}, since its inner "
                "products cover one rank only; keep the parameters whole, or use another optimizer"
            )


class scale_by_lbfgs(WholeVectorRule):
    """Multiplies the gradient by an inverse Hessian fitted to the last `memory_size` steps.

    With `s` a change of the parameters and `y` the change of the gradient, from oldest to newest:

        H = (I - r s y') H (I - r y s') + r s s',  r = 1 / <s, y>

    `H` starts as `I`. With `scale_init_precond` it starts as `<s, y> / <y, y> I` for the newest
    pair, and as `min(1, 1 / |g|) I` before there is one. A leaf that misses a step forgets its part
    of the history. Nocedal and Wright, "Numerical Optimization", 2006, algorithm 7.4.

    >>> tx = gtx.chain(gtx.scale_by_lbfgs(memory_size=5), gtx.scale_by_lr(0.5))
    """

    memory_size: int = whole(10)
    scale_init_precond: bool = flag(True)

    def start(self, params: Flat) -> dict[str, Any]:
        if not params:
            return {}
        leaves = params.items()
        return {
            "count": next(iter(params.values())).new_zeros((), dtype=torch.int64),
            # What `count` was just after each leaf's last step.
            "seen": {k: p.new_full((), -1, dtype=torch.int64) for k, p in leaves},
            "last_param": {k: torch.zeros_like(p) for k, p in leaves},
            "last_grad": {k: torch.zeros_like(p) for k, p in leaves},
            "s": {k: p.new_zeros((self.memory_size, *p.shape)) for k, p in leaves},
            "y": {k: p.new_zeros((self.memory_size, *p.shape)) for k, p in leaves},
        }

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, dict[str, Any]]:
        count, params = state["count"], x.param  # It has 0 for an infinite weight.
        follows = {k: state["seen"][k] == moved(count, g.device) for k, g in grads.items()}

        def pushed(history: Flat, now: Flat, last: Flat) -> Flat:
            rows = {k: torch.cat([history[k][1:], (now[k] - last[k])[None]]) for k in grads}
            return {k: torch.where(follows[k], rows[k], 0.0) for k in grads}

        s = pushed(state["s"], params, state["last_param"])
        y = pushed(state["y"], grads, state["last_grad"])
        pairs = [
            ({k: s[k][i] for k in grads}, {k: y[k][i] for k in grads})
            for i in range(self.memory_size)
        ]
        # Taken anew on each step, because the leaves that take part may differ.
        curvatures = [dot(s_i, y_i) for s_i, y_i in pairs]

        direction, alphas = grads, []
        for (s_i, y_i), curvature in zip(pairs[::-1], curvatures[::-1], strict=True):
            alphas.append(safe_div(dot(s_i, direction), curvature))
            direction = _plus(direction, -alphas[-1], y_i)
        if self.scale_init_precond:
            fitted = safe_div(curvatures[-1], dot(pairs[-1][1], pairs[-1][1]), 1.0)
            has_pair = torch.stack([moved(one, fitted.device) for one in follows.values()]).any()
            gain = torch.where(has_pair, fitted, dot(grads, grads).clamp(min=1.0).rsqrt())
            direction = {k: _times(gain, leaf) for k, leaf in direction.items()}
        for (s_i, y_i), curvature, alpha in zip(pairs, curvatures, alphas[::-1], strict=True):
            direction = _plus(direction, alpha - safe_div(dot(y_i, direction), curvature), s_i)

        seen = {k: moved(count, g.device) + 1 for k, g in grads.items()}
        last = {"last_param": params, "last_grad": grads}
        return direction, {"count": count + 1, "seen": seen, **last, "s": s, "y": y}
