"""Presets against the real torch.optim."""

import pytest
import torch

import gradtx as gtx
from tests.ways import (
    SHAPES,
    FiveStagesByHand,
    close,
    every_way,
    five_stages,
    give,
    gradients,
    random_tree,
    torch_params,
)

ADAM = [
    {},
    {"betas": (0.5, 0.9), "eps": 1e-3},
    {"weight_decay": 0.1},
    {"amsgrad": True, "weight_decay": 0.1},
    {"maximize": True, "weight_decay": 0.1},
]
OPTIONS = {
    ("sgd", "SGD"): [
        {},
        {"momentum": 0.9},
        {"dampening": 0.5},
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"maximize": True, "weight_decay": 0.1},
    ],
    ("adam", "Adam"): [*ADAM, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    ("adamw", "AdamW"): ADAM,
    ("radam", "RAdam"): [*ADAM[:3], ADAM[4], {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    ("rmsprop", "RMSprop"): [
        {},
        {"alpha": 0.9, "eps": 1e-3, "momentum": 0.9},
        {"centered": True, "weight_decay": 0.1, "maximize": True},
    ],
    ("adadelta", "Adadelta"): [
        {},
        {"rho": 0.5, "eps": 1e-3, "weight_decay": 0.1, "maximize": True},
    ],
}
CASES = [
    pytest.param(getattr(gtx, ours), getattr(torch.optim, theirs), options, id=f"{ours}{options}")
    for (ours, theirs), variants in OPTIONS.items()
    for options in variants
]
WITH_LARGE = {**SHAPES, "text.large": (129, 129)}


@every_way
@pytest.mark.parametrize(("preset", "theirs", "options"), CASES)
def test_matches_torch(way, preset, theirs, options):
    start = random_tree(WITH_LARGE)
    run, params = way(preset(**options), start), torch_params(start)
    opt = theirs(params.values(), **options)
    for grads in gradients(100, WITH_LARGE):
        give(params, grads)
        opt.step()
        run.step(grads)
    close(run.params, params)


@every_way
def test_five_stages_match_a_hand_written_loop(way):
    start = random_tree(WITH_LARGE)
    run, by_hand = way(five_stages(), start), FiveStagesByHand(torch_params(start))
    for grads in gradients(100, WITH_LARGE):
        give(by_hand.params, grads)
        by_hand.step()
        run.step(grads)
    close(run.params, by_hand.params)


@every_way
def test_complex_parameters_match_torch(way):
    start = {
        "a": torch.randn(3, 2, dtype=torch.complex128),
        "b": torch.randn((), dtype=torch.cdouble),
    }
    start["large"] = torch.randn(101, 99, dtype=torch.complex128).T
    tx = gtx.chain(gtx.clip_by_global_norm(50.0, norm_type=1), gtx.adamw(0.1))
    run, params = way(tx, start), torch_params(start)
    opt = torch.optim.AdamW(params.values(), lr=0.1)
    for _ in range(5):
        grads = {path: torch.randn_like(p).conj() for path, p in start.items()}
        give(params, {path: g.resolve_conj() for path, g in grads.items()})
        torch.nn.utils.clip_grad_norm_(params.values(), 50.0, norm_type=1)
        opt.step()
        close(run.step(grads), params)
