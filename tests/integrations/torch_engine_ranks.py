"""What each of two gloo ranks runs under DDP, ZeroRedundancyOptimizer and FSDP1."""

import math
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer as ZeRO
from torch.nn.parallel import DistributedDataParallel as DDP

import gradtx as gtx
from tests.integrations.parts import (
    BY_LEAF,
    BY_NAME,
    CHAINS,
    ELEMENTWISE,
    POOLING,
    TREES,
    Net,
    batch,
    refused,
    single,
    train,
    weights,
)
from tests.integrations.world import serve
from tests.ways import close

TOLERANCE = 1e-5  # float32, with the batch summed in another order.


def pair(*grads):
    """Two leaves at 0, with these gradients."""
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(())) for name in "ab"})
    for param, grad in zip(model.values(), grads):
        param.grad = torch.tensor(grad)
    return model


def zero_gives_one_process(folder):
    makers = ELEMENTWISE | BY_NAME | BY_LEAF
    makers |= {name: partial(make, dist.group.WORLD) for name, make in POOLING.items()}
    for name, make in makers.items():
        model = DDP(Net())
        train(model, ZeRO(model.parameters(), gtx.optimizer_class(make, names=model)))
        close(weights(model.module), single(name), TOLERANCE)


def zero_builds_any_optimizer(folder):
    def ways(make, params):
        yield partial(ZeRO, params, gtx.optimizer_class(make))
        yield partial(ZeRO, params, gtx.Optimizer, tx=make())
        yield partial(ZeRO, params, partial(gtx.Optimizer, tx=make()))

    for name in ELEMENTWISE:
        for way in range(3):
            model = DDP(Net())
            train(model, list(ways(CHAINS[name], list(model.parameters())))[way]())
            close(weights(model.module), single(name), TOLERANCE)
    model = Net()
    # With one leaf, the second rank has none.
    for params in (list(model.parameters()), [model.head.bias]):
        for makers, match in (
            (POOLING, "whole_model=True.*process_group="),
            (TREES, "all the leaves at once"),
            ({**BY_NAME, "noise": BY_LEAF["noise"]}, "names=model"),
        ):
            for make in makers.values():
                for build in ways(make, params):
                    refused(model, build, match)


def wrap_inside_and_around_zero(folder):
    def clipped(inner, **options):
        return gtx.wrap(inner, gtx.clip_by_global_norm(1.0, **options))

    model = pair(3.0, 4.0)
    inside = partial(ZeRO, model.parameters(), lambda groups: clipped(torch.optim.SGD(groups, 1)))
    refused(model, inside, "process_group=")
    clipped(ZeRO(model.parameters(), torch.optim.SGD, lr=1.0)).step()
    close(weights(model), {"a": -0.6, "b": -0.8}, 1e-6)


def zero_refuses_evaluation_and_shared_work(folder):
    model = pair(1.0, 1.0)
    opt = ZeRO(model.parameters(), gtx.optimizer_class(lambda: gtx.average_params(gtx.sgd(1.0))))
    opt.step()
    refused(model, opt.optim.eval, "FSDP2", RuntimeError)
    plain = ZeRO(model.parameters(), gtx.optimizer_class(gtx.sgd))
    plain.optim.eval()
    clip = POOLING["clip"]()
    refused(model, lambda: plain.optim.set_chain(clip), "process_group=")
    shared = gtx.optimizer_class(lambda: gtx.shampoo(0.1, process_group=dist.group.WORLD))
    refused(model, lambda: ZeRO(model.parameters(), shared), "same leaves")


def zero_needs_a_group_for_each_rate(folder):
    def make():
        parts = gtx.label({"body": "body.*"}, default="head")
        return gtx.partition({"body": gtx.sgd(0.1), "head": gtx.adam(0.2)}, parts)

    model, twin = DDP(Net()), Net()
    cls = gtx.optimizer_class(make, names=model)
    refused(model, lambda: ZeRO(model.parameters(), cls), "a group for each rate")
    train(
        model, ZeRO([{"params": [*layer.parameters()]} for layer in model.module.children()], cls)
    )
    theirs = torch.optim.SGD(twin.body.parameters(), 0.1)
    theirs.register_step_post_hook(partial(_step, torch.optim.Adam(twin.head.parameters(), 0.2)))
    train(twin, theirs, shared=False)
    close(weights(model.module), weights(twin), TOLERANCE)


def _step(opt, *_):
    opt.step()


def labels_whose_leaves_are_on_another_rank(folder):
    labels, world = gtx.label({"A": "a", "B": "b"}), dist.group.WORLD
    tx = gtx.chain(
        gtx.track_norm("n", labels, process_group=world),
        gtx.clip_by_group_norm(9.0, labels, process_group=world),
        gtx.sgd(1.0),
    )
    expected = {"n/A": 3.0, "n/B": 4.0, "grad_norm/A": 3.0, "grad_norm/B": 4.0, "lr": 1.0}
    for fused in (None, False):
        model = pair(3.0, 4.0)
        opt = ZeRO(model.parameters(), gtx.optimizer_class(lambda: tx, names=model), fused=fused)
        opt.step()
        close(opt.optim.metrics(), expected)


def ddp_has_everything(folder):
    def by_decay(model):
        layers = model.module.head, model.module.body
        return [{"params": [layer.weight for layer in layers]}, {"params": [*biases(model)]}]

    def biases(model):
        return model.module.body.bias, model.module.head.bias

    make, clip = POOLING["clip"], gtx.clip_by_global_norm(0.1)
    for build in (
        lambda m: gtx.Optimizer(m, make()),
        lambda m: gtx.Optimizer(m.parameters(), make()),
        lambda m: gtx.Optimizer(by_decay(m), make()),
        lambda m: gtx.Optimizer(
            [{"params": [p]} for p in m.parameters()], make(), whole_model=True
        ),
        lambda m: gtx.optimizer_class(make)(m),
        lambda m: gtx.optimizer_class(make, names=m)(m.parameters()),
        lambda m: gtx.optimizer_class(make, whole_model=True)(m.parameters()),
        lambda m: gtx.wrap(torch.optim.SGD(m.parameters(), 0.1), clip),
    ):
        model, twin = DDP(Net()), Net()
        train(model, build(model))
        theirs = torch.optim.SGD(twin.parameters(), 0.1)
        theirs.register_step_pre_hook(partial(_clip_by_hand, twin))
        train(twin, theirs, shared=False)
        close(weights(model.module), weights(twin), TOLERANCE)
    refused(model, lambda: gtx.optimizer_class(make)(model.parameters()), "whole_model=True")


def _clip_by_hand(model, *_):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def an_optimizer_of_one_rank_alone(folder):
    if dist.get_rank() == 0:
        for name in ("clip", "accumulate"):
            model = Net()
            train(model, gtx.Optimizer(model.parameters(), CHAINS[name]()), shared=False)
            close(weights(model), single(name))


def a_group_that_would_count_leaves_twice(folder):
    world, model = dist.group.WORLD, DDP(Net())
    clip = gtx.clip_by_global_norm(1.0, process_group=dist.new_group([0, 1]))
    both = gtx.chain(clip, gtx.shampoo(0.1, process_group=world))
    refused(model, lambda: gtx.Optimizer(model.parameters(), both), "the same ranks")
    refused(model, lambda: both.init(gtx.params_of(model)), "the same ranks")
    refused(model, lambda: gtx.Optimizer(model, POOLING["clip"](world)), "under DDP")
    sharded = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="DTensors count whole"):
        gtx.Optimizer(sharded, POOLING["clip"](world))


def accumulation_under_ddp(folder):
    def micro_batches(model, opt, unsynced, keep):
        for step in range(4):
            with model.no_sync() if step in unsynced else nullcontext():
                model(batch(step)).backward()
            nn.utils.clip_grad_value_(model.parameters(), math.inf)  # It writes to them too.
            opt.step()
            opt.zero_grad(set_to_none=not keep)

    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        for keep in (False, True):
            model = DDP(Net(), **options)
            micro_batches(
                model, gtx.Optimizer(model.parameters(), CHAINS["accumulate"]()), (), keep
            )
            close(weights(model.module), single("accumulate"), TOLERANCE)
            for opt in (
                gtx.Optimizer(model.parameters(), CHAINS["accumulate"]()),
                gtx.wrap(torch.optim.SGD(model.parameters()), gtx.accumulate(gtx.identity(), 2)),
            ):
                run = partial(micro_batches, model, opt, (0, 2), keep)
                refused(model, run, "no_sync", RuntimeError)


def fsdp1(model, orig, **options):
    return FSDP(model, device_id=torch.device("cpu"), use_orig_params=orig, **options)


def gathered(model):
    with FSDP.summon_full_params(model):
        return weights(model)


def fsdp1_gives_one_process_or_refuses(folder):
    grouped = {name: partial(make, dist.group.WORLD) for name, make in POOLING.items()}
    for orig in (True, False):
        right = ELEMENTWISE | grouped | (BY_NAME if orig else {})
        for name, make in right.items():
            model = fsdp1(Net(), orig)
            train(model, gtx.Optimizer(model, make()))
            close(gathered(model), single(name), TOLERANCE)
        for make in (BY_LEAF | POOLING | TREES | ({} if orig else BY_NAME)).values():
            refused(model, partial(gtx.Optimizer, model, make()), "Sharded.*FSDP2")
        inner = torch.optim.SGD(model.parameters())
        refused(model, partial(gtx.wrap, inner, gtx.clip_by_block_rms(1.0)), "each leaf whole")
        opt = gtx.Optimizer(model, CHAINS["schedule_free"]())
        train(model, opt)
        refused(model, opt.eval, "FSDP2", RuntimeError)


def fsdp1_after_the_optimizer_and_without_sharding(folder):
    model = Net()
    opt = gtx.Optimizer(model, CHAINS["decay_mask"]())
    model = fsdp1(model, True)
    refused(model, partial(train, model, opt), "shapes")
    for orig in (True, False):
        model = fsdp1(Net(), orig, sharding_strategy=ShardingStrategy.NO_SHARD)
        with pytest.raises((ValueError, RuntimeError), match="add up in"):
            opt = gtx.Optimizer(model, CHAINS["accumulate"]())
            with model.no_sync():
                train(model, opt, steps=[0])
            train(model, opt, steps=[1])
    for name, orig in (("adafactor", True), ("clip", True), ("clip", False)):
        model = fsdp1(Net(), orig, sharding_strategy=ShardingStrategy.NO_SHARD)
        train(model, gtx.Optimizer(model, CHAINS[name]()))
        close(gathered(model), single(name), TOLERANCE)


def sixteen_bit_slices_keep_masters(folder):
    for orig in (True, False):
        layer = nn.Linear(3, 1, dtype=torch.bfloat16)
        nn.init.ones_(layer.weight), nn.init.ones_(layer.bias)
        model = fsdp1(layer, orig)
        opt = gtx.Optimizer(model, gtx.sgd(2.0**-10))  # Each step is below half a gap.
        for _ in range(8):
            opt.zero_grad()
            model(torch.ones(3, dtype=torch.bfloat16)).backward()
            opt.step()
        close(gathered(model), {"weight": [[1 - 2.0**-7] * 3], "bias": [1 - 2.0**-7]})


def sharding_after_the_optimizer(folder):
    mesh = init_device_mesh("cpu", (2,))
    for shard in (partial(fully_shard, mesh=mesh), partial(fsdp1, orig=False)):
        model = Net()
        opt = gtx.Optimizer(model, gtx.sgd(0.1))
        with pytest.raises(RuntimeError, match="build the optimizer after sharding"):
            train(shard(model), opt)


def a_sharded_scaler_acts_as_with_torch(folder):
    def run(make, unscale, overflow):
        param, scaler = nn.Parameter(torch.zeros(2)), ShardedGradScaler("cpu", 4.0)
        opt, grad = make([param]), math.inf if overflow and dist.get_rank() == 0 else 1.0
        scaler.scale(param.sum() * grad).backward()
        if unscale:
            scaler.unscale_(opt)
        scaler.step(opt), scaler.update()
        return param.tolist(), scaler.get_scale()

    for fused in (None, True):
        ours = partial(gtx.Optimizer, tx=gtx.sgd(1.0), fused=fused)
        theirs = partial(torch.optim.SGD, lr=1.0, fused=fused)
        for case in ((False, False), (False, True), (True, False), (True, True)):
            assert run(ours, *case) == run(theirs, *case)
    assert run(partial(gtx.Optimizer, tx=gtx.sgd(1.0)), False, True) == ([0.0, 0.0], 2.0)
    # The rank that skips must still join the clip's collective.
    run(partial(gtx.Optimizer, tx=POOLING["clip"](dist.group.WORLD), fused=True), False, True)


SCENARIOS = [zero_gives_one_process, zero_builds_any_optimizer, wrap_inside_and_around_zero]
SCENARIOS += [zero_refuses_evaluation_and_shared_work, labels_whose_leaves_are_on_another_rank]
SCENARIOS += [ddp_has_everything, an_optimizer_of_one_rank_alone, accumulation_under_ddp]
SCENARIOS += [a_group_that_would_count_leaves_twice, a_sharded_scaler_acts_as_with_torch]
SCENARIOS += [fsdp1_gives_one_process_or_refuses, fsdp1_after_the_optimizer_and_without_sharding]
SCENARIOS += [sharding_after_the_optimizer, zero_needs_a_group_for_each_rate]
SCENARIOS += [sixteen_bit_slices_keep_masters]

if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)  # torch's own, of FSDP1.
    serve({scenario.__name__: scenario for scenario in SCENARIOS})
