"""What a step inside backward cannot serve, and how to tell before it has written anything."""

from __future__ import annotations

import gc
import inspect
import math
import sys
import traceback
import weakref
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import TypeVar

import optree
import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from gradtx.core.tensors.form import is_sharded
from gradtx.core.torch_private import has_scaled, has_unscaled
from gradtx.ranks.collectives import is_distributed
from gradtx.recording.queries import pooling_stage
from gradtx.recording.record import record
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage
from gradtx.step.lower import lower

T = TypeVar("T")
WAY_OUT = "or leave in_backward=False"
_CLIP_ALONE = "clip each leaf alone, with clip_by_block_rms, adaptive_grad_clip or clip"
#: The modules of Hugging Face's and Lightning's `Trainer`.
_TRAINERS = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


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


def _alive(cls: type[T]) -> list[T]:
    """Neither a parameter nor a gradient tells of the wrapper or scaler that it is under."""
    return [one for one in gc.get_objects() if issubclass(type(one), cls)]


def refuse_ranks(params: Sequence[Tensor]) -> None:
    """Raise if gradients may yet have to be combined with those of other ranks."""
    if not is_distributed():
        return
    ids, what = set(map(id, params)), None
    if any(map(is_sharded, params)):
        what = "FSDP2 or tensor parallelism"
    elif dist.get_world_size() > 1 or any(
        not ids.isdisjoint(map(id, ddp.parameters())) for ddp in _alive(DistributedDataParallel)
    ):
        what = "DDP, or on several ranks"
    if what:
        raise ValueError(
            f"in_backward=True does not run under {what}: it would step and free gradients that "
            "the ranks have yet to combine. Leave in_backward=False; FSDP2 shards the gradients"
        )


def _running_frames() -> list[FrameType]:
    """Of all threads, since a GPU's hooks run in their own. To keep them would make a cycle."""
    return [f for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top)]


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_nested() -> bool:
    """Whether this backward was started by a node of another, as reentrant checkpoints do."""
    modules = [_module_of(frame) for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return "torch.autograd.function" in modules


def _roots() -> list[Node]:
    """Where every backward in progress began."""
    backward = torch.autograd.backward.__code__
    given = [frame.f_locals["tensors"] for frame in _running_frames() if frame.f_code is backward]
    tensors = [one for one in optree.tree_leaves(given) if isinstance(one, Tensor)]  # type: ignore[arg-type,var-annotated]
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]


def _refuse_clipping_trainers() -> None:
    """Raise if this backward is a trainer's, which would go on to clip gradients that are gone."""
    trainers = [f.f_locals.get("self") for f in _running_frames() if _module_of(f) in _TRAINERS]
    for trainer in trainers:
        options = getattr(trainer, "args", trainer)
        for name in ("max_grad_norm", "gradient_clip_val"):
            if (limit := getattr(options, name, None)) and 0 < limit < math.inf:
                raise ValueError(
                    f"the trainer's {name}={limit} would clip nothing, since in_backward=True has "
                    f"freed the gradients by then; set it to 0 and {_CLIP_ALONE}, {WAY_OUT}"
                )


def _scalers_in_use() -> list[GradScaler]:
    return [scaler for scaler in _alive(GradScaler) if has_scaled(scaler)]


def _graph(roots: Sequence[Node]) -> set[Node]:
    found, waiting = set(roots), list(roots)
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - found
        found |= new
        waiting += new
    return found


class Surroundings:
    """What an optimizer's backward passes are like."""

    def __init__(self) -> None:
        #: A leaf's gradient may come in several parts.
        self.reentrant = False
        #: Those that may have multiplied the loss.
        self.scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._kinds: set[frozenset[str]] = set()

    def is_scaled(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether one of the scalers is stepping this optimizer."""
        return any(has_unscaled(scaler, optimizer) for scaler in self.scalers)

    def look(self, params: Iterable[Tensor]) -> None:
        """Call it as a backward begins. It takes long, so it is done once for each kind of loss."""
        roots = _roots()
        if (kind := frozenset(root.name() for root in roots)) in self._kinds:
            return
        refuse_ranks(list(params))
        _refuse_clipping_trainers()
        self.reentrant |= is_nested() or any("Checkpoint" in node.name() for node in _graph(roots))
        if _scalers_in_use():
            gc.collect()  # They may be left from an earlier run.
            self.scalers.update(_scalers_in_use())
        self._kinds.add(kind)
