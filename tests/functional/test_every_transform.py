"""vmap, derivatives and whole-step compilation, for every transform."""

import functools
import warnings

import optree
import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck

import gradtx as gtx
from tests.catalogue import ROWS, every_row, sampled_rows
from tests.ways import F64, Adapter, Pure, case, close, gradients, random_tree

SHAPES = {"visual.w": (2, 3), "visual.bias": (2,), "fusion_model.w": ()}


BRANCHES = (
    r"scale_by_\w+_linesearch cannot (run under torch\.func or torch\.compile|be differentiated), "
    "since it branches on the loss"
)
DECOMPOSES = "scale_by_{} cannot be differentiated: its matrix decomposition has no derivative"
#: What gradtx says for each row that refuses something.
REFUSALS = {
    "lbfgs": BRANCHES,
    "scale_by_backtracking_linesearch": BRANCHES,
    "scale_by_zoom_linesearch": BRANCHES,
    "galore": DECOMPOSES.format("galore"),
    "scale_by_galore": DECOMPOSES.format("galore"),
    "shampoo": DECOMPOSES.format("shampoo"),
    "scale_by_shampoo": DECOMPOSES.format("shampoo"),
    "soap": DECOMPOSES.format("soap"),
    "scale_by_soap": DECOMPOSES.format("soap"),
    "store_state": "stochastic rounding cannot be differentiated; detach the parameters",
}


def unless_refused(ability):
    """For a row that lacks the ability, the test must instead fail with that row's refusal."""
    # Under `fullgraph=True`, Dynamo quotes gradtx's error in one of its own.
    kind = Unsupported if ability == "compile" else RuntimeError

    def decorate(test):
        @functools.wraps(test)
        def run(row, **options):
            if ability not in row.refuses:
                return test(row, **options)
            [name] = [name for name in ROWS if ROWS[name] is row]
            with pytest.raises(kind, match=REFUSALS[name]) as caught:
                test(row, **options)
            assert caught.type is kind

        return run

    return decorate


def stacked(trees):
    return optree.tree_map(lambda *leaves: torch.stack(leaves), *trees)


def train(row, h, params, data, steps=3):
    """Gradients depend on the parameters and the data, and events come between the steps.

    Each step has a batch of its own: on a repeated gradient SOAP normalises rounding errors.
    """
    tx = row.make(h)
    state = tx.init(params)
    for step in range(steps):
        grads = {path: (p - (step + 1) * data[path]).sin() + p for path, p in params.items()}
        updates, state = tx.update(row.shaped(grads), state, params, **row.inputs)
        params = gtx.apply_updates(params, updates)
        state = tx.observe(state, **row.events(data))
    return params, state, tx.metrics(state)


@every_row
@pytest.mark.parametrize(
    "dtype", [case(torch.float32, id="float32", usual=False), case(F64, id="float64", usual=True)]
)
@unless_refused("vmap")
def test_vmap_equals_a_loop_with_no_fallback(row, dtype):
    hs = torch.tensor([0.1, 0.2, 0.3], dtype=F64)
    members = [[random_tree(SHAPES, dtype, seed + n) for n in range(3)] for seed in (0, 5)]
    expected = stacked([train(row, *member) for member in zip(hs.tolist(), *members)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        actual = torch.func.vmap(lambda *args: train(row, *args))(hs, *map(stacked, members))
    tol = 1e-9 if dtype == F64 else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tol, atol=tol)


def as_function(row):
    """Training as a function of one vector: the hyperparameter, the start and the data."""
    sizes = [torch.Size(shape).numel() for shape in SHAPES.values()]

    def tree(vector):
        return {path: part.reshape(SHAPES[path]) for path, part in zip(SHAPES, vector.split(sizes))}

    def final(vector):
        start, data = vector[1:].chunk(2)
        params = train(row, vector[0], tree(start), tree(data))[0]
        return torch.cat([p.flatten() for p in params.values()])

    return final, torch.cat(
        [torch.tensor([0.2], dtype=F64), torch.randn(2 * sum(sizes), dtype=F64)]
    )


@every_row
@unless_refused("grad")
def test_derivatives_match_finite_differences(row):
    final, point = as_function(row)
    point.requires_grad_()
    assert gradcheck(final, point, check_forward_ad=True, fast_mode=True)


@sampled_rows
@unless_refused("grad")
def test_so_do_second_derivatives_and_those_of_torch_func(row):
    final, point = as_function(row)
    point.requires_grad_()
    assert gradgradcheck(final, point, fast_mode=True)
    direction = torch.randn_like(point)
    slope = (final(point + 1e-6 * direction) - final(point - 1e-6 * direction)) / 2e-6
    close(torch.func.jvp(final, (point.detach(),), (direction,))[1], slope, 1e-5)
    close(torch.func.jacrev(final)(point.detach()) @ direction, slope, 1e-5)


@every_row
@unless_refused("grad")
def test_derivatives_are_finite_at_zero_gradients(row):
    final, point = as_function(row)
    point[1:] = 0
    assert torch.func.grad(lambda v: final(v).sum())(point).isfinite().all()


@sampled_rows
@unless_refused("grad")
def test_so_are_second_derivatives(row):
    final, point = as_function(row)
    point[1:] = 0
    assert torch.func.hessian(lambda v: final(v).sum())(point).isfinite().all()


def compiles_once(row, backend, dtype=F64):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)

    def step(params, state, data, h):
        tx = row.make(h)
        grads = torch.func.grad(lambda p: sum((p[k] - data[k]).cosh().sum() for k in p))(params)
        updates, state = tx.update(row.shaped(grads), state, params, **row.inputs)
        return gtx.apply_updates(params, updates), state, tx.metrics(state)

    compiled = torch.compile(step, fullgraph=True, backend=counter)
    params, counts = random_tree(SHAPES, dtype), []
    state = row.make(torch.tensor(0.2, dtype=F64)).init(params)
    for n, data in enumerate(gradients(3, SHAPES, dtype=dtype, gaps=False)):
        arguments = params, state, data, torch.tensor(0.2 + n / 100, dtype=F64)
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            params, state, _ = result = compiled(*arguments)
        torch.testing.assert_close(result, step(*arguments))
        state = row.tx.observe(state, **row.events(data))
        counts.append(counter.frame_count)
    # Not always 1: Dynamo may start its first trace over, to drop symbols for 0-d float64 inputs.
    assert 0 < counts[0] == counts[-1]


@pytest.mark.slow
@sampled_rows
@unless_refused("compile")
def test_a_whole_step_is_one_graph(row):
    compiles_once(row, "aot_eager" if row.compiled else "eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["radam", "lookahead"])
def test_and_so_in_float32_where_scalars_stay_float64(name):
    compiles_once(ROWS[name], "eager", torch.float32)


@pytest.mark.not_simulated("an Inductor back end")
@pytest.mark.exhaustive
@every_row
@unless_refused("compile")
def test_a_whole_step_compiles_with_inductor(row):
    compiles_once(row, "inductor")


@sampled_rows
def test_a_state_goes_into_an_optimizer_and_back(row):
    straight, run = Pure(row.tx, random_tree()), Pure(row.tx, random_tree())
    for step, grads in enumerate(row.gradients(7)):
        if step == 3:
            state, run = run.state, Adapter(row.tx, run.params)
            run.opt.load_functional_state(state)
        if step == 5:
            state, run = run.opt.functional_state(), Pure(row.tx, run.params)
            run.state = state
        close(run.step(grads, **row.inputs), straight.step(grads, **row.inputs), 1e-9)
