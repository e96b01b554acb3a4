"""Times steps at which something has changed, and tracing: python -m benchmarks.changes

If one parameter of `many` gets new storage before each step, the ratio to torch's fused AdamW is
0.95. With a random half of the gradients missing, gradtx still checks every leaf's memory, while
torch skips those leaves; the pure `update` then takes 0.88 of one with all gradients. Tracing a
rule costs the same for any number of leaves. `torch.compile` runs with `aot_eager`.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import gradtx as gtx
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree

Prepare = Callable[[], Callable[[], Any]]
Tree = dict[str, Tensor]


def leaves(seed: int, count: int = 1000) -> Tree:
    return random_tree(TREES["many"][:count], "cpu", seed, scale=0.02)


def stepping(make: Callable[..., torch.optim.Optimizer], moves: bool, share: float) -> Prepare:
    """A step at which this `share` of the leaves have gradients, and one leaf perhaps `moves`."""
    params, draw = [nn.Parameter(leaf) for leaf in leaves(0).values()], random.Random(0)
    opt, grads = make(params), list(leaves(1).values())
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    opt.step()

    def prepare() -> Callable[[], Any]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone() if draw.random() < share else None
        if moves:
            param = draw.choice(params)
            param.data = param.data.clone()
        return opt.step

    return prepare


def beside_torch(moves: bool, share: float) -> tuple[Prepare, Prepare]:
    ours, theirs = partial(gtx.Optimizer, tx=gtx.adamw()), partial(torch.optim.AdamW, fused=True)
    return stepping(ours, moves, share), stepping(theirs, moves, share)


def updating(share: float) -> Prepare:
    tx, params, grads, draw = gtx.adamw(), leaves(0), leaves(1), random.Random(0)
    state = tx.init(params)

    def prepare() -> Callable[[], Any]:
        given = {path: g if draw.random() < share else None for path, g in grads.items()}
        return partial(tx.update, given, state, params)

    return prepare


def training(in_backward: bool) -> Prepare:
    model = nn.Sequential(*[nn.Linear(16, 16) for _ in range(500)])
    opt, inputs = gtx.Optimizer(model, gtx.adamw(), in_backward=in_backward), torch.ones(4, 16)

    def step() -> None:
        model(inputs).square().mean().backward()
        opt.step()
        opt.zero_grad()

    return lambda: step


class OwnAdam(gtx.Rule):
    betas: tuple[gtx.Hyper, gtx.Hyper] = gtx.hyper((0.9, 0.999), "[0, 1)", size=2)
    eps: gtx.Hyper = gtx.hyper(1e-8)

    counts = True

    def slots(self, param: Tensor) -> dict[str, float]:
        return {"m": 0.0, "v": 0.0}

    def apply(self, g: Tensor, x: gtx.View) -> tuple[Tensor, Tree]:
        b1, b2 = x.betas
        m, v = x.m.lerp(g, 1 - b1), x.v.lerp(g * g, 1 - b2)
        direction = (m / (1 - b1**x.count)) / ((v / (1 - b2**x.count)).sqrt() + x.eps)
        return direction, {"m": m, "v": v}


class DeclaredAdam(OwnAdam):
    trace_once = True


def with_rule(rule: gtx.Rule) -> Prepare:
    tx = gtx.chain(rule, gtx.scale_by_lr(1e-3))
    return stepping(partial(gtx.Optimizer, tx=tx), False, 1)


def adam_by_hand(grads: Tree, state: dict[str, Any], params: Tree) -> tuple[Tree, dict[str, Any]]:
    count, updates, ms, vs = state["count"] + 1, {}, {}, {}
    for path, g in grads.items():
        m = ms[path] = 0.9 * state["m"][path] + 0.1 * g
        v = vs[path] = 0.999 * state["v"][path] + 0.001 * g * g
        updates[path] = -1e-3 * (m / (1 - 0.9**count)) / ((v / (1 - 0.999**count)).sqrt() + 1e-8)
    return updates, {"count": count, "m": ms, "v": vs}


def tracing(update: Callable[..., Any], state: Any) -> Prepare:
    def prepare() -> Callable[[], Any]:
        torch.compiler.reset()
        compiled = torch.compile(lambda *args: update(*args), backend="aot_eager", fullgraph=True)
        return partial(compiled, leaves(1, 16), state, leaves(0, 16))

    return prepare


def traces() -> tuple[Prepare, Prepare]:
    tx, params = gtx.adam(1e-3), leaves(0, 16)
    m, v = ({path: torch.zeros_like(p) for path, p in params.items()} for _ in range(2))
    by_hand = tracing(adam_by_hand, {"count": torch.zeros(()), "m": m, "v": v})
    return tracing(tx.update, tx.init(params)), by_hand


#: For each row: what is timed, its baseline, and the rounds.
ROWS: dict[str, tuple[str, Callable[[], tuple[Prepare, Prepare]], int]] = {
    "moved": ("torch fused", partial(beside_torch, True, 1), 60),
    "missing": ("torch fused", partial(beside_torch, False, 0.5), 60),
    "missing, pure": ("all gradients", lambda: (updating(0.5), updating(1)), 60),
    "in backward": ("an ordinary step", lambda: (training(True), training(False)), 20),
    "own rule": ("trace_once", lambda: (with_rule(OwnAdam()), with_rule(DeclaredAdam())), 200),
    "compile": ("Adam by hand", traces, 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    table = []
    for name in parser.parse_args().rows:
        baseline, make, rounds = ROWS[name]
        ours, theirs = race(dict(zip(("ours", "theirs"), make(), strict=True)), rounds).values()
        table.append(
            [name, str(ours), baseline, str(theirs), round(ours.median / theirs.median, 2)]
        )
    print(tabulate(table, ["", "ms (quartiles)", "over", "ms (quartiles)", "ratio"]))


if __name__ == "__main__":
    main()
