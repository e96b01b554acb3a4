"""Run each of gradtx's back ends on a device, against plain torch operations on the CPU.

Then time them beside torch's fused AdamW. The exit status is 1 if any gives other results or fails.

It compares parameters, state and metrics. A trial that this machine cannot make, such as one on two
GPUs, is shown as `not run`.
"""

from __future__ import annotations

import argparse
import sys
import textwrap
from collections.abc import Sequence

import torch

from gradtx.check.machine import BackEnd, back_ends, description
from gradtx.check.measure import add_device_flag
from gradtx.check.running import expected_of, obstacle
from gradtx.check.speed import TIMED, race, transformer
from gradtx.check.trials import Trial, trials
from gradtx.check.verdicts import Verdict, verdict_on

#: By the names of the trial and the back end.
Verdicts = dict[tuple[str, str], Verdict]


def _print_row(name: str, cells: Sequence[str], width: int) -> None:
    """At once, so that a crash of the process leaves the rows before it."""
    print(f"{name:24}{''.join([cell.ljust(width) for cell in cells])}".rstrip(), flush=True)


def _compare(ends: Sequence[BackEnd], device: torch.device) -> Verdicts:
    print("\nThe largest relative error in the parameters' moves, the state and the metrics:\n")
    _print_row("", [end.name for end in ends], 12)
    verdicts: Verdicts = {}
    for trial in trials():
        expected, cells = expected_of(trial), []
        for end in ends:
            if reason := end.obstacle or obstacle(trial, device):
                verdict = Verdict("not run", reason)
            else:
                verdict = verdict_on(trial, expected, end.fused, device)
            verdicts[trial.name, end.name] = verdict
            cells.append(" ".join(verdict) if verdict.word == "ok" else verdict.word)
        _print_row(trial.name, cells, 12)
    return verdicts


def _time(ends: Sequence[BackEnd], device: torch.device, verdicts: Verdicts) -> None:
    tree = transformer(256 if device.type == "cpu" else 768, 6)
    size = sum([leaf.numel() for leaf in tree.values()])
    # The interpreter's speed says nothing.
    ends = [e for e in ends if not e.obstacle and (e.name, device.type) != ("triton", "cpu")]

    def cell(trial: Trial, end: BackEnd) -> str:
        if verdicts[trial.name, end.name].word != "ok":
            return "not run"
        try:
            return race(trial.tx, end.fused, tree, device)
        except Exception as error:
            verdicts[trial.name, end.name] = Verdict("FAILED", f"when timed, {error!r}")
            return "FAILED"

    print(f"\nA step's time over torch's fused AdamW's, on {size:,} float32 elements:\n")
    _print_row("", [end.name for end in ends], 30)
    for trial in [trial for trial in trials() if trial.name in TIMED]:
        _print_row(trial.name, [cell(trial, end) for end in ends], 30)


def _conclude(ends: Sequence[BackEnd], device: torch.device, verdicts: Verdicts) -> None:
    print()
    skipped = {end.name: end.obstacle for end in ends}
    skipped |= {trial.name: obstacle(trial, device) for trial in trials()}
    for name, reason in skipped.items():
        if reason:
            print(f"{name}: not run, since {reason}")
    failures: dict[str, list[str]] = {}
    for (trial, end), (word, detail) in verdicts.items():
        if word in ("MISMATCH", "FAILED"):
            failures.setdefault(textwrap.shorten(detail, 600), []).append(f"{trial} on {end}")
    for detail, (first, *others) in failures.items():
        print(f"{first}{f', and {len(others)} more' if others else ''}: {detail}")
    if failures:
        sys.exit("\nSome back ends do not work here. Please report all of the above.")
    print("All that ran has passed.")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gradtx.check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_device_flag(parser)
    device = parser.parse_args().device
    print(description(device))
    ends = back_ends(device)
    verdicts = _compare(ends, device)
    _time(ends, device, verdicts)
    _conclude(ends, device, verdicts)


if __name__ == "__main__":
    main()
