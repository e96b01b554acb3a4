"""A scheduler for trainers that insist on one."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from gradtx.adapter.groups.chain import as_number
from gradtx.addons.unwrapping import chains_in, needs_metric
from gradtx.program.choice import clean_flag


class PassiveLR(LRScheduler):
    """Changes nothing, and reports the chain's rates as torch's `LambdaLR` reports its own.

    Trainers give it no metric. So if the chain has `reduce_on_plateau`, `step()` raises unless that
    has had one, or the trainer has a `GradtxCallback` to feed it, or you pass `metric_by_hand`.

    Args:
        optimizer: The optimizer, or a trainer's wrapper around it.
        metric_by_hand: You call `opt.observe(metric=...)` yourself, so no callback does.

    >>> tx = gtx.sgd(gtx.linear_schedule(0.1, 0.0, transition_steps=100))
    >>> gtx.PassiveLR(gtx.Optimizer(torch.nn.Linear(1, 1), tx)).get_last_lr()
    [0.1]
    """

    #: For pickles that lack it, whose programs may feed the chain themselves.
    metric_by_hand = True
    #: Set by a `GradtxCallback` while it feeds the chain.
    _is_fed = False

    def __init__(self, optimizer: torch.optim.Optimizer, *, metric_by_hand: bool = False) -> None:
        self.optimizer, self.last_epoch, self._step_count = optimizer, 0, 1
        self.metric_by_hand = clean_flag(metric_by_hand, "metric_by_hand")

    def step(self, epoch: int | None = None) -> None:
        """Go on to report the rates of the next update."""
        chains = [] if self.metric_by_hand or self._is_fed else chains_in([self.optimizer])
        if any([needs_metric(one) and not one._run_state.observed["metric"] for one in chains]):
            raise ValueError(
                "the chain waits for a metric, as reduce_on_plateau does, but trainers give "
                "PassiveLR none, so it would never be fed. Add GradtxCallback, from "
                "gradtx.integrations.lightning or gradtx.integrations.transformers. If you call "
                "opt.observe(metric=...) yourself, build PassiveLR(opt, metric_by_hand=True)"
            )
        used, places = self._used_rates()
        for n in places:
            used.pop(n, None)
        self.last_epoch += 1
        self._step_count += 1

    def _used_rates(self) -> tuple[dict[int, Any], list[int]]:
        """The rates that the chain keeps from its last step, and each group's key among them."""
        groups, chains = self.optimizer.param_groups, chains_in([self.optimizer])
        if not chains:
            return {}, list(range(len(groups)))
        # A branch has some of the chain's groups. ZeRO has copies of them all, in the same order.
        places = {id(group): n for n, group in enumerate(chains[-1].param_groups)}
        used = chains[-1]._run_state.numbers.used_rates
        return used, [places.get(id(group), n) for n, group in enumerate(groups)]

    def get_lr(self) -> list[Any]:
        """The rate of each group's next update."""
        return [as_number(group["lr"]) for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[Any]:
        """Each group's rate, as a plain number.

        It is that of the next update. But from the optimizer's `step()` until this scheduler's,
        where trainers log it, it is the rate that the optimizer has just used.
        """
        used, places = self._used_rates()
        groups = zip(places, self.optimizer.param_groups, strict=True)
        return [as_number(used.get(n, group["lr"])) for n, group in groups]

    def state_dict(self) -> dict[str, Any]:
        """Its counts. The rates are in the optimizer's checkpoint."""
        of_program = ("metric_by_hand", "_is_fed")
        return {key: value for key, value in super().state_dict().items() if key not in of_program}
