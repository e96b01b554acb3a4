"""Sweeps the rate of each optimizer on examples/pretrain_gpt.py: python -m benchmarks.pretraining

Other flags, such as --steps, go to the example. Runs that --out already has are reported and not
repeated, so --rates can add to a sweep.

In the sweep of docs/matrices.md, the others reach AdamW's final loss in about 270 steps. Averaged
over the four rates, a run of Muon or NorMuon takes 1.2 to 1.3 times as long as AdamW's, and one of
SOAP 1.7 times.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from tabulate import tabulate

ROOT = Path(__file__).parents[1]
NAMES = {"adamw": "AdamW", "muon": "Muon", "normuon": "NorMuon", "soap": "SOAP"}
Log = list[dict[str, float]]


def finished(out: Path, optimizer: str) -> dict[float, Log]:
    """The logs of the optimizer's whole runs, by rising rate."""
    logs = {}
    for path in out.glob(f"{optimizer}-*/run.json"):
        run = json.loads(path.read_text())
        if run["step"] == run["flags"]["steps"]:
            lines = path.with_name("log.jsonl").read_text().splitlines()
            logs[run["flags"]["lr"]] = [json.loads(line) for line in lines]
    return dict(sorted(logs.items()))


def best_rate(logs: dict[float, Log]) -> float:
    losses = {rate: log[-1]["validation_loss"] for rate, log in logs.items()}
    return min(losses, key=lambda rate: math.inf if math.isnan(losses[rate]) else losses[rate])


def report(sweeps: dict[str, dict[float, Log]]) -> None:
    rows = []
    for name, logs in sweeps.items():
        best = best_rate(logs)
        verdict = "best" if min(logs) < best < max(logs) else "best, at the edge: add --rates"
        for rate, (*_, end) in logs.items():
            rows.append(
                [name, rate, end["validation_loss"], end["seconds"], verdict * (rate == best)]
            )
    headers = ["optimizer", "rate", "validation loss", "training, s", ""]
    print(tabulate(rows, headers, floatfmt=("", "g", ".3f", ".1f")))


def draw(sweeps: dict[str, dict[float, Log]], target: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
    titles = {"step": "steps", "seconds": "training time, s"}
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        for name, logs in sweeps.items():
            rate = best_rate(logs)
            points = [(row[key], row["validation_loss"]) for row in logs[rate]]
            axis.plot(*zip(*points, strict=True), marker=".", label=f"{name}, rate {rate:g}")
        axis.set_xlabel(title)
    axes[0].set_ylabel("validation loss, nats a byte")
    axes[1].legend()
    figure.savefig(target, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2, 3e-2])
    parser.add_argument("--out", type=Path, default=ROOT / "build/pretraining")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/pretraining.png")
    args, flags = parser.parse_known_args()

    record = args.out / "flags.json"
    if any(args.out.glob("*/run.json")) and (used := json.loads(record.read_text())) != flags:
        parser.error(f"the runs in {args.out} had the flags {used}; use those, or another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(flags))

    # Rate by rate, so that a machine's drift reaches all optimizers alike.
    for rate in args.rates:
        for optimizer in args.optimizers:
            if rate not in finished(args.out, optimizer):
                command = [sys.executable, ROOT / "examples/pretrain_gpt.py", *flags]
                command += ["--optimizer", optimizer, "--lr", str(rate)]
                subprocess.run([*command, "--out", args.out / f"{optimizer}-{rate}"], check=True)
    sweeps = {name: logs for key, name in NAMES.items() if (logs := finished(args.out, key))}
    report(sweeps)
    draw(sweeps, args.chart)


if __name__ == "__main__":
    main()
