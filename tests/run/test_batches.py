"""Stages that do not fuse: their batches, their memory, and a failure part way."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import gradtx as gtx
from gradtx.step.whole import batches
from tests.ways import (
    Adapter,
    InPlace,
    Pure,
    cloned,
    close,
    gradients,
    identical,
    in_place_ways,
    random_tree,
)

SHAPES = {f"w{n}": (6, 4) if n % 2 else (3, 5) for n in range(8)} | {"bias": (5,)}
#: Each of these fills a batch on the CPU.
LARGE = {name: (512, 512) for name in "abc"}


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "capacity", lambda device, costly: 50)


class Spread(gtx.Rule):
    counts = True

    def slots(self, param):
        return {"mean": param.new_zeros(param.shape[-1])}

    def measure(self, g, x):
        return {"first": gtx.Sum(g[0] * g[0])}

    def apply(self, g, x):
        mean = x.mean + (g.reshape(-1, g.shape[-1]).mean(0) - x.mean) / x.count
        return (g - mean) / x.first, {"mean": mean}


def chains(rate):
    muon = gtx.normuon(rate, ns_dtype=None)
    return [
        gtx.chain(gtx.clip_by_global_norm(1.0), muon),
        gtx.accumulate(gtx.chain(muon, gtx.track_norm("size")), 2),
        gtx.skip_nonfinite(gtx.chain(gtx.centralize(), Spread(), gtx.trace(0.5), muon)),
        gtx.chain(gtx.stateless(lambda u, p: u), gtx.adafactor(rate)),
        gtx.shampoo(rate, eps=0.1, precondition_every=2, graft=gtx.scale_by_sm3()),
        gtx.store_state(muon, "int8"),
    ]


@in_place_ways
@pytest.mark.parametrize("n", range(6))
@pytest.mark.cases(12)
def test_many_batches_give_what_single_leaves_do(way, n, small_batches):
    tx = chains(lambda step: 0.1 + 0 * step)[n]  # With a function, it shares no cached program.
    reference, run = Pure(tx, random_tree(SHAPES)), way(tx, random_tree(SHAPES))
    for grads in gradients(4, SHAPES):
        close(run.step(grads), reference.step(grads), 1e-6 if n == 5 else 1e-9)


def calls(run, grads, *names):
    run.step(grads)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run.step(grads)
    return sum(event.name.removeprefix("aten::") in names for event in profiler.events())


@pytest.mark.cpu_only
def test_leaves_of_one_shape_share_their_products():
    class Gram(gtx.Rule):
        def apply(self, g, x):
            return g @ g.T @ g, {}

    params = random_tree({k: shape for k, shape in SHAPES.items() if k != "bias"})
    assert calls(InPlace(gtx.muon(), params, True), params, "bmm", "baddbmm") == 2 * 5 * 3
    assert calls(InPlace(Gram(), params, True), params, "bmm") == 2 * 2
    text = gtx.chain(gtx.clip(1.0), gtx.muon()).explain(params)
    assert "apply on matrices" in text and "does not fuse" not in text


@in_place_ways
def test_a_rule_that_vmap_cannot_follow_gets_single_leaves(way):
    class ByValue(gtx.Rule):
        def apply(self, g, x):
            return g / g.abs().max().item(), {}

    class ByPath(gtx.Rule):
        elementwise = False

        def apply(self, g, x):
            return g * (x.path == "w1"), {}

    params, grads = random_tree(SHAPES), random_tree(SHAPES, seed=1)
    expected = {**params, "w1": params["w1"] + grads["w1"] / grads["w1"].abs().max()}
    close(
        way(gtx.chain(ByValue(), ByPath(), gtx.scale(-1.0), gtx.sgd(1.0)), params).step(grads),
        expected,
    )


class Fragile(gtx.Rule):
    counts = True

    def slots(self, param):
        return {"sum": 0.0}

    def apply(self, g, x):
        if g.flatten()[0] < 0:
            raise torch.linalg.LinAlgError("no convergence")
        return (x.sum + g) / x.count, {"sum": x.sum + g}


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", [InPlace, Adapter])
def test_a_failure_in_a_later_batch_says_what_has_been_stepped(way):
    tx, ones = gtx.chain(Fragile(), gtx.sgd(0.5)), {k: torch.ones(s) for k, s in LARGE.items()}
    run = way(tx, ones, True)
    with pytest.raises(torch.linalg.LinAlgError):  # A first step tries every leaf beforehand.
        run.step({**ones, "c": -ones["c"]})
    identical(dict(run.params), ones)

    run.step(ones)
    before = cloned((run.params, run.state))
    with pytest.raises(torch.linalg.LinAlgError):
        run.step({**ones, "a": -ones["a"]})
    identical((run.params, run.state), before)

    with pytest.raises(
        RuntimeError, match=r"no convergence.*stepped, with their state: 'a', 'b'\."
    ):
        run.step({**ones, "c": -ones["c"]})
    assert [p.mean().item() for p in run.params.values()] == [0.0, 0.0, 0.5]
    run.step({"a": None, "b": None, "c": ones["c"]})
    assert [p.mean().item() for p in run.step(ones).values()] == [-0.5] * 3
