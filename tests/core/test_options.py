"""An option that reaches nothing is refused, and one that merely has nothing to do now is not."""

import copy

import pytest
import torch
from torch import nn

import gradtx as gtx
from gradtx import recipes

pytestmark = pytest.mark.cpu_only
PARTS = gtx.label({"head": "b.*"}, default="body")


def make():
    return nn.ModuleDict({"a": nn.Linear(4, 6), "b": nn.Linear(4, 6), "c": nn.Conv1d(2, 2, 2)})


def never(path, leaf):
    return False


def is_stack(path, leaf):
    return leaf.ndim == 3


def by_part(body, head):
    return gtx.partition({"body": body, "head": head}, PARTS)


UNUSED = [
    (gtx.muon(split={"a.bias": 3}), "'a.bias' in split="),
    (gtx.muon(split={("a.weight", "b.bias"): 3}), "'b.bias' in split="),
    (gtx.muon(split={"b.weight": 3}, matrices="a.weight"), "'b.weight' in split="),
    (gtx.normuon(split={never: 3}), "in split="),
    (gtx.muon(stacked="a.weight"), "'a.weight' in stacked= selects no leaf of rank 3"),
    (gtx.muon(flattened="c.weight", matrices="a.weight"), "'c.weight' in flattened="),
    (gtx.muon(matrices=never), "muon: .* in matrices="),
    (by_part(gtx.muon(matrices="b.weight"), gtx.sgd()), "'b.weight' in matrices="),
    (gtx.adam_mini(heads={"a.bias": 3}), "'a.bias' in heads="),
    (by_part(gtx.adamw(mask="b.weight"), gtx.sgd()), "'b.weight' in mask="),
    (recipes.dual_optimizer(gtx.sgd(), gtx.sgd(), never), "in select="),
    (recipes.clipped_adam(0.1, 1.0, recipes.marked()), "gives no parameter a label"),
]


@pytest.mark.parametrize(("tx", "message"), UNUSED, ids=range(len(UNUSED)))
def test_an_option_that_reaches_nothing_is_refused(tx, message):
    model = make()
    opt = gtx.Optimizer(model, gtx.sgd(0.5))
    for start in (lambda: tx.init(gtx.params_of(model)), lambda: gtx.Optimizer(model, tx)):
        with pytest.raises(ValueError, match=message):
            start()
    with pytest.raises(ValueError, match=message):
        opt.set_chain(tx)
    assert opt.tx == gtx.sgd(0.5)
    tx.init({})


def test_wrap_refuses_it_too():
    tx = gtx.masked(gtx.scale_by_muon(split={"b.weight": 3}), "a.weight")
    with pytest.raises(ValueError, match="in split="):
        gtx.wrap(torch.optim.SGD(make().named_parameters()), tx)


def test_no_matrices():
    with pytest.raises(ValueError, match="matrices is empty"):
        gtx.muon(matrices=[])
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="hidden matrices: none"):
        gtx.Optimizer(layer, gtx.muon(matrices=gtx.hidden_matrices(layer)))


def test_an_option_may_be_for_frozen_leaves_or_another_branch():
    model, tx = make(), gtx.muon(split={"a.*": 3}, mask="a.weight", flattened=is_stack)
    gtx.Optimizer(model, gtx.chain(gtx.freeze(["a.*", "c.*"]), tx))
    gtx.Optimizer(model, by_part(tx, tx))
    hidden = gtx.hidden_matrices(model, output=[model.b, model.c])
    model.a.requires_grad_(False)
    gtx.Optimizer(model, tx)
    gtx.muon(matrices=hidden).init(gtx.params_of(model))


def test_an_option_may_be_for_an_empty_group_or_a_lazy_module():
    groups = [{"params": make().named_parameters()}, {"params": []}]
    branches = {"0": gtx.sgd(), "1": gtx.muon(split={"a.weight": 3})}
    gtx.Optimizer(groups, gtx.partition(branches, gtx.by_param_group))
    lazy = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(6))
    gtx.Optimizer(lazy, gtx.muon(split={"1.weight": 3}))


def test_a_part_of_a_model_is_judged_by_the_whole():
    model, clipped = make(), recipes.clipped_adam(0.1, 1.0, recipes.marked())
    for tx in (clipped, gtx.muon(split={"a.bias": 3}), gtx.muon(matrices=never)):
        with pytest.raises(ValueError, match="selects no leaf"):
            gtx.Optimizer(model.b.parameters(), tx, names=model)
    model.a.weight.neck_specific = True
    for tx in (clipped, gtx.muon(split={"a.weight": 3}, matrices="a.weight", stacked=is_stack)):
        gtx.Optimizer(model.b.parameters(), tx, names=model).step()


def test_marks_that_are_lost_during_a_run_are_missed():
    model, tx = make(), recipes.clipped_adam(0.1, 1.0, recipes.marked())
    model.a.weight.neck_specific = True
    gtx.Optimizer(model, gtx.chain(gtx.freeze("a.*"), tx))
    with pytest.raises(ValueError, match="mark the copy"):
        copy.deepcopy(gtx.Optimizer(model, tx)).step()
    params = gtx.params_of(model)
    state, bare = tx.init(params), {path: p.clone() for path, p in params.items()}
    tx.update(params, state, params)
    with pytest.raises(ValueError, match="mark the copy"):
        tx.update(bare, state, bare)
