"""The optimizers of torch.optim, with its maths, defaults and argument names."""

from __future__ import annotations

from gradtx.core.hyper import Hyper, is_zero
from gradtx.core.select import Selector
from gradtx.presets.preset import Stages, ascent, decayed, preset
from gradtx.transforms.adam import scale_by_adam, scale_by_radam
from gradtx.transforms.momentum import trace
from gradtx.transforms.penalties import add_decayed_weights
from gradtx.transforms.rms import scale_by_adadelta, scale_by_rms
from gradtx.transforms.scaling import scale_by_lr


@preset
def sgd(
    lr: Hyper = 1e-3,
    momentum: Hyper = 0.0,
    dampening: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    nesterov: bool = False,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.SGD`: an L2 penalty on the leaves in `mask`, `trace`, and the learning rate.

    >>> tx = gtx.sgd(0.1, momentum=0.9)
    """
    if nesterov and is_zero(momentum):
        raise ValueError("sgd: nesterov=True needs a momentum above 0")
    return [
        ascent(maximize),
        add_decayed_weights(weight_decay, mask),
        trace(momentum, nesterov=nesterov, dampening=dampening),
        scale_by_lr(lr),
    ]


@preset
def adam(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    amsgrad: bool = False,
    *,
    mask: Selector = None,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Stages:
    """`torch.optim.Adam`: an L2 penalty on the leaves in `mask`, `scale_by_adam`, and the rate.

    >>> tx = gtx.adam(1e-3, betas=(0.9, 0.98))
    """
    rule = scale_by_adam(betas, eps, amsgrad=amsgrad)
    stages = decayed(rule, weight_decay, mask, decoupled_weight_decay)
    return [ascent(maximize), *stages, scale_by_lr(lr)]


@preset
def adamw(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-2,
    amsgrad: bool = False,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.AdamW`: `scale_by_adam`, decay of the leaves in `mask`, and the rate.

    As in torch, every leaf decays unless `mask` says otherwise.

    >>> tx = gtx.adamw(1e-3, weight_decay=0.1, mask=gtx.weight_decay_mask())
    """
    rule = scale_by_adam(betas, eps, amsgrad=amsgrad)
    return [ascent(maximize), rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def radam(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    mask: Selector = None,
    maximize: bool = False,
    threshold: Hyper = 5.0,
    eps_after_correction: bool = False,
) -> Stages:
    """`torch.optim.RAdam`: `scale_by_radam`, with L2 or decoupled decay, and the rate.

    >>> tx = gtx.radam(1e-3, weight_decay=1e-6, decoupled_weight_decay=True)
    """
    rule = scale_by_radam(
        betas, eps, threshold=threshold, eps_after_correction=eps_after_correction
    )
    stages = decayed(rule, weight_decay, mask, decoupled_weight_decay)
    return [ascent(maximize), *stages, scale_by_lr(lr)]


@preset
def rmsprop(
    lr: Hyper = 1e-2,
    alpha: Hyper = 0.99,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    momentum: Hyper = 0.0,
    centered: bool = False,
    *,
    mask: Selector = None,
    maximize: bool = False,
    eps_in_sqrt: bool = False,
) -> Stages:
    """`torch.optim.RMSprop`: an L2 penalty, `scale_by_rms`, momentum, and the rate.

    >>> tx = gtx.rmsprop(1e-3, alpha=0.9, momentum=0.9)
    """
    rule = scale_by_rms(alpha, eps, centered=centered, eps_in_sqrt=eps_in_sqrt)
    decay = add_decayed_weights(weight_decay, mask)
    return [ascent(maximize), decay, rule, trace(momentum), scale_by_lr(lr)]


@preset
def adadelta(
    lr: Hyper = 1.0,
    rho: Hyper = 0.9,
    eps: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.Adadelta`: an L2 penalty, `scale_by_adadelta`, and the rate.

    >>> tx = gtx.adadelta()
    """
    decay = add_decayed_weights(weight_decay, mask)
    return [ascent(maximize), decay, scale_by_adadelta(rho, eps), scale_by_lr(lr)]
