"""The projections against the real Optax, and where Optax has no answer, against arithmetic."""

import inspect
import math

import optax
import optree
import pytest
import torch

import gradtx as gtx
from tests.peers import RANKS, to_jax, to_torch
from tests.ways import F64, close, placed, random_tree, tensors

A = random_tree(RANKS, seed=1)
LOWER, UPPER = {k: -a.abs() for k, a in A.items()}, {k: a * a for k, a in A.items()}
SCALED = ["simplex", "l1_sphere", "l1_ball", "l2_sphere", "l2_ball", "linf_ball"]
CASES = [
    ("non_negative", ()),
    ("box", (LOWER, UPPER)),
    ("vector", (A,)),
    *[(name, args) for name in SCALED for args in ((), (7.0,), (500.0,))],
    *[(name, (A, b)) for name in ("hyperplane", "halfspace") for b in (-90.0, 90.0)],
]
every_case = pytest.mark.parametrize(("name", "args"), [*CASES, ("hypercube", (UPPER,))])


def ours(name):
    return getattr(gtx, f"projection_{name}")


def here(args):
    """The trees above are made on import, on the CPU."""
    return [optree.tree_map(placed, a) if isinstance(a, dict) else a for a in args]


def test_has_optaxs_names_arguments_and_defaults():
    for name in [name for name in dir(optax.projections) if name.startswith("projection_")]:
        mine, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(lib, name)).parameters.values()]
            for lib in (gtx, optax.projections)
        )
        assert mine == theirs


@pytest.mark.parametrize(("name", "args"), CASES)
def test_matches_optax(name, args):
    x, theirs = random_tree(RANKS), getattr(optax.projections, f"projection_{name}")
    expected = theirs(to_jax(x), *(to_jax(a) if isinstance(a, dict) else a for a in args))
    close(ours(name)(x, *here(args)), to_torch(expected), 1e-12)


def test_hypercube_matches_optax():
    x = random_tree(RANKS)
    for scale in (1, 0.3):
        expected = {
            k: optax.projections.projection_hypercube(v, scale) for k, v in to_jax(x).items()
        }
        close(gtx.projection_hypercube(x, scale), to_torch(expected))


@every_case
def test_derivatives_and_vmap(name, args):
    args = [a if isinstance(a, dict) else torch.tensor(a, dtype=F64) for a in here(args)]
    leaves, spec = optree.tree_flatten([random_tree(RANKS), *args])

    def flat(*leaves):
        return torch.cat([t.flatten() for t in ours(name)(*spec.unflatten(leaves)).values()])

    members = [leaves, [0.7 * t for t in leaves]]
    batched = torch.func.vmap(flat)(*map(torch.stack, zip(*members)))
    close(batched, torch.stack([flat(*member) for member in members]))
    point = [t.clone().requires_grad_() for t in leaves]
    assert torch.autograd.gradcheck(flat, point, check_forward_ad=True, fast_mode=True)
    zeros = [torch.zeros_like(t) for t in leaves[: len(RANKS)]] + leaves[len(RANKS) :]
    assert torch.func.grad(lambda *t: flat(*t).sum())(*zeros).isfinite().all()


@every_case
def test_each_leaf_keeps_its_dtype(name, args):
    dtypes = [torch.float32, torch.float16, torch.bfloat16, F64, torch.float16]
    x = {k: t.to(dtype) for (k, t), dtype in zip(random_tree(RANKS, scale=99.0).items(), dtypes)}
    args = here(args)
    exact = ours(name)({k: t.double() for k, t in x.items()}, *args)
    torch.testing.assert_close(ours(name)(x, *args), {k: exact[k].to(x[k].dtype) for k in x})


@pytest.mark.parametrize("name", SCALED)
def test_none_empty_leaves_nan_and_a_scale_of_zero(name):
    out = ours(name)({"a": [None, torch.ones(0, 2)], "b": torch.tensor([1.0, -2.0])}, 0.0)
    assert out["a"][0] is None and out["a"][1].shape == (0, 2) and not out["b"].any()
    assert ours(name)({}) == {} and ours(name)(torch.ones(0)).shape == (0,)
    assert ours(name)(torch.tensor([1.0, math.nan]))[1].isnan()


def test_trees_pair_by_path():
    x = {"a": [torch.tensor(5.0)], "b": torch.tensor([-5.0, 5.0])}
    out = gtx.projection_box(x, None, {"b": torch.tensor([0.0, 1.0]), "a.0": 2})
    assert out["a"] == [2] and out["b"].tolist() == [-5, 1]


def test_degenerate_points():
    zeros, ones = torch.zeros(4), torch.ones(4)
    close(gtx.projection_l2_sphere(zeros), [0.5] * 4)
    close(gtx.projection_l1_sphere(zeros), [0.25] * 4)
    close(gtx.projection_simplex(ones * 1e30), [0.25] * 4)
    close(gtx.projection_l2_ball(ones * 1e30), [0.5] * 4, 1e-6)
    close(gtx.projection_vector(ones, zeros), zeros)
    close(gtx.projection_halfspace(ones, zeros, 1.0), ones)
    assert gtx.projection_hyperplane(ones, zeros, 1.0).isnan().all()
    close(gtx.projection_l2_ball(torch.tensor([3 + 4j])), [0.6 + 0.8j], 1e-6)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("simplex", (torch.ones(2), -1.0), "scale must be in"),
        ("simplex", (torch.ones(2, dtype=torch.int64),), "cannot.*int64"),
        ("l1_ball", (torch.tensor([1j]),), "cannot.*complex"),
        ("box", (torch.ones(2), 1.0, 0.0), "empty"),
        ("box", (torch.ones(2), torch.ones(3, 2), 5.0), "does not broadcast"),
        ("box", (tensors(w=1.0), {"v": 0.0}, 1.0), "lacks 'w' and has 'v'"),
        ("vector", (tensors(w=[1.0]), tensors(w=1.0)), "'w' must be a tensor of shape"),
    ],
)
def test_bad_arguments_are_named(name, args, message):
    with pytest.raises(ValueError, match=message):
        ours(name)(*args)
