"""Chains that would train wrongly in silence."""

import pytest
import torch

import gradtx as gtx
from tests.ways import Adapter, Pure, close, every_way, tensors

BF16 = torch.bfloat16
DECAY = gtx.add_decayed_weights(0.1)


class Downhill(gtx.Rule):
    def apply(self, g, x):
        return -0.1 * g, {}


@every_way
@pytest.mark.parametrize("penalty", [DECAY, gtx.add_proximal_term(0.1)])
@pytest.mark.parametrize(
    "descent",
    [gtx.scale(-0.1), gtx.scale(torch.tensor(-0.1)), gtx.scale_by_schedule(lambda s: -0.1)],
)
def test_a_penalty_on_finished_steps(way, descent, penalty):
    with pytest.raises(ValueError, match="would push the wrong way"):
        way(gtx.chain(descent, penalty), tensors(p=1))


@pytest.mark.parametrize("descent", [Downhill(), gtx.stateless(lambda u, p: u)])
def test_an_optimizer_knows_that_its_updates_are_steps(descent):
    with pytest.raises(ValueError, match="would push the wrong way"):
        Adapter(gtx.chain(descent, DECAY), tensors(p=1))
    run = Adapter(gtx.sgd(0.1), tensors(p=1))
    with pytest.raises(ValueError, match="would push the wrong way"):
        run.opt.set_chain(gtx.chain(descent, DECAY))
    assert run.opt.tx == gtx.sgd(0.1)


@every_way
@pytest.mark.parametrize("last", [gtx.scale_by_lr(0.1), gtx.scale(-0.1), Downhill()])
def test_a_penalty_while_maximizing_is_right(way, last):
    run = way(gtx.chain(gtx.scale(-1.0), DECAY, last), tensors(p=1))
    close(run.step(tensors(p=0))["p"], 0.99)


def nested(inner):
    return [
        gtx.transform(inner.init, inner.update),
        gtx.transform(lambda p: {"own": inner.init(p)}, lambda g, s, p: (g, s)),
    ]


@pytest.mark.parametrize("way", [Pure, Adapter])
@pytest.mark.parametrize("last", [gtx.keep_master_weights(), gtx.round_stochastically()])
def test_rounding_inside_a_transform(way, last):
    for tx in nested(gtx.chain(gtx.sgd(0.1), last)):
        with pytest.raises(ValueError, match=r"is inside transform.*move it out"):
            way(tx, tensors(BF16, p=[1])).step(tensors(BF16, p=[1]))
        way(tx, tensors(p=[1])).step(tensors(p=[1]))


@pytest.mark.parametrize("way", [Pure, Adapter])
def test_an_average_inside_a_transform(way):
    for tx in nested(gtx.average_params(gtx.sgd(0.1))):
        run = way(tx, tensors(p=[1]))
        run.step(tensors(p=[1]))
        with pytest.raises(ValueError, match=r"average_params is inside transform.*move it out"):
            run.evaluated()


@every_way
@pytest.mark.parametrize("tx", [gtx.prodigy(), gtx.dog(), gtx.mechanize(gtx.adam(1.0))])
def test_steps_too_small_for_24_bits(way, tx):
    with pytest.raises(ValueError, match="never move; use bits=32"):
        way(gtx.chain(tx, gtx.keep_master_weights(24)), tensors(BF16, p=[1.5]))
