"""What a step inside backward cannot serve."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.addons.backward_streams import keep_until_read
from gradtx.core.tensors.form import is_sharded, to_local, unwrapped
from gradtx.core.tensors.resharding import dense_gradient
from gradtx.core.torch_private import version_of
from gradtx.ranks.collectives import over_shards, world_size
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


def refuse_ranks(params: Sequence[Tensor], paths: Sequence[str]) -> None:
    """Raise if gradients may yet have to be combined with those of other ranks.

    FSDP2 calls a parameter's hooks only when it has reduced the gradient. DDP reduces afterwards.
    """
    if world_size() == 1:
        return
    for path, param in zip(paths, params, strict=True):
        if param.requires_grad and not is_sharded(param):
            raise ValueError(
                f"in_backward=True on several ranks needs sharded parameters, but {path!r} "
                "is whole, as under DDP: it would be stepped before the ranks have combined its "
                "gradient. Shard the whole model with FSDP2 (fully_shard) before you build the "
                f"optimizer, {WAY_OUT}"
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
        if is_sharded(grad):  # It is a view, which would keep all the gradients of its FSDP2 unit.
            keep_until_read([grad])
            grad = param.grad = grad.clone()
        self.param, self._may_be_rewritten = param, may_be_rewritten or decoy
        self._true = grad if decoy else grad.clone()
        self._shown = grad
        if decoy:
            large = min(1e12, torch.finfo(grad.dtype).max / (2 * max(grad.numel(), 1)))
            self._shown = param.grad = torch.full_like(unwrapped(param), large)
        self._expected = self._shown.clone() if decoy else self._true
        self._version = version_of(self._shown)

    def was_rewritten(self) -> bool:
        return version_of(self._shown) != self._version

    def is_there(self) -> bool:
        return self.param.grad is not None

    def give_back(self) -> None:
        """Put the true gradient in `.grad`."""
        self.param.grad = self._true

    def _was_changed(self) -> bool:
        shown, expected = [
            to_local(dense_gradient(g, self.param)) for g in (self._shown, self._expected)
        ]
        is_same = shown.is_meta or torch.allclose(shown, expected, 0, 0, equal_nan=True)
        is_clipped = self.was_rewritten() and not self._may_be_rewritten
        return self.param.grad is not self._shown or is_clipped or not is_same

    def refuse_changes(self) -> None:
        was_changed = self._was_changed()
        if is_sharded(self.param):  # All ranks must refuse, also one whose shard is empty.
            flag = torch.tensor([float(was_changed)], device="cpu")
            was_changed = bool(over_shards([self.param], flag, by_max=True))
        if was_changed:
            raise ValueError(
                "the gradients were changed between backward() and step(), as by clip_grad_norm_, "
                "a trainer's max_grad_norm or gradient_clip_val, or a GradScaler. With "
                "in_backward=True the other leaves had stepped by then, without that change. "
                f"In the chain, {_CLIP_ALONE}; if you only wanted the norm, add track_norm; "
                "train in bfloat16, which needs no scaler; "
                f"{WAY_OUT}. To end this step, call zero_grad() and then step()"
            )
