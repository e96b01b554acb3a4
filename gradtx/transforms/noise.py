"""Noise in the gradients, and the per-example clipping that makes it private."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    Hyper,
    Rule,
    SecretKey,
    Seed,
    Step,
    TreeRule,
    View,
    all_reduce,
    cleaned,
    flag,
    hyper,
    is_sharded,
    moved,
    replicas_field,
    required,
    safe_sqrt,
    secret_field,
    seed_field,
    unpickled_key,
    world_size,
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


def examples_in(grads: Flat) -> int:
    """How many examples some per-example gradients have."""
    return len(next(iter(grads.values()))) if grads else 0


def as_vector(leaves: Flat, device: torch.device) -> Tensor:
    """All the leaves as one float64 vector, in the order of their paths."""
    return torch.cat([moved(leaves[k], device, torch.float64).flatten() for k in sorted(leaves)])


def as_leaves(vector: Tensor, like: Flat) -> Flat:
    """The inverse of `as_vector`."""
    paths = sorted(like)
    parts = zip(paths, vector.split([like[path].numel() for path in paths]), strict=True)
    return {k: moved(part, like[k].device, like[k].dtype).view(like[k].shape) for k, part in parts}


def _squared_norms(grad: Tensor, device: torch.device) -> Tensor:
    """Each example's, in float64. Large elements are scaled down, lest their squares overflow."""
    rows = grad.reshape(len(grad), math.prod(grad.shape[1:]))
    if not rows.shape[1]:
        return moved(rows.sum(1), device, torch.float64)
    scale = torch.maximum(rows.amax(1), -rows.amin(1)).detach().clamp(min=1)
    squares = (rows / scale[:, None]).square().sum(1)
    return moved(squares, device, torch.float64) * moved(scale, device, torch.float64).square()


def _clean_batch_size(value: Any, where: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{where} must be a plain number above 0, or None; got {value!r}")
    return float(value)


class clip_per_example(TreeRule):
    """Clips each example's whole gradient to the norm `l2_norm_clip`, and takes the mean.

    It comes first in a chain, and its gradients have a leading axis of examples, as from
    `vmap(grad(...))`. An `Optimizer` takes them as `step(per_example_grads=...)`.
    Abadi et al., "Deep Learning with Differential Privacy", 2016.

    Args:
        expected_batch_size: For Poisson sampling: the sum is divided by this, and a batch may be
            empty. It counts the examples of a whole step, over all ranks and micro-batches.
        process_group: The ranks that each have a part of the batch. They take one step together.
        alone: Under `torch.distributed`, this rank trains a model of its own.

    >>> tx, p = gtx.clip_per_example(1.0), torch.zeros(2)
    >>> tx.update(torch.tensor([[3.0, 4.0], [0.0, 0.2]]), tx.init(p), p)[0]
    tensor([0.3000, 0.5000])
    """

    l2_norm_clip: Hyper = required(hyper())
    _: KW_ONLY
    expected_batch_size: float | None = cleaned(_clean_batch_size, None)
    process_group: Any = replicas_field()
    alone: bool = flag()

    role = "clip"
    per_example = True
    shares_work = True

    @property
    def missing_is_zero(self) -> bool:  # type: ignore[override]
        # Skipping a leaf would show that no example used it, or leave other ranks waiting.
        return self.private or self.process_group is not None

    def validate(self) -> None:
        if self.alone and self.process_group is not None:
            raise ValueError(f"{type(self).__name__}: give process_group or alone=True, not both")

    def accept(self, path: str, param: Tensor) -> None:
        if is_sharded(param) or param.is_complex():
            raise ValueError(
                f"{type(self).__name__} cannot serve {path!r}, a sharded or complex leaf"
            )

    def clipped_sum(self, grads: Flat, params: Flat, clip: Tensor) -> Tensor:
        """The sum of this rank's clipped examples, as a vector of all of `params`."""
        sums = {path: torch.zeros_like(p) for path, p in params.items() if path not in grads}
        if not grads:
            return as_vector(sums, clip.device)
        squares = torch.stack([_squared_norms(g, clip.device) for g in grads.values()]).sum(0)
        shares = shrink_to(clip, safe_sqrt(squares))
        if self.private:  # No noise hides a NaN, so an example that has one counts as zeros.
            shares = torch.where(squares.isfinite(), shares, 0.0)
        for path, g in grads.items():
            finite = g.nan_to_num(0.0, 0.0, 0.0) if self.private else g
            sums[path] = torch.tensordot(moved(shares, g.device, g.dtype), finite, 1)
        return as_vector(sums, clip.device)

    def over_ranks(
        self, total: Tensor, examples: int, may_be_empty: bool = False
    ) -> tuple[Tensor, int]:
        """The sum and the number of examples of all ranks, from this one's."""
        name = type(self).__name__
        if self.process_group is not None:
            both = torch.cat([total, total.new_full((1,), examples)])
            both = all_reduce(both, self.process_group, by_max=False)
            total, examples = both[:-1], int(both[-1])
        elif not self.alone and world_size() > 1:
            raise RuntimeError(
                f"{name} runs on one of several ranks, and DDP does not combine per-example "
                "gradients; pass process_group=torch.distributed.group.WORLD to take one step "
                "together, or alone=True if this rank trains a model of its own"
            )
        if not (examples or may_be_empty or self.expected_batch_size):
            raise ValueError(
                f"{name} got no examples. If batches may be empty, as under Poisson sampling, pass "
                "expected_batch_size=. An Optimizer takes the gradients as "
                "step(per_example_grads=...)"
            )
        return total, examples

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        return self.mean(self.clipped_sum(grads, params, x.l2_norm_clip), grads, params), {}

    def mean(self, total: Tensor, grads: Flat, params: Flat) -> Flat:
        """Each leaf's update, from this rank's sum over the examples in `grads`."""
        total, examples = self.over_ranks(total, examples_in(grads))
        return as_leaves(total / (self.expected_batch_size or examples), params)


class differentially_private_aggregate(clip_per_example):
    """`clip_per_example`, plus noise of deviation `l2_norm_clip * noise_multiplier` on the sum.

    Every trained leaf gets noise at every step, and an example that is not finite counts as zeros.
    The noise comes from ChaCha20, under a key that no state or checkpoint holds.
    Abadi et al., "Deep Learning with Differential Privacy", 2016.

    Args:
        seed: By default the key comes from the operating system. A seed, of up to 128 bits, makes
            the noise repeatable. Whoever knows or guesses it can remove the noise, and runs that
            share it share their noise.

    >>> tx = gtx.chain(gtx.differentially_private_aggregate(1.0, 1.1), gtx.sgd(0.1))
    """

    noise_multiplier: Hyper = required(hyper())
    seed: Seed | SecretKey | None = secret_field()

    private = True
    lasting = ("draws",)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, seed=unpickled_key(state["seed"]))

    def upgraded(self, held: dict[str, Any]) -> dict[str, Any]:
        return {k: entry for k, entry in held.items() if k != "seed"} if "seed" in held else held

    def start(self, params: Flat) -> Flat:
        assert isinstance(self.seed, SecretKey)
        like = next(iter(params.values()), torch.empty(0, device="cpu"))
        return {"draws": like.new_full((), self.seed.first_nonce(), dtype=torch.int64)}

    def with_noise(self, total: Tensor, deviation: Tensor, draws: Tensor, *, pure: bool) -> Tensor:
        """A rank's sum with the step's noise, which only the first rank of a group adds."""
        assert isinstance(self.seed, SecretKey)
        if self.process_group is not None and self.process_group.rank() > 0:
            return total
        noise = self.seed.normal(moved(draws, total.device), len(total), pure=pure)
        return total + deviation * noise

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        total = self.clipped_sum(grads, params, x.l2_norm_clip)
        deviation = x.l2_norm_clip * x.noise_multiplier
        total = self.with_noise(total, deviation, state["draws"], pure=x.pure)
        return self.mean(total, grads, params), {"draws": state["draws"] + 1}
