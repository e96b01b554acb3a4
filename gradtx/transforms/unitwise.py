"""Stages that treat each output unit alone: one index of the first axis of (out, in, ...)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import Hyper, Rule, Step, View, cleaned, hyper, required, safe_sqrt


def _clean_axis(value: Any, where: str) -> Any:
    if value is None:
        return None
    axes = tuple(value) if isinstance(value, Sequence) else (value,)
    if not axes or not all(type(axis) is int for axis in axes):
        raise TypeError(f"{where} must be None, an int or some ints; got {value!r}")
    return axes


class adaptive_grad_clip(Rule):
    """Limits each unit's gradient to `clipping` times the norm of that unit's weights.

        limit = clipping max(|param|, eps)
        u = g if |g| < limit, else g limit / max(|g|, 1e-6)

    Norms run over `axis`, by default all axes but the first. A leaf with at most one axis longer
    than 1, such as a bias, is then a single unit.
    Brock et al., "High-Performance Large-Scale Image Recognition Without Normalization", 2021.

    >>> tx = gtx.chain(gtx.masked(gtx.adaptive_grad_clip(0.01), "body.*"), gtx.sgd(0.1))
    """

    clipping: Hyper = required(hyper())
    eps: Hyper = hyper(1e-3)
    axis: int | Sequence[int] | None = cleaned(_clean_axis, None)

    elementwise = False
    role = "clip"

    def accept(self, path: str, param: Tensor) -> None:
        axes: Any = self.axis or ()
        n = param.ndim
        if len({axis % n for axis in axes if -n <= axis < n}) != len(axes):
            raise ValueError(
                f"adaptive_grad_clip: axis={axes} does not name distinct axes of {path!r}, of "
                f"shape {tuple(param.shape)}; change it, or leave that leaf out with masked()"
            )

    def _norms(self, leaf: Tensor) -> Tensor:
        squares = leaf * leaf
        if self.axis is None and leaf.squeeze().ndim < 2:
            return safe_sqrt(squares.sum())
        return safe_sqrt(squares.sum(self.axis or tuple(range(1, leaf.ndim)), keepdim=True))  # type: ignore[arg-type]

    def apply(self, g: Tensor, x: View) -> Step:
        size, limit = self._norms(g), self._norms(x.param).maximum(x.eps) * x.clipping
        kept = size < limit
        # The inner where keeps an infinite or huge limit out of the derivatives.
        ratio = torch.where(kept, 0.0, limit) / size.clamp(min=1e-6)
        return g * torch.where(kept, 1.0, ratio), {}


class centralize(Rule):
    """Subtracts from each unit's gradient its mean. Scalars and vectors pass through.

    Yong et al., "Gradient Centralization: A New Optimization Technique for Deep Neural Networks",
    2020.

    >>> tx = gtx.chain(gtx.centralize(), gtx.sgd(0.1, momentum=0.9))
    """

    elementwise = False

    def apply(self, g: Tensor, x: View) -> Step:
        return g - g.mean(tuple(range(1, g.ndim)), keepdim=True) if g.ndim > 1 else g, {}
