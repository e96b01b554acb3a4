"""The masters that an `Optimizer` keeps by default, and setting them."""

import copy

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import (
    cloned,
    close,
    give,
    gradients,
    identical,
    random_tree,
    saved_and_loaded,
    torch_params,
)

F32, BF16 = torch.float32, torch.bfloat16
DTYPES = pytest.mark.parametrize("dtype", [BF16, torch.float16])
FUSED = pytest.mark.parametrize("fused", [False, None])


def as_dtype(tree, dtype):
    return {path: None if t is None else t.detach().to(dtype) for path, t in tree.items()}


def built(tx, dtype=BF16, start=None, **options):
    params = torch_params(as_dtype(start or random_tree(dtype=dtype), dtype))
    return params, gtx.Optimizer(params.items(), tx, **options)


def train(params, opt, steps=3, exact_in=BF16):
    for grads in gradients(steps, dtype=exact_in):
        give(params, as_dtype(grads, next(iter(params.values())).dtype))
        opt.step()


def bytes_of(opt):
    tensors = [t for entry in opt.state_dict()["state"].values() for t in entry.values()]
    return sum(t.nbytes for t in tensors if t.ndim)


@FUSED
@DTYPES
def test_plain_adamw_follows_torchs_in_float32_also_when_resumed(dtype, fused):
    params, opt = built(gtx.adamw(), dtype, fused=fused)
    theirs = torch_params(as_dtype(params, F32))
    peer = torch.optim.AdamW(theirs.values())
    for _ in range(3):
        train(params, opt, 5, dtype), train(theirs, peer, 5, dtype)
        saved = saved_and_loaded(opt.state_dict())
        params, opt = built(gtx.adamw(), dtype, params, fused=fused)
        assert not opt.load_state_dict(saved)
    close(opt.master_params(), theirs, 2e-6)
    identical(cloned(params), as_dtype(opt.master_params(), dtype))


@pytest.mark.parametrize("tx", [gtx.prodigy(), gtx.dog()])
def test_rules_that_start_with_tiny_steps_get_going(tx):
    p = nn.Parameter(torch.tensor([1.5], dtype=BF16))
    opt = gtx.Optimizer([p], tx)
    for _ in range(400):
        p.grad = p.detach().clone()
        opt.step()
    assert p.abs() < 0.1


@pytest.mark.parametrize(
    ("tx", "options", "per_element"),
    [
        (gtx.sgd(), {}, 2),
        (gtx.sgd(), {"master_weights": False}, 0),
        (gtx.chain(gtx.sgd(), gtx.keep_master_weights(24)), {}, 1),
        (gtx.chain(gtx.sgd(), gtx.round_stochastically()), {}, 0),
        (gtx.chain(gtx.sgd(), gtx.masked(gtx.round_stochastically(), "a")), {}, 1),
        (gtx.chain(gtx.freeze("a"), gtx.sgd()), {}, 1),
    ],
)
def test_what_they_take(tx, options, per_element):
    params, opt = built(tx, start={"a": torch.ones(8), "b": torch.ones(8)}, **options)
    give(params, params)
    opt.step()
    assert bytes_of(opt) == per_element * 16


def test_turned_off_small_updates_are_lost():
    cls = gtx.optimizer_class(gtx.sgd)
    p = nn.Parameter(torch.ones(2, dtype=BF16))
    opt = cls([p], lr=1e-3, master_weights=False)
    for twin in (opt, type(opt)([p], **opt.defaults)):
        for _ in range(10):
            p.grad = torch.ones_like(p)
            twin.step()
    assert (p == 1).all() and "master_weights=False" in repr(copy.deepcopy(opt))
    with pytest.raises(TypeError, match="master_weights must be True or False"):
        gtx.Optimizer([p], gtx.sgd(), master_weights="false")


def test_a_float32_checkpoint_is_as_it_was():
    params, opt = built(gtx.adamw(), F32)
    train(params, opt)
    saved = opt.state_dict()
    assert saved["param_groups"][0]["gradtx"]["version"] == 1
    assert list(saved["state"][0]) == ["step", *(f"scale_by_adam/{k}" for k in ("count", "m", "v"))]


@pytest.mark.parametrize(("dtype", "options"), [(F32, {}), (BF16, {"master_weights": False})])
def test_a_checkpoint_moves_between_runs_with_and_without_them(dtype, options):
    (params, opt), (others, bare) = built(gtx.adamw()), built(gtx.adamw(), dtype, **options)
    train(params, opt), train(others, bare)
    size = bytes_of(bare)
    assert not bare.load_state_dict(opt.state_dict())
    assert bytes_of(bare) == size
    assert not opt.load_state_dict(bare.state_dict())
    identical(opt.master_params(), as_dtype(params, F32))


def test_they_outlast_a_change_of_chain_and_stay_out_of_the_functional_state():
    params, opt = built(gtx.adamw())
    train(params, opt)
    masters = opt.master_params()
    for tx in (gtx.chain(gtx.adamw(), gtx.keep_master_weights()), gtx.adamw(0.1)):
        assert not opt.set_chain(tx)
        identical(opt.master_params(), masters)
    state = opt.functional_state()
    opt.tx.update(cloned(params), state, cloned(params))
    opt.load_functional_state(state)
    identical(opt.functional_state(), state)
    assert type(opt.to_torch()) is torch.optim.AdamW


def test_they_follow_a_model_that_is_cast_or_unfrozen_later():
    model = nn.Linear(2, 2)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias).requires_grad_(False)
    opt = gtx.Optimizer(model, gtx.sgd(2.0**-12))
    model.bfloat16()
    for _ in range(2):
        model(torch.ones(2, dtype=BF16)).sum().backward()
        opt.step(), opt.zero_grad()
        model.requires_grad_(True)
    expected = {"weight": torch.full((2, 2), 1 - 2.0**-11), "bias": torch.full((2,), 1 - 2.0**-12)}
    identical(opt.master_params(), expected)


@DTYPES
@pytest.mark.parametrize("steps", [0, 2])
def test_loading_float32_weights_sets_the_masters(dtype, steps):
    (params, opt), weights = built(gtx.adamw(), dtype), random_tree(dtype=F32, seed=3)
    weights["visual.w"][0, 0] = -torch.inf
    train(params, opt, steps)
    moments = opt.functional_state()
    opt.load_master_params({**weights, "a buffer": torch.ones(1)})
    identical(cloned(params), as_dtype(weights, dtype))
    identical(opt.functional_state(), moments)
    assert bool(opt.state) == bool(steps)  # A distributed checkpoint's first step needs it empty.
    opt.load_state_dict(saved_and_loaded(opt.state_dict()))
    torch.testing.assert_close(opt.master_params(), weights, rtol=2**-23, atol=0)


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_float32_run_goes_on_in_16_bits_with_all_its_digits(weights_first, steps):
    (theirs, wide), (params, opt) = built(gtx.adamw(), F32), built(gtx.adamw())
    train(theirs, wide, steps)
    loads = [lambda: opt.load_master_params(theirs), lambda: opt.load_state_dict(wide.state_dict())]
    for load in loads if weights_first else reversed(loads):
        load()
    close(opt.master_params(), theirs, 1e-7)
    train(params, opt), train(theirs, wide)
    close(opt.master_params(), theirs, 1e-6)


@pytest.mark.parametrize(
    "tx",
    [
        gtx.schedule_free_adamw(),
        gtx.dog(),
        gtx.chain(gtx.add_proximal_term(10.0), gtx.sgd(0.01)),
        gtx.lookahead(gtx.sgd(0.01), 2),
    ],
)
def test_copies_of_the_weights_start_from_the_masters(tx):
    weights = random_tree(dtype=F32)
    (params, opt), (theirs, wide) = built(tx), built(tx, F32, weights)
    opt.load_master_params(weights)
    train(params, opt), train(theirs, wide)
    close(opt.master_params(), theirs, 1e-6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: weights.pop("text.w"), "no tensor for 'text.w'"),
        (lambda weights: weights.update({"text.w": torch.ones(2)}), "'text.w' is .* but got"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(spoil, message):
    (params, opt), weights = built(gtx.adamw()), random_tree(dtype=F32, seed=3)
    train(params, opt)
    before = opt.master_params()
    spoil(weights)
    with pytest.raises(ValueError, match=message):
        opt.load_master_params(weights)
    identical(opt.master_params(), before)
