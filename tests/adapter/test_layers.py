"""What an optimizer learns from modules: which weights are embeddings, and which are (in, out)."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import gradtx as gtx

pytestmark = pytest.mark.cpu_only
EVERY_MATRIX = {"matrices": lambda path, leaf: leaf.ndim == 2}


def make():
    torch.manual_seed(0)
    parts = {"head": nn.Linear(4, 9, bias=False), "table": nn.Embedding(9, 4)}
    parts |= {"embed": nn.Linear(4, 4, bias=False), "bag": nn.EmbeddingBag(5, 4)}
    parts["head"].weight = parts["table"].weight
    return nn.ModuleDict(parts).double()


def params(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def step(*optimizers):
    for opt in optimizers:
        for p in params(opt):
            p.grad = torch.arange(p.numel(), dtype=p.dtype).cos().view_as(p)
        opt.step()


def later(model, opt, given):
    opt.add_param_group({"params": given})
    return opt


def other_chain(model, tx):
    opt = gtx.Optimizer(model, gtx.sgd(0.1))
    opt.set_chain(tx)
    return opt


def first_two(model):
    return [model.table.weight, model.embed.weight]


BUILDS = {
    "module": gtx.Optimizer,
    "names": lambda m, tx: gtx.Optimizer(m.parameters(), tx, names=m),
    "class": lambda m, tx: gtx.optimizer_class(lambda: tx, names=m)(m.parameters()),
    "set_chain": other_chain,
    "added": lambda m, tx: later(m, gtx.Optimizer(first_two(m), tx, names=m), m.bag.parameters()),
    "added module": lambda m, tx: later(
        m, gtx.Optimizer(nn.ModuleList([m.table, m.embed]), tx), m.bag
    ),
    "wrap": lambda m, tx: gtx.wrap(gtx.Optimizer(m, tx), gtx.identity()),
    "deepcopy": lambda m, tx: copy.deepcopy(gtx.Optimizer(m, tx)),
    "pickle": lambda m, tx: pickle.loads(pickle.dumps(gtx.Optimizer(m, tx))),
}


@pytest.mark.parametrize("build", BUILDS)
def test_embeddings_go_to_adamw(build):
    opt, (tied, matrix, bag) = BUILDS[build](make(), gtx.muon(0.1)), make().parameters()
    gc.collect(0)
    step(opt, torch.optim.Muon([matrix], 0.1), torch.optim.AdamW([tied, bag], 0.1))
    torch.testing.assert_close(params(opt), [tied, matrix, bag], rtol=0, atol=1e-9)


def test_bare_tensors_are_all_matrices():
    ours, theirs = make(), make()
    step(gtx.Optimizer(ours.named_parameters(), gtx.muon(0.1)))
    step(torch.optim.Muon(theirs.parameters(), 0.1))
    torch.testing.assert_close(
        list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=1e-9
    )


def test_a_broad_layout_does_not_take_an_embedding():
    model = nn.Sequential(weight_norm(nn.Embedding(8, 4)), nn.Linear(4, 8, bias=False))
    opt = gtx.Optimizer(model, gtx.normuon(split={"*": 2}))
    assert list(opt.functional_state()["muon:scale_by_normuon"]["m"]) == ["1.weight"]


def test_a_run_that_gave_embeddings_to_muon_goes_on_by_saying_so():
    old, model, theirs = gtx.Optimizer(make().named_parameters(), gtx.muon(0.1)), make(), make()
    peer = torch.optim.Muon(theirs.parameters(), 0.1)
    step(old, peer)
    opt = gtx.Optimizer(model, gtx.muon(0.1))
    advice = r"embedding 'bag.weight', 'head.weight'.*matrices=lambda path, leaf: leaf.ndim == 2"
    with pytest.raises(ValueError, match=advice):
        opt.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match=advice):
        opt.load_functional_state(old.functional_state())
    with pytest.raises(ValueError, match=advice):
        opt.load_state_dict(peer.state_dict())
    assert not opt.state

    model.load_state_dict(theirs.state_dict())
    opt = gtx.Optimizer(model, gtx.muon(0.1, **EVERY_MATRIX))
    opt.load_state_dict(old.state_dict())
    step(opt, peer)
    torch.testing.assert_close(params(opt), params(peer), rtol=0, atol=1e-9)


def test_the_state_does_not_pass_for_that_of_bare_tensors():
    model, tx = make(), gtx.muon()
    opt, tree = gtx.Optimizer(model, tx), gtx.params_of(model)
    step(opt)
    with pytest.raises(ValueError, match=r"kept 'head.weight', 'bag.weight'.*matrices="):
        tx.update(tree, opt.functional_state(), tree)
    gtx.muon(matrices="embed.weight").update(tree, opt.functional_state(), tree)


CUTS = [lambda b: gtx.muon(split=b), lambda b: gtx.adam_mini(heads=b)]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("blocks", [3, [2, 2, 2], [6, 6, 6]], ids=str)
def test_a_weight_stored_in_out_is_not_cut(cut, blocks):
    Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D  # Not beside other torches.
    for layer in (Conv1D(18, 6), Conv1D(6, 6), nn.ConvTranspose2d(6, 3, 2)):
        with pytest.raises(ValueError, match=r"'weight' stores its weight as \(in, out\)"):
            gtx.Optimizer(layer, cut({"weight": blocks}))


@pytest.mark.parametrize("cut", CUTS)
def test_a_wide_weight_is_cut_only_if_its_rows_are_known_to_be_outputs(cut):
    layer = nn.Linear(18, 6)
    for start in (
        lambda tx: tx.init(gtx.params_of(layer)),
        lambda tx: gtx.Optimizer(layer.named_parameters(), tx),
    ):
        with pytest.raises(ValueError, match=r"may be stored as \(in, out\).*\[2\] \* 3"):
            start(cut({"weight": 3}))
        start(cut({"weight": [2] * 3}))
    gtx.Optimizer(layer, cut({"weight": 3}))


def test_wide_experts_are_not_cut():
    with pytest.raises(ValueError, match=r"may be stored as \(in, out\)"):
        gtx.muon(stacked="up", split={"up": 2}).init({"up": torch.ones(3, 4, 16)})
