"""A tensor of a subclass has no address that a kernel could be given."""

import pytest
import torch

import gradtx as gtx
from tests.catalogue import ROWS
from tests.ways import WAYS, Pure, close, random_tree

pytestmark = pytest.mark.cpu_only
FUSED = pytest.mark.parametrize("way", ["pure-fused", "inplace-fused", "adapter-fused"])


class Tagged(torch.Tensor):
    pass


def tagged(tree):
    return {path: None if t is None else t.as_subclass(Tagged) for path, t in tree.items()}


def plain(tree):
    return {path: t.detach().as_subclass(torch.Tensor) for path, t in tree.items()}


@FUSED
@pytest.mark.parametrize(
    "name", ["adamw", "adafactor", "muon", "soap", "stateless", "dpsgd", "sm3", "project_params"]
)
def test_gradients(way, name):
    row = ROWS[name]
    run, reference = WAYS[way](row.tx, random_tree()), Pure(row.tx, random_tree())
    for grads in row.gradients(2):
        close(plain(run.step(tagged(grads), **row.inputs)), reference.step(grads, **row.inputs))


@FUSED
def test_an_input_and_a_stages_result(way):
    tx = gtx.chain(gtx.add_input("shift"), gtx.stateless(lambda u, p: tagged(u)), gtx.sgd(1.0))
    ones = {"w": torch.ones(2, 2)}
    close(plain(WAYS[way](tx, ones).step(ones, shift=tagged(ones)))["w"], -torch.ones(2, 2))


@FUSED
@pytest.mark.parametrize("tx", [gtx.sgd(1.0), gtx.adagrad(1.0)])
def test_a_sparse_gradient(way, tx):
    dense = torch.tensor([[1.0, 1.0], [0.0, 0.0]])
    grads = {"w": torch.Tensor._make_subclass(Tagged, dense.to_sparse(1))}
    close(plain(WAYS[way](tx, {"w": torch.zeros(2, 2)}).step(grads))["w"], -dense, 1e-6)


@FUSED
def test_a_slot_and_a_count(way):
    run = WAYS[way](gtx.adam(1.0), {"w": torch.zeros(2)})
    run.step({"w": torch.ones(2)})
    if way.startswith("adapter"):
        entry = run.opt.state[run.params["w"]]
        entry.update(tagged({key: entry[key] for key in ("exp_avg", "step")}))
    else:
        run.state["scale_by_adam"] = {k: tagged(v) for k, v in run.state["scale_by_adam"].items()}
    close(plain(run.step({"w": torch.ones(2)}))["w"], [-2, -2], 1e-6)
