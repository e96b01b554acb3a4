"""Optimizers that guard against spikes of the loss."""

from __future__ import annotations

from gradtx.core.hyper import Hyper
from gradtx.core.select import Selector
from gradtx.presets.preset import Stages, ascent, preset
from gradtx.transforms.adam_variants import scale_by_stable_adamw
from gradtx.transforms.scaling import scale_by_lr


@preset
def stable_adamw(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.99),
    eps: Hyper = 1e-6,
    weight_decay: Hyper = 1e-2,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """StableAdamW: `scale_by_stable_adamw`, which decays the leaves in `mask`, and the rate.

    It is AdamW with a lower rate for each leaf whose gradient jumps, and needs no clip.

    >>> tx = gtx.stable_adamw(1e-3, weight_decay=0.1, mask=gtx.weight_decay_mask())
    """
    rule = scale_by_stable_adamw(betas, eps, weight_decay, decay_mask=mask)
    return [ascent(maximize), rule, scale_by_lr(lr)]
