"""`reduce_on_plateau` against torch's scheduler."""

import math
import random

import pytest
import torch

import gradtx as gtx
from tests.ways import every_way, tensors, unfused_ways


@unfused_ways
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "factor": 0.5, "cooldown": 2, "min_lr": 0.01},
        {"patience": 2, "mode": "max", "threshold": 0.1},
    ],
)
def test_matches_torch(way, options):
    run = way(gtx.sgd(gtx.reduce_on_plateau(1.0, **options)), tensors(p=0))
    opt = torch.optim.SGD([torch.zeros(())], 1.0)
    scheduler, rng = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, **options), random.Random(0)
    for report in range(60):
        metric = math.nan if report == 7 else rng.uniform(1, 2)
        scheduler.step(metric), run.observe(metric=metric)
        if report % 9 == 0:
            run.resume()
        run.step(tensors(p=1))
        assert run.metrics()["lr"].item() == pytest.approx(opt.param_groups[0]["lr"], rel=1e-12)


@every_way
@pytest.mark.parametrize("metric", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_constant_metric_of_either_sign_is_a_plateau(way, metric, mode):
    run, rates = way(gtx.sgd(gtx.reduce_on_plateau(1.0, patience=2, mode=mode)), tensors(p=0)), []
    for _ in range(4):
        run.observe(metric=torch.tensor(metric))
        run.step(tensors(p=1))
        rates.append(run.metrics()["lr"].item())
    assert rates == [1, 1, 1, 0.1]


@unfused_ways
def test_around_a_schedule_for_one_label(way):
    plateau = gtx.reduce_on_plateau(gtx.linear_schedule(1.0, 0.0, 4), factor=0.5, patience=0)
    run = way(gtx.scale_by_lr({"a": plateau, "b": 3.0}, lambda path, _: path), tensors(a=0, b=0))
    for _ in range(2):
        run.observe(metric=1)
        run.step(tensors(a=1, b=1))
    assert run.metrics() == {"lr/a": 0.375, "lr/b": 3}
