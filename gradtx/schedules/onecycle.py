"""The one-cycle policy: up to a peak, and down to far below the start."""

from __future__ import annotations

from numbers import Real
from typing import Any

from torch import Tensor

from gradtx.core.hyper import ANY, Hyper, ScheduleRecord, hyper, whole
from gradtx.core.record import cleaned, required
from gradtx.schedules.piecewise import interpolated


def _clean_share(value: Any, where: str) -> float:
    # It is rounded down to a whole step, so it has no derivative.
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{where} must be a plain number from 0 to 1; got {value!r}")
    return float(value)


class linear_onecycle_schedule(ScheduleRecord):
    """Three lines: from `peak_value / div_factor` to the peak, back, and down by a last factor.

    They end at the shares `pct_start`, `pct_final` and 1 of `transition_steps`. As in Optax, where
    two end on the same step only the later one's factor applies. Smith and Topin,
    "Super-Convergence: Very Fast Training of Neural Networks Using Large Learning Rates", 2019.

    >>> float(gtx.linear_onecycle_schedule(100, peak_value=1.0)(30))
    1.0
    """

    transition_steps: int = required(whole())
    peak_value: Hyper = required(hyper(within=ANY))
    pct_start: float = cleaned(_clean_share, 0.3)
    pct_final: float = cleaned(_clean_share, 0.85)
    div_factor: Hyper = hyper(25.0, "(0, inf)")
    final_div_factor: Hyper = hyper(1e4, "(0, inf]")

    def validate(self) -> None:
        if self.pct_start >= self.pct_final:
            raise ValueError(
                f"linear_onecycle_schedule: pct_start ({self.pct_start}) is where the rate peaks, "
                f"so it must be below pct_final ({self.pct_final})"
            )

    def at(self, step: Tensor, x: Any) -> Tensor:
        scales = {
            int(self.pct_start * self.transition_steps): x.div_factor,
            int(self.pct_final * self.transition_steps): 1 / x.div_factor,
            self.transition_steps: 1 / x.final_div_factor,
        }
        return interpolated("linear", step, x.peak_value / x.div_factor, scales)


class cosine_onecycle_schedule(ScheduleRecord):
    """Half a cosine from `peak_value / div_factor` to the peak, and half a cosine down.

    It peaks at the share `pct_start` of `transition_steps`, and ends at its first value over
    `final_div_factor`; torch's `OneCycleLR` does both one step earlier. Smith and Topin,
    "Super-Convergence: Very Fast Training of Neural Networks Using Large Learning Rates", 2019.

    >>> float(gtx.cosine_onecycle_schedule(100, peak_value=1.0)(30))
    1.0
    """

    transition_steps: int = required(whole())
    peak_value: Hyper = required(hyper(within=ANY))
    pct_start: float = cleaned(_clean_share, 0.3)
    div_factor: Hyper = hyper(25.0, "(0, inf)")
    final_div_factor: Hyper = hyper(1e4, "(0, inf]")

    def validate(self) -> None:
        if self.pct_start == 1:
            raise ValueError("cosine_onecycle_schedule: pct_start must be below 1, to leave a fall")

    def at(self, step: Tensor, x: Any) -> Tensor:
        scales = {
            int(self.pct_start * self.transition_steps): x.div_factor,
            self.transition_steps: 1 / (x.div_factor * x.final_div_factor),
        }
        return interpolated("cosine", step, x.peak_value / x.div_factor, scales)
