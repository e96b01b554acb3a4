"""What an optimizer keeps besides torch's attributes, as the plain data that its pickle has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gradtx.adapter.buffers.averages import BufferAverages
from gradtx.adapter.groups.shown import as_shown, is_shown, stand_in_for
from gradtx.adapter.groups.table import Link, Number, NumberTable, Row
from gradtx.adapter.names import Group
from gradtx.adapter.run_state import RunState
from gradtx.core.trees.leaves import Leaves

#: The key of that data among an optimizer's pickled attributes.
KEY = "gradtx"
VERSION = 1
R = TypeVar("R", bound=RunState)
_NAMES = ("aliases", "order", "looked_up", "elsewhere", "kinds", "flattened", "may_be_partial")


def _number_as_data(number: Number) -> dict[str, Any]:
    link = None if number.link is None else (number.link.sources, number.link.stamp)
    return {"given": number.given, "chains": number.chains, "link": link}


def _number_from(data: Mapping[str, Any]) -> Number:
    link = None
    if data["link"] is not None:
        link = Link(data["link"][0])
        link.stamp = data["link"][1]
    return Number(data["given"], data["chains"], link)


def as_data(run_state: RunState, groups: Sequence[Group]) -> dict[str, Any]:
    run_state.refuse_open_step()
    names, buffers = run_state.names, run_state.buffers
    names.follow(groups)  # In a copy, parameters and groups that were moved could not be told.
    rows = [
        {
            "is_made": row.is_made,
            "numbers": {key: _number_as_data(number) for key, number in row.numbers.items()},
            "shown": {key: as_shown(value) for key, value in group.items() if is_shown(value)},
        }
        for group, row in zip(groups, run_state.numbers.rows(groups), strict=True)
    ]
    return {
        "version": VERSION,
        "tx": run_state.tx,
        "fused": run_state.fused,
        "master_weights": run_state.master_weights,
        "capturable": run_state.capturable,
        "in_backward": run_state.hooks is not None,
        "names": {name: getattr(names, name) for name in _NAMES},
        "invented_names": sorted(names.invented),
        "groups": rows,
        "rates_for_scheduler": run_state.numbers.rates_for_scheduler,
        "early": run_state.early,
        "evaluating": run_state.evaluating,
        "defaults": run_state.defaults,
        "lazy": run_state.lazy,
        "header": run_state.last_header,
        # A copy must find the buffers of the model that is copied along with it.
        "model": None if buffers is None else buffers.model,
    }


def from_data(cls: type[R], data: Mapping[str, Any], groups: Sequence[Group]) -> R:
    if data["version"] > VERSION:
        raise ValueError(
            f"the optimizer was pickled in format {data['version']}, but this gradtx reads formats "
            f"up to {VERSION}; upgrade gradtx"
        )
    run_state = cls(data["tx"], data["fused"], data["master_weights"], data["capturable"])
    vars(run_state.names).update(data["names"], invented=frozenset(data["invented_names"]))
    rows = []
    for group, row in zip(groups, data["groups"], strict=False):
        rows.append(Row(row["is_made"], {k: _number_from(v) for k, v in row["numbers"].items()}))
        group.update({key: stand_in_for(value) for key, value in row["shown"].items()})
    run_state.numbers = NumberTable(groups[: len(rows)], rows)
    run_state.numbers.rates_for_scheduler = data["rates_for_scheduler"]
    run_state.early, run_state.evaluating = data["early"], data["evaluating"]
    run_state.defaults, run_state.lazy = data["defaults"], data["lazy"]
    run_state.last_header = data["header"]
    if data.get("model") is not None:
        run_state.names.model = data["model"]
        run_state.buffers = BufferAverages.of(run_state.tx._routed(Leaves({})), run_state.names)
    return run_state
