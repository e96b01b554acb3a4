"""How costs grow with leaves and groups, and the first fused step: python -m benchmarks.scaling"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate

import gradtx as gtx
from benchmarks import contenders
from benchmarks.timing import race, timed
from benchmarks.trees import TREES, random_tree

Entry = Callable[[], Callable[[], Any]]


def small_leaves(count: int) -> contenders.Tree:
    return random_tree((TREES["many"] * 10)[:count], "cpu", seed=0, scale=0.02)


def scheduled(per_parameter: bool, fused: bool) -> Entry:
    params = list(contenders.as_parameters(small_leaves(1000)).values())
    groups = [{"params": [p], "lr": 1e-3 / n} for n, p in enumerate(params, 1)]
    opt = gtx.Optimizer(groups if per_parameter else params, gtx.adamw(), fused=fused)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)

    def prepare() -> Callable[[], Any]:
        for param in params:
            param.grad = torch.ones_like(param)
        if opt.state:
            scheduler.step()
        return opt.step

    return prepare


def from_scratch(count: int, steps: int) -> Entry:
    start = small_leaves(count)

    def run() -> None:
        step = contenders.gradtx_inplace("five", start, fused=False).load(start)
        for _ in range(steps):
            step()

    return lambda: run


def steady(count: int) -> Entry:
    start = small_leaves(count)
    contender = contenders.gradtx_adapter("five", start, fused=True)
    return lambda: contender.load({path: leaf.clone() for path, leaf in start.items()})


def first_step(count: int, cache: str) -> float:
    """In a new process, whose kernel cache is this folder."""
    command = [sys.executable, "-m", "benchmarks.scaling", str(count)]
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    return float(subprocess.check_output(command, env=env))


def main() -> None:
    pairs = {
        "1,000 groups over one, fused": (scheduled(True, True), scheduled(False, True)),
        "1,000 groups over one, unfused": (scheduled(True, False), scheduled(False, False)),
        "10,000 leaves over 1,000: a step": (steady(10_000), steady(1000)),
        "10,000 leaves over 1,000: init and 3 steps": (
            from_scratch(10_000, 3),
            from_scratch(1000, 3),
        ),
    }
    rows = []
    for name, (a, b) in pairs.items():
        more, fewer = race({"a": a, "b": b}, 5 if "init" in name else 25).values()
        rows.append([name, str(more), str(fewer), f"{more.median / fewer.median:.2f}"])
    print(tabulate(rows, ["", "ms (quartiles)", "baseline, ms", "ratio"]), end="\n\n", flush=True)
    times = []
    for count in (10, 1000):
        with tempfile.TemporaryDirectory() as cache:
            times.append([count, first_step(count, cache), first_step(count, cache)])
    print(tabulate(times, ["leaves", "first fused step, cold, s", "warm, s"], floatfmt=".1f"))


if __name__ == "__main__":
    if sys.argv[1:]:
        leaves = small_leaves(int(sys.argv[1]))
        print(timed(contenders.gradtx_inplace("five", leaves, fused=True).load(leaves), "cpu"))
    else:
        main()
