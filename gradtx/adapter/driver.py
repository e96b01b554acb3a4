"""Runs the engine on an optimizer's groups and state, and notices when others change them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.adapter import settings
from gradtx.adapter.checkpoint import header_of
from gradtx.adapter.hyperparameters import GroupHyperparameters, Reading, Shown
from gradtx.adapter.ledger import EVALUATING, TRAINING_WEIGHTS, Ledger, Store
from gradtx.adapter.links import Link
from gradtx.adapter.parameters import Group, params_in
from gradtx.adapter.scaling import SCALER_INPUTS, scaler_inputs, unscale
from gradtx.adapter.stepper import Stepper
from gradtx.api.evaluation import evaluated
from gradtx.api.transform import Transform
from gradtx.core.form import to_local
from gradtx.core.weights import by_path
from gradtx.engine.binding import Bound
from gradtx.engine.choice import Fused
from gradtx.engine.engine import Engine
from gradtx.engine.recorder import building
from gradtx.plan.arguments import taken
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage
from gradtx.plan.state import State


def refuse_climbing(route: Route) -> None:
    """Raise if a leaf goes only through stages that are known to keep the sign."""
    safe = {*route.rates, *route.frozen, *route.leaves.dormant}
    for stage in route.stages:
        if stage.role in ("flip", "signed") or (stage.role is None and not stage.vouched):
            safe.update(stage.members)
    for i in route.stages[0].members:
        if i not in safe:
            raise ValueError(
                f"{route.leaves.paths[i]!r} passes no learning-rate stage, so each step would add "
                "its gradient and climb the loss; end the chain with scale_by_lr(lr), or freeze it"
            )


def is_fake_step(groups: list[Group]) -> bool:
    """Whether this is the step with which torch.distributed.checkpoint makes a state appear."""
    return all(group.get("lr") == 0 for group in groups) and all(
        param.grad is not None and not param.grad.is_sparse and not to_local(param.grad).any()
        for param in params_in(groups)
        if param.requires_grad
    )


def _per_example(given: dict[str, Any], route: Route) -> list[Any]:
    leaves = route.leaves
    trained = [path for i, path in enumerate(leaves.paths) if i not in leaves.dormant]
    found = by_path(
        given, [path for path in trained if given.get(path, path) is not None], "per_example_grads"
    )
    return [found.get(path) for path in leaves.paths]


class Survey(NamedTuple):
    """The chain over an optimizer's parameters, groups and state as they are now."""

    route: Route
    hyperparameters: GroupHyperparameters
    reading: Reading
    #: The stages that run.
    stages: list[Stage]
    shared: dict[str, Any]


class _Running(NamedTuple):
    """An engine, and what the groups must go on saying for it to serve."""

    stepper: Stepper
    hyperparameters: GroupHyperparameters
    reading: Reading
    #: Its steps come from a `GradScaler`.
    scaled: bool

    def serves(self, reading: Reading) -> bool:
        return reading.overrides == self.reading.overrides and (
            (self.reading.off - reading.off).issubset(self.stepper.engine.stages)
        )


class Driver:
    """All that an `Optimizer` keeps besides torch's attributes.

    It is one mutable object because trainers' wrappers forward attribute reads but not writes.
    """

    def __init__(self, tx: Transform, fused: Fused) -> None:
        self.ledger, self.fused = Ledger(tx), fused
        self.inputs: frozenset[str] = frozenset()
        self.evaluating = False
        self.links: list[Link] = []
        self._shown: dict[int, Shown] = {}
        self._running: _Running | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if not k.startswith("_")}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.ledger, self.fused, self.inputs = state["ledger"], state["fused"], state["inputs"]
        self.evaluating, self.links = state["evaluating"], state.get("links", [])
        self._shown, self._running = {}, None

    def share(self, groups: list[Group], shared: dict[str, Any]) -> None:
        for group in groups:
            group["gradtx"] = shared

    def survey(self, opt: Any, scaled: bool = False) -> Survey:
        groups = opt.param_groups
        self.ledger.roster.follow(groups)
        for link in self.links:
            link.follow(groups)
        route = self.ledger.route(groups, {p for p, held in opt.state.items() if held}, scaled)
        shared = self.ledger.header(route, header_of(groups) or {})
        hyperparameters = GroupHyperparameters(route, groups, self._shown)
        reading = hyperparameters.read(groups)
        stages = hyperparameters.running(reading, self.ledger.stages_with_state(opt.state, shared))
        return Survey(route, hyperparameters, reading, stages, shared)

    def refresh(self, opt: Any, route: Route | None = None) -> None:
        """After groups or state were replaced: show the chain's rates, and drop the engine."""
        groups, self._running = opt.param_groups, None
        route = route or self.ledger.route(groups, {p for p, held in opt.state.items() if held})
        shared = self.ledger.header(route, header_of(groups) or {})
        GroupHyperparameters(route, groups, self._shown).show(groups, shared)
        self.share(groups, shared)
        self.inputs = taken(route)

    def install(self, opt: Any, groups: list[Group], store: Store, shared: dict[str, Any]) -> None:
        """Replace the groups' values and the whole state, keeping the containers."""
        for link in self.links:  # What is loaded is newer than any change so far.
            link.follow(opt.param_groups)
        for group, values in zip(opt.param_groups, groups, strict=True):
            group.update(values)
        opt.state.clear()
        opt.state.update(store)
        self.ledger.early.clear()
        self.evaluating = bool(shared.get(EVALUATING, False))
        self.share(opt.param_groups, shared)
        self.refresh(opt)

    def complete_state(self, opt: Any, scaled: bool = False) -> tuple[Survey, State]:
        """The functional state, with first values where there is none yet. Nothing is stored."""
        survey = self.survey(opt, scaled)
        return survey, self.ledger.gather(survey.route, survey.stages, opt.state, survey.shared)

    @building()
    def start(self, opt: Any, scaled: bool = False) -> tuple[_Running, Bound]:
        """Give every trained parameter its state, and make an engine for it."""
        (route, hyperparameters, reading, stages, shared), state = self.complete_state(opt, scaled)
        refuse_climbing(route)
        engine = Engine(
            route, state, self.fused, stages, reading.overrides, hyperparameters.previews
        )
        self.ledger.publish(route, state, opt.state, shared)
        self.share(opt.param_groups, shared)
        self.inputs = taken(route)
        self._running = _Running(
            Stepper(engine, opt.param_groups), hyperparameters, reading, scaled
        )
        return self._running, engine.bound_to(route, state)

    def _ready(self, opt: Any, params: list[Tensor], scaled: bool) -> tuple[_Running, Bound]:
        """An engine for the optimizer as it is now, and the tensors for its step."""
        running, groups = self._running, opt.param_groups
        bound = running and running.stepper.bind(groups, params, opt.state, header_of(groups) or {})
        if running is None or bound is None or running.scaled != scaled:
            return self.start(opt, scaled)
        for link in self.links:
            link.follow(groups)
        reading = running.hyperparameters.read(groups)
        if reading is not running.reading:
            if not running.serves(reading):
                return self.start(opt, scaled)
            running = self._running = running._replace(reading=reading)
        return running, bound

    def step(self, opt: Any, inputs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():  # It runs between the graphs, with its own kernels.
            return torch.compiler.disable(self.step)(opt, inputs)
        groups = opt.param_groups
        if not opt.state:
            ours = any(
                n < len(groups) and shown.is_in(groups[n]) for n, shown in self._shown.items()
            )
            if not ours and is_fake_step(groups):
                self.start(opt)
                return None
        if self.evaluating:
            raise RuntimeError(
                "the model holds its evaluation weights; call optimizer.train() first"
            )
        params = params_in(groups)
        scaling = {} if opt.__dict__.keys().isdisjoint(SCALER_INPUTS) else scaler_inputs(opt)
        (stepper, hyperparameters, reading, _), bound = self._ready(opt, params, bool(scaling))
        engine = stepper.engine
        if hyperparameters.owned:
            hyperparameters.guard(groups, header_of(groups) or {})
        grads: Any = [param.grad for param in params]
        if "per_example_grads" in inputs and any(stage.per_example for stage in engine.stages):
            inputs = dict(inputs)
            given = self.ledger.roster.by_path(
                inputs.pop("per_example_grads"), groups, "per_example_grads"
            )
            grads = _per_example(given, engine.route)
        inputs = self.ledger.roster.with_paths(engine.stages, groups, inputs)
        run = engine.run(bound, grads, inputs | scaling, reading.values)
        run.write_in_place()
        if "grad_scale" in scaling:
            unscale([param.grad for param in params], scaling["grad_scale"])
        if hyperparameters.owned:
            hyperparameters.show(groups, header_of(groups) or {}, run.table.scalars)
        return None

    def observe(self, opt: Any, events: dict[str, Any]) -> None:
        groups, (_, hyperparameters, _, _, shared) = opt.param_groups, self.survey(opt)
        hyperparameters.guard(groups, shared)
        self.ledger.observe(groups, opt.state, shared, events)
        self.share(groups, shared)
        hyperparameters.show(groups, shared)

    @torch.no_grad()
    def swap_weights(self, opt: Any, evaluating: bool) -> None:
        """Put the evaluation weights in the model, or the training weights back, bit for bit."""
        shared = header_of(opt.param_groups) or {}
        if evaluating == self.evaluating or EVALUATING not in shared or not opt.state:
            return
        if evaluating:
            survey, state = self.complete_state(opt)
            for i, values in evaluated(survey.route, survey.stages, state).items():
                param = survey.route.leaves.tensors[i]
                opt.state[param][TRAINING_WEIGHTS] = param.detach().clone()
                param.copy_(values)
        else:
            for param in [param for param, held in opt.state.items() if TRAINING_WEIGHTS in held]:
                param.copy_(opt.state[param].pop(TRAINING_WEIGHTS))
        self.evaluating = evaluating
        self.share(
            opt.param_groups, {**(header_of(opt.param_groups) or {}), EVALUATING: evaluating}
        )

    def adopt_groups(self, opt: Any, first: int) -> Route:
        """Check the groups from index `first` on, and give them the chain's numbers."""
        self.ledger.roster.follow(opt.param_groups)
        route = self.ledger.route(opt.param_groups, opt.state)
        refuse_climbing(route)
        if first == 0:
            opt.defaults.update(settings.defaults_of(route))
        links = settings.fill(route, opt.param_groups, first, opt.defaults)
        self.refresh(opt, route)
        self.links += links
        return route
