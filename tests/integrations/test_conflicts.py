"""Which chains fight a trainer's clip or scheduler."""

import math

import pytest
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import gradtx as gtx
from gradtx.integrations.conflicts import Setting, refuse_clip, refuse_schedulers
from gradtx.integrations.feeding import clean_monitor
from tests.adapter.training import network

pytestmark = pytest.mark.cpu_only
CLIP = Setting("The trainer", "turn it off")
PARTS = gtx.label({"a": "0.*"}, default="b")
SGD, SCHEDULE = gtx.sgd(0.1), gtx.linear_schedule(1.0, 0.1, 5)


class clamp(gtx.Rule):
    role = "clip"

    def apply(self, g, x):
        return g.clamp(-1, 1), {}


FIGHTING = {
    "value": gtx.chain(gtx.clip(1.0), SGD),
    "scheduled": gtx.chain(gtx.zero_nans(), gtx.scale(2.0), gtx.clip_by_global_norm(SCHEDULE), SGD),
    "one label": gtx.chain(gtx.clip_by_group_norm({"a": None, "b": 1.0}, PARTS), SGD),
    "one branch": gtx.partition({"a": gtx.adam(), "b": gtx.chain(gtx.clip(1.0), SGD)}, PARTS),
    "in a gate": gtx.accumulate(gtx.chain(gtx.adaptive_grad_clip(0.1), SGD), 2),
    "in sam": gtx.sam(gtx.chain(gtx.clip(1.0), SGD)),
    "a user's": gtx.chain(clamp(), SGD),
    "skip": gtx.skip_large_updates(SGD, 100.0),
    "clip_spikes": gtx.chain(gtx.clip_spikes(), SGD),
    "skip_spikes": gtx.skip_spikes(SGD),
}
PEACEFUL = {
    "zero_nans": gtx.chain(gtx.zero_nans(), SGD),
    "measures": gtx.chain(gtx.clip_by_global_norm(None), gtx.clip_by_global_norm(math.inf), SGD),
    "adafactor": gtx.adafactor(0.1),
    "of updates": gtx.chain(gtx.scale_by_adam(), gtx.clip_by_block_rms(1.0), SGD),
    "of steps": gtx.chain(gtx.partition({"a": SGD, "b": gtx.adam()}, PARTS), gtx.clip(1.0)),
    "skip_nonfinite": gtx.skip_nonfinite(SGD),
    "stable_adamw": gtx.stable_adamw(),
}


@pytest.mark.parametrize("name", FIGHTING)
def test_a_chain_that_needs_unclipped_gradients(name):
    with pytest.raises(ValueError, match="turn it off"):
        refuse_clip([gtx.Optimizer(network(), FIGHTING[name])], CLIP)


@pytest.mark.parametrize("name", PEACEFUL)
def test_a_chain_that_takes_clipped_gradients(name):
    assert refuse_clip([gtx.Optimizer(network(), PEACEFUL[name])], CLIP) is None


@pytest.mark.parametrize("tx", [gtx.sgd(SCHEDULE), gtx.chain(SGD, gtx.scale_by_schedule(SCHEDULE))])
def test_a_scheduler_fights_only_the_schedule_of_its_own_branch(tx):
    opt = gtx.Optimizer(network(), gtx.partition({"a": tx, "b": SGD}, PARTS))
    a, b = opt.branch("a"), opt.branch("b")
    refuse_schedulers([StepLR(b, 1), gtx.PassiveLR(a)], "drop it")
    with pytest.raises(ValueError, match="drop it"):
        refuse_schedulers([StepLR(a, 1)], "drop it")


def test_torchs_plateau_may_go_with_a_warm_up_factor():
    opt = gtx.Optimizer(network(), gtx.chain(SGD, gtx.scale_by_schedule(SCHEDULE)))
    assert refuse_schedulers([ReduceLROnPlateau(opt)], "drop it") is None


def test_monitor_is_a_name():
    with pytest.raises(TypeError, match="name of a metric"):
        clean_monitor(0.5)
