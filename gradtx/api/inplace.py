"""`inplace_step`: the engine behind a functional interface."""

from __future__ import annotations

from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.api.transform import Transform, clean_transform
from gradtx.core.rules.objective import with_objective
from gradtx.core.torch_private import is_transformed
from gradtx.core.trees.leaves import NAMESPACE, flatten_tensors, pair
from gradtx.program.choice import Fused, clean_fused
from gradtx.run.binding import Engine
from gradtx.run.memory import Bound
from gradtx.run.recorder import building
from gradtx.state.schema import State, check
from gradtx.state.upgrade import upgraded


def _is_flat(tree: Any, paths: list[str]) -> bool:
    """Whether a tree is a dict with just these keys. Reading one is quicker than flattening it."""
    return type(tree) is dict and list(tree) == paths


def _size(state: State) -> int:
    return optree.tree_structure(state, namespace=NAMESPACE).num_leaves  # type: ignore[arg-type]


class inplace_step:
    """The fast path for functional training: `params, state = step(grads, state, params)`.

    It overwrites `params` and `state`, never `grads`, and returns the same objects. `fused` is
    as in `Optimizer`. A step object is ready for the memory that it last saw, so use one for each
    model.

    >>> tx = gtx.sgd(0.5)
    >>> params = {"w": torch.ones(2)}
    >>> step, state = gtx.inplace_step(tx), tx.init(params)
    >>> params, state = step({"w": torch.ones(2)}, state, params)
    >>> params
    {'w': tensor([0.5000, 0.5000])}
    """

    def __init__(self, tx: Transform, *, fused: Fused = None) -> None:
        self._tx, self._fused = clean_transform(tx, "inplace_step: tx"), clean_fused(fused)
        self._engine: Engine | None = None

    def __repr__(self) -> str:
        return f"inplace_step({self._tx!r}, fused={self._fused})"

    def __getstate__(self) -> dict[str, Any]:
        return inplace_step(self._tx, fused=self._fused).__dict__

    @staticmethod
    def _bound(engine: Engine, state: State, params: Any) -> Bound | None:
        """The tensors for a step, if they are those that the engine was made for."""
        paths = engine.route.leaves.paths
        if not _is_flat(params, paths):
            flat = flatten_tensors(params, "params")[0]
            params = {path: leaf for path, leaf in flat.items() if leaf is not None}
        try:
            held = engine.layout.flatten(state)
        except (AttributeError, IndexError, KeyError, TypeError):
            return None
        same = _is_flat(params, paths) and _size(state) == len(held)
        return engine.bind(list(params.values()), held) if same else None

    @staticmethod
    def _paired(grads: Any, params: Any, paths: list[str]) -> list[Tensor | None]:
        if _is_flat(grads, paths) and {Tensor, type(None)}.issuperset(map(type, grads.values())):
            return list(grads.values())
        by_path = pair(grads, flatten_tensors(params, "params")[0], "grads")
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
            engine = self._engine
            bound = None if engine is None else self._bound(engine, state, params)
            if engine is None or bound is None:
                route = self._tx._route_over(params)
                with building():
                    if (current := upgraded(route, state)) is not state:
                        check(route, current)
                        state.update(current)
                    engine = self._engine = Engine(route, state, self._fused)
                bound = engine.bound_to(route, state)
            inputs = with_objective(inputs, params) if inputs else inputs
            paired = self._paired(grads, params, engine.route.leaves.paths)
            engine.run(bound, paired, inputs).write_in_place()
        return params, state
