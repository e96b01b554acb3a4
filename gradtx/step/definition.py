"""The order of a step's work. It is run directly on the real tensors, or traced on stand-ins."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.step import plan as p
from gradtx.step.scalars import Collective, ScalarResults, StageScalars


class StepDefinition(ABC):
    """One step of a plan. A subclass says what its tensors are."""

    def __init__(self, plan: p.Plan) -> None:
        self.plan = plan
        #: The scalars so far. Each is set once.
        self.scalars: dict[p.Scalar, Tensor] = {}
        #: Those that have axes of their own. Any other that has one has an entry for each leaf.
        self.arrays: set[p.Scalar] = set()

    def run(self) -> None:
        for on in self.plan.stages.values():
            stage = on.stage
            work = StageScalars(self, on, self.enter(on))
            work.prepare()
            for method in stage.measures:
                work.total(self.measure(p.MethodCall(on, method)))
            work.derive()
            if on.previews:
                work.preview()
            for call in on.applies:
                self.apply(call)
            self.leave(on)

    def add_parts(self, call: p.MethodCall, name: str, parts: Tensor) -> None:
        """Keep the leaves' parts of a statistic, for `StageScalars.total`."""
        key = p.Scalar(call.on.stage.name, name, "part")
        if key in self.scalars:
            raise ValueError(
                f"{key.stage}: measure and measure_again both return {name!r}; rename one"
            )
        self.scalars[key] = parts

    @abstractmethod
    def enter(self, on: p.StagePlan) -> torch.device:
        """Add the scalars that a stage gets from outside. Returns where its scalar work is done."""

    @abstractmethod
    def call_on_scalars(self, work: StageScalars, method: str) -> ScalarResults:
        """Run the rule's `prepare` or `derive`."""

    @abstractmethod
    def measure(self, call: p.MethodCall) -> Mapping[str, Sum]:
        """Run a method on each leaf, and `add_parts` of the statistics that are scalars."""

    @abstractmethod
    def across_ranks(self, on: p.StagePlan, collective: Collective, values: Tensor) -> Tensor: ...

    @abstractmethod
    def apply(self, call: p.MethodCall) -> None:
        """Run a method on each leaf, for its update and its next slots."""

    @abstractmethod
    def leave(self, on: p.StagePlan) -> None:
        """After all of a stage's methods."""
