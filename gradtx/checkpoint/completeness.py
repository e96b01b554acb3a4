"""Whether a checkpoint has all that was saved, and has it in range."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.adapter.groups.chain import users
from gradtx.adapter.groups.table import is_edited, is_written
from gradtx.adapter.parameter_state import STEP, as_count, stored
from gradtx.adapter.state import Entry, Store, flat_key, stage_of
from gradtx.checkpoint.pairing import Paired
from gradtx.checkpoint.recipe import Recipe, is_count
from gradtx.core.tensors.device import to_host
from gradtx.routing.route import Route
from gradtx.routing.stage import key_of
from gradtx.state.carry import Differences
from gradtx.state.schema import State

_ADVICE = (
    "torch's distributed loader leaves the state out if a new optimizer's parameters have "
    "gradients, so call zero_grad() before it"
)


def _with_unlisted_counts(
    entry: Entry, recorded: Mapping[str, int] | None, live: Entry, ungated: Collection[str]
) -> Entry:
    """torch's loader for flattened checkpoints hands over only the keys that `opt.state` lists."""
    counts: dict[str, Any]
    if recorded is not None:
        counts = {key: torch.tensor(count, device="cpu") for key, count in recorded.items()}
    elif entry.get(STEP) is live.get(STEP):  # It has read the file into the live tensors.
        counts = {key: count for key, count in live.items() if is_count(key)}
    else:
        counts = {key: entry[STEP] for key in live if key in ungated and STEP in entry}
    return counts | entry


def _with_edited_step(
    entry: Entry, recorded: Mapping[str, int], ungated: Collection[str], path: str
) -> Entry:
    """As in torch, a `step` that was changed in the checkpoint is the count that the maths uses."""
    if STEP not in entry or STEP not in recorded:
        return entry
    step, was = as_count(entry[STEP]), recorded[STEP]
    if step.is_meta or step == was:
        return entry
    behind = [k for k, n in recorded.items() if k != STEP and n == was and entry.get(k) == was]
    if gated := [key for key in behind if key not in ungated]:
        raise ValueError(
            f"the checkpoint's step of {path!r} has changed from {was} to {int(step)} since it was "
            f"saved, but the maths uses {gated[0]!r}; change that too"
        )
    return entry | {key: step.clone() for key in behind}


def _lost_shared(route: Route, saved: Recipe, header: Mapping[str, Any]) -> list[str]:
    present = {stage.name for stage in route.stages}
    removed = saved.stages.keys() - present  # A distributed load does not ask for their keys.
    lost = [key for key in saved.keys if key not in header and not stage_of(key, removed)]
    for stage in route.stages:  # Every format has had the position of a rate's schedule.
        clock = flat_key(stage.name, "step")
        if stage.role == "rate" and stage.name in saved.names and stage.labels and not saved.keys:
            if not any(key.startswith(clock) for key in header):
                lost.append(clock)
    return lost


def _lost_numbers(route: Route, saved: Recipe, paired: Paired) -> list[str]:
    groups, lost = list(paired.groups.values()), []
    for key in users(route):
        if key in saved.numbers and not all(key in group for group in groups):
            lost.append(f"a group's {key}")
        elif key in saved.replaced and any(is_written(group, key) for group in groups):
            if paired.is_distributed and not any(is_edited(group, key) for group in groups):
                lost.append(
                    f"the {key} that a group had in place of its schedule; before a distributed "
                    "load, put a constant there in the new optimizer too"
                )
    return lost


def _has_stepped(route: Route, header: Mapping[str, Any]) -> bool:
    rates = [stage for stage in route.stages if stage.role == "rate"]
    clocks = [header.get(flat_key(s.name, key_of("step", k))) for s in rates for k in s.labels]
    return any(isinstance(clock, Tensor) and to_host(clock) > 0 for clock in clocks)


def complete(
    route: Route,
    saved: Recipe,
    paired: Paired,
    header: Mapping[str, Any],
    live: Store,
    report: Differences,
    harmless: Differences,
) -> dict[int, Entry]:
    """The saved entries, with what a loader left out if that can be restored. Notes the rest."""
    leaves, entries = route.leaves, {}
    gates = {stage.name for stage in route.stages if stage.opens and not stage.hidden}
    ungated = {flat_key(s.name, "count") for s in route.stages if gates.isdisjoint(s.gates)}
    counts = {i: leaf["counts"] for i, leaf in saved.leaves.items() if leaf["counts"] is not None}
    for i, given in paired.entries.items():
        entry = stored(given)
        if paired.is_distributed:
            own = stored(live.get(leaves.tensors[i], {}))
            entry = _with_unlisted_counts(entry, counts.get(i), own, ungated)
        entries[i] = _with_edited_step(entry, counts.get(i, {}), ungated, leaves.paths[i])

    report.missing += map(repr, _lost_shared(route, saved, header))
    report.missing += _lost_numbers(route, saved, paired)
    advice = f"; {_ADVICE}" if paired.is_distributed and not entries else ""
    for i in counts.keys() - entries.keys():
        # That loader drops the state of frozen parameters, which no step reads.
        is_idle = paired.is_distributed and not leaves.tensors[i].requires_grad
        found = harmless if is_idle else report
        found.missing.append(f"the state of {leaves.paths[i]!r}{advice}")
    is_trained = any(param.requires_grad for param in leaves.tensors)
    if advice and not saved.leaves and is_trained and _has_stepped(route, header):
        report.missing.append(f"the state of all parameters{advice}")
    return entries


def refuse_negative_counts(state: State) -> None:
    for stage, held in state.items():
        for key, entry in held.items():
            if key.partition("/")[0] not in ("count", "step"):
                continue
            for path, count in (entry if isinstance(entry, dict) else {None: entry}).items():
                is_number = isinstance(count, Tensor) and not (count.ndim or count.is_meta)
                if is_number and not count >= 0:
                    leaf = "" if path is None else f" of {path!r}"
                    raise ValueError(
                        f"the checkpoint's {flat_key(stage, key)!r}{leaf} is {count.item()}, but a "
                        "count must be 0 or more; the file is damaged"
                    )
