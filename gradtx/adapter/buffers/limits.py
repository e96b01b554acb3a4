"""The set-ups in which the buffers' averages would not fit the weights' averages."""

from __future__ import annotations

from torch import nn

from gradtx.adapter.names import ParameterNames
from gradtx.core.trees.leaves import listing
from gradtx.core.trees.names import named_tensors
from gradtx.parts.holding import holding_of
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage


def averaging_stage(route: Route) -> Stage | None:
    return next((stage for stage in route.stages if "buffers" in stage.needs), None)


def model_for(stage: Stage, names: ParameterNames) -> nn.Module:
    if names.model is None:
        raise ValueError(
            f"{stage.name} has use_buffers=True, but the optimizer has no module to find buffers "
            "in; build it on the model itself, or pass names=model"
        )
    return names.model


def _refuse_left_out(stage: Stage, paths: list[str], way_out: str) -> None:
    if paths:
        raise ValueError(
            f"{stage.name} has use_buffers=True, but the buffers would not fit the weights that "
            f"are trained outside that average: {listing(paths, 3)}; {way_out}"
        )


def refuse_partial_average(route: Route, names: ParameterNames) -> None:
    """Raise unless the buffers and all the optimizer's parameters get the same average."""
    if (stage := averaging_stage(route)) is None:
        return
    leaves = route.leaves
    if (holding := holding_of([{"params": leaves.tensors}], names)) is not None:
        raise ValueError(
            f"{stage.name} has use_buffers=True, which needs the whole model, but {holding.what}. "
            "Pass names=model under plain DDP, or shard with FSDP2 (fully_shard)"
        )
    model_for(stage, names)
    later = {i for s in route.stages[stage.index + 1 :] if s.rule.evaluates for i in s.members}
    averaged = set(stage.members) - later
    _refuse_left_out(
        stage,
        [leaves.paths[i] for i in route.unfrozen(route.stages[0].members) if i not in averaged],
        "set the option on one average around the whole chain, or give each module an optimizer",
    )


def refuse_other_parameters(route: Route, names: ParameterNames) -> None:
    """At a start: raise if the model trains others too, whose optimizer could swap its buffers."""
    if (stage := averaging_stage(route)) is None:
        return
    own, named = set(map(id, route.leaves.tensors)), named_tensors(model_for(stage, names))
    others = [name for name, param in named if param.requires_grad and id(param) not in own]
    _refuse_left_out(
        stage,
        [name for name in others if name in names.elsewhere],
        "give them to this optimizer, or call requires_grad_(False) on them, or pass as names= "
        "only the module that it trains",
    )
