"""Runs whose state has a layout that may change: 16-bit weights, averages, small state, noise.

`record.py` saves each of them in five forms after `STEPS` steps. Their gradients do not depend on
the parameters, so a test can also work out by hand where a run should be.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

import gradtx as gtx
from tests.ways import random_tree

STEPS = 5
FORMS = ("checkpoint", "functional", "pickle", "dcp_plain", "dcp_flattened")
#: The first leaf has more than one block of int8 state, which two ranks cut in the middle.
SHAPES = {"visual.w": (6, 12), "visual.bias": (3,)}
#: In a run with `gaps`, this leaf has no gradient at these steps, which count from 0.
GAP_LEAF, GAP_STEPS = "visual.bias", (1, 3)


def towers(shapes=SHAPES):
    """A module with random float64 parameters at these paths."""
    modules = OrderedDict()
    for path, values in random_tree(shapes).items():
        tower, name = path.split(".")
        setattr(modules.setdefault(tower, nn.Module()), name, nn.Parameter(values))
    return nn.Sequential(modules)


def language_model():
    net = nn.Sequential(
        OrderedDict(
            embed=nn.Embedding(6, 4),
            up=nn.Linear(4, 8, bias=False),
            down=nn.Linear(8, 4),
            head=nn.Linear(4, 6, bias=False),
        )
    )
    net.load_state_dict(random_tree({path: p.shape for path, p in net.named_parameters()}))
    return net


@dataclass
class Run:
    #: Builds the chain, as a user of the release wrote it.
    make: Callable
    dtype: torch.dtype = torch.float32
    gaps: bool = False
    #: It takes a gradient for each example. Its two ranks were replicas, where others' are shards.
    batched: bool = False
    module: Callable = towers

    def model(self, params=None):
        """At the start of the run, or with these parameters."""
        net = self.module().to(self.dtype)
        if params is not None:
            net.load_state_dict(params)
        return net

    def gradients(self, params, step):
        examples = (2,) if self.batched else ()
        shapes = {path: (*examples, *p.shape) for path, p in sorted(params.items())}
        grads = random_tree(shapes, self.dtype, seed=100 + step)
        if self.gaps and step in GAP_STEPS:
            grads[GAP_LEAF] = None
        return grads

    def train(self, opt, steps):
        params = named_params(opt)
        for step in steps:
            grads = self.gradients(params, step)
            if self.batched:
                opt.step(per_example_grads=grads)
                continue
            for path, param in params.items():
                param.grad = laid_out_like(param, grads[path])
            opt.step()
            opt.zero_grad()

    def train_purely(self, tx, state, params, steps):
        """By `tx.update`. Returns the state and the parameters."""
        for step in steps:
            grads = self.gradients(params, step)
            updates, state = tx.update(grads, state, params)
            params = gtx.apply_updates(params, updates)
        return state, params


def named_params(opt):
    """By name, or by position if the groups have no names."""
    params = [param for group in opt.param_groups for param in group["params"]]
    names = [name for group in opt.param_groups for name in group.get("param_names", ())]
    return dict(zip(names or map(str, range(len(params))), params))


def laid_out_like(param, grad):
    if grad is None or not isinstance(param, DTensor):
        return grad
    return distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)


def gathered(tree):
    whole = {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in tree.items()}
    return {path: t.detach().clone() for path, t in whole.items()}


def weights(opt):
    """All that shows of an optimizer's run: its parameters, their masters, and `eval()`'s."""
    found = {"params": gathered(named_params(opt)), "masters": gathered(opt.master_params())}
    opt.eval()
    found["evaluated"] = gathered(named_params(opt))
    opt.train()
    return found


def pure_weights(tx, state, params):
    return {
        "params": gathered(params),
        "masters": gathered(gtx.master_params(tx, state, params)),
        "evaluated": gathered(gtx.eval_params(tx, state, params)),
    }


def rising():
    return gtx.linear_schedule(0.5, 0.9, 8)


CHAINS = {
    "adamw": lambda: gtx.adamw(0.05),
    "schedule_free_adamw": lambda: gtx.schedule_free_adamw(0.05),
    "average_params": lambda: gtx.average_params(gtx.sgd(0.1), 0.9),
    "lookahead": lambda: gtx.lookahead(gtx.adam(0.05), 3, 0.5),
    "prodigy": lambda: gtx.prodigy(estim_lr0=0.05),
    "centered_rmsprop": lambda: gtx.rmsprop(0.01, 0.9, centered=True),
    "shampoo": lambda: gtx.shampoo(0.05, eps=0.01, max_precond_dim=6),
    "soap": lambda: gtx.soap(0.05, precondition_every=2, max_precond_dim=6),
    "add_proximal_term": lambda: gtx.chain(gtx.add_proximal_term(0.5), gtx.sgd(0.1, 0.9)),
    "adagrad": lambda: gtx.adagrad(0.1),
}


def with_masters(name, bits):
    return Run(lambda: gtx.chain(CHAINS[name](), gtx.keep_master_weights(bits)), torch.bfloat16)


def stored(name, dtype):
    return Run(lambda: gtx.store_state(CHAINS[name](), dtype))


SIXTEEN_BIT_WEIGHTS = {
    f"{name}-{dtype}_weights": Run(CHAINS[name], getattr(torch, dtype))
    for name in ("adamw", "schedule_free_adamw", "average_params", "lookahead", "prodigy")
    for dtype in ("bfloat16", "float16")
}
MASTERS = {
    f"{name}-{bits}_bit_masters": with_masters(name, bits)
    for name in ("adamw", "prodigy")
    for bits in (32, 24)
}
AVERAGES = {
    "average_params-constant": Run(lambda: gtx.average_params(gtx.sgd(0.1), 0.9), gaps=True),
    "average_params-mean": Run(lambda: gtx.average_params(gtx.sgd(0.1), None), gaps=True),
    "average_params-scheduled": Run(lambda: gtx.average_params(gtx.sgd(0.1), rising()), gaps=True),
    "ema-constant": Run(lambda: gtx.chain(gtx.ema(0.9), gtx.sgd(0.1)), gaps=True),
    "ema-scheduled": Run(lambda: gtx.chain(gtx.ema(rising()), gtx.sgd(0.1)), gaps=True),
    "adam-scheduled": Run(lambda: gtx.adam(0.05, (rising(), 0.99)), gaps=True),
}
SMALL_STATE = {
    f"{name}-{label}_state": stored(name, dtype)
    for name in CHAINS
    for label, dtype in (("bfloat16", torch.bfloat16), ("int8", "int8"))
}
PRIVATE = {
    "dpsgd-seed": Run(lambda: gtx.dpsgd(0.1, 1.0, 0.5, seed=7, momentum=0.9), batched=True),
    "dpsgd-no_seed": Run(lambda: gtx.dpsgd(0.1, 1.0, 0.5, momentum=0.9), batched=True),
}
EMBEDDINGS = {"muon-every_matrix": Run(gtx.muon, module=language_model)}

RUNS = SIXTEEN_BIT_WEIGHTS | MASTERS | AVERAGES | SMALL_STATE | PRIVATE | EMBEDDINGS
