"""Loading into an `Optimizer`: from a checkpoint, torch's optimizers or a functional state."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from gradtx.adapter import state as layout
from gradtx.adapter.buffers.entries import Held, forget, held_in
from gradtx.adapter.evaluation import to_training
from gradtx.adapter.groups import regroup
from gradtx.adapter.groups.table import fill
from gradtx.adapter.hidden import COUNTER
from gradtx.adapter.names import params_in, spans
from gradtx.adapter.parameter_state import stored
from gradtx.adapter.run_state import RunState
from gradtx.checkpoint import pairing
from gradtx.checkpoint.format import Loaded, read_state, refuse_lazy
from gradtx.checkpoint.from_torch import imported
from gradtx.checkpoint.groups import GroupLoader
from gradtx.checkpoint.pairing import Paired
from gradtx.checkpoint.report import LoadReport, settled
from gradtx.core.tensors.form import copy_of
from gradtx.core.trees.names import unwrapped
from gradtx.routing.route import Route
from gradtx.state import schema as states
from gradtx.state.carry import Differences
from gradtx.state.schema import State
from gradtx.state.upgrade import upgraded


class Load(NamedTuple):
    """All that a load will put in an optimizer, which has not changed yet."""

    route: Route
    groups: regroup.Regrouped
    state: Loaded
    loose: Mapping[Any, Any]
    report: LoadReport
    buffers: Held

    def settle(self, strict: bool) -> LoadReport:
        return settled(self.report, self.state.harmless, strict)

    def commit(self, run_state: RunState, opt: Optimizer) -> None:
        if not self.state.header.get(layout.EVALUATING):
            to_training(run_state, opt)
        run_state.commit_groups(opt, self.groups)
        opt.state.update(self.loose)
        masters = _masters_among(run_state.early, self.route)
        run_state.install(opt, self.route, self.state.entries, self.state.header)
        run_state.early.update(masters)  # Those of the loaded state beat them.
        run_state.publish_buffers(opt, self.buffers)


def _masters_among(early: Mapping[str, layout.Entry], route: Route) -> dict[str, layout.Entry]:
    """What `load_master_params` has set before the first step. It belongs to the weights."""
    keepers = {stage.name for stage in route.stages if stage.keeps_master}
    masters = {
        path: {key: slot for key, slot in entry.items() if layout.stage_of(key, keepers)}
        for path, entry in early.items()
    }
    return {path: entry for path, entry in masters.items() if entry}


def _groups(
    run_state: RunState, opt: Optimizer, route: Route, paired: Paired, report: LoadReport
) -> regroup.Regrouped:
    groups = opt.param_groups
    run_state.numbers.follow_links(groups)  # What is loaded is newer than any change so far.
    new = regroup.rearranged(
        groups, run_state.numbers.rows(groups), run_state.names, regroup.as_they_are(groups)
    )
    for n, (group, span, row) in enumerate(zip(new.groups, spans(groups), new.rows, strict=True)):
        GroupLoader(route, group, n, span, row, report).load(paired)
        fill(route, group, n, span, row)
    return new


def _route(run_state: RunState, opt: Optimizer, paired: Paired) -> Route:
    groups, params = opt.param_groups, params_in(opt.param_groups)
    refuse_lazy(groups, run_state.names.paths(groups), paired)
    return run_state.route_over(groups, {params[i] for i in paired.entries})


def _without_buffers(entries: Mapping[int, layout.Entry]) -> dict[int, layout.Entry]:
    copies = {i: stored(entry) for i, entry in entries.items()}
    forget(copies.values())
    return copies


def _buffers(run_state: RunState, saved: Mapping[Any, Any], report: LoadReport) -> Held:
    """A copy of what a checkpoint has for buffers, also beside a parameter that is gone."""
    if run_state.buffers is None:
        return {}
    held = held_in(saved.values())
    if layout.has_stepped(saved):
        run_state.buffers.compare(held, report)
    return copy.deepcopy(held)


def from_checkpoint(run_state: RunState, opt: Optimizer, saved: Any) -> Load:
    report = LoadReport()
    paired = pairing.with_checkpoint(
        saved, run_state.settled_groups(opt), run_state.names, opt.state, report
    )
    route, header = _route(run_state, opt, paired), layout.header_of(saved["param_groups"])
    if header is None:
        paired, header = imported(route, paired, layout.full_header(route, {}), report)
    groups = _groups(run_state, opt, route, paired, report)
    paired = paired._replace(entries=_without_buffers(paired.entries))
    state = read_state(route, paired, header, opt.state, report)
    buffers = _buffers(run_state, saved["state"], report)
    return Load(route, groups, state, paired.loose, report, buffers)


def from_optimizers(
    run_state: RunState, opt: Optimizer, optimizers: Sequence[Optimizer], step: int | None
) -> Load:
    report, before = LoadReport(), run_state.route(opt)
    paired = pairing.with_optimizers(optimizers, opt.param_groups, run_state.names, report)
    held = run_state.held(opt, before)
    entries, header = layout.flattened(held.state)
    own = [entries.get(path, {}) | held.others.get(path, {}) for path in before.leaves.paths]
    present = _without_buffers({i: entry for i, entry in enumerate(own) if entry})
    route = _route(run_state, opt, paired._replace(entries=present | paired.entries))
    header = layout.full_header(route, header)
    paired, header = imported(route, paired, header, report, present=present, step=step)
    groups = _groups(run_state, opt, route, paired, report)
    state = read_state(route, paired, header, opt.state, report, converts=True)
    report.missing.clear()  # What torch has no state for starts afresh, as it would there.
    return Load(route, groups, state, {}, report, held_in(opt.state.values()))


def from_functional(run_state: RunState, opt: Optimizer, state: State) -> Load:
    """Raises unless the state fits."""
    everything = run_state.route(opt).leaves
    known = dict(zip(everything.paths, everything.tensors, strict=True))
    paths = {p for held in state.values() for e in held.values() if isinstance(e, dict) for p in e}
    # Functional training may have had other names for the parameters, or none.
    bare = dict(zip(paths, unwrapped(list(paths)), strict=True))
    names = {path: path if path in known else bare[path] for path in paths}
    names |= {other: path for path, others in run_state.names.aliases.items() for other in others}
    copied = {
        stage: {
            name: {names[p]: copy_of(t) for p, t in e.items()}
            if isinstance(e, dict)
            else copy_of(e)
            for name, e in held.items()
        }
        for stage, held in state.items()
    }
    route = run_state.route_over(
        opt.param_groups, {known[n] for n in names.values() if n in known and n in paths}
    )
    own = [stage for stage in route.stages if stage.hidden]
    copied = states.initial(route, own) | upgraded(route, copied)
    states.check(route, copied)
    counts: list[Any] = [h["count"] for h in copied.values() if isinstance(h.get("count"), dict)]
    if COUNTER in copied:
        for path in counts[0]:
            counts[0][path] = max(count[path] for count in counts if path in count).clone()
    report = LoadReport()
    groups = _groups(run_state, opt, route, Paired({}, {}, (), {}), report)
    return Load(route, groups, Loaded(*layout.flattened(copied), Differences()), {}, report, {})
