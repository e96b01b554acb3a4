"""Which updates `average_params` samples."""

import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import gradtx as gtx
from tests.adapter.training import both_modes, network, train
from tests.ways import Adapter, cloned, close, every_way, identical, tensors, two_ways


def mean(**options):
    """On gradients of -1 a weight is the number of its updates, so this is their mean."""
    return gtx.average_params(gtx.sgd(1.0), None, **options)


def climb(run, steps, **inputs):
    for _ in range(steps):
        run.step(tensors(**dict.fromkeys(run.params, -1)), **inputs)


@both_modes
@pytest.mark.parametrize(
    ("start", "every", "samples"), [(3, 1, range(4, 12)), (0, 4, [4, 8]), (2, 3, [5, 8, 11])]
)
def test_the_plain_mean_is_torchs(start, every, samples, fused):
    model = network()
    tx = gtx.average_params(gtx.adam(0.1), None, start=start, every=every)
    opt, theirs = gtx.Optimizer(model, tx, fused=fused), AveragedModel(model)
    for update in range(1, 12):
        live = cloned(dict(train(model, opt, [update])))
        if update in samples:
            theirs.update_parameters(model)
        with opt.evaluating():
            if update < samples[0]:
                identical(dict(model.state_dict()), live)
            else:  # torch works out a sample's share in float32.
                close(model.state_dict(), theirs.module.state_dict(), 1e-7)


@every_way
@pytest.mark.parametrize("decay", [0.8, lambda step: 0.5 + step / 40], ids=["constant", "rising"])
def test_the_exponential_average_is_debiased_over_the_samples(way, decay):
    run = way(gtx.average_params(gtx.sgd(1.0), decay, start=2, every=3), tensors(p=0))
    total = weight = 0.0
    for update in range(1, 16):
        if update in (4, 7):
            run.resume()
        climb(run, 1)
        if update in (5, 8, 11, 14):
            d = decay(update - 1) if callable(decay) else decay
            total, weight = d * total + (1 - d) * update, d * weight + (1 - d)
        close(run.evaluated()["p"], total / weight if weight else update)


@every_way
def test_only_applied_updates_count(way):
    run = way(gtx.skip_nonfinite(gtx.accumulate(mean(start=1, every=2), 2)), tensors(p=0))
    for _ in range(6):
        climb(run, 1)
        run.step(tensors(p=math.nan))
        climb(run, 1)
    close(run.params["p"], 6), close(run.evaluated()["p"], (3 + 5) / 2)


@two_ways
def test_branches_that_take_turns_each_get_their_samples(way):
    parts = gtx.partition({"x": gtx.sgd(1.0), "y": gtx.sgd(1.0)}, gtx.label({"x": "a"}, "y"))
    run = way(gtx.average_params(parts, None, every=4), tensors(a=0, b=0))
    for _ in range(5):
        climb(run, 1, only="x"), climb(run, 1, only="y")
    close(run.evaluated(), tensors(a=(3 + 5) / 2, b=(2 + 4) / 2))


@pytest.mark.parametrize("how", ["unfrozen", "added"])
def test_a_leaf_that_joins_late_has_the_samples_from_then_on(how):
    run = Adapter(mean(start=1, every=3), tensors(a=0, b=0))
    a, b = run.params.values()
    b.requires_grad_(False)
    if how == "added":
        run.opt = gtx.Optimizer([("a", a)], run.tx, fused=False)
    for _ in range(5):
        run.step(tensors(a=-1, b=None))
    b.requires_grad_()
    if how == "added":
        run.opt.add_param_group({"params": [("b", b)]})
    climb(run, 1)
    close(run.evaluated(), tensors(a=4, b=1))
    climb(run, 5)
    close(run.evaluated(), tensors(a=(4 + 7 + 10) / 3, b=(2 + 5) / 2))


@pytest.mark.parametrize(("mask", "b"), [(None, (7 + 10) / 2), ("a", (4 + 7 + 10) / 3)])
def test_a_reset_drops_the_samples_and_keeps_their_places(mask, b):
    run = Adapter(mean(start=1, every=3), tensors(a=0, b=0))
    climb(run, 5)
    run.opt.reset_state(mask)
    close(run.evaluated()["a"], 5)
    climb(run, 6)
    close(run.evaluated(), tensors(a=(7 + 10) / 2, b=b))


@pytest.mark.parametrize(
    ("before", "samples"),
    [
        (gtx.sgd(1.0), [7, 10]),
        (mean(), [1, 2, 3, 4, 5, 7, 10]),
        (mean(every=2), [2, 4, 7, 10]),
        (mean(start=99), [7, 10]),
    ],
)
def test_a_new_chain_counts_from_the_start_of_the_run(before, samples):
    def gated(tx):  # The clip's clock counts micro-batches.
        return gtx.chain(gtx.clip(lambda step: 9.0), gtx.accumulate(tx, 2))

    run = Adapter(gated(before), tensors(p=0))
    climb(run, 10)
    run.opt.set_chain(gated(mean(start=1, every=3)))
    climb(run, 12)
    close(run.evaluated()["p"], sum(samples) / len(samples))


def test_the_weights_are_live_until_the_first_sample():
    tx, params = mean(start=5), tensors(p=0)
    _, state = tx.update(tensors(p=1), tx.init(params), params)
    identical(gtx.eval_params(tx, state, tensors(p=7)), tensors(p=7))


def test_the_defaults_keep_no_further_state():
    assert mean().init(tensors(p=0))["average_params"].keys() == {"count", "average"}


@pytest.mark.parametrize("option", [{"start": -1}, {"every": 0}, {"every": 1.5}])
def test_bad_numbers_are_refused(option):
    with pytest.raises(ValueError, match=f"average_params: {next(iter(option))} must be a whole"):
        mean(**option)


@every_way
def test_buffers_can_be_leaves_without_gradients(way):
    run = way(gtx.average_params(gtx.adamw(0.1), None, every=2), tensors(w=0, statistic=0))
    for update in range(1, 6):
        run.params["statistic"].data.fill_(update)
        run.step(tensors(w=1, statistic=None))
    close(run.params["statistic"], 5), close(run.evaluated()["statistic"], (2 + 4) / 2)


def test_the_pure_form_refuses_use_buffers():
    with pytest.raises(ValueError, match="put the buffers in params, with None"):
        mean(use_buffers=True).init({"p": torch.zeros(())})
