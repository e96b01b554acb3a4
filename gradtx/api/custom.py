"""A stage from a user's Optax-style pair of functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import optree
import torch
from torch import Tensor

from gradtx.api.rule import TreeRule
from gradtx.api.transform import Transform
from gradtx.api.update import leaving_out
from gradtx.core.declarations import OTHER_INPUTS, Input
from gradtx.core.record import call_text
from gradtx.core.rules.view import View
from gradtx.core.trees.leaves import NAMESPACE, Flat, Leaves, paths_of
from gradtx.routing.route import Route
from gradtx.state.schema import is_per_leaf, scalar_dtype
from gradtx.step.arguments import taken
from gradtx.step.whole.trees import WithoutParams

# A state of another form than `{slot: tensor or {path: tensor}}` is kept in that form too. The
# slots' names are then its parts' paths, after this mark.
_NESTED = "."


class _Nest(NamedTuple):
    """How to take a nested state apart into slots, and to put it together."""

    spec: optree.PyTreeSpec
    names: list[str]

    @staticmethod
    def of(state: Any, params: Flat) -> _Nest:
        def is_slot(node: Any) -> bool:
            return is_per_leaf(node, params) and len(node) > 0

        spec = optree.tree_structure(state, is_slot, namespace=NAMESPACE)
        return _Nest(spec, [_NESTED + path for path in paths_of(spec)])

    def slots(self, state: Any) -> dict[str, Any]:
        parts: list[Any] = self.spec.flatten_up_to(state)
        return dict(zip(self.names, parts, strict=True))

    def state(self, slots: Mapping[str, Any]) -> Any:
        return self.spec.unflatten([slots[name] for name in self.names])


def _as_slot(part: Any, params: Flat) -> Any:
    if not isinstance(part, (int, float)):
        return part
    device = next(iter(params.values())).device if params else None
    dtype = torch.float32 if isinstance(part, float) else scalar_dtype(part)
    return torch.full((), part, dtype=dtype, device=device)


def _declared_inputs(update: Callable[..., Any]) -> dict[str, Input]:
    found = {}
    for p in inspect.signature(update).parameters.values():
        if p.kind is p.KEYWORD_ONLY:
            found[p.name] = (
                Input(kind="object") if p.default is p.empty else Input(p.default, "object")
            )
        elif p.kind is p.VAR_KEYWORD:
            found[OTHER_INPUTS] = Input(None, "object")
    return found


class transform(TreeRule):
    """A stage from an Optax-style pair of functions.

    `init(params)` returns any pytree of tensors, and `update(grads, state, params)` returns
    `(updates, state)`. Both get flat `{path: tensor}` dicts. `update` gets only the leaves that
    have a gradient, also in each dict by path that the state holds. Its keyword-only parameters are
    inputs of the chain, and `**inputs` gets those that no stage takes by name.

    >>> inner = gtx.sgd(0.5, momentum=0.9)
    >>> def update(grads, state, params, *, boost=1.0):
    ...     updates, state = inner.update(grads, state, params)
    ...     return {path: boost * u for path, u in updates.items()}, state
    >>> tx, params = gtx.transform(inner.init, update), {"w": torch.zeros(1)}
    >>> tx.update({"w": torch.ones(1)}, tx.init(params), params, boost=4.0)[0]
    {'w': tensor([-2.])}
    """

    # It spares calls of `init` only: no result depends on it.
    __slots__ = ("_nests",)

    init_fn: Callable[[Flat], Any]
    update_fn: Callable[..., tuple[Any, Any]]

    if TYPE_CHECKING:
        _nests: ClassVar[dict[frozenset[str], _Nest]]
        _takes_all: ClassVar[bool]

    role = "signed"
    places_state = True

    def __init__(self, init: Callable[[Flat], Any], update: Callable[..., tuple[Any, Any]]) -> None:
        if not (callable(init) and callable(update)):
            raise TypeError(f"transform takes two functions; got {init!r} and {update!r}")
        object.__setattr__(self, "init_fn", init)
        object.__setattr__(self, "update_fn", update)
        self._inspect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(init_fn=state["init_fn"], update_fn=state["update_fn"])
        self._inspect()

    def _inspect(self) -> None:
        """Declare what `update` takes. If it is a transform's own, that says so itself."""
        owner, inputs = getattr(self.update_fn, "__self__", None), _declared_inputs(self.update_fn)
        whole = isinstance(owner, Transform) and self.update_fn == owner.update
        if whole and isinstance(owner, Transform):
            route = Route(owner, Leaves({}))
            inputs = {name: Input(None, "object") for name in sorted(taken(route) - {"only"})}
            fills = any([stage.fills_missing for stage in route.stages])
            object.__setattr__(self, "missing_is_zero", fills)
        for name, value in (("inputs", inputs), ("_takes_all", whole), ("_nests", {})):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return call_text("transform", [self.init_fn, self.update_fn], {})

    def start(self, params: Flat) -> Mapping[str, Tensor | Flat]:
        state = self.init_fn(params)
        if state is None or (type(state) is tuple and not state):
            return {}
        if isinstance(state, Mapping) and all(
            [isinstance(entry, Tensor) or is_per_leaf(entry, params) for entry in state.values()]
        ):
            return state
        slots = _Nest.of(state, params).slots(state) or {_NESTED: 0}
        return {name: _as_slot(part, params) for name, part in slots.items()}

    def _nest(self, names: tuple[str, ...], grads: Flat, x: View) -> _Nest | None:
        if not (names and names[0].startswith(_NESTED)):
            return None
        known: dict[frozenset[str], _Nest] = {} if torch.compiler.is_compiling() else self._nests
        if frozenset(names) not in known:
            params = grads if isinstance(x.params, WithoutParams) else x.params
            known[frozenset(names)] = _Nest.of(self.init_fn(params), params)
        return known[frozenset(names)]

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Mapping[str, Tensor | None], Mapping[str, Any]]:
        inputs, nest = dict(x.inputs), self._nest(tuple(state), grads, x)
        others = inputs.pop(OTHER_INPUTS, {})
        given: Mapping[str, Tensor | None] = grads
        if self._takes_all:  # Its selectors must see every leaf, and it skips those that are None.
            params = x.params
            given = {path: grads.get(path) for path in params}
            inputs = {name: value for name, value in inputs.items() if value is not None}
        for name in [name for name, entry in state.items() if isinstance(entry, dict)]:
            state[name] = {path: t for path, t in state[name].items() if path in params}
        before = state if nest is None else nest.state(state)
        left_out = [path for path in x.paths if path not in params]
        with leaving_out(left_out) if left_out else nullcontext():
            result = self.update_fn(given, before, params, **inputs, **others)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise TypeError(f"{self!r}: update must return ({{path: update}}, state)")
        try:
            after = (result[1] or {}) if nest is None else nest.slots(result[1])
        except ValueError as error:
            raise ValueError(f"{self!r}: update must return a state like init's: {error}") from None
        for name in [name for name in state if nest is None and name not in after]:
            if isinstance(state[name], Tensor) or state[name]:
                raise ValueError(f"{self!r}: update did not return {name!r}, which init did")
        return result[0], after
