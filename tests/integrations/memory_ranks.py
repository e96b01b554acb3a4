"""What each of two or four gloo ranks runs, with int8 state, masters and steps in backward."""

import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import gradtx as gtx
from tests.integrations import backward_ranks
from tests.integrations.matrix_ranks import Work, like, mesh, whole
from tests.integrations.ranks import load
from tests.integrations.world import serve
from tests.ways import Pure, close, give, gradients, identical, random_tree

BF16 = torch.bfloat16
#: Shards of whole blocks, even or not; and shards that cut blocks, or are empty.
SHAPES = {"even": (8, 256), "uneven": (7, 128), "cut": (9, 30), "bias": (70,), "row": (1, 5)}
SHAPES |= {"one": (1,)}


def laid_out(layout, dtype=BF16):
    model, size = nn.Module(), 1 if layout == "plain" else dist.get_world_size()
    for name, values in random_tree(SHAPES, dtype).items():
        if "tp" in layout and name in ("even", "cut"):
            line = mesh(size) if layout == "tp" else mesh(2, size // 2)["inner"]
            values = distribute_tensor(values, line, [Shard(1 if layout == "tp" else 0)])
            values = values if layout == "tp" or name == "even" else values.full_tensor()
        model.register_parameter(name, nn.Parameter(values))
    if layout in ("plain", "tp"):
        return model
    grid = mesh(2, size // 2)
    return fully_shard(model, mesh={"fsdp": mesh(size), "hsdp": grid}.get(layout, grid["outer"]))


def train(model, opt, steps=range(4)):
    params = dict(model.named_parameters())
    for grads in list(gradients(steps.stop, SHAPES, params["one"].dtype))[steps.start :]:
        give(params, {path: like(g, params[path]) for path, g in grads.items()})
        opt.step()
    model.zero_grad()
    return {path: whole(p) for path, p in opt.master_params().items()}


def trained(layout, tx, steps=range(4), **options):
    model = laid_out(layout)
    return train(model, gtx.Optimizer(model, tx, **options), steps)


def small(tx):
    return gtx.chain(gtx.store_state(tx, "int8"), gtx.keep_master_weights(24))


RULES = {
    "adamw": gtx.adamw(0.01),
    "gated": gtx.accumulate(gtx.adagrad(0.01, initial_accumulator_value=0.1), 2),
    "adafactor": gtx.adafactor(0.01),
    "normuon": gtx.normuon(0.01, ns_dtype=None),
}


def moves(result):
    return torch.cat([(result[k] - p).flatten() for k, p in random_tree(SHAPES, BF16).items()])


def follows_float32_state(layout, folder):
    for rule in RULES.values():
        exact = moves(trained("plain", gtx.chain(rule, gtx.keep_master_weights())))
        found = trained(layout, small(rule))
        assert (moves(found) - exact).norm() < 0.03 * exact.norm()
        params = gtx.params_of(laid_out(layout))
        run = Pure(small(rule), params)
        for grads in gradients(4, SHAPES, BF16):
            run.step({path: like(g, params[path]) for path, g in grads.items()})
        pure = gtx.master_params(run.tx, run.state, run.params)
        for other in (pure, trained(layout, small(rule), fused=False)):
            close({path: whole(p) for path, p in other.items()}, found, 5e-4)


def masters_match_one_process(layout, folder):
    tx = gtx.chain(gtx.lamb(1e-3, weight_decay=1.0), gtx.keep_master_weights())
    close(trained(layout, tx), trained("plain", tx), 1e-6)


def default_masters_follow_float32(layout, folder):
    """From float32 weights, and through a checkpoint."""
    weights, tx = random_tree(SHAPES, torch.float32, seed=3), gtx.adamw(1e-3)
    theirs = {path: nn.Parameter(w.clone()) for path, w in weights.items()}
    peer = torch.optim.AdamW(theirs.values(), 1e-3)
    for grads in gradients(4, SHAPES, BF16):
        give(theirs, {path: None if g is None else g.float() for path, g in grads.items()})
        peer.step()
    model, twin = laid_out(layout), laid_out(layout)
    opt, resumed = gtx.Optimizer(model, tx), gtx.Optimizer(twin, tx)
    opt.load_master_params(weights)
    train(model, opt, range(2))
    path = folder / f"masters-{layout}{dist.get_world_size()}"
    dcp.save(dict(zip(("model", "opt"), get_state_dict(model, opt))), checkpoint_id=path)
    load(twin, resumed, path)
    close(train(twin, resumed, range(2, 4)), theirs, 1e-6)


def whole_state(opt):
    names = opt.param_groups[0]["param_names"]
    entries = opt.state_dict()["state"]
    return {names[n]: {k: whole(t) for k, t in entry.items()} for n, entry in entries.items()}


def scales_are_those_of_the_whole(layout, folder):
    model = laid_out(layout, torch.float32)
    opt = gtx.Optimizer(model, gtx.skip_nonfinite(gtx.store_state(gtx.sgd(0.1, 0.9), "int8")))
    params, grads = dict(model.named_parameters()), random_tree(SHAPES, torch.float32, seed=5)
    give(params, {path: like(g, params[path]) for path, g in grads.items()})
    opt.step()
    state = whole_state(opt)
    for path, grad in grads.items():
        scales, levels = state[path]["trace/buffer#scale"], state[path]["trace/buffer"].flatten()
        identical(scales, torch.stack([block.abs().max() for block in grad.flatten().split(64)]))
        exact = 127 * (grad.flatten().abs() / scales.repeat_interleave(64)[: len(levels)]) ** 0.25
        assert (levels - exact * grad.flatten().sign()).abs().max() <= 1
    params["one"].grad.fill_(torch.nan)
    opt.step()
    for path, entry in whole_state(opt).items():  # A skipped step rounds nothing again.
        identical({**entry, "step": 0}, {**state[path], "step": 0})


def reshards(layout, folder):
    saved = sorted(folder.glob("checkpoint-*"))
    assert saved
    for path in saved:
        model = laid_out(layout)
        opt = gtx.Optimizer(model, small(RULES[path.name.rpartition("-")[2]]))
        load(model, opt, path)
        state, masters, later = torch.load(folder / f"whole-{path.name}")
        identical(whole_state(opt), state)
        identical(train(model, opt, range(0)), masters)
        same_ranks = layout != "plain" and f"-{layout}{dist.get_world_size()}-" in path.name
        close(train(model, opt, range(3, 5)), later, 0 if same_ranks else 2e-3)


def checkpoints(layout, folder):
    for rule in ("adamw", "adafactor"):
        model, name = laid_out(layout), f"checkpoint-{layout}{dist.get_world_size()}-{rule}"
        opt = gtx.Optimizer(model, small(RULES[rule]))
        masters = train(model, opt, range(3))
        dcp.save(
            dict(zip(("model", "opt"), get_state_dict(model, opt))), checkpoint_id=folder / name
        )
        expected = whole_state(opt), masters, train(model, opt, range(3, 5))
        if dist.get_rank() == 0:
            torch.save(expected, folder / f"whole-{name}")
    dist.barrier()
    reshards(layout, folder)


def full_state_dict_and_other_storage(folder):
    options, masters = StateDictOptions(full_state_dict=True), gtx.keep_master_weights(32)
    tx = gtx.chain(gtx.store_state(RULES["adamw"], "int8"), masters)
    model, twin = laid_out("fsdp"), laid_out("fsdp")
    opt, other = gtx.Optimizer(model, tx), gtx.Optimizer(twin, tx)
    train(model, opt, range(3))
    weights, state = get_state_dict(model, opt, options=options)
    set_state_dict(twin, other, model_state_dict=weights, optim_state_dict=state, options=options)
    identical(train(twin, other, range(3, 4)), train(model, opt, range(3, 4)))
    other.set_chain(gtx.chain(RULES["adamw"], masters))
    other.set_chain(tx)
    close(whole_state(other), whole_state(opt), 1e-6)


def even_shards_need_no_collective(folder):
    for shapes, collectives in [({"even": SHAPES["even"]}, 0), (SHAPES, 1)]:
        line = mesh(dist.get_world_size())
        params = random_tree(shapes, BF16)
        params = {k: distribute_tensor(p, line, [Shard(0)]) for k, p in params.items()}
        tx = small(RULES["adamw"])
        step, state, grads = (
            gtx.inplace_step(tx),
            tx.init(params),
            {k: p * 2 for k, p in params.items()},
        )
        step(grads, state, params)
        with Work() as work:
            step(grads, state, params)
        assert work.collectives.total() == collectives
        assert len(state["scale_by_adam"]["m#scale"]["even"].to_local()) == 32 // line.size()


def scenarios(size):
    layouts = ("fsdp", "tp") if size == 2 else ("fsdp", "hsdp", "fsdp+tp")
    checks = [scales_are_those_of_the_whole, masters_match_one_process, checkpoints]
    checks += [follows_float32_state, default_masters_follow_float32] if size == 2 else []
    found = {f"{f.__name__} {one}": partial(f, one) for one in layouts for f in checks}
    others = (
        full_state_dict_and_other_storage,
        even_shards_need_no_collective,
        *backward_ranks.SCENARIOS,
    )
    return found | {f.__name__: f for f in others}


if __name__ == "__main__":
    serve(scenarios(int(sys.argv[2])))
