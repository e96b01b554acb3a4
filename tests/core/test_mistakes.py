"""Mistakes in a user's rule or chain are caught the same way on every path."""

import warnings

import pytest
import torch
from torch.func import grad, vmap

import gradtx as gtx
from tests.ways import Adapter, InPlace, cloned, close, every_way, identical, tensors


def stepping(way, rule):
    return way(gtx.chain(rule, gtx.sgd(1.0)), tensors(p=[1, 2])).step(tensors(p=[1, 2]))


@every_way
def test_update_in_place_of_apply(way):
    class Optaxish(gtx.Rule):
        def update(self, g, x):
            return 2 * g, {}

    with pytest.raises(TypeError, match=r"Optaxish defines update.*apply"):
        stepping(way, Optaxish())


@every_way
def test_a_slot_named_like_a_hyperparameter(way):
    class Shadowed(gtx.Rule):
        momentum: gtx.Hyper = gtx.hyper(0.9)

        def slots(self, param):
            return {"momentum": 0.0}

        def apply(self, g, x):
            return g + x.momentum, {}

    with pytest.raises(ValueError, match=r"x\.momentum would be both a hyperparameter and a slot"):
        stepping(way, Shadowed())


@every_way
@pytest.mark.parametrize("body", [lambda g: g, lambda g: g - g.mean()], ids=["fused", "whole"])
def test_a_derived_value_that_nothing_reads(way, body):
    class Misspelt(gtx.Rule):
        def shared(self):
            return {"total": 0.0}

        def derive(self, x):
            return {"totl": x.total + 1, "read": x.total + 1}

        def apply(self, g, x):
            return body(g) * x.read, {}

    with pytest.warns(UserWarning, match="derive returns 'totl', which"):
        stepping(way, Misspelt())


class Overwriting(gtx.Rule):
    target: str

    def slots(self, param):
        return {"m": 0.0}

    def shared(self):
        return {"n": 0.0}

    def derive(self, x):
        return {"n": x.n.add_(1) if self.target == "n" else x.n + 1}

    def apply(self, g, x):
        if self.target != "n":
            (g if self.target == "g" else getattr(x, self.target)).add_(1)
        return g, {}


@every_way
@pytest.mark.parametrize("target", ["g", "m", "param", "n"])
def test_a_rule_that_overwrites_is_refused_and_spoils_nothing(way, target):
    run, grads = (
        way(gtx.chain(Overwriting(target), gtx.sgd(1.0)), tensors(p=[1, 2])),
        tensors(p=[1, 2]),
    )
    before = cloned((dict(run.params), run.state, grads))
    for _ in range(2):
        with pytest.raises(ValueError, match="must be pure"):
            run.step(grads)
    identical((dict(run.params), run.state, grads), before)


@pytest.mark.parametrize("under", [vmap, grad])
def test_and_so_under_torch_func(under):
    tx = Overwriting("m")
    with pytest.raises(ValueError, match=r"overwrites x\.m"):
        under(lambda p: tx.update(p, tx.init(p), p)[0].sum())(torch.ones(2, 3))


def test_hidden_draws_are_refused_where_they_would_be_replayed():
    class Hidden(gtx.Rule):
        def apply(self, g, x):
            return g + torch.randn_like(g), {}

    with pytest.raises(ValueError, match=r"must be pure.*x\.normal"):
        stepping(InPlace, Hidden())
    tx, p = Hidden(), torch.zeros(3)
    assert not torch.equal(tx.update(p, {}, p)[0], tx.update(p, {}, p)[0])


@every_way
def test_an_lr_that_is_not_the_rate_keeps_its_value(way):
    class Inner(gtx.Rule):
        lr: gtx.Hyper = gtx.hyper(0.9, group=True)

        def apply(self, g, x):
            return g * x.lr, {}

    run = way(gtx.chain(Inner(), gtx.scale_by_lr(0.01)), tensors(p=0))
    close(run.step(tensors(p=5))["p"], -0.045)


@every_way
def test_decay_after_the_sign_has_flipped(way):
    tx = gtx.chain(gtx.scale_by_adam(), gtx.scale(-0.1), gtx.add_decayed_weights(0.1))
    with pytest.raises(ValueError, match="grow the weights"):
        way(tx, tensors(p=1))


def test_maximizing_is_no_such_mistake():
    flipped = gtx.chain(gtx.scale(-1.0), gtx.add_decayed_weights(0.1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Adapter(gtx.adam(0.1, weight_decay=0.1, maximize=True), tensors(p=1))
        gtx.chain(flipped, gtx.scale(-0.1)).init(tensors(p=1))
        gtx.wrap(torch.optim.SGD([torch.ones(1, requires_grad=True)]), flipped)


def test_an_unknown_role_is_refused_but_a_field_may_have_that_name():
    class Vague(gtx.Rule):
        role = "clipping"

    class Distilled(gtx.Rule):
        role: str = "student"

    with pytest.raises(ValueError, match="role 'clipping'; use 'clip'"):
        Vague().init(tensors(p=0))
    assert Distilled().init(tensors(p=0)) == {}


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda: gtx.multi_transform, "partition"),
        (lambda: gtx.MultiSteps, "accumulate"),
        (lambda: gtx.adam(learning_rate=0.1), "learning_rate= is lr="),
        (lambda: gtx.adamw(0.1, b1=0.8), "b1= is part of the tuple betas="),
        (lambda: gtx.scale_by_adam(b2=0.8), "b2= is part of the tuple betas="),
        (lambda: gtx.trace(decay=0.9), "decay= is momentum="),
        (lambda: gtx.polyak_sgd().update({}, gtx.polyak_sgd().init({}), {}, value=1), "is loss="),
    ],
)
def test_optaxs_spelling_gives_ours(call, ours):
    with pytest.raises((AttributeError, TypeError), match=ours):
        call()


def rule_with(base=gtx.Rule, **members):
    return type("Mine", (base,), members)


def doubled(self, g, x):
    return 2 * g, {}


@every_way
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"aply": doubled}, "defines aply, which a chain never calls"),
        ({"apply": doubled, "inputs": ("loss",)}, "inputs must be a dict"),
        ({"apply": doubled, "slots": {"m": 0.0}}, "slots must be a method"),
        ({"measure": lambda self, g, x: {"n": g.norm()}}, r"measure must return .*Norm"),
        ({"apply": lambda self, g, x: (x.raw_grad, {})}, r"declare needs = \('raw_grad',\)"),
    ],
)
def test_a_slip_is_named(way, members, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        stepping(way, rule_with(**members)())


def test_a_descent_needs_apply():
    with pytest.raises(TypeError, match="uphill"):
        rule_with(gtx.Descent)(0.1).init(tensors(p=0))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("body", [lambda g: g, lambda g: g.mean() + 0 * g], ids=["fused", "whole"])
def test_a_rate_that_is_read_from_self_cannot_be_changed(body, fused):
    tx = rule_with(gtx.Descent, apply=lambda self, g, x: (-self.lr * body(g), {}))(0.1)
    run = Adapter(tx, tensors(p=[1]), fused)
    close(run.step(tensors(p=[1]))["p"], [0.9])
    run.opt.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match=r"use x\.lr, not self\.lr"):
        run.step(tensors(p=[1]))
    close(run.params["p"], [0.9])


@every_way
@pytest.mark.parametrize("returned", [(), ("v",)])
@pytest.mark.parametrize("body", [lambda g: g, lambda g: g - g.mean()], ids=["fused", "whole"])
def test_a_slot_that_is_not_returned(way, returned, body):
    mine = rule_with(
        slots=lambda self, param: {"m": 0.0, "v": 0.0},
        apply=lambda self, g, x: (body(g) + x.m + x.v, dict.fromkeys(returned, g)),
    )
    with pytest.raises(ValueError, match="does not return 'm'"):
        stepping(way, mine())


@every_way
def test_a_function_that_changes_its_state_in_place(way):
    def update(grads, state, params):
        state["seen"].add_(1)
        return grads, state

    run = way(gtx.transform(lambda params: {"seen": torch.zeros(())}, update), tensors(p=[1]))
    with pytest.raises(ValueError, match=r"overwrites the state's .*seen"):
        run.step(tensors(p=[1]))
    close(run.params["p"], [1])


@every_way
@pytest.mark.filterwarnings("error")
def test_what_is_no_slip_runs_quietly(way):
    class Fine(gtx.Descent):
        reports = "leaves"

        def slots(self, param):
            return {"origin": param}

        def derive(self, x):
            return {"leaves": x.total(1.0), "size_of_step": x.lr}

        def apply(self, g, x):
            return x.origin - x.size_of_step * x.leaves * g, {}

    neutral = rule_with(role="neutral", apply=lambda self, g, x: (g, {}))()
    run = way(gtx.chain(gtx.accumulate(Fine(0.5), 1), neutral), tensors(p=1, q=0))
    close(run.step(tensors(p=3, q=0))["p"], -1)


@every_way
def test_a_stateless_function_cannot_spoil_the_gradients(way):
    tx, grads = gtx.stateless(lambda u, _: {k: g.mul_(-2) for k, g in u.items()}), tensors(p=[1])
    close(way(tx, tensors(p=[0])).step(grads)["p"], [-2])
    close(grads["p"], [1])


@every_way
def test_a_wrapped_chain_may_name_a_leaf_that_has_no_gradient(way):
    parts = gtx.label({"first": "p"}, default="rest")
    inner = gtx.partition({"first": gtx.adam(1.0), "rest": gtx.sgd(0.5, 0.5)}, parts)
    run = way(gtx.transform(inner.init, lambda *args: inner.update(*args)), tensors(p=0, q=0))
    run.step({**tensors(q=2), "p": None})
    after = run.step(tensors(p=1e9, q=2))
    close(after["p"], -1)
    close(after["q"], -2.5)
