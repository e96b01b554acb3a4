"""A small model and a plain loop, for runs beside torch.optim."""

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import placed, random_tree

both_modes = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


def network(dtype=torch.float64):
    torch.manual_seed(0)
    with torch.device("cpu"):
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(dtype)
    return placed(model)


def batch(step, dtype=torch.float64):
    generator = torch.Generator().manual_seed(step)
    return placed(torch.randn(8, 5, dtype=dtype, generator=generator, device="cpu"))


def loss_of(model, x):
    return (model(x) - x[:, :3].sin()).square().mean()


def train(model, opt, steps, after=lambda: None):
    for step in steps:
        opt.zero_grad()
        loss_of(model, batch(step, next(model.parameters()).dtype)).backward()
        opt.step()
        after()
    return model.state_dict()


def masked_adamw(lr=0.05):
    return gtx.adamw(lr, weight_decay=0.1, mask="*.weight")


def torch_adamw(model, lr=0.05):
    named = list(model.named_parameters())
    groups = [
        {"params": [(k, p) for k, p in named if k.endswith(kind)], "weight_decay": decay}
        for kind, decay in (("weight", 0.1), ("bias", 0.0))
    ]
    return torch.optim.AdamW(groups, lr)


def _twin(name, cls, *args, **options):
    return getattr(gtx, name)(*args, **options), lambda params: cls(params, *args, **options)


#: A chain for each class of torch.optim that steps on dense gradients, and that class.
TWINS = {
    "sgd": _twin("sgd", torch.optim.SGD, 0.1, momentum=0.9, dampening=0.5),
    "adam": _twin("adam", torch.optim.Adam, 0.1, weight_decay=0.1, amsgrad=True),
    "adamw": _twin("adamw", torch.optim.AdamW, 0.1, maximize=True),
    "radam": _twin("radam", torch.optim.RAdam, 0.1, betas=(0.5, 0.9)),
    "nadam": _twin("nadam", torch.optim.NAdam, 0.1),
    "adamax": _twin("adamax", torch.optim.Adamax, 0.1),
    "rmsprop": _twin("rmsprop", torch.optim.RMSprop, 0.1, momentum=0.5, centered=True),
    "adadelta": _twin("adadelta", torch.optim.Adadelta),
    "adagrad": _twin("adagrad", torch.optim.Adagrad, 0.1, 0.1, initial_accumulator_value=0.5),
    "asgd": _twin("asgd", torch.optim.ASGD, 0.1, lambd=0.1, t0=1),
    "rprop": _twin("rprop", torch.optim.Rprop, 0.1),
    "adafactor": _twin("adafactor", torch.optim.Adafactor, 0.1, weight_decay=0.1),
    "muon": _twin("muon", torch.optim.Muon, 1e-3),
}


def matrices(shapes):
    return [nn.Parameter(leaf) for leaf in random_tree(dict(enumerate(shapes))).values()]


def step_on(params, opt, steps):
    """Steps on gradients that follow from the parameters, row by row."""
    for step in steps:
        for param in params:
            param.grad = (param.detach() * 3 + step).sin()
        opt.step()
