"""Times one optimizer step beside torch.optim: python -m benchmarks.step"""

from __future__ import annotations

import argparse
from functools import partial

import torch
from tabulate import tabulate

from benchmarks import contenders
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree

ENTRIES = {
    "torch default": contenders.torch_optim,
    "torch fused": partial(contenders.torch_optim, fused=True),
    "gradtx adapter": partial(contenders.gradtx_adapter, fused=False),
    "gradtx adapter fused": partial(contenders.gradtx_adapter, fused=True),
    "gradtx inplace": partial(contenders.gradtx_inplace, fused=False),
    "gradtx inplace fused": partial(contenders.gradtx_inplace, fused=True),
}


def distance(a: contenders.Tree, b: contenders.Tree) -> float:
    return sum(torch.dist(a[path], b[path]).item() ** 2 for path in a) ** 0.5


def compare(recipe: str, tree: str, device: str) -> list[list[str]]:
    start = random_tree(TREES[tree], device, seed=0, scale=0.02)
    grads = random_tree(TREES[tree], device, seed=1, scale=0.01)
    field = {name: make(recipe, start) for name, make in ENTRIES.items()}

    def fresh(name: str):
        return field[name].load({path: grad.clone() for path, grad in grads.items()})

    rounds = {"tiny": 500, "gpt2": 9}.get(tree, 40)
    timings = race({name: partial(fresh, name) for name in field}, rounds, device)
    rows, theirs = [], field["torch default"].params()
    for name, timing in timings.items():
        gap = distance(field[name].params(), theirs) / distance(start, theirs)
        assert gap < 1e-3, f"{name} does not compute torch's update: it is off by {gap:.2g}"
        baseline = timings["torch fused" if "fused" in name else "torch default"]
        rows.append([tree, recipe, name, str(timing), f"{timing.median / baseline.median:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for tree in args.trees:
        rows = [row for recipe in ("adamw", "five") for row in compare(recipe, tree, args.device)]
        print(tabulate(rows, ["tree", "recipe", "contender", "ms (quartiles)", "ratio"]), "\n")


if __name__ == "__main__":
    main()
