"""Pytrees of every kind, and refusals of those that do not match."""

import collections
import re

import optree
import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import InPlace, Pure, cloned, close, identical, tensors

Pair = collections.namedtuple("Pair", "w b")


class Box:
    def __init__(self, w):
        self.w = w


optree.register_pytree_node(
    Box, lambda box: ((box.w,), None, ("w",)), lambda _, leaves: Box(*leaves), namespace="torch"
)


def one():
    return torch.ones(2)


@pytest.mark.parametrize("way", [Pure, InPlace])
@pytest.mark.parametrize(
    ("make", "paths"),
    [
        (one, [""]),
        (lambda: [one(), (one(), None)], ["0", "1.0"]),
        (lambda: {"layer": Pair(one(), one()), 3: one()}, ["layer.w", "layer.b", "3"]),
        (lambda: {"box": Box(one())}, ["box.w"]),
        (dict, []),
    ],
)
def test_any_pytree(way, make, paths):
    tx = gtx.chain(gtx.clip_by_global_norm(10.0), gtx.sgd(0.5, 0.9))
    run = way(tx, make(), copy=False)
    assert list(run.state.get("trace", {}).get("buffer", [])) == paths
    leaves, spec = optree.tree_flatten(run.step(make()), namespace="torch")
    assert spec == optree.tree_structure(make(), namespace="torch")
    assert [leaf.tolist() for leaf in leaves] == [[0.5, 0.5]] * len(paths)


def test_a_named_tuple_pairs_with_a_dict():
    params, tx = Pair(one(), one()), gtx.sgd(1.0)
    updates, _ = tx.update({"b": None, "w": one()}, tx.init(params), params)
    assert updates.w.tolist() == [-1, -1] and updates.b is None


def good():
    return {"a": torch.ones(2), "z": torch.ones(3), "n": torch.tensor([1])}


@pytest.mark.parametrize("way", [Pure, InPlace])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.pop("z"), "lack 'z'"),
        (lambda g: g.update(y=one()), "have 'y'"),
        (lambda g: g.update(z=torch.ones(1)), "'z' has shape (1,)"),
        (lambda g: g.update(z=torch.ones(3).double()), "'z' is torch.float64"),
        (lambda g: g.update(z=torch.ones(3, device="meta")), "'z' is a Tensor on meta"),
        (lambda g: g.update(z=1.0), "grads at 'z' is a float"),
        (lambda g: g.update(n=torch.tensor([1])), "'n' is torch.int64"),
    ],
)
def test_bad_gradients_change_nothing(way, change, message):
    run, grads = way(gtx.adam(0.1), good()), {**good(), "n": None}
    run.step(grads)
    before = cloned((run.params, run.state))
    change(grads)
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        run.step(grads)
    identical((run.params, run.state), before)
    close(run.step({**good(), "n": None})["a"], [0.8, 0.8], 1e-6)


@pytest.mark.parametrize("way", [Pure, InPlace])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: gtx.sgd(0.1, 0.9).init(tensors(a=[1])), "['scale_by_adam'] (for"),
        (lambda: gtx.adam(amsgrad=True).init(tensors(a=[1])), "['v_max'] is not expected"),
        (lambda: gtx.adam().init(tensors(b=[1])), "['m']['a'] is missing"),
        (lambda: gtx.adam().init(tensors(a=[1, 1])), "['m']['a'] is torch.float64 of shape (2,)"),
        (lambda: gtx.adam().init(tensors(torch.float32, a=[1])), "['m']['a'] is torch.float32"),
    ],
)
def test_state_from_another_chain_or_model(way, other, message):
    run = way(gtx.adam(), tensors(a=[1]))
    run.step(tensors(a=[None][0]))
    run.state = other()
    with pytest.raises(ValueError, match=re.escape(message)):
        run.step(tensors(a=[1]))
    identical((run.params, run.state), (tensors(a=[1]), other()))


def test_init_refuses_repeats_modules_and_clashing_paths():
    w = one()
    with pytest.raises(ValueError, match="'a' and 'b' are one tensor"):
        gtx.adam().init({"a": w, "b": w})
    with pytest.raises(TypeError, match="params_of"):
        gtx.adam().init(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"the path 'a\.b'"):
        gtx.adam().init({"a.b": one(), "a": {"b": one()}})


def test_params_of_leaves_out_frozen_and_repeated_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight, model[0].bias.requires_grad = model[0].weight, False
    params = gtx.params_of(model)
    assert list(params) == ["0.weight", "1.bias"]
    assert not any(p.requires_grad for p in params.values())


def test_apply_updates_does_not_broadcast():
    with pytest.raises(ValueError, match="the update of 'w'"):
        gtx.apply_updates({"w": one()}, {"w": torch.ones(1)})
