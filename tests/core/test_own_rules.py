"""A user's `Rule`, and a user's pair of functions."""

import pytest
import torch

import gradtx as gtx
from tests.rows.basic import average_init, average_update
from tests.ways import InPlace, cloned, close, every_way, identical, tensors


class Lion(gtx.Rule):
    betas: tuple[gtx.Hyper, gtx.Hyper] = gtx.hyper((0.9, 0.99), "[0, 1)", size=2)

    def slots(self, param):
        return {"m": 0.0}

    def apply(self, g, x):
        b1, b2 = x.betas
        return g.lerp(x.m, b1).sign(), {"m": g.lerp(x.m, b2)}


@every_way
def test_a_users_rule(way):
    run = way(gtx.chain(Lion((0.5, 0.5)), gtx.scale_by_lr(0.1)), tensors(p=[0, 0]))
    run.step(tensors(p=[4, 4]))
    close(run.step(tensors(p=[-1, -3]))["p"], [-0.2, 0])


@every_way
def test_a_users_pair_skips_missing_gradients(way):
    tx = gtx.chain(gtx.transform(average_init, average_update), gtx.sgd(1.0))
    run = way(tx, tensors(a=0, b=0))
    run.step(tensors(a=4, b=4))
    run.step(tensors(a=None, b=0))
    close(run.step(tensors(a=0, b=0), mix=0.0), tensors(a=-4, b=-4))


@every_way
def test_a_pair_that_raises_changes_nothing(way):
    def update(grads, state, params, *, loss):
        return {path: g / float(loss) for path, g in grads.items()}, state

    run = way(
        gtx.chain(gtx.trace(0.5), gtx.transform(lambda p: {}, update), gtx.sgd(1)), tensors(p=0)
    )
    run.step(tensors(p=2), loss=2)
    before = cloned((dict(run.params), run.state))
    with pytest.raises(TypeError, match="needs the input 'loss'"):
        run.step(tensors(p=2))
    with pytest.raises(ValueError, match="could not convert"):
        run.step(tensors(p=2), loss="high")
    identical((dict(run.params), run.state), before)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g: g.mul_(2), "must be pure"),
        (lambda g: g + torch.randn_like(g), "must be pure"),
    ],
)
def test_the_engine_refuses_a_rule_that_it_would_get_wrong(body, message):
    class Bad(gtx.Rule):
        def apply(self, g, x):
            return body(g), {}

    run = InPlace(Bad(), tensors(p=[1, 2]))
    with pytest.raises(ValueError, match=message):
        run.step(tensors(p=[1, 2]))
    close(run.params["p"], [1, 2])
