"""Running sums and averages of the updates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY

import torch
from torch import Tensor

from gradtx.kit import (
    Descent,
    Hyper,
    Rule,
    Step,
    View,
    flag,
    hyper,
    is_fixed,
    is_scheduled,
    required,
)
from gradtx.transforms.moments import Debiasing, averaged


class trace(Rule):
    """SGD's momentum, as in `torch.optim.SGD`.

        b = momentum b + (1 - dampening) g      (a leaf's first b is g itself)
        u = b, or with nesterov, g + momentum b

    While the momentum is set to 0, `b` is kept for later, as in torch.
    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.

    >>> tx = gtx.chain(gtx.trace(0.9, nesterov=True), gtx.scale_by_lr(0.1))
    """

    momentum: Hyper = required(hyper(group=True, off=True))
    _: KW_ONLY
    nesterov: bool = flag()
    dampening: Hyper = hyper(0.0, "[0, 1]", group=True)

    counts = True
    sparse = True

    def validate(self) -> None:
        if self.nesterov and is_fixed(self.dampening) and self.dampening != 0:
            raise ValueError(f"trace: nesterov needs dampening=0; got {self.dampening}")

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 1.0

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"buffer": 0.0}

    def derive(self, x: View) -> dict[str, Tensor]:
        rests = (x.momentum == 0) & (not is_scheduled(self.momentum))
        return {"rests": rests, "count": torch.where(rests, x.count - 1, x.count)}

    def apply(self, g: Tensor, x: View) -> Step:
        undamped = (x.count == 1) | (x.momentum == 0)
        buffer = x.momentum * x.buffer + torch.where(undamped, 1.0, 1 - x.dampening) * g
        update = g + buffer * x.momentum if self.nesterov else buffer
        return update, {"buffer": torch.where(x.rests, x.buffer, buffer)}


class ema(Debiasing):
    """An exponential average of the updates: `m = decay m + (1 - decay) g`.

    With `debias` the result is divided by `1 - decay^t`, as in Kingma and Ba's Adam, 2015. Under
    a schedule, `decay^t` is the product of its values so far.

    >>> tx = gtx.chain(gtx.ema(0.9), gtx.scale_by_lr(0.1))
    """

    decay: Hyper = required(hyper(within="[0, 1)"))
    debias: bool = flag(True)

    sparse = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"m": 0.0}

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 1.0

    def debiased(self) -> Sequence[str]:
        return ("decay",) if self.debias else ()

    def apply(self, g: Tensor, x: View) -> Step:
        m = averaged(x.m, g, x.decay)
        return m / self.weight(x, "decay") if self.debias else m, {"m": m}


class scale_by_optimistic_gradient(Rule):
    """Adds the gradient's last change: `u = alpha g + beta (g - last g)`.

    Mokhtari et al., "A Unified Analysis of Extra-gradient and Optimistic Gradient Methods", 2019.

    >>> tx = gtx.chain(gtx.scale_by_optimistic_gradient(), gtx.scale_by_lr(0.1))
    """

    alpha: Hyper = hyper(1.0)
    beta: Hyper = hyper(1.0)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"last": 0.0}

    def apply(self, g: Tensor, x: View) -> Step:
        return x.alpha * g + x.beta * (x.count > 1) * (g - x.last), {"last": g}


class scale_by_asgd(Descent):
    """Averaged SGD, as in `torch.optim.ASGD`. It includes the rate.

        u = -eta (g + lambd p),  then  eta = lr / (1 + lambd lr t)^alpha

    The mean of the parameters since step `t0` is what `eval_params` and `eval()` give. Polyak and
    Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.

    >>> tx = gtx.scale_by_asgd(1e-2, t0=1000)
    """

    lambd: Hyper = hyper(1e-4, group=True)
    alpha: Hyper = hyper(0.75, group=True)
    t0: Hyper = hyper(1e6, group=True)

    counts = True

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        return {"average": param}

    def tallies(self) -> Mapping[str, float]:
        return {"eta": 0.0}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {
            "factor": -torch.where(x.count == 1, x.lr, x.eta),
            "eta": x.lr / (1 + x.lambd * x.lr * x.count) ** x.alpha,
            "w": 1 / (x.count - 1 - x.t0).clamp(min=1),
        }

    def apply(self, g: Tensor, x: View) -> Step:
        u = (g + x.param * x.lambd) * x.factor
        return u, {"average": x.average.lerp(x.param + u, x.w)}

    def evaluated(self, x: View) -> Tensor:
        return x.average
