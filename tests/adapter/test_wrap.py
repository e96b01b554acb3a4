"""`wrap`, and the forms that an anchor may take."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import close, give, gradients, random_tree, saved_and_loaded, torch_params


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.SGD(params, 0.1, 0.9, nesterov=True, foreach=True),
        lambda params: torch.optim.AdamW(params, 0.1),
        lambda params: torch.optim.Adagrad(params, 0.1),
        lambda params: gtx.Optimizer(params, gtx.adamw(0.1)),
        lambda params: gtx.wrap(torch.optim.Adam(params, 0.1), gtx.clip_by_global_norm(1.0)),
    ],
)
def test_matches_a_hand_written_term_through_a_resume(make):
    def build(params):
        opt = gtx.wrap(make(params.items()), gtx.add_proximal_term(0.5))
        return opt, torch.optim.lr_scheduler.StepLR(opt, 10, 0.5)

    ours, theirs, anchor = (
        torch_params(random_tree()),
        torch_params(random_tree()),
        random_tree(seed=3),
    )
    (opt, scheduler), by_hand = build(ours), make(theirs.items())
    opt.observe(anchor=anchor)
    for step, grads in enumerate(gradients(50)):
        if step in (0, 25):
            saved = saved_and_loaded([opt.state_dict(), scheduler.state_dict()])
            opt, scheduler = build(dict(reversed(ours.items())))
            opt.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
        assert opt.step(lambda grads=grads: give(ours, grads) or 7) == 7
        scheduler.step()
        torch.testing.assert_close({path: p.grad for path, p in ours.items()}, grads)
        pulls = {path: 0.5 * (p.detach() - anchor[path]) for path, p in theirs.items()}
        give(theirs, {path: None if g is None else g + pulls[path] for path, g in grads.items()})
        by_hand.param_groups[0]["lr"] = 0.1 * 0.5 ** (step // 10)
        by_hand.step()
    close(ours, theirs)


def test_an_idle_chain_skips_the_inner_step():
    p = nn.Parameter(torch.ones(()))
    inner = torch.optim.AdamW([p], 0.1, weight_decay=1.0)
    opt = gtx.wrap(inner, gtx.skip_nonfinite(gtx.accumulate(gtx.chain(), 2)))
    for grad in (1.0, torch.nan):
        p.grad = torch.tensor(grad)
        opt.step()
    assert p == 1 and not inner.state and opt.metrics() == {"skipped_steps": 1}
    for twin in (copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))):
        q = twin.param_groups[0]["params"][0]
        q.grad = torch.tensor(3.0)
        twin.step()
        close(q, 0.8, 1e-6)


def test_lbfgs_sees_the_term_at_every_evaluation():
    p = nn.Parameter(torch.zeros(2, dtype=torch.float64))
    opt = gtx.wrap(torch.optim.LBFGS([p], tolerance_change=0), gtx.add_proximal_term(1.0))

    def closure():
        opt.zero_grad()
        loss = (p - 4).square().sum() / 2
        loss.backward()
        return loss

    assert opt.step(closure) == 16
    close(p, [2, 2], 1e-6)


def test_how_parameters_lie_is_the_inner_optimizers_business():
    buffer = torch.zeros(4)
    params = [nn.Parameter(buffer[:3]), nn.Parameter(buffer[1:])]
    for param in params:
        param.grad = torch.ones(3)
    gtx.wrap(torch.optim.SGD(params, 1.0), gtx.scale(2.0)).step()
    close(buffer, [-2, -4, -4, -2])


@pytest.mark.parametrize("fused", [False, True])
def test_the_chains_state_waits_for_the_inner_step(fused):
    p = nn.Parameter(torch.zeros(70))
    tx = gtx.chain(gtx.store_state(gtx.trace(0.5), "int8"), gtx.centralize(), gtx.trace(0.5))
    opt = gtx.wrap(torch.optim.SGD([p], 1.0), tx, fused=fused)
    p.grad = torch.ones(70)
    opt.step()
    with opt.inner.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        opt.step()
    opt.step()
    close(p, [-1 - (1.5 + 0.5)] * 70, 1e-6)


def test_a_rate_is_refused():
    with pytest.raises(ValueError, match="the wrapped optimizer has the learning rate"):
        gtx.wrap(torch.optim.SGD([torch.zeros(1)]), gtx.adam())


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        lambda m: m.double().state_dict(),
        lambda m: nn.DataParallel(m).state_dict(),
        lambda m: [{"params": m.parameters()}],
        lambda m: torch.optim.SGD(m.named_parameters()).param_groups,
        lambda m: m.parameters(),
    ],
)
def test_forms_of_an_anchor(form, wrapped, named):
    model, server = network(), network()
    given, term = (
        model.named_parameters() if named else model.parameters(),
        gtx.add_proximal_term(1),
    )
    if wrapped:
        opt = gtx.wrap(torch.optim.SGD(given, 1.0), term)
    else:
        opt = gtx.Optimizer(given, gtx.chain(term, gtx.sgd(1.0)))
    expected = copy.deepcopy(dict(server.named_parameters()))
    opt.observe(anchor=form(server))
    assert not opt.state
    for p, theirs in zip(model.parameters(), server.parameters()):
        p.grad = torch.zeros_like(p)
        theirs.data.zero_()
    opt.step()
    close(dict(model.named_parameters()), expected, 1e-6)


def test_an_anchor_that_does_not_fit_is_refused():
    model = network()
    opt = gtx.Optimizer(model, gtx.recipes.proximal(gtx.sgd(), 1.0))
    with pytest.raises(ValueError, match=r"no tensor for '0\.weight'"):
        opt.observe(anchor={"weight": torch.ones(1)})
    with pytest.raises(ValueError, match=r"'2\.bias' has shape \(1,\)"):
        opt.observe(anchor={**model.state_dict(), "2.bias": torch.ones(1)})
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    groups = [{"params": layer.parameters()} for layer in reversed(model)]
    opt = gtx.wrap(torch.optim.SGD(groups), gtx.add_proximal_term(1.0))
    with pytest.raises(ValueError, match="cannot tell which"):
        opt.observe(anchor=copy.deepcopy(model))
