"""The checkpoint format, refusals, and moving to and from torch.optim."""

import copy
import io
import re
from pathlib import Path

import optree
import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.adapter.training import both_modes, masked_adamw, network, torch_adamw, train
from tests.ways import (
    Adapter,
    FiveStagesByHand,
    Pure,
    close,
    five_stages,
    give,
    identical,
    placed,
    random_tree,
    saved_and_loaded,
    torch_params,
)

FIXTURES = Path(__file__).parent.parent / "fixtures"


@both_modes
def test_a_checkpoint_moves_between_modes(fused):
    model, twin = network(), network()
    opt = gtx.Optimizer(model, masked_adamw(), fused=fused)
    train(model, opt, range(4))
    other = gtx.Optimizer(model, masked_adamw(), fused=not fused)
    other.load_state_dict(saved_and_loaded(opt.state_dict()))
    states = other.state_dict()["state"], opt.state_dict()["state"]
    # The counts go to their device at the first step.
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
    close(train(model, other, range(4, 8)), train(twin, torch_adamw(twin), range(8)))


@both_modes
def test_a_file_is_no_larger_than_the_state(fused):
    shapes = {"a": (3,), "b": (100, 100), "c": (301, 301)}
    run = Adapter(gtx.adam(), random_tree(shapes), fused)
    run.step(random_tree(shapes))
    buffer = io.BytesIO()
    torch.save(run.opt.state_dict(), buffer)
    assert 0 < buffer.tell() - 16 * (3 + 100**2 + 301**2) < 6000


def another_model():
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 2)).double()


@pytest.mark.parametrize(
    ("make", "tx", "messages"),
    [
        (
            network,
            gtx.sgd(0.1, 0.9),
            ["the stages were", "unexpected: 'scale_by_adam/m' of '0.weight'"],
        ),
        (network, gtx.adam(), ["the stages were scale_by_adam,add_decayed_weights,scale_by_lr"]),
        (network, gtx.adamw(amsgrad=True), ["missing: 'scale_by_adam/v_max' of '2.bias'"]),
        (
            another_model,
            gtx.adamw(),
            ["missing: the parameter '1.bias'", "'2.bias' is torch.float64 of shape (3,)"],
        ),
    ],
)
def test_a_foreign_checkpoint_is_refused_and_changes_nothing(make, tx, messages):
    source = network()
    saved = gtx.Optimizer(source, masked_adamw())
    train(source, saved, range(2))
    opt = gtx.Optimizer(make(), tx)
    opt.step()
    before = copy.deepcopy(opt.state_dict())
    with pytest.raises(ValueError, match="strict=False") as caught:
        opt.load_state_dict(saved.state_dict())
    assert all(message in str(caught.value) for message in messages)
    identical(opt.state_dict()["state"], before["state"])
    assert opt.param_groups[0]["lr"] == before["param_groups"][0]["lr"]


def test_a_lenient_load_takes_what_matches():
    source, model = network(), another_model()
    saved, opt = gtx.Optimizer(source, gtx.adamw()), gtx.Optimizer(model, gtx.adamw())
    train(source, saved, range(2))
    report = opt.load_state_dict(saved.state_dict(), strict=False)
    assert report.missing == ["the parameter '1.weight'", "the parameter '1.bias'"]
    assert len(report.mismatched) == 4 and not report.unexpected
    opt.step()
    identical(opt.state[model[0].bias], saved.state[source[0].bias])
    counts = [opt.state[layer.bias]["scale_by_adam/count"] for layer in model]
    assert counts == [2, 0, 0]


def test_a_newer_version_and_a_models_state_dict_are_refused():
    opt = gtx.Optimizer(network(), gtx.adam())
    saved = opt.state_dict()
    saved["param_groups"][0]["gradtx"]["version"] = 3
    with pytest.raises(ValueError, match="format version 3"):
        opt.load_state_dict(saved, strict=False)
    with pytest.raises(ValueError, match="'state' and 'param_groups'"):
        opt.load_state_dict(network().state_dict())


def fixture_chain():
    rates = {"visual": gtx.reduce_on_plateau(1e-2), "fusion": 1e-1, "text": 5e-3}
    return gtx.skip_nonfinite(gtx.accumulate(five_stages(rates), 2))


@pytest.mark.parametrize("way", [Pure, Adapter])
def test_saved_files_of_version_1_go_on_as_the_hand_written_loop(way):
    """The files were saved after three of these gradients, in the middle of a window."""
    saved = torch.load(FIXTURES / "version_1.pt", weights_only=True)
    saved = optree.tree_map(lambda leaf: placed(leaf) if torch.is_tensor(leaf) else leaf, saved)
    run, by_hand = (
        way(fixture_chain(), saved["params"]),
        FiveStagesByHand(torch_params(saved["start"])),
    )
    if way is Pure:
        run.state = saved["functional_state"]
    else:
        run.opt.load_state_dict(saved["checkpoint"])
    for grads in saved["grads"][3:]:
        run.step(grads)
    for a, b in zip(saved["grads"][::2], saved["grads"][1::2]):
        give(by_hand.params, {path: (a[path] + b[path]) / 2 for path in a})
        by_hand.step()
    close(run.params, by_hand.params)


PAIRS = [
    (gtx.sgd, torch.optim.SGD, {"weight_decay": 0.1}),
    (gtx.sgd, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
    (gtx.sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (gtx.adam, torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.5, 0.6), "eps": 1e-3}),
    (gtx.adamw, torch.optim.AdamW, {"amsgrad": True}),
]


@both_modes
@pytest.mark.parametrize(("preset", "cls", "options"), PAIRS)
@pytest.mark.parametrize("named", [True, False])
def test_over_from_torch_and_back(preset, cls, options, named, fused):
    model, twin = network(), network()
    theirs = cls(model.named_parameters() if named else model.parameters(), 0.02, **options)
    train(model, theirs, range(3))
    flags = {key: value for key, value in options.items() if isinstance(value, bool)}
    flags |= {"momentum": 0.1} if "nesterov" in flags else {}
    opt = gtx.Optimizer(
        model, gtx.chain(gtx.clip_by_global_norm(1e9), preset(**flags)), fused=fused
    )
    opt.load_state_dict(saved_and_loaded(theirs.state_dict()))
    train(model, opt, range(3, 6))
    exported = opt.to_torch(strict=False)
    assert type(exported) is cls
    theirs = cls(model.parameters())
    theirs.load_state_dict(saved_and_loaded(exported.state_dict()))
    close(
        train(model, theirs, range(6, 9)),
        train(twin, cls(twin.parameters(), 0.02, **options), range(9)),
    )


def test_decay_groups_become_a_mask_and_back_and_a_schedule_goes_on():
    model, twin = network(), network()
    theirs = torch_adamw(model)
    train(model, theirs, range(3))
    opt = gtx.Optimizer(
        model, masked_adamw(lambda step: torch.where(step < 3, 9.0, step * 0 + 0.05))
    )
    opt.load_state_dict(theirs.state_dict())
    train(model, opt, range(3, 6))
    close(
        train(model, opt.to_torch(strict=False), range(6, 9)),
        train(twin, torch_adamw(twin), range(9)),
    )


@pytest.mark.parametrize(
    ("cls", "options", "tx", "message"),
    [
        (torch.optim.AdamW, {}, gtx.adam(), "decoupled_weight_decay was True"),
        (torch.optim.Adam, {"maximize": True}, gtx.adam(), "maximize was True"),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, gtx.sgd(), "nesterov was True"),
        (torch.optim.SGD, {}, gtx.adam(), "no counterpart of scale_by_adam"),
        (torch.optim.RAdam, {}, gtx.adam(), "no counterpart of scale_by_adam"),
        (torch.optim.Adam, {}, gtx.sgd(), "betas was (0.9, 0.999)"),
        (torch.optim.Adam, {}, gtx.recipes.proximal(gtx.adam(), 1), "add_proximal_term"),
    ],
)
def test_a_torch_checkpoint_with_other_maths_is_refused(cls, options, tx, message):
    model = network()
    theirs = cls(model.parameters(), **options)
    train(model, theirs, range(1))
    with pytest.raises(ValueError, match=re.escape(message)):
        gtx.Optimizer(model, tx).load_state_dict(theirs.state_dict())


def test_a_chain_that_torch_lacks_is_not_exported():
    with pytest.raises(ValueError, match="scale_by_rms has no counterpart"):
        gtx.Optimizer(network(), gtx.rmsprop()).to_torch()


def saved_after_two_steps(tx):
    model = network()
    opt = gtx.Optimizer(model, tx, fused=False)
    train(model, opt, range(2))
    return model, saved_and_loaded(opt.state_dict())


def test_a_saved_constant_beats_the_chains_and_is_reported():
    model, saved = saved_after_two_steps(gtx.adamw(0.5, weight_decay=0.1))
    opt = gtx.Optimizer(model, gtx.adamw(0.25, weight_decay=0.1))
    report = opt.load_state_dict(saved)
    assert not report and opt.param_groups[0]["lr"] == 0.5
    assert report.overridden == ["parameter group 0 has the saved lr=0.5, not 0.25"]


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
@pytest.mark.parametrize("was_scheduled", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_schedule_runs_and_what_one_wrote_beats_nothing(key, was_scheduled, wrapped):
    def make(scheduled):
        value = gtx.linear_schedule(0.4, 0.0, 4) if scheduled else 0.05
        opt = gtx.Optimizer(model, gtx.adamw(**{key: value}), fused=False)
        return gtx.wrap(opt, gtx.chain(), fused=False) if wrapped else opt

    model, twin = network(), network()
    old, opt, theirs = (
        make(was_scheduled),
        make(not was_scheduled),
        torch.optim.AdamW(twin.parameters()),
    )
    train(model, old, range(2))
    assert not opt.load_state_dict(saved_and_loaded(old.state_dict())).overridden
    for step in range(4):
        theirs.param_groups[0][key] = 0.4 - step / 10 if was_scheduled == (step < 2) else 0.05
        train(twin, theirs, [step])
    close(train(model, opt, range(2, 4)), twin.state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["state"].update({9: saved["state"][0]}), "9, which no group lists"),
        (lambda saved: saved["param_groups"][0].update(lr=float("nan")), "lr must be in"),
        (lambda saved: saved["param_groups"][0].update(betas=(0.9, 1.5)), "betas[1] must be in"),
    ],
)
def test_a_spoilt_checkpoint_is_refused(spoil, message):
    model, saved = saved_after_two_steps(gtx.adamw(0.5))
    spoil(saved)
    opt = gtx.Optimizer(model, gtx.adamw(0.25))
    with pytest.raises(ValueError, match=re.escape(message)):
        opt.load_state_dict(saved)
    assert not opt.state and opt.param_groups[0]["lr"] == 0.25
    assert opt.load_state_dict(saved, strict=False) and opt.state
