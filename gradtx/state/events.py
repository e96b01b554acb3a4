"""What happens to a state between steps: `observe` and `metrics`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import Adaptive, as_scalar, values_in
from gradtx.core.tensors.device import moved, scalar_device
from gradtx.core.tensors.form import blank
from gradtx.core.trees.leaves import listing
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, key_of
from gradtx.state.schema import State, adaptives, copy_containers


def _held_labels(stage: Stage, held: dict[str, Any], name: str) -> list[Any]:
    """The groups that the state has a value of `name` for: without leaves, routing cannot tell."""
    if not stage.labelled:
        return [None] if name in held else []
    return [key[len(name) + 1 :] for key in held if key.startswith(f"{name}/")]


def _require(route: Route, state: State) -> None:
    names = {stage.name for stage in route.stages}
    foreign = [name for name in state if name not in names]
    lacking = [
        stage.name
        for stage in route.running(state)
        if stage.shared and stage.labels and stage.name not in state
    ]
    if foreign or lacking:
        raise ValueError(
            f"this state was not made for this chain: they differ in {listing(foreign + lacking)}"
        )


def heard(route: Route) -> list[str]:
    """The events that some stage listens for."""
    events: list[str] = []
    for stage in route.stages:
        events += stage.events
        for given in stage.hypers.values():
            for value in values_in(given):
                if isinstance(value, Adaptive):
                    events += list(value.events)
    return events


def observe(route: Route, state: State, events: dict[str, Any], shrink: bool = False) -> State:
    """The state after `events`. Entries that they do not touch are the same tensors.

    With `shrink`, a slot that a stage no longer needs takes no memory. That changes its strides,
    which would make a compiled `update` compile again.
    """
    _require(route, state)
    known = heard(route)
    for event in events:
        if event not in known:
            listens = listing(sorted(set(known))) or "no events"
            raise TypeError(f"no stage listens for {event!r}; this chain listens for {listens}")
    new = copy_containers(state)
    for stage in route.stages:
        if stage.name not in new:
            continue
        held = new[stage.name]
        mine = {event: events[event] for event in stage.events if event in events}
        changed = stage.rule.hear(held, mine) if mine else {}
        for key, entry in changed.items():
            if isinstance(entry, dict):
                empty = blank if shrink else torch.zeros_like
                entry = {p: empty(held[key][p]) if t is None else t for p, t in entry.items()}
            held[key] = entry
        for group, adaptive, keys in adaptives(stage, _held_labels(stage, held, "step")):
            if any(event in events for event in adaptive.events):
                step = held[key_of("step", group)]
                step = as_scalar(step, scalar_device(step.device))
                memory = {k: moved(held[key], step.device) for k, key in keys.items()}
                memory = adaptive.hear(step, memory, events)
                held.update({key: memory[k].to(held[key].dtype) for k, key in keys.items()})
    return new


def metrics(route: Route, state: State) -> dict[str, Tensor]:
    """Copies of the reported values, so that a later in-place step leaves them alone."""
    _require(route, state)
    found: dict[str, Tensor] = {}
    for stage in route.stages:
        held = state.get(stage.name, {})
        for name, scalar in stage.reports.items():
            for group in _held_labels(stage, held, scalar):
                suffix = "".join(
                    [f"/{part}" for part in (*stage.branch, group) if part is not None]
                )
                key, repeat = name + suffix, 1
                while key in found:
                    repeat += 1
                    key = f"{name}_{repeat}{suffix}"
                found[key] = held[key_of(scalar, group)].clone()
    # A rate may live on the CPU while a norm is on the device, but users stack and reduce them.
    devices = [value.device for value in found.values() if not value.is_cpu]
    return {key: moved(value, devices[0]) for key, value in found.items()} if devices else found
