"""The device that a command runs on, and timing there."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import torch


def _usable(name: str) -> torch.device:
    try:
        probe = torch.ones(1, device=name.strip().lower())
        probe.item()
    except Exception as error:  # Each kind of device has its own.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise argparse.ArgumentTypeError(
            f"cannot use {name!r} ({reason}); try cpu, cuda, cuda:1 or mps"
        ) from None
    return probe.device


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument(
        "--device", type=_usable, default=str(best), help=f"where to run (default here: {best})"
    )


def timed(run: Callable[[], object], device: torch.device) -> float:
    """The seconds until the device has done what `run` asks of it."""
    # Reading a number waits for all earlier work, on any kind of device.
    marker = torch.zeros((), device=device)
    marker.item()
    start = time.perf_counter()
    run()
    marker.item()
    return time.perf_counter() - start
