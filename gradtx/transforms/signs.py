"""Rules that use only the sign of the gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import Descent, Hyper, Rule, Step, View, choice, hyper
from gradtx.transforms.moments import averaged


class scale_by_sign(Rule):
    """`u = sign(g)`. Bernstein et al., "signSGD", 2018.

    >>> tx = gtx.chain(gtx.scale_by_sign(), gtx.scale_by_lr(1e-3))
    """

    sparse = touched_rows_only = True

    def apply(self, g: Tensor, x: View) -> Step:
        return g.sign(), {}


class scale_by_lion(Rule):
    """Lion: the sign of a blend of momentum and gradient.

        u = sign(b1 m + (1 - b1) g),  then  m = b2 m + (1 - b2) g

    In place of the sign, `mode="smooth"` takes `tanh(smooth_beta x)`, and `"refined"` clips to 1.
    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.

    >>> tx = gtx.chain(gtx.scale_by_lion(), gtx.scale_by_lr(1e-4))
    """

    betas: tuple[Hyper, Hyper] = hyper((0.9, 0.99), "[0, 1)", size=2, group=True)
    _: KW_ONLY
    mode: str = choice("hard", "smooth", "refined")
    smooth_beta: Hyper = hyper(1.0)

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        b1, b2 = x.betas
        blend, slots = averaged(x.m, g, b1), {"m": averaged(x.m, g, b2)}
        if self.mode == "smooth":
            return (blend * x.smooth_beta).tanh(), slots
        return blend.sign() if self.mode == "hard" else blend.clamp(-1, 1), slots


class scale_by_rprop(Descent):
    """Rprop, as in `torch.optim.Rprop`. It includes the rate, which is each element's first step.

    An element's step grows by `etas[1]` while its gradient keeps its sign. When the sign flips, the
    step shrinks by `etas[0]` and the element rests once. `step_sizes` bounds the step.
    Riedmiller and Braun, "A Direct Adaptive Method for Faster Backpropagation Learning", 1993.

    >>> tx = gtx.scale_by_rprop(1e-2)
    """

    etas: tuple[Hyper, Hyper] = hyper((0.5, 1.2), "(0, inf)", size=2, group=True)
    step_sizes: tuple[Hyper, Hyper] = hyper((1e-6, 50.0), "[0, inf]", size=2, group=True)

    counts = True

    def validate(self) -> None:
        down, up = self.etas
        if isinstance(down, float) and isinstance(up, float) and not down < 1 < up:
            raise ValueError(
                f"scale_by_rprop: etas must have etas[0] < 1 < etas[1]; got {self.etas}"
            )

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"last": 0.0, "stride": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        turn, (down, up), (least, most) = g * x.last, x.etas, x.step_sizes
        stride = x.stride + x.lr * (x.count == 1)
        stride = stride * torch.where(turn > 0, up, torch.where(turn < 0, down, 1.0))
        stride, g = stride.maximum(least).minimum(most), torch.where(turn < 0, 0.0, g)
        return -g.sign() * stride, {"last": g, "stride": stride}
