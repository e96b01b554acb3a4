"""Writing a checkpoint, and reading one in full before anything of it is loaded."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtx.adapter import state as layout
from gradtx.adapter.counterparts import stages_by_leaf
from gradtx.adapter.groups.chain import SCHEDULED
from gradtx.adapter.groups.shown import without_stand_ins
from gradtx.adapter.groups.table import is_written
from gradtx.adapter.hidden import COUNTER
from gradtx.adapter.names import HEADER, Group, params_in, spans
from gradtx.adapter.parameter_state import stored
from gradtx.adapter.run_state import RunState
from gradtx.adapter.state import EVALUATING, TRAINING_WEIGHTS, VERSIONS, Entry, Store
from gradtx.checkpoint import recipe
from gradtx.checkpoint.completeness import complete, refuse_negative_counts
from gradtx.checkpoint.older import as_saved, default_masters_among
from gradtx.checkpoint.pairing import Paired
from gradtx.checkpoint.report import LoadReport
from gradtx.core.tensors.device import has_float64
from gradtx.core.tensors.form import copy_of, is_sharded, unwrapped
from gradtx.core.tensors.resharding import placed_like
from gradtx.parts.holding import holding_of
from gradtx.routing.route import Route
from gradtx.state.carry import Carry, Differences
from gradtx.state.moved import moved_matrices
from gradtx.state.schema import State

#: What `wrap` puts before its keys.
WRAP = f"{HEADER}_wrap"


class Loaded(NamedTuple):
    """Copies of saved state that fits a chain."""

    #: By path.
    entries: dict[str, Entry]
    header: dict[str, Any]
    #: The differences that refuse no load.
    harmless: Differences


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


def saved_entry(entry: Entry, param: Tensor, groups: Sequence[Group], header: Entry) -> Entry:
    saved = savable(entry, groups)
    if TRAINING_WEIGHTS in saved and not header.get(EVALUATING):
        # A copy: torch's distributed loader writes into this, and into the parameter too.
        saved[TRAINING_WEIGHTS] = unwrapped(param.detach()).clone()
    return saved


def saved_header(run_state: RunState, opt: Optimizer) -> Entry:
    """Complete the state, if it has been begun, and give the header with the record of the run."""
    route, header = run_state.tidy(opt), run_state.header(opt)
    is_whole = holding_of(run_state.groups(opt), run_state.names) is None
    groups = opt.param_groups if run_state.steps else []
    text = recipe.as_text(route, groups, run_state.store(opt), header, is_whole)
    return {key: header[key] for key in header if not recipe.is_recorded(key)} | {"chain": text}


def written(groups: Sequence[Group], store: Mapping[Any, Any], header: Entry) -> dict[str, Any]:
    """A checkpoint in torch's layout."""
    index = {id(param): i for i, param in enumerate(params_in(groups))}
    filled = [group for group in groups if group["params"]]
    state = {
        index[id(param)]: saved_entry(entry, param, filled, header)
        for param, entry in store.items()
        if id(param) in index
    }
    state |= {key: value for key, value in store.items() if not isinstance(key, Tensor)}
    saved, header = [], savable(header, filled)
    for group, span in zip(groups, spans(groups), strict=True):
        marks = copy.deepcopy(group.get(SCHEDULED, {}))
        # Format 1 has no number for these, and a distributed load refuses keys that a file lacks.
        blanks: Group = {key: {} for key in marks if key != "lr" and is_written(group, key)}
        own = {"params": list(span), HEADER: header, **({SCHEDULED: marks} if marks else {})}
        saved.append({**without_stand_ins(group), **blanks, **own})
    return {"state": state, "param_groups": saved}


def _copied(value: Any, param: Tensor) -> Any:
    if not isinstance(value, Tensor) or not value.ndim:
        return copy.deepcopy(value)
    if value.shape == param.shape and (is_sharded(value) or is_sharded(param)):
        value = placed_like(value, param)
    return copy_of(value, param.device)


def _taken(
    route: Route, old: State, optional: Collection[str], carry: Callable[..., Carry]
) -> State:
    """What the stages take of a saved state. Those that are `optional` may take nothing."""
    others = {name: held for name, held in old.items() if name not in optional}
    state = carry(others).taken_by([s for s in route.stages if s.name not in optional])
    if any(stage.name in optional for stage in route.stages):
        lenient = Carry(route, old, Differences(), copy=True)
        state |= lenient.taken_by([s for s in route.stages if s.name in optional])
    return state


def read_state(
    route: Route,
    paired: Paired,
    header: Mapping[str, Any],
    live: Store,
    report: LoadReport,
    converts: bool = False,
) -> Loaded:
    """The saved state that fits the chain, and what others kept beside it."""
    if header.get("version") not in VERSIONS:
        raise ValueError(
            f"the checkpoint has format version {header.get('version')!r}, but this gradtx "
            f"reads versions up to {VERSIONS[-1]}; upgrade gradtx"
        )
    leaves, harmless = route.leaves, Differences()
    saved = recipe.from_text(str(header.get("chain")), paired.order)
    header = {**header, **{k: torch.tensor(n, device="cpu") for k, n in saved.header.items()}}
    optional = recipe.compare(saved, route, report, harmless)
    entries = complete(route, saved, paired, header, live, report, harmless)
    masters = default_masters_among(layout.stages_with_state(entries, {}), saved.names)
    stages = {COUNTER, *saved.names, *masters, *(s.name for s in route.stages)}
    paths, by_leaf = leaves.paths, stages_by_leaf(route)
    by_path = {paths[i]: layout.translated(e, by_leaf[i], paths[i]) for i, e in entries.items()}
    old, others = layout.unflattened(by_path, header, stages)
    refuse_negative_counts(old)
    old = as_saved(route, old, header["version"], masters)
    report.mismatched += moved_matrices(route, old)
    carry = partial(Carry, route, differences=report, copy=True, converts=converts)
    loaded = Loaded(*layout.flattened(_taken(route, old, optional, carry)), harmless)
    unknown = header.keys() - {"version", "chain", EVALUATING}
    report.unexpected += [repr(key) for key in unknown if not layout.stage_of(key, stages)]
    swapped = {i for stage in route.stages if stage.rule.evaluates for i in stage.members}
    for i in entries:
        path, param = leaves.paths[i], leaves.tensors[i]
        own, what = others.get(path, {}), f"{TRAINING_WEIGHTS!r} of {path!r} (saved after eval())"
        if not header.get(EVALUATING):
            own.pop(TRAINING_WEIGHTS, None)
        elif i in swapped and TRAINING_WEIGHTS not in own:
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
