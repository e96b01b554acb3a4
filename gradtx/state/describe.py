"""The table of which leaves get which treatment."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

from tabulate import tabulate
from torch import Tensor

from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, bypassed_gates
from gradtx.state.schema import initial_of_tree, scalar_dtype
from gradtx.state.slots import slots_for

#: What the adapter's groups give a leaf in place of the chain: `{(stage, field): {leaf: value}}`.
Replaced = Mapping[tuple[str, str], Mapping[int, Any]]
#: The roles of the stages that leave an earlier factor in force.
_KEEP_SCALE = ("penalty", "neutral", "finish", "constraint", "final", "fallback")


class Text(str):
    """Text that a prompt or a notebook shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


class TextTable(Text):
    """Text that a notebook shows as an HTML table."""

    html: str

    def _repr_html_(self) -> str:
        return self.html


def _text(value: Any) -> str:
    if isinstance(value, (int, float, Tensor)):
        return f"{value.item() if isinstance(value, Tensor) else value:g}"
    return "none" if value is None else getattr(value, "__name__", None) or repr(value)


def _value(stage: Stage, field: str, i: int, replaced: Replaced) -> Any:
    return replaced.get((stage.name, field), {}).get(i, stage.given(field, i))


class _Rate:
    """The factors of a leaf's learning rate, as the stages come."""

    def __init__(self, bypassed: Collection[str]) -> None:
        self._bypassed = bypassed
        self._factors: list[Any] = []
        #: Whether the updates are a step yet, by a rate or by a `scale` that stands for one.
        self._has_rate = self._is_flipped = False

    def add(self, stage: Stage, place: int, replaced: Replaced) -> None:
        constants = {name: one.values[place] for name, one in stage.constants.items()}
        factor = stage.rule.rate_factor(constants)
        if factor is not None:
            if factor != 1 and any([gate in self._bypassed for gate in stage.gates]):
                factor = f"({factor if isinstance(factor, str) else _text(factor)} or 1)"
            self._factors.append(factor)
            self._is_flipped = self._is_flipped or stage.role in ("flip", "signed")
        elif not (self._has_rate or stage.watches or stage.opens or stage.role in _KEEP_SCALE):
            self._factors, self._is_flipped = [], False
        if stage.role == "rate":
            self._factors.insert(0, _value(stage, "lr", stage.members[place], replaced))
            self._has_rate = True

    def texts(self) -> list[str]:
        if not (self._has_rate or self._is_flipped):
            return []
        product, schedules = 1.0, []
        for factor in self._factors:
            if isinstance(factor, (int, float, Tensor)):
                product *= abs(factor.item() if isinstance(factor, Tensor) else factor)
            else:
                schedules.append(factor if isinstance(factor, str) else _text(factor))
        numbers = [] if schedules and product == 1 else [_text(product)]
        return [" * ".join([*numbers, *schedules])]


def _cells(stage: Stage, place: int, replaced: Replaced) -> dict[str, str]:
    """What a stage adds to a leaf's row."""
    i = stage.members[place]
    group = stage.labels[stage.label_of[i]] if stage.labelled else None
    cells = {"label": "/".join(stage.branch)}
    for field, column in (("max_norm", "clip"), ("weight_decay", "decay")):
        if field in stage.rule._specs:
            cells[column] = _text(_value(stage, field, i, replaced))
    if "decay_mask" in stage.constants and not stage.constants["decay_mask"].values[place]:
        cells.pop("decay", None)
    if "clip" in cells:
        cells["clip"] = f"{group or cells['label'] or 'global'}: {cells['clip']}"
    elif group is not None:
        cells["label"] = "/".join((*stage.branch, group))
    return cells


def _state_bytes(route: Route, stage: Stage, i: int) -> int:
    param, form = route.leaves.tensors[i], route.leaves.forms[i]
    if stage.tree_rule:
        held = initial_of_tree(stage.tree_rule, {route.leaves.paths[i]: param.detach()})
        return sum(t.nbytes for e in held.values() if isinstance(e, dict) for t in e.values())
    forms = slots_for(stage, i, form).forms.values()
    slots = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
    return slots + sum(scalar_dtype(first).itemsize for first in stage.tallies.values())


def describe(
    route: Route,
    max_names: int,
    stages: list[Stage] | None = None,
    replaced: Replaced | None = None,
) -> TextTable:
    """One row for each set of leaves that the chain treats alike."""
    leaves = route.leaves
    stages = route.running(()) if stages is None else stages
    columns = ("label", "clip", "decay", "lr")
    cells: list[dict[str, list[str]]] = [{c: [] for c in columns} for _ in leaves.paths]
    sizes = [0] * len(leaves)
    bypassed = bypassed_gates(stages)
    rates = [_Rate(bypassed) for _ in leaves.paths]
    for stage in stages:
        for place, i in enumerate(stage.members):
            sizes[i] += _state_bytes(route, stage, i)
            rates[i].add(stage, place, replaced or {})
            for column, text in _cells(stage, place, replaced or {}).items():
                if column == "label":
                    cells[i][column] = [max([text, *cells[i][column]], key=len)]
                else:
                    cells[i][column].append(text)
    alike: dict[tuple[str, ...], list[int]] = {}
    for i, cell in enumerate(cells):
        if not any(cell["label"]):  # The clip's groups may be the only labels.
            cell["label"] = [
                t.rpartition(": ")[0] for t in cell["clip"] if not t.startswith("global: ")
            ]
        cell["lr"] = ["frozen"] if i in route.frozen or i in leaves.dormant else rates[i].texts()
        alike.setdefault(tuple(", ".join(cell[c]) or "-" for c in columns), []).append(i)

    def counts(members: Any) -> list[str]:
        elements = sum(leaves.tensors[i].numel() for i in members)
        return [f"{len(members):,}", f"{elements:,}", f"{sum(sizes[i] for i in members):,}"]

    rows = []
    for treatment, members in alike.items():
        names = [" = ".join(leaves.names[i]) or "(the tensor)" for i in members[:max_names]]
        if len(members) > max_names:
            names.append(f"... and {len(members) - max_names} more")
        wrapped = [textwrap.fill(text, 32, break_long_words=False) for text in treatment]
        rows.append(["\n".join(names), *wrapped, *counts(members)])
    rows.append(["total", *[""] * len(columns), *counts(range(len(leaves)))])
    options: dict[str, Any] = {
        "headers": ["parameters", *columns, "leaves", "elements", "state bytes"],
        "colalign": ["left"] * 5 + ["right"] * 3,
        "disable_numparse": True,
    }
    table = TextTable(tabulate(rows, **options))
    html = tabulate(rows, tablefmt="html", **options).replace(">\n", ">")
    table.html = f'<div style="white-space: pre-line">{html}</div>'
    return table
