"""One transform's direction with another's size."""

from __future__ import annotations

from torch import Tensor

from gradtx.kit import (
    Gate,
    Norm,
    Rule,
    Step,
    Transform,
    View,
    clean_transform,
    cleaned,
    required,
    rules_of,
    safe_div,
)


class graft(Rule):
    """Runs two transforms on the same updates. Each leaf goes one's way, as far as the other's.

        u = direction(g) |magnitude(g)| / |direction(g)|

    So a rate that was tuned for `magnitude` serves. It goes after `graft`, not in either part.
    Agarwal et al., "Disentangling Adaptive Gradient Methods from Learning Rates", 2020.

    >>> both = gtx.graft(gtx.scale_by_shampoo(), gtx.scale_by_adam())
    >>> tx = gtx.chain(both, gtx.scale_by_lr(1e-3))
    """

    direction: Transform = required(cleaned(clean_transform))
    magnitude: Transform = required(cleaned(clean_transform))

    def validate(self) -> None:
        for name in ("direction", "magnitude"):
            rules = rules_of(getattr(self, name))
            roles = [rule.role for rule in rules]
            if len([rule for rule in rules if isinstance(rule, Gate)]) > roles.count("fallback"):
                raise ValueError(
                    f"graft: {name} holds a gate, such as accumulate; put it around graft"
                )
            if "rate" in roles:
                raise ValueError(
                    f"graft: {name} holds a learning rate, as presets do; use the rule alone, such "
                    "as scale_by_adam(), or identity() for SGD, and put scale_by_lr after graft"
                )

    def runs_beside(self) -> Transform:
        return self.magnitude

    def runs_after(self) -> Transform:
        return self.direction

    def measure(self, g: Tensor, x: View) -> dict[str, Norm]:
        return {"own": Norm(g, per_leaf=True), "wanted": Norm(x.beside, per_leaf=True)}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"factor": safe_div(x.wanted, x.own)}

    def apply(self, g: Tensor, x: View) -> Step:
        return g * x.factor, {}
