"""The unit-wise stages against Optax."""

import jax.numpy as jnp
import optax
import pytest
import torch

import gradtx as gtx
from tests.peers import RANKS, matches_optax
from tests.ways import Pure, close, tensors, unfused_ways


def in_optax_layout(tx):
    """Hands a stateless transform each weight as (everything else, out)."""

    def update(grads, params):
        there = [
            {k: a.reshape(len(a), -1).T if a.ndim > 1 else a for k, a in tree.items()}
            for tree in (grads, params)
        ]
        updates = tx.update(there[0], tx.init(there[1]), there[1])[0]
        return {k: jnp.reshape(u.T, grads[k].shape) for k, u in updates.items()}

    return optax.stateless(update)


def same_descent(way, ours, theirs, shapes):
    theirs = optax.chain(theirs, optax.sgd(0.1))
    matches_optax(way, gtx.chain(ours, gtx.sgd(0.1)), theirs, shapes)


@unfused_ways
@pytest.mark.parametrize("args", [(0.1,), (1.1,), (0.5, 2.0)])
@pytest.mark.cases(4)
def test_the_clip_is_optax_on_torch_layout(way, args):
    theirs = in_optax_layout(optax.adaptive_grad_clip(*args))
    same_descent(way, gtx.adaptive_grad_clip(*args), theirs, {**RANKS, "column": (4, 1)})


@pytest.mark.parametrize("axis", [0, -1, (0, 1)])
def test_a_given_axis_means_what_it_does_in_optax(axis):
    shapes = {k: shape for k, shape in RANKS.items() if len(shape) > 1}
    ours, theirs = (lib.adaptive_grad_clip(0.5, axis=axis) for lib in (gtx, optax))
    same_descent(Pure, ours, theirs, shapes)


def test_each_row_is_a_unit():
    run = Pure(gtx.chain(gtx.adaptive_grad_clip(0.1), gtx.sgd(1.0)), tensors(w=[[3, 4], [6, 8]]))
    close(run.step(tensors(w=[[0, 2], [0.5, 0]])), {"w": [[3, 3.5], [5.5, 8]]})


def test_a_bad_axis_is_named():
    with pytest.raises(TypeError, match="axis must be"):
        gtx.adaptive_grad_clip(0.1, axis=0.5)
    for axis, shape in [(1, (3,)), (0, ()), ((1, -1), (2, 2))]:
        with pytest.raises(ValueError, match=r"axis=.*'w'"):
            gtx.adaptive_grad_clip(0.1, axis=axis).init({"w": torch.ones(shape)})


@unfused_ways
def test_centralize_is_optax(way):
    same_descent(way, gtx.centralize(), optax.centralize(), RANKS)
