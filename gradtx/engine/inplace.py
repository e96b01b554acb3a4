"""`inplace_step`: the engine behind a functional interface."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core.objective import with_objective
from gradtx.core.route import Route
from gradtx.core.state import State
from gradtx.core.torch_private import is_transformed
from gradtx.core.transform import Transform, clean_transform
from gradtx.core.tree import NAMESPACE, Leaves, flatten_tensors, pair
from gradtx.engine.engine import Engine


def _flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree, none_is_leaf=True, namespace=NAMESPACE)


_PLAIN = {Tensor, type(None)}


def _values(dicts: list[Any]) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, dicts))


def _nest_of(*trees: Any) -> tuple[list[Any], list[Any]]:
    """If the trees are only dicts and tensors: the dicts, and every object in them.

    Comparing those by identity takes a tenth of the time of flattening the trees again.
    """
    dicts, objects = [], list(trees)
    for item in objects:
        if type(item) is dict:
            dicts.append(item)
            objects += item.values()
        elif not (item is None or isinstance(item, Tensor)):
            return [], []
    return dicts, objects


def _same_objects(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _same_memory(a: Any, b: Any) -> bool:
    if a is b:
        return True
    both = type(a) is type(b) is Tensor and a.device == b.device and not a.is_meta
    return both and a.dtype == b.dtype and a.is_set_to(b)


class inplace_step:
    """The fast path for functional training: `params, state = step(grads, state, params)`.

    It overwrites `params` and `state`, never `grads`, and returns the same objects. With
    `fused=True` the chain runs as compiled kernels, which the first step builds. A step object
    keeps its plan for the tensors that it last saw, so use one for each model.

    >>> tx = gtx.sgd(0.5)
    >>> params = {"w": torch.ones(2)}
    >>> step, state = gtx.inplace_step(tx), tx.init(params)
    >>> params, state = step({"w": torch.ones(2)}, state, params)
    >>> params
    {'w': tensor([0.5000, 0.5000])}
    """

    def __init__(self, tx: Transform, *, fused: bool = False) -> None:
        self._tx, self._fused = clean_transform(tx, "inplace_step: tx"), fused
        self._engine: Engine | None = None
        self._bound: tuple[list[Any], Any] = [], None
        self._nest: tuple[list[Any], list[Any]] = [], []
        self._order: tuple[list[int], Any] = [], None

    def __repr__(self) -> str:
        return f"inplace_step({self._tx!r}, fused={self._fused})"

    def __getstate__(self) -> dict[str, Any]:
        return inplace_step(self._tx, fused=self._fused).__dict__

    def _engine_for(self, state: State, params: Any) -> Engine:
        engine = self._engine
        if engine is not None and engine.is_current():
            dicts, objects = self._nest
            if objects and _same_objects([params, state, *_values(dicts)], objects):
                return engine
            (tensors, spec), (known, known_spec) = _flatten((params, state)), self._bound
            if spec == known_spec and all(map(_same_memory, tensors, known)):
                engine.state, self._nest = state, _nest_of(params, state)
                return engine
        self._engine, self._order = None, ([], None)
        engine = Engine(
            Route(self._tx, Leaves(flatten_tensors(params, "params")[0])), state, self._fused
        )
        self._engine, self._bound = engine, _flatten((params, state))
        self._nest = _nest_of(params, state)
        return engine

    def _paired(self, grads: Any, params: Any, paths: list[str]) -> list[Tensor | None]:
        if type(grads) is dict and list(grads) == paths:
            paired = list(grads.values())
            if _PLAIN.issuperset(map(type, paired)):
                return paired
        leaves, spec = _flatten(grads)
        order, known_spec = self._order
        if spec == known_spec and len(order) == len(leaves):
            paired = [leaves[n] for n in order]
            if all(grad is None or isinstance(grad, Tensor) for grad in paired):
                return paired
        by_path = pair(grads, flatten_tensors(params, "params")[0], "grads")
        position = {path: n for n, path in enumerate(flatten_tensors(grads, "grads")[0])}
        self._order = [position[path] for path in paths], spec
        return [by_path[path] for path in paths]

    def __call__(self, grads: Any, state: State, params: Any, **inputs: Any) -> tuple[Any, State]:
        if torch.compiler.is_compiling():  # It runs between the graphs, with its own kernels.
            return torch.compiler.disable(self.__call__)(grads, state, params, **inputs)  # type: ignore[no-any-return]
        if is_transformed():
            raise RuntimeError(
                "inplace_step overwrites its arguments, which torch.func cannot follow; use "
                "tx.update and apply_updates there"
            )
        with torch.no_grad():
            engine = self._engine_for(state, params)
            inputs = with_objective(inputs, params) if inputs else inputs
            engine.step(self._paired(grads, params, engine.route.leaves.paths), inputs)
        return params, state
