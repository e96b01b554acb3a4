"""The guards on two ranks, against arithmetic on whole leaves."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import gradtx as gtx
from tests.integrations.matrix_ranks import like, mesh, whole
from tests.integrations.world import serve
from tests.ways import F64, Adapter, Pure, cloned, close, give, gradients, tensors

# Three heads of three rows, so that the shards are uneven and cut through a head.
OWN_LOGITS = [[400.0, torch.nan, 10.0], [200.0, 2500.0, 20.0]]
ROOTS = [0.5] * 3 + [0.2] * 3 + [1.0] * 3


def attention():
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(4, 9, dtype=F64) for name in "qkv"})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = attention()


def clipped(tx, **options):
    return gtx.qk_clip(tx, 3, query="q", key="k", **options)


def follows_one_process(model, logits, fused=None, **options):
    inner, params = gtx.muon(0.1, ns_dtype=None), dict(model.named_parameters())
    opt = gtx.Optimizer(model, clipped(inner, **options), fused=fused)
    plain, roots = Pure(inner, gtx.params_of(Net())), torch.tensor(ROOTS, dtype=F64)
    for grads in gradients(2, {path: p.shape for path, p in params.items()}, gaps=False):
        give(params, {path: like(g, params[path]) for path, g in grads.items()})
        opt.step(max_logits={"attn": logits})
        for path, p in plain.step(grads).items():
            if ".v." not in path:
                p.mul_(roots if p.ndim == 1 else roots[:, None])
        close({path: whole(p) for path, p in params.items()}, plain.params)


def qk_clip_on_fsdp2_takes_the_largest_logit_of_any_rank(_):
    for fused in (False, True):
        for axis in (0, 1):
            model = Net()
            place = {"shard_placement_fn": lambda p, axis=axis: Shard(min(axis, p.ndim - 1))}
            fully_shard(model, mesh=mesh(2), **place)
            follows_one_process(model, torch.tensor(OWN_LOGITS[dist.get_rank()]), fused)


def qk_clip_takes_logits_that_are_sharded_by_head(_):
    logits = distribute_tensor(torch.tensor([400.0, 2500.0, 20.0]), mesh(2), [Shard(0)])
    follows_one_process(fully_shard(Net(), mesh=mesh(2)), logits)


def qk_clip_keeps_replicas_together_or_refuses(_):
    logits = OWN_LOGITS[dist.get_rank()]
    follows_one_process(Net(), logits, process_group=dist.group.WORLD)
    follows_one_process(Net(), [400.0, 2500.0, 20.0], alone=True)
    with pytest.raises(RuntimeError, match=r"process_group=.*alone=True"):
        follows_one_process(Net(), logits)


def a_spike_on_one_rank_is_a_spike_on_both(_):
    options = {"warmup_steps": 2, "z_threshold": 2.0, "process_group": dist.group.WORLD}
    clip = gtx.chain(gtx.clip_spikes(**options), gtx.sgd(1.0))
    # The norms are 5, 15 and 50: a mean of 10, a deviation of 5, and so z = 8.
    for tx, share in ((clip, (10 + 5 * 4 / 8) / 50), (gtx.skip_spikes(gtx.sgd(1.0), **options), 0)):
        for way in (Pure, Adapter):
            run, own = way(tx, tensors(p=0)), [[3, 9, 14], [4, 12, 48]][dist.get_rank()]
            for g in own:
                run.step(tensors(p=g))
            close(cloned(run.params["p"]), -own[0] - own[1] - own[2] * share)
            close(run.metrics()["grad_norm_limit"], 20)


def stable_adamw_takes_the_rms_of_whole_leaves(_):
    model, plain = (
        fully_shard(Net(), mesh=mesh(2)),
        Pure(gtx.stable_adamw(0.1), gtx.params_of(Net())),
    )
    opt, params = gtx.Optimizer(model, plain.tx), dict(model.named_parameters())
    for n, grads in enumerate(gradients(3, {path: p.shape for path, p in params.items()})):
        grads = {path: None if g is None else g * 9**n for path, g in grads.items()}
        give(params, {path: like(g, params[path]) for path, g in grads.items()})
        opt.step()
        close({path: whole(p) for path, p in params.items()}, plain.step(grads))


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        qk_clip_on_fsdp2_takes_the_largest_logit_of_any_rank,
        qk_clip_takes_logits_that_are_sharded_by_head,
        qk_clip_keeps_replicas_together_or_refuses,
        a_spike_on_one_rank_is_a_spike_on_both,
        stable_adamw_takes_the_rms_of_whole_leaves,
    )
}

if __name__ == "__main__":
    serve(SCENARIOS)
