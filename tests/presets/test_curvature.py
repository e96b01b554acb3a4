"""L-BFGS, the line searches and Sophia, against Optax and their defining properties."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import gradtx as gtx
from tests.peers import RANKS, to_jax, to_torch
from tests.ways import (
    F64,
    UNFUSED,
    Adapter,
    Pure,
    case,
    close,
    identical,
    random_tree,
    tensors,
    unfused_ways,
)


def valley(params, xp=torch):
    """Not quadratic, coupled, and too ill-conditioned to be solved in 50 steps."""
    v = xp.concatenate([params[path].reshape(-1) for path in RANKS])
    weights = (xp.arange(1, len(v) + 1, dtype=v.dtype) / len(v)) ** 2
    return (weights * (4 * v**2 + v**4 / 200)).sum() + ((v[1:] - v[:-1]) ** 2).sum() / 100


def separable(params, xp=torch):
    """Its Hessian is diagonal, so that Hutchinson's estimate is exact."""
    return sum((p**2 + p**4 / 4 + xp.sin(p)).sum() for p in params.values())


def descend(run, loss, steps, **inputs):
    for _ in range(steps):
        run.step(torch.func.grad(loss)(gtx.detach(dict(run.params))), **inputs)
    return dict(run.params)


def with_closure(tx, params, loss, steps):
    run = Adapter(tx, params)

    def closure():
        run.opt.zero_grad()
        value = loss(run.params)
        value.backward()
        return value

    for _ in range(steps):
        run.opt.step(closure)
    return run.params


def optax_result(tx, loss, inputs, steps=50):
    """`inputs(fn, value, grad)` gives the keywords of Optax's update."""

    def fn(params):
        return loss(params, jnp)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(fn)(params)
        updates, state = tx.update(grad, state, params, **inputs(fn, value, grad))
        return optax.apply_updates(params, updates), state

    params = to_jax(random_tree(RANKS))
    state = tx.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return to_torch(params)


def zoom(steps=20, lr=1.0, **options):
    return lambda m: m.chain(m.sgd(lr), m.scale_by_zoom_linesearch(steps, **options))


def backtracking(steps=20, **options):
    return lambda m: m.chain(m.sgd(1.0), m.scale_by_backtracking_linesearch(steps, **options))


SEARCHES = {
    "lbfgs": lambda m: m.lbfgs(),
    "lbfgs-options": lambda m: m.lbfgs(0.5, 3, False),
    "lbfgs-backtracking": lambda m: m.lbfgs(linesearch=m.scale_by_backtracking_linesearch(15)),
    "zoom": zoom(),
    "zoom-grows": zoom(lr=0.01, increase_factor=3.0, curv_rtol=0.1, initial_guess_strategy="one"),
    "zoom-capped": zoom(lr=0.01, max_learning_rate=5.0, approx_dec_rtol=None),
    "zoom-tight": zoom(lr=30.0, curv_rtol=1e-3, slope_rtol=0.3, tol=1e-6, approx_dec_rtol=0.1),
    "zoom-gives-up": zoom(2, curv_rtol=1e-9),
    "zoom-coarse": zoom(curv_rtol=1e-9, stepsize_precision=0.5),
    "backtracking": backtracking(),
    "backtracking-options": backtracking(
        3,
        slope_rtol=0.4,
        decrease_factor=0.5,
        increase_factor=2.5,
        max_learning_rate=0.7,
        atol=1e-3,
        rtol=1e-3,
    ),
}
USUAL = ("lbfgs", "backtracking-options")


@pytest.mark.parametrize(
    "make", [case(make, id=name, usual=name in USUAL) for name, make in SEARCHES.items()]
)
def test_line_searches_match_optax(make):
    expected = optax_result(
        make(optax), valley, lambda fn, value, grad: {"value_fn": fn, "value": value, "grad": grad}
    )
    assert valley(expected) > 1e-9
    for way in UNFUSED.values():
        close(
            descend(way(make(gtx), random_tree(RANKS)), valley, 50, value_fn=valley), expected, 1e-9
        )
    close(with_closure(make(gtx), random_tree(RANKS), valley, 50), expected, 1e-9)


@pytest.mark.parametrize("decay", [0.0, 0.01])
@pytest.mark.cases(1)
def test_lbfgs_without_a_line_search_matches_optax(decay):
    theirs = optax.chain(optax.add_decayed_weights(decay), optax.lbfgs(0.5, linesearch=None))
    run = Pure(gtx.lbfgs(0.5, linesearch=None, weight_decay=decay), random_tree(RANKS))
    close(descend(run, valley, 50), optax_result(theirs, valley, lambda *_: {}), 1e-9)


def test_lbfgs_solves_rosenbrock_and_stays_there():
    def rosenbrock(p):
        return (1 - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2

    for dtype in (torch.float32, F64):
        found = with_closure(gtx.lbfgs(), tensors(dtype, x=-1.2, y=1.0), rosenbrock, 100)
        close(found, {"x": 1.0, "y": 1.0}, 1e-4)


def test_complex_leaves_are_pairs_of_reals():
    def real_loss(p):
        return separable(p) + p["w"].sum() ** 2

    def loss(p):
        return real_loss({"w": torch.view_as_real(p["w"])})

    start = random_tree({"w": (4, 2)})
    for tx in (gtx.lbfgs(), gtx.sophia(0.1, gamma=9.0, update_interval=2), gtx.sam(gtx.sgd(0.01))):
        found = descend(Pure(tx, {"w": torch.view_as_complex(start["w"])}), loss, 5, value_fn=loss)
        expected = descend(Pure(tx, start), real_loss, 5, value_fn=real_loss)
        close(torch.view_as_real(found["w"]), expected["w"])


def test_a_leaf_that_misses_a_step_forgets_its_history():
    run = Pure(gtx.lbfgs(0.1, 3, linesearch=None), tensors(a=1.0, b=2.0))
    descend(run, separable, 3)
    before = run.params["b"]
    identical(run.step(tensors(a=0.5, b=None))["b"], before)
    descend(run, separable, 1)
    history = run.state["scale_by_lbfgs"]["s"]
    assert history["a"].all() and not history["b"].any()


@pytest.mark.parametrize("make", [zoom(3), backtracking(3)])
def test_a_search_that_finds_no_finite_loss_stays_put_and_recovers(make):
    run = Pure(make(gtx), tensors(w=1.0))
    run.step(tensors(w=1.0), loss=0.5, value_fn=lambda p: p["w"] * math.nan)
    close(run.params, {"w": 1.0})
    close(run.step(tensors(w=1.0), value_fn=lambda p: p["w"] ** 2 / 2), {"w": 0.0})


def test_a_given_loss_saves_an_evaluation():
    seen = []

    def loss(p):
        seen.append(p["w"].item())
        return p["w"] ** 2 / 2

    Pure(backtracking()(gtx), tensors(w=1.0)).step(tensors(w=1.0), loss=0.5, value_fn=loss)
    assert seen == [0.0]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="cannot combine weight_decay"):
        gtx.lbfgs(weight_decay=0.1)
    with pytest.raises(ValueError, match="after the learning rate"):
        gtx.chain(gtx.scale_by_zoom_linesearch(5), gtx.sgd(0.1)).init(tensors(w=1.0))
    for tx in (gtx.lbfgs(), gtx.sophia(0.1)):
        with pytest.raises(TypeError, match="value_fn"):
            Pure(tx, tensors(w=1.0)).step(tensors(w=1.0))
    with pytest.raises(TypeError, match="hessian_diagonal_fn must return"):
        Pure(gtx.sophia(0.1, hessian_diagonal_fn=lambda g, p: {}), tensors(w=1.0)).step(
            tensors(w=1.0)
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"betas": (0.8, 0.5), "gamma": 2.0, "update_interval": 3, "weight_decay": 0.1},
        case({"eps": 3.0, "gamma": 20.0, "clip_threshold": None}, id="unclipped", usual=False),
        case({"gamma": 50.0, "clip_threshold": 0.3, "update_interval": 1}, id="often", usual=False),
    ],
)
@pytest.mark.cases(1)
def test_sophia_matches_optax(options):
    theirs = {k: v for k, v in options.items() if k != "betas"}
    theirs |= dict(zip(("b1", "b2"), options.get("betas", ())))
    expected = optax_result(
        optax.contrib.sophia(0.02, **theirs), separable, lambda fn, *_: {"obj_fn": fn}
    )
    tx = gtx.sophia(0.02, **options)
    for way in UNFUSED.values():
        found = descend(way(tx, random_tree(RANKS)), separable, 50, value_fn=separable)
        close(found, expected, 1e-9)


def test_sophia_gets_curvature_from_a_closure():
    def exact(grads, params):
        return {path: 2 + 3 * p**2 - p.sin() for path, p in params.items()}

    options = {"betas": (0.9, 0.5), "gamma": 2.0, "update_interval": 2}
    given = Pure(gtx.sophia(0.02, hessian_diagonal_fn=exact, **options), random_tree(RANKS))
    found = with_closure(gtx.sophia(0.02, **options), random_tree(RANKS), separable, 20)
    close(found, descend(given, separable, 20), 1e-8)  # By differences of gradients.


def test_hutchinson_is_unbiased_and_follows_the_seed():
    matrix = torch.tensor([[3.0, 1.0, -1.0], [1.0, 2.0, 1.0], [-1.0, 1.0, 4.0]], dtype=F64)

    def loss(p):
        v = torch.cat([p["a"], p["b"]])
        return v @ matrix @ v / 2

    def estimates(seed, steps):
        tx = gtx.sophia(0.0, (0.9, 0.0), update_interval=1, seed=seed)
        run, found = Pure(tx, tensors(a=[1.0, 2.0], b=[3.0])), []
        for _ in range(steps):
            descend(run, loss, 1, value_fn=loss)
            found.append(torch.cat(list(run.state["scale_by_sophia"]["h"].values())))
        return torch.stack(found)

    first = estimates(0, 200)
    # Each estimate has a standard deviation of sqrt(2), so this is four standard errors.
    assert (first.mean(0) - matrix.diagonal()).abs().max() < 0.4
    assert not torch.equal(estimates(1, 20), first[:20])


@unfused_ways
@pytest.mark.parametrize("gate", [gtx.chain, gtx.skip_nonfinite])
def test_sophia_evaluates_the_loss_only_when_due(way, gate):
    run, due = way(gate(gtx.sophia(0.1, update_interval=3)), tensors(w=1.0)), []
    for step in range(7):
        run.step(tensors(w=1.0), value_fn=lambda p, step=step: due.append(step) or p["w"] ** 2)
    assert due == [0, 3, 6]
