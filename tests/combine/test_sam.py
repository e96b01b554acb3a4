"""Sharpness-aware minimization."""

import jax
import optax
import pytest
import torch

import gradtx as gtx
from tests.peers import RANKS
from tests.presets.test_curvature import descend, optax_result, valley, with_closure
from tests.ways import UNFUSED, Adapter, Pure, close, random_tree, tensors, unfused_ways


def ascent(radius):
    return optax.chain(optax.contrib.normalize(), optax.sgd(radius))


CASES = {
    "default": ({}, ascent(0.05)),
    "rho": ({"rho": 0.2, "sync_period": 3}, ascent(0.2)),
    "stateful": ({"adv_optimizer": gtx.adam(0.01), "sync_period": 4}, optax.adam(0.01)),
    "no-ascent": ({"sync_period": 1}, ascent(0.05)),
}


@pytest.mark.parametrize(("options", "adversary"), CASES.values(), ids=CASES)
@pytest.mark.cases(1)
def test_sam_matches_optax(options, adversary):
    period = options.get("sync_period", 2)
    theirs = optax.contrib.sam(optax.adam(0.01), adversary, period, opaque_mode=True)
    expected = optax_result(
        theirs, valley, lambda fn, *_: {"grad_fn": lambda p, _: jax.grad(fn)(p)}
    )
    tx = gtx.sam(gtx.adam(0.01), **options)
    for way in UNFUSED.values():
        close(descend(way(tx, random_tree(RANKS)), valley, 50, value_fn=valley), expected, 1e-9)
    close(with_closure(tx, random_tree(RANKS), valley, 50), expected, 1e-9)


def bowl(params):
    return sum(p**2 / 2 for p in params.values())


@unfused_ways
@pytest.mark.parametrize("gate", [gtx.chain, gtx.skip_nonfinite])
def test_the_radius_follows_a_schedule(way, gate):
    run, w = way(gate(gtx.sam(gtx.sgd(0.1), rho=lambda step: 0.1 * step)), tensors(w=5.0)), 5.0
    for step in range(4):
        w -= 0.1 * (w + 0.1 * step)
        close(descend(run, bowl, 1, value_fn=bowl), {"w": w})


def test_a_leaf_that_the_ascent_freezes_is_not_moved():
    tx = gtx.sam(gtx.sgd(0.1), gtx.chain(gtx.freeze("b"), gtx.sgd(1.0)))
    close(descend(Pure(tx, tensors(a=1.0, b=1.0)), bowl, 1, value_fn=bowl), {"a": 0.8, "b": 0.9})


def test_a_torch_scheduler_sets_the_inner_rate():
    run = Adapter(gtx.sam(gtx.sgd(0.2), rho=1.0), tensors(w=1.0))
    torch.optim.lr_scheduler.ConstantLR(run.opt, 0.5)
    close(descend(run, bowl, 1, value_fn=bowl), {"w": 0.8})


def test_stages_whose_work_would_be_lost_are_refused():
    tx = gtx.sam(gtx.sgd(0.1))
    before = (gtx.clip_by_global_norm(1.0), gtx.add_proximal_term(0.1))
    for wrong in (*(gtx.chain(stage, tx) for stage in before), gtx.accumulate(tx, 2)):
        with pytest.raises(ValueError, match="move it inside sam's optimizer"):
            wrong.init(tensors(w=1.0))
    with pytest.raises(ValueError, match="rho"):
        gtx.sam(gtx.sgd(0.1), gtx.sgd(0.1), rho=0.1)
