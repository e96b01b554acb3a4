"""Multiplying the updates by a number."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any

from torch import Tensor

from gradtx.kit import (
    ANY,
    Hyper,
    Labels,
    Norm,
    Role,
    Rule,
    Selector,
    Step,
    View,
    hyper,
    labels_field,
    required,
    safe_div,
    selectors_field,
)


class scale_by_lr(Rule):
    """Multiplies by `-lr`: the one place where a gradient becomes a step downhill.

    With `labels`, `lr` may be `{label: value}`. The last rate applied is the metric `lr`.

    >>> towers = gtx.label({"head": "head.*"}, default="body")
    >>> tx = gtx.scale_by_lr({"head": 1e-3, "body": 1e-5}, towers)
    """

    lr: Hyper | Mapping[str, Hyper] = required(hyper(group=True))
    labels: Labels = labels_field(None)

    reports = ("lr",)
    sparse = touched_rows_only = True
    role = "rate"

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 1.0

    def apply(self, g: Tensor, x: View) -> Step:
        return g * -x.lr, {}


def _role_of_factor(factor: Hyper) -> Role | None:
    if not isinstance(factor, (int, float)) or factor == 0:
        return "signed"
    return "flip" if factor < 0 else None


class scale(Rule):
    """Multiplies by `step_size`, which may be negative. First in a chain, -1 makes it maximize.

    >>> tx = gtx.chain(gtx.scale(-1.0), gtx.adam(1e-3))
    """

    step_size: Hyper = required(hyper(within=ANY))

    sparse = touched_rows_only = True

    @property
    def role(self) -> Role | None:  # type: ignore[override]
        return _role_of_factor(self.step_size)

    def rate_factor(self, constants: Mapping[str, float]) -> Hyper:
        return self.step_size

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.step_size, {}


class scale_by_schedule(Rule):
    """Multiplies by `step_size_fn(step)`, and does not flip the sign.

    >>> tx = gtx.chain(gtx.adam(1e-3), gtx.scale_by_schedule(gtx.linear_schedule(0.0, 1.0, 100)))
    """

    step_size_fn: Hyper = required(hyper(within=ANY))

    sparse = touched_rows_only = True

    @property
    def role(self) -> Role:  # type: ignore[override]
        return _role_of_factor(self.step_size_fn) or "signed"

    def rate_factor(self, constants: Mapping[str, float]) -> Hyper:
        return self.step_size_fn

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.step_size_fn, {}


class scale_by_leaf(Rule):
    """Multiplies each leaf's update by `factor(path, param)`, a plain number of 0 or more.

    The function is asked once. It may read the parameter's shape and dtype, but not its values.
    Just before or after the rate, it gives each leaf a rate of its own, as muP needs. Yang et al.,
    "Tensor Programs V: Tuning Large Neural Networks via Zero-Shot Hyperparameter Transfer", 2022.

    >>> def mup(path, param, base_width=64):
    ...     return base_width / param.shape[1] if "hidden" in path and param.ndim == 2 else 1.0
    >>> tx = gtx.chain(gtx.adam(1e-3), gtx.scale_by_leaf(mup))
    """

    factor: Callable[[str, Tensor], float]

    sparse = touched_rows_only = True

    def validate(self) -> None:
        if not callable(self.factor):
            raise TypeError(
                f"scale_by_leaf takes a function (path, param) -> number; got {self.factor!r}"
            )

    def constants(self, path: str, param: Tensor) -> Mapping[str, float]:
        factor = self.factor(path, param)
        if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
            raise ValueError(
                f"scale_by_leaf: the factor of {path!r} must be a plain number in [0, inf); got "
                f"{factor!r}. For tensors, use scale_by_input"
            )
        return {"factor": float(factor)}

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return constants["factor"]

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class layerwise_lr_decay(Rule):
    """Scales the last of `layers` by `decay`, the one before by `decay^2`, and so on.

    `layers` lists selectors from input to output, and the first match wins. Other leaves, such as
    the head's, keep their rate. It goes just before or after the rate.
    Clark et al., "ELECTRA", 2020.

    >>> layers = ["embed.*", *[f"blocks.{n}.*" for n in range(12)]]
    >>> tx = gtx.chain(gtx.adamw(1e-3), gtx.layerwise_lr_decay(0.75, layers))
    """

    decay: Hyper = required(hyper(within="(0, 1]"))
    layers: Sequence[Selector] = required(selectors_field())

    sparse = touched_rows_only = True

    def rate_factor(self, constants: Mapping[str, float]) -> Hyper | str:
        depth = len(self.layers) - constants["layers"]
        if not depth:
            return 1.0
        return (
            self.decay**depth if isinstance(self.decay, (int, float, Tensor)) else f"decay^{depth}"
        )

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"factor": x.decay ** (len(self.layers) - x.layers).to(x.decay.dtype)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}


class normalize_by_update_norm(Rule):
    """Gives the whole update the norm `scale_factor`: `u = scale_factor g / (|g| + eps)`.

    >>> tx = gtx.chain(gtx.normalize_by_update_norm(), gtx.sgd(0.1))
    """

    scale_factor: Hyper = hyper(1.0)
    eps: Hyper = hyper(1e-6)
    _: KW_ONLY
    process_group: Any = None

    sparse = touched_rows_only = True

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"norm": Norm(g)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"factor": safe_div(x.scale_factor, x.norm + x.eps)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}
