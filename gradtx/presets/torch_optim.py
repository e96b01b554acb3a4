"""The optimizers of torch.optim, with its maths, defaults and argument names."""

from __future__ import annotations

from gradtx.core.hyper import Hyper, is_zero
from gradtx.core.select import Selector
from gradtx.presets.preset import Stages, ascent, decayed, preset
from gradtx.transforms.adagrad import scale_by_rss
from gradtx.transforms.adam import scale_by_adam, scale_by_radam
from gradtx.transforms.adam_variants import scale_by_adamax, scale_by_nadam, scale_by_sparse_adam
from gradtx.transforms.momentum import scale_by_asgd, trace
from gradtx.transforms.penalties import add_decayed_weights
from gradtx.transforms.rms import scale_by_adadelta, scale_by_rms
from gradtx.transforms.scaling import scale_by_lr
from gradtx.transforms.signs import scale_by_rprop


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


@preset
def adagrad(
    lr: Hyper = 1e-2,
    lr_decay: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    initial_accumulator_value: Hyper = 0.0,
    eps: Hyper = 1e-10,
    *,
    mask: Selector = None,
    maximize: bool = False,
    eps_in_sqrt: bool = False,
) -> Stages:
    """`torch.optim.Adagrad`: an L2 penalty, `scale_by_rss`, and the rate.

    >>> tx = gtx.adagrad(1e-2)
    """
    rule = scale_by_rss(initial_accumulator_value, eps, lr_decay=lr_decay, eps_in_sqrt=eps_in_sqrt)
    return [ascent(maximize), add_decayed_weights(weight_decay, mask), rule, scale_by_lr(lr)]


@preset
def adamax(
    lr: Hyper = 2e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.Adamax`: an L2 penalty, `scale_by_adamax`, and the rate.

    >>> tx = gtx.adamax(2e-3)
    """
    return [
        ascent(maximize),
        *decayed(scale_by_adamax(betas, eps), weight_decay, mask, False),
        scale_by_lr(lr),
    ]


@preset
def nadam(
    lr: Hyper = 2e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    momentum_decay: Hyper = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.NAdam`: `scale_by_nadam`, with L2 or decoupled decay, and the rate.

    >>> tx = gtx.nadam(2e-3)
    """
    rule = scale_by_nadam(betas, eps, momentum_decay)
    return [
        ascent(maximize),
        *decayed(rule, weight_decay, mask, decoupled_weight_decay),
        scale_by_lr(lr),
    ]


@preset
def asgd(
    lr: Hyper = 1e-2,
    lambd: Hyper = 1e-4,
    alpha: Hyper = 0.75,
    t0: Hyper = 1e6,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.ASGD`: an L2 penalty and `scale_by_asgd`.

    >>> tx = gtx.asgd(1e-2, t0=1000)
    """
    return [
        ascent(maximize),
        add_decayed_weights(weight_decay, mask),
        scale_by_asgd(lr, lambd, alpha, t0),
    ]


@preset
def rprop(
    lr: Hyper = 1e-2,
    etas: tuple[Hyper, Hyper] = (0.5, 1.2),
    step_sizes: tuple[Hyper, Hyper] = (1e-6, 50.0),
    *,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.Rprop`: an L2 penalty and `scale_by_rprop`. It suits full batches.

    >>> tx = gtx.rprop(1e-2)
    """
    return [
        ascent(maximize),
        add_decayed_weights(weight_decay, mask),
        scale_by_rprop(lr, etas, step_sizes),
    ]


@preset
def sparse_adam(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    *,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    maximize: bool = False,
) -> Stages:
    """`torch.optim.SparseAdam`: `scale_by_sparse_adam`, decay (dense gradients only), and the rate.

    >>> tx = gtx.sparse_adam(1e-3)
    """
    return [
        ascent(maximize),
        *decayed(scale_by_sparse_adam(betas, eps), weight_decay, mask, True),
        scale_by_lr(lr),
    ]
