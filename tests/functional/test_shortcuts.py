"""`tx.update` by a program gives what it gives directly, and stays pure."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import optree
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gradtx as gtx
from gradtx.backends.table import CACHED
from gradtx.program import schedule
from gradtx.step import direct
from tests.catalogue import sampled_rows
from tests.ways import F64, Pure, cloned, close, five_stages, identical, random_tree, tensors


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))
    return calls


@pytest.fixture
def direct_updates(monkeypatch):
    return counting(monkeypatch, direct, "update")


def test_a_plain_update_is_not_direct_unless_asked(direct_updates):
    tx, params = five_stages(), random_tree()
    tx.update(params, tx.init(params), params)
    assert not direct_updates
    Pure(tx, params).step(params)
    assert direct_updates


def test_chains_that_differ_in_numbers_share_a_program(monkeypatch, direct_updates):
    params = tensors(p=[0, 0, 0, 0, 0])
    state = gtx.sgd(0.5).init(params)
    gtx.sgd(0.5).update(params, state, params)
    built = counting(monkeypatch, schedule, "_scheduled")
    for lr in (0.25, 2.0):
        close(gtx.sgd(lr).update(tensors(p=[1] * 5), state, params)[0]["p"], [-lr] * 5)
    assert not built and not direct_updates


def test_a_tensor_is_read_at_each_step():
    lr, params = torch.tensor(1.0), tensors(p=[1])
    tx = gtx.sgd(lr)
    for value in (1.0, 3.0):
        lr.fill_(value)
        close(tx.update(params, tx.init(params), params)[0]["p"], [-value])


def test_results_share_no_memory_with_anything():
    tx, params = gtx.chain(gtx.scale_by_optimistic_gradient(), gtx.adam(0.1)), random_tree()
    state = tx.init(params)
    first, second = tx.update(params, state, params), tx.update(params, state, params)
    before = cloned((second, state, params))
    for tensor in optree.tree_leaves(first):
        tensor.add_(1)
    identical((second, state, params), before)
    identical(tx.update(params, state, params), before[0])


def test_threads_share_a_chain():
    tx = gtx.skip_nonfinite(five_stages())

    def train(seed):
        run = Pure(tx, random_tree(seed=seed), fused=True)
        return [run.step(random_tree(seed=seed + n)) for n in range(20)][-1]

    with ThreadPoolExecutor(4) as pool:
        device = torch.get_default_device()

        def on_device(seed):
            with device:
                return train(seed)

        together = list(pool.map(on_device, range(8)))
    identical(together, [train(seed) for seed in range(8)])


@pytest.mark.cpu_only
def test_arguments_that_lie_otherwise_are_noticed():
    tx, p = gtx.sgd(1.0, weight_decay=1.0), torch.ones(2, 3)
    wide = torch.arange(12.0).view(2, 6)
    layouts = [wide[:, :3].clone(), wide[:, ::2], wide[1, :3].expand(2, 3), wide.T[:3].T.clone()]
    for g in (*layouts, torch.ones(2, 3, dtype=torch.cfloat).conj().imag):
        close(tx.update(g, tx.init(p), p)[0], -g - 1)
    with pytest.raises(ValueError, match="has shape"):
        tx.update(torch.ones(3, 2), tx.init(p), p)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "seen_before"), [(0, True), (0, False), (16, False)])
@pytest.mark.parametrize("which", range(3))
def test_a_freed_storage_is_refused(which, size, seen_before):
    tx, g, p = gtx.sgd(1.0, 0.9), torch.ones(9)[1:], torch.ones(8)
    tx = tx if seen_before else gtx.chain(gtx.scale(lambda step: 1.0), tx)
    state = tx.init(p)
    longest = max(optree.tree_leaves(state), key=torch.numel)
    if seen_before:
        tx.update(g, state, p)
    (g, p, longest)[which].untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="has been freed"):
        tx.update(g, state, p)


@pytest.mark.cpu_only
@pytest.mark.parametrize("storage", [None, "int8"])
def test_large_results_go_past_the_cache_unchanged(storage):
    tx = gtx.store_state(gtx.adam(0.1), storage) if storage else gtx.adam(0.1)
    small = {"small": torch.linspace(-1, 1, 77)}
    both = {**small, "large": torch.ones(CACHED + 3)}
    updates, state = tx.update(both, tx.init(both), both)
    assert (updates["large"] + 0.1).abs().max() < 1e-6
    expected, alone = tx.update(small, tx.init(small), small)
    identical(updates["small"], expected["small"])
    identical(state["scale_by_adam"]["v"]["small"], alone["scale_by_adam"]["v"]["small"])


def test_a_branch_without_leaves_reports_its_own_rate():
    tx = gtx.partition({"a": gtx.sgd(0.1), "b": gtx.sgd(0.25)}, gtx.label({}, default="a"))
    params = tensors(p=[1])
    close(tx.metrics(tx.update(params, tx.init(params), params)[1])["lr/b"], 0.25)


def test_a_selector_that_answers_otherwise_is_noticed():
    params = tensors(p=[1])
    tx = gtx.chain(gtx.masked(gtx.scale(2.0), lambda path, p: p.doubled), gtx.sgd(1.0))
    for params["p"].doubled in (False, True):
        close(tx.update(params, tx.init(params), params)[0]["p"], [-1 - params["p"].doubled])


@pytest.mark.parametrize("where", ["schedule", "rule", "input"])
def test_a_derivative_from_outside_the_arguments_gets_through(where):
    h, params = torch.tensor(0.5, dtype=F64, requires_grad=True), tensors(p=[3])

    class Own(gtx.Rule):
        def apply(self, g, x):
            return -g * h, {}

    tx = {"schedule": gtx.sgd(lambda step: h), "rule": Own(), "input": gtx.polyak_sgd()}[where]
    inputs = {"loss": 9 * h} if where == "input" else {}
    update = tx.update(params, tx.init(params), params, **inputs)[0]["p"]
    close(torch.autograd.grad(update.sum(), h)[0], -3)


@pytest.mark.cpu_only
def test_a_tracer_sees_the_work():
    tx, p = gtx.sgd(0.5), torch.ones(2)
    state = tx.init(p)
    traced = make_fx(lambda g: tx.update(g, state, p)[0])(torch.ones(2))
    close(traced(torch.tensor([2.0, 4.0])), [-1, -2])


def test_nothing_is_kept_alive():
    lr, params = torch.tensor(0.1, requires_grad=True), random_tree()
    for _ in range(3):
        gtx.adam(lr).update(params, gtx.adam(lr).init(params), params)
        gtx.adam(lr.detach()).update(params, gtx.adam(0.1).init(params), params)
    references = [weakref.ref(tensor) for tensor in (lr, *params.values())]
    del lr, params
    gc.collect()
    assert not any(reference() is not None for reference in references)


def unrolled(row, h, start):
    tx, params = row.make(h), start
    state = tx.init(params)
    for grads in row.gradients(5, gaps=False):
        grads = {k: g + params[k] for k, g in grads.items()}
        updates, state = tx.update(grads, state, params, **row.inputs)
        params = gtx.apply_updates(params, updates)
    return sum(p.square().sum() for p in params.values())


@sampled_rows
@pytest.mark.cpu_only
def test_a_programs_derivatives_are_those_of_the_direct_way(row):
    if "grad" in row.refuses:
        return
    h = torch.tensor(0.2, dtype=F64, requires_grad=True)
    start = {k: p.requires_grad_() for k, p in random_tree().items()}

    def derivatives():
        loss = unrolled(row, h, start)
        return loss, torch.autograd.grad(loss, [h, *start.values()], materialize_grads=True)

    with gtx.interpreting():
        expected = derivatives()
    torch.testing.assert_close(derivatives(), expected, rtol=1e-12, atol=1e-12)


def test_an_update_that_autograd_follows_is_not_direct(direct_updates):
    tx, params = gtx.adam(0.125), {k: p.requires_grad_() for k, p in random_tree().items()}
    state = tx.init(params)
    for _ in range(5):
        tx.update(cloned(params), state, params)
    assert not direct_updates


def test_steps_can_be_recomputed():
    def loss(remat):
        lr, p = torch.tensor(0.1, dtype=F64, requires_grad=True), tensors(p=[1, 2, 3, 4])["p"]
        tx = gtx.nadam(lr)

        def step(p, state):
            update, state = tx.update(p.sin(), state, p)
            return gtx.apply_updates(p, update), state

        carry = p, tx.init(p)
        for _ in range(4):
            carry = checkpoint(step, *carry, use_reentrant=False) if remat else step(*carry)
        return torch.autograd.grad(carry[0].sum(), lr)[0]

    close(loss(True), loss(False))
