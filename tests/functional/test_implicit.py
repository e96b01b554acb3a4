"""Implicit gradients, against closed forms, Newton's method unrolled, and TorchOpt."""

import math
import weakref

import pytest
import torch
import torchopt
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import gradtx as gtx

F32, F64 = torch.float32, torch.float64


def ridge(w, decay, x, y):
    return ((x @ w - y).square().mean() + decay * w.square().sum()) / 2


def normal_matrix(decay, x):
    return x.T @ x / len(x) + decay * torch.eye(x.shape[1], dtype=x.dtype)


def closed_form(w, decay, x, y):
    return torch.linalg.solve(normal_matrix(decay, x), x.T @ y / len(x))


def problem(dtype=F64, rows=20, columns=4):
    x, y = torch.randn(rows, columns, dtype=dtype), torch.randn(rows, dtype=dtype)
    return torch.zeros(columns, dtype=dtype), torch.tensor(1.0, dtype=dtype), x, y


def outer(fit):
    return lambda *inputs: (fit(*inputs) - 1).square().sum()


def by_autograd(function, w, *args):
    args = [arg.clone().requires_grad_() for arg in args]
    return torch.autograd.grad(function(w, *args), args)


def by_func(function, w, *args):
    return grad(function, tuple(range(1, len(args) + 1)))(w, *args)


def descend(w, *args, loss=ridge, steps=60):
    for _ in range(steps):
        w = w - 0.4 * grad(loss)(w, *args)
    return w


def descend_in_place(w, *args):
    for _ in range(60):
        w -= 0.4 * grad(ridge)(w, *args)
    return w


def descend_by_autograd(w, *args):
    for _ in range(60):
        w = w.detach().requires_grad_()
        w = w - 0.4 * torch.autograd.grad(ridge(w, *args), w)[0]
    return w


def stepping(make_optimizer):
    def solve(w, *args):
        optimizer = make_optimizer([w.requires_grad_()])
        for _ in range(60):
            optimizer.zero_grad()
            ridge(w, *args).backward()
            optimizer.step()
        return w

    return solve


def chained(w, *args):
    tx = gtx.sgd(0.4)
    state = tx.init(w)
    for _ in range(60):
        updates, state = tx.update(grad(ridge)(w, *args), state, w)
        w = gtx.apply_updates(w, updates)
    return w


def in_place_chain(w, *args):
    tx = gtx.sgd(0.4)
    state, step = tx.init(w), gtx.inplace_step(tx)
    for _ in range(60):
        step(grad(ridge)(w, *args), state, w)
    return w


def until_converged(w, *args):
    while (gradient := grad(ridge)(w, *args)).norm() > 1e-12:
        w = w - 0.4 * gradient
    return w


def through_numpy(w, *args):
    return torch.as_tensor(closed_form(w, *args).cpu().numpy(), device=w.device)


def in_a_module(w, *args):
    module = nn.ParameterList([torch.empty(4, dtype=F64)])
    module[0].data = w
    return SOLVERS["torch.optim"](module[0], *args)


SOLVERS = {
    "closed form": closed_form,
    "func.grad": descend,
    "in place": descend_in_place,
    "autograd.grad": descend_by_autograd,
    "torch.optim": stepping(lambda params: torch.optim.SGD(params, 0.4)),
    "gtx.Optimizer": stepping(lambda params: gtx.Optimizer(params, gtx.sgd(0.4))),
    "tx.update": chained,
    "inplace_step": in_place_chain,
    "until converged": until_converged,
    "numpy": through_numpy,
    "module": in_a_module,
}
each_way = pytest.mark.parametrize("way", [by_autograd, by_func])


def vmap_of_grad(function, batch):
    return vmap(grad(function))(batch)


def grad_of_vmap(function, batch):
    return grad(lambda batch: vmap(function)(batch).sum())(batch)


def backward_of_vmap(function, batch):
    batch = batch.clone().requires_grad_()
    vmap(function)(batch).sum().backward()
    return batch.grad


each_batching = pytest.mark.parametrize("batching", [vmap_of_grad, grad_of_vmap, backward_of_vmap])


@each_way
@pytest.mark.parametrize("solver", SOLVERS)
def test_ridge_regression_has_the_gradients_of_its_closed_form(solver, way):
    inputs, fit = problem(), gtx.implicit(ridge, SOLVERS[solver])
    assert_close(way(outer(fit), *inputs), way(outer(closed_form), *inputs))
    with torch.no_grad():
        assert_close(fit(*inputs), closed_form(*inputs))
    assert not inputs[0].any() and not inputs[0].requires_grad


@each_batching
@pytest.mark.parametrize("solver", SOLVERS)
def test_each_solver_runs_under_vmap(solver, batching):
    w, _, x, y = problem()
    decays, fit = torch.tensor([0.8, 1.2], dtype=F64), gtx.implicit(ridge, SOLVERS[solver])
    assert_close(
        batching(lambda decay: outer(fit)(w, decay, x, y), decays),
        batching(lambda decay: outer(closed_form)(w, decay, x, y), decays),
    )


@pytest.mark.parametrize("solver", ["func.grad", "torch.optim"])
def test_jacobians_and_nested_vmaps(solver):
    w, decay, x, y = problem()
    decays, ys = torch.tensor([0.8, 1.2], dtype=F64), torch.randn(20, 3, dtype=F64)

    def results(fit):
        both = vmap(vmap(fit, (None, None, None, 1)), (None, 0, None, None))
        return (
            jacrev(fit, (1, 2, 3))(w, decay, x, y),
            vmap(jacrev(fit, 3), (None, 0, None, None))(w, decays, x, y),
            jacrev(both, (1, 3))(w, decays, x, ys),
            by_autograd(outer(both), w, decays, x, ys),
        )

    assert_close(results(gtx.implicit(ridge, SOLVERS[solver])), results(closed_form))


def logistic(w, anchor, x, y):
    return nn.functional.softplus(-y * (x @ w)).mean() + (w - anchor).square().sum() / 4


def newton(w, *args):
    for _ in range(8):
        w = w - torch.linalg.solve(jacrev(grad(logistic))(w, *args), grad(logistic)(w, *args))
    return w


def test_logistic_regression_agrees_with_torchopt_and_with_unrolling():
    w, _, x, y = problem()
    inputs = w, torch.randn_like(w), x, y.sign()
    theirs = torchopt.diff.implicit.custom_root(
        grad(logistic), argnums=(1, 2, 3), solve=torchopt.linear_solve.solve_cg(rtol=1e-12)
    )(newton)
    ours = by_autograd(outer(gtx.implicit(logistic, newton)), *inputs)
    assert_close(ours, by_autograd(outer(theirs), *inputs))
    assert_close(ours, by_autograd(outer(newton), *inputs))


def test_imaml_starts_a_module_from_its_anchor():
    model, x, y = nn.Linear(3, 1, dtype=F64), torch.randn(2, 9, 3, dtype=F64), torch.randn(2, 9, 1)

    def loss(params, anchor, x, y):
        pull = sum((params[name] - anchor[name]).square().sum() for name in params)
        return ((functional_call(model, params, x) - y).square().mean() + pull) / 2

    def solve(params, *args):
        for _ in range(60):
            grads = grad(loss)(params, *args)
            params = {name: params[name] - 0.4 * grads[name] for name in params}
        return params

    def meta_gradient(fit):
        def task(anchor, x, y):
            return functional_call(model, fit(anchor, anchor, x, y), x.flip(1)).square().mean()

        return grad(lambda p: vmap(task, (None, 0, 0))(p, x, y).mean())(gtx.params_of(model))

    assert_close(meta_gradient(gtx.implicit(loss, solve)), meta_gradient(solve))


@each_way
def test_a_start_that_is_overwritten_may_also_be_an_argument(way):
    def loss(w, anchor):
        return (w - anchor).square().sum() + w.square().sum()

    fit, anchor = gtx.implicit(loss, lambda w, anchor: w.mul_(0.5)), torch.ones(2)
    (gradient,) = way(lambda _, anchor: fit(anchor, anchor).sum(), None, anchor)
    assert gradient.tolist() == pytest.approx([0.5, 0.5]) and anchor.tolist() == [1, 1]


@each_batching
@pytest.mark.parametrize("reads_a_value", [False, True])
def test_trees_may_hold_anything(batching, reads_a_value):
    def loss(params, data, power, nothing):
        first = (params["a"] - data["target"][data["rows"]] * params["count"]).square().sum()
        return first + (params["b"][0] - data["target"].sum() ** power).square()

    def solve(params, data, power, nothing):
        target = data["target"]
        assert not reads_a_value or target[0] > 0
        a = target[data["rows"]] * params["count"]
        return {**params, "a": a, "b": ((target.sum() ** power).double(), None)}

    def function(target):
        params = {"a": torch.zeros(2), "b": (torch.zeros((), dtype=F64), None), "name": "model"}
        params |= {"count": torch.tensor(3), "empty": torch.zeros(0), "rate": 0.5}
        data = {"target": target, "rows": torch.tensor([0, 2]), "split": "train"}
        result = gtx.implicit(loss, solve)(params, data, 2, None)
        assert list(result) == list(params) and result["name"] == "model" and result["rate"] == 0.5
        assert (result["a"].dtype, result["b"][0].dtype, result["b"][1]) == (F32, F64, None)
        return result["a"].mul_(2).sum() + result["b"][0]

    expected = torch.tensor([[18.0, 12, 18], [12, 6, 12]])
    assert_close(batching(function, torch.tensor([[1.0, 2, 3], [1, 1, 1]])), expected)


@each_way
@pytest.mark.parametrize("warm", [False, True])
def test_a_solver_needs_no_start_and_need_not_leave_one(way, warm):
    _, *args = problem(F32)
    start = closed_form(None, *args) if warm else None
    fit = gtx.implicit(ridge, (lambda w, *_: w) if warm else closed_form)
    expected = way(outer(closed_form), start, *args)
    assert_close(way(outer(fit), start, *args), expected, rtol=1e-4, atol=1e-5)


def test_a_minimum_at_zero_passes():
    w, decay, x, y = problem()
    inputs = w + 1, decay, x, 0 * y
    fit = gtx.implicit(ridge, descend)
    assert_close(by_func(outer(fit), *inputs), by_func(outer(closed_form), *inputs))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("scaled", ["loss", "params", "cotangent"])
def test_no_scale_matters(scaled, scale, dtype):
    of_loss = scale if scaled == "loss" else 1
    of_params = math.sqrt(scale) if scaled == "params" else 1
    of_cotangent = scale if scaled == "cotangent" else 1
    inputs = problem(dtype)

    def gradients(solve):
        fit = gtx.implicit(
            lambda w, *args: of_loss * ridge(w / of_params, *args),
            lambda *inputs: of_params * solve(*inputs),
        )
        found = by_func(lambda *a: of_cotangent * (fit(*a) / of_params).sum(), *inputs)
        return [gradient / of_cotangent for gradient in found]

    assert_close(gradients(closed_form), by_func(lambda *a: closed_form(*a).sum(), *inputs))
    with pytest.raises(RuntimeError, match="stationary point"):
        gradients(lambda *inputs: 0.99 * closed_form(*inputs))


@pytest.mark.parametrize(("dtype", "spread", "error"), [(F32, 1, 1e-3), (F64, 3, 1e-7)])
def test_features_of_unlike_scales(dtype, spread, error):
    w, decay, x, y = problem(F64, 100, 12)
    inputs = w, 1e-8 * decay, x * torch.logspace(-spread, spread, 12, dtype=F64), y
    fit = gtx.implicit(ridge, lambda *a: closed_form(*[t.double() for t in a]).to(dtype))
    found = grad(outer(fit), 3)(*[tensor.to(dtype) for tensor in inputs])
    expected = grad(outer(closed_form), 3)(*inputs)
    assert (found - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_parameters_in_unlike_units(unit):
    units, target = torch.tensor([1, 1, unit]), torch.tensor([1.0, 2, 3])

    def loss(w, target):
        return ((w / units).exp() - target * w / units).sum()

    def gradient(factors):
        fit = gtx.implicit(loss, lambda w, target: target.log() * units * torch.tensor(factors))
        return grad(lambda target: (fit(None, target) / units).sum())(target)

    assert_close(gradient([1, 1, 1]), 1 / target, rtol=1e-4, atol=0)
    for factors in ([1, 0.5, 1], [1, 1, 0.5]):
        with pytest.raises(RuntimeError, match="stationary point"):
            gradient(factors)


@each_way
def test_a_zero_cotangent_gives_zeros(way):
    fit = gtx.implicit(ridge, closed_form)
    assert not any(g.any() for g in way(lambda *a: 0 * fit(*a).sum(), *problem()))


def test_an_infinite_cotangent_is_passed_on_for_a_scaler():
    fit = gtx.implicit(ridge, closed_form)
    assert by_autograd(lambda *a: math.inf * fit(*a).sum(), *problem())[0].isnan()


def test_what_is_kept_does_not_grow_with_the_steps():
    def kept(steps):
        iterates = weakref.WeakSet()

        def solve(w, decay, x, y):
            for _ in range(steps):
                w = w - 0.4 * (x.T @ (x @ w - y) / len(x) + decay * w)
                iterates.add(w)
                assert not w.requires_grad
            return w

        result = gtx.implicit(ridge, solve)(*[t.requires_grad_() for t in problem()])
        return result.requires_grad, len(iterates)

    assert kept(30) == kept(300) == (True, 0)


def quadratic(w, curvatures):
    return (curvatures * w.square() / 2 - curvatures.abs() * w).sum()


FAILURES = {
    # The curvatures, how the minimizer is spoilt, the options, and the error.
    "stops early": ([1, 1, 1], [0.99, 1, 1], {}, "stationary point.*more steps"),
    "never moves": ([1, 1, 1], [0, 0, 0], {}, "stationary point"),
    "stalls where it is flat": ([1, 1, 1e-9], [1, 1, 0], {}, "stationary point"),
    "diverges": ([1, 1, 1], [1, math.inf, 1], {}, "NaN or inf"),
    "saddle": ([1, -2, 1], [1, 1, 1], {}, "negative curvature"),
    "flat": ([0, 0, 0], [1, 1, 1], {}, "zero or negative curvature"),
    "too few steps": ([1, 10, 100], [1, 1, 1], {"cg_steps": 2}, "cg_steps=2.*raise cg_steps"),
}


def failing(failure):
    """A function of curvatures and factors, stacked; inputs that fail; and the error."""
    curvatures, factors, options, message = FAILURES[failure]
    fit = gtx.implicit(
        lambda w, both: quadratic(w, both[0]), lambda w, both: both[0].sign() * both[1], **options
    )
    inputs = torch.tensor([curvatures, factors], dtype=F32)
    return lambda both: fit(torch.zeros(3), both).sum(), inputs, message


@each_way
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_raises(failure, way):
    function, inputs, message = failing(failure)
    with pytest.raises(RuntimeError, match=message):
        way(lambda _, inputs: function(inputs), None, inputs)


@each_batching
@pytest.mark.parametrize("failure", FAILURES)
def test_under_vmap_only_the_member_that_fails_gets_nan(failure, batching):
    function, inputs, _ = failing(failure)
    anchored = gtx.implicit(lambda w, a: (w - a).square().sum(), lambda w, a: a)
    batch = torch.stack([torch.ones(2, 3), inputs, torch.ones(2, 3)])
    found = batching(lambda both: function(both) + anchored(None, both[0, :1]).sum(), batch)
    assert found[1, 0].isnan().all()
    assert_close(found[::2, 0], torch.tensor([[1.0, 0, 0]] * 2))


def test_a_zero_cotangent_does_not_excuse_a_solver():
    fit = gtx.implicit(ridge, lambda w, *_: w)
    with pytest.raises(RuntimeError, match="stationary point"):
        by_func(lambda *inputs: fit(*inputs).square().sum(), *problem())


@pytest.mark.parametrize("tol", [0.2, math.inf])
def test_a_larger_tol_accepts_a_rough_solution(tol):
    w, decay, x, y = inputs = problem()
    fit = gtx.implicit(ridge, lambda *inputs: 0.9 * closed_form(*inputs), tol=tol)
    expected = -torch.linalg.solve(normal_matrix(decay, x), 0.9 * closed_form(*inputs))
    assert_close(jacrev(fit, 1)(w, decay, x, y), expected)


@each_batching
def test_loss_and_solve_may_close_over_a_batch(batching):
    w, decay, x, _ = problem()

    def function(y, wrap):
        features = x * y.detach().mean().cos()
        solve = wrap(
            lambda w, y: ridge(w, decay, features, y), lambda w, y: descend(w, decay, features, y)
        )
        return outer(solve)(w, y)

    ys = torch.randn(3, 20, dtype=F64)
    expected = batching(lambda y: function(y, lambda _, solve: solve), ys)
    assert_close(batching(lambda y: function(y, gtx.implicit), ys), expected)


def test_a_solver_that_calls_backward_may_close_over_tensors_of_grad_but_not_of_vmap():
    w, decay, x, y = problem()

    def function(decay, y):
        fit = gtx.implicit(
            lambda w, decay: ridge(w, decay, x, y),
            lambda w, decay: SOLVERS["torch.optim"](w, decay, x, y),
        )
        return outer(fit)(w, decay)

    assert_close(grad(function)(decay, y), grad(outer(closed_form), 1)(w, decay, x, y))
    with pytest.raises(RuntimeError, match="pass those in args"):
        vmap(grad(function), (None, 0))(decay, y[None])


def test_a_closure_may_change_before_backward():
    target, weight = torch.ones(1, requires_grad=True), 1.0
    fit = gtx.implicit(lambda w, a: (weight * w**2 + (w - a) ** 2).sum(), lambda w, a: a / 2)
    result = fit(torch.zeros(1), target)
    weight = 100.0
    result.sum().backward()
    assert target.grad.item() == pytest.approx(0.5)


@pytest.mark.parametrize("batching", [vmap_of_grad, grad_of_vmap, backward_of_vmap, None])
def test_a_closure_that_requires_grad_is_refused(batching):
    w, decay, x, y = problem()

    def function(decay):
        fit = gtx.implicit(lambda w: ridge(w, decay, x, y), lambda w: descend(w, decay, x, y))
        return fit(w).sum()

    with pytest.raises(ValueError, match=r"closes over.*pass it in args"):
        batching(function, decay[None]) if batching else function(decay.requires_grad_())


def twice_by_autograd(function):
    def second(decay):
        (first,) = torch.autograd.grad(function(decay.requires_grad_()), decay, create_graph=True)
        return torch.autograd.grad(first, decay)

    return second


def by_dual_numbers(function):
    def tangent(decay):
        with forward_ad.dual_level(), torch.no_grad():
            return function(forward_ad.make_dual(decay, torch.ones_like(decay)))

    return tangent


@pytest.mark.parametrize("solver", ["closed form", "torch.optim"])
@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (lambda f: grad(grad(f)), "second derivative"),
        (lambda f: jacrev(jacrev(f)), "second derivative"),
        (twice_by_autograd, "second derivative"),
        (hessian, "forward-mode"),
        (jacfwd, "forward-mode"),
        (lambda f: lambda a: jvp(f, (a,), (a,)), "forward-mode"),
        (by_dual_numbers, "forward-mode"),
    ],
)
def test_other_derivatives_are_refused(derivative, message, solver):
    w, decay, x, y = problem()
    fit = gtx.implicit(ridge, SOLVERS[solver])
    with pytest.raises(NotImplementedError, match=message):
        derivative(lambda decay: fit(w, decay, x, y).sum())(decay)


def test_mistakes_are_named():
    w, *args = problem()
    for option in ({"tol": 0}, {"tol": math.nan}, {"cg_tol": 1}, {"cg_steps": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
            gtx.implicit(ridge, closed_form, **option)
    with pytest.raises(TypeError, match="solve must return the minimizer"):
        gtx.implicit(ridge, lambda *_: None)(w, *args)
    with pytest.raises(TypeError, match=r"0-d tensor; got shape \(4,\)"):
        gtx.implicit(lambda w, *_: w, closed_form)(w, *args)
    with pytest.raises(TypeError, match=r"params at 'w' is torch\.bfloat16"):
        gtx.implicit(ridge, closed_form)({"w": w.bfloat16()}, *args)


def test_vmap_over_starts_that_the_solver_ignores():
    w, *args = problem()
    slope = grad(outer(gtx.implicit(ridge, closed_form)), 1)
    found = vmap(slope, (0, None, None, None))(torch.ones(2, len(w), dtype=F64), *args)
    assert_close(found, grad(outer(closed_form), 1)(w, *args).expand(2))
