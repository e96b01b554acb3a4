"""Functional training of real modules, and ensembles whose members go their own ways."""

import copy
import gc
import math
import re
import weakref

import optree
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, grad, stack_module_state, vmap

import gradtx as gtx
from tests.ways import F64, Adapter, close, tensors


def network():
    layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Linear(3, 3), nn.Linear(3, 1)
    model = nn.Sequential(*layers).double()
    model[3].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


def test_buffers_dropout_ties_and_frozen_parameters():
    model, x = network(), torch.randn(8, 3, dtype=F64)
    twin = copy.deepcopy(model)
    opt, tx = torch.optim.AdamW(twin.parameters(), 0.1), gtx.adamw(0.1)
    params, buffers = gtx.params_of(model), dict(model.named_buffers())
    state = tx.init(params)

    def loss(params, buffers):
        return functional_call(model, (params, buffers), x).square().mean()

    for step in range(10):
        torch.manual_seed(step)
        updates, state = tx.update(grad(loss)(params, buffers), state, params)
        params = gtx.apply_updates(params, updates)
        torch.manual_seed(step)
        opt.zero_grad()
        twin(x).square().mean().backward()
        opt.step()
    model.load_state_dict(params, strict=False)
    close(model.state_dict(), twin.state_dict())
    assert model[3].weight is model[0].weight


def test_members_skip_accumulate_and_plateau_on_their_own():
    tx = gtx.skip_nonfinite(gtx.accumulate(gtx.sgd(gtx.reduce_on_plateau(1.0, patience=0)), 2))
    params = torch.zeros(2, dtype=F64)
    state = vmap(tx.init)(params)
    observe = vmap(lambda state, metric: tx.observe(state, metric=metric))
    for metrics in ([1.0, 1.0], [1.0, 0.5]):
        state = observe(state, torch.tensor(metrics))
    for grads in ([2, math.nan], [4, 4], [6, 6]):
        updates, state = vmap(tx.update)(torch.tensor(grads, dtype=F64), state, params)
        params = params + updates
    close(params, [-0.3, -5])
    close(vmap(tx.metrics)(state), {"skipped_steps": [0, 1], "lr": [0.1, 1]})


def test_the_winner_of_a_sweep_goes_on_in_an_optimizer():
    models, x = [nn.Linear(3, 1).double() for _ in range(3)], torch.randn(8, 3, dtype=F64)
    params, lrs = (
        gtx.detach(stack_module_state(models)[0]),
        torch.tensor([0.1, 0.2, 0.3], dtype=F64),
    )

    def step(params, state, lr):
        grads = grad(lambda p: functional_call(models[0], p, x).square().mean())(params)
        updates, state = gtx.adam(lr).update(grads, state, params)
        return gtx.apply_updates(params, updates), state

    def go_on(model, opt, steps):
        for _ in range(steps):
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()

    state = vmap(gtx.adam().init)(params)
    for _ in range(5):
        params, state = vmap(step)(params, state, lrs)
    params, state = optree.tree_map(lambda leaf: leaf[1], (params, state))
    winner = copy.deepcopy(models[0])
    winner.load_state_dict(params)
    opt = gtx.Optimizer(winner, gtx.adam(0.2))
    opt.load_functional_state(state)
    go_on(winner, opt, 5)
    go_on(models[1], torch.optim.Adam(models[1].parameters(), 0.2), 10)
    close(winner.state_dict(), models[1].state_dict())
    assert state["scale_by_adam"]["count"]["bias"] == 5


def test_a_functional_state_from_another_chain_is_refused():
    run = Adapter(gtx.adam(), tensors(a=[1]))
    with pytest.raises(ValueError, match="trace"):
        run.opt.load_functional_state(gtx.sgd(0.1, 0.9).init(tensors(a=[1])))
    assert not run.opt.state


def test_detached_training_keeps_no_graph():
    tx = gtx.recipes.proximal(gtx.adam(), 0.1)
    params = gtx.detach(dict(nn.Linear(2, 2).named_parameters()))
    state, first = tx.init(params), weakref.ref(params["weight"])
    for _ in range(2):
        updates, state = tx.update(
            grad(lambda p: p["weight"].square().sum())(params), state, params
        )
        params = gtx.apply_updates(params, updates)
    gc.collect()
    assert first() is None and not any(t.requires_grad for t in optree.tree_leaves((params, state)))


@pytest.mark.not_simulated("an Inductor back end")
@pytest.mark.slow
def test_an_ensembles_step_compiles_once_with_inductor():
    torch.compiler.reset()
    models = [nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(3)]
    labels, x = gtx.label({"head": re.compile(r"^2\.")}, default="body"), torch.randn(8, 3)

    def make(lr):
        head = gtx.reduce_on_plateau(gtx.warmup_cosine_decay_schedule(0.0, lr, 2, 9), patience=0)
        stages = gtx.chain(
            gtx.clip_by_group_norm(1.0, labels),
            gtx.add_proximal_term(0.1),
            gtx.scale_by_adam(),
            gtx.add_decayed_weights(0.1, gtx.weight_decay_mask(skip="2.*")),
            gtx.scale_by_lr({"head": head, "body": lr}, labels),
        )
        return gtx.skip_nonfinite(stages)

    def step(params, state, lr):
        grads = grad(lambda p: functional_call(models[0], p, x).square().mean())(params)
        updates, state = make(lr).update(grads, state, params)
        return gtx.apply_updates(params, updates), state

    counter, tx = CompileCounterWithBackend("inductor"), make(0.1)
    compiled = torch.compile(vmap(step), fullgraph=True, backend=counter)
    params = gtx.detach(stack_module_state(models)[0])
    state = vmap(tx.init)(params)
    for n in range(5):
        arguments = params, state, torch.tensor([0.1, 0.2, 0.3]) / (n + 1)
        params, state = compiled(*arguments)
        torch.testing.assert_close((params, state), vmap(step)(*arguments), rtol=1e-4, atol=1e-5)
        state = vmap(lambda s, p: tx.observe(s, anchor=p, metric=1.0))(state, params)
    assert counter.frame_count == 1


def test_switching_the_anchor_off_and_on_compiles_nothing():
    torch.compiler.reset()
    tx, counter = gtx.add_proximal_term(1.0), CompileCounterWithBackend("aot_eager")
    update = torch.compile(tx.update, fullgraph=True, backend=counter)
    params, zeros = tensors(w=[[1, 2], [3, 4]]), tensors(w=[[0, 0], [0, 0]])
    state = tx.init(params)
    for anchor, expected in (
        (zeros, params),
        (None, zeros),
        ({"w": params["w"].T.clone().T}, zeros),
    ):
        updates, state = update(zeros, tx.observe(state, anchor=anchor), params)
        close(updates, expected)
    assert counter.frame_count == 1
