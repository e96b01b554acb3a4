"""Optimizers that use the curvature of the loss, with Optax's maths and defaults."""

from __future__ import annotations

from gradtx.api.transform import Transform, clean_transform
from gradtx.core.hyper import Hyper, Seed, is_zero
from gradtx.core.select import Selector
from gradtx.presets.preset import Stages, decayed, preset
from gradtx.transforms.lbfgs import scale_by_lbfgs
from gradtx.transforms.linesearch import scale_by_zoom_linesearch
from gradtx.transforms.scaling import scale_by_lr
from gradtx.transforms.sophia import Estimator, scale_by_sophia

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


@preset
def lbfgs(
    lr: Hyper | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Transform | None = _ZOOM,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
) -> Stages:
    """`optax.lbfgs`: `scale_by_lbfgs`, the learning rate (1 if `None`), and a line search.

    Each update is one iteration, whereas a step of `torch.optim.LBFGS` makes up to 20. The line
    search needs the input `value_fn`, or a closure. `weight_decay` is an L2 penalty on the leaves
    in `mask`, and needs `linesearch=None`; with a line search, add the penalty to the loss.

    >>> tx = gtx.lbfgs(memory_size=20)
    """
    rule = scale_by_lbfgs(memory_size, scale_init_precond)
    rate = scale_by_lr(1.0 if lr is None else lr)
    penalized = decayed(rule, weight_decay, mask, decoupled=False)
    if linesearch is None:
        return [*penalized, rate]
    if not is_zero(weight_decay):
        raise ValueError(
            "lbfgs cannot combine weight_decay with a line search, which would not see the "
            "penalty; add weight_decay / 2 * |params|^2 to the loss, or pass linesearch=None"
        )
    return [rule, rate, clean_transform(linesearch, "lbfgs: linesearch")]


@preset
def sophia(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.965, 0.99),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-4,
    *,
    mask: Selector = None,
    gamma: Hyper = 0.01,
    clip_threshold: Hyper | None = 1.0,
    update_interval: int = 10,
    hessian_diagonal_fn: Estimator = None,
    seed: Seed = 0,
) -> Stages:
    """`optax.contrib.sophia`: `scale_by_sophia`, decoupled decay on `mask`, and the learning rate.

    It needs the input `value_fn`, a closure, or `hessian_diagonal_fn`.

    >>> tx = gtx.sophia(1e-4, weight_decay=0.1, mask=gtx.weight_decay_mask())
    """
    rule = scale_by_sophia(
        betas, eps, gamma, clip_threshold, update_interval, hessian_diagonal_fn, seed=seed
    )
    return [*decayed(rule, weight_decay, mask, decoupled=True), scale_by_lr(lr)]
