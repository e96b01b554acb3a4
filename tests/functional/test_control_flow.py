"""`tx.update` inside torch's control flow, and in a checkpoint that is compiled."""

import pytest
import torch
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import gradtx as gtx
from tests.ways import case, close

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]


class Momentum(gtx.Rule):
    def slots(self, param):
        return {"m": 0.0}

    def derive(self, x):
        return {"decay": 0.9}

    def apply(self, g, x):
        m = x.decay * x.m + g
        return -0.1 * m, {"m": m}


def by_scan(step, carry, grads):
    return scan(lambda carry, g: (step(*carry, g), g.clone()), carry, grads)[0][0]


def by_while_loop(step, carry, grads):
    def body(n, p, state):
        return n + 1, *step(p, state, grads[0])

    return torch.while_loop(lambda n, *_: n < len(grads), body, (torch.tensor(0), *carry))[1]


def by_cond(step, carry, grads):
    for g in grads:
        carry = torch.cond(g.sum() > 0, step, lambda p, state, g: step(p, state, -g), (*carry, g))
    return carry[0]


def by_checkpoint(step, carry, grads):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def unrolled(carry, grads):
        for g in grads:
            carry = checkpoint(step, *carry, g, use_reentrant=False)
        return carry[0]

    result = unrolled(carry, grads.requires_grad_())
    close(torch.autograd.grad(result, grads)[0], [[-0.271], [-0.19], [-0.1]], 1e-6)
    return result


@pytest.mark.parametrize("loop", [by_scan, by_while_loop, by_cond, by_checkpoint])
@pytest.mark.parametrize(
    "tx",
    [case(gtx.sgd(0.1, 0.9), id="built in", usual=True), case(Momentum(), id="own", usual=False)],
)
def test_three_steps_with_momentum(tx, loop):
    def step(p, state, g):
        update, state = tx.update(g, state, p)
        return p + update, state

    torch.compiler.reset()
    p = torch.zeros(1)
    close(loop(step, (p, tx.init(p)), torch.ones(3, 1)), [-0.561], 1e-6)


def test_a_compiled_update_skips_a_leaf_without_a_gradient():
    tx, params = gtx.sgd(0.5, 0.9), {"a": torch.zeros(1), "b": torch.zeros(1), "c": None}
    update = torch.compile(lambda *args: tx.update(*args), backend="aot_eager", fullgraph=True)
    updates, _ = update({"a": torch.ones(1), "b": None, "c": None}, tx.init(params), params)
    assert updates == {"a": -0.5, "b": None, "c": None}
