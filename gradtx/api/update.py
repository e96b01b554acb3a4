"""Chooses how a pure update runs: by the engine, by a script, or by the interpreter.

The first two are found by the structure of the arguments, and skip the checks that arguments of
the same structure and forms have passed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from gradtx.core.rules.objective import with_objective
from gradtx.core.tensors.device import is_capturing
from gradtx.core.tensors.memory import is_freed
from gradtx.core.torch_private import form_guard, is_differentiated, is_intercepted, is_transformed
from gradtx.core.trees.leaves import Leaves, flatten, flatten_tensors, leaves_of, pair
from gradtx.program.program import GroupValues
from gradtx.routing.numbers import blanks_of, template_of
from gradtx.routing.route import Routable, Route
from gradtx.routing.routes import Recent, routed
from gradtx.routing.stage import Stage
from gradtx.run.forecast import foreseeing_update
from gradtx.run.pure import PureEngine, is_walkable
from gradtx.run.snapshot import ReadSnapshot
from gradtx.state import schema as states
from gradtx.state.placement import moves, placed
from gradtx.state.schema import State
from gradtx.state.upgrade import upgraded
from gradtx.step.arguments import check_gradients, check_inputs
from gradtx.step.lower import lower
from gradtx.step.plan import Scalar
from gradtx.step.script import Script, ScriptWriter

Router = Callable[[Leaves], Route]
Result = tuple[Any, State]
_PLAIN = {Tensor, nn.Parameter}
_requires_grad = attrgetter("requires_grad")
#: How many ways of lying in memory are remembered for one structure.
_LAYOUTS = 6


class _Asked(threading.local):
    interpreter = False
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
    before, _asked.interpreter = _asked.interpreter, True
    try:
        yield
    finally:
        _asked.interpreter = before


@contextmanager
def leaving_out(paths: Sequence[str]) -> Iterator[None]:
    """In this block and thread, selectors may name these leaves, though `params` lacks them."""
    before, _asked.left_out = _asked.left_out, (*_asked.left_out, *paths)
    try:
        yield
    finally:
        _asked.left_out = before


def _leaves(flat: dict[str, Any]) -> Leaves:
    return Leaves(flat, elsewhere=_asked.left_out)


class Arguments(NamedTuple):
    grads: Any
    state: State
    params: Any
    inputs: dict[str, Any]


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


def _checked(router: Router, arguments: Arguments) -> _Checked:
    flat, spec = flatten_tensors(arguments.params, "params")
    paired = pair(arguments.grads, flat, "grads")
    route = router(_leaves(flat))
    grads = [paired[path] for path in route.leaves.paths]
    state = upgraded(route, arguments.state)
    stages = states.check(route, state)
    check_gradients(route, stages, grads)
    only = check_inputs(route, arguments.inputs)
    return _Checked(route, stages, grads, state, only, list(flat), spec)


def interpreted(router: Router, arguments: Arguments) -> Result:
    route, stages, grads, state, only, paths, spec = _checked(router, arguments)
    plan, state = lower(route, stages, only), placed(route.leaves, stages, state)
    inputs = with_objective(arguments.inputs, arguments.params)
    updates, state = foreseeing_update(route, plan, grads, state, inputs)
    by_path = dict(zip(route.leaves.paths, updates, strict=True))
    return spec.unflatten([by_path.get(path) for path in paths]), state


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes the items at these places from a list."""
    return itemgetter(*places) if len(places) > 1 else lambda items: [items[n] for n in places]


def _places(tree: Any, start: int) -> dict[str, int]:
    """For each path, its place among the tensors of all the arguments."""
    paths = [path for path, leaf in flatten(tree, "")[0].items() if leaf is not None]
    return {path: start + n for n, path in enumerate(paths)}


def _refuse_freed(leaves: Leaves, grads: Sequence[Tensor | None], state: State) -> None:
    """torch's own operations would read past the end of such a storage."""
    read = {f"the state's {path!r}": tensor for path, tensor in flatten(state, "state")[0].items()}
    for path, param, grad in zip(leaves.paths, leaves.tensors, grads, strict=True):
        read |= {} if grad is None else {repr(path): param, f"the gradient of {path!r}": grad}
    for what in [what for what, tensor in read.items() if is_freed(tensor)]:
        raise ValueError(f"the storage of {what} has been freed; restore it before the update")


class _Fused:
    """The engine's update, for arguments of one structure whose tensors lie in one way."""

    def __init__(self, router: Router, arguments: Arguments, tensors: list[Tensor]) -> None:
        route, stages, grads, state, only, paths, self._params_spec = _checked(router, arguments)
        self.route, self.snapshot = route.holding([]), ReadSnapshot(tensors)
        self._engine: PureEngine | None = None
        self._groups: tuple[object, GroupValues] = None, {}
        leaves = route.leaves
        if any(map(is_freed, tensors)):
            _refuse_freed(leaves, grads, state)
        if not (leaves.paths and all(map(is_walkable, tensors))) or moves(leaves, stages, state):
            return
        if state is not arguments.state:  # The interpreter upgrades it.
            return
        blanks = blanks_of(stages)
        self._blanks = [(Scalar(o.stage, o.name, "group"), place) for o, place in blanks.items()]
        plan = lower(route, stages, only, tuple(blanks))
        grads = list(plan.stepped(grads))
        engine = PureEngine(route, stages, plan, grads, state)
        if engine.program is None:
            return
        self._engine, self._device = engine, plan.device

        # The tensors come as those of the gradients, the state and the parameters; then a None.
        of_grads = _places(arguments.grads, 0)
        state_spec = leaves_of(states.copy_containers(state))[1]
        numbered: Any = state_spec.unflatten(range(state_spec.num_leaves))
        order: list[Any] = engine.layout.flatten(numbered)
        of_params = _places(arguments.params, len(of_grads) + len(order))
        given = zip(leaves.paths, grads, strict=True)
        self._params = _picker([of_params[path] for path in leaves.paths])
        self._grads = _picker([-1 if grad is None else of_grads[path] for path, grad in given])
        self._state = _picker([len(of_grads) + n for n in order])
        index = {path: i for i, path in enumerate(leaves.paths)}
        self._updates = _picker([index.get(path, -1) for path in paths])
        self._next_state = _picker(sorted(range(len(order)), key=order.__getitem__))
        self._state_spec = state_spec

    def _group_values(self, values: Sequence[float | Tensor]) -> GroupValues:
        """The same mapping as last time, while the chain is the same and has no tensor."""
        last = self._groups
        if last[0] is values:
            return last[1]
        groups = {
            key: value.detach().reshape(1) if isinstance(value, Tensor) else [value]
            for key, place in self._blanks
            for value in [values[place]]
        }
        if not any([isinstance(value, Tensor) for value in values]):
            self._groups = values, groups
        return groups

    def __call__(
        self, tensors: list[Tensor], inputs: dict[str, Any], values: Sequence[float | Tensor]
    ) -> Result | None:
        if self._engine is None or is_capturing(self._device):
            return None
        if inputs:
            check_inputs(self.route, inputs)
        padded = [*tensors, None]
        result = self._engine(
            self._params(padded),
            self._grads(padded),
            self._state(padded),
            inputs,
            self._group_values(values),
            lambda: self.snapshot.matches(tensors),
        )
        if result is None:
            return None
        updates, state = result
        return (
            self._params_spec.unflatten(self._updates([*updates, None])),
            self._state_spec.unflatten(self._next_state(state)),  # type: ignore[return-value]
        )


class _Scripted(NamedTuple):
    fits: Callable[..., bool]
    script: Script | None
    spec: optree.PyTreeSpec


class _Known:
    """What has been found out about a chain, or about all those with one template."""

    def __init__(self) -> None:
        self.routes: Recent[Route] = Recent(8)
        self.fused: Recent[list[_Fused]] = Recent(16)
        self.scripts: Recent[list[_Scripted | None]] = Recent(32)


_by_template: Recent[_Known] = Recent(16)


class Shortcuts:
    """The quick ways to update by one chain. It must not keep the chain, which keeps it."""

    def __init__(self, tx: Routable) -> None:
        self._template = template = template_of(tx)
        self._known = _Known() if template is None else _by_template.get(template.key, _Known)
        self._values = () if template is None else template.values
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._numbers = tuple([None if isinstance(v, Tensor) else v for v in self._values])

    def update(self, router: Router, arguments: Arguments) -> Result:
        """`router` routes the chain itself."""
        result = None
        if not (_asked.interpreter or is_intercepted()):
            tensors, structure = leaves_of(arguments[:3])
            every = tensors + self._tensors
            if tensors and _PLAIN.issuperset(map(type, every)):
                if is_transformed() or (
                    torch.is_grad_enabled() and any(map(_requires_grad, every))
                ):
                    result = self._by_script(router, arguments, every, structure)
                else:
                    result = self._by_engine(router, arguments, tensors, structure)
        return interpreted(router, arguments) if result is None else result

    def _template_router(self, leaves: Leaves) -> Route:
        assert self._template is not None
        return routed(self._template.tx, leaves, self._known.routes)

    def _by_engine(
        self, router: Router, arguments: Arguments, tensors: list[Tensor], structure: Hashable
    ) -> Result | None:
        only = arguments.inputs.get("only")
        key = structure, only if only is None or isinstance(only, str) else tuple(only)
        known = self._known.fused.get(key, list)
        for fused in known:
            if fused.snapshot.matches(tensors) and self._routes_alike(fused, router, arguments):
                break
        else:
            router = router if self._template is None else self._template_router
            fused = _Fused(router, arguments, tensors)
            known[:] = [fused, *known[: _LAYOUTS - 1]]
        return fused(tensors, arguments.inputs, self._values)

    def _routes_alike(self, fused: _Fused, router: Router, arguments: Arguments) -> bool:
        """A user's function that selects leaves may answer otherwise now."""
        if self._template is not None or not fused.route.leaves.inspected:
            return True
        leaves = _leaves(flatten_tensors(arguments.params, "params")[0])
        return router(leaves).stages is fused.route.stages

    def _by_script(
        self, router: Router, arguments: Arguments, tensors: list[Tensor], structure: Hashable
    ) -> Result | None:
        if self._template is None:
            return None
        given, inputs_spec = leaves_of(arguments.inputs)
        if not {*_PLAIN, bool, int, float, str}.issuperset(map(type, given)):
            return None
        tensors = tensors + [item for item in given if isinstance(item, Tensor)]
        plain = [None if isinstance(item, Tensor) else item for item in given]
        # Outside a transform, the guard on forms sees which tensors require a gradient.
        wrapped = tuple(map(is_differentiated, tensors)) if is_transformed() else None
        followed = torch.is_grad_enabled(), wrapped
        known = self._known.scripts.get(
            (structure, inputs_spec, self._numbers, *plain, followed), list
        )
        for found in known:
            if found is not None and found.fits(*tensors):
                return found.script and found.spec.unflatten(found.script(tensors))  # type: ignore[return-value]
        if not known:  # Writing takes time, and a number may never come again.
            known.append(None)
            return None
        if not _can_be_scripted(_checked(router, arguments).stages, tensors):
            known[:] = [_Scripted(lambda *_: True, None, inputs_spec)]
            return None
        with ScriptWriter(tensors) as writer:
            result = interpreted(router, arguments)
        outputs, spec = leaves_of(result)
        written = _Scripted(form_guard(tensors), writer.finish(outputs), spec)
        known[:] = [written, *known[: _LAYOUTS - 1]]
        return result


def _can_be_scripted(stages: Sequence[Stage], tensors: Sequence[Tensor]) -> bool:
    """Rules on whole leaves may call Python that a script would not, and a gate's work varies."""
    dense = all([tensor.layout is torch.strided for tensor in tensors])
    steady = all([stage.rule.elementwise and stage.storage is None for stage in stages])
    return dense and steady and (is_transformed() or not any([stage.opens for stage in stages]))
