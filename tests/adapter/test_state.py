"""Other people's code that reaches into `opt.state`, beside the same code on torch.optim."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_map_only

import gradtx as gtx
from tests.adapter.training import TWINS, matrices, network, step_on, train
from tests.ways import close, identical, saved_and_loaded


def pair(name="adam", shapes=((3, 4), (2, 2))):
    ours, theirs = matrices(shapes), matrices(shapes)
    tx, make = TWINS[name]
    return (ours, gtx.Optimizer(ours, tx, fused=False)), (theirs, make(theirs))


def both(runs, steps):
    for params, opt in runs:
        step_on(params, opt, steps)
    close(dict(enumerate(runs[0][0])), dict(enumerate(runs[1][0])), 1e-6)


@pytest.mark.parametrize("name", [name for name in TWINS if name != "muon"])
def test_torchs_names_read_and_write(name):
    runs = pair(name)
    both(runs, range(3))
    (ours, opt), (theirs, reference) = runs
    for key, value in list(reference.state[theirs[0]].items()):
        if key != "mu":
            assert key in opt.state[ours[0]]
            close(opt.state[ours[0]][key].double().cpu(), value.double().cpu(), 1e-6)
        for params, one in runs if key not in ("mu", "step") else ():
            one.state[params[0]][key] = one.state[params[0]][key] * 0.5
            one.state[params[1]][key].mul_(0.25)
    both(runs, range(3, 6))


def test_zeroed_moments_stop_the_step():
    p = nn.Parameter(torch.zeros(()))
    opt = gtx.Optimizer([p], gtx.adam(0.1))
    for grad in (1.0, 0.0):
        p.grad = torch.tensor(grad)
        opt.step()
        opt.state[p].update(exp_avg=torch.zeros(()), exp_avg_sq=torch.zeros(()))
    close(p, -0.1, 1e-6)


@pytest.mark.parametrize("name", ["adam", "rmsprop", "sgd"])
@pytest.mark.parametrize("how", ["a new dict", "in place"])
def test_padding_every_entry_but_step(name, how):
    runs = pair(name)
    both(runs, range(2))
    for params, opt in runs:
        old, entry = params[0], opt.state.pop(params[0])
        padded = {k: v if k == "step" else torch.cat([v, v[:1] * 0]) for k, v in entry.items()}
        params[0] = nn.Parameter(torch.cat([old, old[:1]]).detach())
        opt.param_groups[0]["params"][0] = params[0]
        entry.update(padded)
        opt.state[params[0]] = padded if how == "a new dict" else entry
    both(runs, range(2, 5))


@pytest.mark.parametrize(
    "edit",
    [
        lambda state, p: state[p].__setitem__("step", torch.tensor(0.0)),
        lambda state, p: state[p]["step"].add_(5),
        lambda state, p: state[p].clear(),
        lambda state, p: state[p].__ior__({"exp_avg": state[p].copy()["exp_avg"] * 2}),
        lambda state, p: state.__setitem__(p, copy.deepcopy(state[p])),
        lambda state, p: state.__setitem__(p, saved_and_loaded(state[p])),
        lambda state, p: state.__setitem__(p, tree_map_only(torch.Tensor, torch.clone, state[p])),
        lambda state, p: state.__setitem__(
            p, {"step": torch.tensor(7.0), "exp_avg": p.detach() * 2, "exp_avg_sq": p.detach() ** 2}
        ),
    ],
)
def test_edits_act_as_in_torch_also_through_a_resume(edit):
    runs = pair("adamw")
    for resume in (False, True):
        both(runs, range(2))
        for params, opt in runs:
            edit(opt.state, params[0])
            opt.load_state_dict(saved_and_loaded(opt.state_dict())) if resume else None
    both(runs, range(2, 5))


def test_torchs_names_in_a_checkpoint_are_obeyed():
    runs = pair()
    both(runs, range(2))
    for params, opt in runs:
        saved = saved_and_loaded(opt.state_dict())
        saved["state"][0]["exp_avg"] = torch.zeros_like(params[0])
        opt.load_state_dict(saved)
    both(runs, range(2, 4))


def test_a_momentum_buffer_of_none_starts_again():
    runs = pair("sgd")
    both(runs, range(2))
    for params, opt in runs:
        opt.state[params[0]]["momentum_buffer"] = None
    both(runs, range(2, 5))


def test_step_is_the_count_that_the_maths_uses_and_is_listed_once():
    [p] = params = matrices([(2, 2)])
    opt = gtx.Optimizer(params, gtx.accumulate(gtx.adam(), 2))
    step_on(params, opt, range(6))
    assert opt.state[p]["step"] == opt.state[p]["scale_by_adam/count"] == 3
    assert all(value.ndim or value != 3 for key, value in opt.state[p].items() if key != "step")
    assert len({id(value) for value in opt.state[p].values()}) == len(opt.state[p])
    assert opt.state_dict()["state"][0]["step"] == 6


@pytest.mark.cpu_only
def test_a_flattened_distributed_checkpoint_has_the_counts_that_are_not_listed():
    def make():
        model = network()
        return model, gtx.Optimizer(model, gtx.accumulate(gtx.adam(), 2), fused=False)

    (model, opt), (twin, other) = make(), make()
    train(model, opt, range(5))
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(model, opt, options=options)
    set_optimizer_state_dict(twin, other, saved, options=options)
    identical(other.state_dict()["state"], opt.state_dict()["state"])


@pytest.mark.parametrize("stepped", [False, True])
def test_keys_that_others_add_are_kept(stepped):
    (params, opt), (_, fresh) = pair()[0], pair()[0]
    step_on(params, opt, range(stepped))
    opt.state[params[0]].update({"slow": params[0].detach().clone(), "a/b": [1, "two"]})
    step_on(params, opt, range(stepped))
    fresh.load_state_dict(saved_and_loaded(opt.state_dict()))
    fresh.set_chain(gtx.sgd()), fresh.reset_state()
    kept = fresh.state[fresh.param_groups[0]["params"][0]]
    assert kept["a/b"] == [1, "two"] and torch.equal(kept["slow"], opt.state[params[0]]["slow"])


def test_complex_moments_are_complex():
    ours, theirs = ([nn.Parameter(torch.tensor([1 + 2j, 3j]))] for _ in range(2))
    runs = (ours, gtx.Optimizer(ours, gtx.adam(0.1))), (theirs, torch.optim.Adam(theirs, 0.1))
    for [p], opt in runs * 2:
        p.grad = p.detach() * (2 + 1j)
        opt.step()
        opt.state[p]["exp_avg"] = opt.state[p]["exp_avg"] * 1j
    close(ours[0], theirs[0], 1e-6)


def test_what_cannot_be_answered_is_refused():
    [p] = params = matrices([(2, 2)])
    opt = gtx.Optimizer(params, gtx.chain(gtx.trace(0.5), gtx.sgd(0.1, 0.9)))
    step_on(params, opt, range(1))
    with pytest.raises(KeyError, match="trace/buffer"):
        opt.state[p]["momentum_buffer"] = torch.zeros(2, 2)
    opt.set_chain(gtx.store_state(gtx.adam(), "int8"))
    step_on(params, opt, range(1))
    with pytest.raises(TypeError, match="int8 levels"):
        opt.state[p]["exp_avg"]
    opt.state[p]["exp_avg"] = torch.full((2, 2), 3.0)
    opt.set_chain(gtx.adam())
    close(opt.state[p]["exp_avg"], [[3, 3], [3, 3]], 1e-6)
    p.data, p.grad = p.data.repeat(2, 1), None
    with pytest.raises(ValueError, match=r"'scale_by_adam/m' of '0'.*opt\.replace_param") as caught:
        opt.step()
    assert "tx.init" not in str(caught.value)
