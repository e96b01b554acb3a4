"""Preconditioners with one matrix for each axis of a leaf."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import Hyper, Rule, Step, View, hyper, moved, whole
from gradtx.transforms.adam import adam_direction, adam_step
from gradtx.transforms.low_rank import decomposed, when


def _unfolded(tensor: Tensor, axis: int) -> Tensor:
    """A matrix with one row for each index of `axis`."""
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _along(matrix: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """`matrix` times each of the tensor's fibres along `axis`."""
    return (tensor.movedim(axis, -1) @ matrix.T).movedim(-1, axis)


class scale_by_shampoo(Rule):
    """Shampoo, for a leaf of any rank `k`. `G_i` is the gradient with a row for each index `i`.

        H_i = H_i + G_i G_i^T
        u = g, multiplied along each axis i by (eps I + H_i)^(-1 / 2k)

    The roots are renewed at a leaf's first step and then every `precondition_every`. An old root
    scales directions that it has not seen by `eps^(-1 / 2k)`, so raise `eps` with the interval.
    An axis of length 1, or longer than `max_precond_dim`, keeps only the diagonal of `H_i`, whose
    root is always fresh. A scalar is a vector of one. Derivatives through matrix roots are refused.
    Gupta et al., "Shampoo: Preconditioned Stochastic Tensor Optimization", 2018.

    >>> tx = gtx.chain(gtx.scale_by_shampoo(precondition_every=20), gtx.scale_by_lr(0.1))
    """

    eps: Hyper = hyper(1e-4, "(0, inf)", group=True)
    _: KW_ONLY
    precondition_every: int = whole(1)
    max_precond_dim: int = whole(1024, least=0)

    elementwise = False
    counts = True
    branches_on = ("due",)

    def _is_full(self, size: int) -> bool:
        return 1 < size <= self.max_precond_dim

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        slots = {}
        for axis, n in enumerate(param.shape if param.ndim else (1,)):
            if self._is_full(n):
                slots[f"gram{axis}"] = slots[f"root{axis}"] = param.new_zeros(n, n)
            else:
                slots[f"diagonal{axis}"] = param.new_zeros(n)
        return slots

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"due": (x.count - 1) % self.precondition_every == 0}

    def apply(self, g: Tensor, x: View) -> Step:
        if not g.numel():
            return g, {}
        update = tensor = g if g.ndim else g.unsqueeze(0)
        power, slots = -0.5 / tensor.ndim, {}
        for axis, n in enumerate(tensor.shape):
            rows = _unfolded(tensor, axis)
            if self._is_full(n):
                gram = slots[f"gram{axis}"] = getattr(x, f"gram{axis}") + rows @ rows.T
                root = slots[f"root{axis}"] = self._root(gram, getattr(x, f"root{axis}"), power, x)
                update = _along(root, update, axis)
            else:
                name = f"diagonal{axis}"
                slots[name] = getattr(x, name) + (rows * rows).sum(1)
                factors = (slots[name] + x.eps) ** power
                update = (update.movedim(axis, -1) * factors).movedim(-1, axis)
        return update.reshape(g.shape).contiguous(), slots

    def _root(self, gram: Tensor, old: Tensor, power: float, x: View) -> Tensor:
        def root(matrix: Tensor) -> Tensor:
            values, vectors = torch.linalg.eigh(matrix)
            # Rounding can take an eigenvalue below 0, and would lose an eps added to the matrix.
            return (
                vectors * (values.clamp(min=0.0) + moved(x.eps, values.device)) ** power @ vectors.T
            )

        return when(x.due, lambda: decomposed(self, gram, root), lambda: old)


class scale_by_soap(Rule):
    """Adam in the eigenbasis of Shampoo's matrices. For a matrix, with `g' = Q_0^T g Q_1`:

        m = b1 m + (1 - b1) g,  v = b2 v + (1 - b2) g'^2
        u = Q_0 (m^' / (sqrt(v^) + eps)) Q_1^T      (^ is Adam's bias correction)
        H_0 = b2 H_0 + (1 - b2) g g^T,  H_1 = b2 H_1 + (1 - b2) g^T g
        Q_i = the Q of qr(H_i Q_i)                  (every precondition_every steps)

    A leaf's first gradient only starts `H_i`, and `Q_i` as its eigenvectors; that update is 0. In
    its own basis a gradient is diagonal, and Adam would blow up the rounding errors around it.
    That still happens if the second gradient repeats the first, as on a full batch: the run then
    depends on how the machine rounds, unless `eps` is well above those errors.

    Higher ranks have a `Q_i` for each axis. An axis longer than `max_precond_dim` is not rotated,
    and scalars and vectors get plain Adam. A derivative through `Q_i` is refused.
    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

    >>> tx = gtx.chain(gtx.scale_by_soap(), gtx.scale_by_lr(3e-3))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.95, 0.95), "[0, 1)", size=2, group=True)
    eps: Hyper = hyper(1e-8, group=True)
    _: KW_ONLY
    precondition_every: int = whole(10)
    max_precond_dim: int = whole(10000, least=0)

    elementwise = False
    counts = True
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

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"first": x.count == 1, "due": (x.count - 1) % self.precondition_every == 0}

    def apply(self, g: Tensor, x: View) -> Step:
        bases = {axis: getattr(x, f"basis{axis}") for axis in self._axes(g)}
        if not bases:
            return adam_step(g, x)
        (b1, b2), moves = x.betas, x.count > 1
        m = x.m.lerp(g, (1 - b1) * moves)
        turned_g, turned_m = g, m
        for axis, basis in bases.items():
            turned_g, turned_m = _along(basis.T, turned_g, axis), _along(basis.T, turned_m, axis)
        v = x.v.lerp(turned_g.square().contiguous(), 1 - b2)
        # At the first step, where m is 0, any v does that keeps 0 / 0 away.
        update = adam_direction(turned_m, v + ~moves, (x.count - 1).clamp(min=1.0), x)
        slots = {"m": m, "v": v}
        for axis, basis in bases.items():
            update, rows = _along(basis, update, axis), _unfolded(g, axis)
            gram = slots[f"gram{axis}"] = getattr(x, f"gram{axis}").lerp(rows @ rows.T, 1 - b2)
            slots[f"basis{axis}"] = self._basis(gram, basis, x)
        return update.contiguous(), slots

    def _basis(self, gram: Tensor, old: Tensor, x: View) -> Tensor:
        def start() -> Tensor:
            # Largest first, the order that the power iteration keeps.
            return decomposed(self, gram, lambda a: torch.linalg.eigh(a).eigenvectors.flip(-1))

        def iterate() -> Tensor:
            return decomposed(self, gram @ old, lambda a: torch.linalg.qr(a).Q)

        return when(x.due, lambda: when(x.first, start, iterate), lambda: old)
