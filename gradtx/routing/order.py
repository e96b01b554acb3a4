"""The checks that a chain's stages come in an order that makes sense."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.declarations import AFTER_RATE
from gradtx.core.tensors.shards import mesh_dims_of
from gradtx.ranks.collectives import overlap
from gradtx.routing.stage import Stage

# A stage in one of these roles may follow another that counts on the step being final.
_KEEPS_STEP = ("final", "fallback", "neutral")


class _Shared(NamedTuple):
    leaf: int
    stage: Stage


class Order:
    """What the stages so far have done to each leaf."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        # Each has, for some leaves, the first stage that has done a thing to them.
        self.rates: dict[int, Stage] = {}
        self._first: dict[int, Stage] = {}
        self._noising: dict[int, Stage] = {}
        self._sealed: dict[int, Stage] = {}
        self._finishing: dict[int, Stage] = {}
        self._averaging: dict[int, Stage] = {}
        self._mastering: dict[int, Stage] = {}
        self._constraining: dict[int, Stage] = {}
        self._reshaping: dict[int, Stage] = {}

    def seal(self, gate: Stage) -> None:
        """Let no later stage have the gate's leaves."""
        self._sealed.update({i: gate for i in gate.chosen if i not in self._sealed})

    def check(self, stage: Stage) -> None:
        """Raise if a stage may not come next. Otherwise note it."""
        role = stage.role
        self._check_examples(stage)
        self._check_incoming(stage)
        self._check_final(stage)
        self._check_against_rates(stage)
        reshapes = stage.fills_missing or role in ("clip", "penalty", "rate")
        for record, applies in (
            (self.rates, role == "rate"),
            (self._first, not stage.hidden),
            (self._noising, stage.private),
            (self._finishing, role in AFTER_RATE),
            (self._averaging, stage.rule.evaluates),
            (self._mastering, stage.keeps_master),
            (self._constraining, role == "constraint"),
            (self._reshaping, reshapes and not stage.idle),
        ):
            if applies:
                record.update({i: stage for i in stage.chosen if i not in record})

    def check_noise(self, trained: list[int]) -> None:
        """Once the chain is whole: raise unless a private stage has all of these leaves."""
        if not self._noising:
            return
        stage = next(iter(self._noising.values()))
        for i in trained:
            if self._noising.get(i) is not stage:
                raise ValueError(
                    f"{self._paths[i]!r} is trained outside {stage.name}, whose clip and noise "
                    "must cover each example's whole gradient; put that stage before the mask or "
                    "partition, or freeze the leaf, or give it an optimizer of its own"
                )

    def _check_examples(self, stage: Stage) -> None:
        """Whether per-example gradients reach their stage, and get their noise once a step."""
        if stage.per_example and (met := _first_shared(stage, self._first)):
            earlier = met.stage
            way_out = f"it goes before {earlier.name}"
            if earlier.accumulates:
                way_out = f"it must come first inside one {earlier.name}, outside any mask or gate"
            raise ValueError(f"{stage.name} takes per-example gradients, so {way_out}")
        if not (met := _first_shared(stage, self._noising)):
            return
        private = met.stage
        stage.barred = {k: private.name for k, at in stage.taps.items() if at <= private.index}
        if stage.accumulates:
            raise ValueError(
                f"{stage.name} comes after {private.name}, which would add its noise to every "
                f"micro-batch; put one {stage.name} around the whole chain, that stage included"
            )

    def _check_incoming(self, stage: Stage) -> None:
        """Whether what comes in is what the stage takes."""
        if stage.role == "replace" and (met := _first_shared(stage, self._reshaping)):
            earlier = met.stage
            raise ValueError(
                f"{earlier.name} comes before {stage.name}, which replaces the gradient, so its "
                f"work would be lost; move it inside {stage.name}'s optimizer"
            )
        if stage.role == "fallback":
            gate = stage.taps.get("grad")
            self._sealed = {i: one for i, one in self._sealed.items() if one.index != gate}
        if stage.watches or stage.role == "neutral":
            return
        if met := _first_shared(stage, self._mastering):
            i, earlier = met
            raise ValueError(
                f"{stage.name} comes after {earlier.name} for {self._paths[i]!r}, so it would get "
                f"steps that have been rounded; put {earlier.name} last, once, and outside wrappers"
            )
        # An update of zero leaves a master as it is.
        if not stage.keeps_master and (met := _first_shared(stage, self._sealed)):
            i, earlier = met
            raise ValueError(
                f"{stage.name} comes after {earlier.name} for {self._paths[i]!r}, so it would step "
                f"on the zeros that {earlier.name} emits when idle; move it inside {earlier.name}"
            )

    def _check_final(self, stage: Stage) -> None:
        if stage.role in _KEEPS_STEP or stage.idle or stage.watches:
            return
        met = _first_shared(stage, self._averaging)
        if met is None and stage.role not in (*AFTER_RATE, "rate", "penalty"):
            met = _first_shared(stage, self._constraining)
        if met:
            i, earlier = met
            raise ValueError(
                f"{stage.name} would change the step of {self._paths[i]!r} after {earlier.name} "
                f"has taken it as final; move it before {earlier.name}, or inside it"
            )

    def _check_against_rates(self, stage: Stage) -> None:
        role = stage.role
        if role in ("rate", "penalty") and (met := _first_shared(stage, self.rates)):
            i, rate = met
            if role == "rate":
                raise ValueError(
                    f"{self._paths[i]!r} has two learning rates, from {rate.name} and "
                    f"{stage.name}, and their signs would cancel; keep one. Presets include theirs"
                )
            raise ValueError(
                f"{stage.name} comes after {rate.name} for {self._paths[i]!r}, so it would push "
                "the wrong way; move it before the learning rate (for decay that the rate does "
                "not scale, pass after_lr=True)"
            )
        if role == "rate" and (met := _first_shared(stage, self._finishing)):
            i, earlier = met
            raise ValueError(
                f"{earlier.name} works on finished updates, but {stage.name} comes after it for "
                f"{self._paths[i]!r}; move it after the learning rate"
            )
        if "rate" in stage.needs and (unrated := [i for i in stage.members if i not in self.rates]):
            raise ValueError(
                f"{stage.name} needs the learning rate of {self._paths[unrated[0]]!r}; move it "
                "after the stage that has it"
            )


def _first_shared(stage: Stage, earlier: dict[int, Stage]) -> _Shared | None:
    """The first of a stage's leaves that has an entry in `earlier`, with that entry."""
    shared = [i for i in stage.chosen if i in earlier] if earlier else []
    return _Shared(shared[0], earlier[shared[0]]) if shared else None


def refuse_double_counting(stages: Sequence[Stage], params: Sequence[Tensor]) -> None:
    """Raise if a stage adds up over ranks that are known to have the same leaves."""
    if torch.compiler.is_compiling():  # Work across ranks is refused there anyway.
        return
    for stage in [stage for stage in stages if stage.peers is not None]:
        for other in stages:
            if other.replicas is not None and overlap(stage.peers, other.replicas):
                raise ValueError(
                    f"{stage.name} and {other.name} have the same ranks as process_group, but for "
                    "the first those must have different leaves, and for the second the same. "
                    f"Under DDP leave it out of {stage.name}; under ZeroRedundancyOptimizer or "
                    f"pipeline parallelism, out of {other.name}"
                )
        spanned = {dim.group for i in stage.members for dim in mesh_dims_of(params[i])}
        if any(overlap(stage.peers, group) for group in spanned):
            raise ValueError(
                f"{stage.name} has a process_group that its DTensor leaves are spread over, so "
                "each would count several times; leave it out, as DTensors count whole anyway"
            )
