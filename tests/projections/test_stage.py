"""`project_params` in a chain."""

import pickle

import optax
import pytest
import torch

import gradtx as gtx
from tests.peers import all_match_optax
from tests.ways import UNFUSED, close, every_way, gradients, random_tree, tensors, unfused_ways


def projected(*args, **kwargs):
    return gtx.chain(gtx.sgd(1.0), gtx.project_params(*args, **kwargs))


def test_matches_projected_descent_in_optax():
    def project(updates, params):
        target = optax.projections.projection_l2_ball(optax.apply_updates(params, updates), 0.5)
        return optax.tree.sub(target, params)

    ours = gtx.chain(gtx.adam(0.1), gtx.project_params(gtx.projection_l2_ball, 0.5))
    all_match_optax(UNFUSED, ours, optax.chain(optax.adam(0.1), optax.stateless(project)))


@every_way
def test_leaves_with_no_gradient_count_and_move(way):
    run = way(projected(gtx.projection_l2_ball), tensors(a=[3.0], b=[0.0]))
    close(dict(run.step(tensors(a=None, b=[-4.0]))), tensors(a=[0.6], b=[0.8]))


@unfused_ways
def test_the_tree_stays_on_the_simplex(way):
    run = way(projected(gtx.projection_simplex), random_tree())
    for grads in gradients(8):
        flat = torch.cat([p.flatten() for p in run.step(grads).values()])
        close(flat.sum(), 1.0)
        assert flat.min() >= 0


@unfused_ways
def test_rounding_does_not_leave_a_box(way):
    params, grads = (random_tree({"w": (999,)}, torch.float32, seed, 50.0) for seed in (0, 1))
    w = way(projected(gtx.projection_box, -0.1, 0.3), params).step(grads)["w"]
    assert (w >= -0.1).all() and (w <= 0.3).all()


@unfused_ways
def test_a_nested_argument_may_cover_more_than_the_mask(way):
    upper = {"net": {"w": torch.tensor([1.0, 2.0]), "b": 0.0}}
    params = tensors(**{"net.w": [5.0, 5.0], "net.b": 5.0})
    run = way(projected(gtx.projection_box, None, upper, mask="*.w"), params)
    upper["net"]["w"] = 0.0
    new = run.step({k: torch.ones_like(p) for k, p in params.items()})
    close(dict(new), tensors(**{"net.w": [1.0, 2.0], "net.b": 4.0}))


@unfused_ways
def test_a_schedule_counts_only_the_steps_a_gate_lets_through(way):
    tx = projected(gtx.projection_linf_ball, scale=gtx.linear_schedule(4.0, 0.0, 4))
    run = way(gtx.accumulate(tx, 2), tensors(w=9.0))
    assert [run.step(tensors(w=0.0))["w"].item() for _ in range(4)] == [9, 4, 4, 3]


def test_prints_pickles_and_compares_with_tree_arguments():
    stage = gtx.project_params(gtx.projection_halfspace, [torch.ones(2)], b=1.0, mask="0")
    assert pickle.loads(pickle.dumps(stage)) == stage
    assert repr(stage).startswith(
        f"project_params(projection_halfspace, ({torch.ones(2)!r},), b=1.0"
    )


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"projection_box.*upper"):
        gtx.project_params(gtx.projection_box, 0.0)
    w, stage = torch.ones(1), gtx.project_params(gtx.projection_simplex)
    with pytest.raises(ValueError, match="comes after"):
        gtx.chain(stage, gtx.sgd(0.1)).init(w)
    tx = projected(lambda tree: {})
    with pytest.raises(ValueError, match="must return"):
        tx.update(w, tx.init(w), w)
