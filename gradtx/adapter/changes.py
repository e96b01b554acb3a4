"""Changing a run midway: its chain, a parameter's rows, or which leaves have a past."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtx.adapter import state as layout
from gradtx.adapter.checkpoint import LoadReport
from gradtx.adapter.evaluation import with_training_weights
from gradtx.adapter.inputs import with_trees
from gradtx.adapter.parameters import params_in
from gradtx.adapter.runner import Runner
from gradtx.api.transform import Transform
from gradtx.core.record import same
from gradtx.core.select import clean_selector, select
from gradtx.core.tensors.form import is_sharded, placed_like
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.core.trees.weights import by_path
from gradtx.routing.options import check_options
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.state.carry import Carry
from gradtx.state.masters import slots_for_master
from gradtx.state.rows import Rows, clean_rows


def set_chain(runner: Runner, opt: Optimizer, tx: Transform) -> LoadReport:
    report = LoadReport()
    with with_training_weights(runner, opt):
        old = runner.held(opt, runner.route(opt))
        new, report.overridden = runner.regrouped(opt, tx)
        route = runner.route_over(new.groups, runner.with_state(opt), tx=tx, names=new.names)
        check_options(route, new.names.model)
        state = Carry(route, old.state, report, converts=True).taken_by(route.stages)
        rates = [[group.get("lr") for group in side] for side in (opt.param_groups, new.groups)]
        is_driven = any("initial_lr" in group for group in opt.param_groups)
        if is_driven and (new.sources != [*range(len(rates[0]))] or not all(map(same, *rates))):
            warnings.warn(
                "the new chain has other rates or groups than the scheduler remembers, and some "
                "schedulers would put the old rates back; build the scheduler again",
                stacklevel=4,
            )
        layout.full_header(route, {})  # A faulty schedule raises here, before anything changes.
        runner.tx = tx
        runner.commit_groups(opt, new)
        runner.go_on_with(opt, route, state, old.others)
    return report


def refuse_evaluating(runner: Runner) -> None:
    if runner.evaluating:
        raise RuntimeError("the model holds its evaluation weights; call optimizer.train() first")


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


def reset_state(runner: Runner, opt: Optimizer, mask: Any) -> None:
    refuse_evaluating(runner)
    route = runner.route(opt)
    old, afresh = runner.held(opt, route), set(chosen_paths(route, mask))
    state = Carry(route, old.state, LoadReport(), afresh=afresh).taken_by(route.stages)
    runner.go_on_with(opt, route, state, old.others)


def load_master_params(runner: Runner, opt: Optimizer, weights: Any) -> None:
    refuse_evaluating(runner)
    route = runner.route(opt)
    leaves, old = route.leaves, runner.held(opt, route)
    given = with_trees({"weights": weights}, {"weights"}, runner.names, runner.groups(opt), "the")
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
    runner.go_on_with(opt, route, old.state, old.others)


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

    def __init__(self, runner: Runner, opt: Optimizer, old: Tensor, new: Tensor, rows: Any) -> None:
        refuse_evaluating(runner)
        self._runner, self._opt, self._old, self._new = runner, opt, old, new
        before = runner.route(opt)
        params = params_in(opt.param_groups)
        i = _index(old, params, "replace_param")
        self.path = before.leaves.paths[i]
        if not isinstance(new, Tensor) or not new.is_leaf:
            raise TypeError(f"the new {self.path!r} must be a leaf tensor, such as an nn.Parameter")
        if new is not old and any(new is param for param in params):
            raise ValueError(f"the new {self.path!r} is in the optimizer already")
        self.rows: Rows = clean_rows(rows, self.path, new)
        self._held = runner.held(opt, before)
        groups = [{**g, "params": self._swapped(g["params"])} for g in runner.groups(opt)]
        with_state = runner.with_state(opt)
        self._route = runner.route_over(
            groups, with_state | {new} if old in with_state else with_state
        )
        runner.refuse_misuse(self._route)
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
        self._runner.names.expect(params_in(self._opt.param_groups))
        self._runner.go_on_with(self._opt, self._route, self._state, self._held.others)
