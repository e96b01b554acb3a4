"""Keeping state and parameters in few bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.api.transform import Transform, clean_transform
from gradtx.core.hyper import whole
from gradtx.core.noise import key_for
from gradtx.core.record import cleaned
from gradtx.core.rule import Step
from gradtx.core.storage import OFFSET, rounded
from gradtx.plan.route import Route
from gradtx.plan.stage import Scope


def _clean_storage(value: Any, where: str) -> str:
    name = str(value).removeprefix("torch.")
    if name not in ("bfloat16", "int8"):
        raise ValueError(f'{where} must be torch.bfloat16 or "int8"; got {value!r}')
    return name


class store_state(Transform):
    """Runs `tx` with its slots stored in `torch.bfloat16`, or as `"int8"` in scaled blocks of 64.

    The arithmetic stays float32, and rounding is stochastic, from a seed in the state. Slots that
    start as a copy of the weights, such as an anchor, and the state of stages that take whole trees
    keep their precision. Dettmers et al., "8-bit Optimizers via Block-wise Quantization", 2022.

    >>> tx = gtx.store_state(gtx.adamw(1e-3), torch.bfloat16)
    >>> tx.init({"w": torch.ones(3)})["scale_by_adam"]["m"]["w"].dtype
    torch.bfloat16
    """

    tx: Transform = cleaned(clean_transform)
    dtype: torch.dtype | str = cleaned(_clean_storage)
    seed: int = whole(0, least=0)

    def _route(self, route: Route, scope: Scope) -> None:
        dtype = torch.int8 if self.dtype == "int8" else torch.bfloat16
        self.tx._route(route, scope.stored_as(dtype, self.seed))


class round_stochastically(Rule):
    """Last in a chain, rounds 16-bit parameters up or down at random, so that the mean is exact.

    Rounding to the nearest would drop every update below half the gap between two values, which
    for a bfloat16 weight of 1 is 0.002. Gupta et al., "Deep Learning with Limited Numerical
    Precision", 2015.

    >>> tx = gtx.chain(gtx.adamw(1e-4), gtx.round_stochastically())
    """

    seed: int = whole(0, least=0)

    clocked = True
    sparse = True
    _positional = True
    _role = "finish"
    _keeps_step = True

    def _route(self, route: Route, scope: Scope) -> None:
        dtypes = [tensor.dtype for tensor in route.leaves.tensors]
        narrow = [i for i in scope.members if dtypes[i] in (torch.bfloat16, torch.float16)]
        stage = route.add(self, scope.narrowed(narrow))
        stage.picked["half"] = {i for i in narrow if dtypes[i] is torch.float16}

    def shared(self) -> Mapping[str, int]:
        return {"seed": self.seed}

    def derive(self, x: Any) -> dict[str, Tensor]:
        offset = key_for(x.seed, x.step, x.salt, stream=3) & 0xFFFF
        one = torch.ones_like(x.step)
        eps, tiny = (
            torch.where(x.half, one * 2.0**-10, 2.0**-7),
            torch.where(x.half, one * 2.0**-14, 2.0**-100),
        )
        return {OFFSET: offset.to(torch.int32), "eps": eps, "tiny": tiny}

    def apply(self, g: Tensor, x: Any) -> Step:
        return rounded(x.param + g, x.dither, x.eps, x.tiny) - x.param, {}
