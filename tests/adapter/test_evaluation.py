"""Evaluation weights, and closures that a chain runs again."""

import copy

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.adapter.training import batch, loss_of, network, train
from tests.ways import cloned, close, identical

AVERAGES = [gtx.average_params(gtx.sgd(0.1), 0.5), gtx.schedule_free_sgd(0.1)]


@pytest.mark.parametrize("tx", AVERAGES)
def test_weights_that_are_loaded_during_evaluation_stay(tx):
    model = network()
    opt = gtx.Optimizer(model, tx, fused=False)
    trained = cloned(dict(train(model, opt, range(3))))
    opt.eval()
    model[0].load_state_dict(network()[0].state_dict())
    with pytest.warns(UserWarning, match=r"'0\.weight', '0\.bias' changed after eval"):
        opt.train()
    identical(model[0].weight, network()[0].weight), identical(model[2].weight, trained["2.weight"])


@pytest.mark.filterwarnings("error:.*changed after")
@pytest.mark.parametrize("tx", AVERAGES)
@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("order", [1, -1])
def test_going_back_to_a_checkpoint_during_evaluation(tx, saved_in, order):
    model = network()
    opt = gtx.Optimizer(model, tx, fused=False)
    train(model, opt, range(3))
    getattr(opt, saved_in)()
    saved = [(one, copy.deepcopy(one.state_dict())) for one in (model, opt)]
    opt.train()
    expected = cloned(dict(train(model, opt, range(3, 6))))
    opt.eval()
    for one, checkpoint in saved[::order]:
        one.load_state_dict(checkpoint)
    opt.set_chain(gtx.chain(gtx.track_norm("before"), tx))
    opt.train()
    identical(dict(train(model, opt, range(3, 6))), expected)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("tx", [gtx.sam(gtx.sgd(0.1)), gtx.lbfgs()])
def test_batch_statistics_move_once_a_step(tx, known):
    model = nn.BatchNorm1d(1)
    opt, mean = gtx.Optimizer(model if known else model.parameters(), tx), model.running_mean

    def closure():
        opt.zero_grad()
        loss = (model(torch.tensor([[0.0], [2.0]])) - 1).square().sum()
        loss.backward()
        return loss

    if not known:
        with pytest.raises(ValueError, match="pass names=model"):
            opt.step(closure)
        model.num_batches_tracked.zero_()
        opt = gtx.Optimizer(model.parameters(), tx, names=model)
    opt.step(closure)
    close(model.running_mean, [0.1], 1e-6)
    assert model.running_mean is mean and model.num_batches_tracked == 1


@pytest.mark.parametrize("before", ["nothing", "the same batch", "another batch"])
def test_a_closure_that_adds_to_other_batches_gradients_is_refused(before):
    model, twin = network(), network()
    opt = gtx.Optimizer(model, gtx.sam(gtx.sgd(0.1), rho=1e-9), fused=False)

    def closure():
        loss = loss_of(model, batch(0))
        loss.backward()
        return loss

    if before != "nothing":
        loss_of(model, batch(int(before == "another batch"))).backward()
    if before == "another batch":
        with pytest.raises(ValueError, match="only its batch would count"):
            opt.step(closure)
    else:
        opt.step(closure)
        train(twin, torch.optim.SGD(twin.parameters(), 0.1), [0])
    close(model.state_dict(), twin.state_dict(), 1e-8)


class WithModes(torch.optim.SGD):
    """Another library's optimizer with evaluation weights."""

    mode = "train"

    def eval(self):
        self.mode = "eval"

    def train(self):
        self.mode = "train"


def nests_and_survives_errors(opt, mode):
    with opt.evaluating():
        with opt.evaluating():
            assert mode() == "eval"
        assert mode() == "eval"
    assert mode() == "train"
    with pytest.raises(KeyError), opt.evaluating():
        raise KeyError
    assert mode() == "train"
    opt.eval()
    with opt.evaluating():
        opt.train()
    assert mode() == "eval"


@pytest.mark.parametrize("tx", AVERAGES)
@pytest.mark.parametrize("kind", ["whole", "branch", "wrap"])
def test_a_block_of_evaluation_restores_the_earlier_mode(tx, kind):
    model = network()
    opt = gtx.Optimizer(model, gtx.partition({"all": tx}, gtx.label({}, "all")), fused=False)
    trained = train(model, opt, range(3))["0.bias"].clone()
    average = gtx.eval_params(opt.tx, opt.functional_state(), gtx.params_of(model))["0.bias"]
    modes = {tuple(trained.tolist()): "train", tuple(average.tolist()): "eval"}
    kinds = {"whole": opt, "branch": opt.branch("all"), "wrap": gtx.wrap(opt, gtx.clip(1.0))}
    nests_and_survives_errors(kinds[kind], lambda: modes[tuple(model[0].bias.tolist())])


def test_a_block_of_evaluation_around_another_librarys_optimizer():
    inner = WithModes(network().parameters())
    nests_and_survives_errors(gtx.wrap(inner, gtx.clip(1.0)), lambda: inner.mode)
