"""Presets against the real torch.optim."""

import pytest
import torch

import gradtx as gtx
from tests.ways import (
    SHAPES,
    WAYS,
    FiveStagesByHand,
    Together,
    close,
    every_way,
    five_stages,
    give,
    gradients,
    over_sets,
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
    ("adagrad", "Adagrad"): [
        {},
        {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3},
        {"weight_decay": 0.1, "maximize": True},
    ],
    ("adamax", "Adamax"): [*ADAM[:3], ADAM[4]],
    ("nadam", "NAdam"): [
        *ADAM[:3],
        {"momentum_decay": 0.5, "maximize": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    ("asgd", "ASGD"): [
        {},
        {"lambd": 0.1, "alpha": 0.5, "t0": 9, "weight_decay": 0.1, "maximize": True},
    ],
    ("rprop", "Rprop"): [{}, {"etas": (0.7, 1.5), "step_sizes": (1e-3, 0.05), "maximize": True}],
}
CASES = [
    pytest.param(getattr(gtx, ours), getattr(torch.optim, theirs), options, id=f"{ours}{options}")
    for (ours, theirs), variants in OPTIONS.items()
    for options in variants
]
WITH_LARGE = {**SHAPES, "text.large": (129, 129)}


@pytest.fixture
def _float64_default():
    # Otherwise torch keeps NAdam's product and ASGD's rate in float32.
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_float64_default")
@pytest.mark.parametrize(("preset", "theirs", "options"), CASES)
@over_sets(WAYS, usual=("adapter-fused",))
@pytest.mark.cases(25)
def test_matches_torch(ways, preset, theirs, options):
    start = random_tree(WITH_LARGE)
    together, params = Together(ways, preset(**options), start), torch_params(start)
    opt = theirs(params.values(), **options)
    for grads in gradients(100, WITH_LARGE):
        give(params, grads)
        opt.step()
        together.step(grads)
    together.reached(params)
    if theirs is torch.optim.ASGD:
        for run in together.runs.values():
            close(run.evaluated(), {path: opt.state[p]["ax"] for path, p in params.items()})


@pytest.mark.not_simulated("sparse tensors")
@every_way
@pytest.mark.parametrize(
    ("preset", "theirs", "options"),
    [
        (gtx.sparse_adam, torch.optim.SparseAdam, {}),
        (
            gtx.sparse_adam,
            torch.optim.SparseAdam,
            {"betas": (0.5, 0.6), "eps": 0.1, "maximize": True},
        ),
        (gtx.adagrad, torch.optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_sparse_gradients_match_torch(way, preset, theirs, options):
    start = random_tree({"small": (9, 3), "large": (300, 64)})
    run, params = way(preset(**options), start), torch_params(start)
    opt = theirs(params.values(), **options)
    for step in range(50):
        grads = {}
        for path, p in start.items():
            # Rows repeat, one is stored as zeros, and some steps have none.
            rows = torch.randint(9, (1, step % 5))
            values = torch.randn(step % 5, p.shape[1], dtype=p.dtype)
            values[:1] = 0
            grads[path] = torch.sparse_coo_tensor(rows, values, p.shape, check_invariants=True)
        give(params, grads)
        opt.step(), run.step(grads)
    close(run.params, params)


def test_five_stages_match_a_hand_written_loop():
    start = random_tree(WITH_LARGE)
    together, by_hand = Together(WAYS, five_stages(), start), FiveStagesByHand(torch_params(start))
    for grads in gradients(100, WITH_LARGE):
        give(by_hand.params, grads)
        by_hand.step()
        together.step(grads)
    together.reached(by_hand.params)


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
