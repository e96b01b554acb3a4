"""Explaining a state that has other leaves with a matrix rule than the chain does."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gradtx.core.trees.leaves import listing
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage


def _paths(held: Any) -> set[str]:
    """The leaves for which one stage's state has entries."""
    entries = held.values() if isinstance(held, Mapping) else ()
    return {path for entry in entries if isinstance(entry, Mapping) for path in entry}


def _matrix_branches(route: Route) -> list[Stage]:
    return [stage for stage in route.stages if stage.matrix_rule is not None and stage.branch]


def moved_matrices(route: Route, state: Mapping[str, Any]) -> list[str]:
    """If the matrix rules have other leaves in `state`: which they are, and the way out.

    The same chain can differ so, because it leaves out embeddings only where it knows the model.
    """
    stages = _matrix_branches(route)
    if not stages:
        return []
    had = {path for stage in stages for path in _paths(state.get(stage.name))}
    branches = {stage.branch for stage in stages}
    beside = [s for s in route.stages if s.branch and s.branch not in branches and s.has_slots]
    kept = {path for stage in beside for path in _paths(state.get(stage.name))} - had
    has = route.leaves.names_of([i for stage in stages for i in stage.chosen])
    found = moved_embeddings(route, had)
    if gained := [path for path in has if path in kept]:
        found.append(
            f"the saved run kept {listing(gained)} from {stages[0].name}, as an Optimizer that is "
            "given the model does with embeddings. To go on as that run did, select the other "
            "matrices in matrices="
        )
    return found


def moved_embeddings(route: Route, had: Collection[str]) -> list[str]:
    """The way out, if embeddings that a saved run `had` with a matrix rule now go to another."""
    leaves, stages = route.leaves, _matrix_branches(route)
    chosen = [i for stage in stages for i in stage.chosen]
    gone = sorted(set(had).difference(leaves.names_of(chosen)))
    embeddings = [path for path in gone if leaves.kinds.get(path) == "embedding"]
    if not (stages and embeddings):
        return []
    advice = (
        f"the saved run gave the embedding {listing(embeddings)} to {stages[0].name}, which by "
        "default takes none. To go on as that run did, select all its matrices in matrices=, as in "
        "matrices=lambda path, leaf: leaf.ndim == 2"
    )
    if any([len(leaves.forms[i].shape) > 2 for i in chosen]):
        advice += ", to which you must add those of higher rank"
    return [advice]
