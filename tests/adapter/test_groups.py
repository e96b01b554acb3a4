"""Parameter groups, and who owns which number."""

import re

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import RATES, close, five_stages, give, gradients, random_tree, torch_params


def scalar(value=0.0):
    p = nn.Parameter(torch.tensor(value, dtype=torch.float64))
    p.grad = torch.ones_like(p)
    return p


def test_one_group_for_each_rate():
    opt = gtx.Optimizer(torch_params(random_tree()).items(), five_stages())
    assert {group["name"]: group["lr"] for group in opt.param_groups} == RATES
    assert opt.param_groups[0]["param_names"] == ["visual.w", "visual.bias"]
    assert "momentum" not in opt.defaults and opt.defaults["betas"] == (0.9, 0.999)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "extra"),
    [
        (gtx.adamw, torch.optim.AdamW, lambda n: {"betas": (0.5 + n / 10, 0.9), "eps": 0.1**n}),
        (gtx.adam, torch.optim.Adam, lambda n: {}),
        (gtx.sgd, torch.optim.SGD, lambda n: {"momentum": n / 5, "dampening": 0.25}),
    ],
)
def test_given_groups_match_torch(ours, theirs, extra, fused):
    def groups(params):
        pairs = enumerate(params.values())
        return [
            {"params": p, "lr": 0.1 / (n + 1), "weight_decay": n / 10, **extra(n)} for n, p in pairs
        ]

    a, b = torch_params(random_tree()), torch_params(random_tree())
    opts = gtx.Optimizer(groups(a)[:3], ours(), fused=fused), theirs(groups(b)[:3])
    for step, grads in enumerate(gradients(30)):
        for opt, params in zip(opts, (a, b)):
            if step in (10, 20):
                opt.add_param_group(groups(params)[2 + step // 10])
            give(params, grads)
            opt.step()
    close(a, b)


def test_a_groups_decay_keeps_the_chains_mask_and_is_applied_once():
    params = {"w": scalar(1.0), "bias": scalar(1.0)}
    tx = gtx.chain(gtx.add_decayed_weights(0.1, "w"), gtx.sgd(1.0))
    gtx.Optimizer([{"params": params.items(), "weight_decay": 0.5}], tx).step()
    close(params, {"w": -0.5, "bias": 0})


def test_a_stage_at_zero_holds_nothing_until_it_is_turned_on():
    p = scalar()
    opt = gtx.Optimizer([{"params": [p], "momentum": 0}], gtx.sgd(1.0, momentum=0.9))
    opt.step()
    assert list(opt.state[p]) == ["step"]
    opt.param_groups[0]["momentum"] = 0.5
    opt.step(), opt.step()
    assert p == -3.5


@pytest.mark.parametrize(
    ("group", "tx", "message"),
    [
        ({}, gtx.scale_by_lr({"0": 1, "1": 2}, lambda path, _: path), "spans several"),
        ({"momentum": 0.9}, gtx.adam(), "momentum=0.9, which no stage"),
        ({"weight_decay": 0.1}, gtx.scale_by_lr(1), "weight_decay=0.1, which no stage"),
        ({"amsgrad": True}, gtx.adam(), "amsgrad=True, which no stage"),
        ({"lr": -1}, gtx.adam(), "lr must be in [0, inf); got -1"),
        ({"lr": 0.1}, gtx.sgd(gtx.linear_schedule(1, 0, 5)), "Drop one of the two"),
        ({}, gtx.scale_by_adam(), "'0' passes no learning-rate stage"),
        ({}, gtx.masked(gtx.adam(), "0"), "'1' passes no learning-rate stage"),
        ({}, gtx.adamw(mask="*.weight"), "these have no names"),
    ],
)
def test_refusals(group, tx, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        gtx.Optimizer([{"params": [scalar(), scalar()], **group}], tx)


def test_a_refused_group_is_not_added():
    p = scalar()
    opt = gtx.Optimizer([p], gtx.adam())
    for group in ({"params": [scalar()], "momentum": 0.9}, {"params": [p]}):
        with pytest.raises(ValueError, match="group"):
            opt.add_param_group(group)
    assert len(opt.param_groups) == 1


def test_a_schedule_in_the_chain_owns_the_rate():
    p = scalar()
    opt = gtx.Optimizer([p], gtx.sgd(gtx.linear_schedule(1.0, 0.0, 4)))
    passive = gtx.PassiveLR(opt)
    assert opt.param_groups[0]["lr"] == 1
    opt.step(), passive.step()
    assert (opt.metrics()["lr"], passive.get_last_lr(), p) == (1, [0.75], -1)
    opt.param_groups[0]["lr"] = 0.3
    with pytest.raises(ValueError, match=r"lr=0\.3 from outside"):
        opt.step()
    assert p == -1


def test_a_scheduler_beside_a_schedule_raises_at_the_first_step():
    opt = gtx.Optimizer([scalar()], gtx.sgd(gtx.linear_schedule(1.0, 0.0, 4)))
    torch.optim.lr_scheduler.ConstantLR(opt, 0.5)
    with pytest.raises(ValueError, match="Drop one of the two"):
        opt.step()


def test_a_scheduled_tower_beside_a_torch_driven_one():
    params = {"a": scalar(), "b": scalar()}
    rates = {"a": gtx.linear_schedule(1.0, 0.0, 2), "b": 4.0}
    opt = gtx.Optimizer(params.items(), gtx.scale_by_lr(rates, lambda path, _: path))
    opt.step()
    opt.param_groups[1]["lr"] = 2.0
    opt.step()
    close(params, {"a": -1.5, "b": -6})


def test_frozen_parameters_get_state_when_unfrozen():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].requires_grad_(False)
    opt = gtx.Optimizer(model, gtx.adamw(0.1, weight_decay=0.0, mask="0.*"))
    for frozen in (True, False):
        before = model[0].bias.item()
        opt.zero_grad()
        model(torch.ones(1)).sum().backward()
        opt.step()
        assert len(opt.state) == (2 if frozen else 4)
        assert abs(model[0].bias.item() - before) == pytest.approx(0 if frozen else 0.1, abs=1e-6)
        model.requires_grad_(True)


def test_names_lose_the_prefixes_of_wrappers():
    model = nn.DataParallel(nn.Sequential(torch.compile(nn.Linear(1, 1))))
    for given in (model, model.named_parameters()):
        assert gtx.Optimizer(given, gtx.sgd()).param_groups[0]["param_names"] == [
            "0.weight",
            "0.bias",
        ]


def test_describe_shows_the_groups_numbers():
    opt = gtx.Optimizer([{"params": [("w", scalar())], "lr": 0.25}], gtx.sgd(1.0))
    assert opt.describe().splitlines()[2].split()[:5] == ["w", "-", "-", "-", "0.25"]
