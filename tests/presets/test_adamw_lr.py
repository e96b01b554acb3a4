"""Muon and its kin with a rate of AdamW's own."""

import pytest
import torch

import gradtx as gtx
from tests.ways import F64, Pure, close, give, gradients, random_tree, torch_params, two_ways

SHAPES = {"w": (4, 6), "b": (4,)}
KIN = pytest.mark.parametrize("preset", [gtx.muon, gtx.normuon])


def test_a_scheduler_scales_both_rates_as_it_does_torchs_two_optimizers():
    ours, theirs = (torch_params(random_tree(SHAPES, torch.float32)) for _ in range(2))
    opt = gtx.Optimizer(ours.items(), gtx.muon(0.02, adamw_lr=0.003))
    opts = [opt, torch.optim.Muon([theirs["w"]], 0.02), torch.optim.AdamW([theirs["b"]], 0.003)]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(one, 5, 0.001) for one in opts]
    for grads in gradients(4, SHAPES, torch.float32, gaps=False):
        give(ours, grads), give(theirs, grads)
        rates = {"muon": opts[1].param_groups[0]["lr"], "adamw": opts[2].param_groups[0]["lr"]}
        assert {group["name"]: group["lr"] for group in opt.param_groups} == rates
        for one in (*opts, *schedulers):
            one.step()
        close(opt.metrics(), {f"lr/{name}": rate for name, rate in rates.items()})
    close(ours["b"], theirs["b"], 1e-6)
    close(ours["w"], theirs["w"], 1e-3)  # Both iterate in bfloat16.


@KIN
@two_ways
@pytest.mark.parametrize("kind", ["number", "tensor", "schedule"])
def test_adamws_leaves_take_it_and_the_matrices_do_not(preset, way, kind):
    given = {"number": 0.4, "tensor": torch.tensor(0.4, dtype=F64)}
    rate = given.get(kind, gtx.linear_schedule(0.4, 0.0, 4))
    run = way(preset(0.02, adamw_lr=rate, ns_dtype=None), random_tree(SHAPES))
    plain = Pure(preset(0.02, ns_dtype=None), random_tree(SHAPES))
    params = torch_params(random_tree(SHAPES))
    adamw = torch.optim.AdamW([params["b"]], 0.4)
    for step, grads in enumerate(gradients(3, SHAPES, gaps=False)):
        adamw.param_groups[0]["lr"] = 0.4 if kind in given else 0.4 - 0.1 * step
        give(params, grads), adamw.step()
        close(dict(run.step(grads)), {"w": plain.step(grads)["w"], "b": params["b"]})


@KIN
def test_the_rates_are_shown(preset):
    model = torch.nn.Linear(3, 2)
    cls = gtx.optimizer_class(preset)
    opt = cls(model.named_parameters(), lr=0.02, adamw_lr=0.003)
    for one in (opt, cls(model.named_parameters(), **opt.defaults)):
        assert [group["lr"] for group in one.param_groups] == [0.02, 0.003]
        assert (one.defaults["lr"], one.defaults["adamw_lr"]) == (0.02, 0.003)
        rows = {line.split()[0]: line.split() for line in one.describe().splitlines()}
        assert "0.02" in rows["weight"] and "0.003" in rows["bias"] and "0.02" not in rows["bias"]
    assert repr(preset(0.02, adamw_lr=0.003)) == f"{preset.__name__}(0.02, adamw_lr=0.003)"


@KIN
def test_both_or_a_bad_one_is_refused(preset):
    with pytest.raises(ValueError, match="adamw_lr or adamw_lr_ratio, not both"):
        preset(adamw_lr=0.1, adamw_lr_ratio=0.5)
    with pytest.raises(ValueError, match=f"{preset.__name__}: adamw_lr must be in"):
        preset(adamw_lr=-0.1)
