"""Finding the chains inside an optimizer that a trainer has wrapped."""

from __future__ import annotations

from collections.abc import Iterable

from gradtx.adapter.base import ChainOptimizer
from gradtx.addons.branch import Branch
from gradtx.addons.wrap import wrap
from gradtx.core.trees.leaves import Leaves
from gradtx.routing.route import Route
from gradtx.state.events import heard


def _inside(optimizer: object) -> object:
    if isinstance(optimizer, wrap):
        return optimizer.inner
    if isinstance(optimizer, Branch):
        return optimizer.whole
    if isinstance(optimizer, ChainOptimizer):
        return None
    # Accelerate, DeepSpeed and most others use the first name, and torch's ZeRO the second.
    return getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)


def chains_in(optimizers: Iterable[object]) -> list[ChainOptimizer]:
    """Each `Optimizer` and `wrap` among these optimizers or inside them, once, outer ones first."""
    found: dict[int, ChainOptimizer] = {}
    for optimizer in optimizers:
        while optimizer is not None:
            if isinstance(optimizer, ChainOptimizer):
                found.setdefault(id(optimizer._run_state), optimizer)
            optimizer = _inside(optimizer)
    return list(found.values())


def route_of(chain: ChainOptimizer) -> Route:
    """Its stages, without their leaves."""
    return chain.tx._routed(Leaves({}))


def needs_metric(chain: ChainOptimizer) -> bool:
    """Whether it listens for `observe(metric=...)`, as `reduce_on_plateau` does."""
    return "metric" in heard(route_of(chain))
