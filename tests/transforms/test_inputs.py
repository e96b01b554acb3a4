"""Trees that come with each step, norms that are only watched, and seeds that are tensors."""

import pytest
import torch
from torch.func import grad, vmap

import gradtx as gtx
from tests.ways import cloned, close, every_way, identical, random_tree, tensors

BOTH = gtx.chain(gtx.add_input("shift"), gtx.scale_by_input("rates"), gtx.sgd(1.0))


@every_way
def test_trees_are_paired_by_path(way):
    run = way(BOTH, tensors(a=[[0, 0], [0, 0]], b=[0], c=[0]))
    shift = {"b": tensors(b=[2])["b"], "a": tensors(a=[[1, 2], [3, 4]])["a"].T}
    rates = tensors(torch.float32, a=0.5, b=[2], c=None, buffer=[1, 2, 3])
    stepped = run.step(tensors(a=[[1, 1], [1, 1]], b=[1], c=None), shift=shift, rates=rates)
    close(stepped, tensors(a=[[-1, -2], [-1.5, -2.5]], b=[-6], c=[0]))


@every_way
def test_the_parameters_themselves_may_be_the_input(way):
    run = way(BOTH, tensors(a=[4], b=[2]))
    swapped = {"a": run.params["b"], "b": run.params["a"]}
    close(run.step(tensors(a=[0], b=[0]), shift=swapped, rates=1), tensors(a=[2], b=[-2]))


@every_way
@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (None, "needs the input 'shift'"),
        ({"q": [1, 2]}, "has no tensor for 'p'"),
        ({"p": [1, 2, 3]}, r"the input shift of 'p' has shape \(3,\)"),
    ],
)
def test_a_tree_that_does_not_fit_changes_nothing(way, shift, message):
    run = way(BOTH, tensors(p=[1, 2]))
    run.step(tensors(p=[1, 2]), shift=0.0, rates=1.0)
    before = cloned((dict(run.params), run.state))
    with pytest.raises((TypeError, ValueError), match=message):
        run.step(tensors(p=[1, 2]), shift=shift and tensors(**shift), rates=1.0)
    identical((dict(run.params), run.state), before)


@pytest.mark.cpu_only
def test_they_fuse():
    assert "torch" not in BOTH.explain(random_tree())


def test_an_optimizer_without_names_takes_a_list_or_a_module():
    model, other = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    expected = [p - 2 * q for p, q in zip(model.parameters(), other.parameters())]
    opt = gtx.Optimizer(model.parameters(), BOTH)
    for shift in (other, list(other.parameters())):
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        opt.step(shift=shift, rates=1.0)
    torch.testing.assert_close(list(model.parameters()), expected)


def test_meta_sgd_learns_its_rates():
    params, grads = tensors(p=[1, 2]), tensors(p=[3, 4])

    def outer(rates):
        updates, _ = BOTH.update(grads, BOTH.init(params), params, shift=1.0, rates=rates)
        return gtx.apply_updates(params, updates)["p"].sum()

    for _ in range(3):
        close(grad(outer)(tensors(p=[0.1, 0.1]))["p"], [-4, -5])
    rates = tensors(p=[0.1, 0.1])["p"].requires_grad_()
    close(torch.autograd.grad(outer({"p": rates}), rates)[0], [-4, -5])


@every_way
def test_track_norm_goes_anywhere_and_changes_nothing(way):
    labels = gtx.label({"x": "a"}, default="y")
    inner = gtx.chain(gtx.track_norm("mean", labels), gtx.average_params(gtx.sgd(2.0)))
    weights = gtx.track_norm("weights", of="params")
    tx = gtx.chain(weights, gtx.accumulate(inner, 2), gtx.track_norm("step"))
    run = way(tx, tensors(a=[1, 2], b=2, c=4))
    run.step(tensors(a=[6, 0], b=None, c=None))
    close(run.metrics()["step"], 0)
    close(run.step(tensors(a=[0, 0], b=8, c=None)), tensors(a=[-5, 2], b=-6, c=4))
    found = run.metrics()
    close(found, tensors(**{"weights": 5, "mean/x": 3, "mean/y": 4, "lr": 2, "step": 10}))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: gtx.dpsgd(0.1, 1.0, 1.0, seed),
        lambda seed: gtx.chain(gtx.clip_per_example(1.0), gtx.noisy_sgd(0.1, seed=seed)),
    ],
    ids=["dpsgd", "noisy_sgd"],
)
@pytest.mark.not_simulated("vmap")
def test_each_member_has_its_seeds_noise(make):
    params, grads = tensors(p=[0, 0]), tensors(p=[[1, 2], [3, 4]])
    shared = make(0).init(params)

    def member(seed):
        own = make(seed).update(grads, make(seed).init(params), params)[0]["p"]
        return own, make(seed).update(grads, shared, params)[0]["p"]

    alone = torch.stack([member(seed)[0] for seed in (5, 6, 7)])
    assert len(alone.unique()) == 6
    for found in vmap(member)(torch.tensor([5, 6, 7])):
        close(found, alone)


@every_way
@pytest.mark.cases(3)
def test_a_tensor_seed_is_its_number(way):
    def make(seed):
        noisy = gtx.store_state(gtx.chain(gtx.add_noise(1, 0, seed), gtx.adam(0.1)), "int8", seed)
        return gtx.chain(noisy, gtx.round_stochastically(seed))

    start = random_tree(dtype=torch.bfloat16)
    by_tensor, by_number = way(make(torch.tensor(9)), start), way(make(9), start)
    for _ in range(2):
        close(by_tensor.step(start), by_number.step(start), 1e-6)


@every_way
def test_a_rate_for_each_leaf(way):
    tx = gtx.chain(gtx.sgd(1.0), gtx.scale_by_leaf(lambda path, p: 1 / p.shape[-1]))
    run = way(tx, tensors(a=[0], b=[0, 0]))
    close(run.step(tensors(a=[1], b=[1, 1])), tensors(a=[-1], b=[-0.5, -0.5]))


@every_way
def test_lookahead_evaluates_with_its_slow_weights(way):
    run = way(gtx.lookahead(gtx.sgd(1.0), 2, evaluate_slow=True), tensors(p=0))
    for _ in range(3):
        run.step(tensors(p=1))
    close(run.params["p"], -2)
    close(run.evaluated()["p"], -1)


def test_arithmetic_on_trees():
    new, old = tensors(a=[3, 0], b=-4), tensors(a=[1, 2], b=0)
    close(gtx.global_norm(new), 5)
    close(gtx.global_norm(new, float("inf")), 4)
    close(grad(gtx.global_norm)(tensors(a=[0, 0]))["a"], [0, 0])
    close(gtx.incremental_update(new, old, 0.25), tensors(a=[1.5, 1.5], b=-1))
    counters = gtx.incremental_update([torch.tensor(7)], [torch.tensor(3)], 0.5)
    assert counters[0].item() == 7


def rosenbrock(p):
    return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2


@pytest.mark.cpu_only
@pytest.mark.parametrize("closure", [False, True])
def test_a_line_search_hands_on_its_last_evaluation(closure):
    def run(wrapped):
        p, calls, tx = tensors(p=[-1.2, 1])["p"].requires_grad_(closure), [], gtx.lbfgs()

        def loss(point=p):
            calls.append(rosenbrock(point))
            if closure:
                p.grad = torch.autograd.grad(calls[-1], p)[0]
            return calls[-1]

        opt, state, fn = gtx.Optimizer([p], tx), tx.init(p), wrapped(loss, [p] if closure else None)
        for _ in range(30):
            if closure:
                opt.step(fn)
            else:
                value, g = (fn if fn is not loss else gtx.deterministic(fn)).value_and_grad(p)
                update, state = tx.update(g, state, p, value_fn=fn, loss=value)
                p = gtx.apply_updates(p, update)
        return p, len(calls)

    (plain, all_calls), (reusing, fewer) = run(lambda fn, _: fn), run(gtx.deterministic)
    identical(reusing, plain)
    assert fewer == all_calls - 29
