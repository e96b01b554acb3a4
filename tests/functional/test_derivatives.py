"""Derivatives and vmap of an update on the kernels, against torch's own."""

import pytest
import torch
from torch.func import grad, jacrev, jvp, vmap

import gradtx as gtx
from gradtx.backends.differentiable import compiled
from gradtx.step import direct
from tests.backends.test_operations import OPERATIONS
from tests.catalogue import every_row, sampled_rows
from tests.functional.test_every_transform import as_function, train
from tests.functional.test_shortcuts import counting
from tests.run.test_axes import REDUCING, SHAPES, in_order, rule_of
from tests.ways import F64, close, random_tree

pytestmark = pytest.mark.cpu_only
POINTS = [0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.5]
BODIES = {
    **{name: body for name, body in OPERATIONS.items() if name != "narrow"},
    "safe roots": lambda a, b: gtx.safe_sqrt(a.abs()) + gtx.kit.safe_pow(a.abs(), b.abs() + 0.5),
    "two bounds": lambda a, b: a.clamp(b, 1.5 - b),
    "detach": lambda a, b: a * b.detach() + b,
}


@pytest.fixture
def kernels(monkeypatch):
    return counting(monkeypatch, compiled._Compiled, "__call__")


def update_by(rule):
    return lambda g, p: rule.update(g, rule.init(p), p)[0]


def derivatives(function, point):
    """The first and the second."""
    point = [tensor.clone().requires_grad_() for tensor in point]
    weights = torch.linspace(1, 2, point[0].numel(), dtype=F64).view(point[0].shape)
    first = torch.autograd.grad(function(*point), point, weights, create_graph=True)
    total = sum([(d * (p + 1)).sum() for d, p in zip(first, point)])
    return first, torch.autograd.grad(total, point)


@pytest.mark.parametrize("name", BODIES)
def test_each_operation_has_torchs_derivatives(name):
    def body(a, b):
        return BODIES[name](a, b).to(F64) + a * b

    point = torch.cartesian_prod(*[torch.tensor(POINTS, dtype=F64)] * 2).T.contiguous()
    actual, expected = derivatives(update_by(rule_of(body)), point), derivatives(body, point)
    torch.testing.assert_close(actual[0], expected[0], equal_nan=True)
    for own, theirs in zip(actual[1], expected[1]):  # Which of inf and NaN it is may differ.
        close(own[theirs.isfinite()], theirs[theirs.isfinite()])


@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("leaf", ["wide", "cube"])
def test_so_have_reductions(name, leaf):
    def body(g, p):
        return REDUCING[name](g, p) * p

    point = torch.randn(2, *SHAPES[leaf], dtype=F64)
    ours = update_by(rule_of(body))
    torch.testing.assert_close(derivatives(ours, point), derivatives(body, point))
    members = torch.randn(3, *SHAPES[leaf], dtype=F64)
    close(vmap(ours, (0, None))(members, point[1]), vmap(body, (0, None))(members, point[1]))


@sampled_rows
def test_nested_transforms_follow_the_direct_way(row):
    if {"grad", "vmap"}.intersection(row.refuses):
        return  # test_every_transform.py has their refusals.
    final, point = as_function(row)
    points = torch.stack([point, point * 0.9])

    def slope(vector):
        return grad(lambda v: final(v).square().sum())(vector)

    def results():
        second = grad(lambda v: slope(v) @ point)(point)
        return vmap(slope)(points), second, jvp(final, (point,), (points[1],))

    with gtx.interpreting():
        expected = results()
    torch.testing.assert_close(results(), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_through_a_norm_that_is_summed_in_a_wider_dtype(dtype):
    clipped = update_by(gtx.clip_by_global_norm(1.0, eps=0.0))

    def first(g):
        return clipped(g, g)[0].float()

    members = torch.tensor([[3, 4], [0, 2]], dtype=dtype)
    expected, tol = [[16 / 125, -12 / 125], [0.5, 0]], torch.finfo(dtype).eps
    close(grad(first)(members[0]), expected[0], tol)
    close(vmap(grad(first))(members), expected, tol)
    close(grad(lambda g: vmap(first)(g).sum())(members), expected, tol)


@every_row
def test_float32_derivatives_on_leaves_with_long_sums_follow_the_direct_way(row):
    if {"grad", "vmap"}.intersection(row.refuses):
        return
    shapes = {"visual.w": (70, 3), "visual.bias": (70,), "fusion_model.w": ()}
    params, data = (random_tree(shapes, torch.float32, seed) for seed in (0, 1))

    def loss(h, params):
        reached = train(row, h, params, data, steps=2)[0]
        return sum([(p * data[path]).sum() for path, p in reached.items()])

    def slopes():
        total = grad(lambda *args: vmap(loss, (0, None))(*args).sum(), (0, 1))
        by_h, by_params = total(torch.tensor([0.1, 0.2]), params)
        return by_h, torch.cat([slope.flatten() for slope in by_params.values()])

    with gtx.interpreting():
        expected = slopes()
    for own, direct_way in zip(slopes(), expected):
        assert (own - direct_way).norm() <= 1e-3 * (direct_way.norm() + 1)


def test_a_users_rule_and_its_hyperparameter_are_on_the_kernels(kernels, monkeypatch):
    class Soft(gtx.Rule):
        width: gtx.Hyper = gtx.hyper(1.0)

        def apply(self, g, x):
            return (g / x.width).tanh(), {}

    direct_updates, g = counting(monkeypatch, direct, "update"), torch.randn(5, dtype=F64)
    width = torch.tensor(2.0, dtype=F64, requires_grad=True)
    [found] = torch.autograd.grad(update_by(Soft(width))(g, g).sum(), width)
    close(found, (-g / 4 / (g / 2).cosh() ** 2).sum())
    assert len(kernels) == 2 and not direct_updates


def test_members_share_one_call_and_what_does_not_differ(kernels):
    params = random_tree()
    state = gtx.adam().init(params)
    rates = torch.tensor([1.0, 2, 3], dtype=F64)
    updates, _ = vmap(lambda lr: gtx.adam(lr).update(params, state, params))(rates)
    close(
        updates, {k: -torch.stack([lr * p.sign() for lr in rates]) for k, p in params.items()}, 1e-5
    )
    assert len(kernels) == 2  # One for the moments, and one for the updates.

    def moments(lr):
        return gtx.adam(lr).update(params, state, params)[1]["scale_by_adam"]["m"]

    close(vmap(moments, out_dims=None)(rates), {k: 0.1 * p for k, p in params.items()})


@pytest.mark.parametrize("size", [0, 1, 70_000])
def test_transforms_in_any_order_on_any_strides(size):
    tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adam(0.1, eps=0.1))
    members = in_order(torch.randn(size, 2, 3, dtype=F64), (1, 2, 0))

    def loss(g, scale):
        return (update_by(tx)(g * scale, g) * g).sum()

    def results():
        twice = vmap(vmap(loss, (1, None)), (2, 0))
        return grad(lambda *args: twice(*args).sum(), (0, 1))(members, torch.ones(3, dtype=F64))

    with gtx.interpreting():
        expected = results()
    torch.testing.assert_close(results(), expected)


def test_adam_keeps_only_its_inputs_for_backward():
    tx, p = gtx.adam(0.1), torch.randn(1000, requires_grad=True)
    state, saved = tx.update(p * 2, tx.init(p), p)[1], []
    g = p * 3
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        tx.update(g, state, p)
    assert sum([tensor.numel() == 1000 for tensor in saved]) == 3


def test_what_has_no_derivative_needs_none():
    lr, p = torch.tensor(0.1, requires_grad=True), torch.ones(3)
    update, state = gtx.adam(lr).update(p, gtx.adam(lr).init(p), p)
    assert update.requires_grad and not state["scale_by_adam"]["m"][""].requires_grad


@pytest.mark.parametrize("change", ["written", "freed"])
def test_a_saved_input_that_has_changed_is_refused(change):
    tx, p = gtx.adam(0.1), torch.randn(100, requires_grad=True)
    g = p * 2
    update = tx.update(g, tx.init(p), p)[0]
    g.detach().zero_() if change == "written" else g.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"modified by an inplace|has been freed"):
        update.sum().backward()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copies):
        return x * 1 if copies else x

    @staticmethod
    def backward(ctx, d):
        return -d, None


def without_grad(g, p):
    with torch.no_grad():
        fixed = g * g
    return g * fixed


@pytest.mark.parametrize(
    "body",
    [
        lambda g, p: Reversed.apply(g, True) * p * 2,
        lambda g, p: Reversed.apply(g, False) * p * 2,
        lambda g, p: g.data * g * p,
        without_grad,
    ],
)
def test_a_rules_own_derivatives_hold(body):
    ours, g, p = update_by(rule_of(body)), torch.randn(3, dtype=F64), torch.randn(3, dtype=F64)
    ours(g, p)
    for _ in range(3):
        g = g.clone().detach().requires_grad_()
        close(*[torch.autograd.grad(f(g, p).sum(), g)[0] for f in (ours, body)])


def test_a_tensor_from_an_outer_transform_gets_through():
    g = torch.tensor([1.0, 2.0], dtype=F64)

    def loss(h):
        return update_by(rule_of(lambda g, p: (g * h).sin() * 2))(g, g).sum()

    hs = torch.tensor([0.5, 0.7], dtype=F64)
    close(grad(loss)(hs[0]), 2 * (g * (g / 2).cos()).sum())
    close(vmap(loss)(hs), 2 * (g * hs[:, None]).sin().sum(1))


def test_a_batch_of_one_and_cotangents_without_memory():
    tx, g = gtx.adam(0.1, eps=0.5), torch.randn(2, 3, dtype=F64)

    def loss(g):
        return update_by(tx)(g, g).abs().sum()

    def results():
        return jacrev(jacrev(loss))(g), grad(lambda g: (grad(loss)(g) * g).sum())(g)

    with gtx.interpreting():
        expected = results()
    torch.testing.assert_close(results(), expected)


def test_a_sparse_cotangent():
    g = torch.randn(4, 2, dtype=F64, requires_grad=True)
    update = update_by(rule_of(lambda g, p: g.sin() * 2))(g, g.detach())
    rows = torch.nn.functional.embedding(torch.tensor([1]), update, sparse=True)
    close(torch.autograd.grad(rows.sum(), g)[0], 2 * g.cos() * torch.eye(4)[1, :, None])


def test_a_tensor_that_comes_twice_compiles_once(monkeypatch):
    tx, p = gtx.adamw(0.1), torch.randn(11, requires_grad=True)
    tx.update(p, tx.init(p), p)
    prepared = counting(monkeypatch, compiled._Compiled, "__init__")
    tx.update(p, tx.init(p), p)
    assert not prepared
