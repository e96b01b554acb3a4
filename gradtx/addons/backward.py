"""Stepping inside backward, by a hook on each parameter.

Gradients are collected until they make up 1/32 of the model, and then stepped and freed. For a tied
weight, autograd holds two parts of the gradient for a moment. The smallest leaf waits for `step()`,
so that a clip or a scaler shows in its `.grad`. That error therefore comes after the other leaves
have taken one step, and a clip of only some parameters is seen only if that leaf is among them.

Unused parameters are skipped, also after `zero_grad(set_to_none=False)`. Under reentrant
checkpointing, the first step holds the gradients once it has seen a nested backward, to learn how
many parts each comes in. Under FSDP2, results equal an ordinary step's up to the order in which
more than two ranks add.
"""

from __future__ import annotations

import math
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradtx.adapter.names import params_in
from gradtx.adapter.run_state import RunState
from gradtx.adapter.stepper import Stepper
from gradtx.addons.backward_limits import WAY_OUT, Sentinel, refuse_chain, refuse_ranks
from gradtx.addons.backward_streams import StreamOrder
from gradtx.addons.open_step import OpenStep
from gradtx.core.tensors.form import is_sharded
from gradtx.core.torch_private import after_backward, backward_id, is_inside_node
from gradtx.core.trees.leaves import listing
from gradtx.ranks.collectives import world_size
from gradtx.routing.route import Route


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


def _hook(owner: weakref.ref[BackwardStepper], param: Tensor) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_hook)(owner, param)
    elif (stepper := owner()) is not None:
        stepper.arrive(param)


class BackwardStepper(Stepper):
    """The parameters refer to it weakly, so it and its hooks go with its optimizer."""

    _alive: ClassVar[weakref.WeakSet[BackwardStepper]] = weakref.WeakSet()

    def __init__(self, run_state: RunState, opt: Optimizer) -> None:
        super().__init__(run_state)
        run_state.hooks = weakref.proxy(self)
        self._optimizer = weakref.ref(opt)
        self._open: OpenStep | None = None
        self._params: dict[int, Tensor] = {}
        self._handles: dict[int, RemovableHandle] = {}
        #: Those of newer optimizers for any of the same parameters.
        self._successors: weakref.WeakSet[Stepper] = weakref.WeakSet()
        #: Whether a backward has been nested in another, as by a reentrant checkpoint. A gradient
        #: may then come in parts: the most so far for each parameter, by its id.
        self._is_reentrant = False
        self._arrivals: Counter[int] = Counter()
        #: What the first step has shown: see `Sentinel`.
        self._rewrites_harmlessly: bool | None = None
        self._streams = StreamOrder()
        self._lock = threading.RLock()  # Each device has its own thread of backward.
        weakref.finalize(self, _remove, self._handles)
        self._alive.add(self)
        self.attach(params_in(opt.param_groups))

    @classmethod
    def yield_to(cls, newer: Stepper, params: Sequence[Tensor]) -> None:
        """Unhook the older optimizers of these parameters, which a scheduler may keep alive."""
        for older in list(cls._alive):
            if older is not newer and not older._params.keys().isdisjoint(map(id, params)):
                older._successors.add(newer)
                older.attach(older._params.values())

    def refuse_chain(self, route: Route) -> None:
        refuse_chain(route)

    def refuse_open_step(self) -> None:
        if self._open is not None:
            raise RuntimeError(
                "with in_backward=True, backward() has begun a step, so the state is only half "
                "written; call step() first"
            )

    def attach(self, params: Iterable[Tensor]) -> None:
        """Hook those that can be. Any other's gradient waits for `step()`."""
        self._params = {id(param): param for param in params}
        wanted = set() if self._successors else self._params.keys()
        for key in self._handles.keys() - wanted:
            self._handles.pop(key).remove()
        for key in wanted - self._handles.keys():
            param = self._params[key]
            if param.is_leaf and param.requires_grad and not nn.parameter.is_lazy(param):
                hook = partial(_hook, weakref.ref(self))
                self._handles[key] = param.register_post_accumulate_grad_hook(hook)

    def arrive(self, param: Tensor) -> None:
        if backward_id() < 0:  # A pipeline has FSDP2 reduce after backward. That is for `step()`.
            return
        with self._lock, torch.no_grad():
            self._streams.wait_for(param)
            if self._open is None and (opt := self._optimizer()) is not None:
                if world_size() > 1:
                    groups = self._run_state.groups(opt)
                    refuse_ranks(params_in(groups), self._run_state.names.paths(groups))
                known = self._rewrites_harmlessly
                sentinel = partial(Sentinel, decoy=known is None, may_be_rewritten=bool(known))
                self._open = OpenStep(*self.begin(opt, {}), sentinel)
            if self._open is not None and id(param) in self._open.leaves:
                self._take(self._open, param)

    def _take(self, step: OpenStep, param: Tensor) -> None:
        key, i = id(param), step.leaves[id(param)]
        if step.has_ended or step.has_taken(i):
            step.drop(i)
            raise _second_gradient(step.prepared.binding.route.leaves.paths[i], param)
        if (backward := backward_id()) not in step.awaited:
            self._is_reentrant = self._is_reentrant or bool(step.awaited)
            step.awaited.add(backward)
            # FSDP2's own callbacks bring the last gradients, so ours queues one to follow them.
            after_backward(partial(after_backward, partial(self._end_backward, step)))
        step.arrivals[key] += 1
        # Under reentrant checkpoints, the first step shows how many parts to wait for.
        first = math.inf if self._is_reentrant else 1
        if step.arrivals[key] >= self._arrivals.get(key, first):
            step.take(i)

    def _end_backward(self, step: OpenStep) -> None:
        with self._lock, torch.no_grad():
            if is_inside_node():
                self._is_reentrant = True
                return
            step.has_ended = True
            for key in step.arrivals:
                step.take(step.leaves[key])
            step.step_bucket()

    def drop_gradients(self) -> None:
        """Forget those not stepped yet, as after a backward that failed."""
        if self._open is not None and not self._open.cut_short():
            self.close()

    def close(self) -> None:
        """The open step, if any, has been ended or given up."""
        if self._open is not None:
            self._arrivals |= self._open.arrivals
        self._open = None

    def _end_step(self, opt: Optimizer, step: OpenStep, inputs: dict[str, Any]) -> None:
        if inputs:
            raise ValueError(
                f"step() got {listing(list(inputs))}, but with in_backward=True backward has "
                f"stepped already; call step() without inputs to end this step, {WAY_OUT}"
            )
        if self.prepared_for(opt.param_groups) is step.prepared:
            step.refuse_edits(opt, self._run_state.header(opt))
        is_watched = step.has_sentinel()
        was_rewritten = step.release_sentinel()
        if self._rewrites_harmlessly is None and is_watched:
            self._rewrites_harmlessly = was_rewritten
        run = step.end()
        self.close()
        self.end(opt, run)

    def step_on_gradients(
        self, opt: Optimizer, inputs: dict[str, Any], scaling: Mapping[str, Any]
    ) -> None:
        if scaling:
            raise ValueError(
                "in_backward=True does not run under a GradScaler, which must see every gradient "
                f"before any is used; train in bfloat16, which needs none, {WAY_OUT}"
            )
        if any(isinstance(newer, BackwardStepper) for newer in self._successors):
            raise RuntimeError(
                "a newer optimizer with in_backward=True has some of these parameters, and takes "
                f"their gradients; step that one, or delete it, {WAY_OUT}"
            )
        if self._open is not None:
            self._end_step(opt, self._open, inputs)
        elif self._successors:
            warnings.warn(
                "in_backward=True saves no memory while a newer optimizer has its parameters",
                stacklevel=5,
            )
            super().step_on_gradients(opt, inputs, {})
        else:
            super().step_on_gradients(opt, inputs, {})
            opt.zero_grad(only=inputs.get("only"))  # type: ignore[call-arg]
        self.attach(params_in(opt.param_groups))


def _second_gradient(path: str, param: Tensor) -> RuntimeError:
    under_fsdp = (
        " Under FSDP2, micro-batches also work with set_requires_gradient_sync(False) before all "
        "but the last; then a module that runs twice in a forward must not be a unit of its own."
    )
    return RuntimeError(
        f"{path!r} got a gradient from a second backward, but with in_backward=True the first has "
        "stepped already, so it was dropped. Call step() after each backward, even one that "
        "failed. Add up losses first, put accumulate() in the chain for micro-batches, keep "
        "another model's loss away with backward(inputs=...), and checkpoint shared weights with "
        f"use_reentrant=False; {WAY_OUT}.{under_fsdp if is_sharded(param) else ''}"
    )
