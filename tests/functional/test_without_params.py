"""`tx.update(grads, state)`, as Optax allows it."""

import contextlib

import pytest
import torch

import gradtx as gtx
from tests.catalogue import every_row
from tests.ways import close, give, gradients, random_tree, tensors, torch_params

both_ways = pytest.mark.parametrize("way", [contextlib.nullcontext, gtx.interpreting])


@both_ways
def test_adam_needs_none(way):
    params = random_tree()
    theirs, tx = torch_params(params), gtx.chain(gtx.clip(1e9), gtx.adam(0.1))
    opt, state = torch.optim.Adam(theirs.values(), 0.1), tx.init(params)
    for grads in gradients(6):
        with way():
            updates, state = tx.update(grads, state)
        params = gtx.apply_updates(params, updates)
        give(theirs, grads)
        opt.step()
    close(params, theirs)


@both_ways
@pytest.mark.parametrize(
    ("tx", "stage"),
    [
        (gtx.adamw(0.1), "add_decayed_weights"),
        (gtx.lamb(0.1, weight_decay=0), "scale_by_trust_ratio"),
        (gtx.stateless(lambda updates, params: {"p": params["p"]}), "stateless"),
    ],
)
def test_the_stage_that_needs_them_is_named(way, tx, stage):
    grads = tensors(p=[1, 2])
    with way(), pytest.raises(TypeError, match=f"{stage} needs the parameters"):
        tx.update(grads, tx.init(grads))


@every_row
def test_every_transform_gives_the_same_or_asks_for_them(row):
    tx, params = row.tx, random_tree(dtype=torch.float32)
    state = tx.init(params)
    for grads in row.gradients(3, dtype=torch.float32):
        expected = tx.update(grads, state, params, **row.inputs)
        try:
            found = tx.update(grads, state, **row.inputs)
        except TypeError as error:
            assert "call update(grads, state, params)" in str(error)
        else:
            torch.testing.assert_close(found, expected, check_device=False)
        state = expected[1]
