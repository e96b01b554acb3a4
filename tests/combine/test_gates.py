"""`accumulate` against gradients summed by hand."""

import pytest
import torch

import gradtx as gtx
from tests.ways import close, every_way, give, gradients, random_tree, tensors, torch_params


@every_way
def test_accumulate_matches_summing_grads_with_gaps(way):
    run = way(gtx.accumulate(gtx.adamw(0.1), 2), random_tree())
    params = torch_params(random_tree())
    opt, stream = torch.optim.AdamW(params.values(), 0.1), gradients(120)
    for window in zip(stream, stream):
        parts = {k: [g[k] for g in window if g[k] is not None] for k in params}
        give(params, {k: sum(found) / 2 if found else None for k, found in parts.items()})
        opt.step()
        run.step(window[0])
        close(run.step(window[1]), params)


@every_way
def test_flush_ends_a_window_early(way):
    run = way(gtx.accumulate(gtx.sgd(1.0), 4), tensors(p=0))
    run.step(tensors(p=2))
    close(run.step(tensors(p=4), flush=True)["p"], -3)
    run.step(tensors(p=5))
    close(run.step(tensors(p=None), flush=True)["p"], -8)
    close(run.step(tensors(p=None), flush=True)["p"], -8)
    with pytest.raises(ValueError, match=r"weight must be in \[0, inf\)"):
        run.step(tensors(p=1), weight=-1)
