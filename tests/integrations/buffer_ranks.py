"""What each of two gloo ranks runs, with averaged buffers."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim.swa_utils import AveragedModel

import gradtx as gtx
from tests.adapter.test_buffers import averaged, floats, normed, through_distributed_checkpoint
from tests.adapter.training import batch, train
from tests.integrations.world import serve
from tests.ways import close, identical

TX = averaged(None, gtx.sgd(0.1, 0.9), start=1, every=2)


def whole(model):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in floats(model).items()}


def evaluated(model, opt):
    with opt.evaluating():
        return whole(model)


def sharded():
    model, mesh = normed(), init_device_mesh("cpu", (2,))
    model.register_buffer("spread", distribute_tensor(torch.zeros(3).double(), mesh, [Shard(0)]))
    return fully_shard(model, mesh=mesh), gtx.Optimizer(model, TX)


def steps(model, opt, numbers):
    for n in numbers:
        model.spread.add_(n)
        train(model, opt, [n])


def torchs_average():
    model = normed()
    model.register_buffer("spread", torch.zeros(3).double())
    opt = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    average = AveragedModel(model, use_buffers=True)
    for n in range(1, 8):
        steps(model, opt, [n])
        if n in (3, 5, 7):
            average.update_parameters(model)
    return floats(average.module)


def fsdp2_resumes(folder):
    straight = sharded()
    steps(*straight, range(1, 8))
    close(evaluated(*straight), torchs_average(), 1e-7)
    for mode in ("train", "eval"):
        for how in ("sharded", "flattened", "full"):
            old, new = sharded(), sharded()
            steps(*old, range(1, 6))
            getattr(old[1], mode)()
            if how == "full":
                options = StateDictOptions(full_state_dict=True)
                weights, state = get_state_dict(*old, options=options)
                set_state_dict(
                    *new, model_state_dict=weights, optim_state_dict=state, options=options
                )
            else:
                through_distributed_checkpoint(
                    old, new, folder / mode / how, flatten_optimizer_state_dict=how == "flattened"
                )
            new[1].train()
            steps(*new, range(6, 8))
            identical(whole(new[0]), whole(straight[0]))
            identical(evaluated(*new), evaluated(*straight))


def ddp_broadcasts_during_evaluation(folder):
    model = nn.parallel.DistributedDataParallel(normed())
    opt, theirs = gtx.Optimizer(model, averaged()), AveragedModel(model.module, use_buffers=True)
    mine = range(dist.get_rank(), 8, 2)
    train(model, opt, mine, partial(theirs.update_parameters, model.module))
    live = floats(model)
    warnings.filterwarnings("error", ".*changed after")
    with opt.evaluating(), torch.no_grad():
        close(floats(model.module), floats(theirs.module), 1e-7)
        model.eval()(batch(0))
    identical(floats(model), live)


def parts_of_a_model_are_refused(folder):
    model = normed()
    for names in (None, model):
        cls = gtx.optimizer_class(lambda: TX, names=names)
        with pytest.raises(ValueError, match="use_buffers=True, which needs the whole model"):
            ZeroRedundancyOptimizer(model.parameters(), cls)
    flat = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="use_buffers=True, which needs the whole model"):
        gtx.Optimizer(flat, TX)


SCENARIOS = [fsdp2_resumes, ddp_broadcasts_during_evaluation, parts_of_a_model_are_refused]

if __name__ == "__main__":
    serve({scenario.__name__: scenario for scenario in SCENARIOS})
