"""Carrying a state over to another chain or model.

Only the old state is known, not its chain. Its stages' names say their rules and branches, and
its paths say which leaves they had.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.hyper import is_scheduled
from gradtx.core.tensors.device import moved
from gradtx.core.tensors.form import copy_of, is_sharded
from gradtx.core.tensors.scales import as_stored, as_values, placed_scales
from gradtx.core.tensors.storage import SCALE
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, declared, key_of, rule_name, words
from gradtx.state.placement import device_for
from gradtx.state.rows import NoSuchRow, Rows, with_rows
from gradtx.state.schema import State, adaptives, form_of, forms_of_state
from gradtx.state.slots import Form, placed_as_slot
from gradtx.state.upgrade import upgraded


@dataclass
class Differences:
    """How a state differs from what a chain needs."""

    #: What the chain needs and the state lacks. That starts afresh.
    missing: list[str] = field(default_factory=list)
    #: What the state has and the chain does not need.
    unexpected: list[str] = field(default_factory=list)
    #: What both have, differently.
    mismatched: list[str] = field(default_factory=list)


class _Old:
    """One stage of the old state."""

    def __init__(self, name: str, held: Mapping[str, Any]) -> None:
        self.name, self.rule, self.branch = name, rule_name(name), tuple(name.split(":")[:-1])
        self.shared = {key: entry for key, entry in held.items() if not isinstance(entry, dict)}
        self.leaves: dict[str, dict[str, Any]] = {}
        for key, entry in held.items():
            if isinstance(entry, dict):
                for path, value in entry.items():
                    self.leaves.setdefault(path, {})[key] = value
        #: The keys that have been looked at, each with its leaf's path or None.
        self.seen: set[tuple[str, str | None]] = set()

    def labels_of(self, name: str) -> list[str | None]:
        """The labels under which it has a shared value."""
        found = [key[len(name) + 1 :] for key in self.shared if key.startswith(f"{name}/")]
        return [None] if name in self.shared else [*found]


class _Candidate(NamedTuple):
    """An old shared value that a new one may go on from."""

    old: _Old
    label: str | None
    key: str


def _repeat(name: str) -> str:
    return re.sub(r"^.*?(_\d+)?$", r"\1", name)


#: Some old stages, by name.
_Olds: TypeAlias = "dict[str, _Old]"


class _OldRule:
    """The old stages of one rule."""

    def __init__(self) -> None:
        self.all: _Olds = {}
        self.by_path: dict[str, _Olds] = {}
        #: Those without state for any leaf, by the number that tells a repeat.
        self.leafless: dict[str, _Olds] = {}
        #: The names of its hyperparameters, once a new stage has told them.
        self.hypers: set[str] | None = None

    def add(self, old: _Old) -> None:
        self.all[old.name] = old
        for path in old.leaves:
            self.by_path.setdefault(path, {})[old.name] = old
        if not old.leaves:
            self.leafless.setdefault(_repeat(old.name), {})[old.name] = old

    def is_schedules(self, key: str) -> bool:
        """Whether a shared value is a schedule's, which may have given way to a constant."""
        name = key.partition("/")[0]
        return self.hypers is not None and (
            name in ("step", *self.hypers)
            or any(name.startswith(f"{hyper}_") for hyper in self.hypers)
        )


class Carry:
    """Finds what each stage can take from an old state.

    Args:
        rows: For leaves whose rows have changed: the old row that each new one goes on from.
        afresh: The paths of the leaves that take nothing.
        copy: What is taken is a copy, on the device where it belongs.
        converts: A change of storage is not noted as a difference.
    """

    def __init__(
        self,
        route: Route,
        old: State,
        differences: Differences,
        *,
        rows: Mapping[str, Rows] | None = None,
        afresh: Collection[str] = (),
        copy: bool = False,
        converts: bool = False,
    ) -> None:
        self._route, self._differences, self._copy = route, differences, copy
        self._rows, self._afresh, self._converts = rows or {}, afresh, converts
        #: The stages and leaves that start afresh because their old state has another form.
        self.misfits: list[tuple[Stage, str]] = []
        self._old = [_Old(name, held) for name, held in upgraded(route, old).items()]
        self._old = [stage for stage in self._old if stage.shared or stage.leaves]
        self._rules: defaultdict[str, _OldRule] = defaultdict(_OldRule)
        for stage in self._old:
            self._rules[stage.rule].add(stage)
        self._leaves_in = functools.cache(functools.partial(_leaves_in, self._old))
        self._stepped = {path for stage in self._old for path in stage.leaves}

    def taken_by(self, stages: Sequence[Stage]) -> State:
        """The part of these stages' state that goes on. The rest is left out, to start afresh."""
        sources, state = self._sources(stages), {}
        for stage in stages:
            held = self._stage(stage, sources)
            if held:
                state[stage.name] = held
        for old in self._old:
            entries: list[tuple[str, str | None]] = [
                (key, None) for key in old.shared if not self._rules[old.rule].is_schedules(key)
            ]
            entries += [(key, path) for path, held in old.leaves.items() for key in held]
            self._differences.unexpected += [
                _what(old.name, *entry) for entry in entries if entry not in old.seen
            ]
        return state

    def _sources(self, stages: Sequence[Stage]) -> dict[tuple[Stage, str], _Old]:
        """For each stage and leaf, the old stage of the same rule that had the leaf."""
        new: dict[tuple[str, str], list[Stage]] = {}
        for stage in stages:
            entries = forms_of_state(self._route, stage).values()
            for path in {path for forms in entries if isinstance(forms, dict) for path in forms}:
                new.setdefault((rule_name(stage.name), path), []).append(stage)
        sources: dict[tuple[Stage, str], _Old] = {}
        for (rule, path), wanting in new.items():
            having = dict(self._rules[rule].by_path.get(path, {}))
            # A rule that a leaf meets several times pairs off in order, unless the names settle it.
            if len(having) != len(wanting) or having.keys() == {stage.name for stage in wanting}:
                sources |= {(s, path): having.pop(s.name) for s in wanting if s.name in having}
            left = [stage for stage in wanting if (stage, path) not in sources]
            sources |= {(s, path): old for s, old in zip(left, having.values(), strict=False)}
        return sources

    def _stage(self, stage: Stage, sources: Mapping[tuple[Stage, str], _Old]) -> dict[str, Any]:
        forms, paths = forms_of_state(self._route, stage), self._route.leaves.paths
        per_leaf = {name: form for name, form in forms.items() if isinstance(form, dict)}
        rule = self._rules[rule_name(stage.name)]
        rule.hypers = set(stage.hypers)
        # A stage that a 0 can turn off may have had no state for that reason.
        sourced = any((stage, paths[i]) in sources for i in stage.members)
        goes_on = stage.name in rule.all or (sourced if per_leaf else bool(rule.leafless))
        was_off = stage.may_be_off and not goes_on
        if was_off and not is_scheduled(tuple(stage.hypers.values())):
            return {}

        held: dict[str, Any] = {}
        donors: Counter[_Old] = Counter()
        for i in stage.members:
            path, source = paths[i], sources.get((stage, paths[i]))
            if not was_off and path in self._stepped and path not in self._afresh:
                own = {name: form[path] for name, form in per_leaf.items() if path in form}
                taken = self._leaf(stage, i, own, source)
                if source and taken:
                    donors[source] += 1
                for name, tensor in taken.items():
                    held.setdefault(name, {})[path] = tensor

        # What a stage has learnt from its leaves does not outlive their state.
        kin = {old.name: old for old, _ in donors.most_common()}
        kin = kin or rule.leafless.get(_repeat(stage.name), {})
        memories: dict[str | None, list[str]] = {label: [] for label in stage.labels}
        for label, _, keys in adaptives(stage, stage.labels):
            memories[label] += keys.values()
        for label, memory in memories.items():
            held |= self._shared(stage, label, memory, kin, was_off)
        return held

    def _leaf(
        self, stage: Stage, i: int, forms: Mapping[str, Form], source: _Old | None
    ) -> dict[str, Tensor]:
        """One leaf's slots and tallies; or none, since counts must not outlive their moments."""
        path, fits = self._route.leaves.paths[i], True
        taken: dict[str, Tensor] = {}
        beyond: list[NoSuchRow] = []
        had = {} if source is None else source.leaves[path]
        names = [name for name in forms if not name.endswith(SCALE)]
        for name in names:
            what = _what(stage.name, name, path)
            if source is None or name not in had:
                if not (stage.hidden and stage.keeps_master):  # Those may always start at 0.
                    self._differences.missing.append(what)
                continue
            source.seen.update([(name, path), (name + SCALE, path)])
            try:
                parts = self._fitted(stage, name, i, had[name], had.get(name + SCALE), forms, what)
            except NoSuchRow as error:
                beyond.append(error)
                continue
            taken |= {name + suffix: part for suffix, part in parts.items()}
            fits = fits and bool(parts)
        if beyond and fits:  # Otherwise the rule may have laid its slots out along another axis.
            raise beyond[0]
        if not fits:
            self.misfits.append((stage, path))
        slots = [name for name in names if name not in stage.tallies]
        return taken if fits and (not slots or any(name in taken for name in slots)) else {}

    def _shared(
        self, stage: Stage, label: str | None, memory: list[str], kin: _Olds, was_off: bool
    ) -> dict[str, Tensor]:
        """The values that a stage keeps for one label. `memory` has the keys of its plateaus."""
        forms, namesakes = (
            forms_of_state(self._route, stage),
            self._rules[rule_name(stage.name)].all,
        )
        lasting = words(declared(stage.rule, "lasting"))
        # A clock that lasts is a position in the run, as that of a schedule is.
        is_own_clock = stage.shows_step and "step" not in lasting
        scheduling = memory if is_own_clock else [key_of("step", label), *memory]
        keys = [key_of(name, label) for name in stage.shared] + memory
        if stage.tree_rule:
            keys = [key for key, form in forms.items() if not isinstance(form, dict)]
        held: dict[str, Tensor] = {}
        for key in keys:
            name = key if label is None else key.removesuffix(f"/{label}")
            lasts = name in lasting and key not in scheduling
            among = namesakes if key in scheduling else kin
            found = self._nearest(
                stage, label, name, {o.name: o for o in self._old} if lasts else among
            )
            if found is not None and key in memory and self._is_anothers(found, stage, label):
                found = None
            is_clock = name == "step" and key in scheduling
            if found is None and (is_clock or (lasts and not namesakes)):
                # A new schedule or counter starts where the run is.
                found = self._nearest(
                    stage, label, "step", {o.name: o for o in self._old if o.labels_of("lr")}
                )
            what = _what(stage.name, key, None)
            if found is not None:
                found.old.seen.add((found.key, None))
                parts = self._fitted(
                    stage, key, None, found.old.shared[found.key], None, forms, what
                )
                if parts:
                    held[key] = parts[""]
            elif not (key in scheduling or was_off or (stage.tree_rule and not self._stepped)):
                self._differences.missing.append(what)
        return held

    def _is_anothers(self, candidate: _Candidate, stage: Stage, label: str | None) -> bool:
        """Whether an old value is of a label or branch that is still there, beside this one."""
        elsewhere = {*candidate.old.branch, candidate.label} - {*stage.branch, label, None}
        return any(name in stage.labels or name in self._route.branches for name in elsewhere)

    def _nearest(
        self, stage: Stage, label: str | None, name: str, among: _Olds
    ) -> _Candidate | None:
        """The old value of this name whose place in the chain is most like a new one's."""
        if stage.name in among and key_of(name, label) in among[stage.name].shared:
            return _Candidate(among[stage.name], label, key_of(name, label))
        paths, place = self._route.leaves.paths, {*stage.branch, label} - {None}
        members = [i for i in stage.members if stage.labels[stage.label_of.get(i, 0)] == label]

        def likeness(candidate: _Candidate) -> tuple[bool, int, int]:
            theirs = {*candidate.old.branch, candidate.label} - {None}
            had = self._leaves_in(candidate.old.branch)
            return theirs == place, sum(paths[i] in had for i in members), len(theirs & place)

        found = [
            _Candidate(o, k, key_of(name, k)) for o in among.values() for k in o.labels_of(name)
        ]
        return max(found, key=likeness, default=None)

    def _fitted(
        self,
        stage: Stage,
        name: str,
        i: int | None,
        value: object,
        scale: Tensor | None,
        forms: Mapping[str, Any],
        what: str,
    ) -> dict[str, Tensor]:
        """An old value in the form that the stage needs, by suffix of its name; or nothing."""
        leaves, (shape, dtype) = self._route.leaves, forms[name]
        if dtype is torch.float64 and isinstance(value, (float, list)):
            value = torch.tensor(value, dtype=dtype, device="cpu")  # From a device without float64.
        if not isinstance(value, Tensor):
            self._differences.mismatched.append(f"{what} is a {type(value).__name__}, not a tensor")
            return {}
        device = device_for(leaves, stage, name, i, dtype)
        parts = {"": value} if scale is None else {"": value, SCALE: scale}
        moves_rows = i is not None and leaves.paths[i] in self._rows and name not in stage.tallies
        exact = {key: form_of(part) for key, part in parts.items()} == {
            suffix: forms[name + suffix] for suffix in ("", SCALE) if name + suffix in forms
        }
        if moves_rows or not exact:
            values: Tensor | None = as_values(value, scale)
            if i is not None and moves_rows:
                rows = self._rows[leaves.paths[i]]
                values = with_rows(self._route, stage, name, i, as_values(value, scale), rows)
            stored = dtype is stage.storage
            fits = values is not None and _converts(values, shape, dtype, stored)
            wide = all(t.is_floating_point and t.itemsize >= 4 for t in (value.dtype, dtype))
            if not (fits and (wide or value.dtype is dtype or self._converts)):
                self._differences.mismatched.append(
                    f"{what} is {value.dtype} of shape {tuple(value.shape)}, but should be {dtype} "
                    f"of shape {shape}" + (" (it can be converted)" if fits else "")
                )
            if values is None or not fits:
                return {}
            parts = as_stored(dtype, values) if stored else {"": moved(values, device, dtype)}
        if (
            i is not None
            and value.ndim
            and (is_sharded(parts[""]) or is_sharded(leaves.tensors[i]))
        ):
            parts[""] = placed_as_slot(stage, i, name, parts[""], leaves.tensors[i])
            if SCALE in parts:
                parts[SCALE] = placed_scales(parts[SCALE], parts[""])
        if not self._copy and i is not None:
            return parts
        return {suffix: copy_of(part, device) for suffix, part in parts.items()}


def _leaves_in(stages: Sequence[_Old], branch: tuple[str, ...]) -> set[str]:
    return {path for old in stages if old.branch[: len(branch)] == branch for path in old.leaves}


def _converts(values: Tensor, shape: tuple[int, ...], dtype: torch.dtype, stored: bool) -> bool:
    floats = values.is_floating_point() and (stored or dtype.is_floating_point)
    return tuple(values.shape) == shape and (floats or (values.dtype is dtype and not stored))


def _what(stage: str, key: str, path: str | None) -> str:
    return repr(f"{stage}/{key}") + ("" if path is None else f" of {path!r}")
