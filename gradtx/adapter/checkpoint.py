"""Matching a checkpoint to an optimizer, before anything of it is loaded."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.adapter.ledger import (
    EVALUATING,
    TRAINING_WEIGHTS,
    VERSION,
    Ledger,
    fingerprint,
    flat_key,
    prefixes,
    template,
)
from gradtx.adapter.parameters import Group, is_unnamed, params_in, paths_in
from gradtx.adapter.settings import spans, users
from gradtx.core.device import has_float64, moved
from gradtx.core.form import copy_of, is_sharded, placed_like
from gradtx.core.names import unwrapped
from gradtx.core.record import same
from gradtx.plan.placement import device_for
from gradtx.plan.route import Route
from gradtx.plan.state import Form, form_of


@dataclass
class LoadReport:
    """What `load_state_dict(strict=False)` left out. It is false if that is nothing."""

    #: What the optimizer has and the checkpoint lacks. Such state starts afresh.
    missing: list[str] = field(default_factory=list)
    #: What the checkpoint has and the optimizer lacks.
    unexpected: list[str] = field(default_factory=list)
    #: What both have, differently.
    mismatched: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)

    def refuse(self) -> None:
        """Raise if anything differs."""
        lines = []
        for title, items in vars(self).items():
            lines += [f"  {title}: {item}" for item in items[:10]]
            lines += [f"  {title}: {len(items) - 10} more"] * (len(items) > 10)
        if lines:
            raise ValueError(
                "the checkpoint is from another chain or model, so nothing was loaded; "
                "strict=False loads what matches.\n" + "\n".join(lines)
            )


def header_of(groups: Sequence[Group], key: str = "gradtx") -> dict[str, Any] | None:
    """The shared state. Distributed checkpoints may drop it from an empty group."""
    for group in groups:
        if key in group and group["params"]:
            return group[key]
    return next((group[key] for group in groups if key in group), None)


def lacks_float64(groups: Sequence[Group]) -> bool:
    """Whether the parameters are on a device without float64."""
    return not all(has_float64(param.device) for param in params_in(groups)[:1])


def as_numbers(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Some state with its float64 scalars as Python's numbers, for a device that lacks float64.

    Trainers move all of a checkpoint's tensors to the model's device.
    """
    return {
        key: value.tolist() if isinstance(value, Tensor) and value.dtype is torch.float64 else value
        for key, value in entries.items()
    }


def _check_layout(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= set(saved):
        keys = f"the keys {list(saved)[:6]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(
            f"an optimizer's checkpoint has the keys 'state' and 'param_groups'; got {keys}"
        )


class Match:
    """A checkpoint's parameters paired with an optimizer's: by name if both have names."""

    def __init__(self, saved: Mapping[str, Any], groups: Sequence[Group], ledger: Ledger) -> None:
        _check_layout(saved)
        self.saved, self.groups, self.ledger, self.report = saved, groups, ledger, LoadReport()
        self.paths, self.params = ledger.roster.paths(groups), params_in(groups)
        theirs = saved["param_groups"]
        ids = params_in(theirs)
        #: For each leaf that the checkpoint has, its key there.
        self.ids: dict[int, Any] = {}
        self.group_of = {key: n for n, group in enumerate(theirs) for key in group["params"]}
        names = paths_in(theirs)
        # Distributed checkpoints have matched by name already, and their param_names are stale.
        rekeyed = any(isinstance(key, str) for key in ids)
        alike = [len(g["params"]) for g in theirs] == [len(g["params"]) for g in groups]
        numbered = all("param_names" in group for group in (*theirs, *groups))
        unnamed = is_unnamed(names), is_unnamed(paths_in(groups))
        if not rekeyed and (not any(unnamed) or (all(unnamed) and numbered)):
            self._by_name(names, ids)
        elif alike:
            self.ids = dict(enumerate(ids))
        elif len(theirs) == 1 and len(ids) == len(ledger.roster.order) == len(self.paths):
            self._by_name(ledger.roster.order, ids)
        else:
            sizes = [[len(group["params"]) for group in side] for side in (theirs, groups)]
            self.report.mismatched.append(
                f"the checkpoint has groups of {sizes[0]} parameters and the optimizer of "
                f"{sizes[1]}, and there are no names to match them by"
            )
            for span, group in zip(spans(groups), theirs, strict=False):
                self.ids.update(zip(span, group["params"], strict=False))

    def _by_name(self, names: list[str], ids: list[Any]) -> None:
        if not set(names) & set(self.paths):
            names = unwrapped(names)
        left = dict(zip(names, ids, strict=True))
        for i, path in enumerate(self.paths):
            found = [n for n in (path, *self.ledger.roster.aliases.get(path, ())) if n in left]
            if found:
                self.ids[i] = left.pop(found[0])
            else:
                self.report.missing.append(f"the parameter {path!r}")
        self.report.unexpected += [f"the parameter {name!r}" for name in left]

    def entries(self) -> dict[int, dict[str, Any]]:
        """The saved state of each matched leaf that has any."""
        state = self.saved["state"]
        return {i: state[key] for i, key in self.ids.items() if state.get(key)}

    def route(self) -> Route:
        return self.ledger.route(self.groups, {self.params[i] for i in self.entries()})

    def group_values(self, route: Route | None) -> list[Group]:
        """The optimizer's groups, with the checkpoint's values in them.

        `route` is the chain that reads those values, or None if another optimizer does.
        """
        theirs, stages_of = self.saved["param_groups"], users(route) if route else {}
        using = {key: {i for s in ss for i in s.chosen} for key, ss in stages_of.items()}
        merged = []
        for n, (group, span) in enumerate(zip(self.groups, spans(self.groups), strict=True)):
            homes = {i: self.group_of[self.ids[i]] for i in span if i in self.ids}
            sources = set(homes.values()) if span else {n} if n < len(theirs) else set()
            values = {key: value for key, value in group.items() if key != "gradtx"}
            keys = {key: None for source in sources for key in theirs[source]}
            own = ("params", "param_names", "name", *(["gradtx"] if route else []))
            for key in [key for key in keys if key not in own]:
                relevant = {home for i, home in homes.items() if i in using.get(key, ())}
                found = [theirs[source].get(key) for source in relevant or sources]
                found = [tuple(v) if key in using and isinstance(v, list) else v for v in found]
                if all(same(found[0], value) for value in found):
                    values[key] = copy.deepcopy(found[0])
                elif relevant or not route:
                    self.report.mismatched.append(
                        f"group {group.get('name', n)!r} has parameters that were saved with "
                        f"different values of {key}: {found}"
                    )
            merged.append(values)
        return merged

    def state(
        self, route: Route, header: Mapping[str, Any], entries: Mapping[int, Mapping[str, Any]]
    ) -> tuple[dict[Tensor, dict[str, Any]], dict[str, Any]]:
        """Copies of the saved tensors that fit the chain: each parameter's, and the shared ones."""
        if header.get("version") != VERSION:
            raise ValueError(
                f"the checkpoint has format version {header.get('version')!r}, but this gradtx "
                f"reads version {VERSION}; upgrade gradtx"
            )
        if header.get("chain") != fingerprint(route):
            self.report.mismatched.append(
                f"the stages were {header.get('chain')}, and are now {fingerprint(route)}"
            )
        left = {i: dict(saved) for i, saved in entries.items()}
        left_shared = {k: v for k, v in header.items() if k not in ("version", "chain")}
        keys = {*left_shared, *(key for saved in left.values() for key in saved)}
        with_state = prefixes(keys)
        index = {path: i for i, path in enumerate(self.paths)}
        store: dict[Tensor, dict[str, Any]] = {}
        shared: dict[str, Any] = {}
        misfits: list[Tensor] = []
        for stage in route.stages:
            can_be_off = any(
                spec.off and (spec.group or stage.idle) for spec in stage.rule._specs.values()
            )
            if can_be_off and stage.name not in with_state:
                continue
            for name, form in template(route, stage).items():
                key = flat_key(stage.name, name)
                if stage.tree_rule and not entries and key not in keys:
                    continue  # It is made at the first step.
                if not isinstance(form, dict):
                    device = device_for(route.leaves, stage, name, None, form[1])
                    shared.update(self._take(left_shared, key, form, repr(key), None, device))
                    continue
                for path, i in [(path, index[path]) for path in form if index[path] in left]:
                    what, param = f"{key!r} of {path!r}", self.params[i]
                    device = device_for(route.leaves, stage, name, i, form[path][1])
                    before = len(self.report.mismatched)
                    store.setdefault(param, {}).update(
                        self._take(left[i], key, form[path], what, param, device)
                    )
                    misfits += [param] * (len(self.report.mismatched) > before)
        if left_shared.pop(EVALUATING, False):
            shared[EVALUATING] = True
            swapped = {i for stage in route.stages if stage.rule.evaluates for i in stage.members}
            for i in swapped & set(left):
                param, what = (
                    self.params[i],
                    f"{TRAINING_WEIGHTS!r} of {self.paths[i]!r} (saved after eval())",
                )
                taken = self._take(
                    left[i], TRAINING_WEIGHTS, form_of(param), what, param, param.device
                )
                store.setdefault(param, {}).update(taken)
        self.report.unexpected += map(repr, left_shared)
        self.report.unexpected += [f"{k!r} of {self.paths[i]!r}" for i in left for k in left[i]]
        for param in misfits:  # Its counts must not outlive its moments.
            store.pop(param, None)
        return {param: taken for param, taken in store.items() if taken}, shared

    def _take(
        self,
        saved: dict[str, Any],
        key: str,
        form: Form,
        what: str,
        param: Tensor | None,
        device: torch.device,
    ) -> dict[str, Tensor]:
        if key not in saved:
            self.report.missing.append(what)
            return {}
        value = saved.pop(key)
        if form[1] is torch.float64 and isinstance(value, (float, list)):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")  # See `as_numbers`.
        if not isinstance(value, Tensor):
            self.report.mismatched.append(f"{what} is a {type(value).__name__}, not a tensor")
            return {}
        wide = all(
            dtype.is_floating_point and dtype.itemsize >= 4 for dtype in (value.dtype, form[1])
        )
        if tuple(value.shape) != form[0] or not (value.dtype == form[1] or wide):
            self.report.mismatched.append(
                f"{what} is {value.dtype} of shape {tuple(value.shape)}, but should be {form[1]} "
                f"of shape {form[0]}"
            )
            return {}
        if param is not None and value.ndim and (is_sharded(value) or is_sharded(param)):
            value = placed_like(value, param)
        if value.dtype != form[1]:
            value = moved(value, device, form[1])
        return {key: copy_of(value, device)}
