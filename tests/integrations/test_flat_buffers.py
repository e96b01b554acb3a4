"""Which chains run on flat slices. DeepSpeed's part is played by hand, so one process will do."""

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.catalogue import ROWS
from tests.ways import close, identical

pytestmark = pytest.mark.cpu_only


def flattened(tx):
    """An optimizer whose two groups have had a matrix each, and now have its elements."""
    torch.manual_seed(0)
    model = nn.ParameterDict({name: torch.randn(2, 3, dtype=torch.float64) for name in "ab"})
    opt = gtx.Optimizer([{"params": [param]} for param in model.values()], tx, names=model)
    for group in opt.param_groups:
        group["params"] = [group["params"][0].detach().flatten().clone().requires_grad_()]
    return model, opt


def step_each_group(opt, grad, **inputs):
    groups = opt.param_groups
    for group in groups:
        opt.param_groups, group["params"][0].grad = [group], grad.flatten()
        opt.step(**inputs)
    opt.param_groups = groups


def outcome(tx):
    """Whether the chain runs on flat buffers. If so, it must give the result of the leaves."""
    (model, opt), grads = flattened(tx), torch.randn(3, 2, 3, dtype=torch.float64)
    whole = gtx.Optimizer(model, tx, fused=False)
    buffers = [group["params"][0] for group in opt.param_groups]
    try:
        step_each_group(opt, grads[0])
    except ValueError as error:
        assert "flat buffers" in str(error) and "FSDP2" in str(error)
        identical(buffers, [param.flatten() for param in model.values()])
        return False
    for grad in grads[1:]:
        step_each_group(opt, grad)
    for grad in grads:
        model.a.grad = model.b.grad = grad
        whole.step()
    close(torch.stack(buffers), torch.stack([param.flatten() for param in model.values()]))
    return True


def fits(row):
    """The rows that need neither inputs nor the catalogue's own leaves, and round nothing."""
    try:
        flattened(row.tx)
    except ValueError:
        return False
    return not (row.inputs or row.narrow or row.batched)


@pytest.mark.slow
def test_every_row_is_right_or_refused():
    ran = {name: outcome(row.tx) for name, row in ROWS.items() if fits(row)}
    assert all(ran[name] for name in ("adam", "lion", "nadam", "rmsprop", "lookahead"))
    assert not any(ran[name] for name in ("lamb", "adafactor", "muon", "dog", "add_noise"))


def rule(apply=None, **members):
    methods = {"apply": lambda self, g, x: (apply(g, x), {})} if apply else {}
    return gtx.chain(type("Own", (gtx.Rule,), methods | members)(), gtx.sgd(0.1))


OTHERS = {
    "rank": rule(lambda g, x: g * 2 if g.ndim > 1 else g),
    "length": rule(lambda g, x: g / len(g)),
    "mean": rule(lambda g, x: g - g.mean()),
    "neighbours": rule(lambda g, x: g.cumsum(-1)),
    "path": rule(lambda g, x: g * 2 if x.path == "a" else g),
    "position": rule(lambda g, x: g * x.position),
    "size": rule(lambda g, x: g * x.k, derive=lambda self, x: {"k": x.size}),
    "total": rule(lambda g, x: g * x.k, derive=lambda self, x: {"k": x.total(1.0)}),
    "slot": rule(
        lambda g, x: g * x.m, slots=lambda self, p: {"m": torch.full_like(p, p.shape[-1])}
    ),
    "covers": rule(lambda g, x: g * 2, covers=lambda self, path, p: p.ndim > 1),
    "constants": gtx.chain(gtx.sgd(0.1), gtx.scale_by_leaf(lambda path, p: 1 + ("a" in path))),
    "marks": gtx.sgd(0.1, weight_decay=1.0, mask=lambda _, p: hasattr(p, "marked")),
    "groups": gtx.partition({"0": gtx.sgd(0.1), "1": gtx.adam(0.1)}, gtx.by_param_group),
    "freeze": gtx.chain(gtx.freeze("a"), gtx.sgd(0.1)),
}


@pytest.mark.parametrize("tx", OTHERS.values(), ids=OTHERS)
def test_a_chain_that_looks_beyond_an_element_is_refused(tx):
    assert not outcome(tx)


def test_a_rule_of_ones_own_runs_and_schedules_count_whole_steps():
    tx = rule(lambda g, x: torch.where(g > 0, g.tanh(), x.param))
    assert outcome(gtx.chain(tx, gtx.scale_by_schedule(gtx.linear_schedule(1.0, 0.0, 4))))


def test_a_replaced_vector_is_no_flat_buffer():
    old, new = nn.Parameter(torch.zeros(3)), torch.zeros(2, requires_grad=True)
    opt = gtx.Optimizer([old], gtx.chain(gtx.clip_by_global_norm(1.0, eps=0.0), gtx.sgd(1.0)))
    opt.replace_param(old, new)
    opt.add_param_group({"params": [torch.zeros(5, requires_grad=True)]})
    new.grad = torch.tensor([3.0, 4.0])
    opt.step()
    close(new, [-0.6, -0.8], 1e-6)
