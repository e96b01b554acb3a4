"""Times a vmapped ensemble and a MAML step beside their peers: python -m benchmarks.functional

The MAML network has six small leaves, so what shows is the fixed cost of `init` and `update`, which
check the trees and keep the count and the rate as tensors. Inner SGD written with no library takes
0.92 of TorchOpt's time.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torchopt
from tabulate import tabulate
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.functional import cross_entropy, mse_loss

import gradtx as gtx
from benchmarks.timing import race

Steps = dict[str, Callable[[], Any]]


def mlp(*sizes: int) -> nn.Module:
    layers = [m for a, b in itertools.pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def ensemble() -> Steps:
    """One training step of 64 small MLPs, each with its own rate, on a batch of 32."""
    models, lrs = [mlp(64, 32, 10) for _ in range(64)], torch.logspace(-4, -2, 64)
    x, y, base = torch.randn(32, 64), torch.randint(10, (32,)), copy.deepcopy(models[0])
    opts = [
        torch.optim.Adam(m.parameters(), lr) for m, lr in zip(models, lrs.tolist(), strict=True)
    ]
    params = gtx.detach(stack_module_state(models)[0])
    carry = [params, vmap(gtx.adam().init)(params)]

    def member(params: Any, state: Any, lr: Tensor) -> list[Any]:
        grads = grad(lambda p: cross_entropy(functional_call(base, p, x), y))(params)
        updates, state = gtx.adam(lr).update(grads, state, params)
        return [gtx.apply_updates(params, updates), state]

    def ours() -> Tensor:
        carry[:] = vmap(member)(*carry, lrs)
        return carry[0]["2.bias"][-1]

    def loop() -> Tensor:
        for model, opt in zip(models, opts, strict=True):
            opt.zero_grad()
            cross_entropy(model(x), y).backward()
            opt.step()
        return models[-1].get_parameter("2.bias")

    return {"gradtx": ours, "a loop over torch.optim.Adam": loop}


def maml(name: str, **options: Any) -> Steps:
    """The meta-gradient through 5 inner steps on a sine wave, with a 1-40-40-1 network."""
    model, x = mlp(1, 40, 40, 1), torch.rand(2, 10, 1) * 10 - 5
    start = dict(model.named_parameters())
    tx, peer = getattr(gtx, name)(0.01), getattr(torchopt, name)(0.01, **options)

    def loss(params: Any, x: Tensor) -> Tensor:
        return mse_loss(functional_call(model, params, x), x.sin())

    def outer(init: Any, step: Any) -> Tensor:
        params, state = start, init(start)
        for _ in range(5):
            grads = torch.autograd.grad(
                loss(params, x[0]), list(params.values()), create_graph=True
            )
            params, state = step(dict(zip(params, grads, strict=True)), state, params)
        return torch.autograd.grad(loss(params, x[1]), list(start.values()))[-1]

    def ours(grads: Any, state: Any, params: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return gtx.apply_updates(params, updates), state

    def theirs(grads: Any, state: Any, params: Any) -> Any:
        updates, state = peer.update(grads, state, params=params, inplace=False)
        return torchopt.apply_updates(params, updates, inplace=False), state

    def bare(grads: Any, state: None, params: Any) -> Any:
        return {path: params[path] + grads[path] * -0.01 for path in params}, state

    steps = {"gradtx": lambda: outer(tx.init, ours), "TorchOpt": lambda: outer(peer.init, theirs)}
    return steps | ({"no library": lambda: outer(lambda _: None, bare)} if name == "sgd" else {})


def main() -> None:
    torch.manual_seed(0)
    problems = {
        "64 MLPs, Adam": ensemble(),
        "MAML, inner SGD": maml("sgd"),
        # Without a term under the root, TorchOpt's meta-gradient is NaN.
        "MAML, inner Adam": maml("adam", eps_root=1e-30, moment_requires_grad=True),
    }
    rows = []
    for problem, steps in problems.items():
        first, *others = [step() for step in steps.values()]
        torch.testing.assert_close(others, [first] * len(others), rtol=1e-2, atol=1e-3)
        timings = race({name: lambda step=step: step for name, step in steps.items()}, 300)
        peer = list(timings.values())[1]
        for name, timing in timings.items():
            rows.append([problem, name, str(timing), f"{timing.median / peer.median:.2f}"])
    print(tabulate(rows, ["problem", "contender", "ms (quartiles)", "ratio"]))


if __name__ == "__main__":
    main()
