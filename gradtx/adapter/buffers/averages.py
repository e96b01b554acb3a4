"""The buffers go through the averaging rule in a chain of their own, without gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor, nn

from gradtx.adapter.buffers.entries import TRAINING, Held, forget, key_for
from gradtx.adapter.buffers.limits import averaging_stage, model_for
from gradtx.adapter.names import ParameterNames
from gradtx.adapter.state import Store
from gradtx.api.evaluation import evaluated
from gradtx.api.rule import Gate
from gradtx.core.record import replace
from gradtx.core.rules.view import View
from gradtx.core.tensors.form import copy_of, is_wrapper, leaf_form
from gradtx.core.trees.leaves import Flat, Leaves, is_trainable
from gradtx.core.trees.names import named_buffers
from gradtx.graph.tracer import building
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.run.writable import unwritable
from gradtx.state import schema as states
from gradtx.state.carry import Carry, Differences
from gradtx.state.placement import placed
from gradtx.state.schema import State
from gradtx.transforms.basic import identity


def _is_averaged(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or is_wrapper(buffer):
        return False
    return is_trainable(buffer) and buffer.itemsize > 1 and unwritable(buffer) is None


def can_take(copy: object, buffer: Tensor) -> bool:
    """Whether an earlier copy of a buffer can be overwritten with its present values."""
    is_writable = isinstance(copy, Tensor) and not copy.is_inference()
    return is_writable and leaf_form(copy) == leaf_form(buffer)


class _when_it_ticks(Gate):
    """Open if the input `clock` has moved on. Only the device may know whether it has."""

    inputs: ClassVar = {"clock": None}

    def shared(self) -> Mapping[str, int]:
        return {"seen": 0}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"open": x.clock > x.seen, "seen": x.clock}


class BufferAverages:
    """How a model's buffers follow a stage of its chain. It keeps the model alive, but no state."""

    def __init__(self, model: nn.Module, stage: Stage) -> None:
        self.model, self.followed = model, stage.name
        self._tx = _when_it_ticks(replace(stage.rule, tx=identity()))  # type: ignore[arg-type]
        self._name = type(stage.rule).__name__

    @classmethod
    def of(cls, route: Route, names: ParameterNames) -> BufferAverages | None:
        stage = averaging_stage(route)
        return None if stage is None else cls(model_for(stage, names), stage)

    def buffers(self) -> Flat:
        """Those that are averaged, as the model has them now. A tied one has its first name."""
        first: dict[int, tuple[str, Tensor]] = {}
        for path, buffer in named_buffers(self.model):
            if _is_averaged(buffer):
                first.setdefault(id(buffer), (path, buffer))
        return dict(first.values())

    @building()
    def completed(self, held: Held, found: Differences | None = None) -> tuple[Route, State]:
        """The chain over the buffers, and its state: what fits of `held`, and else first values."""
        route = self._tx._routed(Leaves({**self.buffers()}))
        own = {self._name: {name: held[name] for name in held if name != TRAINING}}
        taken = Carry(route, own, found or Differences(), converts=True).taken_by(route.stages)
        return route, placed(
            route.leaves, route.stages, states.completed(route, route.stages, taken)
        )

    def _per_buffer(self, state: State) -> Held:
        return {name: own for name, own in state[self._name].items() if isinstance(own, dict)}

    def holder(self, params: Sequence[Tensor], store: Store) -> int | None:
        """The index of the parameter whose entry has the state: the model's last that is trained.

        torch's distributed loader drops the entries of frozen ones.
        """
        place = {id(param): n for n, param in enumerate(self.model.parameters())}
        begun = [i for i, param in enumerate(params) if store.get(param)]
        return max(
            begun,
            key=lambda i: (params[i].requires_grad, place.get(id(params[i]), -1)),
            default=None,
        )

    def copies(self, route: Route, held: Held, evaluating: bool) -> Flat:
        """The buffers as training has left them. A captured step may write the earlier copies."""
        earlier, copies = held.get(TRAINING, {}), {}
        for path, buffer in zip(route.leaves.paths, route.leaves.tensors, strict=True):
            if evaluating and path in earlier:
                copies[path] = earlier[path]
            elif can_take(earlier.get(path), buffer):
                copies[path] = earlier[path].copy_(buffer)
            else:
                copies[path] = copy_of(buffer)
        return copies

    def store(self, state: State, copies: Flat, params: Sequence[Tensor], store: Store) -> None:
        """Replace the stored state, once the parameters have any."""
        forget(store.values())
        if (i := self.holder(params, store)) is not None:
            for name, own in {**self._per_buffer(state), TRAINING: copies}.items():
                dict.update(store[params[i]], {key_for(name, path): own[path] for path in own})

    def evaluated(self, held: Held) -> Flat:
        """A copy of the values to evaluate with."""
        route, state = self.completed(held)
        return {route.leaves.paths[i]: t for i, t in evaluated(route, None, state).items()}

    def compare(self, saved: Held, report: Differences) -> None:
        """Note how a checkpoint's buffers differ from the model's."""
        route, state = self.completed(saved, Differences(mismatched=report.mismatched))
        paths, names = route.leaves.paths, [*self._per_buffer(state), TRAINING]
        lacking = [path for path in paths if not all(path in saved.get(k, ()) for k in names)]
        further = [path for path in saved.get(TRAINING, ()) if path not in paths]
        report.missing += [f"the average of the buffer {path!r}" for path in lacking]
        report.unexpected += [f"the average of the buffer {path!r}" for path in further]
