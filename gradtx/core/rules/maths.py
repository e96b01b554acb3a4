"""What rules share: reductions, and roots whose derivatives stay finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gradtx.core.tensors.primitives import primitive
from gradtx.core.torch_private import is_differentiated


def _guarded(power: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    zero = x == 0
    return power(x.masked_fill(zero, 1.0)).masked_fill(zero, 0.0)


@primitive("sqrt")
def _safe_sqrt(x: Tensor) -> Tensor:
    return _guarded(torch.sqrt, x) if is_differentiated(x) else x.sqrt()


@primitive("pow")
def _safe_pow(x: Tensor, exponent: float | Tensor) -> Tensor:
    if is_differentiated(x) or (isinstance(exponent, Tensor) and is_differentiated(exponent)):
        return _guarded(lambda base: base**exponent, x)
    return x**exponent


def safe_pow(x: Tensor, exponent: float | Tensor) -> Tensor:
    """`x ** exponent` for a positive exponent, with derivatives of 0 rather than inf at 0."""
    if isinstance(exponent, float) and exponent == 0.5:
        return _safe_sqrt(x)
    return _safe_pow(x, exponent)


def safe_sqrt(x: Tensor) -> Tensor:
    """`x.sqrt()`, with derivatives of 0 rather than inf at 0. The values are the same."""
    return _safe_sqrt(x)


def safe_div(a: Tensor, b: Tensor, otherwise: float = 0.0) -> Tensor:
    """`a / b`, or `otherwise` where `b` is 0, with finite derivatives."""
    zero = b == 0
    return torch.where(zero, otherwise, a / torch.where(zero, 1.0, b))


def finite_part(x: Tensor) -> Tensor:
    """A copy with 0 in place of each infinity. NaN stays."""
    return x.nan_to_num(math.nan, 0.0, 0.0)


def reduced(terms: Tensor, axes: Sequence[int], by_max: bool) -> Tensor:
    """The sums or maxima along some axes, which stay with length 1. No terms give 0."""
    if not axes:
        return terms
    axes = tuple(axes)
    return terms.amax(axes, True) if by_max and terms.numel() else terms.sum(axes, True)


class Sum:
    """Returned by `Rule.measure`: the sum of `values` over the group, or over each leaf.

    With `axis`, it runs over those axes of each leaf, and `apply` gets it as a tensor that keeps
    them with length 1. `values` must then broadcast to the leaf's shape. `blocks` lists the sizes
    of blocks of rows, each of which gets one total, repeated for all its rows.
    """

    #: Partial results combine by their maximum, not their sum.
    by_max = False
    axis: tuple[int, ...] | None = None
    blocks: tuple[int, ...] | None = None

    def __init__(
        self,
        values: Tensor,
        *,
        per_leaf: bool = False,
        axis: int | Iterable[int] | None = None,
        blocks: Iterable[int] | None = None,
    ) -> None:
        self.values, self.per_leaf = values, per_leaf
        if axis is not None:
            self.axis = (axis,) if isinstance(axis, int) else tuple(axis)
        if blocks is not None:
            self.blocks = tuple(blocks)

    @property
    def is_along_axes(self) -> bool:
        return self.axis is not None or self.blocks is not None

    def terms(self, pair_sums: Callable[[Tensor], Tensor] | None) -> Tensor:
        """What each element contributes.

        For a complex leaf, `pair_sums` gives both parts of each number the sum of the two.
        """
        return self.values

    def finish(self, total: Tensor) -> Tensor:
        """The statistic, from the combined terms."""
        return total


class Norm(Sum):
    """Returned by `Rule.measure`: the `p`-norm of `values` over whatever a `Sum` would take."""

    def __init__(
        self,
        values: Tensor,
        p: float = 2.0,
        *,
        per_leaf: bool = False,
        axis: int | Iterable[int] | None = None,
        blocks: Iterable[int] | None = None,
    ) -> None:
        super().__init__(values, per_leaf=per_leaf, axis=axis, blocks=blocks)
        self.p, self.by_max = p, p == math.inf

    def terms(self, pair_sums: Callable[[Tensor], Tensor] | None) -> Tensor:
        x = self.values
        if self.p == 2:
            return x * x
        size = x.abs() if pair_sums is None else safe_sqrt(pair_sums(x * x))
        terms = size if self.p == 1 or self.by_max else safe_pow(size, self.p)
        return terms if pair_sums is None or self.by_max else terms / 2

    def finish(self, total: Tensor) -> Tensor:
        return total if self.p == 1 or self.by_max else safe_pow(total, 1 / self.p)
