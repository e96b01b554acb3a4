"""Every preset lowers the loss on the digits."""

import inspect

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

import gradtx as gtx
from gradtx.presets.preset import PRESETS

# A preset that is not here runs at 0.01, or at its default rate if that is 1 or none.
RATES = dict.fromkeys(["sgd", "asgd", "noisy_sgd", "optimistic_gradient_descent", "dpsgd"], 0.5)
RATES |= {"lars": 5.0, "simplified_ademamix": 5e-4, "adagrad": 0.1, "radam": 0.05, "sm3": 0.1}
RATES |= {"fromage": 0.05, "lamb": 0.05, "adafactor": 0.1, "shampoo": 0.3, "muon": 0.03}
# At a rate of 1, the last iterates of DoG and DoWG oscillate, by luck of rounding.
RATES |= {"dog": 0.5, "dowg": 0.3}
OPTIONS = {"dog": {"init_step": ("distance", 1.0)}}
OPTIONS |= {"dpsgd": {"l2_norm_clip": 3.0, "noise_multiplier": 0.5, "seed": 0}}


@pytest.mark.parametrize("name", sorted(PRESETS))
@pytest.mark.cases(10)
def test_a_preset_learns(name):
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels[:200], dtype=torch.float32) / 16, torch.tensor(digits[:200])
    model = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10))
    default = inspect.signature(PRESETS[name]).parameters["lr"].default
    lr = RATES.get(name, default if default in (1.0, None) else 0.01)
    opt = gtx.Optimizer(model, PRESETS[name](lr, **OPTIONS.get(name, {})))
    per_example = vmap(
        grad(lambda p, x, y: cross_entropy(functional_call(model, p, x), y)), (None, 0, 0)
    )

    def closure():
        opt.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss

    first = closure()
    for _ in range(100):
        if name == "dpsgd":
            opt.step(per_example_grads=per_example(gtx.params_of(model), x, y))
        else:
            opt.step(closure)
    opt.eval()
    assert closure() < first / 2
