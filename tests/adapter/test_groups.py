"""Parameter groups, and who owns which number."""

import copy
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


@pytest.mark.parametrize(
    ("tx", "key", "value"),
    [
        (gtx.adam(), "maximize", True),
        (gtx.adam(maximize=True), "maximize", False),
        (gtx.adam(), "amsgrad", True),
        (gtx.adam(), "momentum", 0.9),
        (gtx.adam(), "differentiable", True),
        (gtx.adamw(), "decoupled_weight_decay", False),
        (gtx.sgd(momentum=0.9), "nesterov", True),
        (gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd()), "max_norm", 2.0),
    ],
)
def test_an_edit_that_would_be_ignored_is_refused_at_the_next_step(tx, key, value):
    p = scalar()
    opt = gtx.Optimizer([p], tx, fused=False)
    opt.param_groups[0].update({key: not value} if isinstance(value, bool) else {}, note="mine")
    opt.step()
    opt.param_groups[0][key], before = value, p.item()
    with pytest.raises(ValueError, match=f"{key}={value}, which no stage"):
        opt.step()
    assert p == before
    del opt.param_groups[0][key]
    opt.step()


def test_a_group_shows_every_scheduled_number_until_it_is_given_one():
    p, down = scalar(1.0), gtx.linear_schedule(0.5, 0.0, 4)
    tx = gtx.adamw(1.0, (down, 0.9), weight_decay=down)
    opt = gtx.Optimizer([{"params": [p]}, {"params": []}], tx, fused=False)
    for expected in (0.5, 0.375):
        for group in opt.param_groups:
            assert (group["betas"], group["weight_decay"]) == ((expected, 0.9), expected)
        opt.step()
    opt.param_groups[0]["weight_decay"] = 0.0
    for _ in range(2):
        before = p.item()
        opt.step()
        assert opt.param_groups[0]["weight_decay"] == 0 and 0.8 < before - p < 1.2
        saved, opt = opt.state_dict(), gtx.Optimizer([{"params": [p]}, {"params": []}], tx)
        opt.load_state_dict(saved)
    assert opt.param_groups[0]["betas"] == (0, 0.9)


@pytest.mark.parametrize("lr", [0.1, gtx.constant_schedule(0.1)])
@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (gtx.sgd, {"momentum": 0.9, "nesterov": True, "foreach": True, "differentiable": False}),
        (lambda lr: gtx.sgd(lr, 0.9, nesterov=True), {"capturable": False, "fused": False}),
        (lambda **kw: gtx.sgd(**kw), {"momentum": 0.9, "nesterov": True}),
        (lambda lr, beta=0.9: gtx.sgd(lr, gtx.constant_schedule(beta), nesterov=True), {}),
    ],
)
def test_a_class_round_trips_through_its_defaults(factory, options, lr):
    first, p = gtx.optimizer_class(factory)([scalar()], lr=lr, **options), scalar()
    for opt in (first, copy.deepcopy(first)):
        again = type(opt)([p], **opt.defaults)
        assert again.tx == first.tx
    again.step()
    close(p, -0.19)
    again.add_param_group({"params": [scalar()]})
    assert "nesterov" not in again.param_groups[1]


def test_a_class_refuses_what_it_cannot_do():
    cls = gtx.optimizer_class(lambda lr: gtx.adam(lr))
    with pytest.raises(ValueError, match=r"tx\.update"):
        cls([scalar()], lr=0.1, differentiable=True)
    with pytest.raises(TypeError, match="betas"):
        cls([scalar()], lr=0.1, betas=(0.5, 0.5))


def test_an_edit_to_the_defaults_reaches_new_groups():
    opt = gtx.Optimizer([scalar()], gtx.sgd(1.0))
    opt.defaults.update(lr=0.5, mine=3)
    opt.add_param_group({"params": [scalar()]})
    assert [(g["lr"], g.get("mine")) for g in opt.param_groups] == [(1, None), (0.5, 3)]


@pytest.mark.cpu_only
def test_lazy_modules_before_their_first_forward():
    def run(make):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.LazyLinear(3), nn.LazyLinear(1)])
        opt = make(model)
        opt.load_state_dict(opt.state_dict())
        for step in range(4):
            opt.zero_grad()
            x = model[0](torch.ones(2))
            (model[1](x) if step > 1 else x).square().sum().backward()
            opt.step()
        return model.state_dict()

    def by_hand(model):
        weights, biases = ([getattr(m, name) for m in model] for name in ("weight", "bias"))
        groups = [{"params": weights}, {"params": biases, "lr": 0.01, "weight_decay": 0}]
        return torch.optim.AdamW(groups, 0.1, weight_decay=0.5)

    labels = gtx.label({"matrix": lambda _, p: p.ndim == 2}, default="rest")
    tx = gtx.partition({"matrix": gtx.adamw(0.1, weight_decay=0.5), "rest": gtx.adam(0.01)}, labels)
    close(run(lambda model: gtx.Optimizer(model, tx, fused=False)), run(by_hand), 1e-6)


@pytest.mark.parametrize(
    "selector", ["*.bias", re.compile("bias"), lambda path, _: path.endswith("bias")]
)
def test_names_are_never_silently_missing(selector):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    tx = gtx.chain(gtx.freeze(selector), gtx.sgd(1.0))
    named, bare = (
        {"params": list(model[:1].named_parameters())},
        {"params": [*model[1].parameters()]},
    )
    for build in (
        lambda: gtx.Optimizer([named, bare], tx),
        lambda: gtx.Optimizer([bare, named], tx),
        lambda: gtx.Optimizer(model.parameters(), tx),
        lambda: gtx.Optimizer([named], tx).add_param_group(bare),
        lambda: gtx.wrap(torch.optim.SGD(model.parameters()), gtx.freeze(selector)),
    ):
        with pytest.raises(ValueError, match="named_parameters"):
            build()
    by_shape = gtx.adamw(mask=gtx.weight_decay_mask()), gtx.adamw(mask=lambda _, p: p.ndim > 1)
    assert gtx.Optimizer(model.parameters(), by_shape[0]) and gtx.Optimizer([bare], by_shape[1])


@pytest.mark.parametrize("given", [lambda m: (m, None), lambda m: (m.parameters(), m)])
def test_the_model_names_a_group_that_is_added_without_names(given):
    model = nn.Sequential(nn.Linear(1, 1))
    params, names = given(model)
    opt = gtx.Optimizer(params, gtx.chain(gtx.freeze("*.bias"), gtx.sgd(1.0)), names=names)
    model.append(nn.Linear(1, 1))
    opt.add_param_group({"params": model[1].parameters()})
    before = copy.deepcopy(model[1])
    model(torch.ones(1)).backward()
    opt.step()
    assert model[1].bias == before.bias and model[1].weight != before.weight


@pytest.mark.parametrize(
    "build",
    [
        lambda: gtx.adam("1e-3"),
        lambda: gtx.adam(betas=["0.9", 0.99]),
        lambda: gtx.linear_schedule(1.0, 0.0, "1e4"),
        lambda: gtx.accumulate(gtx.sgd(), "4"),
        lambda: gtx.clip_by_global_norm(1.0, norm_type="2"),
        lambda: gtx.Optimizer([{"params": [scalar()], "lr": "1e-3"}], gtx.sgd()),
    ],
)
def test_a_number_as_text_is_refused_with_the_cause(build):
    with pytest.raises(TypeError, match="YAML reads 1e-3 as text"):
        build()


@pytest.mark.parametrize("name", ["bfloat16", "torch.bfloat16", "BF16"])
def test_a_dtype_may_be_named(name):
    assert gtx.muon(ns_dtype=name) == gtx.muon(ns_dtype=torch.bfloat16) != gtx.muon(ns_dtype="fp32")
    assert gtx.store_state(gtx.adam(), name) == gtx.store_state(gtx.adam(), torch.bfloat16)


@pytest.mark.parametrize("how", ["a new group", "the same group", "from the defaults", "assigned"])
def test_a_schedule_outlives_the_groups(how):
    p, other = scalar(), scalar()
    opt = gtx.Optimizer([p], gtx.sgd(gtx.linear_schedule(1.0, 0.0, 4)), fused=False)
    opt.step()
    if how == "assigned":
        opt.param_groups = [{"params": [p]}]
    elif how == "from the defaults":
        opt.add_param_group({**opt.defaults, "params": [other]})
    else:
        old = opt.param_groups.pop()
        opt.add_param_group(old if how == "the same group" else {"params": [p]})
    opt.step()
    assert p == -1.75 and opt.param_groups[-1]["lr"] == 0.5


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_copy_knows_of_moves_since_the_last_step(wrapped):
    named, frozen = [("a", scalar()), ("b", scalar())], gtx.freeze("b")
    opt = gtx.Optimizer(named, gtx.chain(frozen, gtx.sgd(1.0)), fused=False)
    opt = gtx.wrap(torch.optim.SGD(named, 1.0), frozen, fused=False) if wrapped else opt
    opt.param_groups[0]["params"].reverse()
    opt = copy.deepcopy(opt)
    b, a = opt.param_groups[0]["params"]
    a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
    opt.step()
    assert (a, b) == (-1, 0)


def test_a_refused_group_can_be_given_again():
    opt, group = (
        gtx.Optimizer([scalar()], gtx.adam()),
        {"params": iter([scalar()]), "momentum": 0.9},
    )
    with pytest.raises(ValueError, match="momentum"):
        opt.add_param_group(group)
    del group["momentum"]
    opt.add_param_group(group)
    assert len(opt.param_groups[1]["params"]) == 1


def test_a_class_takes_the_defaults_of_torchs():
    theirs = torch.optim.AdamW([scalar()], 0.5)
    assert gtx.optimizer_class(gtx.adamw)([scalar()], **theirs.defaults).tx == gtx.adamw(0.5)
