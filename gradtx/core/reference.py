"""The pure update: each stage in turn, on whole leaves. The engine is tested against this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.arguments import check_gradients, check_inputs, scalar_inputs
from gradtx.core.form import PATTERN, dense_gradient, dressed, pattern_of, working
from gradtx.core.leafwise import Leafwise, Stream
from gradtx.core.route import Route, Stage, key_of
from gradtx.core.state import State, check


def update(
    route: Route, grads: Sequence[Tensor | None], state: State, inputs: dict[str, Any]
) -> tuple[list[Tensor | None], State, sc.Scalars]:
    """Each leaf's update, the next state, and the step's scalars."""
    leaves = route.leaves
    stages = check(route, state)
    check_gradients(route, stages, grads)
    check_inputs(route, inputs)
    included = route.included(inputs.get("only"))

    stream: Stream = []
    for i, (grad, param) in enumerate(zip(grads, leaves.tensors, strict=True)):
        wanted = included is None or i in included
        stream.append(working(dense_gradient(grad, param)) if wanted and grad is not None else None)
    scalars: sc.Scalars = {}
    if any(g is None for g in stream):
        present = torch.tensor([g is not None for g in stream], device=leaves.device)
        scalars["", sc.PRESENT] = scalars["", sc.ACTIVE] = present

    after = {
        name: {
            key: dict(entry) if isinstance(entry, dict) else entry for key, entry in held.items()
        }
        for name, held in state.items()
    }
    running = {stage.index for stage in stages if sc.steps(stage, included)}
    tapped = {index for stage in stages for index in stage.taps.values()}
    streams: dict[int, Stream] = {}
    if PATTERN in tapped:
        pairs = zip(grads, leaves.tensors, strict=True)
        streams[PATTERN] = [None if g is None else working(pattern_of(g, p)) for g, p in pairs]
    for stage in route.stages:
        streams = {index: kept for index, kept in streams.items() if index in tapped}
        streams[stage.index] = stream
        if stage.index not in running:
            continue
        held = state.get(stage.name, {})
        _load(route, stage, held, inputs, scalars)
        sc.prepare(route, stage, scalars)
        leafwise = Leafwise(route, stage, held, scalars, streams)
        if stage.rule._measures():
            sc.total(route, stage, scalars, leafwise.measure())
        sc.derive(route, stage, scalars, included)
        stream, changed = leafwise.apply(inputs)
        _store(route, stage, after.get(stage.name, {}), scalars, changed)

    updates = [
        None if u is None or i in route.frozen else dressed(u, leaves.tensors[i])
        for i, u in enumerate(stream)
    ]
    return updates, after, scalars


def _load(
    route: Route, stage: Stage, held: dict[str, Any], inputs: dict[str, Any], scalars: sc.Scalars
) -> None:
    leaves, me = route.leaves, stage.name
    for name, given in stage.hypers.items():
        values = sc.hyper_by_label(route, stage, name, given, held)
        scalars[me, name] = sc.spread(route, stage, values)
    for name, value in scalar_inputs(stage, inputs, leaves.device).items():
        scalars[me, name] = value
    for name in [*stage.tallies, *stage.shared]:
        scalars[me, sc.held(name)] = sc.gather(route, stage, held, name)


def _store(
    route: Route, stage: Stage, held: dict[str, Any], scalars: sc.Scalars, changed: dict[str, Any]
) -> None:
    for name, entry in changed.items():
        held[name] = {**held[name], **entry} if isinstance(entry, dict) else entry
    for name in [*stage.tallies, *stage.shared]:
        value = scalars.get((stage.name, sc.new(name)))
        if value is None:
            continue
        if name in stage.tallies:
            parts = value.unbind()
            for i in stage.members:
                path = route.leaves.paths[i]
                held[name][path] = _like(parts[i], held[name][path])
        elif stage.labelled:
            for group, part in zip(stage.labels, value.unbind(), strict=True):
                held[key_of(name, group)] = _like(part, held[key_of(name, group)])
        else:
            # A reported hyperparameter may be the caller's own tensor.
            held[name] = _like(value.clone() if name in stage.rule.reports else value, held[name])


def _like(value: Tensor, old: Tensor) -> Tensor:
    """`value`, batched and strided as `old` is, so that a compiled step need not compile again."""
    # Inductor would drop a clone or an added zero, and return a view.
    return torch.where(old == 0, value, value) if torch.compiler.is_compiling() else value
