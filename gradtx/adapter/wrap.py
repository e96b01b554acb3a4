"""`wrap`: a chain in front of any torch optimizer."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtx.adapter.checkpoint import LoadReport, Match, as_numbers, header_of, lacks_float64
from gradtx.adapter.driver import is_fake_step
from gradtx.adapter.ledger import Ledger
from gradtx.adapter.parameters import Group, params_in, reset_gradients
from gradtx.adapter.settings import spans
from gradtx.adapter.stepper import Stepper
from gradtx.api.transform import Transform, clean_transform
from gradtx.core.declarations import AFTER_RATE
from gradtx.core.names import unwrapped
from gradtx.core.torch_private import run_hooks
from gradtx.core.tree import Leaves
from gradtx.engine.binding import Bound
from gradtx.engine.choice import Fused, clean_fused
from gradtx.engine.engine import Engine
from gradtx.engine.explain import explain
from gradtx.engine.recorder import building
from gradtx.engine.run import Transformed
from gradtx.plan.arguments import taken
from gradtx.plan.describe import Table, Text, describe
from gradtx.plan.lower import lower
from gradtx.plan.route import Route


def _inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name), lambda self, v: setattr(self.inner, name, v)
    )


class wrap(torch.optim.Optimizer):
    """Any torch optimizer, with `tx` run on the gradients before each of its steps.

    The result shares the inner optimizer's groups, so schedulers drive either, and its checkpoint
    holds both states. `.grad` is restored after a step. While `tx` is idle, as `accumulate` is
    between windows, the inner optimizer does not step. `tx` must have no learning rate. `fused` is
    as in `Optimizer`.

    >>> model = torch.nn.Linear(3, 1)
    >>> opt = gtx.wrap(torch.optim.SGD(model.named_parameters(), 0.1), gtx.add_proximal_term(0.01))
    >>> opt.observe(anchor=model)
    """

    param_groups, state, defaults = _inner("param_groups"), _inner("state"), _inner("defaults")
    # Released pickles have no `_fused`.
    _fused: Fused = None

    def __init__(
        self, optimizer: torch.optim.Optimizer, tx: Transform, *, fused: Fused = None
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"wrap takes a torch optimizer, then a chain; got {optimizer!r} first")
        self.inner, self._ledger = optimizer, Ledger(clean_transform(tx, "wrap: tx"))
        # Optimizers take any entry in their own state for a sign that they have made theirs.
        self._store: dict[Tensor, dict[str, Any]] = {}
        self._shared: dict[str, Any] = {}
        self._key: str = optimizer._key + "_wrap" if isinstance(optimizer, wrap) else "gradtx_wrap"
        self._fused = clean_fused(fused)
        self.__setstate__({})  # Makes the tables of hooks.
        for stage in self._route().stages:
            if stage.role in ("rate", *AFTER_RATE):
                raise ValueError(
                    f"wrap: {stage.name} works on the step itself, but the wrapped optimizer has "
                    "the learning rate; drop that stage, or use gradtx.Optimizer"
                )

    @property
    def tx(self) -> Transform:
        """The chain."""
        return self._ledger.tx

    def __getstate__(self) -> dict[str, Any]:
        kept = "inner", "_ledger", "_store", "_shared", "_key", "_fused"
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # In a list, because trainers' wrappers forward attribute reads but not writes.
        self._steppers: list[Stepper] = []

    def __repr__(self) -> str:
        return f"wrap({self.inner!r}, {self.tx!r})"

    def _named(self) -> list[Group]:
        """The groups, with names that have lost the prefixes of wrappers."""
        groups = self.param_groups
        self._ledger.roster.follow(groups)
        names = iter(unwrapped([name for g in groups for name in g.get("param_names", ())]))
        return [
            {**g, "param_names": [next(names) for _ in g["param_names"]]}
            if "param_names" in g
            else g
            for g in groups
        ]

    def _route(self) -> Route:
        route = self._ledger.route(self._named(), self._store)
        self._shared.update(self._ledger.header(route, self._shared))
        return route

    @building()
    def _start(self) -> tuple[Engine, Bound]:
        """Give every trained parameter its state, and make an engine for it."""
        route = self._route()
        state = self._ledger.gather(route, route.running(()), self._store, self._shared)
        engine = Engine(route, state, self._fused, in_place=False)
        self._ledger.publish(route, state, self._store, self._shared)
        self._steppers[:] = [Stepper(engine, self.param_groups)]
        return engine, engine.bound_to(route, state)

    def _ready(self, params: list[Tensor]) -> tuple[Engine, Bound]:
        for stepper in self._steppers:
            bound = stepper.bind(self.param_groups, params, self._store, self._shared)
            if bound is not None:
                return stepper.engine, bound
        return self._start()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True, *, only: Any = None) -> None:
        """Reset the gradients: all of them, or with `only=` those of that branch of a partition."""
        if only is None:
            self.inner.zero_grad(set_to_none)
        else:
            reset_gradients(self._route(), params_in(self.param_groups), only, set_to_none)

    def train(self) -> None:
        """Passed on, if the inner optimizer has it."""
        getattr(self.inner, "train", lambda: None)()

    def eval(self) -> None:
        """Passed on, if the inner optimizer has it."""
        getattr(self.inner, "eval", lambda: None)()

    @torch.no_grad()
    def _transformed(self, params: list[Tensor], inputs: dict[str, Any]) -> Transformed:
        """The gradients for the inner optimizer. The chain's state does not change yet."""
        if torch.compiler.is_compiling():  # It runs between the graphs, with its own kernels.
            return torch.compiler.disable(self._transformed)(params, inputs)
        engine, bound = self._ready(params)
        if inputs:
            inputs = self._ledger.roster.with_paths(engine.stages, self._named(), inputs)
        result = engine.run(bound, [param.grad for param in params], inputs).transformed()
        staged = {i for stage in engine.stages[1:] if not stage.watches for i in stage.members}
        for i, (param, update) in enumerate(zip(params, result.updates, strict=True)):
            if update is not None and i not in staged:  # So a sparse one stays sparse.
                result.updates[i] = param.grad
        return result

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        """Run `closure`, then `tx`, then the inner step. Returns what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        params = params_in(self.param_groups)
        if not self.state and is_fake_step(self.param_groups):
            self._start()
            return self.inner.step()
        if closure is not None or inputs:
            takes = taken(self._ledger.tx._routed(Leaves({})))
            inputs = self._ledger.roster.inputs_for(takes, self._named(), closure, loss, inputs)
        grads, held_back, commit = self._transformed(params, inputs)
        losses = [loss]

        def again() -> Any:
            # For optimizers such as L-BFGS. The chain's state moves once, by the first gradient.
            if losses:
                return losses.pop()
            value = closure()  # type: ignore[misc]
            _assign(params, self._transformed(params, inputs).updates)
            return value

        wanted = inspect.signature(type(self.inner).step).parameters.get("closure")
        insists = closure is not None and wanted is not None and wanted.default is wanted.empty
        if not (held_back and all(grad is None for grad in grads)):
            with _gradients(params, grads):
                self.inner.step(again) if insists else self.inner.step()
        with torch.no_grad():
            commit()
        return loss

    @torch.no_grad()
    def observe(self, **events: Any) -> None:
        """Tell the chain news between steps, such as `anchor=model`."""
        self._route()
        self._ledger.observe(self._named(), self._store, self._shared, events)

    def metrics(self) -> dict[str, Tensor]:
        """What the chain recorded in the last step."""
        return self._ledger.metrics(self._shared)

    def describe(self, *, max_names: int = 12) -> Table:
        """A table of what the chain does to which parameters."""
        route = self._route()
        return describe(route, max_names, route.running(())[1:])

    def explain(self, *, code: bool = False) -> Text:
        """How the chain runs, as `Optimizer.explain` says it."""
        route = self._route()
        return explain(route, lower(route, route.running(())), self._fused, code, in_place=False)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's checkpoint, with the chain's state added under its own keys."""
        run_hooks(self, "state_dict_pre")
        if self._ledger.early:
            self._start()
        saved = self.inner.state_dict()
        copied: Any = as_numbers if lacks_float64(self.param_groups) else dict
        state = {key: dict(entries) for key, entries in saved["state"].items()}
        for key, param in zip(
            params_in(saved["param_groups"]), params_in(self.param_groups), strict=True
        ):
            for name, tensor in copied(self._store.get(param, {})).items():
                state.setdefault(key, {})[f"{self._key}/{name}"] = tensor
        shared = copied(self._shared)
        groups = [{**group, self._key: shared} for group in saved["param_groups"]]
        return run_hooks(self, "state_dict_post", {**saved, "state": state, "param_groups": groups})

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load both states. A checkpoint of the bare inner optimizer starts the chain afresh."""
        saved = run_hooks(self, "load_state_dict_pre", state_dict)
        match, prefix = Match(saved, self._named(), self._ledger), f"{self._key}/"
        ours = {
            i: {k.removeprefix(prefix): v for k, v in entries.items() if str(k).startswith(prefix)}
            for i, entries in match.entries().items()
        }
        header = header_of(saved["param_groups"], self._key)
        store, shared = (
            match.state(match.route(), header, {i: e for i, e in ours.items() if e})
            if header
            else ({}, {})
        )
        values = match.group_values(None)
        if strict:
            match.report.refuse()

        # The inner optimizer matches by position, so it gets the entries in its own order.
        state = {
            i: {k: v for k, v in entries.items() if not str(k).startswith(prefix)}
            for i, entries in match.entries().items()
        }
        groups = [
            {**{k: v for k, v in group.items() if k != self._key}, "params": list(span)}
            for group, span in zip(values, spans(values), strict=True)
        ]
        for group, live in zip(groups, self.param_groups, strict=True):
            group.update({"param_names": live["param_names"]} if "param_names" in live else {})
        state = copy.deepcopy({i: entries for i, entries in state.items() if entries})
        self.inner.load_state_dict({**saved, "state": state, "param_groups": groups})
        for own in (self._store, self._shared, self._ledger.early):
            own.clear()
        self._store.update(store)
        self._shared.update(shared)
        self._route()
        run_hooks(self, "load_state_dict_post")
        return match.report


def _assign(params: list[Tensor], grads: list[Any]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


@contextmanager
def _gradients(params: list[Tensor], grads: list[Any]) -> Iterator[None]:
    before = [param.grad for param in params]
    _assign(params, grads)
    try:
        yield
    finally:
        _assign(params, before)
