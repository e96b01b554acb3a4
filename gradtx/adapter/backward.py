"""The hooks by which an optimizer steps inside backward."""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradtx.adapter.backward_limits import WAY_OUT, Surroundings, is_nested
from gradtx.adapter.open_step import OpenStep
from gradtx.core.torch_private import after_backward


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


def _hook(owner: weakref.ref[BackwardHooks], param: Tensor) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_hook)(owner, param)
    elif (hooks := owner()) is not None:
        hooks.arrive(param)


class BackwardHooks:
    """The parameters refer to it weakly, so it and its hooks go with its optimizer."""

    _alive: ClassVar[weakref.WeakSet[BackwardHooks]] = weakref.WeakSet()

    def __init__(self) -> None:
        #: Begins a step of the optimizer, to which it refers weakly.
        self.begin: Callable[[], OpenStep | None] | None = None
        self.open: OpenStep | None = None
        self._params: dict[int, Tensor] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self.surroundings = Surroundings()
        #: The hooks, or else runners, of newer optimizers for any of the same parameters.
        self.successors: weakref.WeakSet[object] = weakref.WeakSet()
        #: The most parts that each parameter's gradient has come in, by its id.
        self._arrivals: Counter[int] = Counter()
        self._lock = threading.RLock()  # Each device has its own thread of backward.
        weakref.finalize(self, _remove, self._handles)
        self._alive.add(self)

    def __reduce__(self) -> tuple[type[BackwardHooks], tuple[()]]:
        return BackwardHooks, ()

    @classmethod
    def yield_to(cls, newer: object, params: Sequence[Tensor]) -> None:
        """Unhook the older optimizers of these parameters, which a scheduler may keep alive."""
        for hooks in [hooks for hooks in cls._alive if hooks is not newer]:
            if not hooks._params.keys().isdisjoint(map(id, params)):
                hooks.successors.add(newer)
                hooks.attach(hooks._params.values())

    def attach(self, params: Iterable[Tensor]) -> None:
        """Hook those that can be. Any other's gradient waits for `step()`."""
        self._params = {id(param): param for param in params}
        wanted = set() if self.successors else self._params.keys()
        for key in self._handles.keys() - wanted:
            self._handles.pop(key).remove()
        for key in wanted - self._handles.keys():
            param = self._params[key]
            if param.is_leaf and param.requires_grad and not nn.parameter.is_lazy(param):
                hook = partial(_hook, weakref.ref(self))
                self._handles[key] = param.register_post_accumulate_grad_hook(hook)

    def arrive(self, param: Tensor) -> None:
        with self._lock, torch.no_grad():
            if self.open is None:
                self.surroundings.look(self._params.values())
            if self.surroundings.scalers or self.begin is None:
                return  # Only `step()` can tell if they are scaled, so the gradients wait for it.
            step = self.open = self.open or self.begin()
            if step is not None and id(param) in step.leaves:
                self._take(step, param)

    def _take(self, step: OpenStep, param: Tensor) -> None:
        key, i = id(param), step.leaves[id(param)]
        if step.has_ended or step.has_taken(i):
            param.grad = None
            raise _second_gradient(step.stepper.binding.route.leaves.paths[i])
        if not step.awaits_end and not is_nested():
            step.awaits_end = True
            after_backward(partial(self._end_backward, step))
        step.arrivals[key] += 1
        # Under reentrant checkpoints, the first step shows how many parts to wait for.
        first = math.inf if self.surroundings.reentrant else 1
        if step.arrivals[key] >= self._arrivals.get(key, first):
            step.take(i)

    def _end_backward(self, step: OpenStep) -> None:
        with self._lock, torch.no_grad():
            step.has_ended = True
            for key in step.arrivals:
                step.take(step.leaves[key])
            step.step_bucket()

    def drop_gradients(self) -> None:
        """Forget those not stepped yet, as after a backward that failed."""
        if self.open is not None and not self.open.cut_short():
            self.close()

    def close(self) -> None:
        """The open step, if any, has been ended or given up."""
        if self.open is not None:
            self._arrivals |= self.open.arrivals
        self.open = None


def _second_gradient(path: str) -> RuntimeError:
    return RuntimeError(
        f"{path!r} got a gradient from a second backward, but with in_backward=True the first has "
        "stepped already, so it was dropped. Call step() after each backward, even one that "
        "failed. Add up losses first, put accumulate() in the chain for micro-batches, keep "
        "another model's loss away with backward(inputs=...), and checkpoint shared weights with "
        f"use_reentrant=False; {WAY_OUT}"
    )
