"""Refuses to accumulate gradients of which DDP has averaged only some."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradtx.adapter.names import Group
from gradtx.core.torch_private import after_backward, backward_id, is_fsdp_flattened, version_of
from gradtx.routing.stage import Stage


def accumulator_in(stages: Sequence[Stage]) -> Stage | None:
    """The first stage that gathers the gradients of several steps."""
    return next((s for s in stages if s.accumulates), None)


def refuse_unwatchable(stages: Sequence[Stage], params: Sequence[Tensor]) -> None:
    """For whole leaves on several ranks. FSDP1 gives those their gradients without a hook."""
    stage = accumulator_in(stages)
    if stage is not None and any(map(is_fsdp_flattened, params)):
        raise ValueError(
            f"{stage.name} cannot tell whether FullyShardedDataParallel with NO_SHARD has averaged "
            "the gradients; use DDP, or let the micro-batches add up in .grad and call step() once"
        )


class _Arrival(NamedTuple):
    """A gradient as autograd left it."""

    param: Tensor
    grad: Tensor
    version: int

    def is_rewritten(self) -> bool:
        return self.param.grad is not self.grad or version_of(self.grad) != self.version


def _hook(owner: weakref.ref[SyncCheck], param: Tensor) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_hook)(owner, param)
    elif (check := owner()) is not None:
        check.arrive(param)


def _remove(handles: Sequence[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class SyncCheck:
    """DDP writes the ranks' mean over each gradient before backward ends, unless in `no_sync`.

    The gradients themselves show that, so the check needs neither the module nor a collective. An
    optimizer whose gradients are always averaged, or never, passes it. Its hooks go when it does.

    Args:
        stage: The name of the stage that accumulates.
    """

    def __init__(self, stage: str, params: Sequence[Tensor]) -> None:
        self._stage = stage
        #: For each running backward, as several may be nested: the last gradient in each storage.
        #: Views of one of DDP's buckets share their version.
        self._arrivals: dict[int, dict[int, _Arrival]] = {}
        #: Whether the last backward averaged its gradients; and the one before the last step.
        self._synced: bool | None = None
        self._stepped_synced: bool | None = None
        self._hooked: set[int] = set()
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)
        self.attach(params)

    def attach(self, params: Sequence[Tensor]) -> None:
        hook = partial(_hook, weakref.ref(self))
        for param in params:
            can_hook = param.is_leaf and param.requires_grad and not nn.parameter.is_lazy(param)
            if can_hook and id(param) not in self._hooked:
                self._handles.append(param.register_post_accumulate_grad_hook(hook))
                self._hooked.add(id(param))

    def arrive(self, param: Tensor) -> None:
        backward = backward_id()
        if backward not in self._arrivals:
            # DDP has yet to queue its own callback, so ours queues another, to run after that.
            after_backward(partial(after_backward, partial(self._end, backward)))
        arrivals, grad = self._arrivals.setdefault(backward, {}), param.grad
        if grad is not None:
            storage = (
                grad.untyped_storage().data_ptr() if grad.layout is torch.strided else id(grad)
            )
            arrivals[storage] = _Arrival(param, grad, version_of(grad))

    def _end(self, backward: int) -> None:
        if arrivals := self._arrivals.pop(backward, None):
            self._synced = any(arrival.is_rewritten() for arrival in arrivals.values())

    def before_step(self, groups: Sequence[Group], header: Mapping[str, Any]) -> None:
        self._arrivals.clear()  # Those of a backward that failed.
        if self._stepped_synced not in (None, self._synced):
            raise RuntimeError(
                f"{self._stage} has been given gradients that DDP averaged and others that it did "
                "not, as under no_sync(), so the ranks' weights would drift apart. Leave out "
                f"no_sync(); or leave out {self._stage}, let the micro-batches add up in .grad, "
                "and call step() once"
            )
        self._stepped_synced = self._synced
