"""The demo's model and its five-stage recipe, each way that the recipe can run."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import gradtx as gtx

RATES = {"visual": 3e-3, "fusion": 1e-2, "text": 5e-3}
MAX_NORM, MU, DECAY = 1.0, 1e-4, 0.05

#: Trains the model, in place, on one batch of images and labels.
Trainer = Callable[[Tensor, Tensor], None]


def make_model() -> nn.Module:
    """Three layers, named like the towers of a vision-language model."""
    layers: dict[str, nn.Module] = {
        "visual": nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU()),
        "fusion_model": nn.Sequential(nn.Linear(128, 128), nn.GELU()),
        "text_head": nn.Linear(128, 10),
    }
    return nn.Sequential(OrderedDict(layers))


def make_chain() -> gtx.Transform:
    towers = gtx.label({"visual": "*visual*", "fusion": "*fusion_model*"}, default="text")
    return gtx.chain(
        gtx.clip_by_group_norm(MAX_NORM, towers),
        gtx.add_proximal_term(MU),
        gtx.scale_by_adam(),
        gtx.add_decayed_weights(DECAY, gtx.weight_decay_mask()),
        gtx.scale_by_lr(RATES, towers),
    )


def functional(model: nn.Module) -> Trainer:
    """With `functional_call` and `torch.func.grad`."""
    tx, params = make_chain(), gtx.params_of(model)
    state = tx.init(params)

    def loss_fn(params: dict[str, Tensor], images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(torch.func.functional_call(model, params, (images,)), labels)

    def train(images: Tensor, labels: Tensor) -> None:
        nonlocal params, state
        updates, state = tx.update(torch.func.grad(loss_fn)(params, images, labels), state, params)
        params = gtx.apply_updates(params, updates)
        model.load_state_dict(params, strict=False)

    return train


def _with_backward(model: nn.Module, step: Callable[[], Any]) -> Trainer:
    def train(images: Tensor, labels: Tensor) -> None:
        model.zero_grad()
        cross_entropy(model(images), labels).backward()
        step()

    return train


def adapter(model: nn.Module, fused: bool | None = None) -> Trainer:
    """As a `torch.optim.Optimizer`."""
    return _with_backward(model, gtx.Optimizer(model, make_chain(), fused=fused).step)


def by_hand(model: nn.Module) -> Trainer:
    """The same recipe, written out around `torch.optim.AdamW`."""
    towers = [list(tower.parameters()) for tower in model.children()]
    groups = [
        {
            "params": [p for p in tower if (p.ndim > 1) == decays],
            "lr": lr,
            "weight_decay": DECAY * decays,
        }
        for tower, lr in zip(towers, RATES.values(), strict=True)
        for decays in (True, False)
    ]
    opt = torch.optim.AdamW(groups)
    anchors = {p: p.detach().clone() for p in model.parameters()}

    @torch.no_grad()
    def step() -> None:
        for tower in towers:
            nn.utils.clip_grad_norm_(tower, MAX_NORM)
        for p, anchor in anchors.items():
            if p.grad is not None:
                p.grad.add_(p - anchor, alpha=MU)
        opt.step()

    return _with_backward(model, step)
