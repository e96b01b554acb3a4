"""Divides leaves into batches, which bound a step's memory and share their collectives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from gradtx.step.plan import Plan


def capacity(device: torch.device, costly: bool) -> int:
    """The elements of a batch, for each rank that shares in it.

    On the CPU, work that is not `costly`, as matrix products and collectives are, is quickest
    while it stays in the cache. Other devices gain by fewer launches.
    """
    if device.type != "cpu":
        return 1 << 24
    return 1 << 20 if costly else 1 << 18


class _BatchKind(NamedTuple):
    """Leaves of different kinds never share a batch. Every rank finds the same kinds."""

    ranks: int
    matrices: bool
    device: str


def _kind(plan: Plan, i: int) -> _BatchKind:
    form, stages = plan.forms[i], [on.stage for on in plan.stages.values() if i in on.places]
    replicas = [dist.get_world_size(s.replicas) for s in stages if s.replicas is not None]
    matrices = any([stage.matrix_rule is not None for stage in stages])
    return _BatchKind(max([form.ranks, *replicas]), matrices, form.device.type)


def _filled(runs: Sequence[Sequence[tuple[int, int]]], most: int, ranks: int) -> list[list[int]]:
    """Batches, from runs of alike leaves with their sizes. A run is cut only if it must be."""
    batches: list[list[int]] = []
    room = 0
    for run in runs:
        for n, (i, size) in enumerate(run):
            wanted = size if n else size * len(run)
            if not batches or (wanted > room and len(batches[-1]) % ranks == 0):
                batches.append([])
                room = most
            batches[-1].append(i)
            room -= size
    return batches


def batches_of(plan: Plan, leaves: Iterable[int]) -> list[list[int]]:
    """Leaves of one shape come together. A batch has a leaf for each rank, however large."""

    def form(i: int) -> tuple[tuple[int, ...], str]:
        return plan.forms[i].real_shape, str(plan.forms[i].dtype)

    kinds: dict[_BatchKind, list[int]] = {}
    for i in leaves:
        kinds.setdefault(_kind(plan, i), []).append(i)
    batches = []
    for kind, members in kinds.items():
        runs = [
            [(i, math.prod(shape)) for i in run]
            for (shape, _), run in itertools.groupby(sorted(members, key=form), form)
        ]
        most = capacity(plan.forms[members[0]].device, kind.matrices or kind.ranks > 1)
        batches += _filled(runs, most * kind.ranks, kind.ranks)
    return batches
