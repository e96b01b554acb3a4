"""The base class of everything that can go in a chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradtx.api.update import Arguments, Shortcuts, interpreted
from gradtx.core.hyper import Tunable
from gradtx.core.trees.leaves import Leaves, flatten_tensors
from gradtx.program.choice import Fused, clean_fused
from gradtx.program.explain import explain
from gradtx.routing.nested import note_start
from gradtx.routing.options import check_options
from gradtx.routing.route import Routable, Route
from gradtx.routing.routes import routed, routes_for
from gradtx.routing.stage import Scope
from gradtx.routing.whole_chain import check_whole_chain
from gradtx.state import events as between_steps, schema as states
from gradtx.state.carry import Carry, Differences
from gradtx.state.describe import Table, Text, describe
from gradtx.state.rows import rows_by_path
from gradtx.state.schema import State
from gradtx.step.lower import lower

T = TypeVar("T")


class Transform(Tunable):
    """A pure gradient transform. It is immutable data: all that changes is in its state."""

    # They save time only: no result depends on them.
    __slots__ = ("_routes", "_shortcuts")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def _routed(
        self, leaves: Leaves, around: Callable[[Routable], Routable] | None = None
    ) -> Route:
        if torch.compiler.is_compiling():
            return Route(self if around is None else around(self), leaves)
        routes = getattr(self, "_routes", None) or routes_for(self)
        object.__setattr__(self, "_routes", routes)
        return routed(self, leaves, routes, around)

    def _route_over(self, params: Any) -> Route:
        return self._routed(Leaves(flatten_tensors(params, "params")[0]))

    def _route(self, route: Route, scope: Scope) -> None:
        """Add this transform's stages to `route`, for the leaves in `scope`."""
        raise NotImplementedError

    def init(self, params: Any) -> State:
        """The state before the first update, for any pytree of tensors."""
        route = self._route_over(params)
        if not torch.compiler.is_compiling():
            route.leaves.refuse_repeats()
            check_whole_chain(route)
            note_start(route)
            check_options(route)
        return states.initial(route, route.running(()))

    def update(self, grads: Any, state: State, params: T, **inputs: Any) -> tuple[T, State]:
        """The updates, shaped like `params`, and the next state. No argument is changed.

        A `None` gradient skips its leaf. `inputs` are per-step values, such as `loss=`.
        """
        arguments = Arguments(grads, state, params, inputs)
        if torch.compiler.is_compiling():
            return interpreted(self._routed, arguments)
        if not hasattr(self, "_shortcuts"):
            object.__setattr__(self, "_shortcuts", Shortcuts(self))
        return self._shortcuts.update(self._routed, arguments)  # type: ignore[attr-defined]

    def carry_over(self, state: State, params: Any, *, rows: Any = None) -> State:
        """This chain's state for `params`, with a copy of whatever fits from another's `state`.

        A stage goes on from the one of the same rule that had the same leaves, wherever that stood
        and however it was stored. Counts and schedule positions go on too. The rest starts afresh,
        as does a leaf whose shape has changed, unless `rows` has `{path: old rows}` for it: one for
        each new row, with -1 for a fresh one, or None to keep the leading rows.
        """
        if not isinstance(state, dict) or not all(isinstance(v, dict) for v in state.values()):
            raise TypeError(
                f"carry_over takes a chain's state, then params; got a {type(state).__name__} "
                "that is no state. For an Optimizer, use set_chain"
            )
        route = self._route_over(params)
        route.leaves.refuse_repeats()
        check_whole_chain(route)
        check_options(route)
        stages = route.running(())
        carry = Carry(route, state, Differences(), rows=rows_by_path(rows, route.leaves), copy=True)
        return states.completed(route, stages, carry.taken_by(stages))

    def observe(self, state: State, **events: Any) -> State:
        """The state after news between steps, such as `anchor=tree` or `metric=value`."""
        return between_steps.observe(self._routed(Leaves({})), state, events)

    def metrics(self, state: State) -> dict[str, Tensor]:
        """What the last update recorded: `lr`, `grad_norm` (each per label), `skipped_steps`."""
        return between_steps.metrics(self._routed(Leaves({})), state)

    def describe(self, params: Any, *, max_names: int = 12) -> Table:
        """A table of which leaves get which treatment, with up to `max_names` names a row."""
        return describe(self._route_over(params), max_names)

    def explain(self, params: Any, *, fused: Fused = None, code: bool = False) -> Text:
        """How an in-place step on `params` runs: its passes, their stages and back ends, and why
        a stage does not fuse. With `code`, also the plan's steps and the generated code.
        """
        route = self._route_over(params)
        return explain(route, lower(route, route.running(())), clean_fused(fused), code)


def clean_transform(value: Any, where: str) -> Transform:
    """`value`, if it is a transform."""
    if isinstance(value, Transform):
        return value
    way_out = "make one from a pair of functions with gradtx.transform(init, update)"
    if isinstance(value, torch.optim.Optimizer):
        way_out = "to add stages to a torch optimizer, use gradtx.wrap(optimizer, tx)"
    elif isinstance(value, (list, tuple)):
        way_out = "join several with gradtx.chain(*stages)"
    elif callable(value):
        way_out = "it may be one that has not been called, as in gradtx.scale_by_adam()"
    raise TypeError(f"{where} must be a transform; got {value!r}; {way_out}")
