"""Times the CPU's step of an offloaded run beside DeepSpeed's: python -m benchmarks.offload

DeepSpeed compiles its optimizer at the first run, which needs a C++ compiler and a minute.

It steps `mid` and `gpt2`, both as leaves, which FSDP2 gives, and as one flat buffer, which ZeRO
gives. The ranges in docs/performance.md are over those four cases.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from tabulate import tabulate
from torch import Tensor

import gradtx as gtx
from benchmarks.contenders import DECAY, LR, MAX_NORM, Contender, Tree, as_parameters, through_grad
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree


def theirs(start: Tree, clips: bool) -> Contender:
    params = as_parameters(start)
    opt = DeepSpeedCPUAdam(list(params.values()), LR, weight_decay=DECAY)

    def step() -> None:
        if clips:
            torch.nn.utils.clip_grad_norm_(params.values(), MAX_NORM, foreach=True)
        opt.step()

    return through_grad(params, step)


def ours(start: Tree, clips: bool) -> Contender:
    params, tx = as_parameters(start), gtx.adamw(LR, weight_decay=DECAY)
    if clips:
        tx = gtx.chain(gtx.clip_by_global_norm(MAX_NORM), tx)
    return through_grad(params, gtx.Optimizer(params.items(), tx).step)


def compare(shapes: list[tuple[int, ...]], clips: bool, rounds: int) -> list[Any]:
    """Both times, their ratio, and the largest difference between the weights afterwards."""
    start, grads = random_tree(shapes, "cpu", 0, 0.02), random_tree(shapes, "cpu", 1, 0.01)
    contenders = {"DeepSpeed": theirs(start, clips), "gradtx": ours(start, clips)}
    given: dict[str, Tensor] = {path: grad.clone() for path, grad in grads.items()}

    def loading(contender: Contender) -> Callable[[], Callable[[], Any]]:
        # torch's clip overwrites the gradients, so each step gets them afresh.
        return lambda: contender.load({path: given[path].copy_(g) for path, g in grads.items()})

    times = race({name: loading(contender) for name, contender in contenders.items()}, rounds)
    first, second = [contender.params() for contender in contenders.values()]
    difference = max((first[path] - second[path]).abs().max().item() for path in start)
    ratio = times["gradtx"].median / times["DeepSpeed"].median
    return [times["DeepSpeed"], times["gradtx"], f"{ratio:.2f}", f"{difference:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", default=["mid", "gpt2"], choices=["mid", "gpt2"])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    rows = []
    for name in args.trees:
        # FSDP2 hands the optimizer a shard of each leaf, and ZeRO one flat buffer.
        layouts = {"leaves": TREES[name], "flat": [(sum(map(math.prod, TREES[name])),)]}
        for layout, shapes in layouts.items():
            for recipe, clips in (("AdamW", False), ("clip, AdamW", True)):
                rows.append([name, layout, recipe, *compare(shapes, clips, args.rounds)])
    headers = ["tree", "layout", "step", "DeepSpeed, ms", "gradtx, ms", "ratio", "difference"]
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
