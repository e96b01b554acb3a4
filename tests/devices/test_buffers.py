"""Averaged buffers on an accelerator."""

import copy
import math

import pytest
import torch

import gradtx as gtx
from tests.adapter.test_buffers import averaged, normed, shown
from tests.adapter.training import batch, loss_of
from tests.devices.common import F32, agree, waits
from tests.devices.test_waits import captured, device  # noqa: F401

CHAINS = {
    "plain": averaged(0.9, gtx.sgd(0.1)),
    "sampled": gtx.accumulate(
        averaged(lambda step: 0.5 + step / 40, gtx.sgd(0.1), start=1, every=2), 2
    ),
    "skipping": gtx.skip_nonfinite(averaged(None, gtx.sgd(0.1), every=2)),
}


def run(tx, where, log_on, **options):
    """The averages at the end, and how often each step after the first waited."""
    model, counts = normed(F32).to(where), []
    opt = gtx.Optimizer(model, tx, **options)
    for step in range(7):
        opt.zero_grad()
        is_bad = step == 2 and isinstance(tx, gtx.skip_nonfinite)
        (loss_of(model, batch(step, F32).to(where)) * (math.nan if is_bad else 1)).backward()
        model[1].running_mean = model[1].running_mean.clone()
        with waits(log_on) as log:
            opt.step()
        counts.append(len(log))
    return shown(model, opt), counts[1:]


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_buffers_add_no_wait(name, options, device):  # noqa: F811
    found, counts = run(CHAINS[name], device, device, **options)
    agree(found, run(CHAINS[name], torch.device("cpu"), device)[0])
    reads_flag = name == "skipping" and not options
    assert counts == [int(reads_flag)] * 6


def test_a_captured_step_averages_buffers(device):  # noqa: F811
    model = normed(F32).to(device)
    opt, level = gtx.Optimizer(model, averaged(every=2), capturable=True), model[1].running_mean
    loss_of(model, batch(0, F32).to(device)).backward()
    opt.step()
    graph = captured(opt.step, device)
    for update in range(2, 8):
        level.fill_(update)
        graph.replay()
        opt.state_dict()
    agree(
        {"level": shown(model, opt)["1.running_mean"]}, {"level": torch.full((7,), (2 + 4 + 6) / 3)}
    )


def test_a_run_goes_on_from_the_cpu_and_back(accelerator):
    def after(places):
        saved = None
        for n, where in enumerate(places):
            model = normed(F32).to(where)
            opt = gtx.Optimizer(model, CHAINS["sampled"])
            if saved is not None:
                model.load_state_dict(saved[0]), opt.load_state_dict(saved[1])
                opt.train()
            for step in range(7 * n, 7 * n + 7):
                opt.zero_grad()
                loss_of(model, batch(step, F32).to(where)).backward()
                opt.step()
            opt.eval()
            saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
        return shown(model, opt)

    agree(after(["cpu", accelerator, "cpu"]), after(["cpu"] * 3))
