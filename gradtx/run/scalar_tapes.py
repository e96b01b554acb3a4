"""Records a plan's scalar work as tapes. That is done on the CPU, wherever the tapes are to run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import islice

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.device import CPU
from gradtx.graph.nodes import Tape
from gradtx.routing.route import Route
from gradtx.run.recorder import Recorder
from gradtx.state.schema import expected, scalar_dtype
from gradtx.step import plan as p
from gradtx.step.narrowing import Formula
from gradtx.step.scalars import StageScalars
from gradtx.step.watch import ReadsValues, Watch


def example(shape: tuple[int, ...], dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.ones(shape, dtype=dtype, device="cpu")


def inputs_of(route: Route, plan: p.Plan) -> dict[p.Scalar, Tensor]:
    """An example of each scalar that a step starts with."""
    found = {p.present(""): example((len(plan.paths),), torch.bool)}
    shape: tuple[int, ...]
    for on in plan.stages.values():
        stage = on.stage
        for held in on.held:
            if held.per == "leaf" or not held.keys:
                shape, dtype = (), scalar_dtype((stage.tallies | stage.shared)[held.name])
            else:
                shape, dtype = expected(route, stage)[held.keys[0]]
            shape = shape if held.per == "stage" else (len(held.keys), *shape)
            found[p.Scalar(stage.name, held.name, "held")] = example(shape, dtype)
        for name in stage.inputs_of("number"):
            found[p.Scalar(stage.name, name, "given")] = example(())
        for name, source, override in on.hyperparameters:
            if source == "called":
                shape = (len(stage.labels),) if stage.labelled else ()
                found[p.Scalar(stage.name, name, "given")] = example(shape)
            if override is not None:
                count = max(override.places, default=0) + 1
                found[p.Scalar(stage.name, name, "group")] = example((count,))
    return found


class ScalarRecording:
    """Runs a plan's scalar steps on examples, and cuts what they do into tapes."""

    def __init__(self, plan: p.Plan) -> None:
        self.plan = plan._replace(device=CPU)
        #: A tensor like each scalar so far.
        self.examples: dict[p.Scalar, Tensor] = {}
        self._keys: dict[int, Hashable] = {}
        self._begin_tape()

    def _begin_tape(self) -> None:
        self._recorder = Recorder(elementwise=False, scalars=self._keys)
        self._known = len(self.examples)

    def _newest(self) -> dict[p.Scalar, Tensor]:
        newest = islice(reversed(self.examples.items()), len(self.examples) - self._known)
        return dict(reversed(list(newest)))

    def declare(self, key: p.Scalar, like: Tensor) -> None:
        """Between tapes: a scalar that comes from elsewhere."""
        self.examples[key] = example(tuple(like.shape), like.dtype)
        self._keys[id(self.examples[key])], self._known = key, len(self.examples)

    def totals(self, on: p.StagePlan, stats: Mapping[str, Sum]) -> dict[p.Scalar, Tensor]:
        """Between tapes: examples of a stage's statistics, to `declare`."""
        StageScalars(self.plan, on, self.examples).total(stats)
        return self._newest()

    def record(self, step: p.Scalars, stats: Mapping[str, Sum]) -> None:
        self._recorder.author = f"{step.on.stage.name}.{step.action}"
        try:
            with Watch(), self._recorder.recording():
                StageScalars(self.plan, step.on, self.examples).run(step, stats)
        except ReadsValues as error:
            raise ValueError(
                f"{self._recorder.author} {error}; use torch.where, so that it can fuse and run "
                "under vmap"
            ) from None

    def record_formulas(self, formulas: Mapping[p.Scalar, Formula]) -> None:
        """Work out what has been lifted out of a stage's `measure` or `apply`."""
        with self._recorder.recording():
            for key in [key for key in formulas if key not in self.examples]:
                self.examples[key] = formulas[key].evaluated(self.examples.__getitem__)

    def cut(self) -> Tape:
        """The work since the last cut."""
        results = self._newest()
        tape = self._recorder.finish({key: (value, "scalar") for key, value in results.items()})
        for key, value in results.items():
            self._keys.setdefault(id(value), key)
        self._begin_tape()
        return tape
