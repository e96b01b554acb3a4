"""Times Muon and SOAP beside their peers, and measures memory: python -m benchmarks.matrices

HeavyBall compiles each shape, which takes minutes, so its suite runs only if --suites names it.

One step of either peer's Muon takes 25 s at width 256, so the figures in docs/performance.md are
from `--rounds 3`.

Behind a clip, a step's peak in tensors is 0.03 of the parameters' bytes for `adafactor`, and 0.38
for `muon`. In the process, with the gaps that malloc leaves, it is 0.03 and 0.7.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

import gradtx as gtx
from benchmarks.contenders import DECAY, LR, MAX_NORM, Contender, Tree, as_parameters, through_grad
from benchmarks.step import distance, peak
from benchmarks.timing import race
from benchmarks.trees import random_tree

#: Steps between SOAP's new bases. HeavyBall adds up 1 / PERIOD, which is exact for a power of 2.
PERIOD = 8
MOMENTUM, BETAS = 0.95, (0.95, 0.95)
MUON = gtx.muon(LR, DECAY, MOMENTUM)
SOAP = gtx.soap(LR, BETAS, weight_decay=DECAY, precondition_every=PERIOD)

Make = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
Row = dict[str, Any]


def contender(make: Make, start: Tree) -> Contender:
    params = as_parameters(start)
    return through_grad(params, make(list(params.values())).step)


def compare(
    tx: gtx.Transform, peer: Make, width: int, args: argparse.Namespace, steps: int = 1
) -> Row:
    """Races on the 48 matrices of a 12-layer transformer. A time is the mean of `steps` steps."""
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * 12
    start = random_tree(shapes, args.device, seed=0, scale=0.02)
    makers = {"gradtx": partial(gtx.Optimizer, tx=tx), "peer": peer}
    field = {name: contender(make, start) for name, make in makers.items()}
    seeds = {name: itertools.count(1) for name in field}

    def fresh(name: str) -> Callable[[], Any]:
        # SOAP amplifies rounding if a gradient repeats, and HeavyBall overwrites gradients.
        grads = [random_tree(shapes, args.device, next(seeds[name]), 0.01) for _ in range(steps)]
        return lambda: [field[name].load(tree)() for tree in grads]

    timings = race({name: partial(fresh, name) for name in field}, args.rounds, args.device)
    for timing in timings.values():
        timing.runs = [seconds / steps for seconds in timing.runs]
    ours, theirs = field["gradtx"].params(), field["peer"].params()
    return {
        "width": width,
        **{f"{name}, ms (quartiles)": str(timing) for name, timing in timings.items()},
        "ratio": round(timings["gradtx"].median / timings["peer"].median, 2),
        **{f"{name}'s first round, s": round(timing.first, 1) for name, timing in timings.items()},
        "gap between updates": distance(ours, theirs) / distance(start, theirs),
    }


def beside_torch(args: argparse.Namespace) -> Iterator[Row]:
    peer = partial(torch.optim.Muon, lr=LR, weight_decay=DECAY, momentum=MOMENTUM)
    for width in args.widths:
        row = compare(MUON, peer, width, args)
        # Both iterate in bfloat16, which is good to about 1%.
        assert (gap := row["gap between updates"]) < 0.03, f"muon's update is off by {gap:.2g}"
        yield {"peer": "torch.optim.Muon", **row}


def beside_heavyball(args: argparse.Namespace) -> Iterator[Row]:
    """The work is alike but the formulas are not, so the gap is shown and not checked.

    HeavyBall's Muon also takes five iterations in bfloat16, with other coefficients and another
    Nesterov term. Its SOAP keeps the momentum in the rotated basis.
    """
    import heavyball

    shared = {"lr": LR, "weight_decay": DECAY}
    muon = partial(heavyball.Muon, betas=(MOMENTUM, 0.99), **shared)
    soap = partial(
        heavyball.SOAP,
        betas=BETAS,
        shampoo_beta=BETAS[1],
        precondition_frequency=PERIOD,
        max_precond_dim=10000,
        merge_dims=False,
        **shared,
    )
    for width in args.widths:
        yield {"peer": "heavyball.Muon", **compare(MUON, muon, width, args)}
        yield {"peer": "heavyball.SOAP", **compare(SOAP, soap, width, args, PERIOD)}


def held_by(step: Callable[[], Any], device: str) -> int:
    """The most bytes of tensors that a step holds at once. The process's size is far noisier."""
    if device != "cpu":
        return peak(step, device)
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def memory(args: argparse.Namespace) -> Iterator[Row]:
    """What a step holds beyond parameters, gradients and state, on 64 matrices of 128 by 2048."""
    shapes = [(128, 2048)] * 64
    start = random_tree(shapes, args.device, seed=0, scale=0.02)
    size = sum(leaf.nbytes for leaf in start.values())
    for name, rule in {"adafactor": gtx.adafactor(LR), "muon": MUON}.items():
        tx = gtx.chain(gtx.clip_by_global_norm(MAX_NORM), rule)
        ours = contender(partial(gtx.Optimizer, tx=tx), start)
        step = ours.load(random_tree(shapes, args.device, 1, 0.01))
        step()  # It makes the state.
        yield {
            "chain": f"clip, {name}",
            "peak of tensors, over the parameters' bytes": held_by(step, args.device) / size,
            "of the process": peak(step, args.device) / size,
        }


SUITES = {"torch": beside_torch, "heavyball": beside_heavyball, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["torch", "memory"])
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=25, help="timed steps, or periods of SOAP")
    args = parser.parse_args()
    for suite in args.suites:
        print(tabulate(SUITES[suite](args), "keys", floatfmt=".3g"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
