"""Taking over a run of torch.optim, which goes on beside it."""

import copy

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.adapter.training import TWINS, batch, loss_of, matrices, network, step_on
from tests.ways import close, identical, saved_and_loaded

SHAPES = [(3, 4), (2, 2), (4, 1)]


def goes_on_alike(params, opt, twin, others, tol=1e-6):
    for step in range(3, 6):
        step_on(params, opt, [step])
        for other in others:
            step_on([p for g in other.param_groups for p in g["params"]], other, [step])
    close(dict(enumerate(params)), dict(enumerate(twin)), tol)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("live", [True, False])
def test_every_class(name, steps, live):
    (tx, make), params = TWINS[name], matrices(SHAPES)
    old = make([{"params": params[:0:-1]}, {"params": params[:1], "lr": 0.003}] if live else params)
    step_on(params, old, range(steps))
    twin, theirs = copy.deepcopy((params, old))
    opt = gtx.Optimizer([{"params": [p]} for p in params] if live else params, tx, fused=False)
    assert not (
        opt.from_torch(old) if live else opt.load_state_dict(saved_and_loaded(old.state_dict()))
    )
    goes_on_alike(params, opt, twin, [theirs], 2e-4 if name == "muon" else 1e-6)  # In bfloat16.


def test_muon_beside_adamw_with_rates_of_their_own():
    params = matrices([(3, 4), (3,)])
    old = torch.optim.Muon(params[:1], 0.002), torch.optim.AdamW(params[1:], 0.03, (0.5, 0.9))
    step_on(params, old[0], range(3)), step_on(params, old[1], range(3))
    twin, theirs = copy.deepcopy((params, old))
    with pytest.raises(ValueError, match="different values of lr"):
        gtx.Optimizer(params, gtx.muon()).from_torch(*old)
    opt = gtx.Optimizer(params, gtx.muon(adamw_lr_ratio=15), fused=False)
    opt.from_torch(*old)
    goes_on_alike(params, opt, twin, theirs, 2e-4)


@pytest.mark.cpu_only
def test_sparse_adam():
    def run(table, opt, steps):
        for step in steps:
            opt.zero_grad()
            table(torch.tensor([step % 3, 3])).square().sum().backward()
            opt.step()
        return table.weight

    table = nn.Embedding(5, 2, sparse=True).double()
    old = torch.optim.SparseAdam(table.parameters(), 0.1)
    run(table, old, range(3))
    twin, opt = copy.deepcopy((table, old)), gtx.Optimizer(table, gtx.sparse_adam(), fused=False)
    opt.from_torch(old)
    close(run(table, opt, range(3)), run(*twin, range(3)))


def test_lbfgs_keeps_its_history():
    def run(model, opt, steps):
        def closure():
            opt.zero_grad()
            loss = loss_of(model, batch(0))
            loss.backward()
            return loss

        for _ in range(steps):
            opt.step(closure)
        return model.state_dict()

    model, other = network(), network()
    old, theirs = (
        torch.optim.LBFGS(net.parameters(), 0.5, max_iter=1, history_size=3)
        for net in (model, other)
    )
    run(model, old, 5), run(other, theirs, 5)
    opt = gtx.Optimizer(model, gtx.lbfgs(memory_size=3, linesearch=None), fused=False)
    opt.from_torch(old)
    close(run(model, opt, 3), run(other, theirs, 3), 1e-8)


def test_the_state_is_copied_and_may_be_stored_otherwise():
    [p] = params = matrices([(2, 2)])
    old = torch.optim.Adam(params)
    step_on(params, old, range(1))
    before = copy.deepcopy(old.state[p])
    for tx in (gtx.adam(), gtx.store_state(gtx.adam(), torch.bfloat16)):
        opt = gtx.Optimizer(params, tx, fused=False)
        opt.from_torch(old)
        close(opt.state[p]["exp_avg"].double(), before["exp_avg"], 1e-3)
        step_on(params, opt, range(1))
    identical(old.state[p], before)


@pytest.mark.parametrize(
    ("make", "tx", "message"),
    [
        (lambda ps: [torch.optim.AdamW(ps)], gtx.adam(), "decoupled_weight_decay was True"),
        (lambda ps: [torch.optim.Adam(ps)], gtx.lion(0.1), "no counterpart of torch.optim.Adam"),
        (lambda ps: [torch.optim.NAdam(ps)], gtx.adam(), "no counterpart of scale_by_adam"),
        (lambda ps: [torch.optim.RMSprop(ps, centered=True)], gtx.rmsprop(), "centered was True"),
        (lambda ps: [torch.optim.SGD(ps), torch.optim.SGD(ps)], gtx.sgd(), "two of the"),
        (lambda ps: [torch.optim.SGD(copy.deepcopy(ps))], gtx.sgd(), "not one of ours"),
        (lambda ps: [torch.optim.SGD(ps).state_dict()], gtx.sgd(), "goes to load_state_dict"),
        (lambda ps: [], gtx.sgd(), "one or more"),
    ],
)
def test_refusals(make, tx, message):
    params = matrices(SHAPES)
    opt = gtx.Optimizer(params, tx)
    with pytest.raises((ValueError, TypeError), match=message):
        opt.from_torch(*make(params))
    assert not opt.state
