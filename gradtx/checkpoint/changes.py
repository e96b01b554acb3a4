"""Changing a run midway: its chain, a parameter's rows, or which leaves have a past."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtx.adapter import state as layout
from gradtx.adapter.buffers.entries import forget, going_with, held_in
from gradtx.adapter.buffers.limits import averaging_stage, refuse_other_parameters
from gradtx.adapter.evaluation import with_training_weights
from gradtx.adapter.inputs import with_trees
from gradtx.adapter.names import params_in
from gradtx.adapter.run_state import RunState, still_evaluating
from gradtx.api.transform import Transform
from gradtx.checkpoint.report import LoadReport
from gradtx.core.record import same
from gradtx.core.select import clean_selector, select
from gradtx.core.tensors.form import is_sharded
from gradtx.core.tensors.resharding import placed_like
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.core.trees.weights import by_path
from gradtx.routing.options import check_options
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.carry import Carry
from gradtx.state.masters import slots_for_master
from gradtx.state.rows import Rows, clean_rows


def set_chain(run_state: RunState, opt: Optimizer, tx: Transform) -> LoadReport:
    report = LoadReport()
    with with_training_weights(run_state, opt):
        old = run_state.held(opt, run_state.route(opt))
        new, report.overridden = run_state.regrouped(opt, tx)
        route = run_state.route_over(new.groups, run_state.with_state(opt), tx=tx, names=new.names)
        check_options(route, new.names.model)
        refuse_other_parameters(route, new.names)
        if averaging_stage(route) is None:
            forget(old.others.values())
        state = Carry(route, old.state, report, converts=True).taken_by(route.stages)
        rates = [[group.get("lr") for group in side] for side in (opt.param_groups, new.groups)]
        is_driven = any("initial_lr" in group for group in opt.param_groups)
        is_same = new.sources == [*range(len(rates[0]))] and all(map(same, *rates))
        is_awaited = run_state.numbers.rates_for_scheduler is not None
        layout.full_header(route, {})  # A faulty schedule raises here, before anything changes.
        run_state.tx = tx
        run_state.commit_groups(opt, new)
        run_state.go_on_with(opt, route, state, old.others)
        if (is_driven and not is_same) or (is_awaited and not is_driven):
            run_state.numbers.await_scheduler(opt.param_groups)
    return report


def refuse_evaluating(run_state: RunState) -> None:
    if run_state.evaluating:
        raise still_evaluating()


def chosen_paths(route: Route, mask: Any) -> list[str]:
    """The leaves that a selector picks, or those of a module or a list of parameters."""
    leaves = route.leaves
    given = mask.parameters() if isinstance(mask, nn.Module) else mask
    if isinstance(given, (Tensor, Iterator)):
        given = [given] if isinstance(given, Tensor) else list(given)
    if isinstance(given, (list, tuple)) and any(isinstance(item, Tensor) for item in given):
        return [leaves.paths[_index(param, leaves.tensors, "reset_state")] for param in given]
    leaves = leaves.holding(leaves.tensors)
    leaves.wanting_names = []
    found = select(clean_selector(given, "reset_state: mask"), leaves, list(range(len(leaves))))
    refuse_nameless(leaves.wanting_names)
    return [leaves.paths[i] for i in found]


def reset_state(run_state: RunState, opt: Optimizer, mask: Any) -> None:
    refuse_evaluating(run_state)
    route = run_state.route(opt)
    old, afresh = run_state.held(opt, route), set(chosen_paths(route, mask))
    state = Carry(route, old.state, LoadReport(), afresh=afresh).taken_by(route.stages)
    for stage in route.stages:
        if (stage.keeps_master or stage.rule.outlasts_reset) and stage.name in old.state:
            state[stage.name] = old.state[stage.name]
    others = old.others.values()
    forget(others, going_with(afresh, route.leaves.paths, held_in(others)))
    run_state.go_on_with(opt, route, state, old.others)


def load_master_params(run_state: RunState, opt: Optimizer, weights: Any) -> None:
    refuse_evaluating(run_state)
    route = run_state.route(opt)
    leaves, old = route.leaves, run_state.held(opt, route)
    given = with_trees(
        {"weights": weights}, {"weights"}, run_state.names, run_state.groups(opt), "the"
    )
    found = by_path(given["weights"], leaves.paths, "load_master_params: weights")
    for path, param in zip(leaves.paths, leaves.tensors, strict=True):
        _check_weights(path, found[path], param)
    keepers = {i: stage for stage in route.stages if stage.keeps_master for i in stage.members}
    for i, (path, param) in enumerate(zip(leaves.paths, leaves.tensors, strict=True)):
        master = found[path].detach().to(param.device, copy=True)
        if is_sharded(master) or is_sharded(param):
            master = placed_like(master, param)
        param.copy_(master)
        if i in keepers:
            own = old.state.setdefault(keepers[i].name, {})
            for name, slot in slots_for_master(keepers[i], i, path, param, master).items():
                own.setdefault(name, {})[path] = slot
    run_state.go_on_with(opt, route, old.state, old.others)


def _check_weights(path: str, weights: Tensor, param: Tensor) -> None:
    if (
        weights.shape != param.shape
        or weights.is_meta
        or weights.is_complex() != param.is_complex()
    ):
        raise ValueError(
            f"load_master_params: {path!r} is {param.dtype} of shape {tuple(param.shape)}, but got "
            f"{weights.dtype} of shape {tuple(weights.shape)} on {weights.device}"
        )


def _index(param: object, params: Sequence[Tensor], caller: str) -> int:
    found = [i for i, other in enumerate(params) if other is param]
    if not found:
        what = f"one of shape {tuple(param.shape)}" if isinstance(param, Tensor) else repr(param)
        raise ValueError(f"{caller} takes a parameter that the optimizer has; got {what}")
    return found[0]


class Replacement:
    """One parameter in place of another. Nothing changes until `commit`."""

    def __init__(
        self, run_state: RunState, opt: Optimizer, old: Tensor, new: Tensor, rows: Any
    ) -> None:
        refuse_evaluating(run_state)
        self._run_state, self._opt, self._old, self._new = run_state, opt, old, new
        before = run_state.route(opt)
        params = params_in(opt.param_groups)
        i = _index(old, params, "replace_param")
        self.path = before.leaves.paths[i]
        if not isinstance(new, Tensor) or not new.is_leaf:
            raise TypeError(f"the new {self.path!r} must be a leaf tensor, such as an nn.Parameter")
        if new is not old and any(new is param for param in params):
            raise ValueError(f"the new {self.path!r} is in the optimizer already")
        self.rows: Rows = clean_rows(rows, self.path, new)
        self._held = run_state.held(opt, before)
        groups = [{**g, "params": self._swapped(g["params"])} for g in run_state.groups(opt)]
        with_state = run_state.with_state(opt)
        self._route = run_state.route_over(
            groups, with_state | {new} if old in with_state else with_state
        )
        run_state.refuse_misuse(self._route)
        carry = Carry(
            self._route, self._held.state, LoadReport(), rows={self.path: self.rows}, converts=True
        )
        self._state = carry.taken_by(self._route.stages)
        self._refuse_losses(carry.misfits)

    def _swapped(self, params: Sequence[Tensor]) -> list[Tensor]:
        return [self._new if param is self._old else param for param in params]

    def _refuse_losses(self, misfits: Sequence[tuple[Stage, str]]) -> None:
        lost = [stage for stage, path in misfits if path == self.path]
        reshaped = self._old.shape[1:] != self._new.shape[1:]
        if lost and (
            reshaped or any(s.rule.elementwise and not (s.tree_rule or s.measures) for s in lost)
        ):
            raise ValueError(
                f"the new {self.path!r} has the shape {tuple(self._new.shape)}, but its state can "
                f"follow a change of the first axis only; call opt.reset_state({self.path!r}) first"
            )
        for stage in lost:
            warnings.warn(
                f"{stage.name} has state without rows, so it starts afresh for {self.path!r}",
                stacklevel=5,
            )

    def commit(self) -> None:
        for group in self._opt.param_groups:
            group["params"][:] = self._swapped(group["params"])
        self._run_state.names.expect(params_in(self._opt.param_groups))
        self._run_state.go_on_with(self._opt, self._route, self._state, self._held.others)
