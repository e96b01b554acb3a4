"""What a step inside backward cannot serve."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.tensors.form import is_sharded
from gradtx.core.torch_private import version_of
from gradtx.ranks.collectives import is_distributed
from gradtx.recording.queries import pooling_stage
from gradtx.recording.record import record
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.step.lower import lower

WAY_OUT = "or leave in_backward=False"
_CLIP_ALONE = "clip each leaf alone, with clip_by_block_rms, adaptive_grad_clip or clip"


def _alternative(stage: Stage) -> str:
    if stage.role == "clip":
        return f"{_CLIP_ALONE} (track_norm still reports the global norm)"
    if stage.opens:
        return "treat each leaf alone, with zero_nans or clip_by_block_rms"
    return "use a rule that takes each leaf alone, such as adamw, lamb, adafactor or muon"


def refuse_chain(route: Route) -> None:
    """Raise if a stage needs what comes only after backward."""
    pooling = route.derived(
        "pooling", lambda: pooling_stage(record(route, lower(route, route.stages)))
    )
    if pooling is not None:
        raise ValueError(
            f"in_backward=True steps each leaf as its gradient arrives, but {pooling.name} needs "
            f"all the leaves first; {_alternative(pooling)}, {WAY_OUT}"
        )
    for stage in route.stages:
        if required := [name for name, one in stage.inputs.items() if one.required]:
            raise ValueError(
                f"in_backward=True steps before step() is called, but {stage.name} needs its input "
                f"{required[0]!r}; use a rule without one, such as adamw, {WAY_OUT}"
            )


def refuse_ranks(params: Sequence[Tensor]) -> None:
    """Raise if gradients may yet have to be combined with those of other ranks."""
    if not is_distributed():
        return
    what = None
    if any(map(is_sharded, params)):
        what = "FSDP2 or tensor parallelism"
    elif dist.get_world_size() > 1:
        what = "DDP, or on several ranks"
    if what:
        raise ValueError(
            f"in_backward=True does not run under {what}: it would step and free gradients that "
            "the ranks have yet to combine. Leave in_backward=False; FSDP2 shards the gradients"
        )


class Sentinel:
    """One leaf's gradient, which waits in `.grad` until `step()` to show what was done to them all.

    A trainer that does not clip may still call `clip_grad_norm_(parameters, inf)` for the norm, and
    that looks like a clip which this one small gradient has passed. So at the first step `.grad`
    has a `decoy` instead, so large that any clip would change it.

    Args:
        may_be_rewritten: The first step has shown that to write the same values is no clip.
    """

    def __init__(self, param: Tensor, decoy: bool, may_be_rewritten: bool) -> None:
        grad = param.grad
        assert grad is not None
        self.param, self._may_be_rewritten = param, may_be_rewritten or decoy
        self._true = grad if decoy else grad.clone()
        self._shown = grad
        if decoy:
            large = min(1e12, torch.finfo(grad.dtype).max / (2 * max(grad.numel(), 1)))
            self._shown = param.grad = torch.full_like(param, large)
        self._expected = self._shown.clone() if decoy else self._true
        self._version = version_of(self._shown)

    def was_rewritten(self) -> bool:
        return version_of(self._shown) != self._version

    def is_there(self) -> bool:
        return self.param.grad is not None

    def give_back(self) -> None:
        """Put the true gradient in `.grad`."""
        self.param.grad = self._true

    def refuse_changes(self) -> None:
        shown, expected = self._shown.to_dense(), self._expected.to_dense()
        is_same = shown.is_meta or torch.allclose(shown, expected, 0, 0, equal_nan=True)
        is_clipped = self.was_rewritten() and not self._may_be_rewritten
        if self.param.grad is not self._shown or is_clipped or not is_same:
            raise ValueError(
                "the gradients were changed between backward() and step(), as by clip_grad_norm_, "
                "a trainer's max_grad_norm or gradient_clip_val, or a GradScaler. With "
                "in_backward=True the other leaves had stepped by then, without that change. "
                f"In the chain, {_CLIP_ALONE}; if you only wanted the norm, add track_norm; "
                "train in bfloat16, which needs no scaler; "
                f"{WAY_OUT}. To end this step, call zero_grad() and then step()"
            )
