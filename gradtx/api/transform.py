"""The base class of everything that can go in a chain."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from gradtx.api.compiled import update_compiled
from gradtx.api.update import UpdateArguments, Updater, inspect_update
from gradtx.api.without_params import update_without_params
from gradtx.core.hyper import Tunable
from gradtx.core.select import Labels
from gradtx.core.trees.leaves import Leaves, flatten_tensors
from gradtx.inspection.report import Inspection
from gradtx.program.choice import Fused, clean_fused, target_for
from gradtx.recording.retracing import graphs_for
from gradtx.routing.nested import note_start
from gradtx.routing.options import check_options
from gradtx.routing.route import Routable, Route
from gradtx.routing.routes import Kept, kept_for, routed
from gradtx.routing.stage import Scope
from gradtx.routing.whole_chain import check_whole_chain
from gradtx.run.explain import explain
from gradtx.state import events as between_steps, schema as states
from gradtx.state.carry import Carry, Differences
from gradtx.state.describe import Text, TextTable, describe
from gradtx.state.rows import rows_by_path
from gradtx.state.schema import State
from gradtx.step.whole.trees import WithoutParams

T = TypeVar("T")


class Transform(Tunable):
    """A pure gradient transform. It is immutable data: all that changes is in its state."""

    # They save time only: no result depends on them.
    __slots__ = ("_routes_kept", "_updater")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def _kept_for_it(self) -> Kept:
        if not hasattr(self, "_routes_kept"):
            object.__setattr__(self, "_routes_kept", kept_for(self))
        return self._routes_kept  # type: ignore[attr-defined,no-any-return]

    def _routed(
        self, leaves: Leaves, around: Callable[[Routable], Routable] | None = None
    ) -> Route:
        if torch.compiler.is_compiling():
            return Route(self if around is None else around(self), leaves)
        return routed(self, self._kept_for_it(), leaves, around)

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

    @overload
    def update(
        self, grads: T, state: State, params: None = None, **inputs: Any
    ) -> tuple[T, State]: ...

    @overload
    def update(self, grads: Any, state: State, params: T, **inputs: Any) -> tuple[T, State]: ...

    def update(
        self, grads: Any, state: State, params: Any = None, **inputs: Any
    ) -> tuple[Any, State]:
        """The updates, shaped like `params`, and the next state. No argument is changed.

        A `None` gradient skips its leaf. `inputs` are per-step values, such as `loss=`. If no stage
        reads the parameters, `params` may be left out.

        Several threads may call it at once. To move a run to another device, move only `params`.
        Its derivatives run on kernels on the CPU, except in forward mode, and for a maximum,
        `blocks=`, `store_state`, a stage that does not fuse, a metric inside a gate that skips, or
        a rule with its own tensors or derivative.
        """
        if params is None or isinstance(params, WithoutParams):
            return update_without_params(self._routed, self._update, grads, state, inputs)
        return self._update(UpdateArguments(grads, state, params, inputs))

    def _update(self, arguments: UpdateArguments) -> tuple[Any, State]:
        if torch.compiler.is_compiling():
            return update_compiled(self, self._routed, arguments)
        if not hasattr(self, "_updater"):
            object.__setattr__(self, "_updater", Updater(self, self._kept_for_it))
        return self._updater.update(self._routed, arguments)  # type: ignore[attr-defined,no-any-return]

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
        """The last update's `lr`, `grad_norm` and so on, also if a gate skipped it."""
        return between_steps.metrics(self._routed(Leaves({})), state)

    def describe(self, params: Any, *, max_names: int = 12) -> TextTable:
        """A table of which leaves get which treatment, with up to `max_names` names a row.

        A leaf's rate includes the factors that no stage such as Adam or a clip undoes.
        """
        return describe(self._route_over(params), max_names)

    def inspect(
        self, grads: Any, state: State, params: Any, *, by: Labels = None, **inputs: Any
    ) -> Inspection:
        """What `update` would do, measured after each stage, for each leaf or `by` some labels.

        It changes nothing, and holds the results of only a few leaves at a time. With sharded
        leaves, every rank must call it.
        """
        if params is None:
            raise TypeError("inspect compares the updates with the weights, so it needs params")
        return inspect_update(self._routed, UpdateArguments(grads, state, params, inputs), by)

    def explain(self, params: Any, *, fused: Fused = None, code: bool = False) -> Text:
        """How an in-place step on `params` runs: its passes, their stages and back ends, and why
        a stage does not fuse. With `code`, also the graphs and the generated code.
        """
        route = self._route_over(params)
        target = partial(target_for, clean_fused(fused), route.leaves.device)
        return explain(route, graphs_for(route, route.running(())), target, code)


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
