"""Preconditioners with one matrix for each axis of a leaf."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradtx.kit import Hyper, Step, View, hyper, moved, replicas_field, whole
from gradtx.transforms.adam import adam_direction, adam_step
from gradtx.transforms.low_rank import decomposed, when
from gradtx.transforms.moments import Debiasing, as_divisor, averaged_square


def _unfolded(tensor: Tensor, axis: int) -> Tensor:
    """A matrix with one row for each index of `axis`."""
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _along(matrix: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """`matrix` times each of the tensor's fibres along `axis`."""
    return (tensor.movedim(axis, -1) @ matrix.T).movedim(-1, axis)


def _completed(columns: Tensor) -> Tensor:
    """Orthonormal columns as a basis, by the reflection that takes the first axes to their span."""
    size, rank = columns.shape
    u, cosines, vh = torch.linalg.svd(columns[:rank])
    normals = columns @ vh.T + pad(u, (0, 0, 0, size - rank))
    axes = torch.eye(size, dtype=columns.dtype, device=columns.device)[:, rank:]
    return torch.cat([columns, axes - normals / (1 + cosines) @ normals[rank:].T], 1)


class _Tiling:
    """Cuts a leaf into equal blocks, padded with zeros, which change no other element's update."""

    def __init__(self, shape: Sequence[int], most: int | None) -> None:
        self._shape = list(shape) or [1]
        self.sizes = [n if most is None else min(n, most) for n in self._shape]
        self._counts = [
            -(-n // max(1, size)) for n, size in zip(self._shape, self.sizes, strict=True)
        ]
        self.count = math.prod(self._counts)

    def cut(self, leaf: Tensor) -> Tensor:
        """The blocks, along a new first axis."""
        if self.count == 1:
            return leaf.reshape(1, *self._shape)
        axes, rank = list(zip(self._shape, self._counts, self.sizes, strict=True)), len(self.sizes)
        padding = [side for n, count, size in reversed(axes) for side in (0, count * size - n)]
        grid = pad(leaf, padding).reshape([k for _, count, size in axes for k in (count, size)])
        order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)]
        return grid.permute(order).reshape(self.count, *self.sizes)

    def joined(self, blocks: Tensor) -> Tensor:
        """The inverse of `cut`, but that a scalar is a vector of one."""
        rank, pairs = len(self.sizes), zip(self._counts, self.sizes, strict=True)
        order = [k for axis in range(rank) for k in (axis, rank + axis)]
        grid = blocks.reshape(*self._counts, *self.sizes).permute(order)
        return grid.reshape([count * size for count, size in pairs])[
            tuple([slice(n) for n in self._shape])
        ]


class scale_by_shampoo(Debiasing):
    """Shampoo, for a leaf of any rank `k`. `G_i` is the gradient with a row for each index `i`.

        H_i = H_i + G_i G_i^T      (with beta2 < 1, an average of those, corrected as Adam's is)
        u = g, multiplied along each axis i by (eps I + H_i)^(-1 / 2k)

    The roots are renewed at a leaf's first step and then every `precondition_every`. An old root
    scales directions that it has not seen by `eps^(-1 / 2k)`, so raise `eps` with the interval, or
    use `graft`. With `block_size`, each longer axis is cut at its multiples, and every block is
    treated as a leaf. An axis of length 1, or still longer than `max_precond_dim`, keeps only the
    diagonal of `H_i`, whose root is always fresh. A scalar is a vector of one. Derivatives through
    matrix roots are refused. Under DDP, the replicas in `process_group` share the work.
    Gupta et al., "Shampoo: Preconditioned Stochastic Tensor Optimization", 2018; Shi et al., "A
    Distributed Data-Parallel PyTorch Implementation of the Distributed Shampoo Optimizer", 2023.

    Unlike the Distributed Shampoo library, it merges no small axes and has no warm-up before its
    first root, and `shampoo` adds the decay after the momentum.

    >>> tx = gtx.chain(gtx.scale_by_shampoo(precondition_every=20), gtx.scale_by_lr(0.1))
    """

    eps: Hyper = hyper(1e-4, "(0, inf)", group=True)
    _: KW_ONLY
    precondition_every: int = whole(1)
    max_precond_dim: int = whole(1024, least=0)
    block_size: int | None = whole(None)
    beta2: Hyper = hyper(1.0, "[0, 1]")
    process_group: Any = replicas_field()

    elementwise = False
    shares_work = True
    branches_on = ("due",)

    def validate(self) -> None:
        if self.block_size is not None and self.block_size > self.max_precond_dim:
            raise ValueError(
                f"scale_by_shampoo: blocks of {self.block_size} would keep only their diagonals; "
                f"raise max_precond_dim, which is {self.max_precond_dim}, to match"
            )

    def _is_full(self, size: int) -> bool:
        return 1 < size <= self.max_precond_dim

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        tiling, slots = _Tiling(param.shape, self.block_size), {}
        blocks = [tiling.count] if tiling.count > 1 else []
        for axis, n in enumerate(tiling.sizes):
            if self._is_full(n):
                slots[f"gram{axis}"] = slots[f"root{axis}"] = param.new_zeros(*blocks, n, n)
            else:
                slots[f"diagonal{axis}"] = param.new_zeros(*blocks, n)
        return slots

    def keeps_exact(self, slot: str) -> bool:
        # The smallest eigenvalues, which have the largest roots, are lost in any rounding.
        return not slot.startswith("diagonal")

    def debiased(self) -> Sequence[str]:
        return ("beta2",)

    def derive(self, x: View) -> dict[str, Tensor]:
        sums = x.beta2 == 1
        return {
            **super().derive(x),
            "due": (x.count - 1) % self.precondition_every == 0,
            "w": torch.where(sums, 1.0, 1 - x.beta2),
            "correction": 1 / torch.where(sums, 1.0, self.next_weight(x, "beta2")),
        }

    def apply(self, g: Tensor, x: View) -> Step:
        if not g.numel():
            return g, {}
        tiling = _Tiling(g.shape, self.block_size)
        update = blocks = tiling.cut(g)
        power, slots = -0.5 / len(tiling.sizes), {}
        for axis, n in enumerate(tiling.sizes):
            rows, moved_up = blocks.movedim(axis + 1, 1), update.movedim(axis + 1, 1)
            rows, fibres = rows.reshape(tiling.count, n, -1), moved_up.reshape(tiling.count, n, -1)
            full = self._is_full(n)
            name, new = (
                (f"gram{axis}", rows @ rows.mT)
                if full
                else (f"diagonal{axis}", (rows * rows).sum(2))
            )
            old = getattr(x, name)
            slots[name] = old * x.beta2 + new.reshape(old.shape) * x.w
            if full:
                root = self._root(slots[name], getattr(x, f"root{axis}"), power, x)
                fibres, slots[f"root{axis}"] = root @ fibres, root
            else:
                fibres = fibres * (slots[name] * x.correction + x.eps).unsqueeze(-1) ** power
            update = fibres.reshape(moved_up.shape).movedim(1, axis + 1)
        return tiling.joined(update).reshape(g.shape).contiguous(), slots

    def _root(self, gram: Tensor, old: Tensor, power: float, x: View) -> Tensor:
        def root(matrix: Tensor) -> Tensor:
            values, vectors = torch.linalg.eigh(matrix)
            # Rounding can take an eigenvalue below 0, and would lose an eps added to the matrix.
            roots = (values.clamp(min=0.0) + moved(x.eps, values.device)) ** power
            return vectors * roots.unsqueeze(-2) @ vectors.mT

        return when(x.due, lambda: decomposed(self, gram * x.correction, root), lambda: old)


class scale_by_soap(Debiasing):
    """Adam in the eigenbasis of Shampoo's matrices. For a matrix, with `g' = Q_0^T g Q_1`:

        m = b1 m + (1 - b1) g,  v = b2 v + (1 - b2) g'^2
        u = Q_0 (m^' / (sqrt(v^) + eps)) Q_1^T      (^ is Adam's bias correction)
        H_0 = b2 H_0 + (1 - b2) g g^T,  H_1 = b2 H_1 + (1 - b2) g^T g
        Q_i = the Q of qr(H_i Q_i)                  (every precondition_every steps)

    A leaf's first gradient only starts `H_i`, and `Q_i` as its eigenvectors; that update is 0. In
    its own basis a gradient is diagonal, and Adam would blow up the rounding errors around it.
    That still happens if the second gradient repeats the first, as on a full batch: the run then
    depends on how the machine rounds, unless `eps` is well above those errors. So it does if
    the first gradients have a lower rank than their shape allows, as on a few examples.

    Higher ranks have a `Q_i` for each axis. An axis longer than `max_precond_dim` is not rotated,
    and scalars and vectors get plain Adam. A derivative through `Q_i` is refused. Under DDP,
    the replicas in `process_group` share the work.
    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

    >>> tx = gtx.chain(gtx.scale_by_soap(), gtx.scale_by_lr(3e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.95, 0.95), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    _: KW_ONLY
    precondition_every: int = whole(10)
    max_precond_dim: int = whole(10000, least=0)
    process_group: Any = replicas_field()

    elementwise = False
    shares_work = True
    branches_on = ("due", "first")

    def _axes(self, leaf: Tensor) -> list[int]:
        if leaf.ndim < 2 or not leaf.numel():
            return []
        return [axis for axis, n in enumerate(leaf.shape) if 1 < n <= self.max_precond_dim]

    def slots(self, param: Tensor) -> Mapping[str, float | Tensor]:
        slots: dict[str, float | Tensor] = {"m": 0.0, "v": 0.0}
        for axis in self._axes(param):
            n = param.shape[axis]
            # A basis of zeros leaves v and the update at 0 on the first step.
            slots[f"gram{axis}"] = slots[f"basis{axis}"] = param.new_zeros(n, n)
        return slots

    def keeps_exact(self, slot: str) -> bool:
        # Where the turned gradients are near 0, so is v, and errors in m would be blown up.
        return slot != "v"

    def constants(self, path: str, param: Tensor) -> Mapping[str, float]:
        return {"skipped": 1.0 if self._axes(param) else 0.0}

    def values_seen(self, x: View) -> Tensor:
        return x.count - x.skipped

    def derive(self, x: View) -> dict[str, Tensor]:
        due = (x.count - 1) % self.precondition_every == 0
        return {**super().derive(x), "first": x.count == 1, "due": due}

    def apply(self, g: Tensor, x: View) -> Step:
        bases = {axis: getattr(x, f"basis{axis}") for axis in self._axes(g)}
        if not bases:
            return adam_step(self, g, x)
        (b1, b2), moves = x.betas, x.count > 1
        m = x.m.lerp(g, (1 - b1) * moves)
        turned_g, turned_m = g, m
        for axis, basis in bases.items():
            turned_g, turned_m = _along(basis.T, turned_g, axis), _along(basis.T, turned_m, axis)
        v = averaged_square(x.v, turned_g.contiguous(), b2)
        # At the first step, where m is 0, any v does that keeps 0 / 0 away.
        c1, c2 = [as_divisor(weight) for weight in self.weights(x)]
        update = adam_direction(turned_m, v + ~moves, c1, c2, x.eps)
        slots = {"m": m, "v": v}
        for axis, basis in bases.items():
            update, rows = _along(basis, update, axis), _unfolded(g, axis)
            gram = slots[f"gram{axis}"] = getattr(x, f"gram{axis}").lerp(rows @ rows.T, 1 - b2)
            slots[f"basis{axis}"] = self._basis(gram, basis, rows.shape[1], x)
        return update.contiguous(), slots

    def _basis(self, gram: Tensor, old: Tensor, rank: int, x: View) -> Tensor:
        """Each gradient adds `rank` at most to that of `gram`. Rounding must not pick the rest."""
        size = gram.shape[0]

        def eigenvectors(matrix: Tensor) -> Tensor:
            # Largest first, the order that the power iteration keeps.
            vectors = torch.linalg.eigh(matrix).eigenvectors.flip(-1)
            return _completed(vectors[:, :rank]) if rank < size else vectors

        def start() -> Tensor:
            return decomposed(self, gram, eigenvectors)

        def iterate() -> Tensor:
            seen = torch.arange(size, device=gram.device) < x.count * rank
            return decomposed(
                self, torch.where(seen, gram @ old, old), lambda a: torch.linalg.qr(a).Q
            )

        return when(x.due, lambda: when(x.first, start, iterate), lambda: old)
