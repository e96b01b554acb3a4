"""Running averages that start at 0, and the correction of that bias."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import Rule, View, is_scheduled, safe_sqrt

#: Appended to a scheduled decay's name, for the state that follows its average's total weight.
WEIGHT = "#weight"
#: In place of a weight that was not followed. The decay is then taken to have been constant.
UNKNOWN = -1.0


def averaged(mean: Tensor, new: Tensor, decay: Tensor) -> Tensor:
    """The next exponential average. `lerp` would overflow on huge values of opposite signs."""
    return mean * decay + new * (1 - decay)


def averaged_square(mean: Tensor, new: Tensor, decay: Tensor) -> Tensor:
    """The same for `new^2`, weighted before it is squared, so that it overflows later."""
    return mean * decay + new * (1 - decay) * new


def debiased_root(v: Tensor, weight: Tensor, eps_root: Tensor | None = None) -> Tensor:
    """`sqrt(v / weight + eps_root)`. The quotient itself could overflow."""
    padded = v if eps_root is None else v + eps_root * weight
    return safe_sqrt(padded) * weight.rsqrt()


def weight_key(decay: str) -> str:
    return decay.replace(".", "") + WEIGHT


def known_weight(weight: Tensor, decay: Tensor, count: Tensor) -> Tensor:
    """The total weight of `count` values, which is `weight` unless that is `UNKNOWN`."""
    return torch.where(weight < 0, 1 - decay**count, weight)


def as_divisor(weight: Tensor) -> Tensor:
    """While a decay is 1, its average and its weight are both 0."""
    return torch.where(weight == 0, 1.0, weight)


class Debiasing(Rule):
    """A rule that divides exponential averages by the total weight of the values in them.

    That is `1 - decay^t` for a constant decay. For a scheduled one it is kept as a tally.
    """

    counts = True

    def debiased(self) -> Sequence[str]:
        """The decays of those averages: hyperparameters, with a tuple's parts as `betas.0`."""
        return ("betas.0", "betas.1")

    def values_seen(self, x: View) -> Tensor:
        """How many values the averages have after this step."""
        return x.count

    def _is_scheduled(self, decay: str) -> bool:
        field, _, part = decay.partition(".")
        given = getattr(self, field)
        return is_scheduled(given[int(part)] if part else given)

    def _scheduled(self) -> list[str]:
        return [decay for decay in self.debiased() if self._is_scheduled(decay)]

    def tallies(self) -> Mapping[str, float]:
        return {weight_key(decay): UNKNOWN for decay in self._scheduled()}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {weight_key(decay): self.next_weight(x, decay) for decay in self._scheduled()}

    def last_weight(self, x: View, decay: str) -> Tensor:
        """An average's weight before this step, for `prepare` and `derive`."""
        beta, earlier = getattr(x, decay), (self.values_seen(x) - 1).clamp(min=0)
        if self._is_scheduled(decay):
            return known_weight(getattr(x, weight_key(decay)), beta, earlier)
        return 1 - beta**earlier

    def next_weight(self, x: View, decay: str) -> Tensor:
        """Its weight after this step, for `prepare` and `derive`."""
        beta, count = getattr(x, decay), self.values_seen(x)
        if self._is_scheduled(decay):
            return torch.where(count > 0, beta * self.last_weight(x, decay) + (1 - beta), 0.0)
        return 1 - beta**count

    def weight(self, x: View, decay: str) -> Tensor:
        """The same for `apply`, to divide by."""
        beta, count = getattr(x, decay), self.values_seen(x)
        if self._is_scheduled(decay):
            return as_divisor(known_weight(getattr(x, weight_key(decay)), beta, count))
        return 1 - beta**count

    def weights(self, x: View) -> list[Tensor]:
        """`weight` for each decay in `debiased`."""
        return [self.weight(x, decay) for decay in self.debiased()]

    def upgraded(self, held: dict[str, Any]) -> dict[str, Any]:
        """With a weight for the scheduled decays, and no other."""
        wanted, counts = [weight_key(decay) for decay in self._scheduled()], held.get("count")
        stale = [k for k in held if k.endswith(WEIGHT) and k not in [*wanted, *self.shared()]]
        lacking = [key for key in wanted if counts and key not in held]
        if not (stale or lacking):
            return held
        new = {key: entry for key, entry in held.items() if key not in stale}
        for key in lacking:
            new[key] = {path: unknown_like(count) for path, count in held["count"].items()}
        return new


def unknown_like(count: Tensor) -> Tensor:
    return torch.full_like(count, UNKNOWN, dtype=torch.float64)
