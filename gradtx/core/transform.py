"""The base class of everything that can go in a chain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradtx.core import reference, state as states
from gradtx.core.form import is_sharded
from gradtx.core.hyper import Tunable
from gradtx.core.objective import with_objective
from gradtx.core.route import Route, Scope
from gradtx.core.torch_private import spare_a_second_trace
from gradtx.core.tree import Leaves, flatten_tensors, pair

if TYPE_CHECKING:
    from gradtx.core.describe import Table
    from gradtx.core.state import State


class Transform(Tunable):
    """A pure gradient transform. It is immutable data: all that changes is in its state."""

    # The last route, without its tensors. It saves time only: no result depends on it.
    __slots__ = ("_last",)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def _routed(self, flat: dict[str, Any]) -> Route:
        if torch.compiler.is_compiling():
            return Route(self, Leaves(flat))
        forms = [
            (k, None if t is None else (t.shape, t.dtype, t.device, is_sharded(t)))
            for k, t in flat.items()
        ]
        known, route = getattr(self, "_last", (None, None))
        if route is not None and forms == known:
            return route.holding([t for t in flat.values() if t is not None])
        route = Route(self, Leaves(flat))
        if not route.leaves.inspected:
            object.__setattr__(self, "_last", (forms, route.holding([])))
        return route

    def _route(self, route: Route, scope: Scope) -> None:
        """Add this transform's stages to `route`, for the leaves in `scope`."""
        raise NotImplementedError

    def init(self, params: Any) -> State:
        """The state before the first update, for any pytree of tensors."""
        route = self._routed(flatten_tensors(params, "params")[0])
        if not torch.compiler.is_compiling():
            route.leaves.refuse_repeats([id(tensor) for tensor in route.leaves.tensors])
        return states.initial(route, route.running(()))

    def update(self, grads: Any, state: State, params: Any, **inputs: Any) -> tuple[Any, State]:
        """The updates, shaped like `params`, and the next state. No argument is changed.

        A `None` gradient skips its leaf. `inputs` are per-step values, such as `loss=`.
        """
        flat, spec = flatten_tensors(params, "params")
        paired = pair(grads, flat, "grads")
        route = self._routed(flat)
        paths, inputs = route.leaves.paths, with_objective(inputs, params)
        updates, state, _ = reference.update(route, [paired[p] for p in paths], state, inputs)
        if torch.compiler.is_compiling():
            spare_a_second_trace()
        by_path = dict(zip(paths, updates, strict=True))
        return spec.unflatten([by_path.get(path) for path in flat]), state

    def observe(self, state: State, **events: Any) -> State:
        """The state after news between steps, such as `anchor=tree` or `metric=value`."""
        return states.observe(Route(self, Leaves({})), state, events)

    def metrics(self, state: State) -> dict[str, Tensor]:
        """What the last update recorded: `lr`, `grad_norm` (each per label), `skipped_steps`."""
        return states.metrics(Route(self, Leaves({})), state)

    def describe(self, params: Any, *, max_names: int = 12) -> Table:
        """A table of which leaves get which treatment, with up to `max_names` names a row."""
        from gradtx.core.describe import describe

        return describe(Route(self, Leaves(flatten_tensors(params, "params")[0])), max_names)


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
