"""Times every preset, and some chains, over torch's fused AdamW: python -m benchmarks.rules

A preset is slower than its bytes suggest if it takes further passes for a statistic, as `adafactor`
takes two, or is bound by arithmetic, as noise is. `dpsgd` makes its ChaCha20 noise by torch's
integer operations. Presets that multiply matrices or search a line are left out, and Sophia's
estimate costs nothing here.

A user's Adam with `atan2` has the ratio 1.4, and AdamW after a user's `g - g.mean(1, keepdim=True)`
has 1.5.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import optree
import torch
from tabulate import tabulate
from torch import Tensor

import gradtx as gtx
from benchmarks import contenders as c
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree
from gradtx.presets.preset import PRESETS

#: They multiply matrices or search a line, and have benchmarks of their own or none.
COSTLY = "muon", "normuon", "galore", "shampoo", "soap", "lbfgs"
#: For `dpsgd`, whose gradients have an axis of examples.
EXAMPLES = 1
ARGUMENTS: dict[str, dict[str, Any]] = {
    "dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 1.0},
    # An estimate of the curvature is the model's cost, not the step's.
    "sophia": {"hessian_diagonal_fn": lambda grads, params: grads},
}
TORCHS = {name.lower(): cls for name, cls in vars(torch.optim).items() if isinstance(cls, type)}


class Atan2Adam(gtx.Rule):
    """As a user would write it."""

    counts = True

    def slots(self, param: Tensor) -> dict[str, float]:
        return {"m": 0.0, "v": 0.0}

    def apply(self, g: Tensor, x: gtx.View) -> tuple[Tensor, dict[str, Tensor]]:
        m, v = x.m.lerp(g, 0.1), x.v.lerp(g * g, 0.001)
        root = (v / (1 - 0.999**x.count)).sqrt()
        return torch.atan2(m / (1 - 0.9**x.count), root), {"m": m, "v": v}


class CentreRows(gtx.Rule):
    """Likewise, without `measure`."""

    def covers(self, path: str, param: Tensor) -> bool:
        return param.ndim > 1

    def apply(self, g: Tensor, x: gtx.View) -> tuple[Tensor, dict[str, Tensor]]:
        return g - g.mean(1, keepdim=True), {}


class Row(NamedTuple):
    tx: gtx.Transform
    #: None stands for the one that is asked for.
    tree: str | None = None


def chains() -> dict[str, Row]:
    adamw = gtx.adamw(c.LR)
    return {
        "adaptive_grad_clip, adamw": Row(gtx.chain(gtx.adaptive_grad_clip(0.01), adamw)),
        "centralize, adamw": Row(gtx.chain(gtx.centralize(), adamw)),
        "a user's mean(1), adamw": Row(gtx.chain(CentreRows(), adamw)),
        "a user's Adam with atan2": Row(gtx.chain(Atan2Adam(), gtx.scale_by_lr(c.LR))),
        "add_noise, adamw": Row(gtx.chain(gtx.add_noise(0.01, 0.55), adamw)),
        "bfloat16 state": Row(gtx.store_state(adamw, torch.bfloat16), "convolutions"),
        "int8 state": Row(gtx.store_state(adamw, "int8"), "convolutions"),
    }


def presets() -> dict[str, Row]:
    rows = {}
    for name, make in PRESETS.items():
        arguments, rate = ARGUMENTS.get(name, {}), signature(make).parameters.get("lr")
        if rate is not None and rate.default is rate.empty:
            arguments = {"lr": c.LR, **arguments}
        if name not in COSTLY:
            rows[name] = Row(make(**arguments))
    return rows


def _inputs(name: str) -> dict[str, Any]:
    return {"loss": 1.0} if name in ("momo", "momo_adam", "polyak_sgd") else {}


def ours(name: str, tx: gtx.Transform, start: c.Tree) -> tuple[c.Contender, float]:
    """Also the fewest bytes that it can move for an element: all read once, and written once."""
    params = {path: leaf.clone() for path, leaf in start.items()}
    state, step, inputs = tx.init(params), gtx.inplace_step(tx), _inputs(name)
    held = sum([t.nbytes for t in optree.tree_leaves(state)])
    moved = 12 + 2 * held / sum([leaf.numel() for leaf in start.values()])

    def load(grads: c.Tree) -> Callable[[], Any]:
        if name == "dpsgd":
            grads = {path: grad.expand(EXAMPLES, *grad.shape) for path, grad in grads.items()}
        return lambda: step(grads, state, params, **inputs)

    return c.Contender(load, lambda: params), moved


def torchs(name: str, start: c.Tree) -> dict[str, c.Contender]:
    """The same optimizer in torch.optim, in each of its forms."""
    found = {}
    for form in ("default", "foreach", "fused") if name in TORCHS else ():
        if form == "default" or form in signature(TORCHS[name]).parameters:
            params = c.as_parameters(start)
            options = {} if form == "default" else {form: True}
            found[form] = c.through_grad(params, TORCHS[name](params.values(), **options).step)
    return found


def compare(name: str, row: Row, args: argparse.Namespace) -> dict[str, Any]:
    tree = row.tree or args.tree
    start = random_tree(TREES[tree], args.device, seed=0, scale=0.02)
    grads = random_tree(TREES[tree], args.device, seed=1, scale=0.01)
    own, moved = ours(name, row.tx, start)
    peers = torchs(name, start)
    field = {"gradtx": own, "adamw": c.torch_optim("adamw", start, fused=True), **peers}

    def fresh(contender: c.Contender) -> Callable[[], Any]:
        return contender.load({path: grad.clone() for path, grad in grads.items()})

    timings = race({k: partial(fresh, v) for k, v in field.items()}, args.rounds, args.device)
    median = timings["gradtx"].median
    fastest = min([timings[form].median for form in peers], default=None)
    return {
        **{"chain": name, "tree": tree, "ms (quartiles)": str(timings["gradtx"])},
        "bytes an element": round(moved),
        "over fused AdamW": round(median / timings["adamw"].median, 2),
        "over torch's fastest": fastest and round(median / fastest, 2),
    }


def main() -> None:
    rows = chains() | presets()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", choices=TREES, default="mid")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows with one of these words")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    chosen = [name for name in rows if any([word in name for word in args.only])]
    print(tabulate([compare(name, rows[name], args) for name in chosen], "keys"))


if __name__ == "__main__":
    main()
