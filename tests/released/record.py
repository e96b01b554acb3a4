"""Saves what a release offers and writes, for later ones to be held to.

Run it with the release's own `gradtx`, and never again for that folder:

    python -m tests.released.record tests/fixtures/fe6e140
"""

import copy
import gzip
import inspect
import io
import json
import lzma
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LRScheduler

import gradtx as gtx
from tests.catalogue import ROWS
from tests.released import runs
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

FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)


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


def model():
    return runs.towers(SHAPES)


def picklable():
    """Tuples of objects that a program might save together. The first is an optimizer."""

    def clipped():
        return gtx.chain(gtx.clip_by_global_norm(1.0), gtx.trace(0.5))

    def adam():
        return torch.optim.Adam(model().named_parameters())

    def with_scheduler(opt, scheduler, *arguments):
        return opt, scheduler(opt, *arguments)

    def branches():
        tx = gtx.recipes.dual_optimizer(gtx.radam(0.1), gtx.sgd(0.1, 0.9), "visual.bias")
        whole = gtx.Optimizer(model(), tx)
        primary, secondary = whole.branch("primary"), whole.branch("secondary")
        return primary, secondary, ExponentialLR(secondary, 0.5)

    def own_groups():
        first, *rest = model().named_parameters()
        groups = [{"params": [first], "name": "first", "lr": 0.3}, {"params": rest}]
        return gtx.Optimizer(groups, gtx.recipes.clipped_adamw(0.1, 0.5))

    def marked():
        net = model()
        net.visual.w.neck_specific = True
        return gtx.Optimizer(net, gtx.recipes.clipped_adam(0.1, 0.5, gtx.recipes.marked()))

    rate, language, named = torch.tensor(0.1, dtype=torch.float64), runs.language_model(), model()
    hidden = gtx.muon(0.1, matrices=gtx.hidden_matrices(language), ns_dtype=None)
    flags = {"opt": "adamw", "lr": 0.1, "text_lr": 0.01, "weight_decay": 0.1}
    scheduled = gtx.adamw(gtx.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9))
    by_name = gtx.optimizer_class(gtx.adamw, names=named)
    found = {
        "Optimizer": gtx.Optimizer(model(), five_stages()),
        "wrap": gtx.wrap(adam(), clipped()),
        "wrap of a wrap": gtx.wrap(gtx.wrap(adam(), clipped()), gtx.add_proximal_term(0.1)),
        "wrap of an Optimizer": gtx.wrap(gtx.Optimizer(model(), gtx.adam(0.1)), clipped()),
        "branches": branches(),
        "in_backward": gtx.Optimizer(model(), gtx.adamw(0.1), in_backward=True),
        "optimizer_class": gtx.optimizer_class(gtx.adamw)(model().named_parameters(), lr=0.1),
        "optimizer_class with names": by_name(named.parameters(), lr=0.1, mask="*.w"),
        "ScheduledOptimizer": gtx.recipes.ScheduledOptimizer(
            "adamw", model(), 0.1, weight_decay=0.1, gclip=1.0, lr_decay="plateau"
        ),
        "create_optimizer": gtx.recipes.create_optimizer(flags, model()),
        "evaluating": gtx.Optimizer(model(), gtx.schedule_free_adamw(0.1)),
        "scheduler": with_scheduler(gtx.Optimizer(model(), gtx.adamw(0.1)), CosineAnnealingLR, 9),
        "PassiveLR": with_scheduler(gtx.Optimizer(model(), scheduled), gtx.PassiveLR),
        "tensor as the rate": (gtx.Optimizer(model(), gtx.adam(rate)), rate),
        "own groups": own_groups(),
        "marked": marked(),
        "hidden_matrices": gtx.Optimizer(language.double(), hidden),
    }
    return {name: one if isinstance(one, tuple) else (one,) for name, one in found.items()}


def advance(objects, steps):
    """Steps with a real backward. Schedulers and rates move between them. Returns all params."""
    optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
    for step in steps:
        for item in objects:
            if step and isinstance(item, LRScheduler):
                item.step()
            if step and torch.is_tensor(item):
                item.mul_(0.5)
        for opt in optimizers:
            opt.train()
            sum(-(p + step).cos().sum() for p in runs.named_params(opt).values()).backward()
            opt.step()
            opt.zero_grad()
    return {path: p for opt in optimizers for path, p in runs.named_params(opt).items()}


def pickled_optimizers():
    saved = {}
    for name, objects in picklable().items():
        advance(objects, range(STEPS))
        if name == "evaluating":
            objects[0].eval()
        file = pickled(objects if len(objects) > 1 else objects[0])
        saved[name] = {"file": file, "next": cloned(advance(objects, [STEPS]))}
    return saved


def no_state(params):
    return {}


def boosted(grads, state, params, *, boost):
    return {path: -boost * g for path, g in grads.items()}, state


def pickled_functions():
    """The objects of a functional loop."""
    loss = gtx.deterministic(torch.sum)
    loss.value_and_grad(torch.ones(2))
    step = gtx.inplace_step(gtx.transform(no_state, boosted))
    return {"inplace_step": pickled(step), "deterministic": pickled(loss)}


def pickled_private_class():
    """Its `defaults` hold the stand-in for a seed that nobody chose."""
    cls = gtx.optimizer_class(gtx.dpsgd)
    return pickled(cls(model().named_parameters(), 0.5, l2_norm_clip=1e3, noise_multiplier=0.0))


def pickled(value):
    """A whole object, as `torch.save` writes it."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return bytearray(buffer.getvalue())


def unpickled(file):
    return torch.load(io.BytesIO(file), weights_only=False)


def train(opt, steps):
    """Steps on a loss that is the same whether or not the parameters are sharded."""
    params = runs.named_params(opt)
    for step in steps:
        for param in params.values():
            param.grad = (param.detach() + step).sin()
        opt.step()
        opt.zero_grad()
    return params


def states_of(net, opt, options=None):
    return dict(zip(("model", "opt"), get_state_dict(net, opt, options=options)))


def before_and_after(run, opt):
    before = runs.weights(opt)
    run.train(opt, [runs.STEPS])
    return {"at_save": before, "next": runs.weights(opt)}


def in_one_process(run):
    """The forms of one of `runs.RUNS` that need no ranks."""
    opt = gtx.Optimizer(run.model(), run.make())
    run.train(opt, range(runs.STEPS))
    checkpoint, file = copy.deepcopy(opt.state_dict()), pickled(opt)
    weights = before_and_after(run, opt)

    tx, params = run.make(), cloned(gtx.params_of(run.model()))
    saved = run.train_purely(tx, tx.init(params), params, range(runs.STEPS))
    after = run.train_purely(tx, *saved, [runs.STEPS])
    return {
        "checkpoint": {"saved": checkpoint, **weights},
        "pickle": {"saved": file, **weights},
        "functional": {
            "saved": saved[0],
            "at_save": runs.pure_weights(tx, *saved),
            "next": runs.pure_weights(tx, *after),
        },
    }


def on_two_ranks(name, run, mesh):
    net = run.model() if run.batched else fully_shard(run.model(), mesh=mesh)
    opt = gtx.Optimizer(net, run.make())
    run.train(opt, range(runs.STEPS))
    folders = {"dcp_plain": f"{name}/plain", "dcp_flattened": f"{name}/flattened"}
    dcp.save(states_of(net, opt), checkpoint_id=folders["dcp_plain"])
    dcp.save(states_of(net, opt, FLATTENED), checkpoint_id=folders["dcp_flattened"])
    weights = before_and_after(run, opt)
    return {form: {"saved": folder, **weights} for form, folder in folders.items()}


def sharded_rows(mesh):
    """All of `SHARDED` in one checkpoint, plain and flattened. Returns the next parameters."""
    pairs = {}
    for name, tx in SHARDED.items():
        net = fully_shard(model(), mesh=mesh)
        pairs[name] = net, gtx.Optimizer(net, tx)
        train(pairs[name][1], range(STEPS))
    for folder, options in (("sharded", None), ("flattened", FLATTENED)):
        states = {name: states_of(net, opt, options) for name, (net, opt) in pairs.items()}
        dcp.save(states, checkpoint_id=folder)
    return {name: runs.gathered(train(opt, [STEPS])) for name, (_, opt) in pairs.items()}


def save_from_rank(rank, scratch, folder, forms):
    os.chdir(scratch / "distributed")  # A checkpoint records the path that it is given.
    store = dist.FileStore(str(scratch / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    after, forms = sharded_rows(mesh), unpickled(forms)
    for name, run in runs.RUNS.items():
        forms[name] |= on_two_ranks(name, run, mesh)
    dist.destroy_process_group()
    if rank == 0:
        save(after, folder, "sharded_next")
        save(forms, folder, "forms")


def save(value, folder, name):
    (folder / f"{name}.pt.xz").write_bytes(lzma.compress(pickled(value)))


def load(folder, name):
    [path] = folder.glob(f"{name}.pt.*")
    unpack = gzip.decompress if path.suffix == ".gz" else lzma.decompress
    return torch.load(io.BytesIO(unpack(path.read_bytes())), weights_only=True)


def write_json(entries, path):
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    print("recording", gtx.__file__)
    folder.mkdir()
    write_json(signatures(), folder / "signatures.json")
    write_json({name: stage_names(row.tx) for name, row in ROWS.items()}, folder / "stages.json")
    save({name: saved_run(row) for name, row in ROWS.items()}, folder, "runs")
    save({name: pickled(row.tx) for name, row in ROWS.items()}, folder, "chains")
    save(pickled_optimizers(), folder, "pickles")
    save({**pickled_functions(), "private class": pickled_private_class()}, folder, "others")
    forms = pickled({name: in_one_process(run) for name, run in runs.RUNS.items()})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "distributed").mkdir()
        torch.multiprocessing.spawn(save_from_rank, (scratch, folder, forms), nprocs=2)
        shutil.make_archive(folder / "distributed", "xztar", scratch / "distributed")


if __name__ == "__main__":
    from tests.released import record  # So that pickles name this module, and not `__main__`.

    record.main(Path(sys.argv[1]).resolve())
