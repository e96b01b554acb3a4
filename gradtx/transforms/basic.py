"""Stages that do nothing, only watch, or only call a function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    Labels,
    Norm,
    Rule,
    Step,
    TreeRule,
    View,
    choice,
    cleaned,
    labels_field,
    required,
)


class identity(Rule):
    """Leaves the updates as they are.

    >>> clipping = False
    >>> tx = gtx.chain(gtx.clip(1.0) if clipping else gtx.identity(), gtx.sgd(0.1))
    """

    role = "neutral"
    sparse = touched_rows_only = True


class set_to_zero(Rule):
    """Makes the updates zeros, which later stages still step on. `freeze` spares them that.

    >>> parts = gtx.label({"head": "head.*"}, default="body")
    >>> tx = gtx.partition({"head": gtx.adam(1e-3), "body": gtx.set_to_zero()}, parts)
    """

    role = "signed"  # So it needs no learning rate.
    sparse = touched_rows_only = True

    def rate_factor(self, constants: Mapping[str, float]) -> float:
        return 0.0

    def apply(self, g: Tensor, x: View) -> Step:
        return torch.zeros_like(g), {}


class stateless(TreeRule):
    """A stage from a function `(updates, params) -> updates`, on flat `{path: tensor}` dicts.

    It runs unfused. A `Rule` with only `apply` does the same for each leaf, and fuses.

    >>> decay = gtx.stateless(lambda u, params: {k: u[k] + 0.1 * params[k] for k in u})
    >>> tx = gtx.chain(decay, gtx.sgd(0.1))
    """

    fn: Callable[[Flat, Flat], Flat]

    role = "signed"

    def validate(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"stateless takes a function (updates, params); got {self.fn!r}")

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        # Copies, since a function that works in place would spoil the caller's gradients.
        updates = self.fn({path: g.clone() for path, g in grads.items()}, params)
        if not isinstance(updates, Mapping):
            raise TypeError(f"{self!r}: the function must return {{path: update}}")
        return updates, {}


def _clean_metric(value: Any, where: str) -> str:
    if not (isinstance(value, str) and value):
        raise TypeError(
            f"{where} must be the name of a metric, such as 'update_norm'; got {value!r}"
        )
    return value


class track_norm(Rule):
    """Reports a 2-norm as the metric `name`, or with `labels` as `name/<label>`. Nothing changes.

    It is that of the updates at this place in the chain, or with `of="params"` of the parameters
    before the step. Where ranks hold different leaves, pass their `process_group`.

    >>> tx, p = gtx.chain(gtx.sgd(0.5), gtx.track_norm("step")), torch.zeros(2)
    >>> state = tx.update(torch.tensor([6.0, 8.0]), tx.init(p), p)[1]
    >>> float(tx.metrics(state)["step"])
    5.0
    """

    name: str = required(cleaned(_clean_metric))
    labels: Labels = labels_field(None)
    _: KW_ONLY
    of: str = choice("updates", "params")
    process_group: Any = None

    role = "neutral"
    sparse = True

    @property
    def touched_rows_only(self) -> bool:  # type: ignore[override]
        return self.of == "updates"

    @property
    def reports(self) -> Mapping[str, str]:  # type: ignore[override]
        return {self.name: "norm"}

    @property
    def missing_is_zero(self) -> bool:  # type: ignore[override]
        return self.of == "params"

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"norm": Norm(x.param if self.of == "params" else g)}
