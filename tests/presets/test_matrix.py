"""Adafactor and Muon against torch.optim, and what holds for all rules that use shapes."""

import pytest
import torch

import gradtx as gtx
from tests.peers import RANKS
from tests.rows.matrix import ROWS
from tests.ways import (
    F64,
    UNFUSED,
    Pure,
    Together,
    close,
    give,
    gradients,
    identical,
    over_sets,
    random_tree,
    torch_params,
    unfused_ways,
)

MATRICES = {"wide": (4, 6), "tall": (9, 3), "square": (5, 5), "row": (1, 4)}


def matches_torch(ways, ours, theirs, shapes=RANKS):
    """`theirs` makes a list of optimizers from `{path: parameter}`."""
    together, params = Together(ways, ours, random_tree(shapes)), torch_params(random_tree(shapes))
    optimizers = theirs(params)
    for grads in gradients(50, shapes):
        together.step(grads)
        give(params, grads)
        for opt in optimizers:
            opt.step()
    together.reached(params, 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.0},
        {"lr": 0.5, "weight_decay": 0.1},
        {"beta2_decay": -0.3},
        {"eps": (1.5, 1e-3)},
        {"eps": (None, 2.0)},
        {"d": 1.2},
        {"maximize": True, "weight_decay": 0.1},
    ],
    ids=str,
)
@over_sets(UNFUSED, usual=["adapter"])
@pytest.mark.cases(4)
def test_adafactor_is_torch(ways, options):
    ours = gtx.adafactor(**options)
    matches_torch(ways, ours, lambda p: [torch.optim.Adafactor(p.values(), **options)])


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_groups_and_schedulers_drive_the_rate(name):
    own = {"d": 1.5} if name == "Adafactor" else {"momentum": 0.5}

    def final(make):
        params = torch_params(random_tree(MATRICES))
        first, *rest = params.values()
        opt = make([{"params": [first], "lr": 0.9, "weight_decay": 0.2, **own}, {"params": rest}])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 20)
        for grads in gradients(30, MATRICES):
            give(params, grads)
            opt.step()
            scheduler.step()
        return params

    ours = final(lambda groups: gtx.Optimizer(groups, getattr(gtx, name.lower())(0.4), fused=False))
    close(ours, final(lambda groups: getattr(torch.optim, name)(groups, 0.4)), 1e-9)


def test_adafactor_can_factor_the_largest_axes():
    shapes = {"w": (5, 4, 2, 3)}
    run = Pure(gtx.adafactor(factored_axes="largest"), random_tree(shapes))
    moved = torch_params({"w": run.params["w"].permute(2, 3, 0, 1)})
    opt = torch.optim.Adafactor(moved.values())
    for grads in gradients(50, shapes, gaps=False):
        run.step(grads)
        give(moved, {"w": grads["w"].permute(2, 3, 0, 1)})
        opt.step()
    close(run.params["w"].permute(2, 3, 0, 1), moved["w"], 1e-9)


def test_adafactor_treats_a_small_matrix_as_a_vector():
    shapes = {"w": (3, 8)}
    run = Pure(gtx.adafactor(min_dim_size_to_factor=4), random_tree(shapes))
    flat = torch_params({"w": run.params["w"].flatten()})
    opt = torch.optim.Adafactor(flat.values())
    for grads in gradients(50, shapes, gaps=False):
        run.step(grads)
        give(flat, {"w": grads["w"].flatten()})
        opt.step()
    close(run.params["w"].flatten(), flat["w"], 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "weight_decay": 0.0},
        {"momentum": 0.3},
        {"nesterov": False},
        {"ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 8},
        {"eps": 3.0},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
    ],
    ids=str,
)
@over_sets(UNFUSED, usual=["adapter"])
def test_muon_is_torch_down_to_its_bfloat16_rounding(ways, options):
    ours = gtx.muon(**options)
    matches_torch(ways, ours, lambda p: [torch.optim.Muon(p.values(), **options)], MATRICES)


@pytest.mark.parametrize("chosen", [False, True])
@over_sets(UNFUSED, usual=["adapter"])
def test_muon_leaves_the_rest_to_adamw(ways, chosen):
    options = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3} if chosen else {}
    ours = {f"adamw_{key}": value for key, value in options.items()}
    ours |= {"matrices": "matrix", "adamw_lr_ratio": 0.1} if chosen else {}
    hidden = ["matrix"] if chosen else ["matrix", "head"]

    def theirs(params):
        rest = [p for path, p in params.items() if path not in hidden]
        adamw = torch.optim.AdamW(rest, 0.002 if chosen else 0.02, **options)
        return torch.optim.Muon([params[path] for path in hidden], 0.02), adamw

    matches_torch(ways, gtx.muon(0.02, **ours), theirs, {**RANKS, "head": (2, 4)})


@pytest.mark.parametrize("kind", [float, lambda value: torch.tensor(value, dtype=F64)])
def test_muon_in_float64_maps_each_singular_value(kind):
    a, b, c = 3.4445, -4.775, 2.0315
    tx = gtx.scale_by_muon(ns_coefficients=(kind(a), b, c), ns_dtype=F64)
    params = random_tree(MATRICES)
    state, m = tx.init(params), dict.fromkeys(params, 0.0)
    for grads in gradients(50, MATRICES, gaps=False):
        updates, state = tx.update(grads, state, params)
        for path, g in grads.items():
            m[path] = 0.95 * m[path] + 0.05 * g
            u, s, vh = torch.linalg.svd(0.95 * m[path] + 0.05 * g, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = a * s + b * s**3 + c * s**5
            close(updates[path], u * s @ vh * max(1, g.shape[0] / g.shape[1]) ** 0.5, 1e-9)


def test_bad_input_is_named():
    for tx in (gtx.scale_by_muon(), gtx.muon(matrices="*")):
        with pytest.raises(ValueError, match="cannot orthogonalize 'bias'"):
            tx.init({"w": torch.ones(2, 2), "bias": torch.ones(2)})
    with pytest.raises(ValueError, match="adamw_lr_ratio"):
        gtx.muon(adamw_lr_ratio=-1)
    with pytest.raises(TypeError, match=r"eps\[1\]"):
        gtx.adafactor(eps=(None, None))


@unfused_ways
@pytest.mark.parametrize("name", ROWS)
def test_empty_leaves_and_zero_gradients_stay_finite(way, name):
    shapes = {"visual.w": (0, 3), "a": (3, 0), "b": (0,), "c": (2, 0, 2), "d": (1, 1), "e": (3, 4)}
    run = way(ROWS[name].tx, random_tree(shapes, torch.float32))
    for size in (0.0, 0.0, 1.0, 0.0):
        params = run.step(random_tree(shapes, torch.float32, scale=size))
        assert all(p.isfinite().all() for p in params.values())


@unfused_ways
@pytest.mark.parametrize("name", ["galore", "shampoo", "soap"])
def test_a_skipped_nan_does_not_reach_a_decomposition(way, name):
    tx = gtx.skip_nonfinite(ROWS[name].tx)
    clean, run = way(tx, random_tree()), way(tx, random_tree())
    for grads in gradients(4, gaps=False):
        run.step(random_tree(scale=torch.nan))
        identical(run.step(grads), clean.step(grads))


@pytest.mark.parametrize("slow_bfloat16", [False, True])
def test_large_matrices_follow_torchs_muon_on_any_processor(slow_bfloat16, monkeypatch):
    monkeypatch.setattr("gradtx.transforms.muon._SLOW_BFLOAT16", slow_bfloat16)
    grads = random_tree({"a": (64, 96), "b": (64, 96), "tall": (80, 64)}, torch.float32)
    ours, theirs = [[torch.zeros_like(g, requires_grad=True) for g in grads.values()] for _ in "ab"]
    for params, opt in (
        (ours, gtx.Optimizer(ours, gtx.muon(0.1))),
        (theirs, torch.optim.Muon(theirs, 0.1)),
    ):
        for param, grad in zip(params, grads.values(), strict=True):
            param.grad = grad
        opt.step()
    assert all(torch.dist(a, b) < 0.02 * b.norm() for a, b in zip(ours, theirs, strict=True))
