"""Train a small network on scikit-learn's digits with one five-stage gradtx chain.

The chain clips by group norm, adds a proximal term, runs Adam, decays the weight matrices and
applies a learning rate per tower. The same start and batches are trained four ways: with
torch.func, through the gradtx.Optimizer adapter, through the adapter with fused=False, and by hand
around torch.optim.AdamW. Nothing is downloaded.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import nn

import gradtx as gtx
from gradtx.check.measure import add_device_flag, timed
from gradtx.demo import recipe

WAYS: dict[str, Callable[[nn.Module], recipe.Trainer]] = {
    "gradtx, torch.func": recipe.functional,
    "gradtx, adapter": recipe.adapter,
    "gradtx, adapter, fused=False": partial(recipe.adapter, fused=False),
    "by hand, torch.optim.AdamW": recipe.by_hand,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gradtx.demo", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=20, help="passes over the data (default 20)")
    parser.add_argument("--seed", type=int, default=0, help="for weights and batches (default 0)")
    parser.add_argument("--no-fused", action="store_true", help="leave out the compiled kernels")
    add_device_flag(parser)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be 1 or more; got {args.epochs}")
    try:
        from sklearn.datasets import load_digits
        from tqdm import tqdm
    except ImportError as error:
        sys.exit(f"{error}. The demo needs gradtx's 'demo' extra: pip install scikit-learn tqdm")

    torch.manual_seed(args.seed)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    images, labels = images.to(args.device), labels.to(args.device)
    test, train = torch.randperm(len(images)).tensor_split([360])
    epochs = [train[torch.randperm(len(train))] for _ in range(args.epochs)]
    batches = [batch for epoch in epochs for batch in epoch.split(64)]
    start = recipe.make_model().to(args.device)
    tx, params = recipe.make_chain(), gtx.params_of(start)
    print(tx.describe(params), end="\n\n")
    print(tx.explain(params, fused=False if args.no_fused else None), end="\n\n", flush=True)

    rows = []
    for name, way in WAYS.items():
        if args.no_fused and way is recipe.adapter:
            continue
        model, times = copy.deepcopy(start), []
        trainer = way(model)
        for batch in tqdm(batches, f"{name:28}", unit="step"):
            times.append(timed(partial(trainer, images[batch], labels[batch]), args.device))
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
        rows.append([name, f"{accuracy:.1%}", f"{statistics.median(times) * 1e3:.2f}"])
    headers = ["way", "test accuracy", "ms a step"]
    print(
        "\n" + tabulate(rows, headers, disable_numparse=True, colalign=["left", "right", "right"])
    )
    print(f"\nTimes are medians of a whole step on {args.device}: forward, backward and update.")


if __name__ == "__main__":
    main()
