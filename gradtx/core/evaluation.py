"""The weights to evaluate with, for chains that train on others."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.form import dressed
from gradtx.core.leafwise import Leafwise
from gradtx.core.route import Route
from gradtx.core.state import State, check
from gradtx.core.transform import Transform
from gradtx.core.tree import flatten_tensors

T = TypeVar("T")


def evaluated(route: Route, state: State) -> dict[int, Tensor]:
    """The evaluation weights of each leaf that has any. The last stage that offers some wins."""
    found: dict[int, Tensor] = {}
    for stage in [stage for stage in check(route, state) if stage.rule._evaluates()]:
        held = state.get(stage.name, {})
        scalars = {
            (stage.name, name): sc.gather(route, stage, held, name) for name in stage.tallies
        }
        nothing: Any = dict.fromkeys(
            [stage.index, *stage.taps.values()], [None] * len(route.leaves)
        )
        leafwise = Leafwise(route, stage, held, scalars, nothing)
        for i in route.unfrozen(stage.members):
            param, values = route.leaves.tensors[i], stage.rule.evaluated(leafwise.view(i))
            if values is not None:
                found[i] = dressed(values, param).to(param.dtype, copy=True)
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
    route = tx._routed(flat)
    flat |= {route.leaves.paths[i]: values for i, values in evaluated(route, state).items()}
    return spec.unflatten(flat.values())  # type: ignore[return-value]
