"""Noise in the gradients, and the per-example clipping that makes it private."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.api.custom import Flat, TreeRule
from gradtx.api.rule import Rule
from gradtx.core.device import moved
from gradtx.core.form import is_sharded
from gradtx.core.hyper import Hyper, hyper, whole
from gradtx.core.maths import safe_sqrt
from gradtx.core.noise import key_for, normal, positions, salt_of
from gradtx.core.rule import Step
from gradtx.transforms.clipping import shrink_to


class add_noise(Rule):
    """Adds Gaussian noise of variance `eta / t^gamma`, drawn from a seed that the state holds.

    Neelakantan et al., "Adding Gradient Noise Improves Learning for Very Deep Networks", 2015.

    >>> tx = gtx.chain(gtx.add_noise(0.01, 0.55, seed=1), gtx.sgd(0.1))
    """

    eta: Hyper = hyper()
    gamma: Hyper = hyper()
    seed: int = whole(0, least=0)

    counts = True
    _positional = True

    def shared(self) -> Mapping[str, int]:
        return {"seed": self.seed}

    def derive(self, x: Any) -> dict[str, Tensor]:
        keys = {f"key{n}": key_for(x.seed, x.count, x.salt, n) for n in (0, 1)}
        return {**keys, "deviation": safe_sqrt(x.eta / x.count**x.gamma)}

    def apply(self, g: Tensor, x: Any) -> Step:
        return g + normal((x.key0, x.key1), x.position, g.dtype) * x.deviation, {}


class clip_per_example(TreeRule):
    """Clips each example's whole gradient to the norm `l2_norm_clip`, and takes the mean.

    It comes first in a chain, and its gradients have a leading axis of examples, as from
    `vmap(grad(...))`. An `Optimizer` takes them as `step(per_example_grads=...)`.
    Abadi et al., "Deep Learning with Differential Privacy", 2016.

    >>> tx, p = gtx.clip_per_example(1.0), torch.zeros(2)
    >>> tx.update(torch.tensor([[3.0, 4.0], [0.0, 0.2]]), tx.init(p), p)[0]
    tensor([0.3000, 0.5000])
    """

    l2_norm_clip: Hyper = hyper()

    _batched = True
    _clips = True

    def accept(self, path: str, param: Tensor) -> None:
        if is_sharded(param) or param.is_complex():
            raise ValueError(
                f"{type(self).__name__} cannot serve {path!r}, a sharded or complex leaf"
            )

    def _update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, inputs: dict[str, Any]
    ) -> tuple[Any, Any]:
        squares = [g.square().reshape(len(g), params[k].numel()).sum(1) for k, g in grads.items()]
        limit = inputs["x"].l2_norm_clip
        squares = [moved(square, limit.device, torch.float64) for square in squares]
        norms = safe_sqrt(torch.stack(squares).sum(0))
        shares = shrink_to(limit, norms) / len(norms)
        means = {
            k: torch.tensordot(moved(shares, g.device, g.dtype), g, 1) for k, g in grads.items()
        }
        return means, state


class differentially_private_aggregate(clip_per_example):
    """`clip_per_example`, plus noise of deviation `l2_norm_clip * noise_multiplier` on the sum.

    The noise comes from a seed in the state, by a hash that is not cryptographic. Whoever knows
    the seed can remove it. Abadi et al., "Deep Learning with Differential Privacy", 2016.

    >>> tx = gtx.chain(gtx.differentially_private_aggregate(1.0, 1.1, seed=7), gtx.sgd(0.1))
    """

    noise_multiplier: Hyper = hyper()
    seed: int = whole(0, least=0)

    def start(self, params: Flat) -> Any:
        like = next(iter(params.values()), torch.empty(0, dtype=torch.int64, device="cpu"))
        firsts = {"seed": self.seed, "draws": 0}
        return {name: like.new_full((), first, dtype=torch.int64) for name, first in firsts.items()}

    def _update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, inputs: dict[str, Any]
    ) -> tuple[Any, Any]:
        means, x = super()._update_tree(grads, state, params, inputs)[0], inputs["x"]
        for path, mean in means.items():
            seed, draws = [moved(state[name], mean.device) for name in ("seed", "draws")]
            a, b = [key_for(seed, draws, salt_of(path, None), n) for n in (0, 1)]
            deviation = x.l2_norm_clip * x.noise_multiplier / len(grads[path])
            drawn = normal((a, b), positions(mean), mean.dtype)
            means[path] = mean + drawn * moved(deviation, mean.device, mean.dtype)
        return means, {**state, "draws": state["draws"] + 1}
