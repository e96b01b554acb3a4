"""The optimizers of optax.contrib, with its maths and defaults."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradtx.api.routing import chain
from gradtx.combine.averaging import schedule_free
from gradtx.core.hyper import Hyper, Seed
from gradtx.core.select import Selector
from gradtx.presets.preset import Stages, preset
from gradtx.schedules.polynomial import linear_schedule
from gradtx.transforms.adagrad import scale_by_madgrad
from gradtx.transforms.adam_variants import fourth_root, scale_by_acprop, scale_by_adopt
from gradtx.transforms.distance import (
    scale_by_cocob,
    scale_by_dadapt_adamw,
    scale_by_dog,
    scale_by_dowg,
    scale_by_prodigy,
)
from gradtx.transforms.extra_moments import scale_by_ademamix, scale_by_simplified_ademamix
from gradtx.transforms.momentum import trace
from gradtx.transforms.noise import differentially_private_aggregate
from gradtx.transforms.penalties import add_decayed_weights
from gradtx.transforms.polyak import scale_by_momo, scale_by_momo_adam
from gradtx.transforms.rms import scale_by_rms
from gradtx.transforms.scaling import scale_by_lr


@preset
def acprop(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-16,
    eps_root: Hyper = 1e-16,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """ACProp: `scale_by_acprop`, decoupled decay, and the rate.

    >>> tx = gtx.acprop(1e-3)
    """
    rule = scale_by_acprop(betas, eps, eps_root)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def ademamix(
    lr: Hyper,
    betas: tuple[Hyper, Hyper, Hyper] = (0.9, 0.999, 0.9999),
    alpha: Hyper = 5.0,
    eps: Hyper = 1e-08,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """AdEMAMix: `scale_by_ademamix`, decoupled decay, and the rate.

    >>> tx = gtx.ademamix(1e-3)
    """
    rule = scale_by_ademamix(betas, alpha, eps, eps_root)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def simplified_ademamix(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.99, 0.95),
    alpha: Hyper = 0.0,
    eps: Hyper = 1e-08,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """Simplified AdEMAMix: `scale_by_simplified_ademamix`, decoupled decay, and the rate.

    >>> tx = gtx.simplified_ademamix(1e-5)
    """
    rule = scale_by_simplified_ademamix(betas, alpha, eps, eps_root)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def adopt(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.9999),
    eps: Hyper = 1e-06,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Tensor], Any] = fourth_root,
) -> Stages:
    """ADOPT: `scale_by_adopt`, decoupled decay, and the rate.

    >>> tx = gtx.adopt(1e-3)
    """
    rule = scale_by_adopt(
        betas, eps, nesterov=nesterov, use_clipping=use_clipping, clip_value_fn=clip_value_fn
    )
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def cocob(
    lr: Hyper = 1.0,
    alpha: Hyper = 100.0,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """COCOB, which needs no tuned rate: an L2 penalty and `scale_by_cocob`.

    >>> tx = gtx.cocob()
    """
    return [add_decayed_weights(weight_decay, mask), scale_by_cocob(lr, alpha, eps)]


@preset
def dadapt_adamw(
    lr: Hyper = 1.0,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    estim_lr0: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """AdamW that finds its own rate: `scale_by_dadapt_adamw`. Leave `lr` at 1, or schedule it.

    >>> tx = gtx.dadapt_adamw()
    """
    decay: Any = {"weight_decay": weight_decay, "decay_mask": mask}
    return [scale_by_dadapt_adamw(lr, betas, eps=eps, estim_lr0=estim_lr0, **decay)]


@preset
def prodigy(
    lr: Hyper = 1.0,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    beta3: Hyper | None = None,
    eps: Hyper = 1e-8,
    estim_lr0: Hyper = 1e-6,
    estim_lr_coef: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    safeguard_warmup: bool = False,
    mask: Selector = None,
) -> Stages:
    """AdamW that finds its own rate: `scale_by_prodigy`. Leave `lr` at 1, or schedule it.

    >>> tx = gtx.prodigy()
    """
    rule = scale_by_prodigy(
        lr,
        betas,
        beta3=beta3,
        eps=eps,
        estim_lr0=estim_lr0,
        estim_lr_coef=estim_lr_coef,
        weight_decay=weight_decay,
        safeguard_warmup=safeguard_warmup,
        decay_mask=mask,
    )
    return [rule]


@preset
def dog(
    lr: Hyper = 1.0,
    init_step: tuple[str, float] = ("heuristic", 1e-6),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """SGD that finds its own rate: an L2 penalty, `scale_by_dog`, and `lr`.

    >>> tx = gtx.dog()
    """
    return [add_decayed_weights(weight_decay, mask), scale_by_dog(init_step, eps), scale_by_lr(lr)]


@preset
def dowg(
    lr: Hyper = 1.0,
    init_estim_sq_dist: Hyper | None = None,
    eps: Hyper = 1e-4,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """SGD that finds its own rate: an L2 penalty, `scale_by_dowg`, and `lr`.

    >>> tx = gtx.dowg()
    """
    return [
        add_decayed_weights(weight_decay, mask),
        scale_by_dowg(init_estim_sq_dist, eps),
        scale_by_lr(lr),
    ]


@preset
def dpsgd(
    lr: Hyper,
    l2_norm_clip: Hyper,
    noise_multiplier: Hyper,
    seed: Seed | None = None,
    momentum: Hyper | None = None,
    nesterov: bool = False,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    *,
    expected_batch_size: float | None = None,
    process_group: Any = None,
    alone: bool = False,
) -> Stages:
    """SGD on per-example gradients: `differentially_private_aggregate`, L2, momentum, the rate.

    >>> tx = gtx.dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=1.1, expected_batch_size=256)
    """
    private = differentially_private_aggregate(
        l2_norm_clip,
        noise_multiplier,
        seed,
        expected_batch_size=expected_batch_size,
        process_group=process_group,
        alone=alone,
    )
    momentum = 0.0 if momentum is None else momentum
    return [
        private,
        add_decayed_weights(weight_decay, mask),
        trace(momentum, nesterov=nesterov),
        scale_by_lr(lr),
    ]


@preset
def madgrad(
    lr: Hyper,
    momentum: Hyper = 0.9,
    weight_decay: Hyper = 0.0,
    eps: Hyper = 1e-6,
    mask: Selector = None,
) -> Stages:
    """MADGRAD: an L2 penalty and `scale_by_madgrad`.

    >>> tx = gtx.madgrad(1e-2)
    """
    return [add_decayed_weights(weight_decay, mask), scale_by_madgrad(lr, momentum, eps)]


@preset
def momo(
    lr: Hyper = 1.0,
    beta: Hyper = 0.9,
    lower_bound: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    adapt_lower_bound: bool = False,
    mask: Selector = None,
) -> Stages:
    """Momentum with a step from the loss: `scale_by_momo`. `lr` is the largest rate.

    >>> tx = gtx.momo()
    """
    rule = scale_by_momo(
        lr,
        beta,
        lower_bound=lower_bound,
        weight_decay=weight_decay,
        decay_mask=mask,
        adapt_lower_bound=adapt_lower_bound,
    )
    return [rule]


@preset
def momo_adam(
    lr: Hyper = 1e-2,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    lower_bound: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    adapt_lower_bound: bool = False,
    mask: Selector = None,
) -> Stages:
    """Adam with a step from the loss: `scale_by_momo_adam`. `lr` is the largest rate.

    >>> tx = gtx.momo_adam()
    """
    rule = scale_by_momo_adam(
        lr,
        betas,
        eps,
        lower_bound=lower_bound,
        weight_decay=weight_decay,
        decay_mask=mask,
        adapt_lower_bound=adapt_lower_bound,
    )
    return [rule]


@preset
def schedule_free_sgd(
    lr: Hyper = 1.0,
    warmup_steps: int | None = None,
    b1: Hyper = 0.9,
    weight_decay: Hyper = 0.0,
    weight_lr_power: Hyper = 2.0,
    mask: Selector = None,
) -> Stages:
    """SGD inside `schedule_free`. Evaluate with `eval_params`, or between `eval()` and `train()`.

    >>> tx = gtx.schedule_free_sgd(0.5, warmup_steps=100)
    """
    lr = linear_schedule(0.0, lr, warmup_steps) if warmup_steps else lr
    base = chain(add_decayed_weights(weight_decay, mask), scale_by_lr(lr))
    return [schedule_free(base, lr, b1, weight_lr_power)]


@preset
def schedule_free_adamw(
    lr: Hyper = 0.0025,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    warmup_steps: int | None = None,
    weight_lr_power: Hyper = 2.0,
    mask: Selector = None,
) -> Stages:
    """AdamW inside `schedule_free`. Evaluate with `eval_params`, or between `eval()` and `train()`.

    >>> tx = gtx.schedule_free_adamw(2.5e-3, warmup_steps=100)
    """
    lr = linear_schedule(0.0, lr, warmup_steps) if warmup_steps else lr
    rule = scale_by_rms(betas[1], eps, bias_correction=True)
    base = chain(rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr))
    return [schedule_free(base, lr, betas[0], weight_lr_power)]
