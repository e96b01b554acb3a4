"""The settings of a trainer that fight a chain."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import ReduceLROnPlateau

from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.groups.table import is_written
from gradtx.adapter.names import params_in
from gradtx.addons.scheduler import PassiveLR
from gradtx.addons.unwrapping import chains_in, route_of
from gradtx.core.hyper import is_scheduled, values_in
from gradtx.routing.stage import Stage


class Setting(NamedTuple):
    """Something that a trainer is set to do, in that trainer's words."""

    name: str
    #: How to turn it off.
    way_out: str


def _has_limit(stage: Stage) -> bool:
    """A clip's first hyperparameter is its limit. A user's rule may have that in its code."""
    if not stage.hypers:
        return stage.per_example or not stage.vouched
    limits = values_in(next(iter(stage.hypers.values())))
    return any(limit is not None and not _is_infinite(limit) for limit in limits)


def _is_infinite(limit: object) -> bool:
    return isinstance(limit, float) and limit == math.inf


def _makes_updates(stage: Stage) -> bool:
    """Whether what leaves a stage is no longer a gradient, as after Adam or the rate."""
    if stage.role is None and not (stage.opens or stage.watches):
        return stage.has_slots or stage.matrix_rule is not None
    return stage.role == "rate"


def _on_gradients(chain: ChainOptimizer) -> list[Stage]:
    """The stages that get a gradient for at least one leaf."""
    found: list[Stage] = []
    past: set[int] = set()
    for stage in chain._run_state.route(chain).stages:
        if stage.hidden:
            continue
        if not past.issuperset(stage.chosen):
            found.append(stage)
        if _makes_updates(stage) and not stage.idle:
            past.update(stage.chosen)
    return found


def _refuse_in_backward(chain: ChainOptimizer, setting: Setting) -> None:
    if chain._run_state.hooks is not None:
        raise ValueError(
            f"{setting.name} works on the gradients after backward, but with in_backward=True the "
            f"weights have been stepped by then; {setting.way_out}, or leave in_backward=False"
        )


def refuse_clip(chains: Iterable[ChainOptimizer], clip: Setting) -> None:
    """Raise if a chain must see the gradients as they were before the trainer clipped them."""
    for chain in chains:
        _refuse_in_backward(chain, clip)
        for stage in _on_gradients(chain):
            if stage.role == "clip" and not stage.idle and _has_limit(stage):
                raise ValueError(
                    f"{clip.name} clips the gradients, and the chain's {stage.name} would clip "
                    f"them again; {clip.way_out}, or drop that stage"
                )
            if stage.opens and stage.measures and stage.hypers:
                raise ValueError(
                    f"{clip.name} clips the gradients, so the chain's {stage.name} would never see "
                    f"a large one; {clip.way_out}, and put the clip inside that stage"
                )


def refuse_accumulation(chains: Iterable[ChainOptimizer], accumulation: Setting) -> None:
    """Raise if a chain cannot take gradients that the trainer has accumulated."""
    for chain in chains:
        _refuse_in_backward(chain, accumulation)
        for stage in route_of(chain).stages:
            if stage.accumulates and getattr(stage.rule, "every", None) != 1:
                raise ValueError(
                    f"{accumulation.name} accumulates the gradients, and the chain's {stage.name} "
                    f"would accumulate them again; {accumulation.way_out}, or drop that stage"
                )


def refuse_scaler(chains: Iterable[ChainOptimizer], scaler: Setting) -> None:
    """Raise if a chain cannot wait for a `GradScaler`."""
    for chain in chains:
        _refuse_in_backward(chain, scaler)


def schedules_rate(optimizer: Any) -> bool:
    """Whether a chain sets the rate of some group, with a schedule or a plateau."""
    return any(is_written(group, "lr") for group in optimizer.param_groups)


def _scales_by_schedule(optimizer: Any) -> bool:
    """Whether a chain multiplies the steps of some of an optimizer's parameters by a schedule."""
    params = set(params_in(optimizer.param_groups))
    for chain in chains_in([optimizer]):
        route = chain._run_state.route(chain)
        for stage in route.stages:
            scales = stage.role == "signed" and is_scheduled(tuple(stage.hypers.values()))
            if scales and any(route.leaves.tensors[i] in params for i in stage.members):
                return True
    return False


def refuse_schedulers(schedulers: Sequence[Any], way_out: str) -> None:
    """Raise if a scheduler drives a rate that a chain schedules too."""
    for scheduler in schedulers:
        optimizer = getattr(scheduler, "optimizer", None)
        if isinstance(scheduler, PassiveLR) or not chains_in([optimizer]):
            continue
        # A plateau beside a factor, such as a warm-up, is no second schedule over the steps.
        counts_steps = not isinstance(scheduler, ReduceLROnPlateau)
        if schedules_rate(optimizer) or (counts_steps and _scales_by_schedule(optimizer)):
            raise ValueError(
                f"the trainer's {type(scheduler).__name__} schedules the rate, and so does the "
                f"chain; {way_out}, or give the chain a constant rate"
            )
