"""Multiplying the updates by a number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.core.hyper import ANY, Hyper, hyper
from gradtx.core.maths import Norm, safe_div
from gradtx.core.record import cleaned
from gradtx.core.rule import Step
from gradtx.core.select import Labels, Selector, clean_selector, labels_field, select
from gradtx.plan.route import Route
from gradtx.plan.stage import Scope


class scale_by_lr(Rule):
    """Multiplies by `-lr`: the one place where a gradient becomes a step downhill.

    With `labels`, `lr` may be `{label: value}`. The last rate applied is the metric `lr`.

    >>> towers = gtx.label({"head": "head.*"}, default="body")
    >>> tx = gtx.scale_by_lr({"head": 1e-3, "body": 1e-5}, towers)
    """

    lr: Hyper | Mapping[str, Hyper] = hyper(group=True)
    labels: Labels = labels_field(None)

    reports = ("lr",)
    sparse = True
    _role = "rate"

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"factor": -x.lr}

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.factor, {}


class scale(Rule):
    """Multiplies by `step_size`, which may be negative. First in a chain, -1 makes it maximize.

    >>> tx = gtx.chain(gtx.scale(-1.0), gtx.adam(1e-3))
    """

    step_size: Hyper = hyper(within=ANY)

    sparse = True

    def _placement(self) -> str | None:
        return None if isinstance(self.step_size, (int, float)) and self.step_size > 0 else "signed"

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.step_size, {}


class scale_by_schedule(Rule):
    """Multiplies by `step_size_fn(step)`, and does not flip the sign.

    >>> tx = gtx.chain(gtx.adam(1e-3), gtx.scale_by_schedule(gtx.linear_schedule(0.0, 1.0, 100)))
    """

    step_size_fn: Hyper = hyper(within=ANY)

    sparse = True
    _role = "signed"

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.step_size_fn, {}


def _clean_layers(layers: Any, where: str) -> tuple[Any, ...]:
    if isinstance(layers, str) or not isinstance(layers, Sequence) or not layers:
        raise TypeError(
            f"{where} must be a list of selectors, from input to output; got {layers!r}"
        )
    return tuple([clean_selector(layer, where) for layer in layers])


class layerwise_lr_decay(Rule):
    """Scales the last of `layers` by `decay`, the one before by `decay^2`, and so on.

    `layers` lists selectors from input to output, and the first match wins. Other leaves, such as
    the head's, keep their rate. It goes just before or after the rate.
    Clark et al., "ELECTRA", 2020.

    >>> layers = ["embed.*", *[f"blocks.{n}.*" for n in range(12)]]
    >>> tx = gtx.chain(gtx.adamw(1e-3), gtx.layerwise_lr_decay(0.75, layers))
    """

    decay: Hyper = hyper(within="(0, 1]")
    layers: Sequence[Selector] = cleaned(_clean_layers)

    sparse = True

    def _route(self, route: Route, scope: Scope) -> None:
        stage = route.add(self, scope)
        taken: set[int] = set()
        for n, layer in enumerate(self.layers):
            stage.picked[f"layer{n}"] = set(select(layer, route.leaves, stage.chosen)) - taken
            taken |= stage.picked[f"layer{n}"]

    def derive(self, x: Any) -> dict[str, Tensor]:
        depths = [getattr(x, f"layer{n}") * (len(self.layers) - n) for n in range(len(self.layers))]
        return {"factor": x.decay ** torch.stack(depths).sum(0).to(x.decay.dtype)}

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.factor, {}


class normalize_by_update_norm(Rule):
    """Gives the whole update the norm `scale_factor`: `u = scale_factor g / (|g| + eps)`.

    >>> tx = gtx.chain(gtx.normalize_by_update_norm(), gtx.sgd(0.1))
    """

    scale_factor: Hyper = hyper(1.0)
    eps: Hyper = hyper(1e-6)
    _: KW_ONLY
    process_group: Any = None

    sparse = True

    def measure(self, g: Tensor, x: Any) -> dict[str, Norm]:
        return {"norm": Norm(g)}

    def derive(self, x: Any) -> dict[str, Tensor]:
        return {"factor": safe_div(x.scale_factor, x.norm + x.eps)}

    def apply(self, g: Tensor, x: Any) -> Step:
        return g * x.factor, {}
