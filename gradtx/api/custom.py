"""Stages that take whole trees, such as a user's Optax-style pair of functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

import torch
from torch import Tensor

from gradtx.api.rule import Rule
from gradtx.core.record import call_text
from gradtx.core.tree import listing

Flat = dict[str, Tensor]


class TreeRule(Rule):
    """A stage that sees all its leaves at once. It runs unfused; its neighbours still fuse."""

    elementwise = False
    _whole_tree = True

    def start(self, params: Flat) -> Any:
        """The first state, as `{slot: tensor or {path: tensor}}`."""
        return {}

    def _init_tree(self, params: Flat) -> dict[str, Any]:
        wide = {k: p.to(torch.promote_types(p.dtype, torch.float32)) for k, p in params.items()}
        state = self.start(wide)
        if not isinstance(state, Mapping):
            if state is None or state == ():
                return {}
            raise TypeError(f"{self!r}: init must return a dict of slots; got {state!r}")
        copy: dict[str, Any] = {}
        for name, entry in state.items():
            if isinstance(entry, Tensor):
                copy[name] = entry.clone()
            elif not (
                isinstance(entry, Mapping)
                and all(k in params and isinstance(t, Tensor) for k, t in entry.items())
            ):
                raise TypeError(
                    f"{self!r}: the slot {name!r} must be a tensor or {{path: tensor}}, with paths "
                    f"among {listing(list(params))}; got {entry!r}"
                )
            elif entry:
                copy[name] = {path: tensor.clone() for path, tensor in entry.items()}
        return copy


class transform(TreeRule):
    """A stage from an Optax-style pair of functions.

    `init(params)` returns `{slot: tensor or {path: tensor}}`, and `update(grads, state, params)`
    returns `(updates, state)`. Both get flat `{path: tensor}` dicts; `update` gets only the leaves
    that have a gradient. Its keyword-only parameters are inputs of the chain.

    >>> def update(grads, state, params, *, boost=1.0):
    ...     return {path: boost * g for path, g in grads.items()}, state
    >>> tx = gtx.chain(gtx.transform(lambda params: {}, update), gtx.sgd(0.5))
    >>> params = {"w": torch.zeros(1)}
    >>> tx.update({"w": torch.ones(1)}, tx.init(params), params, boost=4.0)[0]
    {'w': tensor([-2.])}
    """

    init_fn: Callable[[Flat], Any]
    update_fn: Callable[..., tuple[Any, Any]]
    _required: dict[str, bool] = field(compare=False)

    _role = "signed"
    _places_state = True

    def __init__(self, init: Callable[[Flat], Any], update: Callable[..., tuple[Any, Any]]) -> None:
        if not (callable(init) and callable(update)):
            raise TypeError(f"transform takes two functions; got {init!r} and {update!r}")
        parameters = inspect.signature(update).parameters.values()
        required = {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY}
        for name, value in (("init_fn", init), ("update_fn", update), ("_required", required)):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return call_text("transform", [self.init_fn, self.update_fn], {})

    def _takes(self) -> Mapping[str, Any]:
        return self._required

    def start(self, params: Flat) -> Any:
        return self.init_fn(params)

    def _update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, inputs: dict[str, Any]
    ) -> tuple[Any, Any]:
        result = self.update_fn(grads, state, params, **{k: inputs[k] for k in inputs if k != "x"})
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise TypeError(f"{self!r}: update must return ({{path: update}}, state)")
        after = result[1] or {}
        added = [name for name in after if name not in state and after[name] != {}]
        if added:
            raise ValueError(f"{self!r}: update returned {listing(added)}, which init did not")
        return result[0], after
