"""Runs the engine on an optimizer's groups and state, and notices when others change them."""

from __future__ import annotations

from itertools import chain
from operator import is_
from typing import Any

import torch

from gradtx.adapter import settings
from gradtx.adapter.checkpoint import header_of
from gradtx.adapter.dials import Dials
from gradtx.adapter.ledger import EVALUATING, TRAINING_WEIGHTS, Ledger, Store
from gradtx.adapter.parameters import Group, params_in
from gradtx.core.arguments import taken
from gradtx.core.evaluation import evaluated
from gradtx.core.form import bare
from gradtx.core.route import Route
from gradtx.core.state import State
from gradtx.core.torch_private import never_compiled
from gradtx.core.transform import Transform
from gradtx.core.weights import by_path
from gradtx.engine.engine import Engine


def refuse_climbing(route: Route) -> None:
    """Raise if a leaf goes only through built-in stages, none of which flips the sign."""
    safe = {*route.rates, *route.frozen, *route.leaves.dormant}
    for stage in route.stages:
        built_in = type(stage.rule).__module__.startswith("gradtx.")
        if not built_in or stage.rule._placement() == "signed":
            safe.update(stage.members)
    for i in route.stages[0].members:
        if i not in safe:
            raise ValueError(
                f"{route.leaves.paths[i]!r} passes no learning-rate stage, so each step would add "
                "its gradient and climb the loss; end the chain with scale_by_lr(lr), or freeze it"
            )


def is_fake_step(groups: list[Group]) -> bool:
    """Whether this is the step with which torch.distributed.checkpoint makes a state appear."""
    trained = [param for param in params_in(groups) if param.requires_grad]
    return all(group.get("lr") == 0 for group in groups) and all(
        param.grad is not None and not param.grad.is_sparse and not bare(param.grad).any()
        for param in trained
    )


def _per_example(given: dict[str, Any], route: Route) -> list[Any]:
    leaves = route.leaves
    trained = [path for i, path in enumerate(leaves.paths) if i not in leaves.dormant]
    found = by_path(
        given, [path for path in trained if given.get(path, path) is not None], "per_example_grads"
    )
    return [found.get(path) for path in leaves.paths]


class Driver:
    """All that an `Optimizer` keeps besides torch's attributes.

    It is one mutable object because trainers' wrappers forward attribute reads but not writes.
    """

    def __init__(self, tx: Transform, fused: bool) -> None:
        self.ledger, self.fused = Ledger(tx), fused
        self.engine: Engine | None = None
        self.dials: Dials | None = None
        self.inputs: list[str] = []
        self.evaluating = False
        self._watched: list[Any] = []
        self._dormant: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {
            **Driver(self.ledger.tx, self.fused).__dict__,
            "ledger": self.ledger,
            "inputs": self.inputs,
            "evaluating": self.evaluating,
        }

    def share(self, groups: list[Group], shared: dict[str, Any]) -> None:
        for group in groups:
            group["gradtx"] = shared

    def survey(self, opt: Any) -> tuple[Route, Dials, dict[str, Any]]:
        """Route the chain over the optimizer's parameters as they are now."""
        route = self.ledger.route(opt.param_groups, {p for p, held in opt.state.items() if held})
        shared = self.ledger.header(route, header_of(opt.param_groups) or {})
        dials = Dials(
            route, opt.param_groups, self.ledger.stages_with_state(opt.state, shared, route)
        )
        if self.dials is not None:
            dials.inherit(self.dials)
        return route, dials, shared

    def refresh(self, opt: Any) -> None:
        """After groups or state were replaced: show the chain's rates, and drop the engine."""
        route, self.dials, shared = self.survey(opt)
        self.engine, self.inputs = None, taken(route)
        self.share(opt.param_groups, shared)
        self.dials.write(opt.param_groups, self.ledger.shared_state(route, shared))

    def install(self, opt: Any, groups: list[Group], store: Store, shared: dict[str, Any]) -> None:
        """Replace the groups' values and the whole state, keeping the containers."""
        for group, values in zip(opt.param_groups, groups, strict=True):
            group.update(values)
        opt.state.clear()
        opt.state.update(store)
        self.ledger.early.clear()
        self.evaluating = bool(shared.get(EVALUATING, False))
        self.share(opt.param_groups, shared)
        self.refresh(opt)

    def complete_state(self, opt: Any) -> tuple[Route, Dials, dict[str, Any], State]:
        """The functional state, with first values where there is none yet. Nothing is stored."""
        route, dials, shared = self.survey(opt)
        return route, dials, shared, self.ledger.gather(route, route.running(()), opt.state, shared)

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, opt: Any) -> Engine:
        """Give every trained parameter its state, and build the engine on it."""
        self.engine = None  # Its buffers go first.
        route, dials, shared, state = self.complete_state(opt)
        refuse_climbing(route)
        engine = Engine(route, state, self.fused)
        dials.read(opt.param_groups, engine)
        self.ledger.publish(route, state, opt.state, shared)
        self.share(opt.param_groups, shared)
        self.engine, self.dials, self.inputs = engine, dials, taken(route)
        self._dormant = [route.leaves.tensors[i] for i in route.leaves.dormant]
        self._watched = self._objects(opt, route.leaves.tensors)
        return engine

    @staticmethod
    def _objects(opt: Any, params: list[Any]) -> list[Any]:
        groups = opt.param_groups
        first = next((group for group in groups if group["params"]), groups[0])
        held = chain.from_iterable(map(dict.values, opt.state.values()))
        return [*params, *held, *first.get("gradtx", {}).values(), *groups]

    def _current_engine(self, opt: Any, params: list[Any]) -> Engine:
        engine = self.engine
        if engine is not None:
            objects = self._objects(opt, params)
            if (
                len(objects) == len(self._watched)
                and all(map(is_, objects, self._watched))
                and engine.is_current()
                and not any(p.requires_grad or p.grad is not None for p in self._dormant)
                and self.dials.read(opt.param_groups, engine)  # type: ignore[union-attr]
            ):
                return engine
        return self.start(opt)

    @never_compiled
    def step(self, opt: Any, inputs: dict[str, Any]) -> None:
        groups = opt.param_groups
        if not opt.state:
            dials = self.dials
            ours = dials is not None and any(dials.wrote(groups, n) for n in dials.owned)
            if not ours and is_fake_step(groups):
                self.start(opt)
                return
        if self.evaluating:
            raise RuntimeError(
                "the model holds its evaluation weights; call optimizer.train() first"
            )
        params = params_in(groups)
        engine = self._current_engine(opt, params)
        dials = self.dials
        assert dials is not None
        if dials.owned:
            dials.guard(groups, engine.state)
        grads: Any = [param.grad for param in params]
        if "per_example_grads" in inputs and any(stage.rule._batched for stage in engine.stages):
            inputs = dict(inputs)
            given = self.ledger.roster.by_path(
                inputs.pop("per_example_grads"), groups, "per_example_grads"
            )
            grads = _per_example(given, engine.route)
        engine.step(grads, inputs)
        if dials.owned:
            dials.write(groups, engine.state)

    @torch.no_grad()
    def swap_weights(self, opt: Any, evaluating: bool) -> None:
        """Put the evaluation weights in the model, or the training weights back, bit for bit."""
        shared = header_of(opt.param_groups) or {}
        if evaluating == self.evaluating or EVALUATING not in shared or not opt.state:
            return
        if evaluating:
            engine = self._current_engine(opt, params_in(opt.param_groups))
            for i, values in evaluated(engine.route, engine.state).items():
                param = engine.route.leaves.tensors[i]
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
        route = self.ledger.route(opt.param_groups, opt.state)
        refuse_climbing(route)
        if first == 0:
            opt.defaults.update(settings.defaults_of(route))
        settings.fill(route, opt.param_groups, first, opt.defaults)
        self.refresh(opt)
        return route
