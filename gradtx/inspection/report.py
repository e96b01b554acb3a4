"""What `inspect` returns, and how it is shown."""

from __future__ import annotations

import html
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

from gradtx.core.trees.leaves import listing

#: The places that are measured besides the stages. The last is only searched for overflow.
WEIGHTS, GRADIENT, NEXT_WEIGHTS = "weights", "gradient", "next weights"
#: A cell has the deepest colour if it is this many powers of ten from its column's median.
_DECADES = 3
_RED, _BLUE = "220, 50, 32", "0, 90, 181"

#: A value for each leaf or label.
Column = Mapping[str, float]


class NonFinite(NamedTuple):
    """Where a NaN or inf first appears."""

    #: A stage's name, or "weights", "gradient" or "next weights".
    stage: str
    leaf: str
    #: It is in the stage's next state, and the updates are finite.
    in_state: bool = False


@dataclass(frozen=True, repr=False)
class Inspection:
    """What the next step would do, from `opt.inspect()` or `tx.inspect(grads, state, params)`.

    It prints as tables, and a notebook shows it as a heat map. A *row* is a leaf's path, or with
    `by=` a label. An infinite weight counts as 0, since a mask is meant to have them, and a
    complex number as two real ones.

    Attributes:
        rms: `{stage: {row: value}}`, the root mean square of what comes out of each stage. The
            first two entries are "weights" and "gradient".
        largest: The same for the largest magnitude.
        update_to_weight: `{row: value}`, the update's norm over the weights', before any rounding.
        total_update_to_weight: The same for all rows together. None under `wrap`.
        first_nonfinite: The `stage` and `leaf` of the first NaN or inf, and whether that is
            `in_state`; or None.
        infinite: The paths of the leaves that have infinite weights.
        lost: `{path: share}`, for the 16-bit leaves in which rounding would undo the update of most
            elements, even with their masters.
        held_back_by: The gate, such as `skip_nonfinite` or `accumulate`, that would not step.

    >>> tx, params = gtx.sgd(0.5), {"w": torch.ones(4)}
    >>> found = tx.inspect({"w": torch.ones(4)}, tx.init(params), params)
    >>> found.rms["scale_by_lr"], found.total_update_to_weight
    ({'w': 0.5}, 0.5)
    """

    rms: Mapping[str, Column]
    largest: Mapping[str, Column]
    update_to_weight: Column
    total_update_to_weight: float | None
    first_nonfinite: NonFinite | None
    infinite: Sequence[str]
    lost: Column
    held_back_by: str | None

    def as_dict(self) -> dict[str, float]:
        """Plain numbers for a logger, under keys such as `rms/scale_by_adam/head.weight`."""
        flat: dict[str, float] = {}
        for kind, columns in (("rms", self.rms), ("largest", self.largest)):
            for stage, column in columns.items():
                flat |= {f"{kind}/{stage}/{row}": value for row, value in column.items()}
        flat |= {f"update_to_weight/{row}": value for row, value in self.update_to_weight.items()}
        if self.total_update_to_weight is not None:
            flat["update_to_weight"] = self.total_update_to_weight
        return flat | {f"lost/{path}": share for path, share in self.lost.items()}

    def _findings(self) -> list[str]:
        lines = [f"Every {'other ' if self.infinite else ''}value is finite."]
        if (found := self.first_nonfinite) is not None:
            place = f"the output of {found.stage}"
            if found.in_state:
                place = f"the next state of {found.stage}"
            elif found.stage in (WEIGHTS, GRADIENT, NEXT_WEIGHTS):
                place = f"the {found.stage}"
            lines = [f"The first NaN or inf is in {place}, at {found.leaf!r}."]
        if self.infinite:
            lines.insert(0, f"There are infinite weights in {listing(list(self.infinite))}.")
        if self.held_back_by is not None:
            lines.append(f"{self.held_back_by} holds this step back.")
        if self.lost:
            lines.append(
                f"Rounding to 16 bits would lose most of the update of {listing(list(self.lost))}; "
                "end the chain with keep_master_weights(bits=32), or raise the rate."
            )
        if self.total_update_to_weight is not None:
            lines.append(f"The update is {self.total_update_to_weight:.3g} times the weights.")
        return lines

    def _tables(self) -> dict[str, Mapping[str, Column]]:
        ratio = {"update/weight": self.update_to_weight} if self.update_to_weight else {}
        return {"RMS": {**self.rms, **ratio}, "largest": self.largest}

    def __repr__(self) -> str:
        tables = [_table(*one, _plain_cells, str, "simple") for one in self._tables().items()]
        return "\n\n".join([*tables, "\n".join(self._findings())])

    def _repr_html_(self) -> str:
        tables = [
            _table(*one, _coloured_cells, html.escape, "unsafehtml")
            for one in self._tables().items()
        ]
        key = "Red is above the median of its column, and blue below."
        return "".join([*tables, *[f"<p>{html.escape(s)}</p>" for s in [key, *self._findings()]]])


def _table(
    title: str,
    columns: Mapping[str, Column],
    cells_of: Callable[[Column], Mapping[str, str]],
    escaped: Callable[[str], str],
    style: str,
) -> str:
    rows = dict.fromkeys([row for column in columns.values() for row in column])
    cells = [cells_of(column) for column in columns.values()]
    body = [[escaped(row or "(the tensor)"), *[own.get(row, "-") for own in cells]] for row in rows]
    headers = [escaped(text) for text in (title, *columns)]
    alignment = ["left", *["right"] * len(columns)] if body else None
    return tabulate(body, headers, style, colalign=alignment, disable_numparse=True)


def _plain_cells(column: Column) -> dict[str, str]:
    return {row: f"{value:.2e}" if value else "0" for row, value in column.items()}


def _coloured_cells(column: Column) -> dict[str, str]:
    powers = {row: math.log10(value) for row, value in column.items() if 0 < value < math.inf}
    median, cells = statistics.median(powers.values() or [0.0]), {}
    for row, text in _plain_cells(column).items():
        style = "background: #000; color: #fff"
        if math.isfinite(column[row]):
            distance = powers.get(row, median) - median
            depth = min(abs(distance) / _DECADES, 1.0) * 0.8
            style = f"background: rgba({_RED if distance > 0 else _BLUE}, {depth:.2f})"
        cells[row] = f'<div style="padding: 2px 6px; {style}">{text}</div>'
    return cells
