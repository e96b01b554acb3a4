"""Steps inside backward under FSDP2, for the ranks that `memory_ranks` starts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import gradtx as gtx
from tests.integrations.matrix_ranks import mesh, whole
from tests.ways import close, identical


class Net(nn.Module):
    """It has a tie, a layer that runs twice, one that never does, and uneven and empty shards."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.gate, self.unused, self.reentrant = nn.Linear(16, 1), nn.Linear(2, 2), reentrant

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x).tanh()
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant).tanh()
        x = x * self.gate(x).sigmoid() + self.gate(2 * x)
        return nn.functional.cross_entropy(self.head(x), (tokens + 1) % 11)


def tokens(step, shared=True):
    rows = torch.randint(11, (8,), generator=torch.Generator().manual_seed(step))
    return rows[dist.get_rank() :: dist.get_world_size()] if shared else rows


def sharded(model, grid=None, gate_alone=True, **options):
    for module in (*model.blocks, model.gate, model) if gate_alone else (*model.blocks, model):
        fully_shard(module, mesh=grid or mesh(dist.get_world_size()), **options)
    return model


def weights(model):
    return {path: whole(p) for path, p in model.named_parameters()}


def trained(model, tx, in_backward, micro_batches=1):
    opt = gtx.Optimizer(model, tx, in_backward=in_backward)
    for step in range(3):
        for n in range(micro_batches):
            model.set_requires_gradient_sync(n == micro_batches - 1)
            model(tokens(step + 10 * n)).backward()
        if in_backward:
            [left] = [p.grad.to_local() for p in model.parameters() if p.grad is not None]
            assert left.untyped_storage().nbytes() == left.nbytes
        opt.step()
        opt.zero_grad()
    state = {n: {k: whole(t) for k, t in e.items()} for n, e in opt.state_dict()["state"].items()}
    return weights(model), state, opt.metrics()


def in_backward_follows_torch(folder):
    theirs = Net().double()
    peer = torch.optim.AdamW(theirs.parameters(), 0.1)
    for step in range(3):
        peer.zero_grad()
        theirs(tokens(step, shared=False)).backward()
        peer.step()
    close(trained(sharded(Net().double()), gtx.adamw(0.1), True)[0], weights(theirs), 1e-9)


def in_backward_equals_an_ordinary_step(folder):
    small = gtx.chain(gtx.store_state(gtx.adamw(0.01), "int8"), gtx.keep_master_weights(24))
    five_bytes = gtx.chain(gtx.track_norm("norm"), gtx.clip_by_block_rms(0.01), small)
    identical(*[trained(sharded(Net().bfloat16()), five_bytes, inside) for inside in (True, False)])
    for tx in (gtx.adafactor(0.01), gtx.muon(0.01, ns_dtype=None)):
        both = [trained(sharded(Net().double()), tx, inside) for inside in (True, False)]
        if dist.get_world_size() == 2:
            identical(*both)
        else:  # Buckets regroup the collectives, and with them the order of a sum of four terms.
            close(both[0][0], both[1][0], 1e-12)


def in_backward_with_the_options_of_fsdp2(folder):
    replicas = mesh(2, dist.get_world_size() // 2)
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for make, micro_batches in [
        (lambda: sharded(Net(), replicas), 1),
        (lambda: sharded(Net(), mp_policy=mixed, reshard_after_forward=False), 1),
        (lambda: sharded(Net(), gate_alone=False, mp_policy=mixed), 2),
        (lambda: sharded(Net(reentrant=False)), 1),
        (lambda: sharded(Net(reentrant=True)), 1),
    ]:
        tx = gtx.lamb(0.01, weight_decay=0.1, mask=gtx.weight_decay_mask())
        identical(*[trained(make(), tx, inside, micro_batches) for inside in (True, False)])


def in_backward_steps_before_backward_ends(folder):
    model = sharded(Net())
    opt, shard = gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True), model.blocks[1].weight
    before, seen = shard.to_local().detach().clone(), []

    def look(grad):
        seen.append((shard.grad is None, not torch.equal(shard.to_local(), before)))

    model.embed.register_forward_hook(lambda _, args, x: x.register_hook(look) and None)
    model(tokens(0)).backward()
    opt.step()
    assert seen == [(True, True)]


def in_backward_with_several_roots(folder):
    """The first layer's gradients come in a callback that is queued after a hook has run."""
    found = []
    for inside in (True, False):
        torch.manual_seed(0)
        layers = [fully_shard(nn.Linear(4, 4), mesh=mesh(dist.get_world_size())) for _ in range(3)]
        model = nn.Sequential(*layers)
        opt = gtx.Optimizer(model, gtx.adamw(0.1), in_backward=inside)
        for _ in range(2):
            model(torch.randn(2, 4) + dist.get_rank()).square().sum().backward()
            opt.step()
            opt.zero_grad()
        found.append(weights(model))
    identical(*found)


def in_backward_refuses_on_all_ranks(folder):
    for model in (nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), nn.Linear(2, 2)):
        with pytest.raises(ValueError, match=r"'weight' is whole.*FSDP2"):
            gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True)
    model = sharded(Net())
    opt = gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True)
    model(tokens(0)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="changed between backward"):
        opt.step()
    opt.zero_grad()
    opt.step()
    model(tokens(1)).backward()
    with pytest.raises(RuntimeError, match="set_requires_gradient_sync"):
        model(tokens(2)).backward()
    with pytest.raises(RuntimeError, match=r"'gate.weight'.*runs twice"):
        trained(sharded(Net()), gtx.sgd(0.1), True, micro_batches=2)


SCENARIOS = [in_backward_follows_torch, in_backward_equals_an_ordinary_step]
SCENARIOS += [in_backward_with_the_options_of_fsdp2, in_backward_with_several_roots]
SCENARIOS += [in_backward_steps_before_backward_ends, in_backward_refuses_on_all_ranks]
