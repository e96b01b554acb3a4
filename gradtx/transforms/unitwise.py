"""Stages that treat each output unit alone: one index of the first axis of (out, in, ...)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import Hyper, Norm, Step, Sum, View, cleaned, hyper, required
from gradtx.transforms.factored import AlongAxes


def _clean_axis(value: Any, where: str) -> Any:
    if value is None:
        return None
    axes = tuple(value) if isinstance(value, Sequence) else (value,)
    if not axes or not all(type(axis) is int for axis in axes):
        raise TypeError(f"{where} must be None, an int or some ints; got {value!r}")
    return axes


class adaptive_grad_clip(AlongAxes):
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

    role = "clip"

    def accept(self, path: str, param: Tensor) -> None:
        super().accept(path, param)
        axes: Any = self.axis or ()
        n = param.ndim
        if len({axis % n for axis in axes if -n <= axis < n}) != len(axes):
            raise ValueError(
                f"adaptive_grad_clip: axis={axes} does not name distinct axes of {path!r}, of "
                f"shape {tuple(param.shape)}; change it, or leave that leaf out with masked()"
            )

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        single = len([n for n in g.shape if n != 1]) < 2
        axis = self.axis or range(0 if single else 1, g.ndim)
        return {"update_norm": Norm(g, axis=axis), "weight_norm": Norm(x.param, axis=axis)}

    def apply(self, g: Tensor, x: View) -> Step:
        size, limit = x.update_norm, x.weight_norm.maximum(x.eps) * x.clipping
        kept = size < limit
        # The inner where keeps an infinite or huge limit out of the derivatives.
        ratio = torch.where(kept, 0.0, limit) / size.clamp(min=1e-6)
        return g * torch.where(kept, 1.0, ratio), {}


class centralize(AlongAxes):
    """Subtracts from each unit's gradient its mean. Scalars and vectors pass through.

    Yong et al., "Gradient Centralization: A New Optimization Technique for Deep Neural Networks",
    2020.

    >>> tx = gtx.chain(gtx.centralize(), gtx.sgd(0.1, momentum=0.9))
    """

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 1.0

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        return {"sums": Sum(g, axis=range(1, g.ndim))} if g.ndim > 1 else {}

    def apply(self, g: Tensor, x: View) -> Step:
        return g - x.sums / max(1, math.prod(g.shape[1:])) if g.ndim > 1 else g, {}
