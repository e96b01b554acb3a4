"""Giving a trainer's metric to the chains that wait for one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch.optim import Optimizer

from gradtx.addons.scheduler import PassiveLR
from gradtx.addons.unwrapping import chains_in, needs_metric, route_of
from gradtx.core.hyper import values_in
from gradtx.schedules.plateau import reduce_on_plateau

BY_HAND = "to feed it yourself, give the trainer gradtx.PassiveLR(opt, metric_by_hand=True)"


def clean_monitor(monitor: object) -> str | None:
    if monitor is None or (isinstance(monitor, str) and monitor):
        return monitor
    raise TypeError(f"monitor must be the name of a metric, such as 'val_loss'; got {monitor!r}")


def missing_metric(monitor: str, found: Iterable[str]) -> ValueError:
    return ValueError(
        f"the chain's plateau waits for the metric {monitor!r}, but the trainer has only "
        f"{sorted(found)}; report that metric, or pass one of those as GradtxCallback(monitor=...)"
    )


class Feeder:
    """Feeds the chains of one run, but for those that the user feeds."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Iterable[object]) -> None:
        self._optimizers = optimizers
        self._passive = [one for one in schedulers if isinstance(one, PassiveLR)]
        by_hand = chains_in(one.optimizer for one in self._passive if one.metric_by_hand)
        self._chains = [chain for chain in chains_in(optimizers) if chain not in by_hand]
        self._counts = self._observed()

    def _observed(self) -> list[int]:
        return [chain._run_state.observed["metric"] for chain in self._chains]

    @property
    def is_needed(self) -> bool:
        """It is asked anew each time, since `set_chain` may bring a plateau."""
        return any(map(needs_metric, self._chains))

    def modes(self) -> set[str]:
        """Whether the plateaus look for a "min" or a "max"."""
        stages = [stage for chain in self._chains for stage in route_of(chain).stages]
        given = [value for stage in stages for value in stage.hypers.values()]
        values = [value for one in given for value in values_in(one)]
        return {value.mode for value in values if isinstance(value, reduce_on_plateau)}

    def announce(self, is_feeding: bool) -> None:
        """Tell each `PassiveLR` whether a metric will come."""
        for scheduler in self._passive:
            scheduler._is_fed = is_feeding

    def feed(self, metric: float) -> None:
        if self._observed() != self._counts:
            raise ValueError(
                "something else has called opt.observe(metric=...) during this run, so with "
                f"GradtxCallback the plateau would be fed twice. Drop that call; or, {BY_HAND}"
            )
        for chain in filter(needs_metric, self._chains):
            chain.observe(metric=metric)
        self._counts = self._observed()
        for optimizer in self._optimizers:
            _update_copies(optimizer)


def _update_copies(optimizer: Optimizer) -> None:
    """torch's ZeRO has copies of the groups, whose old rates it would put back before a step."""
    while not hasattr(optimizer, "optim") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if chains := chains_in([getattr(optimizer, "optim", None)]):
        for copy, group in zip(optimizer.param_groups, chains[0].param_groups, strict=True):
            copy.update({key: value for key, value in group.items() if key != "params"})
