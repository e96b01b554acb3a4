"""A small model and a plain loop, for runs beside torch.optim."""

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import placed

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
