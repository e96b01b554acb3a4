"""What each gloo rank runs under DeepSpeed. Only the ranks import that."""

import copy
import logging
import os
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

import gradtx as gtx
from tests.integrations.parts import (
    BY_LEAF,
    BY_NAME,
    CHAINS,
    ELEMENTWISE,
    POOLING,
    STEPS,
    TREES,
    Net,
    batch,
    single,
    train,
    weights,
)
from tests.integrations.world import serve
from tests.ways import close, identical

TOLERANCE = 1e-5  # float32, with the batch summed in another order.


def engine_for(model, opt, stage, offload=False, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Else it compiles C++.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    config.setdefault("gradient_clipping", 0.0)
    config |= {
        "train_batch_size": 8,
        "zero_allow_untested_optimizer": True,
        # Small sub-groups make stage 3 step each group in several calls.
        "zero_optimization": {"stage": stage, "sub_group_size": 8, "reduce_bucket_size": 1000},
    }
    config["zero_optimization"]["stage3_prefetch_bucket_size"] = 1000
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        config["zero_force_ds_cpu_optimizer"] = False
    given = model.parameters() if callable(opt) else None
    return deepspeed.initialize(model=model, optimizer=opt, model_parameters=given, config=config)[
        0
    ]


def fit(engine, steps=range(STEPS)):
    for step in steps:
        engine.backward(engine(batch(step).to(engine.module.head.bias.dtype)))
        engine.step()


def gathered(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weights(model)


def both_reach(first, resumed, path, expected):
    """One engine runs straight through, and the other goes on from its checkpoint."""
    fit(first, range(2))
    first.save_checkpoint(path)
    resumed.load_checkpoint(path)
    for engine in (first, resumed):
        fit(engine, range(2, STEPS))
        close(gathered(engine.module), expected, TOLERANCE)


def by_layer(model):
    return [
        {"params": list(layer.named_parameters(name))} for name, layer in model.named_children()
    ]


def elementwise_chains_give_one_process(folder):
    for stage in (1, 2, 3):
        for n, (name, make) in enumerate(ELEMENTWISE.items()):
            model = Net()
            ways = gtx.optimizer_class(make), gtx.Optimizer(by_layer(model), make())
            fit(engine_for(model, ways[(n + stage) % 2], stage))
            close(gathered(model), single(name), TOLERANCE)


def groups_schedulers_wrap_and_resuming(folder):
    def groups(model):
        body, head = by_layer(model)
        return [body | {"weight_decay": 0.0}, head]

    def theirs():
        model = Net()
        opt = torch.optim.AdamW(groups(model), 0.1, weight_decay=0.5)
        scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.1 + 0.9 * step / STEPS)
        for step in range(STEPS):
            train(model, opt, False, [step]), scheduler.step()
        return weights(model)

    def ours(stage):
        model, tx = Net(), gtx.adamw(gtx.linear_schedule(0.01, 0.1, STEPS), weight_decay=0.5)
        return engine_for(model, gtx.Optimizer(groups(model), tx), stage)

    for stage in (2, 3):
        path = folder / f"{dist.get_world_size()}-{stage}"
        both_reach(ours(stage), ours(stage), path, theirs())
        model = Net()
        inner = torch.optim.SGD(by_layer(model), 0.1)
        fit(engine_for(model, gtx.wrap(inner, gtx.accumulate(gtx.identity(), 2)), stage))
        twin = Net()
        train(twin, gtx.Optimizer(twin, gtx.accumulate(gtx.sgd(0.1), 2)), shared=False)
        close(gathered(model), weights(twin), TOLERANCE)


def other_chains_are_refused(folder):
    makers = BY_NAME | BY_LEAF | POOLING | TREES
    for n, make in enumerate(makers.values()):
        model = Net()
        before = weights(model)
        ways = gtx.Optimizer(model, make()), partial(gtx.Optimizer, tx=make(), names=model)
        with pytest.raises(ValueError, match=r"DeepSpeed.*FSDP2"):
            fit(engine_for(model, ways[n % 2], 1 + n % 3))
        identical(gathered(model), before)


def what_belongs_to_the_old_leaves_is_refused(folder):
    model = Net()
    opt = gtx.Optimizer(model, gtx.chain(gtx.add_proximal_term(1.0), gtx.sgd(0.1)))
    opt.observe(anchor=Net())
    with pytest.raises(ValueError, match="observe"):
        fit(engine_for(model, opt, 2))
    model = Net()
    with pytest.raises(ValueError, match="give a number"):
        fit(engine_for(model, gtx.Optimizer(model, gtx.sgd(torch.tensor(0.1))), 2))
    model = Net()
    opt = gtx.Optimizer(model, CHAINS["schedule_free"]())
    fit(engine_for(model, opt, 2))
    with pytest.raises(RuntimeError, match="FSDP2"):
        opt.eval()


def stage_0_keeps_the_leaves(folder):
    for name in ("decay_mask", "muon", "clip"):
        model = Net()
        fit(engine_for(model, gtx.Optimizer(model, CHAINS[name]()), 0))
        close(weights(model), single(name), TOLERANCE)


def sixteen_bits_as_with_torch(folder):
    """Stage 0 steps float32 copies of the leaves, and stage 1 all its buffers in one call."""
    for stage, mask in ((0, gtx.weight_decay_mask()), (1, None)):
        ours = Net()
        theirs = copy.deepcopy(ours)
        decayed = [p for p in theirs.parameters() if p.ndim > 1 or mask is None]
        others = [p for p in theirs.parameters() if p.ndim == 1 and mask is not None]
        groups = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
        types = {"data_types": {"grad_accum_dtype": "fp32"}} if stage else {}
        for model, opt in (
            (ours, gtx.Optimizer(ours, gtx.sgd(0.125, weight_decay=0.5, mask=mask))),
            (theirs, torch.optim.SGD(groups, 0.125, weight_decay=0.5)),
        ):
            fit(engine_for(model, opt, stage, bf16={"enabled": True}, **types), range(2))
        identical(weights(ours), weights(theirs))


def offload_with_a_clip_and_a_decay_mask(folder):
    def groups(model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        others = [p for p in model.parameters() if p.ndim <= 1]
        return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]

    theirs = Net()
    peer = torch.optim.AdamW(groups(theirs), 0.1, weight_decay=0.5)
    for step in range(STEPS):
        peer.zero_grad()
        theirs(batch(step, shared=False)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        peer.step()

    def ours(stage):
        model = Net()
        opt = gtx.Optimizer(groups(model), gtx.adamw(0.1, weight_decay=0.5))
        return engine_for(model, opt, stage, offload=True, gradient_clipping=0.1)

    for stage in (1, 2, 3):
        path = folder / f"offload-{dist.get_world_size()}-{stage}"
        both_reach(ours(stage), ours(stage), path, weights(theirs))


def offload_in_bfloat16_and_under_zero_init(folder):
    import deepspeed

    for stage in (2, 3):
        found = []
        for make in (partial(gtx.Optimizer, tx=gtx.sgd(0.125)), partial(torch.optim.SGD, lr=0.125)):
            config = {"train_batch_size": 8, "bf16": {"enabled": True}}
            with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == 3):
                model = Net()
            shapes = {p: p.ds_shape if stage == 3 else p.shape for p in model.parameters()}
            groups = [
                {"params": [p for p in shapes if len(shapes[p]) > 1], "weight_decay": 0.5},
                {"params": [p for p in shapes if len(shapes[p]) <= 1]},
            ]
            fit(engine_for(model, make(groups), stage, True, bf16=config["bf16"]), range(2))
            found.append(gathered(model))
        identical(*found)


def offload_takes_the_same_chains(folder):
    for n, (name, make) in enumerate(ELEMENTWISE.items()):
        model = Net()
        fit(engine_for(model, gtx.Optimizer(by_layer(model), make()), 1 + n % 3, offload=True))
        close(gathered(model), single(name), TOLERANCE)
    for stage, name in enumerate(("decay_mask", "clip", "int8"), 1):
        model = Net()
        with pytest.raises(ValueError, match=r"DeepSpeed.*FSDP2"):
            fit(engine_for(model, gtx.Optimizer(model, CHAINS[name]()), stage, offload=True))


SCENARIOS = [elementwise_chains_give_one_process, groups_schedulers_wrap_and_resuming]
SCENARIOS += [other_chains_are_refused, stage_0_keeps_the_leaves, sixteen_bits_as_with_torch]
SCENARIOS += [what_belongs_to_the_old_leaves_is_refused]
SCENARIOS += [offload_with_a_clip_and_a_decay_mask, offload_takes_the_same_chains]
SCENARIOS += [offload_in_bfloat16_and_under_zero_init]

if __name__ == "__main__":
    rank, size = sys.argv[1:3]
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    serve({scenario.__name__: scenario for scenario in SCENARIOS})
