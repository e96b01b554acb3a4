"""A model and chains for the engines that cut parameters up, and one process to compare with."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradtx as gtx
from tests.ways import identical

STEPS = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(7, 9), nn.Linear(9, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh()).sub(x[:, :3]).square().mean()


def batch(step, shared=True):
    """This rank's rows of it, if it is `shared`."""
    x = 3 * torch.randn(8, 7, generator=torch.Generator().manual_seed(step))
    return x[dist.get_rank() :: dist.get_world_size()] if shared else x


def train(model, opt, shared=True, steps=range(STEPS)):
    for step in steps:
        model.zero_grad()
        model(batch(step, shared)).backward()
        opt.step()


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def warm_up():
    return gtx.linear_schedule(0.01, 0.1, STEPS)


ELEMENTWISE = {
    "adamw": lambda: gtx.adamw(warm_up(), weight_decay=gtx.linear_schedule(0.5, 0.1, STEPS)),
    "lookahead": lambda: gtx.lookahead(gtx.chain(gtx.clip(0.1), gtx.sgd(0.1, 0.9)), 2),
    "schedule_free": lambda: gtx.schedule_free(gtx.sgd(warm_up()), warm_up()),
    "accumulate": lambda: gtx.accumulate(gtx.sgd(warm_up()), 2),
    "box": lambda: gtx.chain(gtx.sgd(0.1), gtx.project_params(gtx.projection_box, -0.2, 0.2)),
}
BY_NAME = {
    "glob": lambda: gtx.adamw(0.1, weight_decay=0.5, mask="*.weight"),
    "function": lambda: gtx.adamw(0.1, weight_decay=0.5, mask=lambda path, _: "bias" not in path),
    "layers": lambda: gtx.chain(gtx.sgd(0.1), gtx.layerwise_lr_decay(0.5, ["body.*"])),
}
BY_LEAF = {
    "decay_mask": lambda: gtx.adamw(0.1, weight_decay=0.5, mask=gtx.weight_decay_mask()),
    "rank": lambda: gtx.adamw(0.1, weight_decay=0.5, mask=lambda _, leaf: leaf.ndim > 1),
    "lamb": lambda: gtx.lamb(0.1),
    "adafactor": lambda: gtx.adafactor(0.1),
    "muon": lambda: gtx.chain(gtx.masked(gtx.scale_by_muon(ns_dtype=None), "*.weight"), gtx.sgd()),
    "noise": lambda: gtx.chain(gtx.add_noise(0.1, 0.5), gtx.sgd(0.1)),
    "int8": lambda: gtx.store_state(gtx.sgd(0.1, 0.9), "int8"),
}
#: Each takes a process group.
POOLING = {
    "clip": lambda g=None: gtx.chain(gtx.clip_by_global_norm(0.1, process_group=g), gtx.sgd(0.1)),
    "skip": lambda g=None: gtx.skip_nonfinite(gtx.sgd(0.1), process_group=g),
    "dog": lambda g=None: gtx.chain(
        gtx.scale_by_dog(("distance", 0.1), process_group=g), gtx.sgd(1)
    ),
}
TREES = {"ball": lambda: gtx.chain(gtx.sgd(0.1), gtx.project_params(gtx.projection_l2_ball, 1.0))}
CHAINS = ELEMENTWISE | BY_NAME | BY_LEAF | POOLING | TREES


@cache
def single(name):
    model = Net()
    train(model, gtx.Optimizer(model, CHAINS[name]()), shared=False)
    return weights(model)


def refused(model, run, match, error=ValueError):
    """`run()` raises, and leaves the model as it was."""
    before = weights(model)
    with pytest.raises(error, match=match):
        run()
    identical(weights(model), before)
