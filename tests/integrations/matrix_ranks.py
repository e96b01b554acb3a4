"""What each of two or four gloo ranks runs, with rules that need more than single elements."""

import sys
from collections import Counter
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from tests.integrations.ranks import load
from tests.integrations.world import serve
from tests.ways import F64, InPlace, Pure, close, give, gradients, random_tree


class Net(nn.Module):
    """Odd sizes, so that shards are uneven, and some are empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out, self.square = nn.Linear(7, 9), nn.Linear(9, 7), nn.Linear(5, 5)
        self.row, self.column, self.conv = nn.Linear(6, 1), nn.Linear(1, 3), nn.Conv2d(2, 3, 2)
        self.experts = nn.Parameter(torch.randn(3, 4, 5))
        self.double()


SHAPES = {name: tuple(p.shape) for name, p in Net().named_parameters()}


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def laid_out(layout):
    model = Net()
    if layout in ("plain", "ddp"):
        return model
    plan = {"qkv": ColwiseParallel(), "out": RowwiseParallel(), "square": ColwiseParallel()}
    line, grid = mesh(dist.get_world_size()), mesh(2, dist.get_world_size() // 2)
    if layout == "tp":
        experts = distribute_tensor(model.experts.detach(), line, [Shard(1)])
        model.experts = nn.Parameter(experts)
        return parallelize_module(model, line, plan)
    if layout == "fsdp+tp":
        return fully_shard(parallelize_module(model, grid["inner"], plan), mesh=grid["outer"])
    return fully_shard(model, mesh=grid if layout == "hsdp" else line)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def like(tensor, param):
    if tensor is None or not isinstance(param, DTensor):
        return tensor
    everywhere = [Replicate()] * param.device_mesh.ndim
    tensor = DTensor.from_local(tensor, param.device_mesh, everywhere)
    return tensor.redistribute(placements=param.placements)


def train(model, opt, steps=range(4)):
    params = dict(model.named_parameters())
    for grads in list(gradients(steps.stop, SHAPES))[steps.start :]:
        give(params, {path: like(g, params[path]) for path, g in grads.items()})
        opt.step()
    model.zero_grad()
    return {path: whole(p) for path, p in params.items()}


class Whitened(gtx.Rule):
    """It declares nothing, and has a slot of its own shape that starts from the weights."""

    def slots(self, param):
        return {"top": param.flatten()[:3].abs() + 1, "m": 0.0}

    def measure(self, g, x):
        return {"corner": gtx.Sum(g.flatten()[:2]), "rows": gtx.Norm(g.cumsum(0), axis=-1)}

    def apply(self, g, x):
        m = x.m + g.flip(0) / x.rows * x.corner
        return m / x.top.sum(), {"m": m, "top": x.top + g.flatten()[:3].abs()}


class Noisy(gtx.Rule):
    elementwise = False
    draws = 1

    def apply(self, g, x):
        return g + x.normal() + x.position, {}


def chains(group=None):
    layouts = {"stacked": "experts", "flattened": "conv.weight", "split": {"qkv.weight": (5, 2, 2)}}
    shared = {"process_group": group}
    muon = {**layouts, **shared, "ns_dtype": None}
    sizes = gtx.scale_by_adam()
    return {
        "muon": gtx.chain(gtx.clip_by_global_norm(1.0), gtx.muon(0.1, **muon)),
        "normuon": gtx.accumulate(gtx.chain(gtx.normuon(0.1, **muon), gtx.track_norm("u")), 2),
        "shampoo": gtx.shampoo(0.1, eps=0.1, block_size=4, graft=sizes, **shared),
        "soap": gtx.soap(0.1, eps=1e-3, precondition_every=2, **shared),
        "galore": gtx.galore(0.1, 1, 2, eps=0.1, **shared),
        "adafactor": gtx.skip_nonfinite(gtx.adafactor(0.1, factored_axes="largest")),
        "sm3": gtx.sm3(0.1),
        "adam_mini": gtx.adam_mini(0.1, heads={"qkv.weight": (4, 4, 1)}),
        "units": gtx.chain(gtx.centralize(), gtx.adaptive_grad_clip(0.5), gtx.sgd(0.1)),
        "own": gtx.chain(Whitened(), Noisy(), gtx.sgd(0.1)),
    }


@cache
def single(name, steps=4):
    model = Net()
    return train(model, gtx.Optimizer(model, chains()[name]), range(steps))


agree = partial(close, tol=1e-9)


def matches_one_process(layout, folder):
    for name, tx in chains(dist.group.WORLD if layout == "ddp" else None).items():
        model = laid_out(layout)
        agree(train(model, gtx.Optimizer(model, tx)), single(name))


def pure_and_unfused_match_too(layout, folder):
    for name in ("normuon", "adafactor", "shampoo", "own"):
        params = gtx.params_of(laid_out(layout))
        for run in (Pure(chains()[name], params), InPlace(chains()[name], params)):
            for grads in gradients(4, SHAPES):
                run.step({path: like(g, params[path]) for path, g in grads.items()})
            agree({path: whole(p) for path, p in run.params.items()}, single(name))


SAVED = ("normuon", "adafactor", "sm3", "shampoo")


def resumes(layout, folder):
    saved = sorted(folder.glob("checkpoint-*"))
    assert saved
    for path in saved:
        name, model = path.name.rpartition("-")[2], laid_out(layout)
        opt = gtx.Optimizer(model, chains()[name])
        load(model, opt, path)
        agree(train(model, opt, range(3, 4)), single(name))


def checkpoints(layout, folder):
    for name in SAVED:
        model = laid_out(layout)
        opt = gtx.Optimizer(model, chains()[name])
        train(model, opt, range(3))
        states = dict(zip(("model", "opt"), get_state_dict(model, opt)))
        dcp.save(states, checkpoint_id=folder / f"checkpoint-{layout}-{name}")
    resumes(layout, folder)


def full_state_dict(folder):
    options = StateDictOptions(full_state_dict=True)
    for name in SAVED:
        model, twin = laid_out("fsdp"), laid_out("fsdp")
        opt, other = (gtx.Optimizer(m, chains()[name]) for m in (model, twin))
        train(model, opt, range(3))
        weights, state = get_state_dict(model, opt, options=options)
        set_state_dict(
            twin, other, model_state_dict=weights, optim_state_dict=state, options=options
        )
        agree(train(twin, other, range(3, 4)), single(name))


class Work(TorchDispatchMode):
    """Counts collectives by name, and the matrices that go into a Gram product or a QR."""

    def __init__(self):
        super().__init__()
        self.collectives, self.matrices = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace:
            self.collectives[op.overloadpacket.__name__] += 1
        if op.overloadpacket.__name__ in ("bmm", "mm", "linalg_qr"):
            self.matrices += args[0].shape[:-2].numel()
        return op(*args, **(kwargs or {}))


def second_step(tx, shapes, placements, grid):
    params = random_tree(shapes)
    if placements:
        params = {k: distribute_tensor(p, grid, placements) for k, p in params.items()}
    run = InPlace(tx, params, fused=True)
    run.step(params)
    with Work() as work:
        run.step(params)
    return work, run.state


class Orthogonal(gtx.Rule):
    def apply(self, g, x):
        return torch.linalg.qr(g).Q, {}


def work_is_shared(folder):
    size, muon = dist.get_world_size(), partial(gtx.scale_by_muon, ns_steps=1, ns_dtype=F64)
    line, grid = mesh(size), mesh(2, size // 2)
    shapes = {str(n): (9, 5) if n % 2 else (6, 6) for n in range(16)}
    cases = [(muon(), [Shard(0)], line, 2), (muon(), [Shard(1)], line, 2)]
    cases += [
        (Orthogonal(), [Shard(0)], line, 2),
        (muon(process_group=dist.group.WORLD), None, None, 1),
    ]
    cases += [(muon(), [Replicate(), Shard(0)], grid, 3)] * (size == 4)
    cases += [(muon(), [Shard(0), Shard(1)], grid, 4)] * (size == 4)
    for tx, placements, on, collectives in cases:
        work, state = second_step(tx, shapes, placements, on)
        assert (work.collectives, work.matrices) == ({"alltoall_base_": collectives}, 16 // size)
        for m in state["scale_by_muon"]["m"].values() if placements and state else ():
            assert m.placements == tuple(placements)

    experts = {"a": (8, 5, 3), "b": (8, 3, 5)}
    for placement, collectives in ((Shard(0), {}), (Shard(1), {"alltoall_base_": 2})):
        work, _ = second_step(muon(stacked="*"), experts, [placement], line)
        assert (work.collectives, work.matrices) == (collectives, 16 // size)

    large = {str(n): (1024, 512) for n in range(4 * size)}  # Two batches.
    work, _ = second_step(muon(ns_steps=0), large, [Shard(0)], line)
    assert work.collectives == {"alltoall_base_": 4}

    for tx, collectives in ((gtx.adafactor(), 3), (gtx.sm3(0.1), 1), (gtx.adam_mini(), 0)):
        work, _ = second_step(tx, shapes, [Shard(0)], line)
        assert work.collectives == Counter(allreduce_=collectives)


def small_state_and_changes(folder):
    model = laid_out("fsdp")
    opt = gtx.Optimizer(model, gtx.store_state(gtx.adafactor(0.1), torch.bfloat16))
    train(model, opt)
    columns = opt.state[model.qkv.weight]["scale_by_adafactor/columns"].to_local().float()
    largest = columns.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    assert torch.equal(columns, largest)

    def changed(model):
        opt = gtx.Optimizer(model, gtx.sm3(0.1))
        train(model, opt, range(2))
        opt.set_chain(gtx.chain(gtx.clip(1.0), gtx.sm3(0.2)))
        opt.replace_param(model.qkv.weight, model.qkv.weight, [*range(8, 0, -1), -1])
        return train(model, opt, range(2, 4))

    close(changed(laid_out("fsdp")), changed(Net()), 1e-9)


def derivatives_are_refused(folder):
    w = distribute_tensor(
        torch.ones(4, 4), mesh(dist.get_world_size()), [Shard(0)]
    ).requires_grad_()
    tx = gtx.scale_by_muon()
    with pytest.raises(RuntimeError, match="across ranks cannot be differentiated"):
        tx.update(w, tx.init(w), w)


def scenarios(size):
    if size == 2:
        runs = [(matches_one_process, layout) for layout in ("fsdp", "tp", "ddp")]
        runs += [(pure_and_unfused_match_too, "fsdp"), (checkpoints, "fsdp")]
        others = [work_is_shared, full_state_dict, small_state_and_changes, derivatives_are_refused]
    else:
        runs = [(matches_one_process, layout) for layout in ("fsdp", "hsdp", "fsdp+tp")]
        runs += [(checkpoints, "fsdp+tp")]
        others = [work_is_shared]
    found = {f"{run.__name__}-{layout}": partial(run, layout) for run, layout in runs}
    return found | {run.__name__: run for run in others}


if __name__ == "__main__":
    serve(scenarios(int(sys.argv[2])))
