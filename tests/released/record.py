"""Saves what a release offers and writes, for later ones to be held to.

Run it on the release itself, and never again for that folder:

    python -m tests.released.record tests/fixtures/b5bff23
"""

import gzip
import inspect
import io
import json
import os
import re
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradtx as gtx
from tests.catalogue import ROWS
from tests.ways import Adapter, Pure, cloned, five_stages, random_tree

SHAPES = {"visual.w": (3, 2), "visual.bias": (3,), "fusion_model.w": (2, 2)}
#: Everything is saved after this many steps: inside a window of `accumulate`.
STEPS = 3
SHARDED = {
    "five_stages": five_stages(),
    **{
        name: ROWS[name].tx
        for name in (
            *("accumulate", "adam", "average_params", "lamb", "lookahead", "partition", "prodigy"),
            *("reduce_on_plateau", "schedule_free_adamw", "sgd", "warmup_cosine_decay_schedule"),
        )
    },
}


def signatures():
    """The parameters of every public function, class and method, as [name, kind, default]."""
    items = {name: getattr(gtx, name) for name in gtx.__all__ if name != "State"}
    items |= {f"recipes.{name}": getattr(gtx.recipes, name) for name in gtx.recipes.__all__}
    for name in ("Optimizer", "PassiveLR", "Rule", "wrap", "recipes.ScheduledOptimizer"):
        for method, function in inspect.getmembers(items[name], inspect.isfunction):
            if not method.startswith("_") and function.__module__.startswith("gradtx"):
                items[f"{name}.{method}"] = function
    items["optimizer_class()"] = gtx.optimizer_class(gtx.sgd)
    return {
        name: [
            [p.name, p.kind.name, re.sub(r" at 0x\w+", "", repr(p.default))]
            for p in (inspect.signature(item).parameters.values() if callable(item) else ())
        ]
        for name, item in items.items()
    }


def stage_names(tx):
    return Adapter(tx, random_tree(SHAPES)).opt.param_groups[0]["gradtx"]["chain"]


def gradients_of(row):
    return list(row.gradients(STEPS + 1, SHAPES, gaps=False))


def saved_run(row):
    pure, adapter = (way(row.tx, random_tree(SHAPES)) for way in (Pure, Adapter))
    *before, after = gradients_of(row)
    for run in (pure, adapter):
        for grads in before:
            run.step(grads, **row.inputs)
            if row.events(grads):
                run.observe(**row.events(grads))
    saved = {"params": pure.params, "state": pure.state, "checkpoint": adapter.opt.state_dict()}
    return {**saved, "next": pure.step(after, **row.inputs)}


def pickled_optimizers():
    """Whole objects, as `torch.save(opt)` writes them."""
    inner = torch.optim.Adam(model().named_parameters())
    found = {
        "Optimizer": gtx.Optimizer(model(), five_stages()),
        "wrap": gtx.wrap(inner, gtx.chain(gtx.clip_by_global_norm(1.0), gtx.trace(0.5))),
    }
    saved = {}
    for name, opt in found.items():
        train(opt, range(STEPS))
        buffer = io.BytesIO()
        torch.save(opt, buffer)
        saved[name] = {"file": bytearray(buffer.getvalue()), "next": cloned(train(opt, [STEPS]))}
    return saved


def model():
    towers = OrderedDict(visual=nn.Module(), fusion_model=nn.Module())
    for path, values in random_tree(SHAPES).items():
        tower, name = path.split(".")
        setattr(towers[tower], name, nn.Parameter(values))
    return nn.Sequential(towers)


def train(opt, steps):
    """Steps on a loss that is the same whether or not the parameters are sharded."""
    groups = opt.param_groups
    params = {k: p for group in groups for k, p in zip(group["param_names"], group["params"])}
    for step in steps:
        for param in params.values():
            param.grad = (param.detach() + step).sin()
        opt.step()
        opt.zero_grad()
    return params


def save_sharded(rank, store, folder):
    os.chdir(folder)  # The checkpoint records the path that it is given.
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh, runs = init_device_mesh("cpu", (2,)), {}
    for name, tx in SHARDED.items():
        net = fully_shard(model(), mesh=mesh)
        runs[name] = net, gtx.Optimizer(net, tx)
        train(runs[name][1], range(STEPS))
    states = {name: dict(zip(("model", "opt"), get_state_dict(*run))) for name, run in runs.items()}
    dcp.save(states, checkpoint_id="sharded")
    after = {
        name: {path: p.detach().full_tensor() for path, p in train(opt, [STEPS]).items()}
        for name, (_, opt) in runs.items()
    }
    if rank == 0:
        save(after, Path("sharded_next.pt.gz"))
    dist.destroy_process_group()


def save(value, path):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    path.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def load(path):
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=True)


def write_json(entries, path):
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    write_json(signatures(), folder / "signatures.json")
    write_json({name: stage_names(row.tx) for name, row in ROWS.items()}, folder / "stages.json")
    save({name: saved_run(row) for name, row in ROWS.items()}, folder / "runs.pt.gz")
    save(pickled_optimizers(), folder / "pickles.pt.gz")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_sharded, (f"{scratch}/store", folder), nprocs=2)
