"""Optimizers that use the shape of each leaf."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.api.routing import chain, partition
from gradtx.api.transform import Transform
from gradtx.combine import graft as grafting
from gradtx.core.hidden import ByRank
from gradtx.core.hyper import Hyper, checked
from gradtx.core.record import vouch_for
from gradtx.core.rules.matrices import Blocks
from gradtx.core.select import Selector, clean_selector, label, nonempty
from gradtx.presets.preset import Stages, ascent, preset
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.factored import scale_by_adafactor, scale_by_adam_mini, scale_by_sm3
from gradtx.transforms.low_rank import scale_by_galore
from gradtx.transforms.momentum import trace
from gradtx.transforms.muon import NS_COEFFICIENTS, scale_by_muon, scale_by_normuon
from gradtx.transforms.penalties import add_decayed_weights
from gradtx.transforms.scaling import scale, scale_by_lr
from gradtx.transforms.shampoo import scale_by_shampoo, scale_by_soap


@preset
def adafactor(
    lr: Hyper = 1e-2,
    beta2_decay: Hyper = -0.8,
    eps: tuple[Hyper | None, Hyper] = (None, 1e-3),
    d: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    maximize: bool = False,
    factored_axes: str = "last",
    min_dim_size_to_factor: int = 1,
) -> Stages:
    """`torch.optim.Adafactor`: `scale_by_adafactor`, decoupled decay, and the rate.

    The relative step is `min(lr, 1 / sqrt(t))`, while the decay is always times `lr`.

    >>> tx = gtx.adafactor(1e-2, weight_decay=0.1)
    """
    rule = scale_by_adafactor(
        lr,
        beta2_decay,
        eps,
        d,
        factored_axes=factored_axes,
        min_dim_size_to_factor=min_dim_size_to_factor,
    )
    return [ascent(maximize), rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@vouch_for
def _is_matrix(path: str, leaf: Tensor) -> bool:
    """Released pickles of `muon` refer to it."""
    return leaf.ndim == 2


def _beside_adamw(
    name: str,
    rule: scale_by_muon,
    matrices: Selector,
    decay: add_decayed_weights,
    adamw: Sequence[Transform],
    lr: Hyper,
    adamw_lr: Hyper | None,
    adamw_lr_ratio: Hyper,
) -> Stages:
    if isinstance(adamw_lr_ratio, (int, float)) and not adamw_lr_ratio >= 0:
        raise ValueError(f"{name}: adamw_lr_ratio must be 0 or more; got {adamw_lr_ratio!r}")
    chosen: Selector
    if matrices is None:
        layouts = rule.stacked, rule.flattened, *(rule.split or ())
        chosen = ByRank(tuple([selector for selector in layouts if selector is not None]))
    else:
        chosen = nonempty(name, "matrices", clean_selector(matrices, f"{name}: matrices"))
    labels = label({"muon": chosen}, default="adamw")
    if adamw_lr is None:
        branches = {"muon": chain(rule, decay), "adamw": chain(*adamw, scale(adamw_lr_ratio))}
        return [partition(branches, labels), scale_by_lr(lr)]
    if not (isinstance(adamw_lr_ratio, (int, float)) and adamw_lr_ratio == 1):
        raise ValueError(f"{name}: give adamw_lr or adamw_lr_ratio, not both")
    rate = scale_by_lr(checked(adamw_lr, "[0, inf)", f"{name}: adamw_lr"))
    branches = {"muon": chain(rule, decay, scale_by_lr(lr)), "adamw": chain(*adamw, rate)}
    return [partition(branches, labels)]


@preset
def muon(
    lr: Hyper = 1e-3,
    weight_decay: Hyper = 0.1,
    momentum: Hyper = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Hyper, Hyper, Hyper] | str = NS_COEFFICIENTS,
    eps: Hyper = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    mask: Selector = None,
    matrices: Selector = None,
    stacked: Selector = None,
    flattened: Selector = None,
    split: Blocks = None,
    process_group: Any = None,
    ns_dtype: torch.dtype | str | None = torch.bfloat16,
    adamw_betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    adamw_eps: Hyper = 1e-8,
    adamw_weight_decay: Hyper = 1e-2,
    adamw_lr_ratio: Hyper = 1.0,
    adamw_lr: Hyper | None = None,
) -> Stages:
    """`torch.optim.Muon` for the leaves in `matrices`, and `torch.optim.AdamW` for the rest.

    `matrices` is by default every leaf of rank 2, and those that `stacked`, `flattened` or `split`
    select: see `MatrixRule`, also for `process_group`. An `Optimizer` that is given the model
    leaves its embeddings out of that default. `mask` limits both decays. AdamW's rate is `lr`
    times `adamw_lr_ratio`, or else `adamw_lr`. With that, the groups `muon` and `adamw` each have
    their own, and the metrics are `lr/muon` and `lr/adamw`. With `adjust_lr_fn="match_rms_adamw"`
    the same rate suits both. The output layer also does better with AdamW:

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    >>> tx = gtx.muon(1e-3, adjust_lr_fn="match_rms_adamw", matrices=gtx.hidden_matrices(model))
    >>> tx = gtx.muon(0.02, adamw_lr=3e-4, matrices=gtx.hidden_matrices(model))
    """
    rule = scale_by_muon(
        *(momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn),
        stacked=stacked,
        flattened=flattened,
        split=split,
        process_group=process_group,
        ns_dtype=ns_dtype,
    )
    decay = add_decayed_weights(weight_decay, mask)
    adamw = [scale_by_adam(adamw_betas, adamw_eps), add_decayed_weights(adamw_weight_decay, mask)]
    return _beside_adamw("muon", rule, matrices, decay, adamw, lr, adamw_lr, adamw_lr_ratio)


@preset
def normuon(
    lr: Hyper = 1e-3,
    weight_decay: Hyper = 0.1,
    momentum: Hyper = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Hyper, Hyper, Hyper] | str = NS_COEFFICIENTS,
    eps: Hyper = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    beta2: Hyper = 0.95,
    row_eps: Hyper = 1e-10,
    mask: Selector = None,
    matrices: Selector = None,
    stacked: Selector = None,
    flattened: Selector = None,
    split: Blocks = None,
    process_group: Any = None,
    ns_dtype: torch.dtype | str | None = torch.bfloat16,
    adamw_betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    adamw_eps: Hyper = 1e-8,
    adamw_weight_decay: Hyper = 1e-2,
    adamw_lr_ratio: Hyper = 1.0,
    adamw_lr: Hyper | None = None,
) -> Stages:
    """As `muon`, with `scale_by_normuon` for the matrices. The same rate suits them and the rest.

    >>> tx = gtx.normuon(1e-3, split={"*.qkv.weight": 3})
    """
    rule = scale_by_normuon(
        *(momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn),
        beta2=beta2,
        row_eps=row_eps,
        stacked=stacked,
        flattened=flattened,
        split=split,
        process_group=process_group,
        ns_dtype=ns_dtype,
    )
    decay = add_decayed_weights(weight_decay, mask)
    adamw = [scale_by_adam(adamw_betas, adamw_eps), add_decayed_weights(adamw_weight_decay, mask)]
    return _beside_adamw("normuon", rule, matrices, decay, adamw, lr, adamw_lr, adamw_lr_ratio)


@preset
def adam_mini(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    heads: Blocks = None,
) -> Stages:
    """`scale_by_adam_mini`, decoupled decay, and the rate: AdamW with about half the state.

    >>> tx = gtx.adam_mini(1e-3, heads={("*.q_proj.weight", "*.k_proj.weight"): 12})
    """
    rule = scale_by_adam_mini(betas, eps, heads=heads)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def sm3(
    lr: Hyper,
    momentum: Hyper = 0.9,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
) -> Stages:
    """Optax's `sm3`: `scale_by_sm3`, decoupled decay, and the rate.

    >>> tx = gtx.sm3(0.1)
    """
    rule = scale_by_sm3(momentum, eps=eps)
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def galore(
    lr: Hyper,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: Hyper = 1.0,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    mask: Selector = None,
    process_group: Any = None,
) -> Stages:
    """Optax's `galore` around Adam: `scale_by_galore`, decoupled decay, and the rate.

    >>> tx = gtx.galore(1e-2, rank=64, scale=0.25)
    """
    rule = scale_by_galore(
        rank, update_proj_gap, scale, betas=betas, eps=eps, process_group=process_group
    )
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]


@preset
def shampoo(
    lr: Hyper,
    momentum: Hyper = 0.0,
    eps: Hyper = 1e-4,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    precondition_every: int = 1,
    max_precond_dim: int = 1024,
    block_size: int | None = None,
    beta2: Hyper = 1.0,
    graft: Transform | None = None,
    nesterov: bool = False,
    process_group: Any = None,
) -> Stages:
    """`scale_by_shampoo`, then SGD's momentum, decoupled decay, and the rate.

    With `graft`, each leaf's direction takes the size that this transform would give it. So this
    is Distributed Shampoo with RMSprop's step sizes:

    >>> sizes = gtx.scale_by_adam((0.0, 0.999))
    >>> tx = gtx.shampoo(1e-3, 0.9, 1e-12, beta2=0.999, block_size=1024, graft=sizes)
    """
    rule = scale_by_shampoo(
        eps,
        precondition_every=precondition_every,
        max_precond_dim=max_precond_dim,
        block_size=block_size,
        beta2=beta2,
        process_group=process_group,
    )
    return [
        rule if graft is None else grafting.graft(rule, graft),
        trace(momentum, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_lr(lr),
    ]


@preset
def soap(
    lr: Hyper,
    betas: tuple[Hyper, Hyper] = (0.95, 0.95),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    *,
    mask: Selector = None,
    precondition_every: int = 10,
    max_precond_dim: int = 10000,
    process_group: Any = None,
) -> Stages:
    """`scale_by_soap`, decoupled decay, and the rate.

    >>> tx = gtx.soap(3e-3, weight_decay=0.01)
    """
    rule = scale_by_soap(
        betas,
        eps,
        precondition_every=precondition_every,
        max_precond_dim=max_precond_dim,
        process_group=process_group,
    )
    return [rule, add_decayed_weights(weight_decay, mask), scale_by_lr(lr)]
