"""Interleaved timing, so that a machine's drift reaches all contenders alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Timing:
    first: float
    runs: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.runs)

    def __str__(self) -> str:
        low, _, high = statistics.quantiles(self.runs, n=4)
        return f"{self.median * 1e3:.3g} ({low * 1e3:.3g}-{high * 1e3:.3g})"


def timed(run: Callable[[], Any], device: str) -> float:
    wait = (lambda: None) if device == "cpu" else torch.accelerator.synchronize
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def race(
    entries: Mapping[str, Callable[[], Callable[[], Any]]], rounds: int, device: str = "cpu"
) -> dict[str, Timing]:
    """Time each entry once a round, in a new order. An entry prepares, and returns what to time."""
    runs: dict[str, list[float]] = {name: [] for name in entries}
    order = random.Random(0)
    for _ in range(rounds + 2):
        for name in order.sample(list(entries), len(entries)):
            runs[name].append(timed(entries[name](), device))
    return {name: Timing(times[0], times[2:]) for name, times in runs.items()}
