"""StableAdamW against its paper and pytorch_optimizer."""

import pytest
import torch
from pytorch_optimizer import StableAdamW

import gradtx as gtx
from tests.ways import close, every_way, give, gradients, random_tree, torch_params


def spiky(steps, gaps=True):
    """One leaf's gradient jumps, so that only its rate falls."""
    for step, grads in enumerate(gradients(steps, gaps=gaps)):
        if step % 4 == 3 and grads["visual.w"] is not None:
            grads["visual.w"] = grads["visual.w"] * 10.0**step
        grads["text.w"] = None if grads["text.w"] is None else grads["text.w"] * 1e-4
        yield grads


@every_way
def test_it_is_algorithm_2(way):
    lr, b1, b2, eps, decay = 0.1, 0.8, 0.95, 1e-3, 0.3
    run = way(gtx.stable_adamw(lr, (b1, b2), eps, decay, mask="*.w"), random_tree())
    params, largest = random_tree(), 0.0
    held = dict.fromkeys(params, (0, 0.0, 0.0))
    for grads in spiky(12):
        for path, g in [(path, g) for path, g in grads.items() if g is not None]:
            t, v, u = held[path][0] + 1, *held[path][1:]
            hat1, hat2 = (b * (1 - b ** (t - 1)) / (1 - b**t) for b in (b1, b2))
            v, u = hat1 * v + (1 - hat1) * g, hat2 * u + (1 - hat2) * g**2
            rms = (g**2 / u.clamp(min=eps**2)).mean().sqrt().item()
            eta, p = lr / max(1, rms), params[path]
            params[path] = p - eta * decay * path.endswith(".w") * p - eta * v / (u.sqrt() + eps)
            held[path], largest = (t, v, u), max(largest, rms)
        close(dict(run.step(grads)), params)
    assert largest > 2


@pytest.mark.parametrize("fused", [False, True])
def test_groups_and_a_scheduler_as_in_pytorch_optimizer(fused):
    def trained(make):
        params = torch_params(random_tree())
        first, *rest = params.values()
        own = {"lr": 0.3, "betas": (0.5, 0.9), "weight_decay": 0.5}
        opt = make([{"params": [first], **own}, {"params": rest}])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
        for grads in spiky(9, gaps=False):
            give(params, grads)
            opt.step(), scheduler.step()
        return params

    ours = trained(lambda groups: gtx.Optimizer(groups, gtx.stable_adamw(0.1), fused=fused))
    close(ours, trained(lambda groups: StableAdamW(groups, 0.1, eps=1e-6, foreach=False)))


@every_way
def test_a_scheduled_beta_is_corrected_by_its_history(way):
    tx = gtx.stable_adamw(1.0, (0.0, gtx.linear_schedule(0.5, 0.9, 1)), 0.0, 0.0)
    run = way(tx, {"p": torch.zeros((), dtype=torch.float64)})
    for g in (1.0, 10.0):
        run.step({"p": torch.tensor(g, dtype=torch.float64)})
    # Without momentum, a single number's step is its own RMS, so each is clipped to 1.
    close(run.params["p"], -2.0)


def test_describe_shows_the_decay_only_where_it_applies():
    tx = gtx.stable_adamw(weight_decay=0.25, mask=gtx.weight_decay_mask())
    lines = gtx.Optimizer(torch.nn.Linear(2, 2), tx).describe().splitlines()
    assert {line.split()[0]: line.split()[3] for line in lines[2:4]} == {
        "weight": "0.25",
        "bias": "-",
    }
