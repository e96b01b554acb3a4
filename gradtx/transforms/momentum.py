"""Running sums and averages of the updates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradtx.core.hyper import Hyper, flag, hyper, is_fixed
from gradtx.core.rule import Rule, Step


class trace(Rule):
    """SGD's momentum, as in `torch.optim.SGD`.

        b = momentum b + (1 - dampening) g      (a leaf's first b is g itself)
        u = b, or with nesterov, g + momentum b

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.

    >>> tx = gtx.chain(gtx.trace(0.9, nesterov=True), gtx.scale_by_lr(0.1))
    """

    momentum: Hyper = hyper(group=True, off=True)
    _: KW_ONLY
    nesterov: bool = flag()
    dampening: Hyper = hyper(0.0, "[0, 1]", group=True)

    counts = True
    sparse = True
    _torch_class = "SGD"
    _torch_slots: ClassVar = {"buffer": "momentum_buffer"}

    def validate(self) -> None:
        if self.nesterov and is_fixed(self.dampening) and self.dampening != 0:
            raise ValueError(f"trace: nesterov needs dampening=0; got {self.dampening}")

    def slots(self, param: Tensor) -> Mapping[str, float]:
        return {"buffer": 0.0}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"take": torch.where((x.count == 1) | (x.momentum == 0), 1.0, 1 - x.dampening)}

    def apply(self, g: Tensor, x: Any) -> Step:
        buffer = x.buffer * x.momentum + g * x.take
        return g + buffer * x.momentum if self.nesterov else buffer, {"buffer": buffer}
