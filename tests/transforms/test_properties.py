"""Stages and wrappers that no peer has, or that draw random numbers, against their definitions."""

import math

import pytest
import torch
from scipy import stats

import gradtx as gtx
from tests.ways import (
    F64,
    Adapter,
    Pure,
    cloned,
    close,
    every_way,
    identical,
    tensors,
    unfused_ways,
)


def draws(tx, batch=()):
    params = {name: torch.zeros(50_000, dtype=F64) for name in "ab"}
    grads, state, found = {k: p.expand(*batch, -1) for k, p in params.items()}, tx.init(params), []
    for _ in range(2):
        updates, state = tx.update(grads, state, params)
        found += updates.values()
    return torch.stack(found)


@pytest.mark.parametrize(
    ("make", "batch", "deviations"),
    [
        (lambda seed: gtx.add_noise(4.0, 2.0, seed), (), [2, 2, 1, 1]),
        (lambda seed: gtx.differentially_private_aggregate(2.0, 3.0, seed), (4,), [1.5] * 4),
    ],
)
def test_noise_is_normal_and_independent_over_leaves_steps_seeds_and_positions(
    make, batch, deviations
):
    found = torch.cat(
        [draws(make(seed), batch) / torch.tensor(deviations)[:, None] for seed in (0, 1)]
    )
    assert min(stats.kstest(row, "norm").pvalue for row in found.cpu()) > 1e-3
    correlations = torch.cat([found, found.roll(1, 1)]).corrcoef() - torch.eye(16)
    assert correlations.abs().max() < 4.5 / math.sqrt(50_000)


@unfused_ways
@pytest.mark.parametrize(
    "tx",
    [
        gtx.cautious(gtx.sgd(1.0, 0.5)),
        gtx.chain(gtx.cautious(gtx.trace(0.5)), gtx.sgd(1.0)),
        gtx.chain(gtx.scale(-1.0), gtx.cautious(gtx.sgd(1.0, 0.5, maximize=True))),
    ],
)
def test_cautious_drops_what_goes_against_the_gradient(way, tx):
    run = way(tx, tensors(p=[0, 0]))
    run.step(tensors(p=[4, 4]))
    close(run.step(tensors(p=[1, -1]))["p"], [-4 - 3 * 2, -4])


@every_way
def test_the_l1_step_soft_thresholds_by_the_rate(way):
    rate = gtx.scale_by_lr({"a": 0.5, "b": 0.25}, lambda path, _: path)
    run = way(gtx.chain(rate, gtx.l1_proximal_step(2.0)), tensors(a=[3, -3, 1], b=[3]))
    identical(cloned(run.step(tensors(a=[2, 2, 1], b=[0]))), tensors(a=[1, -3, 0], b=[2.5]))


@unfused_ways
def test_layerwise_decay(way):
    params = tensors(embed=0, block0=0, block1=0, head=0)
    run = way(
        gtx.chain(gtx.sgd(1.0), gtx.layerwise_lr_decay(0.5, ["embed", "block0", "block*"])), params
    )
    close(
        run.step(dict.fromkeys(params, torch.ones((), dtype=F64))),
        tensors(embed=-0.125, block0=-0.25, block1=-0.5, head=-1),
    )


@unfused_ways
def test_nans_large_norms_and_conditions(way):
    run = way(
        gtx.chain(gtx.zero_nans(), gtx.skip_large_updates(gtx.sgd(1.0), 25.0)), tensors(p=[0, 0])
    )
    for grad in ([math.nan, 2], [3, 4], [math.inf, 0]):
        close(run.step(tensors(p=grad))["p"], [0, -2])
    assert run.metrics()["skipped_steps"] == 2
    run = way(gtx.chain(gtx.conditionally_transform(gtx.clip(1.0)), gtx.sgd(1.0)), tensors(p=0))
    assert [run.step(tensors(p=5), condition=c)["p"].item() for c in (True, False)] == [-1, -6]


@unfused_ways
@pytest.mark.parametrize(("decay", "expected"), [(None, -2), (0.5, (-1 - 2 * 2 - 3 * 4) / 7)])
def test_the_average_of_the_weights(way, decay, expected):
    run = way(gtx.average_params(gtx.sgd(1.0), decay), tensors(p=0))
    for _ in range(3):
        run.step(tensors(p=1))
    close(run.evaluated()["p"], expected)
    assert run.params["p"] == -3


def test_a_checkpoint_saved_in_eval_mode_resumes_exactly():
    straight, resumed = (Adapter(gtx.schedule_free_adamw(0.1), tensors(p=[1, 2])) for _ in range(2))
    for step in range(6):
        if step == 3:
            resumed.opt.eval(), resumed.opt.eval()
            assert not torch.equal(resumed.params["p"], straight.params["p"])
            resumed.resume()
            with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
                resumed.opt.step()
        resumed.opt.train()
        identical(resumed.step(tensors(p=[step, 1])), straight.step(tensors(p=[step, 1])))


def test_the_loss_comes_from_the_closure_or_is_asked_for():
    with pytest.raises(TypeError, match="needs the input 'loss'"):
        Pure(gtx.polyak_sgd(), tensors(p=0)).step(tensors(p=1))
    run = Adapter(gtx.polyak_sgd(), tensors(p=0))
    with pytest.raises(TypeError, match="give step a closure"):
        run.step(tensors(p=2))
    run.opt.step(lambda: torch.tensor(1.0))
    assert run.params["p"] == -0.5


def test_groups_with_different_lengths_of_betas():
    tx = gtx.partition({"a": gtx.adan(0.5), "b": gtx.adam(0.25)}, lambda path, _: path)
    close(Adapter(tx, tensors(a=0, b=0)).step(tensors(a=1, b=1)), tensors(a=-0.5, b=-0.25), 1e-7)


@pytest.mark.parametrize(
    "tx",
    [
        gtx.cautious(gtx.chain(gtx.adam(), gtx.project_params(gtx.projection_box, -1.0, 1.0))),
        gtx.chain(gtx.sgd(), gtx.keep_params_nonnegative(), gtx.scale(2.0)),
        gtx.chain(gtx.average_params(gtx.adam()), gtx.keep_params_nonnegative()),
    ],
)
def test_a_final_step_is_not_changed_afterwards(tx):
    with pytest.raises(ValueError, match="taken it as final"):
        tx.init(tensors(p=0))


@unfused_ways
def test_an_average_around_a_projection_or_before_a_freeze(way):
    boxed = gtx.chain(gtx.sgd(1.0), gtx.project_params(gtx.projection_box, -1.0, 1.0))
    run = way(gtx.chain(gtx.average_params(boxed, None), gtx.freeze("b")), tensors(a=0, b=0, c=5))
    for _ in range(2):
        run.step(tensors(a=0.75, b=1, c=None))
    close(run.evaluated(), tensors(a=-0.875, b=0, c=1))


@pytest.mark.filterwarnings("error")
def test_groups_do_not_warn_about_a_decay_that_was_never_asked_for():
    gtx.Optimizer([{"params": [torch.zeros(1, requires_grad=True)], "eps": 1e-6}], gtx.prodigy())
