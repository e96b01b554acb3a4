"""Second moments kept along a leaf's axes, in far less memory than the leaf takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import Hyper, Rule, Step, View, choice, hyper, required, safe_sqrt, whole


def _rms(values: Tensor) -> Tensor:
    return safe_sqrt((values * values).mean())


class scale_by_adafactor(Rule):
    """The step of `torch.optim.Adafactor`, divided by `lr`.

        w = t^beta2_decay
        r = (1 - w) r + w mean(g^2 over each row),  c likewise over each column
        v = r c / max(mean(r), eps1)                (a leaf of rank 0 or 1 averages g^2 itself)
        s = g / max(sqrt(v), eps1)
        u = s / max(1, rms(s) / d) * max(eps2, rms(param)) * min(1, 1 / (lr sqrt(t)))

    `lr` only caps the step at `1 / sqrt(t)`; give `scale_by_lr` the same one. An `eps1` of `None`
    is the precision of the arithmetic: float64's for a float64 leaf, else float32's.

    Rows and columns are the last two axes, which in a convolution are the kernel's. For Optax's
    choice pass `factored_axes="largest"` and `min_dim_size_to_factor=128`.
    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.

    >>> tx = gtx.chain(gtx.scale_by_adafactor(1e-2), gtx.scale_by_lr(1e-2))
    """

    lr: Hyper = required(hyper(group=True))
    beta2_decay: Hyper = hyper(-0.8, "(-inf, 0]", group=True)
    eps: tuple[Hyper | None, Hyper] = hyper((None, 1e-3), size=2, none=-1.0)
    d: Hyper = hyper(1.0, "[1, inf)", group=True)
    _: KW_ONLY
    factored_axes: str = choice("last", "largest")
    min_dim_size_to_factor: int = whole(1)

    elementwise = False
    counts = True

    def validate(self) -> None:
        if self.eps[1] is None:
            raise TypeError("scale_by_adafactor: eps[1] must be a number; only eps[0] may be None")

    def _axes(self, leaf: Tensor) -> list[int]:
        """The axis that numbers the rows and the one that numbers the columns, or neither."""
        axes = list(range(leaf.ndim))
        if self.factored_axes == "largest":
            axes = sorted(axes, key=lambda axis: leaf.shape[axis])
        large = [axis for axis in axes[-2:] if leaf.shape[axis] >= self.min_dim_size_to_factor]
        return sorted(large) if len(large) == 2 else []

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        axes = self._axes(param)
        if not axes:
            return {"v": 0.0}
        return {
            name: param.new_zeros([1 if axis == gone else n for axis, n in enumerate(param.shape)])
            for name, gone in (("rows", axes[1]), ("columns", axes[0]))
        }

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"w": x.count**x.beta2_decay, "cap": 1 / (x.lr * x.count.sqrt()).clamp(min=1.0)}

    def apply(self, g: Tensor, x: View) -> Step:
        if not g.numel():
            return g, {}
        eps1, eps2 = x.eps
        if self.eps[0] is None:
            eps1 = torch.full_like(eps1, torch.finfo(g.dtype).eps)
        squares, axes = g * g, self._axes(g)
        if axes:
            rows = x.rows.lerp(squares.mean(axes[1], keepdim=True), x.w)
            columns = x.columns.lerp(squares.mean(axes[0], keepdim=True), x.w)
            v = rows / rows.mean(axes[0], keepdim=True).maximum(eps1) * columns
            slots = {"rows": rows, "columns": columns}
        else:
            v = x.v.lerp(squares, x.w)
            slots = {"v": v}
        scaled = g * v.maximum(eps1 * eps1).rsqrt()
        size = _rms(x.param).maximum(eps2) * x.cap
        return scaled * (size / (_rms(scaled) / x.d).clamp(min=1.0)), slots


class scale_by_sm3(Rule):
    """SM3-II: AdaGrad whose sums are bounded by one vector for each axis, then momentum.

        v = min(a_0[i], a_1[j], ...) + g^2      (with beta2 < 1: beta2 min(...) + (1 - beta2) g^2)
        a_k = the largest v along all axes but k
        u = m = momentum m + (1 - momentum) g / sqrt(v + eps)

    Anil et al., "Memory-Efficient Adaptive Optimization", 2019.

    >>> tx = gtx.chain(gtx.scale_by_sm3(), gtx.scale_by_lr(0.1))
    """

    momentum: Hyper = hyper(0.9, "[0, 1)", group=True)
    beta2: Hyper = hyper(1.0, "[0, 1]")
    eps: Hyper = hyper(1e-8, group=True)

    elementwise = False

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        if param.ndim < 2:
            return {"m": 0.0, "v": 0.0}
        return {"m": 0.0, **{f"axis{k}": param.new_zeros(n) for k, n in enumerate(param.shape)}}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"w1": 1 - x.momentum, "w2": torch.where(x.beta2 == 1, 1.0, 1 - x.beta2)}

    def apply(self, g: Tensor, x: View) -> Step:
        if not g.numel():
            return g, {}
        if g.ndim < 2:
            v = x.v * x.beta2 + g * g * x.w2
            slots = {"v": v}
        else:
            axes, bound = range(g.ndim), x.axis0
            for k in axes[1:]:
                bound = bound.unsqueeze(-1).minimum(getattr(x, f"axis{k}"))
            v = bound * x.beta2 + g * g * x.w2
            slots = {f"axis{k}": v.amax([other for other in axes if other != k]) for k in axes}
        padded = v + x.eps
        m = x.m.lerp(g * padded.masked_fill(padded == 0, 1.0).rsqrt(), x.w1)
        return m, {"m": m, **slots}
