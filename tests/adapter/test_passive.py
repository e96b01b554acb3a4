"""`PassiveLR` beside `LambdaLR`, and `SWALR` after a schedule in the chain."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import SWALR

import gradtx as gtx
from tests.adapter.training import both_modes, network, train
from tests.ways import close

SCHEDULE = gtx.linear_schedule(0.5, 0.0, 8)
PARTS = gtx.label({"a": "0.*"}, default="b")


def ours(model, fused=False):
    tx = gtx.partition({"a": gtx.sgd(0.1), "b": gtx.sgd(SCHEDULE)}, PARTS)
    opt = gtx.Optimizer(model, tx, fused=fused)
    return opt, gtx.PassiveLR(opt)


def theirs(model):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.5}]
    opt = torch.optim.SGD(groups, 0.1)
    return opt, LambdaLR(opt, [lambda step: 1.0, lambda step: 1 - step / 8])


@both_modes
def test_the_last_rates_are_lambda_lrs_at_every_moment(fused):
    def rates(make):
        model, saved, seen = network(), None, []
        for _ in range(2):
            opt, scheduler = make(model)
            if saved:
                scheduler.load_state_dict(saved[1]), opt.load_state_dict(saved[0])
            for step in range(3):
                seen += scheduler.get_last_lr()
                train(model, opt, [step])
                opt.state_dict()
                seen += scheduler.get_last_lr()
                scheduler.step()
            saved = opt.state_dict(), scheduler.state_dict()
        return seen

    found = rates(lambda model: ours(model, fused))
    assert found == pytest.approx(rates(theirs)) and {type(rate) for rate in found} == {float}


def test_a_scheduler_that_is_never_stepped_reports_the_rate_last_used():
    model = network()
    opt, _ = ours(model)
    scheduler = gtx.PassiveLR(opt.branch("b"))
    train(model, opt, range(3))
    assert scheduler.get_last_lr() == [0.375]


def test_under_accumulate_it_reports_the_rate_of_the_window():
    model, seen = network(), []
    opt = gtx.Optimizer(model, gtx.accumulate(gtx.sgd(SCHEDULE), 2), fused=False)
    scheduler = gtx.PassiveLR(opt)
    train(model, opt, range(4), lambda: (seen.extend(scheduler.get_last_lr()), scheduler.step()))
    assert seen == [0.5, 0.5, 0.4375, 0.4375]


def test_who_feeds_the_plateau_is_not_in_the_checkpoint():
    opt = gtx.Optimizer(network(), gtx.sgd(gtx.reduce_on_plateau(0.1)))
    by_hand, unfed = gtx.PassiveLR(opt, metric_by_hand=True), gtx.PassiveLR(opt)
    by_hand.step()
    unfed.load_state_dict(by_hand.state_dict())
    with pytest.raises(ValueError, match="metric_by_hand=True"):
        unfed.step()


def test_a_scheduler_that_writes_the_same_rate_is_refused_at_the_first_step():
    model = network()
    opt = gtx.Optimizer(model, gtx.sgd(SCHEDULE))
    LambdaLR(opt, lambda step: 1.0)
    with pytest.raises(ValueError, match="Drop one of the two"):
        train(model, opt, [0])


@both_modes
def test_swalr_takes_over_from_a_schedule_for_good(fused):
    def run(make):
        model = network()
        opt, scheduler = make(model)
        train(model, opt, range(3), scheduler.step)
        swa = SWALR(opt, 0.05, anneal_epochs=3)
        train(model, opt, range(2))
        train(model, opt, range(2), swa.step)
        saved, opt = copy.deepcopy(opt.state_dict()), make(model)[0]
        opt.load_state_dict(saved)
        return train(model, opt, range(2))

    close(run(lambda model: ours(model, fused)), run(theirs), 1e-6)


def test_a_swalr_from_the_start_is_refused():
    model = network()
    opt, _ = ours(model)
    SWALR(opt, 0.05)
    with pytest.raises(ValueError, match="Build the SWALR at the step"):
        train(model, opt, [0])


def test_a_plateau_that_has_been_fed_is_not_refused():
    opt = gtx.Optimizer(torch.nn.Linear(1, 1), gtx.sgd(gtx.reduce_on_plateau(1.0, patience=0)))
    scheduler = gtx.PassiveLR(opt)
    for _ in range(2):
        opt.observe(metric=1.0)
        scheduler.step()
    assert scheduler.get_last_lr() == [0.1]
