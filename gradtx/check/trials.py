"""The chains that the check runs, and what it does with each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gradtx as gtx
from gradtx.demo.recipe import make_chain
from gradtx.program.choice import Fused

Shapes = Mapping[str, tuple[int, ...]]
STEPS = 4
#: Odd sizes, one of them over several chunks. The names are those of the demo's towers.
ODD: Shapes = {
    **{"visual.weight": (191, 101), "visual.bias": (191,), "fusion_model.weight": (7, 3, 5)},
    **{"text.scale": (), "text.weight": (33, 65)},
}


class Trial(NamedTuple):
    name: str
    tx: gtx.Transform
    #: The largest error allowed, as a share of how far the parameters move.
    tolerance: float = 1e-4


def trials() -> list[Trial]:
    adamw = gtx.adamw(gtx.cosine_decay_schedule(0.1, 100))
    gated = gtx.accumulate(gtx.skip_nonfinite(gtx.lamb(0.1)), 2)
    return [
        Trial("adamw", adamw),
        Trial("five stages", make_chain()),
        Trial("accumulate, skip, lamb", gated),
        # A difference in the last bit can tip a stochastic rounding the other way.
        Trial("adamw, bfloat16 state", gtx.store_state(adamw, torch.bfloat16), 1e-3),
        Trial("adamw, int8 state", gtx.store_state(adamw, "int8"), 1e-2),
    ]


def transformer(width: int, layers: int) -> Shapes:
    """The leaves of a transformer's blocks."""
    outputs = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    towers = "visual", "fusion_model", "text"
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(layers):
        for name, (rows, columns) in outputs.items():
            path = f"{towers[layer % 3]}.{layer}.{name}"
            shapes[f"{path}.weight"] = rows * width, columns * width
            shapes[f"{path}.bias"] = (rows * width,)
    return shapes


def random_tree(shapes: Shapes, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {path: torch.randn(shape, generator=generator) for path, shape in shapes.items()}


def _parameters(tree: Mapping[str, Tensor], device: torch.device) -> dict[str, nn.Parameter]:
    return {path: nn.Parameter(leaf.to(device, copy=True)) for path, leaf in tree.items()}


def error_of(tx: gtx.Transform, fused: Fused, device: torch.device) -> float:
    """How far an optimizer on a device ends from a direct run on the CPU, over the way moved."""
    expected = start = random_tree(ODD, 0)
    state, params = tx.init(start), _parameters(start, device)
    opt = gtx.Optimizer(params.items(), tx, fused=fused)
    for step in range(1, STEPS + 1):
        grads = random_tree(ODD, step)
        with gtx.interpreting():
            updates, state = tx.update(grads, state, expected)
        expected = gtx.apply_updates(expected, updates)
        for path, param in params.items():
            param.grad = grads[path].to(device)
        opt.step()
    errors = [
        (params[path].detach().cpu() - end).norm() / (end - start[path]).norm()
        for path, end in expected.items()
    ]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def stepper(
    make: Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer],
    tree: Mapping[str, Tensor],
    device: torch.device,
) -> Callable[[], object]:
    """The `step` of an optimizer on a copy of a tree, whose leaves are also the gradients."""
    params = _parameters(tree, device)
    for path, param in params.items():
        param.grad = tree[path].to(device)
    return make(params).step
