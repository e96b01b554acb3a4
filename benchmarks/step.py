"""Times one optimizer step beside its peers: python -m benchmarks.step

Gradients are fresh tensors at each step, laid out like their parameters. It checks that all
contenders computed the same update, and also prints quartiles, first-step times, peak memory and
the share of the measured bandwidth.

`inplace_step` is within 0.1 of the adapter. torch's default makes whole-leaf temporaries, whose
cost varies widely with the allocator's state. A pure update on small leaves mostly makes, checks
and frees tensors. On large ones it writes the updates and reads them again, which Optax's jit
spares. A kernel's peak is about half a kilobyte a leaf, which on `many` is a quarter of the
parameters' bytes.

Small state is bound by arithmetic and torch's step by memory, so their ratio moves with the
machine's other load. int8 takes ten divisions and roots for each element, where plain Adam takes
four. torchao's `AdamW8bit` is made for GPUs and runs here through `torch.compile`; its ratio on
`gpt2` is 42 to 49. On `convolutions` (20 leaves, 12 million elements, 3 by 3 and `channels_last`),
bfloat16 state has the ratio 0.45 and int8 3.1. torch's fused step takes nearly twice as long there
as on `mid`, and so does int8 state, whose blocks are in another order than the memory.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import contenders as c
from benchmarks.timing import race, timed
from benchmarks.trees import TREES, random_tree

Entries = dict[str, Callable[..., c.Contender]]
CORE: Entries = {
    "torch default": c.torch_optim,
    "torch foreach": partial(c.torch_optim, foreach=True),
    "torch fused": partial(c.torch_optim, fused=True),
    "gradtx adapter": c.gradtx_adapter,
    "gradtx inplace_step": c.gradtx_inplace,
    "gradtx adapter, fused=False": partial(c.gradtx_adapter, fused=False),
}
PEERS: Entries = {
    "torch fused": CORE["torch fused"],
    "Optax jitted": c.optax_jitted,
    "HeavyBall": c.heavyball_optimizer,
    "TorchOpt in place": partial(c.torchopt_adamw, inplace=True),
    "gradtx adapter": c.gradtx_adapter,
}
PURE: Entries = {
    "TorchOpt pure": partial(c.torchopt_adamw, inplace=False),
    "gradtx update": c.gradtx_pure,
}
UNDONATED: Entries = {
    "Optax jitted, no donation": partial(c.optax_jitted, donate=False),
    "gradtx update": c.gradtx_pure,
}
WITHOUT_KERNEL = {k: CORE[k] for k in ("torch default", "torch foreach", "gradtx adapter")}
STORED: Entries = {
    "torch fused": CORE["torch fused"],
    "gradtx bfloat16 state": lambda _, start: c.gradtx_adapter("bfloat16", start),
    "gradtx int8 state": lambda _, start: c.gradtx_adapter("int8", start),
    "torchao 8-bit state": c.torchao_8bit,
}
#: How far a rounded state may take the update from torch's, over its size. Others get 1e-3.
ROUNDING = {"gradtx bfloat16 state": 0.05, "gradtx int8 state": 0.05, "torchao 8-bit state": 0.15}
#: On a constant gradient torchao's update drifts from torch's: by 5% in 11 steps, and 39% in 500.
TORCHAO_ROUNDS = 9

#: For each suite, its races: a recipe, the bytes that it must move an element, and the entries.
SUITES: dict[str, list[tuple[str, int, Entries]]] = {
    "torch": [("adamw", 28, CORE), ("five", 36, CORE)],
    "peers": [("adamw", 28, PEERS)],
    "pure": [("adamw", 28, PURE), ("adamw", 28, UNDONATED)],
    "rules": [
        *[(name, 28, WITHOUT_KERNEL) for name in ("radam", "nadam", "adamax", "adadelta")],
        ("rmsprop", 20, WITHOUT_KERNEL),
        ("lion", 20, {k: PEERS[k] for k in ("Optax jitted", "gradtx adapter")}),
        ("lamb", 44, {k: PEERS[k] for k in ("Optax jitted", "gradtx adapter")}),
    ],
    "storage": [("adamw", 20, STORED)],
}


def distance(a: c.Tree, b: c.Tree) -> float:
    return sum(torch.dist(a[path].cpu(), b[path].cpu()).item() ** 2 for path in a) ** 0.5


def bandwidth(device: str) -> float:
    """Bytes a second that `a += b` moves, on tensors far larger than any cache."""
    a, b = torch.ones(2, 1 << 27, device=device)
    return 3 * a.nbytes / min(timed(partial(a.add_, b), device) for _ in range(7))


def peak(step: Callable[[], Any], device: str) -> int:
    """The most memory that a step holds beyond what it started with. On CPU this needs Linux."""
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step()
        return torch.accelerator.max_memory_allocated() - before

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])

    ctypes.CDLL(None).malloc_trim(0)  # Or the step could reuse freed pages unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before


def baseline_for(name: str, medians: dict[str, float]) -> str:
    """torch's default for `fused=False`; else torch's kernel, or failing that the best peer."""
    if name.endswith("fused=False"):
        return "torch default"
    peers = [other for other in medians if not other.startswith("gradtx")]
    return "torch fused" if "torch fused" in medians else min(peers, key=medians.__getitem__)


def compare(
    tree: str, recipe: str, moved: int, entries: Entries, args: Any
) -> list[dict[str, Any]]:
    start = random_tree(TREES[tree], args.device, seed=0, scale=0.02)
    grads = random_tree(TREES[tree], args.device, seed=1, scale=0.01)
    elements = sum(leaf.numel() for leaf in start.values())
    field = {name: make(recipe, start) for name, make in entries.items()}

    def fresh(name: str) -> Callable[[], Any]:
        for contender in field.values():
            contender.release()
        return field[name].load({path: grad.clone() for path, grad in grads.items()})

    rounds = args.rounds or {"tiny": 500, "many": 25, "mid": 25}.get(tree, 9)
    if "torchao 8-bit state" in field:
        rounds = min(rounds, TORCHAO_ROUNDS)
    timings = race({name: partial(fresh, name) for name in field}, rounds, args.device)
    medians = {name: timing.median for name, timing in timings.items()}
    theirs = next(iter(field.values())).params()
    for name, contender in field.items():
        gap = distance(contender.params(), theirs) / distance(start, theirs)
        assert gap < ROUNDING.get(name, 1e-3), f"{name}'s update is off by {gap:.2g}"
    return [
        {
            **{"tree": tree, "recipe": recipe, "contender": name, "ms (quartiles)": str(timing)},
            "ratio": round(timing.median / medians[baseline_for(name, medians)], 2),
            "over": baseline_for(name, medians),
            "first step, s": round(timing.first, 2),
            "peak, % of params": round(100 * peak(fresh(name), args.device) / (4 * elements), 1),
            "% of bandwidth": round(100 * moved * elements / timing.median / args.bandwidth),
        }
        for name, timing in timings.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES)[:5])
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--recipes", nargs="+", help="only these, such as adamw, five or lion")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, help="timed steps for each contender")
    parser.add_argument("--json", type=Path, help="also write the rows here, for benchmarks.chart")
    args = parser.parse_args()
    args.bandwidth, results = bandwidth(args.device), []
    print(f"Memory bandwidth: {args.bandwidth / 1e9:.0f} GB/s, {torch.get_num_threads()} threads\n")
    for tree in args.trees:
        entries = [entry for suite in args.suites for entry in SUITES[suite]]
        for entry in [entry for entry in entries if entry[0] in (args.recipes or entry[:1])]:
            results += (rows := compare(tree, *entry, args))
            print(tabulate(rows, "keys"), end="\n\n", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
