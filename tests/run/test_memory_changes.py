"""A binding must follow whatever users do to their tensors between steps."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gradtx as gtx
from gradtx.backends.llvm import jit
from tests.ways import (
    Adapter,
    InPlace,
    Pure,
    cloned,
    close,
    five_stages,
    give,
    gradients,
    in_place_ways,
    random_tree,
    torch_params,
)

SHAPES = {"visual.small": (3, 4), "fusion_model.large": (256, 128), "text.odd": (131, 131)}
both_modes = pytest.mark.parametrize("fused", [False, True])


def new_data(opt, params):
    for p in params.values():
        p.data = p.data * 2


def transposed_data(opt, params):
    params["text.odd"].data = params["text.odd"].data.T


def moments(opt):
    name = "scale_by_adam/m" if isinstance(opt, gtx.Optimizer) else "exp_avg"
    return [(held, name) for held in opt.state.values()]


def replaced_state(opt, params):
    for held, name in moments(opt):
        held[name] = torch.ones_like(held[name])


def edited_state(opt, params):
    for held, name in moments(opt):
        held[name].zero_()


def new_state_data(opt, params):
    for held, name in moments(opt):
        held[name].data = held[name] * 3


def cleared_state(opt, params):
    opt.state.clear()


@both_modes
@pytest.mark.parametrize(
    "change",
    [new_data, transposed_data, replaced_state, edited_state, new_state_data, cleared_state],
)
def test_changes_between_steps_act_as_in_torch(change, fused):
    run, params = (
        Adapter(gtx.adamw(0.1), random_tree(SHAPES), fused),
        torch_params(random_tree(SHAPES)),
    )
    opt = torch.optim.AdamW(params.values(), 0.1)
    for step, grads in enumerate(gradients(4, SHAPES, gaps=False)):
        if step == 2:
            change(run.opt, run.params), change(opt, params)
        give(params, grads)
        opt.step()
        close(run.step(grads), params)


@both_modes
def test_a_model_cast_in_mid_run(fused):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    opt = gtx.Optimizer(model, gtx.sgd(1.0, 0.5), fused=fused)
    for _ in range(2):
        model.weight.grad = torch.ones_like(model.weight)
        opt.step()
        model.double()
    assert model.weight == -2.5


@both_modes
def test_one_step_object_serves_two_models(fused):
    tx = five_stages()
    step, references = (
        gtx.inplace_step(tx, fused=fused),
        [Pure(tx, random_tree(SHAPES, seed=s)) for s in (0, 1)],
    )
    runs = [cloned((r.state, r.params)) for r in references]
    for grads in gradients(3, SHAPES):
        for reference, (state, params) in zip(references, runs):
            returned = step(grads, state, params)
            assert returned[0] is params and returned[1] is state
            close(params, reference.step(grads))


@in_place_ways
def test_autograd_sees_the_writes(way):
    run = way(
        gtx.sgd(0.1), {k: v.requires_grad_() for k, v in random_tree(SHAPES).items()}, copy=False
    )
    losses = [(p * p).sum() for p in run.params.values()]
    run.step(random_tree(SHAPES))
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@in_place_ways
def test_steps_in_and_out_of_inference_mode(way):
    run, reference = (
        way(five_stages(), random_tree(SHAPES)),
        Pure(five_stages(), random_tree(SHAPES)),
    )
    for step, grads in enumerate(gradients(3, SHAPES)):
        with torch.inference_mode(step != 1):
            run.step(grads)
        close(run.params, reference.step(grads))


def test_packed_state_is_copied_and_saved_leaf_by_leaf():
    shapes = {f"p{n}": (10,) for n in range(100)}
    run = InPlace(gtx.adam(), random_tree(shapes))
    run.step(random_tree(shapes))
    for state in (run.state, copy.deepcopy(run.state), pickle.loads(pickle.dumps(run.state))):
        assert all(m.untyped_storage().nbytes() == 80 for m in state["scale_by_adam"]["m"].values())


@pytest.mark.cpu_only
def test_kernels_serve_other_models_hyperparameters_and_gaps():
    def kernels():
        return [text for text in jit._addresses if "@kernel" in text]

    InPlace(five_stages(), random_tree(), fused=True).step(random_tree())
    before = kernels()
    shapes = {**SHAPES, "text.bias": (9,)}
    rates = {"visual": 0.3, "fusion": gtx.linear_schedule(0.1, 0, 3), "text": torch.tensor(0.2)}
    run = Adapter(five_stages(rates), random_tree(shapes), fused=True)
    for grads in gradients(5, shapes):
        run.step(grads)
        run.opt.param_groups[0]["lr"] *= 0.5
    assert kernels() == before
