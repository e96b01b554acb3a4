"""A pure update: by a program where that can be done, and else directly."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from gradtx.core.rules.objective import with_objective
from gradtx.core.select import Labels
from gradtx.core.tensors.device import is_capturing
from gradtx.core.torch_private import is_intercepted, is_transformed
from gradtx.core.trees.leaves import NAMESPACE, Leaves, flatten, flatten_tensors, leaves_of, pair
from gradtx.inspection.measuring import NextStep, inspect, rows_for
from gradtx.inspection.report import Inspection
from gradtx.program.choice import DIFFERENTIABLE, target_for
from gradtx.recording import queries
from gradtx.recording.retracing import CurrentGraph
from gradtx.recording.step_graph import StepGraph
from gradtx.routing.numbers import HyperInput, without_numbers
from gradtx.routing.route import Routable, Route
from gradtx.routing.routes import Kept, kept_for, routed
from gradtx.routing.stage import Stage
from gradtx.run.binding import Binding, FollowedByAutograd
from gradtx.run.memory import Located
from gradtx.run.step_table import Bound, moved_during_step
from gradtx.state import schema
from gradtx.state.placement import moves, placed
from gradtx.state.schema import State
from gradtx.state.upgrade import upgraded
from gradtx.step import direct
from gradtx.step.alarms import alarms_of
from gradtx.step.arguments import check_gradients, check_inputs, refuse_freed
from gradtx.step.lower import lower
from gradtx.step.plan import GroupValues, Override, Scalar

Router = Callable[[Leaves], Route]
Result = tuple[Any, State]
_PLAIN = {Tensor, nn.Parameter, type(None)}
#: How many ways of lying in memory are remembered for arguments of one structure.
_LAYOUTS = 6


class _Asked(threading.local):
    directly = False
    left_out: tuple[str, ...] = ()


_asked = _Asked()


@contextmanager
def interpreting() -> Iterator[None]:
    """In this block and thread, `tx.update` runs each rule's Python on the real tensors.

    So a breakpoint or a `print` in a rule works. The results are the same up to rounding.

    >>> tx, p = gtx.sgd(0.5), torch.ones(1)
    >>> with gtx.interpreting():
    ...     tx.update(p, tx.init(p), p)[0]
    tensor([-0.5000])
    """
    before, _asked.directly = _asked.directly, True
    try:
        yield
    finally:
        _asked.directly = before


@contextmanager
def leaving_out(paths: Sequence[str]) -> Iterator[None]:
    """In this block and thread, selectors may name these leaves, though `params` lacks them."""
    before, _asked.left_out = _asked.left_out, (*_asked.left_out, *paths)
    try:
        yield
    finally:
        _asked.left_out = before


class UpdateArguments(NamedTuple):
    grads: Any
    state: State
    params: Any
    inputs: dict[str, Any]
    #: If not, `params` only has their shapes, and lacks the leaves that are `left_out`.
    has_params: bool = True
    left_out: tuple[str, ...] = ()

    def elsewhere(self) -> tuple[str, ...]:
        return (*_asked.left_out, *self.left_out)

    def leaves(self, flat: dict[str, Any]) -> Leaves:
        return Leaves(flat, elsewhere=self.elsewhere(), has_params=self.has_params)


class _Checked(NamedTuple):
    """The arguments of an update, flat, once they have passed the checks."""

    route: Route
    stages: list[Stage]
    grads: list[Tensor | None]
    #: The argument itself, unless an earlier release wrote that.
    state: State
    only: str | tuple[str, ...] | None
    #: The paths of `params`, with those of its `None`s, and how to put such a tree together.
    paths: list[str]
    spec: optree.PyTreeSpec


def _checked(router: Router, arguments: UpdateArguments) -> _Checked:
    flat, spec = flatten_tensors(arguments.params, "params")
    paired = pair(arguments.grads, flat, "grads")
    route = router(arguments.leaves(flat))
    grads = [paired[path] for path in route.leaves.paths]
    state = upgraded(route, arguments.state)
    stages = schema.check(route, state)
    check_gradients(route, stages, grads)
    only = check_inputs(route, arguments.inputs)
    return _Checked(route, stages, grads, state, only, list(flat), spec)


def _refuse_capture(route: Route, state: State) -> None:
    if torch.compiler.is_compiling() or not is_capturing(route.leaves.device):
        return
    if any([tensor.is_cpu for tensor in leaves_of(state)[0]]):
        raise RuntimeError(
            "this state has counts on the CPU, which a CUDA graph's replays would not read again; "
            "move them to the device, or capture inplace_step(tx, capturable=True)"
        )


def update_directly(router: Router, arguments: UpdateArguments) -> Result:
    route, stages, grads, state, only, paths, spec = _checked(router, arguments)
    _refuse_capture(route, state)
    plan, state = lower(route, stages, only), placed(route.leaves, stages, state)
    inputs = with_objective(arguments.inputs, arguments.params)
    updates, state = direct.update(plan, route.leaves.tensors, grads, state, inputs)
    alarms_of(route, stages).check(state.__getitem__)
    by_path = dict(zip(route.leaves.paths, updates, strict=True))
    return spec.unflatten([by_path.get(path) for path in paths]), state


def inspect_update(router: Router, arguments: UpdateArguments, by: Labels) -> Inspection:
    route, stages, grads, state, only, _, _ = _checked(router, arguments)
    refuse_freed(route.leaves, state, grads)
    plan, state = lower(route, stages, only), placed(route.leaves, stages, state)
    inputs = with_objective(arguments.inputs, arguments.params)
    rows = rows_for(by, arguments.leaves(flatten_tensors(arguments.params, "params")[0]), plan)
    return inspect(NextStep(plan, route.leaves.tensors, grads, state, inputs, {}), rows)


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes the items at these places from a list."""
    return itemgetter(*places) if len(places) > 1 else lambda items: [items[n] for n in places]


def _places(tree: Any, start: int) -> dict[str, int]:
    """For each path, its place among the leaves of all the arguments."""
    return {path: start + n for n, path in enumerate(flatten(tree, "")[0])}


def _hyper_inputs(stages: Sequence[Stage]) -> dict[Override, int]:
    """Each hyperparameter that is an input, with its place among the chain's numbers."""
    return {
        Override(stage.name, name, (0,) * len(stage.members)): value.place
        for stage in stages
        for name, value in stage.hypers.items()
        if isinstance(value, HyperInput)
    }


class _BoundUpdate:
    """A binding, for arguments of one structure. It skips the checks that the first have passed."""

    def __init__(self, checked: _Checked, arguments: UpdateArguments, followed: bool) -> None:
        route, stages, _, state, _, paths, self._params_spec = checked
        leaves, inputs = route.leaves, _hyper_inputs(stages)
        target = (
            (lambda _: DIFFERENTIABLE) if followed else partial(target_for, None, leaves.device)
        )
        self.binding = Binding(route, stages, state, "update", target, tuple(inputs))
        self._inputs = [(Scalar(o.stage, o.name, "group"), place) for o, place in inputs.items()]
        self._followed, self._device = followed, leaves.device
        self._groups: tuple[object, GroupValues] = None, {}
        self._last_graph: StepGraph | None = None
        devices = {form.device for form in leaves.forms}
        #: Once a program has been unable to take an update, the later ones are direct too.
        self._has_program = not (
            any([form.dtype.is_complex for form in leaves.forms])
            or (followed and devices != {leaves.device})
            or moves(leaves, stages, state)
        )

        # The leaves come as those of the gradients, the state and the parameters.
        of_grads = _places(arguments.grads, 0)
        self._state_spec = leaves_of(schema.copy_containers(state))[1]
        numbered: Any = self._state_spec.unflatten(range(self._state_spec.num_leaves))
        order: list[Any] = self.binding.layout.flatten(numbered)
        of_params = _places(arguments.params, len(of_grads) + len(order))
        self._state = _picker([len(of_grads) + n for n in order])
        self._params = _picker([of_params.pop(path) for path in leaves.paths])
        self._grads = _picker([of_grads.pop(path) for path in leaves.paths])
        self._nones = [*of_grads.values(), *of_params.values()]
        index = {path: i for i, path in enumerate(leaves.paths)}
        self._updates = _picker([index.get(path, -1) for path in paths])
        self._next_state = _picker(sorted(range(len(order)), key=order.__getitem__))

    def _group_values(self, numbers: Sequence[float | Tensor]) -> GroupValues:
        """The same mapping as last time, while the chain is the same and has no tensor."""
        last = self._groups
        if last[0] is numbers:
            return last[1]
        groups = {
            key: number.reshape(1) if isinstance(number := numbers[place], Tensor) else [number]
            for key, place in self._inputs
        }
        if not any([isinstance(number, Tensor) for number in numbers]):
            self._groups = numbers, groups
        return groups

    def _current(self, inputs: dict[str, Any]) -> CurrentGraph | None:
        """The graph of this update, if its program can take it."""
        graphs = self.binding.graphs(inputs)
        try:
            current = graphs.current(self.binding.route)
        except Exception:  # The direct way runs more, and reports a rule's own faults.
            self._has_program = False
            return None
        if current.graph is not self._last_graph:
            able = queries.is_differentiable if self._followed else queries.calls_only_built_ins
            self._has_program = able(current.graph)
            self._last_graph = current.graph if self._has_program else None
        return current if self._has_program else None

    def locate(self, tensors: list[Any]) -> Located | None:
        """None if this binding is not for these leaves of the arguments."""
        if self._nones and any([tensors[n] is not None for n in self._nones]):
            return None
        return self.binding.locate(self._params(tensors), self._state(tensors))

    def update(
        self,
        tensors: list[Any],
        located: Located,
        inputs: dict[str, Any],
        numbers: Sequence[float | Tensor],
    ) -> Result | None:
        """None if the update must be direct."""
        if not self._has_program or (self._device.type != "cpu" and is_capturing(self._device)):
            return None
        if (current := self._current(inputs)) is None:
            return None
        params, grads = self._params(tensors), self._grads(tensors)
        bound = Bound(params, self._state(tensors), located, current, None)
        if current.graph.traced and not self.binding.is_unchanged(bound):
            raise moved_during_step()
        run = self.binding.run(bound, grads, inputs, self._group_values(numbers))
        updates, state = run.results()
        return (
            self._params_spec.unflatten(self._updates([*updates, None])),
            self._state_spec.unflatten(self._next_state(state)),  # type: ignore[return-value]
        )


def _is_followed(tensors: Sequence[Any]) -> bool:
    if is_transformed():
        return True
    return torch.is_grad_enabled() and any(
        map(getattr, tensors, repeat("requires_grad"), repeat(False))
    )


class Updater:
    """Finds a binding for each of a chain's updates. It must not keep the chain, which keeps it."""

    def __init__(self, tx: Routable, own: Callable[[], Kept]) -> None:
        self._twin: Routable | None
        self._numbers: Sequence[float | Tensor]
        self._twin, self._numbers = without_numbers(tx) or (None, ())
        self._kept = own() if self._twin is None else kept_for(self._twin)
        self._tensors = [number for number in self._numbers if isinstance(number, Tensor)]

    def update(self, router: Router, arguments: UpdateArguments) -> Result:
        """`router` routes the chain itself."""
        result = None
        if not (_asked.directly or is_intercepted()):
            try:
                result = self._by_program(router, arguments, followed=False)
            except FollowedByAutograd:
                result = self._by_program(router, arguments, followed=True)
        return update_directly(router, arguments) if result is None else result

    def _by_program(
        self, router: Router, arguments: UpdateArguments, followed: bool
    ) -> Result | None:
        """It may be `followed` by autograd though no argument shows that."""
        trees: Any = arguments.grads, arguments.state, arguments.params
        tensors, structure = optree.tree_flatten(trees, none_is_leaf=True, namespace=NAMESPACE)
        every = tensors + self._tensors
        if not _PLAIN.issuperset(map(type, every)):
            return None
        followed = followed or _is_followed(every)
        known = self._kept.bindings.get((structure, followed, *arguments[4:]), list)
        for bound in known:
            located = bound.locate(tensors)
            if located is not None and self._routes_alike(bound, router, arguments):
                return bound.update(tensors, located, arguments.inputs, self._numbers)  # type: ignore[no-any-return]
        if self._twin is not None:
            router = partial(routed, self._twin, self._kept)
        checked = _checked(router, arguments)
        refuse_freed(checked.route.leaves, checked.state, checked.grads)
        if checked.state is not arguments.state or not checked.route.leaves.paths:
            return None
        bound = _BoundUpdate(checked, arguments, followed)
        if (located := bound.locate(tensors)) is None:  # A leaf without a gradient has been freed.
            return None
        known[:] = [bound, *known[: _LAYOUTS - 1]]
        return bound.update(tensors, located, arguments.inputs, self._numbers)

    def _routes_alike(
        self, bound: _BoundUpdate, router: Router, arguments: UpdateArguments
    ) -> bool:
        """A user's function that selects leaves may answer otherwise now."""
        route = bound.binding.route
        if self._twin is not None or not route.leaves.inspected:
            return True
        leaves = arguments.leaves(flatten_tensors(arguments.params, "params")[0])
        return router(leaves).stages is route.stages
