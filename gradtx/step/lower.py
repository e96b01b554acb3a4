"""Making the plan of a route."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch

from gradtx.core.hyper import is_fixed
from gradtx.core.record import plain_data
from gradtx.routing.route import PATTERN, Route
from gradtx.routing.stage import Stage, key_of
from gradtx.state.schema import adaptives, expected, vector_axes
from gradtx.step import plan as p
from gradtx.step.skips import on_skips


def lower(
    route: Route,
    stages: Sequence[Stage],
    only: str | tuple[str, ...] | None = None,
    overrides: tuple[p.Override, ...] = (),
    previews: tuple[str, ...] = (),
) -> p.Plan:
    """The plan that runs `stages`, on all leaves or on the branches that `only` names.

    The stages named in `previews` also work out their next learning rate.
    """

    def make() -> p.Plan:
        return _lower(route, stages, route.included(only), overrides, set(previews))

    if torch.compiler.is_compiling():
        return make()
    return route.derived(("plan", tuple(stages), only, overrides, previews), make)


def _lower(
    route: Route,
    stages: Sequence[Stage],
    included: set[int] | None,
    overrides: Sequence[p.Override],
    previews: Collection[str],
) -> p.Plan:
    leaves, overridden = route.leaves, {(o.stage, o.name): o for o in overrides}
    planned: dict[str, p.StagePlan] = {}
    stages = [s for s in stages if included is None or not included.isdisjoint(s.members)]
    on_skip = on_skips(stages)
    for stage in stages:
        previewed = stage.name in previews and _source(stage.hypers["lr"]) == "traced"
        arguments = route, stage, included, overridden, previewed, on_skip[stage.name]
        planned[stage.name] = _stage_plan(*arguments)
    return p.Plan(
        planned,
        tuple(leaves.paths),
        tuple(leaves.forms),
        leaves.device,
        tuple({form.device.type: None for form in leaves.forms}),
        frozenset(route.frozen),
        None if included is None else frozenset(included),
        route.rates,
        {i: on for on in planned.values() if on.stage.keeps_master for i in on.places},
        leaves.has_params,
    )


def _source(given: Any) -> Literal["traced", "called"]:
    # Under torch.compile all is traced in the end, and `plain_data` would only add to the work.
    plain = is_fixed(given) or (not torch.compiler.is_compiling() and plain_data(given) is not None)
    return "traced" if plain else "called"


def _hyperparameter(name: str, given: Any, override: p.Override | None) -> p.Hyperparameter:
    replaced = override is not None and -1 not in override.places
    return p.Hyperparameter(name, None if replaced else _source(given), override)


def _held(route: Route, stage: Stage) -> tuple[p.StoredScalar, ...]:
    paths = tuple([route.leaves.paths[i] for i in stage.members])
    held = [p.StoredScalar(name, paths, "leaf") for name in stage.tallies]
    for name in stage.shared:
        keys = tuple([key_of(name, label) for label in stage.labels])
        held.append(p.StoredScalar(name, keys, "label" if stage.labelled else "stage"))
    for _, _, memory in adaptives(stage, stage.labels):
        held += [p.StoredScalar(key, (key,), "stage") for key in memory.values()]
    return tuple(held)


def _stage_plan(
    route: Route,
    stage: Stage,
    included: set[int] | None,
    overridden: Mapping[tuple[str, str], p.Override],
    previews: bool,
    on_skip: p.OnSkip,
) -> p.StagePlan:
    forms = {} if stage.tree_rule else expected(route, stage)
    slots = {k: v for k, v in forms.items() if isinstance(v, dict) and k not in stage.tallies}
    tensors: dict[str, p.LeafTensor] = {"param": p.PARAM, "position": p.POSITION}
    tensors |= {name: p.TreeInput(stage.name, name) for name in stage.inputs_of("tree")}
    for name, index in stage.taps.items():
        tensors[name] = p.PATTERN if index == PATTERN else p.Updates(index)

    labelled: list[list[int]] = [[] for _ in stage.labels]
    firsts: list[int | None] = [None] * len(stage.labels)
    for place, i in enumerate(stage.members):
        label = stage.label_of.get(i, 0)
        labelled[label].append(place)
        if firsts[label] is None and (included is None or i in included):
            firsts[label] = place

    works = p.live(stage.level) if stage.missing_is_zero else p.active(stage.level)
    hypers = stage.hypers.items()
    return p.StagePlan(
        stage,
        tuple([_hyperparameter(k, v, overridden.get((stage.name, k))) for k, v in hypers]),
        _held(route, stage),
        tensors,
        slots,
        vector_axes(route, stage),
        {i: place for place, i in enumerate(stage.members)},
        tuple([tuple(places) for places in labelled]),
        tuple(firsts),
        works,
        p.active(stage.name) if stage.opens else works,
        on_skip,
        stage.peers is not None or any([route.leaves.forms[i].shard for i in stage.members]),
        previews,
    )
