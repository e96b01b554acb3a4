"""The weights to evaluate with, for chains that train on others."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor

from gradtx.api.transform import Transform
from gradtx.core.form import from_local
from gradtx.core.tree import Leaves, flatten_tensors
from gradtx.plan.frame import Frame, WholeLeaf
from gradtx.plan.interpreter import load
from gradtx.plan.lower import lower
from gradtx.plan.placement import placed
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage
from gradtx.plan.state import State, check

T = TypeVar("T")


def evaluated(route: Route, stages: list[Stage] | None, state: State) -> dict[int, Tensor]:
    """The evaluation weights of each leaf that has any. The last stage that offers some wins."""
    found: dict[int, Tensor] = {}
    stages, params = check(route, state, stages), route.leaves.tensors
    plan, state = lower(route, stages), placed(route.leaves, stages, state)
    for on in [on for on in plan.stages.values() if on.stage.rule.evaluates]:
        stage, held = on.stage, load(plan, on, state)
        tallies = {
            k._replace(role="prepared"): v for k, v in held.items() if k.name in stage.tallies
        }
        frame = Frame(plan, params, state, tallies, {})
        for i in route.unfrozen(stage.members):
            param, values = params[i], stage.rule.evaluated(WholeLeaf(frame, i).view(on))
            if values is not None:
                found[i] = from_local(values, param).to(param.dtype, copy=True)
    return found


def eval_params(tx: Transform, state: State, params: T) -> T:
    """The weights to evaluate with: an average where `tx` keeps one, else `params` themselves.

    The adapter's `eval()` and `train()` swap them in and out of the model.

    >>> tx, params = gtx.average_params(gtx.sgd(1.0), decay=None), torch.zeros(())
    >>> state = tx.init(params)
    >>> for _ in range(3):
    ...     update, state = tx.update(torch.ones(()), state, params)
    ...     params = gtx.apply_updates(params, update)
    >>> params, gtx.eval_params(tx, state, params)
    (tensor(-3.), tensor(-2.))
    """
    flat, spec = flatten_tensors(params, "params")
    route = tx._routed(Leaves(flat))
    flat |= {route.leaves.paths[i]: values for i, values in evaluated(route, None, state).items()}
    return spec.unflatten(flat.values())  # type: ignore[return-value]
