"""A user's `Rule`, and a user's pair of functions."""

from typing import NamedTuple

import pytest
import torch

import gradtx as gtx
from tests.rows.basic import average_init, average_update
from tests.ways import (
    Adapter,
    Pure,
    cloned,
    close,
    every_way,
    gradients,
    identical,
    random_tree,
    tensors,
)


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


class SignDescent(gtx.Descent):
    def apply(self, g, x):
        return -x.lr * g.sign(), {}


def test_a_scheduler_drives_a_users_rate():
    run = Adapter(SignDescent(0.4), tensors(p=0))
    scheduler = torch.optim.lr_scheduler.StepLR(run.opt, 1, gamma=0.5)
    for _ in range(3):
        run.step(tensors(p=7))
        scheduler.step()
    close(run.params["p"], -0.7)
    close(run.metrics()["lr"], 0.1)


def test_the_order_checks_see_a_users_role():
    class Tanh(gtx.Rule):
        role = "clip"

        def apply(self, g, x):
            return g.tanh(), {}

    with pytest.raises(ValueError, match="two learning rates"):
        gtx.chain(SignDescent(0.1), gtx.scale_by_lr(0.1)).init(tensors(p=0))
    term = gtx.add_proximal_term(0.1)
    assert gtx.insert_after_clipping(gtx.chain(Tanh(), gtx.sgd(1.0)), term).txs[:2] == (
        Tanh(),
        term,
    )


@every_way
def test_a_users_gate_and_follower(way):
    class EveryOther(gtx.Gate):
        clocked = True

        def derive(self, x):
            return {"open": x.step % 2 == 0}

    class Downhill(gtx.Follower):
        def apply(self, g, x):
            return torch.where(g * x.grad < 0, g, 0.0), {}

    run = way(EveryOther(Downhill(gtx.sgd(1.0, momentum=0.5))), tensors(p=[0, 0]))
    for grad in ([4, 4], [9, 9], [-1, 1]):
        run.step(tensors(p=grad))
    close(run.params["p"], [-4, -7])


@every_way
def test_a_users_rule_knows_its_leaf_and_reports(way):
    class ByLeaf(gtx.Rule):
        reports = ("total",)

        def covers(self, path, param):
            return path != "c"

        def constants(self, path, param):
            return {"rank": param.ndim}

        def derive(self, x):
            return {"total": x.total(x.rank)}

        def apply(self, g, x):
            return g * x.rank * (10 if x.path == "b" else 1), {}

    start = tensors(a=[0], b=[0], c=[[0]], d=[[0]])
    run = way(gtx.chain(ByLeaf(), gtx.sgd(1.0)), start)
    stepped = run.step({k: p + 1 for k, p in start.items()})
    close(stepped, tensors(a=[-1], b=[-10], c=[[-1]], d=[[-2]]))
    close(run.metrics()["total"], 4)


@every_way
def test_a_users_draws_are_independent_and_the_same_every_way(way):
    class Noisy(gtx.Rule):
        seed: int = gtx.kit.seed_field()
        role = "signed"
        draws = 2

        def apply(self, g, x):
            return x.normal() + x.uniform(1), {}

    zeros = {"p": torch.zeros(20_000)}
    run, oracle = way(Noisy(3), zeros), Pure(Noisy(3), zeros)
    for _ in range(2):
        close(run.step(zeros), oracle.step(zeros), 1e-5)
    close(run.params["p"].mean(), 1.0, 0.03)
    close(run.params["p"].var(), 2 * (1 + 1 / 12), 0.03)


@every_way
def test_arithmetic_on_scalars_is_exact_in_apply(way):
    class Debias(gtx.Rule):
        beta: gtx.Hyper = gtx.hyper(1 - 1e-9)
        counts = True

        def apply(self, g, x):
            weight = 1 - x.beta**x.count  # In float32 this is 0.
            return g / weight, {}

    run = way(gtx.chain(Debias(), gtx.sgd(1e-9)), tensors(torch.float32, a=[0], b=[0]))
    run.step(tensors(torch.float32, a=[1], b=None))
    close(run.step(tensors(torch.float32, a=[1], b=[1])), tensors(a=[-1.5], b=[-1]), 1e-6)


@every_way
def test_a_rule_may_overwrite_its_own_temporaries(way):
    class Thrifty(gtx.Rule):
        beta: gtx.Hyper = gtx.hyper(0.75)

        def apply(self, g, x):
            weight = 1 - x.beta
            weight.mul_(2)
            return (g + 1).mul_(weight + 1), {}

    run = way(gtx.chain(Thrifty(), gtx.sgd(1.0)), tensors(a=[0], b=[0]))
    run.step(tensors(a=[1], b=[3]))
    close(run.step(tensors(a=[1], b=[3])), tensors(a=[-6], b=[-12]))


INNER = gtx.chain(
    gtx.add_decayed_weights(0.1, "*.bias"), gtx.adam(0.1), gtx.scale_by_input("gain", mask="text.*")
)


@every_way
def test_a_transforms_own_methods_are_a_pair(way):
    run, direct = (
        way(gtx.transform(INNER.init, INNER.update), random_tree()),
        Pure(INNER, random_tree()),
    )
    for n, grads in enumerate(gradients(6)):
        if n == 3:
            run.tx = gtx.transform(INNER.init, INNER.update)
            run.resume()
        close(run.step(grads, gain=0.5), direct.step(grads, gain=0.5))


class Counted(NamedTuple):
    inner: object
    calls: int
    nothing: None = None


@every_way
@pytest.mark.parametrize("inner", [gtx.sgd(1.0, momentum=0.5), gtx.scale(-1.0)], ids=str)
def test_a_wrapper_as_optax_writes_them(way, inner):
    def update(grads, state, params, **inputs):
        updates, after = inner.update(grads, state.inner, params)
        factor = inputs["boost"] / (state.calls + 1)
        return {k: u * factor for k, u in updates.items()}, Counted(after, state.calls + 1)

    run = way(
        gtx.transform(lambda params: Counted(inner.init(params), 0), update), tensors(a=0, b=0)
    )
    run.step(tensors(a=4, b=4), boost=1)
    run.resume()
    second = 4 if inner == gtx.scale(-1.0) else 6
    close(run.step(tensors(a=4, b=None), boost=2), tensors(a=-4 - second, b=-4))
