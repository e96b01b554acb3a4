"""The optimizers of Optax that torch.optim lacks, with Optax's maths and defaults."""

from __future__ import annotations

from gradtx.core.hyper import Hyper, Seed
from gradtx.core.select import Selector
from gradtx.presets.preset import Stages, preset
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.adam_variants import (
    scale_by_adamax,
    scale_by_belief,
    scale_by_novograd,
    scale_by_yogi,
)
from gradtx.transforms.extra_moments import scale_by_adan
from gradtx.transforms.momentum import ema, scale_by_optimistic_gradient, trace
from gradtx.transforms.noise import add_noise
from gradtx.transforms.penalties import add_decayed_weights
from gradtx.transforms.polyak import scale_by_polyak
from gradtx.transforms.scaling import scale, scale_by_lr
from gradtx.transforms.signs import scale_by_lion, scale_by_sign
from gradtx.transforms.trust import scale_by_fromage, scale_by_trust_ratio


@preset
def adabelief(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-16,
    eps_root: Hyper = 1e-16,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    *,
    nesterov: bool = False,
) -> Stages:
    """AdaBelief: `scale_by_belief`, decoupled decay, and the rate.

    >>> tx = gtx.adabelief(1e-3)
    """
    rule = scale_by_belief(betas, eps, eps_root, nesterov=nesterov)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def adamaxw(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-08,
    weight_decay: Hyper = 0.0001,
    mask: Selector = None,
) -> Stages:
    """AdamaxW: `scale_by_adamax`, decoupled decay, and the rate.

    >>> tx = gtx.adamaxw(1e-3)
    """
    rule = scale_by_adamax(betas, eps)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def adan(
    lr: Hyper,
    betas: tuple[Hyper, Hyper, Hyper] = (0.98, 0.92, 0.99),
    eps: Hyper = 1e-08,
    eps_root: Hyper = 1e-08,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """Adan: `scale_by_adan`, decoupled decay, and the rate.

    >>> tx = gtx.adan(1e-3)
    """
    rule = scale_by_adan(betas, eps, eps_root)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def lion(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.99),
    weight_decay: Hyper = 0.001,
    mask: Selector = None,
) -> Stages:
    """Lion: `scale_by_lion`, decoupled decay, and the rate.

    >>> tx = gtx.lion(1e-4)
    """
    rule = scale_by_lion(betas)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def nadamw(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-08,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0001,
    mask: Selector = None,
    *,
    nesterov: bool = True,
) -> Stages:
    """AdamW with constant Nesterov momentum: `scale_by_adam`, decoupled decay, and the rate.

    >>> tx = gtx.nadamw(1e-3)
    """
    rule = scale_by_adam(betas, eps, eps_root=eps_root, nesterov=nesterov)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def yogi(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 0.001,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """Yogi: `scale_by_yogi`, decoupled decay, and the rate.

    >>> tx = gtx.yogi(1e-2)
    """
    rule = scale_by_yogi(betas, eps)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def sign_sgd(lr: Hyper, weight_decay: Hyper = 0.0, mask: Selector = None) -> Stages:
    """signSGD: `scale_by_sign`, decoupled decay, and the rate.

    >>> tx = gtx.sign_sgd(1e-3)
    """
    rule = scale_by_sign()
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def optimistic_gradient_descent(
    lr: Hyper,
    alpha: Hyper = 1.0,
    beta: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """For games: `scale_by_optimistic_gradient`, decoupled decay, and the rate.

    >>> tx = gtx.optimistic_gradient_descent(0.1)
    """
    rule = scale_by_optimistic_gradient(alpha, beta)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def signum(
    lr: Hyper, beta: Hyper = 0.9, weight_decay: Hyper = 0.0, mask: Selector = None
) -> Stages:
    """Signum: `ema`, `scale_by_sign`, decoupled decay, and the rate.

    >>> tx = gtx.signum(1e-3)
    """
    return [
        ema(beta, debias=False),
        scale_by_sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_lr(lr),
    ]


@preset
def optimistic_adam(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    *,
    alpha: Hyper = 1.0,
    beta: Hyper = 1.0,
    eps: Hyper = 1e-08,
    eps_root: Hyper = 0.0,
    nesterov: bool = True,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """Optax's `optimistic_adam_v2`: Adam, `scale_by_optimistic_gradient`, decay, and the rate.

    >>> tx = gtx.optimistic_adam(1e-3)
    """
    rule = scale_by_adam(betas, eps, eps_root=eps_root, nesterov=nesterov)
    return [
        rule,
        scale_by_optimistic_gradient(alpha, beta),
        add_decayed_weights(weight_decay, mask),
        scale_by_lr(lr),
    ]


@preset
def lamb(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-06,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """LAMB, for large batches: Adam, decay, `scale_by_trust_ratio`, and the rate.

    >>> tx = gtx.lamb(1e-2)
    """
    rule = scale_by_adam(betas, eps, eps_root=eps_root)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_trust_ratio(), scale_by_lr(lr)]


@preset
def lars(
    lr: Hyper,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    trust_coefficient: Hyper = 0.001,
    eps: Hyper = 0.0,
    trust_ratio_mask: Selector = None,
    momentum: Hyper = 0.9,
    nesterov: bool = False,
) -> Stages:
    """LARS: an L2 penalty, `scale_by_trust_ratio`, the rate, and then momentum.

    You et al., "Large Batch Training of Convolutional Networks", 2017.

    >>> tx = gtx.lars(1.0)
    """
    trust = scale_by_trust_ratio(0.0, trust_coefficient, eps, mask=trust_ratio_mask)
    return [
        add_decayed_weights(weight_decay, mask),
        trust,
        scale_by_lr(lr),
        trace(momentum, nesterov=nesterov),
    ]


@preset
def fromage(
    lr: Hyper, min_norm: Hyper = 1e-6, weight_decay: Hyper = 0.0, mask: Selector = None
) -> Stages:
    """Fromage: an L2 penalty, `scale_by_trust_ratio`, and `scale_by_fromage`.

    >>> tx = gtx.fromage(1e-2)
    """
    return [
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(min_norm),
        scale_by_fromage(lr),
    ]


@preset
def noisy_sgd(
    lr: Hyper,
    eta: Hyper = 0.01,
    gamma: Hyper = 0.55,
    seed: Seed = 0,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """SGD with annealed noise: an L2 penalty, `add_noise`, and the rate.

    >>> tx = gtx.noisy_sgd(0.1, seed=1)
    """
    return [add_decayed_weights(weight_decay, mask), add_noise(eta, gamma, seed), scale_by_lr(lr)]


@preset
def novograd(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.9, 0.25),
    eps: Hyper = 1e-06,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """NovoGrad: `scale_by_novograd`, which has the decay, and the rate.

    >>> tx = gtx.novograd(1e-2)
    """
    return [scale_by_novograd(betas, eps, eps_root, weight_decay, mask), scale_by_lr(lr)]


@preset
def polyak_sgd(
    lr: Hyper = 1.0,
    scaling: Hyper = 1.0,
    f_min: Hyper = 0.0,
    eps: Hyper = 0.0,
    variant: str = "sps",
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
) -> Stages:
    """SGD with `scale_by_polyak`, which needs the loss. `lr` is the largest rate.

    >>> tx = gtx.polyak_sgd()
    """
    return [
        add_decayed_weights(weight_decay, mask),
        scale(scaling),
        scale_by_polyak(lr, f_min, eps, variant),
    ]
