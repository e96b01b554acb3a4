"""Times updates under autograd and vmap beside their peers: python -m benchmarks.derivatives

An Adam step keeps 3 times the parameters' bytes for backward. A clip and Adam by `vmap`, for 64
members of 85,000 elements, has the ratio 1.0 to jitted Optax.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch
import torchopt
from tabulate import tabulate
from torch import Tensor

import gradtx as gtx
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree

Steps = dict[str, Callable[[], Any]]
#: A 64-256-256-10 network has 85,002 elements.
MEMBERS, MEMBER = 64, [(256, 64), (256,), (256, 256), (256,), (10, 256), (10,)]


def unrolled(tree: str) -> Steps:
    """Three Adam steps, and the derivative of the last parameters with respect to the first."""
    first = [p.requires_grad_() for p in random_tree(TREES[tree], "cpu", 0, 0.02).values()]
    pulls = list(random_tree(TREES[tree], "cpu", 1, 1.0).values())
    tx, peer = gtx.adam(0.01), torchopt.adam(0.01, moment_requires_grad=False)

    def through(init: Any, update: Any) -> Tensor:
        params, state = first, init(first)
        for _ in range(3):
            grads = [p + pull for p, pull in zip(params, pulls, strict=True)]
            updates, state = update(grads, state, params)
            params = [p + u for p, u in zip(params, updates, strict=True)]
        return torch.autograd.grad(params, first, pulls)[0]

    def theirs(grads: Any, state: Any, params: Any) -> Any:
        return peer.update(grads, state, inplace=False)

    return {
        "gradtx": lambda: through(tx.init, tx.update),
        "TorchOpt": lambda: through(peer.init, theirs),
    }


def kept_for_backward() -> float:
    """The bytes that a second Adam step saves, over the parameters'."""
    params = {k: p.requires_grad_() for k, p in random_tree(TREES["mid"], "cpu", 0, 0.02).items()}
    tx, saved = gtx.adam(0.01), {}
    state = tx.update({k: p * 2 for k, p in params.items()}, tx.init(params), params)[1]
    grads = {k: p * 3 for k, p in params.items()}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        tx.update(grads, state, params)
    return sum([one.nbytes() for one in saved.values()]) / sum([p.nbytes for p in params.values()])


def members() -> Steps:
    """A clip and Adam, with `apply_updates`, for 64 members that each have their own rate."""
    shapes, rates = [(MEMBERS, *shape) for shape in MEMBER], torch.logspace(-4, -2, MEMBERS)
    params, grads = (random_tree(shapes, "cpu", seed, 0.02) for seed in (0, 1))

    def stepper(library: Any) -> Any:
        def step(params: Any, state: Any, grads: Any, lr: Any) -> Any:
            updates, state = chain(library, lr).update(grads, state, params)
            return library.apply_updates(params, updates), state

        return step

    def chain(library: Any, lr: Any) -> Any:
        return library.chain(library.clip_by_global_norm(1.0), library.adam(lr))

    def to_jax(tree: Any) -> Any:
        return jax.tree.map(lambda tensor: jax.numpy.array(tensor.numpy()), tree)

    mapped, jitted = torch.func.vmap(stepper(gtx)), jax.jit(jax.vmap(stepper(optax)))
    own = [params, torch.func.vmap(chain(gtx, 0.1).init)(params)]
    peer = [to_jax(params), jax.vmap(chain(optax, 0.1).init)(to_jax(params))]
    given = to_jax(grads), to_jax(rates)

    def ours() -> Tensor:
        own[:] = mapped(*own, grads, rates)
        return own[0]["b.5"]

    def theirs() -> Tensor:
        peer[:] = jax.block_until_ready(jitted(*peer, *given))
        return torch.from_numpy(np.array(peer[0]["b.5"]))

    return {"gradtx": ours, "Optax jitted": theirs}


def main() -> None:
    problems = {
        f"3 Adam steps and backward, {tree}": (unrolled(tree), rounds)
        for tree, rounds in (("tiny", 200), ("many", 9), ("mid", 9))
    }
    problems["vmap of a clip and Adam"] = members(), 30
    rows = []
    for problem, (steps, rounds) in problems.items():
        own, peer = [step() for step in steps.values()]
        assert (own - peer).norm() < 0.02 * peer.norm()
        timings = race({name: lambda step=step: step for name, step in steps.items()}, rounds)
        ours, theirs = timings.values()
        rows.append([problem, str(ours), list(steps)[1], f"{ours.median / theirs.median:.2f}"])
    print(tabulate(rows, ["problem", "ms (quartiles)", "over", "ratio"]))
    print(
        f"\nAn Adam step keeps {kept_for_backward():.2f} times the parameters' bytes for backward."
    )


if __name__ == "__main__":
    main()
