"""Runs a chain's rules on a made-up leaf, and notes what each looks at."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.rules.base import defines
from gradtx.core.rules.maths import Sum
from gradtx.core.rules.view import ABSENT, Lookup, View
from gradtx.core.select import clean_selectors
from gradtx.core.tensors.device import CPU
from gradtx.core.torch_private import Spy
from gradtx.routing.route import Route
from gradtx.run.scalar_tapes import example, inputs_of
from gradtx.step import plan as p
from gradtx.step.leaf import operand_dtype
from gradtx.step.lower import lower
from gradtx.step.scalars import ScalarValues, StageScalars, named
from gradtx.step.watch import is_pointwise, tensors_in

_SHAPE, _PATH = (2, 3), "weight"
_SHAPE_QUERIES = {
    *[getattr(Tensor, name).__get__ for name in ("shape", "ndim", "nbytes")],
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.stride, torch.numel),
    *(Tensor.__getitem__, Tensor.sum_to_size, Tensor.is_same_size, Tensor.squeeze, torch.squeeze),
}


class ShapeWatch(TorchFunctionMode):
    """Notes whether any tensor is asked for its shape or rank."""

    def __init__(self) -> None:
        super().__init__()
        self.asked = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.asked = self.asked or func in _SHAPE_QUERIES
        return func(*args, **(kwargs or {}))

    def attempt(self, call: Callable[[], object]) -> None:
        """If the call fails, routing will make it again, and raise."""
        with suppress(Exception), self:
            call()


@dataclass
class Observation:
    """Of one stage."""

    #: The names that it reads from `x`.
    read: set[str] = field(default_factory=set)
    reads_shape: bool = False
    #: An element's result depends on other elements of its leaf; or on other leaves, by a sum.
    mixes_elements: bool = False
    pools_leaves: bool = False


def observations(bare: Route) -> dict[str, Observation]:
    """For each stage of a route over no leaves, by its name."""
    plan = lower(bare, bare.stages)._replace(device=CPU)
    scalars = inputs_of(bare, plan)
    return {name: _StageRun(plan, on, scalars).observed() for name, on in plan.stages.items()}


class _StageRun:
    """One stage's step. It adds its scalars to `scalars`, for later stages to read."""

    def __init__(self, plan: p.Plan, on: p.StagePlan, scalars: ScalarValues) -> None:
        self._plan, self._on, self._stage, self._scalars = plan, on, on.stage, scalars
        self._seen, self._has_measured = Observation(), False
        self._leaf = example(_SHAPE, torch.float32)
        #: What its methods get for a leaf, besides the stage's scalars.
        self._tensors: dict[str, Tensor] = dict.fromkeys(on.operands, self._leaf)
        self._tensors["position"] = example(_SHAPE, torch.int32)
        self._tensors["stored_param"] = example(_SHAPE, torch.bfloat16)
        #: Without leaves, the stage itself lacks these, or has them in another dtype.
        self._constants: dict[str, float | bool] = {
            name: 0 for name, clean in on.stage.rule._cleaners if clean is clean_selectors
        }

    def observed(self) -> Observation:
        if self._stage.tree_rule is None:
            try:
                self._run()
            except Exception:  # A rule that takes any slice of any leaf would take this leaf.
                self._seen.mixes_elements = True
                self._seen.pools_leaves |= self._stage.measures and not self._has_measured
        return self._seen

    def _run(self) -> None:
        stage, rule = self._stage, self._stage.rule
        with suppress(Exception):  # It may know only the model's own paths.
            self._constants |= rule.constants(_PATH, self._leaf)
        slots = self._watched(lambda: rule.slots(self._leaf))
        self._tensors |= {k: v if isinstance(v, Tensor) else self._leaf for k, v in slots.items()}
        work = StageScalars(self._plan, self._on, self._scalars, self._call_on_scalars)
        work.prepare()
        for method in (rule.measure, rule.measure_again):
            work.total(self._measured(method))
        self._has_measured = True
        work.derive()
        if defines(rule, "apply") and rule.elementwise and stage.matrix_rule is None:
            self._watched(lambda: rule.apply(self._leaf, stage.view(self._lookup)))

    def _measured(self, method: Callable[[Tensor, View], Mapping[str, Sum]]) -> dict[str, Sum]:
        """The statistics that are scalars."""
        stats = self._watched(lambda: method(self._leaf, self._stage.view(self._lookup)))
        for name, stat in stats.items():
            if stat.is_along_axes or stat.per_leaf:
                self._seen.mixes_elements = True
            else:
                self._seen.pools_leaves = True
            if stat.is_along_axes:
                self._tensors[name] = self._leaf
            else:
                self._scalars[p.Scalar(self._stage.name, name, "part")] = example((0,))
        return {name: stat for name, stat in stats.items() if not stat.is_along_axes}

    def _call_on_scalars(self, method: Callable[[View], Any], x: View) -> Any:
        def noting(lookup: Lookup, name: str) -> Any:
            self._seen.read.add(name)
            if name in self._constants:
                return self._constant(name, torch.float64).expand(0)
            return lookup(name)

        return method(x._through(noting))

    def _constant(self, name: str, dtype: torch.dtype) -> Tensor:
        return example((), torch.bool if isinstance(self._constants[name], bool) else dtype)

    def _lookup(self, name: str) -> Any:
        self._seen.read.add(name)
        if name in self._tensors:
            return self._tensors[name]
        if name in self._constants:
            return self._constant(name, torch.float32)
        if scalar := named(self._scalars, self._stage.name, name, p.AFTER_MEASURE):
            return example((), operand_dtype(scalar, self._scalars[scalar].dtype, torch.float32))
        if name in ("normal", "uniform"):
            return lambda draw=0: self._leaf
        if name == "path":
            return _PATH
        return ABSENT if name in self._stage.blocks else None

    def _watched(self, call: Callable[[], Any]) -> Any:
        def noting(op: Any, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            shapes = {tuple(t.shape) for t in tensors_in((args, kwargs, result))} - {()}
            if shapes and not (shapes == {_SHAPE} and is_pointwise(op, args)):
                self._seen.mixes_elements = True
            return result

        watch = ShapeWatch()
        with Spy(noting), watch:
            result = call()
        self._seen.reads_shape = self._seen.reads_shape or watch.asked
        return result
