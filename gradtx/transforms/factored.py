"""Second moments kept along a leaf's axes, in far less memory than the leaf takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import (
    Along,
    Blocks,
    Hyper,
    Norm,
    Rule,
    Step,
    Sum,
    View,
    blocks_field,
    choice,
    hyper,
    real_leaves_only,
    required,
    whole,
)
from gradtx.transforms.adam import adam_direction
from gradtx.transforms.moments import Debiasing, averaged


class AlongAxes(Rule):
    """A rule that goes by a leaf's axes, to which a complex leaf would add one."""

    def accept(self, path: str, param: Tensor) -> None:
        if param.is_complex():
            raise real_leaves_only(type(self).__name__, path)


def _capped(squares: Tensor) -> Tensor:
    """Squares that have overflowed, as the largest float. An average of infinities would be NaN."""
    return squares.clamp(max=torch.finfo(squares.dtype).max)


class scale_by_adafactor(AlongAxes):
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

    def prepare(self, x: View) -> dict[str, Tensor]:
        return {"w": x.count**x.beta2_decay}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        axes = self._axes(g)
        if not axes:
            return {}
        squares = g * g
        return {
            "row_sums": Sum(squares, axis=axes[1]),
            "column_sums": Sum(squares, axis=axes[0]),
            "all_sum": Sum(squares, axis=axes),
            "old_sum": Sum(x.rows, axis=axes),
        }

    def _scaled(self, g: Tensor, x: View) -> Step:
        """`s`, and the next slots."""
        eps1, axes = x.eps[0], self._axes(g)
        if self.eps[0] is None:
            eps1 = torch.full_like(eps1, torch.finfo(g.dtype).eps)
        if axes:
            height, width = g.shape[axes[0]], g.shape[axes[1]]
            rows = x.rows.lerp(_capped(x.row_sums) / width, x.w)
            columns = x.columns.lerp(_capped(x.column_sums) / height, x.w)
            mean_of_rows = _capped(x.old_sum).lerp(_capped(x.all_sum), x.w) / (height * width)
            v = rows / mean_of_rows.maximum(eps1) * columns
            slots = {"rows": rows, "columns": columns}
        else:
            v = x.v.lerp(_capped(g * g), x.w)
            slots = {"v": v}
        return g * v.maximum(eps1 * eps1).rsqrt(), slots

    def measure_again(self, g: Tensor, x: View) -> dict[str, Norm]:
        scaled = Norm(self._scaled(g, x)[0], per_leaf=True)
        return {"scaled": scaled, "weights": Norm(x.param, per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        root = x.size.clamp(min=1).sqrt()
        size = (x.weights / root).maximum(x.eps[1]) / (x.lr * x.count.sqrt()).clamp(min=1.0)
        return {"factor": size / (x.scaled / root / x.d).clamp(min=1.0)}

    def apply(self, g: Tensor, x: View) -> Step:
        scaled, slots = self._scaled(g, x)
        return scaled * x.factor, slots


class scale_by_sm3(AlongAxes):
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

    def slots(self, param: Tensor) -> Mapping[str, float | Along]:
        if param.ndim < 2:
            return {"m": 0.0, "v": 0.0}
        return {"m": 0.0, **{f"axis{k}": Along(k) for k in range(param.ndim)}}

    def prepare(self, x: View) -> dict[str, Tensor]:
        return {"w2": torch.where(x.beta2 == 1, 1.0, 1 - x.beta2)}

    def _second_moment(self, g: Tensor, x: View) -> Tensor:
        bound = x.v if g.ndim < 2 else x.axis0
        for k in range(1, g.ndim):
            bound = bound.minimum(getattr(x, f"axis{k}"))
        return bound * x.beta2 + g * g * x.w2

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        if g.ndim < 2:
            return {}
        v, axes = self._second_moment(g, x), range(g.ndim)
        return {f"most{k}": Norm(v, math.inf, axis=[n for n in axes if n != k]) for k in axes}

    def apply(self, g: Tensor, x: View) -> Step:
        v = self._second_moment(g, x)
        padded = v + x.eps
        m = x.m.lerp(g * padded.masked_fill(padded == 0, 1.0).rsqrt(), 1 - x.momentum)
        if g.ndim < 2:
            return m, {"m": m, "v": v}
        return m, {"m": m, **{f"axis{k}": getattr(x, f"most{k}") for k in range(g.ndim)}}


class scale_by_adam_mini(AlongAxes, Debiasing):
    """Adam with one second moment for each block: `v = b2 v + (1 - b2) mean(g^2 over the block)`.

    A block is a row of a matrix, which is an output neuron or an embedding's token; one index of
    the first axis at higher ranks; and the whole of a vector. Queries and keys should have one for
    each head, by `heads={selector: a count or sizes}`. For a fused QKV, list the heads' sizes and
    then a 1 for each row of the values.
    Zhang et al., "Adam-mini: Use Fewer Learning Rates To Gain More", 2025.

    >>> rule = gtx.scale_by_adam_mini(heads={"*.q_proj.weight": 12, "*.k_proj.weight": 12})
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.999), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    _: KW_ONLY
    heads: Blocks = blocks_field(least_rank=2)

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        rows = param.shape[:1] if param.ndim > 1 else ()
        return {"m": 0.0, "v": param.new_zeros([*rows, *[1] * (param.ndim - len(rows))])}

    def measure(self, g: Tensor, x: View) -> dict[str, Sum]:
        if g.ndim < 2:
            return {"squares": Sum(g * g, axis=range(g.ndim))}
        others = range(1, g.ndim)
        sums = {"squares": Sum(g * g, axis=others, blocks=x.heads)}
        if x.heads is not None:  # Each head may have its own number of elements.
            sums["elements"] = Sum(torch.ones_like(x.v), axis=others, blocks=x.heads)
        return sums

    def apply(self, g: Tensor, x: View) -> Step:
        (b1, b2), size = x.betas, max(1, math.prod(g.shape[1:] or g.shape))
        mean = x.squares / (size if g.ndim < 2 or x.heads is None else x.elements)
        m, v = averaged(x.m, g, b1), averaged(x.v, mean, b2)
        c1, c2 = self.weights(x)
        return adam_direction(m, v, c1, c2, x.eps), {"m": m, "v": v}
