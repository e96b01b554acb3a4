"""What each rank runs under FSDP2's `CPUOffloadPolicy`, with the `strict` device as accelerator."""

import copy
from functools import cache

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from tests.devices import strict, strict_ranks
from tests.integrations import matrix_ranks, memory_ranks
from tests.integrations.parts import CHAINS, STEPS, Net, batch, single, weights
from tests.integrations.ranks import load
from tests.integrations.world import serve
from tests.ways import Pure, close, give, gradients, identical, random_tree

TOLERANCE = 1e-5  # float32, with the batch summed in another order.


@cache
def mesh():
    return DeviceMesh.from_group(dist.new_group(backend=strict_ranks.BACKEND), strict.NAME)


def sharded(model, policy):
    model = model.to(strict.NAME)
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh(), offload_policy=policy)
    return model


def offloaded(model):
    return sharded(model, CPUOffloadPolicy(pin_memory=False))  # The device has no pinned memory.


def on_cpu_mesh(model):
    return fully_shard(model, mesh=matrix_ranks.mesh(dist.get_world_size()))


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    return tensor.detach().to(strict.NAME).full_tensor().cpu()


def gathered(tree):
    return {path: whole(leaf) for path, leaf in dict(tree).items()}


def shard(tensor, param):
    """This rank's rows of a tensor, on the CPU."""
    if tensor is None:
        return None
    result, rows = torch.zeros_like(param, dtype=tensor.dtype), -(-len(tensor) // mesh().size())
    result.to_local().copy_(tensor[rows * dist.get_rank() :][:rows])
    return result


def all_on_the_cpu(tree):
    tensors = [t for t in torch.utils._pytree.tree_leaves(tree) if isinstance(t, torch.Tensor)]
    assert tensors
    assert all((t.to_local() if isinstance(t, DTensor) else t).is_cpu for t in tensors)


class Uploads(TorchDispatchMode):
    """Counts the elements that go from the CPU to the accelerator."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default and args[0].is_cpu:
            self.count += result.numel() * (result.device.type == strict.NAME)
        return result


def fit(model, opt, steps=range(STEPS)):
    for step in steps:
        model.zero_grad()
        model(batch(step).to(strict.NAME)).backward()
        opt.step()
    model.zero_grad()
    return gathered(model.named_parameters())


def feed(model, opt, shapes, steps):
    params = dict(model.named_parameters())
    for grads in list(gradients(steps.stop, shapes, next(model.parameters()).dtype))[steps.start :]:
        give(params, {path: shard(g, params[path]) for path, g in grads.items()})
        opt.step()
    model.zero_grad()
    all_on_the_cpu(opt.state_dict())
    return gathered(opt.master_params())


def trains_as_torch_does(folder):
    theirs, model = Net(), offloaded(Net())
    peer = torch.optim.AdamW(theirs.parameters(), 0.1)
    for step in range(STEPS):
        peer.zero_grad()
        theirs(batch(step, shared=False)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        peer.step()
    opt = gtx.Optimizer(model, gtx.chain(gtx.clip_by_global_norm(0.1), gtx.adamw(0.1)))
    close(fit(model, opt), weights(theirs), TOLERANCE)
    close(opt.metrics()["grad_norm"], norm, TOLERANCE)
    all_on_the_cpu(opt.state_dict())
    assert "llvm" in str(opt.explain()).lower()


def chains_give_one_process(folder):
    for name in ("decay_mask", "lamb", "skip", "dog", "box"):
        model = offloaded(Net())
        close(fit(model, gtx.Optimizer(model, CHAINS[name]())), single(name), TOLERANCE)


def noise_is_that_of_the_same_shards_on_a_cpu_mesh(folder):
    tx, model = CHAINS["noise"](), offloaded(matrix_ranks.Net())
    twin = on_cpu_mesh(matrix_ranks.Net())
    found = feed(model, gtx.Optimizer(model, tx), matrix_ranks.SHAPES, range(4))
    identical(found, matrix_ranks.train(twin, gtx.Optimizer(twin, tx)))


def matrices_and_axes_give_one_process(folder):
    for name in ("normuon", "shampoo", "adafactor", "own"):
        model, tx = offloaded(matrix_ranks.Net()), matrix_ranks.chains()[name]
        run = Pure(tx, copy.deepcopy(gtx.params_of(model)))
        found = feed(model, gtx.Optimizer(model, tx), matrix_ranks.SHAPES, range(4))
        matrix_ranks.agree(found, matrix_ranks.single(name))
        for grads in gradients(4, matrix_ranks.SHAPES):
            run.step({path: shard(g, run.params[path]) for path, g in grads.items()})
        all_on_the_cpu([run.params, run.state])
        matrix_ranks.agree(gathered(run.params), matrix_ranks.single(name))


def only_statistics_leave_the_cpu(folder):
    shapes = {"even": memory_ranks.SHAPES["even"]}
    adamw = gtx.chain(gtx.add_proximal_term(0.1), memory_ranks.small(gtx.adamw(0.1)))
    for tx, most in ((adamw, 0), (gtx.chain(gtx.clip_by_global_norm(1.0), adamw), 1)):
        model = offloaded(torch.nn.ParameterDict(random_tree(shapes, torch.bfloat16)))
        model.even.grad = torch.ones_like(model.even)
        with Uploads() as uploads:
            opt = gtx.Optimizer(model, tx)
            opt.load_master_params(random_tree(shapes, torch.float32))
            opt.observe(anchor=random_tree(shapes, torch.float32))
            opt.step()
            opt.load_state_dict(opt.state_dict())
            all_on_the_cpu([opt.state_dict(), opt.master_params(), opt.functional_state()])
        assert uploads.count <= most


def norms_of_trees(folder):
    model = offloaded(Net())
    expected = torch.nn.utils.get_total_norm(list(Net().parameters()))
    close(gtx.global_norm(gtx.params_of(model)), expected, TOLERANCE)


def small_state_and_checkpoints(folder):
    """They come back to the CPU, though torch's full state dict puts them on the accelerator."""
    rule = gtx.chain(gtx.trace(0.9), gtx.adafactor(0.01))
    tx, shapes = memory_ranks.small(rule), memory_ranks.SHAPES
    models = [offloaded(memory_ranks.laid_out("plain")) for _ in range(3)]
    opts = [gtx.Optimizer(model, tx) for model in models]
    twin = on_cpu_mesh(memory_ranks.laid_out("plain"))
    expected = memory_ranks.train(twin, gtx.Optimizer(twin, tx))
    feed(models[0], opts[0], shapes, range(2))
    saved = dict(zip(("model", "opt"), get_state_dict(models[0], opts[0])))
    dcp.save(saved, checkpoint_id=folder / "sharded")
    load(models[1], opts[1], folder / "sharded")
    full = torch.utils._pytree.tree_map_only(DTensor, whole, saved)
    set_state_dict(
        models[2],
        opts[2],
        model_state_dict=full["model"],
        optim_state_dict=full["opt"],
        options=StateDictOptions(full_state_dict=True),
    )
    for model, opt in zip(models, opts):
        identical(feed(model, opt, shapes, range(2, 4)), expected)
    opts[0].set_chain(rule)
    opts[0].set_chain(tx)
    all_on_the_cpu(opts[0].state_dict())


def evaluation_weights(folder):
    plain, model = Net(), offloaded(Net())
    theirs, opt = (gtx.Optimizer(m, CHAINS["schedule_free"]()) for m in (plain, model))
    for step in range(STEPS):
        theirs.zero_grad()
        plain(batch(step, shared=False)).backward()
        theirs.step()
    fit(model, opt)
    with Uploads() as uploads:
        theirs.eval(), opt.eval()
    assert not uploads.count
    close(gathered(model.named_parameters()), weights(plain), TOLERANCE)


def in_backward_waits_for_each_copy(folder):
    for is_offloaded in (True, False):
        model = offloaded(Net()) if is_offloaded else sharded(Net(), OffloadPolicy())
        strict_ranks.Stream.awaited.clear()
        found = fit(model, gtx.Optimizer(model, CHAINS["lamb"](), in_backward=True))
        close(found, single("lamb"), TOLERANCE)
        assert len(strict_ranks.Stream.awaited) == is_offloaded * STEPS * len(found)
        assert torch.strict.current_stream() not in strict_ranks.Stream.awaited


SCENARIOS = [trains_as_torch_does, chains_give_one_process, matrices_and_axes_give_one_process]
SCENARIOS += [only_statistics_leave_the_cpu, norms_of_trees, small_state_and_checkpoints]
SCENARIOS += [evaluation_weights, in_backward_waits_for_each_copy]
SCENARIOS += [noise_is_that_of_the_same_shards_on_a_cpu_mesh]

if __name__ == "__main__":
    serve({scenario.__name__: scenario for scenario in SCENARIOS})
