"""Run each of gradtx's back ends on a device, against direct evaluation on the CPU.

Then time them beside torch's fused AdamW. The exit status is 1 if any gives other results or fails.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable

import torch
from tabulate import tabulate

import gradtx as gtx
from gradtx.backends.triton.jit import is_interpreting
from gradtx.check.measure import add_device_flag, timed
from gradtx.check.trials import Trial, error_of, random_tree, stepper, transformer, trials
from gradtx.program.choice import Fused

ROUNDS = 10


def _back_ends(device: torch.device) -> dict[str, Fused]:
    found: dict[str, Fused] = {"llvm": None, "foreach": False}
    if device.type != "cpu":
        found = {"foreach": None}
    if importlib.util.find_spec("triton") is not None:
        if device.type == ("cpu" if is_interpreting() else "cuda"):
            found["triton"] = "triton"
    return found


def _race(
    ours: Callable[[], object], theirs: Callable[[], object], device: torch.device
) -> list[str]:
    """Our median time, and its ratio to theirs. They take turns, after two rounds to warm up."""
    times = [[timed(run, device) for run in (ours, theirs)] for _ in range(2 + ROUNDS)][2:]
    own, other = (statistics.median(column) for column in zip(*times, strict=True))
    return [f"{own * 1e3:.3g}", f"{own / other:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gradtx.check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_device_flag(parser)
    device = parser.parse_args().device
    tree = random_tree(transformer(256 if device.type == "cpu" else 768, 6), 0)
    size = sum(leaf.numel() for leaf in tree.values())
    print(f"gradtx {gtx.__version__}, torch {torch.__version__}, on {device}\n", flush=True)
    theirs = stepper(lambda params: torch.optim.AdamW(params.values(), fused=True), tree, device)

    def tried(trial: Trial, fused: Fused) -> list[str]:
        error = error_of(trial.tx, fused, device)
        row = ["ok" if error <= trial.tolerance else "MISMATCH", f"{error:.0e}"]
        if fused == "triton" and device.type == "cpu":  # The interpreter's speed says nothing.
            return row
        ours = stepper(lambda p: gtx.Optimizer(p.items(), trial.tx, fused=fused), tree, device)
        return row + _race(ours, theirs, device)

    rows, failures = [], []
    for trial in trials():
        for name, fused in _back_ends(device).items():
            try:
                rows.append([trial.name, name, *tried(trial, fused)])
            except (
                Exception
            ) as error:  # One back end's failure should not hide the others' results.
                rows.append([trial.name, name, "FAILED"])
                failures.append(f"{trial.name}, {name}: {error!r}")
    headers = ["chain", "back end", "result", "error", "ms a step", "over torch's fused AdamW"]
    print(
        tabulate(
            [row + ["-"] * (len(headers) - len(row)) for row in rows],
            headers,
            disable_numparse=True,
        )
    )
    print(
        "\nThe error is the distance from direct evaluation's, over the distance moved.\n"
        f"Times are medians, on {len(tree)} leaves with {size:,} float32 elements.",
        *failures,
        sep="\n",
    )
    if any(row[2] != "ok" for row in rows):
        sys.exit("\nSome back ends do not work here. Please report this table.")


if __name__ == "__main__":
    main()
