"""A step that backward has begun, and that `step()` has yet to end."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter.stepper import Prepared
from gradtx.addons.backward_limits import Sentinel
from gradtx.addons.backward_streams import keep_until_read
from gradtx.core.record import same
from gradtx.run.executor import HandedOn, Run
from gradtx.run.step_table import Bound
from gradtx.run.work import Bucket

#: Gradients are stepped once they make up this share of the model, so a step has few buckets.
_BUCKET = 1 / 32


class OpenStep:
    """It goes on with the binding, tensors and hyperparameters that it began with."""

    def __init__(
        self, prepared: Prepared, bound: Bound, sentinel: Callable[[Tensor], Sentinel]
    ) -> None:
        self.prepared, self.bound, self._reading = prepared, bound, prepared.reading
        #: The smallest leaf so far, with its index. It is stepped last.
        self._sentinel: tuple[int, Sentinel] | None = None
        self._new_sentinel = sentinel
        #: The index of each trained parameter, by its id.
        self.leaves = {id(bound.params[i]): i for i in prepared.binding.stages[0].members}
        #: How often each parameter's gradient has arrived, by its id.
        self.arrivals: Counter[int] = Counter()
        #: The backwards, nested ones too, that will tell of their ends; and whether the last has.
        self.awaited: set[int] = set()
        self.has_ended = False
        self._room = _BUCKET * sum([bound.params[i].numel() for i in self.leaves.values()])
        self._bucket: dict[int, Tensor] = {}
        self._filled = 0
        self._stepped: set[int] = set()
        self._handed_on: HandedOn = {}

    def has_taken(self, i: int) -> bool:
        is_held = self._sentinel is not None and self._sentinel[0] == i
        return is_held or i in self._stepped or i in self._bucket

    def _move_to_bucket(self, i: int) -> None:
        param = self.bound.params[i]
        if param.grad is not None:
            self._bucket[i], param.grad = param.grad, None
            self._filled += param.numel()

    def take(self, i: int) -> None:
        """Take a leaf's gradient from it, and step it once the bucket is full."""
        param, held = self.bound.params[i], self._sentinel
        if param.grad is None or self.has_taken(i):
            return
        if held is None or 0 < param.numel() < (held[1].param.numel() or math.inf):
            self._sentinel = i, self._new_sentinel(param)
            if held is not None:
                held[1].give_back()
                self._move_to_bucket(held[0])
        else:
            self._move_to_bucket(i)
        if self._filled >= self._room:
            self.step_bucket()

    def drop(self, i: int) -> None:
        """Drop a gradient that has come for a leaf which has been taken."""
        self.bound.params[i].grad = None
        if self._sentinel is not None and self._sentinel[0] == i:
            self._sentinel[1].give_back()
            self._move_to_bucket(i)
            self._sentinel = None

    def has_sentinel(self) -> bool:
        return self._sentinel is not None and self._sentinel[1].is_there()

    def release_sentinel(self) -> bool:
        """Raise if its gradient was changed. Returns whether it was written, but not changed."""
        if self._sentinel is None:
            return False
        i, sentinel = self._sentinel
        if sentinel.is_there():
            sentinel.refuse_changes()
        sentinel.give_back()
        self._move_to_bucket(i)
        self._sentinel = None
        return sentinel.was_rewritten()

    def cut_short(self) -> bool:
        """Take no more gradients. Returns whether any leaf was stepped.

        If none was, the step is given up. Otherwise a finished backward still counts whole.
        """
        if self._stepped and self.has_ended and self._sentinel is not None:
            self.drop(self._sentinel[0])
            return True
        if self._sentinel is not None:
            self._sentinel[1].param.grad, self._sentinel = None, None
        self._bucket, self._filled, self.has_ended = {}, 0, True
        return bool(self._stepped)

    def step_bucket(self) -> None:
        if self._bucket:
            self._step(Bucket(frozenset(self._bucket)))

    def _step(self, bucket: Bucket) -> Run:
        binding, params = self.prepared.binding, self.bound.params
        grads, self._bucket, self._filled = self._bucket, {}, 0
        try:
            # The first reads all the counts, and the last writes them.
            touches_counts = bucket.is_last or not self._stepped
            if not binding.is_unchanged(self.bound, None if touches_counts else bucket):
                raise RuntimeError(
                    "a parameter or state tensor was moved or resized between backward() and "
                    "step(), which in_backward=True cannot follow; load a checkpoint to go on"
                )
            keep_until_read(grads.values())
            given = list(map(grads.get, range(len(params))))
            run = binding.run(self.bound, given, {}, self._reading.values, bucket, self._handed_on)
            run.write_in_place()
        except BaseException:
            for i, grad in grads.items():
                params[i].grad = grad
            raise
        self._stepped.update(grads)
        self.bound, self._handed_on = run.step.bound, run.handed_on
        return run

    def end(self) -> Run:
        """Step the leaves that are left, and write counts, schedules and metrics."""
        params, paths = self.bound.params, self.prepared.binding.route.leaves.paths
        for i in [i for i in self.leaves.values() if self.has_taken(i)]:
            if params[i].grad is not None:
                raise RuntimeError(
                    f"{paths[i]!r} was given a gradient after backward had stepped it, by hand or "
                    "by DDP; with in_backward=True, put such terms in the loss or the chain. To "
                    "end this step without it, call zero_grad() and then step()"
                )
        for i in self.leaves.values():
            self._move_to_bucket(i)
        return self._step(Bucket(frozenset(range(len(params))) - self._stepped, is_last=True))

    def refuse_edits(self, opt: Optimizer, header: dict[str, object]) -> None:
        now = self.prepared.reader.read(opt.param_groups, header)
        if now is not self._reading and not same(dict(now.values), dict(self._reading.values)):
            raise ValueError(
                "a group's hyperparameter changed between backward() and step(), too late for a "
                "step with in_backward=True. Put it back to end this step, and change it before "
                "backward() or after step()"
            )
