"""Noise in the gradients, and the per-example clipping that makes it private."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    Hyper,
    Noise,
    Rule,
    Seed,
    Step,
    TreeRule,
    View,
    hyper,
    is_sharded,
    moved,
    required,
    safe_sqrt,
    seed_field,
    seed_now,
)
from gradtx.transforms.clipping import shrink_to


class add_noise(Rule):
    """Adds Gaussian noise of variance `eta / t^gamma`, drawn from a seed that the state holds.

    Neelakantan et al., "Adding Gradient Noise Improves Learning for Very Deep Networks", 2015.

    >>> tx = gtx.chain(gtx.add_noise(0.01, 0.55, seed=1), gtx.sgd(0.1))
    """

    eta: Hyper = required(hyper())
    gamma: Hyper = required(hyper())
    seed: Seed = seed_field()

    counts = True
    draws = 1

    def apply(self, g: Tensor, x: View) -> Step:
        return g + safe_sqrt(x.eta / x.count**x.gamma) * x.normal(), {}


class clip_per_example(TreeRule):
    """Clips each example's whole gradient to the norm `l2_norm_clip`, and takes the mean.

    It comes first in a chain, and its gradients have a leading axis of examples, as from
    `vmap(grad(...))`. An `Optimizer` takes them as `step(per_example_grads=...)`.
    Abadi et al., "Deep Learning with Differential Privacy", 2016.

    >>> tx, p = gtx.clip_per_example(1.0), torch.zeros(2)
    >>> tx.update(torch.tensor([[3.0, 4.0], [0.0, 0.2]]), tx.init(p), p)[0]
    tensor([0.3000, 0.5000])
    """

    l2_norm_clip: Hyper = required(hyper())

    role = "clip"
    per_example = True

    def accept(self, path: str, param: Tensor) -> None:
        if is_sharded(param) or param.is_complex():
            raise ValueError(
                f"{type(self).__name__} cannot serve {path!r}, a sharded or complex leaf"
            )

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        squares = [g.square().reshape(len(g), params[k].numel()).sum(1) for k, g in grads.items()]
        limit = x.l2_norm_clip
        squares = [moved(square, limit.device, torch.float64) for square in squares]
        norms = safe_sqrt(torch.stack(squares).sum(0))
        shares = shrink_to(limit, norms) / len(norms)
        means = {
            k: torch.tensordot(moved(shares, g.device, g.dtype), g, 1) for k, g in grads.items()
        }
        return means, {}


class differentially_private_aggregate(clip_per_example):
    """`clip_per_example`, plus noise of deviation `l2_norm_clip * noise_multiplier` on the sum.

    The noise comes from a seed in the state, by a hash that is not cryptographic. Whoever knows
    the seed can remove it, so give each run and client a secret one.
    Abadi et al., "Deep Learning with Differential Privacy", 2016.

    >>> tx = gtx.chain(gtx.differentially_private_aggregate(1.0, 1.1, seed=7), gtx.sgd(0.1))
    """

    noise_multiplier: Hyper = required(hyper())
    seed: Seed = seed_field(secret=True)

    def start(self, params: Flat) -> Flat:
        like = next(iter(params.values()), torch.empty(0, dtype=torch.int64, device="cpu"))
        zero = like.new_zeros((), dtype=torch.int64)
        seed = moved(self.seed, zero.device) if isinstance(self.seed, Tensor) else self.seed
        return {"seed": zero + seed, "draws": zero}

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        means = super().update_tree(grads, state, params, x)[0]
        seed = seed_now(self.seed, state["seed"])
        for path, mean in means.items():
            deviation = x.l2_norm_clip * x.noise_multiplier / len(grads[path])
            drawn = Noise(seed, state["draws"], path, mean).normal()
            means[path] = mean + drawn * moved(deviation, mean.device, mean.dtype)
        return means, {"draws": state["draws"] + 1}
