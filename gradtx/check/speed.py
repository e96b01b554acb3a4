"""The time of a step, beside that of torch's fused AdamW."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
from torch import nn

import gradtx as gtx
from gradtx.check.measure import timed
from gradtx.check.running import Tree, random_tree
from gradtx.program.choice import Fused

ROUNDS = 10
#: The trials whose chains are timed.
TIMED = ("adamw", "five stages", "bfloat16 state", "int8 state")


def transformer(width: int, layers: int) -> Tree:
    """The leaves of a transformer's blocks."""
    outputs = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    towers = "visual", "fusion_model", "text"
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(layers):
        for name, (rows, columns) in outputs.items():
            path = f"{towers[layer % 3]}.{layer}.{name}"
            shapes[f"{path}.weight"] = rows * width, columns * width
            shapes[f"{path}.bias"] = (rows * width,)
    return random_tree(shapes, 0)


def _parameters(tree: Tree, device: torch.device) -> dict[str, nn.Parameter]:
    """A copy of a tree, whose leaves are also the gradients."""
    params = {path: nn.Parameter(leaf.to(device, copy=True)) for path, leaf in tree.items()}
    for path, param in params.items():
        param.grad = tree[path].to(device)
    return params


def race(tx: gtx.Transform, fused: Fused, tree: Tree, device: torch.device) -> str:
    """Our median time, and its ratio to torch's. They take turns, after two rounds to warm up."""
    steps: list[Callable[[], object]] = [
        gtx.Optimizer(_parameters(tree, device).items(), tx, fused=fused).step,
        torch.optim.AdamW(_parameters(tree, device).values(), fused=True).step,
    ]
    times = [[timed(step, device) for step in steps] for _ in range(2 + ROUNDS)][2:]
    own, other = (statistics.median(column) for column in zip(*times, strict=True))
    return f"{own * 1e3:.3g} ms / {other * 1e3:.3g} ms = {own / other:.2f}"
