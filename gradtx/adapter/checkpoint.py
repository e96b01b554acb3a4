"""Writing a checkpoint, and reading one in full before anything of it is loaded."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradtx.adapter import state as layout
from gradtx.adapter.counter import COUNTER
from gradtx.adapter.counterparts import stages_by_leaf
from gradtx.adapter.groups import (
    EDITED,
    SCHEDULED,
    STRUCTURE,
    chain_values,
    checked,
    givers,
    is_option,
    is_unheeded,
    is_written,
    users,
)
from gradtx.adapter.origins import Origin, as_number
from gradtx.adapter.pairing import Paired
from gradtx.adapter.parameter_state import stored
from gradtx.adapter.parameters import HEADER, Group, params_in, spans, title
from gradtx.adapter.state import EVALUATING, TRAINING_WEIGHTS, Entry
from gradtx.adapter.versions import VERSIONS, as_saved, default_masters_among
from gradtx.core.record import same
from gradtx.core.tensors.device import has_float64
from gradtx.core.tensors.form import copy_of, is_sharded, placed_like
from gradtx.routing.route import Route
from gradtx.state.carry import Carry, Differences
from gradtx.state.moved import moved_matrices

#: What `wrap` puts before its keys.
WRAP = f"{HEADER}_wrap"


@dataclass
class LoadReport(Differences):
    """How a state differed from what the optimizer needs. It is false if in nothing."""

    #: The saved or given numbers that beat the chain's. They do not make the report true.
    overridden: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)

    def refuse(self) -> None:
        """Raise if anything differs."""
        lines = []
        for kind in ("missing", "unexpected", "mismatched"):
            items = getattr(self, kind)
            lines += [f"  {kind}: {item}" for item in items[:10]]
            if len(items) > 10:
                lines.append(f"  {kind}: {len(items) - 10} more")
        if lines:
            raise ValueError(
                "the checkpoint is from another chain or model, so nothing was loaded; "
                "strict=False loads what matches.\n" + "\n".join(lines)
            )


class Loaded(NamedTuple):
    """Copies of saved state that fits a chain."""

    #: By path.
    entries: dict[str, Entry]
    header: dict[str, Any]


def savable(entries: Mapping[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """An entry or header as a checkpoint has it: a plain dict of its own, of the live tensors.

    Trainers move all of a checkpoint's tensors to the model's device, so if that lacks float64,
    such scalars become Python's numbers.
    """
    if all(has_float64(param.device) for group in groups[:1] for param in group["params"][:1]):
        return stored(entries)
    return {
        key: value.tolist() if isinstance(value, Tensor) and value.dtype is torch.float64 else value
        for key, value in stored(entries).items()
    }


def written(
    groups: Sequence[Group], store: Mapping[Any, Any], header: Mapping[str, Any]
) -> dict[str, Any]:
    """A checkpoint in torch's layout."""
    index = {id(param): i for i, param in enumerate(params_in(groups))}
    filled = [group for group in groups if group["params"]]
    state = {index[id(p)]: savable(entry, filled) for p, entry in store.items() if id(p) in index}
    state |= {key: value for key, value in store.items() if not isinstance(key, Tensor)}
    saved, header = [], savable(header, filled)
    for group, span in zip(groups, spans(groups), strict=True):
        marks = copy.deepcopy(group.get(SCHEDULED, {}))
        # Format 1 has no number for these, and a distributed load refuses keys that a file lacks.
        blanks: Group = {key: {} for key in marks if key != "lr" and is_written(group, key)}
        own = {"params": list(span), HEADER: header, **({SCHEDULED: marks} if marks else {})}
        saved.append({**group, **blanks, **own})
    return {"state": state, "param_groups": saved}


def _copied(value: Any, param: Tensor) -> Any:
    if not isinstance(value, Tensor) or not value.ndim:
        return copy.deepcopy(value)
    if value.shape == param.shape and (is_sharded(value) or is_sharded(param)):
        value = placed_like(value, param)
    return copy_of(value, param.device)


def read_state(
    route: Route,
    entries: Mapping[int, Entry],
    header: Mapping[str, Any],
    report: LoadReport,
    converts: bool = False,
) -> Loaded:
    """The saved state that fits the chain, and what others kept beside it."""
    if header.get("version") not in VERSIONS:
        raise ValueError(
            f"the checkpoint has format version {header.get('version')!r}, but this gradtx "
            f"reads versions up to {VERSIONS[-1]}; upgrade gradtx"
        )
    chain, leaves = layout.fingerprint(route), route.leaves
    if header.get("chain") != chain:
        report.mismatched.append(f"the stages were {header.get('chain')}, and are now {chain}")
    saved_chain = str(header.get("chain")).split(",")
    masters = default_masters_among(layout.stages_with_state(entries, {}), saved_chain)
    stages = {COUNTER, *saved_chain, *masters, *(s.name for s in route.stages)}
    paths, by_leaf = leaves.paths, stages_by_leaf(route)
    by_path = {paths[i]: layout.translated(e, by_leaf[i], paths[i]) for i, e in entries.items()}
    old, others = layout.unflattened(by_path, header, stages)
    old = as_saved(route, old, header["version"], masters)
    report.mismatched += moved_matrices(route, old)
    carry = Carry(route, old, report, copy=True, converts=converts)
    loaded = Loaded(*layout.flattened(carry.taken_by(route.stages)))
    unknown = header.keys() - {"version", "chain", EVALUATING}
    report.unexpected += [repr(key) for key in unknown if not layout.stage_of(key, stages)]
    swapped = {i for stage in route.stages if stage.rule.evaluates for i in stage.members}
    for i in entries:
        path, param = leaves.paths[i], leaves.tensors[i]
        own, what = others.get(path, {}), f"{TRAINING_WEIGHTS!r} of {path!r} (saved after eval())"
        if header.get(EVALUATING) and i in swapped and TRAINING_WEIGHTS not in own:
            report.missing.append(what)
        if TRAINING_WEIGHTS in own and own[TRAINING_WEIGHTS].shape != param.shape:
            report.mismatched.append(
                f"{what} has the shape {tuple(own.pop(TRAINING_WEIGHTS).shape)}"
            )
        for key, value in own.items():
            if str(key).startswith(WRAP):
                report.unexpected.append(f"{key!r} of {path!r}")
            else:
                loaded.entries.setdefault(path, {})[key] = _copied(value, param)
    if header.get(EVALUATING):
        loaded.header[EVALUATING] = True
    return loaded


def refuse_lazy(groups: Sequence[Group], paths: Sequence[str], paired: Paired) -> None:
    params = params_in(groups)
    if lazy := [paths[i] for i in paired.entries if nn.parameter.is_lazy(params[i])]:
        raise ValueError(f"{lazy[0]!r} of a lazy module has no shape yet; load the model first")


def _alike(a: Any, b: Any) -> bool:
    # A rate may have been divided by a ratio.
    floats = isinstance(a, float) and isinstance(b, float)
    return same(a, b) or (floats and math.isclose(a, b, rel_tol=1e-12))


def _homes(paired: Paired, n: int, span: range) -> dict[int, Group]:
    """The saved group of each leaf of a group; for an empty one, that in its place."""
    if not span:
        return dict(enumerate(paired.in_order[n : n + 1], -1))
    return {i: paired.groups[i] for i in span if i in paired.groups}


def _once(groups: Any) -> list[Group]:
    return list({id(group): group for group in groups}.values())


def plain_groups(groups: Sequence[Group], paired: Paired, report: LoadReport) -> list[Group]:
    """Copies of another optimizer's groups, with the saved values in them."""
    merged = [{key: value for key, value in group.items() if key != HEADER} for group in groups]
    for n, (group, span) in enumerate(zip(merged, spans(groups), strict=True)):
        homes = _once(_homes(paired, n, span).values())
        for key in {key for home in homes for key in home} - {"params", "param_names", "name"}:
            found = [home.get(key) for home in homes]
            if all(same(found[0], value) for value in found):
                group[key] = copy.deepcopy(found[0])
            else:
                report.mismatched.append(_disagreement(group, n, key, found))
    return merged


def _disagreement(group: Group, n: int, key: str, found: list[Any]) -> str:
    return (
        f"{title(group, n)} has parameters that were saved with different values of {key}: {found}"
    )


class GroupLoader:
    """Puts saved values into a copy of one group.

    A saved constant beats the chain's, as in torch. But a schedule in the chain runs, and a saved
    value that a schedule wrote beats nothing.
    """

    def __init__(
        self, route: Route, group: Group, n: int, span: range, origin: Origin, report: LoadReport
    ) -> None:
        self._route, self._group, self._n, self._span = route, group, n, span
        self._origin, self._report = origin, report

    def load(self, paired: Paired) -> None:
        homes = _homes(paired, self._n, self._span)
        everywhere = _once(homes.values())
        keys = {key: None for home in everywhere for key in home if key not in STRUCTURE}
        for key in {**keys, **self._group.get(SCHEDULED, {})}:
            if key in users(self._route):
                using = self._route.derived(("using", key), lambda key=key: self._using(key))  # type: ignore[misc]
                relevant = {i: home for i, home in homes.items() if i in using}
                self._hyperparameter(key, relevant, _once(relevant.values()) or everywhere)
                continue
            first, *others = [home.get(key) for home in everywhere]
            unheeded = is_option(self._route, key) and is_unheeded(
                self._route, self._span, key, first
            )
            if all(same(first, other) for other in others) and not unheeded:
                self._group[key] = copy.deepcopy(first)

    def _using(self, key: str) -> set[int]:
        return {i for stage in users(self._route)[key] for i in stage.chosen}

    def _hyperparameter(self, key: str, relevant: dict[int, Group], homes: list[Group]) -> None:
        group, marks = self._group, self._group.get(SCHEDULED, {})
        if key in marks:
            edited = bool(homes) and all(h.get(SCHEDULED, {}).get(key) == EDITED for h in homes)
            group[SCHEDULED] = {**marks, key: EDITED if edited else {}}
            if not edited:
                if not (key == "lr"):
                    group[key] = None
                return
        if any(is_written(home, key) for home in homes) or not any(key in home for home in homes):
            return
        found = [tuple(v) if isinstance(v := home.get(key), list) else v for home in homes]
        if all(_alike(found[0], value) for value in found[1:]):
            self._take(key, copy.deepcopy(found[0]))
        elif (
            relevant and key != "lr" and all(self._is_chains(key, *one) for one in relevant.items())
        ):
            group[key] = None
        elif relevant:
            self._report.mismatched.append(_disagreement(group, self._n, key, found))

    def _is_chains(self, key: str, leaf: int, home: Group) -> bool:
        values = chain_values(self._route, [leaf], key)
        return all(_alike(value, as_number(home.get(key))) for value in values)

    def _take(self, key: str, value: Any) -> None:
        where = title(self._group, self._n)
        if value is not None:
            stages = [giver.stage for giver in givers(self._route, self._span, key)]
            try:
                if stages:
                    checked(stages[0], key, value, where)
            except (TypeError, ValueError) as error:
                self._report.mismatched.append(f"as saved, {error}")
                return
            own = self._origin.given.get(key, self._origin.chains.get(key))
            if stages and not _alike(as_number(value), as_number(own)):
                beaten = "the chain's" if own is None else repr(own)
                self._report.overridden.append(
                    f"{where} has the saved {key}={value!r}, not {beaten}"
                )
        self._group[key] = value
