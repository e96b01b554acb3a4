"""How costs grow with a model, and what the first step takes: python -m benchmarks.scaling

A step with 1,000 groups under a scheduler takes 1.15 times as long as with one group. A step on
10,000 leaves takes 10 times as long as on 1,000. With ten times the groups (10,000), labels (1,000)
and branches (1,000), building and `init` take 12, 9 and 13 times as long, and loading 12, 9 and 9
times. Those six figures vary by half from run to run.

On `gpt2` the first step is mostly the filling of new state, which takes torch as long.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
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


def with_gradients(tree: contenders.Tree) -> contenders.Tree:
    params = contenders.as_parameters(tree)
    for param in params.values():
        param.grad = torch.ones_like(param)
    return params


def scheduled(per_parameter: bool) -> Entry:
    params = list(with_gradients(small_leaves(1000)).values())
    groups = [{"params": [p], "lr": 1e-3 / n} for n, p in enumerate(params, 1)]
    opt = gtx.Optimizer(groups if per_parameter else params, gtx.adamw())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)

    def prepare() -> Callable[[], Any]:
        if opt.state:
            scheduler.step()
        return opt.step

    return prepare


def steady(count: int) -> Entry:
    start = small_leaves(count)
    contender = contenders.gradtx_adapter("five", start)
    return lambda: contender.load({path: leaf.clone() for path, leaf in start.items()})


def split_by(kind: str, params: contenders.Tree, rate: float) -> gtx.Optimizer:
    """An optimizer with a group, a label or a branch for each leaf."""
    if kind == "groups":
        return gtx.Optimizer([{"params": [item]} for item in params.items()], gtx.adamw(rate))
    labels = gtx.label({path: path for path in params})
    if kind == "labels":
        rates = gtx.scale_by_lr(dict.fromkeys(params, rate), labels)
        return gtx.Optimizer(params.items(), gtx.chain(gtx.scale_by_adam(), rates))
    return gtx.Optimizer(
        params.items(), gtx.partition(dict.fromkeys(params, gtx.adamw(rate)), labels)
    )


def split(kind: str, task: str, count: int) -> Entry:
    params = with_gradients(small_leaves(count))
    rates = iter(torch.linspace(1e-3, 2e-3, 99).tolist())  # So that no route is found in a cache.
    if task == "init":
        return lambda: lambda: split_by(kind, params, next(rates)).tx.init(params)
    opt = split_by(kind, params, 1e-3)
    opt.step()
    saved = opt.state_dict()
    return lambda: partial(split_by(kind, params, next(rates)).load_state_dict, saved)


def further(tree: str, make: Callable[[contenders.Tree], torch.optim.Optimizer]) -> Entry:
    params = with_gradients(random_tree(TREES[tree], "cpu", seed=0, scale=0.02))
    return lambda: lambda: make(params).step()


def first_step(recipe: str, tree: str) -> float:
    """In a new process, with no compiler on its path."""
    command = [sys.executable, "-m", "benchmarks.scaling", recipe, tree]
    return float(subprocess.check_output(command, env={**os.environ, "PATH": ""}))


def compared(name: str, a: Entry, b: Entry, rounds: int) -> list[str]:
    more, fewer = race({"a": a, "b": b}, rounds).values()
    return [name, str(more), str(fewer), f"{more.median / fewer.median:.2f}"]


def main() -> None:
    rows = [
        compared("a step: 1,000 groups over one", scheduled(True), scheduled(False), 25),
        compared("a step: 10,000 leaves over 1,000", steady(10_000), steady(1000), 15),
    ]
    for kind, count in (("groups", 10_000), ("labels", 1000), ("branches", 1000)):
        for task in ("init", "load"):
            name = f"{task}: {count:,} {kind} over {count // 10:,}"
            rows.append(compared(name, split(kind, task, count), split(kind, task, count // 10), 3))
    for tree in ("tiny", "many", "mid"):
        ours = further(tree, lambda params: gtx.Optimizer(params.items(), gtx.adamw()))
        theirs = further(tree, lambda params: torch.optim.AdamW(params.items()))
        rows.append(compared(f"build and step on {tree}: over torch's", ours, theirs, 15))
    print(tabulate(rows, ["", "ms (quartiles)", "baseline, ms", "ratio"]), end="\n\n", flush=True)
    times = [[t, *(first_step(r, t) for r in ("adamw", "five"))] for t in ("tiny", "many", "mid")]
    print(tabulate(times, ["first step, s", "adamw", "five"], floatfmt=".2f"))


if __name__ == "__main__":
    if sys.argv[1:]:
        leaves = random_tree(TREES[sys.argv[2]], "cpu", seed=0, scale=0.02)
        print(timed(contenders.gradtx_adapter(sys.argv[1], leaves).load(leaves), "cpu"))
    else:
        main()
