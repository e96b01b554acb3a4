"""A scheduler for trainers that insist on one."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler


class PassiveLR(LRScheduler):
    """Changes nothing, and reports the rates that the chain has put in the groups.

    >>> tx = gtx.sgd(gtx.linear_schedule(0.1, 0.0, transition_steps=100))
    >>> gtx.PassiveLR(gtx.Optimizer(torch.nn.Linear(1, 1), tx)).get_last_lr()
    [0.1]
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self.last_epoch, self._step_count = optimizer, 0, 1

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        self._step_count += 1

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[Any]:
        return self.get_lr()
