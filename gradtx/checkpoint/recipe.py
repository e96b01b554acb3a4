"""A checkpoint's record of the run that saved it, and how a chain differs from that.

It follows the stages' names in one text, since a new key would keep older distributed
checkpoints from loading.
"""

from __future__ import annotations

import base64
import inspect
import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import torch

from gradtx.adapter.groups.chain import users
from gradtx.adapter.groups.shown import is_stand_in
from gradtx.adapter.groups.table import is_edited
from gradtx.adapter.names import Group, spans
from gradtx.adapter.parameter_state import STEP, stored
from gradtx.adapter.state import Store, fingerprint
from gradtx.api.transform import Transform
from gradtx.checkpoint.report import LoadReport
from gradtx.combine.gates import CONSECUTIVE
from gradtx.core.hyper import is_scheduled
from gradtx.core.record import Record, same
from gradtx.core.rules.matrices import clean_blocks
from gradtx.core.select import by_param_group, clean_labels, clean_selector, clean_selectors
from gradtx.core.tensors.device import to_host
from gradtx.core.trees.leaves import listing
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, declared
from gradtx.state.carry import Differences

_SELECTING = clean_selector, clean_selectors, clean_labels, clean_blocks
#: Fields that are no part of the maths, or that the state has.
_UNRECORDED = ("process_group", "seed", "max_consecutive_skips")
#: It is no stage, but is recorded among those of each leaf that it stops.
_FREEZE = "freeze"


class StageRecord(TypedDict):
    #: It keeps nothing that matters, so it may be added or removed.
    optional: bool
    #: Its fields as text, where they can be told: the schedules that groups show, and all
    #: that no group holds.
    schedules: dict[str, str]
    options: dict[str, str]


class LeafRecord(TypedDict):
    #: How each stage that had it treated it. None if that was not known, as for a frozen leaf.
    stages: dict[str, str] | None
    #: Its `step`, and each stage's count. None if it had no state.
    counts: dict[str, int] | None


class Recipe(NamedTuple):
    """All but `names` is empty for a checkpoint that has no record."""

    names: list[str]
    stages: dict[str, StageRecord]
    #: The keys of its header.
    keys: list[str]
    #: The numbers that all of its groups had, and those for which one had replaced a schedule.
    numbers: list[str]
    replaced: list[str]
    #: By the index of the leaf that each is for now.
    leaves: dict[int, LeafRecord]
    #: The entries of its header that the record has in their place: see `is_recorded`.
    header: dict[str, int]


def _text(value: Any) -> str | None:
    """None for what cannot be compared between runs, such as a tensor or a user's function."""
    if isinstance(value, (bool, str, type(None), torch.dtype)):
        return repr(value)
    if isinstance(value, (int, float)):
        return f"{value:.12g}"  # The last bits of a computed number differ between machines.
    if inspect.isfunction(value):
        return value.__name__ if value.__module__.startswith("gradtx.") else None
    if isinstance(value, Record) and not isinstance(value, Transform):
        named = {name: getattr(value, name) for name in value._fields}
        changed = {k: v for k, v in named.items() if not same(v, value._fields[k].default)}
        inside = _text(changed)
        return None if inside is None else type(value).__name__ + inside
    if not isinstance(value, (tuple, list, dict)):
        return None
    items = sorted(value.items(), key=str) if isinstance(value, dict) else [("", v) for v in value]
    texts = [(f"{key}=" if key != "" else "", _text(part)) for key, part in items]
    if any(text is None for _, text in texts):
        return None
    return "(" + ", ".join(f"{key}{text}" for key, text in texts) + ")"


def is_optional(stage: Stage) -> bool:
    """Whether it says so, or is a probe, a clip or a guard that skips steps, with no memory."""
    if declared(stage.rule, "optional"):
        return True
    if stage.hidden or stage.tree_rule or stage.has_slots or stage.tallies or stage.draws:
        return False
    if stage.opens:
        return bool(stage.measures) and stage.own_shared.keys() <= {
            CONSECUTIVE,
            *stage.reports.values(),
        }
    return (stage.watches or stage.role in ("clip", "neutral")) and not stage.own_shared


def _stage_record(stage: Stage, in_groups: Collection[str] = ()) -> StageRecord:
    """`in_groups` has the fields for which all of its leaves take their groups' numbers."""
    rule, record = stage.rule, StageRecord(optional=is_optional(stage), schedules={}, options={})
    selectors = [name for name, clean in rule._cleaners if clean in _SELECTING]
    for name in rule._fields:
        value = getattr(rule, name)
        if name in (*selectors, *_UNRECORDED) or (text := _text(value)) is None:
            continue
        if name in rule._specs and rule._specs[name].group and is_scheduled(value):
            record["schedules"][name] = text
        elif name not in in_groups:
            record["options"][name] = text
    return record


def _fields_in_groups(route: Route, groups: Sequence[Group]) -> dict[str, list[str]]:
    """By stage, the fields for which all of its leaves take their groups' numbers."""
    found: dict[str, list[str]] = {}
    for key, stages in users(route).items():
        held = {
            i
            for group, span in zip(groups, spans(groups), strict=False)
            if group.get(key) is not None and not is_stand_in(group[key])
            for i in span
        }
        for stage in stages:
            if groups and held.issuperset(stage.chosen):
                found.setdefault(stage.name, []).append(key)
    return found


def _treatments(route: Route) -> list[dict[str, str] | None]:
    """For each leaf, all that selectors have decided."""
    found: list[dict[str, str]] = [{} for _ in route.leaves.paths]
    for stage in route.stages:
        if stage.hidden:
            continue
        by_group = getattr(stage.rule, "labels", None) == by_param_group
        for place, i in enumerate(stage.members):
            own: dict[str, Any] = {k: one.values[place] for k, one in stage.constants.items()}
            own |= {name: sizes[i] for name, sizes in stage.blocks.items() if i in sizes}
            if stage.labelled and not by_group:
                own["label"] = stage.labels[stage.label_of[i]]
            if i in stage.matrices:
                own["stacked axes"] = stage.matrices[i][0]
            found[i][stage.name] = str(_text(own))
    for i in route.frozen:
        found[i][_FREEZE] = "()"
    return [None if i in route.leaves.dormant else own for i, own in enumerate(found)]


def is_count(key: object) -> bool:
    return key == STEP or (isinstance(key, str) and key.endswith("/count"))


def is_recorded(key: str) -> bool:
    """Whether an entry of the header is a count that format 1 had no key for."""
    return key.endswith(f"/{CONSECUTIVE}")


def _counts(entry: Mapping[str, Any] | None) -> dict[str, int] | None:
    if not entry or STEP not in entry:
        return None
    counts = {key: value for key, value in stored(entry).items() if is_count(key)}
    whole = {k: t for k, t in counts.items() if getattr(t, "dtype", None) is torch.int64}
    return {key: int(to_host(count)) for key, count in whole.items() if not count.ndim}


def as_text(
    route: Route, groups: Sequence[Group], store: Store, header: Mapping[str, Any], is_whole: bool
) -> str:
    """What a checkpoint has under "chain". Unless `is_whole`, the ranks have different leaves.

    `groups` is empty if the chain takes no numbers from them, as under `wrap`.
    """
    in_groups = _fields_in_groups(route, groups)
    shown = [stage for stage in route.stages if not stage.hidden]
    record: dict[str, Any] = {
        "stages": {s.name: _stage_record(s, in_groups.get(s.name, ())) for s in shown},
        "keys": sorted([key for key in header if not is_recorded(key)]),
        "header": {
            key: int(count)
            for key, count in header.items()
            if is_recorded(key) and not count.is_meta
        },
        "numbers": [key for key in users(route) if groups and all(key in g for g in groups)],
        "replaced": [key for key in users(route) if any(is_edited(g, key) for g in groups)],
    }
    if is_whole:
        pairs = zip(_treatments(route), route.leaves.tensors, strict=True)
        leaves = [LeafRecord(stages=own, counts=_counts(store.get(p))) for own, p in pairs]
        record["leaves"] = base64.b64encode(zlib.compress(json.dumps(leaves).encode())).decode()
    return f"{fingerprint(route)}\n{json.dumps(record)}"


def from_text(text: str, order: Sequence[int | None]) -> Recipe:
    """`order` has the present leaf of each saved one."""
    names, separator, rest = text.partition("\n{")
    if not separator:
        return Recipe(names.split(",") if names else [], {}, [], [], [], {}, {})
    try:
        record = json.loads("{" + rest)
        packed = record.get("leaves")
        leaves = json.loads(zlib.decompress(base64.b64decode(packed))) if packed else []
    except (ValueError, zlib.error) as error:
        raise ValueError(f"the checkpoint's record of its recipe is damaged: {error}") from None
    # If the checkpoint has been given other parameters, the record cannot be matched to them.
    pairs = zip(order, leaves, strict=True) if len(order) == len(leaves) else ()
    by_leaf = {i: leaf for i, leaf in pairs if i is not None}
    parts = record["stages"], record["keys"], record["numbers"], record["replaced"]
    return Recipe(names.split(",") if names else [], *parts, by_leaf, record["header"])


def _compare_stage(
    stage: Stage, saved: StageRecord, found: Differences, overridden: list[str]
) -> None:
    now = _stage_record(stage)
    for name, text in now["options"].items():
        if (was := saved["options"].get(name, text)) != text:
            found.mismatched.append(f"{stage.name} had {name}={was}, and now has {text}")
    for name, text in now["schedules"].items():
        if (was := saved["schedules"].get(name, text)) != text:
            overridden.append(f"{stage.name} now has {name}={text}, not the saved run's {was}")


def _moved_leaves(saved: Recipe, route: Route) -> dict[str, list[str]]:
    """By stage, the leaves that it has gained, lost, or treats otherwise."""
    moved: dict[str, list[str]] = {}
    for i, now in enumerate(_treatments(route)):
        was = saved.leaves[i]["stages"] if i in saved.leaves else None
        if was is not None and now is not None:
            for name in {*was, *now}:
                if was.get(name) != now.get(name):
                    moved.setdefault(name, []).append(route.leaves.paths[i])
    return moved


def compare(saved: Recipe, route: Route, report: LoadReport, harmless: Differences) -> set[str]:
    """Note how a chain differs from the saved one. Returns the optional stages of either."""
    stages = {stage.name: stage for stage in route.stages if not stage.hidden}
    optional = {name for name, stage in stages.items() if is_optional(stage)}
    optional |= {name for name, record in saved.stages.items() if record["optional"]}
    names = fingerprint(route).split(",") if stages else []
    if [n for n in names if n not in optional] != [n for n in saved.names if n not in optional]:
        was = ",".join(saved.names)
        report.mismatched.append(f"the stages were {was}, and are now {fingerprint(route)}")
    for name in sorted(optional):
        if name not in saved.names:
            harmless.missing.append(f"the stage {name}, which has been added")
        elif name not in stages:
            harmless.unexpected.append(f"the stage {name}, which has been removed")
    moved = _moved_leaves(saved, route)
    if _FREEZE in moved:
        report.mismatched.append(f"freeze has another mask for {listing(moved[_FREEZE], 4)}")
    for name, stage in stages.items():
        found = harmless if name in optional else report
        if name in saved.stages:
            _compare_stage(stage, saved.stages[name], found, report.overridden)
            if name in moved and not stage.wanting_names:
                found.mismatched.append(
                    f"{name} has another mask, label or layout for {listing(moved[name], 4)}"
                )
    return optional
