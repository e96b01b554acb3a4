"""`wrap`: a chain in front of any torch optimizer."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradtx.adapter.checkpoint import LoadReport, Match, header_of
from gradtx.adapter.driver import is_fake_step
from gradtx.adapter.ledger import Ledger
from gradtx.adapter.parameters import Group, params_in, reset_gradients
from gradtx.adapter.settings import spans
from gradtx.core import reference, scalars as sc
from gradtx.core.arguments import taken
from gradtx.core.names import unwrapped
from gradtx.core.route import Route
from gradtx.core.torch_private import run_hooks
from gradtx.core.transform import Transform, clean_transform

if TYPE_CHECKING:
    from gradtx.core.describe import Table


def _inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name), lambda self, v: setattr(self.inner, name, v)
    )


class wrap(torch.optim.Optimizer):
    """Any torch optimizer, with `tx` run on the gradients before each of its steps.

    The result shares the inner optimizer's groups, so schedulers drive either, and its checkpoint
    holds both states. `.grad` is restored after a step. While `tx` is idle, as `accumulate` is
    between windows, the inner optimizer does not step. `tx` must have no learning rate.

    >>> model = torch.nn.Linear(3, 1)
    >>> opt = gtx.wrap(torch.optim.SGD(model.named_parameters(), 0.1), gtx.add_proximal_term(0.01))
    >>> opt.observe(anchor=model)
    """

    param_groups, state, defaults = _inner("param_groups"), _inner("state"), _inner("defaults")

    def __init__(self, optimizer: torch.optim.Optimizer, tx: Transform) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"wrap takes a torch optimizer, then a chain; got {optimizer!r} first")
        self.inner, self._ledger = optimizer, Ledger(clean_transform(tx, "wrap: tx"))
        # Optimizers take any entry in their own state for a sign that they have made theirs.
        self._store: dict[Tensor, dict[str, Any]] = {}
        self._shared: dict[str, Any] = {}
        self._key: str = optimizer._key + "_wrap" if isinstance(optimizer, wrap) else "gradtx_wrap"
        self.__setstate__({})  # Makes the tables of hooks.
        for stage in self._route().stages:
            if stage.rule._placement() in ("rate", "finish"):
                raise ValueError(
                    f"wrap: {stage.name} works on the step itself, but the wrapped optimizer has "
                    "the learning rate; drop that stage, or use gradtx.Optimizer"
                )

    @property
    def tx(self) -> Transform:
        """The chain."""
        return self._ledger.tx

    def __getstate__(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in ("inner", "_ledger", "_store", "_shared", "_key")}

    def __repr__(self) -> str:
        return f"wrap({self.inner!r}, {self.tx!r})"

    def _named(self, groups: list[Group]) -> list[Group]:
        names = iter(unwrapped([name for g in groups for name in g.get("param_names", ())]))
        return [
            {**g, "param_names": [next(names) for _ in g["param_names"]]}
            if "param_names" in g
            else g
            for g in groups
        ]

    def _route(self) -> Route:
        route = self._ledger.route(self._named(self.param_groups), self._store)
        self._shared.update(self._ledger.header(route, self._shared))
        return route

    def _start(self, route: Route) -> Any:
        """The functional state, which from now on is stored."""
        state = self._ledger.gather(route, route.running(()), self._store, self._shared)
        self._ledger.publish(route, state, self._store, self._shared)
        return state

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
    def _transformed(self, route: Route, state: Any, inputs: Any) -> tuple[list[Any], Any, bool]:
        """The gradients for the inner optimizer, the next state, and whether the chain is idle."""
        params = route.leaves.tensors
        grads, after, scalars = reference.update(route, [p.grad for p in params], state, inputs)
        last = {i: stage for stage in route.stages for i in stage.members}
        idle = False
        for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if grad is None:
                continue
            flag = sc.outflow(last[i])
            if flag[0] and not scalars[flag].expand(len(params))[i]:
                grads[i], idle = None, True
            elif last[i].index == 0:  # No stage of tx touched it, so a sparse one stays sparse.
                grads[i] = param.grad
            else:
                # The inner optimizer may write to it, and fused ones need the parameter's strides.
                grads[i] = torch.empty_like(param).copy_(grad)
        return grads, after, idle and all(grad is None for grad in grads)

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        """Run `closure`, then `tx`, then the inner step. Returns what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        route, fake = self._route(), not self.state and is_fake_step(self.param_groups)
        groups = self._named(self.param_groups)
        inputs = self._ledger.roster.inputs_for(taken(route), groups, closure, loss, inputs)
        with torch.no_grad():
            state = self._start(route)
        if fake:
            return self.inner.step()
        grads, after, idle = self._transformed(route, state, inputs)
        params, losses = route.leaves.tensors, [loss]

        def again() -> Any:
            # For optimizers such as L-BFGS. The chain's state moves once, by the first gradient.
            if losses:
                return losses.pop()
            value = closure()  # type: ignore[misc]
            _assign(params, self._transformed(route, state, inputs)[0])
            return value

        wanted = inspect.signature(type(self.inner).step).parameters.get("closure")
        insists = closure is not None and wanted is not None and wanted.default is wanted.empty
        if not idle:
            with _gradients(params, grads):
                self.inner.step(again) if insists else self.inner.step()
        self._ledger.publish(route, after, self._store, self._shared)
        return loss

    @torch.no_grad()
    def observe(self, **events: Any) -> None:
        """Tell the chain news between steps, such as `anchor=model`."""
        self._route()
        self._ledger.observe(self._named(self.param_groups), self._store, self._shared, events)

    def metrics(self) -> dict[str, Tensor]:
        """What the chain recorded in the last step."""
        return self._ledger.metrics(self._shared)

    def describe(self, *, max_names: int = 12) -> Table:
        """A table of what the chain does to which parameters."""
        from gradtx.core.describe import describe

        route = self._route()
        return describe(route, max_names, route.running(())[1:])

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's checkpoint, with the chain's state added under its own keys."""
        run_hooks(self, "state_dict_pre")
        if self._ledger.early:
            self._start(self._route())
        saved = self.inner.state_dict()
        state = {key: dict(entries) for key, entries in saved["state"].items()}
        for key, param in zip(
            params_in(saved["param_groups"]), params_in(self.param_groups), strict=True
        ):
            for name, tensor in self._store.get(param, {}).items():
                state.setdefault(key, {})[f"{self._key}/{name}"] = tensor
        shared = dict(self._shared)
        groups = [{**group, self._key: shared} for group in saved["param_groups"]]
        return run_hooks(self, "state_dict_post", {**saved, "state": state, "param_groups": groups})

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load both states. A checkpoint of the bare inner optimizer starts the chain afresh."""
        saved = run_hooks(self, "load_state_dict_pre", state_dict)
        match, prefix = Match(saved, self._named(self.param_groups), self._ledger), f"{self._key}/"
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
