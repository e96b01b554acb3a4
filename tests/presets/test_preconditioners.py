"""SM3 and GaLore against Optax; Shampoo and SOAP against their papers' formulas."""

import functools
import types
from unittest import mock

import jax.numpy as jnp
import optax
import pytest
import torch

import gradtx as gtx
from tests.peers import RANKS, all_match_optax, matches_optax
from tests.ways import (
    F64,
    UNFUSED,
    Pure,
    Together,
    close,
    gradients,
    over_sets,
    random_tree,
    unfused_ways,
)

# Optax's SM3 fails on a scalar.
NO_SCALAR = {path: shape for path, shape in RANKS.items() if shape}


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}, {"eps": 0.1}], ids=str)
@pytest.mark.cases(1)
def test_sm3_is_optax(options):
    all_match_optax(UNFUSED, gtx.sm3(0.1, **options), optax.sm3(0.1, **options), NO_SCALAR)


def test_sm3_with_a_moving_average_is_optax():
    ours = gtx.chain(gtx.scale_by_sm3(beta2=0.9), gtx.sgd(0.01))
    theirs = optax.chain(optax.scale_by_sm3(b2=0.9), optax.sgd(0.01))
    matches_optax(Pure, ours, theirs, NO_SCALAR)


def test_sm3_on_a_scalar_is_adagrad():
    run, total, expected = Pure(gtx.sm3(0.1, 0.0, 0.0), {"s": torch.zeros((), dtype=F64)}), 0, 0
    for grads in gradients(5, {"s": ()}, gaps=False):
        total += grads["s"] ** 2
        expected -= 0.1 * grads["s"] / total.sqrt()
        close(run.step(grads)["s"], expected)


@pytest.mark.parametrize(
    ("options", "betas", "eps"),
    [
        ({}, (0.9, 0.999), 1e-8),
        ({"rank": 2, "scale": 0.25, "weight_decay": 0.1}, (0.5, 0.9), 1e-3),
        # Momentum that outlives a basis depends on the signs of the singular vectors.
        ({"rank": 2, "update_proj_gap": 7}, (0.0, 0.999), 1e-8),
    ],
    ids=str,
)
@pytest.mark.cases(1)
def test_galore_is_optax_with_its_svd_in_float64(options, betas, eps, monkeypatch):
    wide = types.SimpleNamespace(**{**vars(jnp), "float32": jnp.float64})
    monkeypatch.setattr("optax.contrib._galore.jnp", wide)
    theirs = optax.contrib.galore(0.01, base_optimizer=optax.scale_by_adam(*betas, eps), **options)
    ours = gtx.galore(0.01, betas=betas, eps=eps, **options)
    all_match_optax(UNFUSED, ours, theirs, {**RANKS, "tall": (6, 3), "square": (4, 4)})


def test_galore_keeps_its_momentum_when_singular_vectors_flip():
    g = random_tree({"w": (5, 3)})
    often, once = (Pure(gtx.galore(0.1, 2, gap), g) for gap in (1, 100))
    svd = torch.linalg.svd
    for sign in (1, -1, 1, -1):
        flipped = types.SimpleNamespace(U=sign * svd(g["w"], full_matrices=False).U)
        with mock.patch("torch.linalg.svd", return_value=flipped):
            close(often.step(g), once.step(g))


def gram(g, axis):
    others = [k for k in range(g.ndim) if k != axis]
    return torch.tensordot(g, g, (others, others)) if others else g.outer(g)


def kronecker(matrices):
    return functools.reduce(torch.kron, [m.contiguous() for m in matrices])


def plain_shampoo(momentum=0.0, eps=1e-4, precondition_every=1, max_precond_dim=1024):
    g = torch.atleast_1d((yield))
    sums, buffer = [eps * torch.eye(n, dtype=F64) for n in g.shape], 0
    roots = [None] * g.ndim
    for t in range(50):
        for i, n in enumerate(g.shape):
            sums[i] = sums[i] + gram(g, i)
            if n == 1 or n > max_precond_dim:
                roots[i] = (sums[i].diag() ** (-0.5 / g.ndim)).diag()
            elif t % precondition_every == 0:
                u, s, _ = torch.linalg.svd(sums[i])
                roots[i] = u @ (s ** (-0.5 / g.ndim)).diag() @ u.T
        buffer = momentum * buffer + kronecker(roots) @ g.flatten()
        g = torch.atleast_1d((yield buffer))


def plain_soap(betas=(0.95, 0.95), eps=1e-8, precondition_every=10, max_precond_dim=10000):
    (b1, b2), m, v = betas, 0, 0
    g = torch.atleast_1d((yield))
    bases = [torch.eye(n, dtype=F64) for n in g.shape]
    axes = [i for i, n in enumerate(g.shape) if g.ndim > 1 and n <= max_precond_dim]
    sums = {i: (1 - b2) * gram(g, i) for i in axes}
    if axes:
        for i in axes:
            bases[i] = torch.linalg.svd(sums[i]).U
        g = yield torch.zeros_like(g)
    for t in range(1, 51):
        q = kronecker(bases)
        m = b1 * m + (1 - b1) * g.flatten()
        v = b2 * v + (1 - b2) * (q.T @ g.flatten()) ** 2
        update = q @ (q.T @ m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + eps))
        for i in axes:
            sums[i] = b2 * sums[i] + (1 - b2) * gram(g, i)
            if t % precondition_every == 0:
                bases[i] = torch.linalg.qr(sums[i] @ bases[i]).Q
        g = yield update


def matches_formula(ways, preset, formula, options):
    """`formula` is a generator that is sent one leaf's gradients and yields its directions."""
    # Nearly square, so that the first gradient leaves no eigenvector free but for its sign.
    shapes = {**RANKS, "matrix": (4, 5)}
    params = random_tree(shapes)
    together = Together(ways, preset(0.02, weight_decay=0.1, **options), params)
    leaves = {path: formula(**options) for path in shapes}
    for leaf in leaves.values():
        next(leaf)
    for grads in gradients(50, shapes):
        together.step(grads)
        for path, g in grads.items():
            if g is not None:
                direction = leaves[path].send(g).reshape(g.shape)
                params[path] = params[path] - 0.02 * (direction + 0.1 * params[path])
    together.reached(params, 1e-9)


SHARED = [{}, {"eps": 0.1}, {"precondition_every": 3}, {"max_precond_dim": 3}]


@pytest.mark.parametrize("options", [*SHARED, {"momentum": 0.9}], ids=str)
@over_sets(UNFUSED, usual=["adapter"])
def test_shampoo_follows_its_paper(ways, options):
    matches_formula(ways, gtx.shampoo, plain_shampoo, options)


@pytest.mark.parametrize("options", [*SHARED, {"betas": (0.5, 0.99)}], ids=str)
@over_sets(UNFUSED, usual=["adapter"])
def test_soap_follows_its_paper(ways, options):
    matches_formula(ways, gtx.soap, plain_soap, options)


@unfused_ways
@pytest.mark.parametrize(
    ("tx", "calls"),
    [
        (gtx.galore(0.1, update_proj_gap=3), {"svd": 3}),
        (gtx.shampoo(0.1, precondition_every=3), {"eigh": 6}),
        (gtx.soap(0.1, precondition_every=3), {"eigh": 2, "qr": 4}),
    ],
    ids=["galore", "shampoo", "soap"],
)
def test_a_decomposition_runs_only_when_due(way, tx, calls, monkeypatch):
    spies = {name: mock.Mock(wraps=getattr(torch.linalg, name)) for name in calls}
    for name, spy in spies.items():
        monkeypatch.setattr(torch.linalg, name, spy)
    run = way(tx, random_tree({"w": (3, 4)}))
    for grads in gradients(7, {"w": (3, 4)}, gaps=False):
        run.step(grads)
    assert {name: spy.call_count for name, spy in spies.items()} == calls


@pytest.mark.parametrize("preset", [gtx.galore, gtx.shampoo, gtx.soap])
def test_only_a_derivative_through_the_decomposition_is_refused(preset):
    params, steps = random_tree({"w": (3, 3)}), list(gradients(3, {"w": (3, 3)}, gaps=False))

    def final(lr, size):
        run = Pure(preset(lr), params)
        return [run.step({"w": g["w"] * size}) for g in steps][-1]["w"].sum()

    one = torch.ones((), dtype=F64)
    for derivative in (torch.func.grad, torch.func.jacfwd):
        close(derivative(lambda lr: final(lr, 1.0))(one), final(1.0, 1.0) - final(0.0, 1.0))
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            derivative(lambda size: final(1.0, size))(one)
