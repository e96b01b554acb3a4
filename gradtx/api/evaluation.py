"""Weights that only a chain's state has: those to evaluate with, and masters."""

from __future__ import annotations

from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from gradtx.api.transform import Transform
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import from_local
from gradtx.core.trees.leaves import Leaves, flatten_tensors, is_trainable
from gradtx.routing.nested import inner_rules
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.placement import placed
from gradtx.state.schema import State, check, initial_stage
from gradtx.state.upgrade import upgraded
from gradtx.step.arguments import refuse_freed
from gradtx.step.direct import load
from gradtx.step.lower import lower
from gradtx.step.plan import MethodCall, Plan
from gradtx.step.whole.frame import Frame, WholeLeaf

T = TypeVar("T")


def _read(leaf: WholeLeaf, call: MethodCall, name: str) -> object:
    """`x.name` in `evaluated`, which gets its scalars in the leaf's dtype."""
    found = leaf.lookup(call, name)
    if isinstance(found, Tensor) and found.is_floating_point() and name in call.on.stage.tallies:
        return moved(found, leaf.form.device, leaf.dtype)
    return moved(found, leaf.form.device) if isinstance(found, Tensor) else found


def _evaluation_weights(route: Route, plan: Plan, state: State) -> dict[int, Tensor]:
    """For each leaf that has any, in the working dtype. The last stage that offers some wins."""
    found: dict[int, Tensor] = {}
    params = route.leaves.tensors
    for on in [on for on in plan.stages.values() if on.stage.rule.evaluates]:
        stage, held = on.stage, load(on, state, plan.device)
        tallies = {
            k._replace(phase="prepared"): v for k, v in held.items() if k.name in stage.tallies
        }
        frame = Frame(plan, params, state, tallies, (), {})
        for i in route.unfrozen(stage.members):
            leaf = WholeLeaf(frame, i)
            values = stage.rule.evaluated(
                stage.view(partial(_read, leaf, MethodCall(on, "evaluated")))
            )
            if values is not None:
                values = torch.where(leaf.param().isinf(), leaf.param(), values)
                found[i] = from_local(values, params[i])
    return found


def refuse_inner_evaluation(route: Route) -> None:
    """Raise if a stage's own functions run a chain that has weights to evaluate with."""
    for stage in route.stages:
        if stage.tree_rule is None or stage.rule.evaluates:
            continue
        for rule in inner_rules(route, stage, partial(initial_stage, route, stage)):
            if rule.evaluates:
                raise ValueError(
                    f"{type(rule).__name__} is inside {stage.name}, where the weights that it "
                    f"keeps for evaluation cannot be reached; move it out, or around {stage.name}"
                )


def _lowered(route: Route, stages: list[Stage] | None, state: State) -> tuple[Plan, State]:
    state = upgraded(route, state)
    stages = check(route, state, stages)
    refuse_freed(route.leaves, state)
    return lower(route, stages), placed(route.leaves, stages, state)


def evaluated(route: Route, stages: list[Stage] | None, state: State) -> dict[int, Tensor]:
    """A copy of the evaluation weights of each leaf that has any, in its own dtype."""
    found = _evaluation_weights(route, *_lowered(route, stages, state))
    return {i: values.to(route.leaves.forms[i].dtype, copy=True) for i, values in found.items()}


def widened(values: Tensor, param: Tensor) -> Tensor:
    """A copy of a leaf's values in its dtype, or in float32 in place of a narrower float."""
    wide = torch.promote_types(param.dtype, torch.float32) if is_trainable(param) else param.dtype
    return values.to(wide, copy=True)


def masters(
    route: Route, stages: list[Stage] | None, state: State, evaluating: bool = False
) -> list[Tensor]:
    """A copy of each leaf in all the bits that are known of it, and 32 at least if it is a float.

    If the leaves are `evaluating`, they hold their evaluation weights.
    """
    (plan, state), params = _lowered(route, stages, state), route.leaves.tensors
    found = _evaluation_weights(route, plan, state) if evaluating else {}
    frame = Frame(plan, params, state, {}, (), {})
    for i in plan.masters.keys() - found.keys():
        found[i] = from_local(WholeLeaf(frame, i).param(), params[i])
    return [widened(found.get(i, param), param) for i, param in enumerate(params)]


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
    refuse_inner_evaluation(route)
    flat |= {route.leaves.paths[i]: values for i, values in evaluated(route, None, state).items()}
    return spec.unflatten(flat.values())  # type: ignore[return-value]


def master_params(tx: Transform, state: State, params: T) -> T:
    """A copy of `params` with float32 in place of 16 bits, and the digits that `tx` has kept.

    See `keep_master_weights`. An `Optimizer` has a method of the same name.

    >>> tx = gtx.chain(gtx.sgd(2**-10), gtx.keep_master_weights())
    >>> params = torch.ones((), dtype=torch.bfloat16)
    >>> update, state = tx.update(torch.ones(()), tx.init(params), params)
    >>> params = gtx.apply_updates(params, update)
    >>> params, gtx.master_params(tx, state, params)
    (tensor(1., dtype=torch.bfloat16), tensor(0.9990))
    """
    flat, spec = flatten_tensors(params, "params")
    route = tx._routed(Leaves(flat))
    flat.update(zip(route.leaves.paths, masters(route, None, state), strict=True))
    return spec.unflatten(flat.values())  # type: ignore[return-value]
