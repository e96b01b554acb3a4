"""`GradScaler`'s contract with fused optimizers, which unscale and skip on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import to_local
from gradtx.core.torch_private import foreach

#: The attributes that a scaler sets for the length of a step.
SCALER_INPUTS = ("grad_scale", "found_inf")


def scaler_inputs(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What a scaler has set for this step."""
    own = optimizer.__dict__
    return {name: own[name] for name in SCALER_INPUTS if own.get(name) is not None}


def unscale(grads: Sequence[Tensor | None], scale: Tensor | float) -> None:
    """Leave the gradients unscaled after a step, as they are with any of torch's optimizers."""
    inverse = torch.as_tensor(scale, dtype=torch.float32).reshape(()).reciprocal()
    alike: dict[tuple[object, ...], list[Tensor]] = {}
    for grad in [grad for grad in grads if grad is not None]:
        alike.setdefault((grad.device, grad.dtype, grad.layout), []).append(to_local(grad))
    for some in alike.values():
        foreach("mul_")(some, moved(inverse, some[0].device))
