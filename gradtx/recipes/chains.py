"""Two optimizers on one model, clipping by group, and a proximal term."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradtx.api.routing import chain, masked, partition
from gradtx.api.transform import Transform
from gradtx.combine.insert import insert_after_clipping
from gradtx.core.hyper import Hyper
from gradtx.core.record import call_text
from gradtx.core.select import (
    Labels,
    Selector,
    by_param_group,
    clean_selector,
    has_label,
    label,
    nonempty,
)
from gradtx.presets.torch_optim import adam, adamw
from gradtx.transforms.clipping import clip_by_group_norm
from gradtx.transforms.penalties import add_proximal_term


def dual_optimizer(primary: Transform, secondary: Transform, select: Selector) -> Transform:
    """`secondary` for the leaves that `select` picks, and `primary` for all the others.

    Step one alone with `only="primary"` or `only="secondary"`; a plain step does both.

    >>> tx = gtx.recipes.dual_optimizer(gtx.radam(1e-3), gtx.sgd(1e-5, 0.9), "vae.beta")
    """
    if callable(select):  # A glob that matches nothing raises by itself.
        select = nonempty("dual_optimizer", "select", clean_selector(select, "select"))
    labels = label({"secondary": select}, default="primary")
    return partition({"primary": primary, "secondary": secondary}, labels)


# No `Record`: equal chains of those share their work, but what this reads is not in the chain.
class marked:
    """Labels a parameter by the first of `parts` for which `p.<part>_specific` is true, or None.

    The default parts are backbone, neck, decoder and task.

    >>> p = torch.nn.Parameter(torch.ones(1))
    >>> p.neck_specific = True
    >>> gtx.recipes.marked()("any.path", p)
    'neck'
    """

    def __init__(self, *parts: str) -> None:
        self.parts = parts or ("backbone", "neck", "decoder", "task")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, marked) and other.parts == self.parts

    def __hash__(self) -> int:
        return hash(self.parts)

    def __repr__(self) -> str:
        return call_text("marked", self.parts, {})

    def __call__(self, path: str, leaf: Tensor) -> str | None:
        for part in self.parts:
            if getattr(leaf, f"{part}_specific", False):
                return part
        return None


def _clip(max_norm: Any, labels: Labels, norm_type: float) -> Transform:
    clip = clip_by_group_norm(max_norm, labels, norm_type=norm_type)
    if not callable(clip.labels):
        return clip
    return masked(clip, nonempty("clip_by_group_norm", "labels", has_label(clip.labels)))


def clipped_adam(
    lr: Hyper,
    max_norm: Any,
    labels: Labels = by_param_group,
    *,
    norm_type: float = 2.0,
    **options: Any,
) -> Transform:
    """`adam(lr, **options)`, after clipping each label's gradients to `max_norm`.

    `max_norm` may be `None` or `{label: value or None}`. A leaf for which a label function returns
    `None` is not clipped, and a function that labels no leaf is refused.

    >>> tx = gtx.recipes.clipped_adam(1e-3, 0.1, gtx.recipes.marked(), amsgrad=True)
    """
    return chain(_clip(max_norm, labels, norm_type), adam(lr, **options))


def clipped_adamw(
    lr: Hyper,
    max_norm: Any,
    labels: Labels = by_param_group,
    *,
    norm_type: float = 2.0,
    **options: Any,
) -> Transform:
    """As `clipped_adam`, with `adamw`.

    >>> tx = gtx.recipes.clipped_adamw(1e-3, 0.1, weight_decay=0.05)
    """
    return chain(_clip(max_norm, labels, norm_type), adamw(lr, **options))


def proximal(base: Transform, mu: Hyper) -> Transform:
    """`base`, with `mu * (param - anchor)` joining the gradient after clipping, before momentum.

    Set the anchor with `observe(anchor=...)`. For a torch optimizer, use
    `wrap(optimizer, add_proximal_term(mu))`.

    >>> tx = gtx.recipes.proximal(gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(0.1, 0.9)), 0.01)
    """
    return insert_after_clipping(base, add_proximal_term(mu))
