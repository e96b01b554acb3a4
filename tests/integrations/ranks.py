"""What each of two gloo ranks runs, with elementwise rules."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradtx as gtx
from tests.integrations.world import serve
from tests.ways import TOWERS, FiveStagesByHand, InPlace, Pure, close, five_stages, identical


class Net(nn.Module):
    """Odd sizes, so shards are uneven; one leaf is large, and one has an empty shard."""

    def __init__(self, hidden=301):
        super().__init__()
        torch.manual_seed(0)
        self.visual, self.fusion_model = nn.Linear(131, hidden), nn.Linear(hidden, 5)
        self.text = nn.Linear(5, 1)
        self.double()

    def forward(self, x):
        return self.text(self.fusion_model(self.visual(x).tanh()))


def backward(model, step, rows=slice(None)):
    x = torch.randn(8, 131, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    model.zero_grad()
    (10 * model(x[rows]) - x[rows, :1]).square().mean().backward()


def train(model, opt, steps, rows=slice(None)):
    for step in steps:
        backward(model, step, rows)
        opt.step()
    whole = {
        k: p.full_tensor() if isinstance(p, DTensor) else p for k, p in model.named_parameters()
    }
    return {name.removeprefix("module."): p.detach().clone() for name, p in whole.items()}


def single(steps=6, **options):
    model = Net(**options)
    return train(model, FiveStagesByHand(dict(model.named_parameters())), range(steps))


def mine():
    return slice(dist.get_rank(), None, 2)


def sharded():
    return fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))


def ddp(fused, folder):
    model = nn.parallel.DistributedDataParallel(Net())
    close(
        train(model, gtx.Optimizer(model, five_stages(), fused=fused), range(6), mine()), single()
    )


def fsdp(fused, folder):
    model = sharded()
    opt = gtx.Optimizer(model, five_stages(), fused=fused)
    close(train(model, opt, range(6), mine()), single())
    with CommDebugMode() as communication:
        opt.step()
    assert communication.get_total_counts() == 1


def pure_update_on_shards(fused, folder):
    model, tx = sharded(), five_stages()
    params = gtx.params_of(model)
    state, step = tx.init(params), gtx.inplace_step(tx, fused=fused)
    for n in range(6):
        backward(model, n, mine())
        grads, params = {k: p.grad for k, p in model.named_parameters()}, gtx.params_of(model)
        if n % 2:
            step(grads, state, params)
        else:
            updates, state = tx.update(grads, state, params)
            model.load_state_dict(gtx.apply_updates(params, updates))
    close(train(model, None, ()), single())


def tensor_parallel(fused, folder):
    """DTensors, sharded and replicated, beside plain leaves."""
    plan = {
        "visual": ColwiseParallel(use_local_output=False),
        "fusion_model": RowwiseParallel(output_layouts=Replicate()),
    }
    model = parallelize_module(Net(), init_device_mesh("cpu", (2,)), plan)
    assert not isinstance(model.text.weight, DTensor)
    close(train(model, gtx.Optimizer(model, five_stages(), fused=fused), range(6)), single())


def a_nan_on_one_rank(fused, folder):
    model = sharded()
    opt = gtx.Optimizer(model, gtx.skip_nonfinite(five_stages()), fused=fused)
    backward(model, 9, mine())
    if dist.get_rank() == 1:
        model.visual.bias.grad.to_local()[0] = math.nan
    opt.step()
    close(train(model, opt, range(6), mine()), single())
    assert opt.metrics()["skipped_steps"] == 1


class ByRows(gtx.Rule):
    def apply(self, g, x):
        return g / g.shape[0], {}


class Centred(gtx.Rule):
    def apply(self, g, x):
        return g - g.mean(0), {}


def a_rule_sees_the_whole_leafs_shape(fused, folder):
    params = gtx.params_of(sharded())
    grads = {path: torch.ones_like(p) for path, p in params.items()}
    for way in (Pure, InPlace):
        for path, p in way(ByRows(), params, fused).step(grads).items():
            close(p.full_tensor(), params[path].full_tensor() + 1 / len(p))
        for path, p in way(Centred(), params, fused).step(params).items():
            whole = params[path].full_tensor()
            close(p.full_tensor(), 2 * whole - whole.mean(0))


class Summed(gtx.Rule):
    def slots(self, param):
        return {"rows": gtx.Along(0)}

    def apply(self, g, x):
        rows = x.rows + (g.sum(1, keepdim=True) if g.ndim > 1 else g)
        return g * rows - (-g).amax(), {"rows": rows}


def totals_where_a_rank_has_no_row(fused, folder):
    mesh = next(sharded().parameters()).device_mesh
    shapes = (1,), (1, 4), (3, 1)
    ones = [distribute_tensor(torch.ones(shape), mesh, [Shard(0)]) for shape in shapes]
    run = InPlace(Summed(), dict(zip("abc", ones)), fused)
    for p, end in zip(run.step(dict(zip("abc", ones))).values(), (3, 6, 3)):
        close(p.full_tensor(), torch.full(p.shape, end))


def noise_and_small_state_on_shards(fused, folder):
    params = gtx.params_of(sharded())
    tx = gtx.chain(gtx.add_noise(0.1, 0.5), gtx.store_state(gtx.lamb(0.1), torch.bfloat16))
    reference, run = Pure(tx, params), InPlace(tx, params, fused)
    for _ in range(3):
        expected = reference.step(params)
        for path, p in run.step(params).items():
            close(p.to_local(), expected[path].to_local())


def load(model, opt, folder, **options):
    options = StateDictOptions(**options)
    saved = dict(zip(("model", "opt"), get_state_dict(model, opt, options=options)))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"], options=options
    )


def scheduled():
    """The five stages, with a rate that the chain owns."""
    rates = {"visual": lambda step: 1e-2 + 0 * step, "fusion": 1e-1, "text": 5e-3}
    return five_stages(rates)


def distributed_checkpoint(fused, folder):
    for name, steps, options in (
        ("0", 0, {}),
        ("3", 3, {}),
        ("flat", 3, {"flatten_optimizer_state_dict": True}),
    ):
        model, twin = sharded(), sharded()
        opt, resumed = (gtx.Optimizer(m, scheduled(), fused=fused) for m in (model, twin))
        train(model, opt, range(steps), mine())
        model.zero_grad()
        states = get_state_dict(model, opt, options=StateDictOptions(**options))
        dcp.save(dict(zip(("model", "opt"), states)), checkpoint_id=folder / name)
        load(twin, resumed, folder / name, **options)
        expected = train(model, opt, range(steps, 6), mine())
        identical(train(twin, resumed, range(steps, 6), mine()), expected)
        close(expected, single())
        assert resumed.param_groups[0]["gradtx"]["scale_by_lr/step/visual"] == 6


def full_state_dict(fused, folder):
    model, twin, options = sharded(), sharded(), StateDictOptions(full_state_dict=True)
    opt, resumed = (gtx.Optimizer(m, five_stages(), fused=fused) for m in (model, twin))
    train(model, opt, range(3), mine())
    weights, state = get_state_dict(model, opt, options=options)
    set_state_dict(twin, resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    close(train(twin, resumed, range(3, 6), mine()), single())


def across_ranks():
    clip = gtx.clip_by_group_norm(1.0, TOWERS, process_group=dist.group.WORLD)
    return gtx.skip_nonfinite(
        gtx.chain(clip, *five_stages().txs[1:]), process_group=dist.group.WORLD
    )


def zero_redundancy(fused, folder):
    def build(model):
        groups = [{"params": list(tower.parameters())} for tower in model.module.children()]
        cls = gtx.optimizer_class(across_ranks, names=model)
        return ZeroRedundancyOptimizer(groups, cls, fused=fused)

    model = nn.parallel.DistributedDataParallel(Net())
    opt = build(model)
    train(model, opt, range(3), mine())
    opt.consolidate_state_dict(0)
    saved = [opt.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    opt = build(model)
    opt.load_state_dict(copy.deepcopy(saved[0]))
    close(train(model, opt, range(3, 6), mine()), single())


def pipeline(fused, folder):
    """Two real pipeline stages, with a clip group that spans both."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def loss(output, target):
        return (output - target).square().mean()

    rank, whole, x = dist.get_rank(), Net(), torch.randn(8, 131, dtype=torch.float64)
    layers = [whole.visual, nn.Tanh(), whole.fusion_model, whole.text]
    part, whole = (
        copy.deepcopy(nn.Sequential(*layers[2 * rank : 2 * rank + 2])),
        nn.Sequential(*layers),
    )
    clip = gtx.clip_by_global_norm(0.1, process_group=dist.group.WORLD)
    opt = gtx.Optimizer(part, gtx.chain(clip, gtx.sgd(0.1, 0.9)), fused=fused)
    theirs = torch.optim.SGD(whole.parameters(), 0.1, 0.9)
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, loss)
    for _ in range(3):
        opt.zero_grad(), theirs.zero_grad()
        schedule.step(x) if rank == 0 else schedule.step(target=x[:, :1])
        loss(whole(x), x[:, :1]).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        opt.step(), theirs.step()
        close(opt.metrics()["grad_norm"], norm)
    close(part[0].weight, whole[2 * rank].weight)


def evaluation_weights_on_shards(fused, folder):
    def run(model, rows):
        opt, scores = gtx.Optimizer(model, gtx.average_params(gtx.sgd(1e-3), 0.5), fused=fused), []
        for _ in range(2):
            train(model, opt, range(2), rows)
            opt.zero_grad()  # A gathered root does not show the shards, to zero them.
            for switch in (opt.eval, opt.train):  # Each forward leaves the root gathered.
                switch()
                with torch.no_grad():
                    scores.append(model(torch.ones(1, 131, dtype=torch.float64)))
        return {"scores": torch.cat(scores), **train(model, opt, range(2), rows)}

    close(run(sharded(), mine()), run(Net(), slice(None)))


def changes_on_shards(fused, folder):
    def run(model, rows):
        old = torch.optim.Adam(model.parameters(), 0.01)
        train(model, old, range(2), rows)
        opt = gtx.Optimizer(model, gtx.adam(), fused=fused)
        opt.from_torch(old)
        opt.set_chain(gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(0.02)))
        opt.reset_state("text.*")
        opt.replace_param(model.visual.bias, model.visual.bias, [*range(300, 0, -1), -1])
        return train(model, opt, range(2, 4), rows)

    close(run(sharded(), mine()), run(Net(), slice(None)))


def inspecting_shards(fused, folder):
    """Every rank finds what one process does, also a NaN that only the other has."""
    matrices = gtx.muon(0.02, ns_dtype=None)
    small = gtx.store_state(gtx.adam(0.01), "int8")
    for tx in (five_stages(), matrices, gtx.adafactor(0.01), gtx.lamb(0.01), small):
        found = []
        for model, rows in ((sharded(), mine()), (Net(), slice(None))):
            opt = gtx.Optimizer(model, tx, fused=fused)
            train(model, opt, range(2), rows)
            backward(model, 2, rows)
            found.append(opt.inspect().as_dict())
        assert found[0] == pytest.approx(found[1], rel=1e-6)

    model = sharded()
    backward(model, 0, mine())
    if dist.get_rank() == 1:
        model.fusion_model.bias.grad.to_local()[0] = math.nan
    found = gtx.Optimizer(model, five_stages()).inspect()
    assert found.first_nonfinite == ("gradient", "fusion_model.bias", False)
    assert math.isnan(found.largest["gradient"]["fusion_model.bias"])


def _run(scenario, fused, folder):
    scenario(fused, folder / f"saved-{fused}")


SCENARIOS = [ddp, fsdp, pure_update_on_shards, tensor_parallel, a_nan_on_one_rank]
SCENARIOS += [a_rule_sees_the_whole_leafs_shape, noise_and_small_state_on_shards]
SCENARIOS += [distributed_checkpoint, full_state_dict, zero_redundancy, pipeline]
SCENARIOS += [evaluation_weights_on_shards, changes_on_shards, totals_where_a_rank_has_no_row]
SCENARIOS += [inspecting_shards]

if __name__ == "__main__":
    serve({f"{s.__name__}-{f}": partial(_run, s, f) for s in SCENARIOS for f in (False, True)})
