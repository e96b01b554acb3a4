"""Times a step on an embedding's sparse gradient, beside torch's: python -m benchmarks.sparse

The embedding is 2 million by 32, and a step has 4,096 random rows. torch's `SGD` is one call of
about 0.5 ms there, so that ratio varies most.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import gradtx as gtx
from benchmarks.timing import race

WIDTH, LR = 32, 1e-2
PEERS = {
    "sparse_adam": torch.optim.SparseAdam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


def compare(recipe: str, args: argparse.Namespace) -> dict[str, Any]:
    start = torch.randn(args.rows, WIDTH, device=args.device).mul_(0.02)
    embedding = partial(nn.Embedding.from_pretrained, freeze=False, sparse=True)
    tables = {name: embedding(start.clone()) for name in ("gradtx", "torch")}
    opts = {
        "gradtx": gtx.Optimizer(tables["gradtx"], getattr(gtx, recipe)(LR)),
        "torch": PEERS[recipe](tables["torch"].parameters(), LR),
    }
    generators = {name: torch.Generator().manual_seed(0) for name in opts}

    def fresh(name: str) -> Callable[[], Any]:
        """Looks up new rows. The gradient is uncoalesced, and may hold a row twice."""
        rows = torch.randint(args.rows, (args.lookups,), generator=generators[name])
        upstream = torch.randn(args.lookups, WIDTH, generator=generators[name])
        opts[name].zero_grad()
        tables[name](rows.to(args.device)).backward(upstream.to(args.device))
        return opts[name].step

    timings = race({name: partial(fresh, name) for name in opts}, args.rounds, args.device)
    ours, theirs = tables["gradtx"].weight.detach(), tables["torch"].weight.detach()
    gap = (torch.dist(ours, theirs) / torch.dist(start, theirs)).item()
    assert gap < 1e-4, f"{recipe}'s update is off by {gap:.2g}"
    return {
        "recipe": recipe,
        **{f"{name}, ms (quartiles)": str(timing) for name, timing in timings.items()},
        "ratio": round(timings["gradtx"].median / timings["torch"].median, 2),
        "gradtx's first step, s": round(timings["gradtx"].first, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rows", type=int, default=2_000_000, help="rows in the table")
    parser.add_argument("--lookups", type=int, default=4096, help="rows in a gradient")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=200, help="timed steps for each contender")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(tabulate([compare(recipe, args) for recipe in args.recipes], "keys"))


if __name__ == "__main__":
    main()
