"""`inplace_step`: a program's in-place step behind a functional interface."""

from __future__ import annotations

from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.api.transform import Transform, clean_transform
from gradtx.core.rules.objective import with_objective
from gradtx.core.torch_private import is_transformed
from gradtx.core.trees.leaves import NAMESPACE, flatten_tensors, pair
from gradtx.graph.tracer import building
from gradtx.program.choice import Fused, clean_flag, clean_fused, target_for
from gradtx.run.binding import Binding
from gradtx.run.step_table import Bound, moved_during_step
from gradtx.state.schema import State, check
from gradtx.state.upgrade import upgraded


def _is_flat(tree: Any, paths: list[str]) -> bool:
    """Whether a tree is a dict with just these keys. Reading one is quicker than flattening it."""
    return type(tree) is dict and list(tree) == paths


def _size(state: State) -> int:
    return optree.tree_structure(state, namespace=NAMESPACE).num_leaves  # type: ignore[arg-type]


class inplace_step:
    """The fast path for functional training: `params, state = step(grads, state, params)`.

    It overwrites `params` and `state`, never `grads`, and returns the same objects. `fused` and
    `capturable` are as in `Optimizer`. A step object is ready for the memory that it last saw, so
    use one for each model.

    >>> tx = gtx.sgd(0.5)
    >>> params = {"w": torch.ones(2)}
    >>> step, state = gtx.inplace_step(tx), tx.init(params)
    >>> params, state = step({"w": torch.ones(2)}, state, params)
    >>> params
    {'w': tensor([0.5000, 0.5000])}
    """

    def __init__(self, tx: Transform, *, fused: Fused = None, capturable: bool = False) -> None:
        self._tx, self._fused = clean_transform(tx, "inplace_step: tx"), clean_fused(fused)
        self.capturable = clean_flag(capturable, "capturable")
        self._binding: Binding | None = None

    def __repr__(self) -> str:
        capturable = ", capturable=True" if self.capturable else ""
        return f"inplace_step({self._tx!r}, fused={self._fused}{capturable})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_binding": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._tx, self._fused, self._binding = state["_tx"], state["_fused"], None
        self.capturable = state.get("capturable", False)

    @staticmethod
    def _bound(binding: Binding, state: State, params: Any, inputs: dict[str, Any]) -> Bound | None:
        """The tensors for a step, if they are those that the binding was made for."""
        paths = binding.route.leaves.paths
        if not _is_flat(params, paths):
            flat = flatten_tensors(params, "params")[0]
            params = {path: leaf for path, leaf in flat.items() if leaf is not None}
        try:
            held = binding.layout.flatten(state)
        except (AttributeError, IndexError, KeyError, TypeError):
            return None
        if not _is_flat(params, paths) or _size(state) != len(held):
            return None
        return binding.bind(list(params.values()), held, inputs, partial(binding.layout.put, state))

    @building()
    def _bind_anew(
        self, state: State, params: Any, inputs: dict[str, Any]
    ) -> tuple[Binding, Bound]:
        route = self._tx._route_over(params)
        current = upgraded(route, state)
        stages = check(route, current)
        state.update(current)
        target = partial(target_for, self._fused, route.leaves.device, capturable=self.capturable)
        binding = self._binding = Binding(route, stages, state, "step", target)
        tensors = route.leaves.tensors, binding.layout.flatten(state)
        bound = binding.bind(*tensors, inputs, partial(binding.layout.put, state))
        if bound is None:
            raise moved_during_step()
        return binding, bound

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
            binding = self._binding
            bound = None if binding is None else self._bound(binding, state, params, inputs)
            if binding is None or bound is None:
                binding, bound = self._bind_anew(state, params, inputs)
            inputs = with_objective(inputs, params) if inputs else inputs
            paired = self._paired(grads, params, binding.route.leaves.paths)
            binding.run(bound, paired, inputs).write_in_place()
        return params, state
