"""The checks that only a whole chain can fail, since a further stage could mend what they find.

They are made when a run starts, and not on every route, so that an older run can still be opened
and given another chain.
"""

from __future__ import annotations

from gradtx.routing.route import Route
from gradtx.routing.stage import Stage


def check_whole_chain(route: Route, in_optimizer: bool = False) -> None:
    """Raise if a chain would not train. `in_optimizer`, its updates are known to be the steps."""
    _refuse_penalty_on_steps(route, in_optimizer)
    _refuse_lost_steps(route)
    if not in_optimizer:
        _refuse_buffers(route)


def may_flip(stage: Stage) -> bool:
    """Whether a stage may turn a gradient into a step downhill. A user's need not say so."""
    return stage.role in ("rate", "flip", "signed") or (stage.role is None and not stage.vouched)


def _refuse_penalty_on_steps(route: Route, in_optimizer: bool) -> None:
    flips: dict[int, Stage] = {}
    penalties: dict[int, Stage] = {}
    for stage in route.stages:
        if stage.role == "penalty" and (in_optimizer or not stage.idle):
            penalties.update({i: stage for i in stage.chosen if i in flips})
        elif may_flip(stage) and not (stage.hidden or stage.watches or stage.opens):
            for i in stage.chosen:
                penalties.pop(i, None)
            # On its own, a user's function and then a penalty may be work on the gradient.
            if in_optimizer or (stage.role is not None and stage.tree_rule is None):
                flips.update({i: stage for i in stage.chosen})
    if penalties:
        i, penalty = next(iter(penalties.items()))
        raise ValueError(
            f"{penalty.name} comes after {flips[i].name} for {route.leaves.paths[i]!r}, and no "
            "later stage changes the sign, so it would push the wrong way: a decay would grow the "
            f"weights. Move it before {flips[i].name}, or end the chain with scale_by_lr (for "
            "decay that the rate does not scale, pass after_lr=True)"
        )


def _refuse_lost_steps(route: Route) -> None:
    coarse = {i: s for s in route.stages if s.rule.master_bits < 32 for i in s.chosen}
    for stage in route.stages:
        leaves = [i for i in stage.chosen if i in coarse] if "tiny_steps" in stage.needs else []
        if leaves:
            masters = coarse[leaves[0]]
            raise ValueError(
                f"{stage.name} learns its rate from steps that start too small for the "
                f"{masters.rule.master_bits} bits that {masters.name} keeps of "
                f"{route.leaves.paths[leaves[0]]!r}, so it would never move; use bits=32"
            )


def _refuse_buffers(route: Route) -> None:
    for stage in route.stages:
        if "buffers" in stage.needs:
            raise ValueError(
                f"{stage.name} has use_buffers=True, but only gradtx.Optimizer(model, tx) can "
                "reach a module's buffers. Here, leave that option out, and put the buffers in "
                "params, with None for their gradients"
            )
