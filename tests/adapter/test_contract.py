"""What works on torch's optimizers works the same, or is refused."""

import copy
import pickle

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import gradtx as gtx
from tests.adapter.training import both_modes, network, train
from tests.ways import (
    Adapter,
    close,
    give,
    gradients,
    identical,
    random_tree,
    tensors,
    torch_params,
)


@pytest.mark.parametrize(
    ("tx", "lost"),
    [
        (gtx.sgd(gtx.linear_schedule(0, 1, 4)), "the schedule of scale_by_lr"),
        (gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adam()), "clip_by_global_norm"),
        (gtx.accumulate(gtx.adam(), 2), "accumulate"),
    ],
)
def test_an_export_drops_nothing_unasked(tx, lost):
    opt = gtx.Optimizer(network(), tx)
    with pytest.raises(ValueError, match=f"would lack {lost}.*strict=False"):
        opt.to_torch()
    assert not isinstance(opt.to_torch(strict=False), gtx.Optimizer)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_a_schedule_needs_the_step_that_sgd_does_not_keep(momentum):
    model = network()
    old = torch.optim.SGD(model.parameters(), 0.1, momentum)
    train(model, old, range(2))
    opt = gtx.Optimizer(model, gtx.sgd(gtx.linear_schedule(1.0, 0.0, 4), momentum))
    with pytest.raises(ValueError, match=r"step=\.\.\."):
        opt.from_torch(old)
    opt.from_torch(old, step=2)
    assert opt.param_groups[0]["lr"] == 0.5


def test_a_reset_keeps_the_anchor():
    run = Adapter(gtx.chain(gtx.add_proximal_term(1.0), gtx.sgd(0.1, 0.9)), tensors(p=5))
    run.observe(anchor=tensors(p=0))
    run.step(tensors(p=0))
    run.params["p"].data.fill_(1)
    run.opt.reset_state()
    run.resume()
    close(run.step(tensors(p=0))["p"], 0.9)


def test_a_reset_keeps_the_digits_of_a_master():
    run = Adapter(gtx.sgd(0.001, 0.9), tensors(torch.bfloat16, p=[1]))
    run.step(tensors(torch.bfloat16, p=[1]))
    run.opt.reset_state()
    close(run.opt.master_params()["p"], [0.999], 1e-7)
    run.step(tensors(torch.bfloat16, p=[1]))
    close(run.opt.master_params()["p"], [0.998], 1e-7)


@both_modes
@pytest.mark.parametrize("momenta", [(0.9, 0.9, 0, 0, 0.9), (0, 0.5, 0, 0.9, 0.9)])
@pytest.mark.parametrize("built_with", [0.0, 0.9])
def test_momentum_rests_while_it_is_zero(momenta, built_with, fused):
    ours, theirs = torch_params(random_tree()), torch_params(random_tree())
    opts = (
        gtx.Optimizer(ours.items(), gtx.sgd(1.0, built_with, dampening=0.25), fused=fused),
        torch.optim.SGD(theirs.values(), 1.0, built_with, dampening=0.25, foreach=False),
    )
    for momentum, grads in zip(momenta, gradients(5)):
        for opt, params in zip(opts, (ours, theirs)):
            opt.param_groups[0]["momentum"] = momentum
            give(params, grads)
            opt.step()
    close(ours, theirs)


def test_a_scheduler_from_before_a_new_rate_is_refused_until_it_is_built_again():
    run = Adapter(gtx.sgd(1.0), tensors(p=0))
    old = LambdaLR(run.opt, lambda step: 1.0)
    run.opt.set_chain(gtx.sgd(0.01))
    close(run.step(tensors(p=1))["p"], -0.01)
    old.step()
    with pytest.raises(ValueError, match="build the scheduler again"):
        run.step(tensors(p=1))
    run.opt.param_groups[0]["lr"] = 0.01
    new = LambdaLR(run.opt, lambda step: 0.5**step)
    run.step(tensors(p=1)), new.step()
    close(run.step(tensors(p=1))["p"], -0.025)


def trainers_groups(model, decay):
    named = list(model.named_parameters())
    return [
        {"params": [p for name, p in named if kind in name], "weight_decay": value}
        for kind, value in (("weight", decay), ("bias", 0.0))
    ]


@pytest.mark.filterwarnings("error")
def test_a_decay_that_every_group_turns_off_is_refused_if_it_was_asked_for():
    AdamW, model = gtx.optimizer_class(gtx.adamw), network()
    inside = gtx.optimizer_class(lambda: gtx.chain(gtx.clip(1.0), gtx.adamw(weight_decay=0.5)))
    for build in (lambda groups: AdamW(groups, weight_decay=0.5), inside):
        with pytest.raises(ValueError, match="every parameter group sets weight_decay=0"):
            build(trainers_groups(model, 0.0))
        build(trainers_groups(model, 0.1))
    assert AdamW(trainers_groups(model, 0.0)).param_groups[0]["weight_decay"] == 0


def two_decays():
    parts = gtx.label({"a": "*.weight"}, default="b")
    decays = {"a": gtx.add_decayed_weights(0.5), "b": gtx.add_decayed_weights(0.25)}
    return gtx.chain(gtx.partition(decays, parts), gtx.scale_by_lr(0.1))


def reloaded(model, opt):
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    return model, opt


def with_pickled_groups(model, opt):
    for group in opt.param_groups:
        group["weight_decay"] = pickle.loads(pickle.dumps(group["weight_decay"]))
    return model, opt


@pytest.mark.parametrize(
    "copied",
    [
        lambda *pair: pair,
        lambda *pair: copy.deepcopy(pair),
        lambda *pair: pickle.loads(pickle.dumps(pair)),
        reloaded,
        with_pickled_groups,
    ],
)
def test_a_group_shows_a_number_where_its_leaves_have_several(copied):
    model, twin = network(), network()
    model, opt = copied(model, gtx.Optimizer(model, two_decays()))
    theirs = torch.optim.SGD(trainers_groups(twin, 0.5), 0.1)
    theirs.param_groups[1]["weight_decay"] = 0.25
    close(train(model, opt, range(2)), train(twin, theirs, range(2)))
    assert opt.param_groups[0]["weight_decay"] == 0.5
    opt.param_groups[0]["weight_decay"] = theirs.param_groups[1]["weight_decay"] = 0.5
    close(train(model, opt, range(2)), train(twin, theirs, range(2)))


def test_a_trainers_two_groups_load_into_one():
    model, twin = network(), network()
    old = torch.optim.AdamW(trainers_groups(model, 0.1), 0.05)
    train(model, old, range(3))
    opt = gtx.Optimizer(model, gtx.adamw(mask=gtx.weight_decay_mask()))
    opt.load_state_dict(old.state_dict())
    theirs = torch.optim.AdamW(trainers_groups(twin, 0.1), 0.05)
    close(train(model, opt, range(3, 6)), train(twin, theirs, range(6)))


def test_but_not_if_shapes_leave_their_order_open():
    params = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    old = torch.optim.AdamW([{"params": [p]} for p in params])
    opt = gtx.Optimizer(zip("ab", params), gtx.adamw())
    before = opt.state_dict()["state"]
    with pytest.raises(ValueError, match="no names to match them by"):
        opt.load_state_dict(old.state_dict())
    identical(opt.state_dict()["state"], before)
