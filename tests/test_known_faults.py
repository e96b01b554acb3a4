"""Small cases that other optimizer libraries get wrong. Expected values are plain arithmetic."""

import math
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import (
    F64,
    WAYS,
    Adapter,
    cloned,
    close,
    every_way,
    identical,
    over,
    saved_and_loaded,
    tensors,
)

NAN = math.nan


def first_update(tx, grad):
    params = torch.ones_like(grad)
    return tx.update(grad, tx.init(params), params)[0]


def descend(*stages):
    return gtx.chain(*stages, gtx.sgd(1.0))


def test_adam_has_a_finite_derivative_at_a_zero_gradient():
    def update(g):
        return first_update(gtx.adam(0.1), g)

    g = torch.tensor([0.0, 1.0], dtype=F64)
    for derivative in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        assert derivative(update)(g).isfinite().all()
    identical(torch.func.vjp(update, g)[0], update(g))


def test_the_derivative_of_a_clip_includes_the_norm():
    def first(g):
        return first_update(gtx.clip_by_global_norm(1.0), g)[0]

    close(torch.func.grad(first)(torch.tensor([3.0, 4.0], dtype=F64)), [0.128, -0.096], 1e-6)


@every_way
def test_a_float16_norm_does_not_overflow(way):
    run = way(descend(gtx.clip_by_global_norm(1.0)), tensors(torch.float16, w=[0, 0]))
    close(run.step(tensors(torch.float16, w=[48000, 64000]))["w"], [-0.6, -0.8], 1e-3)


@every_way
@pytest.mark.parametrize("max_norm", [0.0, 1.0])
@pytest.mark.parametrize("norm_type", [2.0, math.inf])
def test_clipping_zeros_and_nothing(way, max_norm, norm_type):
    limits = dict.fromkeys(["zero", "empty", "nobody"], max_norm)
    clip = gtx.clip_by_group_norm(limits, lambda path, leaf: path, norm_type=norm_type)
    params = tensors(zero=[1, 1], empty=[])
    run = way(descend(clip), params)
    close(run.step(tensors(zero=[0, 0], empty=[])), params)
    assert [run.metrics()[f"grad_norm/{name}"] for name in limits] == [0, 0, 0]


@every_way
def test_a_frozen_leaf_is_not_in_the_norm(way):
    run = way(descend(gtx.freeze("b"), gtx.clip_by_global_norm(1.0)), tensors(a=0, b=0))
    close(run.step(tensors(a=0.5, b=100)), tensors(a=-0.5, b=0))


def test_the_anchor_is_a_copy():
    tx, params = gtx.add_proximal_term(0.1), tensors(w=1)
    state = tx.init(params)
    params["w"].fill_(3)
    close(tx.update(tensors(w=0), state, params)[0]["w"], 0.2)


@every_way
def test_the_proximal_term_is_not_normalized(way):
    run = way(descend(gtx.add_proximal_term(1.0)), tensors(w=[4, 5]))
    run.observe(anchor=tensors(w=[1, 1]))
    close(run.step(tensors(w=[0, 0]))["w"], [4 - 3, 5 - 4])


@every_way
def test_none_skips_decay_and_zero_does_not(way):
    run = way(gtx.adamw(0.1, weight_decay=0.1), tensors(p=1))
    close(run.step(tensors(p=None))["p"], 1)
    close(run.step(tensors(p=0))["p"], 0.99)


@over({k: way for k, way in WAYS.items() if "pure" not in k}, usual=["adapter-fused"])
def test_a_late_first_gradient_gets_its_own_bias_correction(way):
    run = way(gtx.adam(0.1), tensors(early=0, late=0))
    grads = tensors(early=1, late=None)
    for _ in range(9999):
        run.step(grads)
    close(run.step(tensors(early=1, late=1))["late"], -0.1, 1e-8)


@every_way
def test_momentum_survives_a_missing_gradient(way):
    run = way(gtx.sgd(1.0, momentum=0.5), tensors(p=0))
    assert [run.step(tensors(p=g))["p"].item() for g in (1, None, 0)] == [-1, -1, -1.5]


def test_trees_are_paired_by_path():
    params = OrderedDict(tensors(**{"l.2": 0, "l.10": 0}))
    tx, grads = gtx.sgd(1.0), tensors(**{"l.10": 10, "l.2": 2})
    updates, _ = tx.update(grads, tx.init(params), params)
    assert isinstance(updates, OrderedDict)
    close(gtx.apply_updates(params, dict(reversed(updates.items()))), {"l.2": -2, "l.10": -10})
    close(gtx.inplace_step(tx)(grads, tx.init(params), params)[0], {"l.2": -2, "l.10": -10})


def test_a_checkpoint_follows_names_and_is_copied():
    source = Adapter(gtx.sgd(1.0, momentum=0.5), tensors(a=[0], b=[0]))
    source.step(tensors(a=[2], b=[20]))
    before = cloned(source.state)
    target = Adapter(source.tx, tensors(b=[0], a=[0]))
    target.opt.load_state_dict(source.opt.state_dict())
    close(target.step(tensors(a=[0], b=[0])), tensors(b=[-10], a=[-1]))
    identical(source.state, before)


@pytest.mark.parametrize("fused", [False, True])
def test_bfloat16_resumes_exactly_after_257_steps(fused):
    grads = {"w": torch.tensor([0.3, -0.7], dtype=torch.bfloat16)}
    straight, resumed = (Adapter(gtx.adam(1e-2), cloned(grads), fused) for _ in range(2))
    for _ in range(257):
        straight.step(grads), resumed.step(grads)
    resumed.resume()
    held = resumed.opt.state[resumed.params["w"]]
    assert held["step"] == held["scale_by_adam/count"] == 257
    assert held["scale_by_adam/v"].dtype == torch.float32
    identical(resumed.step(grads), straight.step(grads))
    identical(resumed.state, straight.state)


@every_way
def test_float16_adam_does_not_underflow(way):
    run = way(gtx.adam(0.1), tensors(torch.float16, p=[1, 1]))
    close(run.step(tensors(torch.float16, p=[0, 1e-3]))["p"], [1, 0.9], 1e-3)


@every_way
def test_bfloat16_does_not_round_beta2(way):
    run = way(gtx.adam(0.125), tensors(torch.bfloat16, p=[1]))
    close(run.step(tensors(torch.bfloat16, p=[3]))["p"], [0.875])


@every_way
@pytest.mark.parametrize("outside", [True, False])
def test_a_nan_does_not_poison_accumulation(way, outside):
    tx = gtx.sgd(1.0)
    if outside:
        tx, expected = gtx.skip_nonfinite(gtx.accumulate(tx, 2)), [0, 0, -3, -3, -10]
    else:
        tx, expected = gtx.accumulate(gtx.skip_nonfinite(tx), 2), [0, 0, 0, -5, -5]
    run = way(tx, tensors(p=0))
    assert [run.step(tensors(p=g))["p"].item() for g in (NAN, 2, 4, 6, 8)] == expected
    assert run.metrics()["skipped_steps"] == 1


@every_way
@pytest.mark.parametrize("bad", [NAN, math.inf, -math.inf])
def test_a_skipped_step_moves_nothing(way, bad):
    run = way(gtx.skip_nonfinite(gtx.sgd(1.0, momentum=0.5)), tensors(p=[0, 0], q=0))
    run.step(tensors(p=[1, 1], q=1))
    close(run.step(tensors(p=[1, bad], q=1)), tensors(p=[-1, -1], q=-1))
    close(run.step(tensors(p=[0, 0], q=0)), tensors(p=[-1.5, -1.5], q=-1.5))


@every_way
def test_a_schedule_counts_applied_updates(way):
    run = way(gtx.accumulate(gtx.sgd(gtx.linear_schedule(0.0, 1.0, 8)), 4), tensors(p=0))
    rates = []
    for _ in range(40):
        run.step(tensors(p=1))
        rates.append(run.metrics()["lr"].item())
    assert rates[3::4] == [n / 8 for n in range(9)] + [1]


@every_way
def test_micro_batches_are_weighted(way):
    run = way(gtx.accumulate(gtx.sgd(1.0), 2), tensors(p=0))
    run.step(tensors(p=4), weight=1)
    close(run.step(tensors(p=0), weight=torch.tensor(3))["p"], -1)


def test_a_mask_that_matches_nothing_shows_near_names():
    params = tensors(**{"encoder.layer_norm.weight": [1], "head.bias": [1]})
    with pytest.raises(ValueError, match=r"'LayerNorm\.weight'; nearest: encoder\.layer_norm\.w"):
        gtx.adamw(mask="LayerNorm.weight").init(params)


def tied():
    model = nn.ModuleDict(
        {"embed": nn.Linear(1, 1, bias=False), "head": nn.Linear(1, 1, bias=False)}
    )
    model["head"].weight = model["embed"].weight
    model["head"].weight.data.fill_(0)
    model["head"].weight.grad = torch.full((1, 1), 3.0)
    return model


@pytest.mark.parametrize(
    "given", [lambda m: m, lambda m: m.named_parameters(remove_duplicate=False)]
)
def test_a_tied_weight_is_one_leaf(given):
    model = tied()
    opt = gtx.Optimizer(given(model), descend(gtx.clip_by_global_norm(10.0), gtx.trace(0.5)))
    opt.step()
    assert (len(opt.state), opt.metrics()["grad_norm"], model["head"].weight) == (1, 3, -3)
    labels = gtx.label({"a": "embed.*", "b": "head.*"})
    with pytest.raises(ValueError, match=r"'embed\.weight' and 'head\.weight'"):
        gtx.Optimizer(given(model), gtx.scale_by_lr({"a": 1, "b": 2}, labels))


@pytest.mark.parametrize("in_group", [False, True])
def test_a_scheduler_does_not_compound_a_tensor_rate(in_group):
    lr, p = torch.tensor(1.0), nn.Parameter(torch.zeros(()))
    opt = gtx.Optimizer([{"params": [p], **({"lr": lr} if in_group else {})}], gtx.sgd(lr))
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda _: 0.5)
    for _ in range(3):
        p.grad = torch.ones(())
        opt.step()
        scheduler.step()
    assert (p, lr) == (-1.5, 1)


def test_a_changing_rate_compiles_once():
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()

    @torch.compile(backend=counter, fullgraph=True)
    def step(params, state, lr):
        updates, state = gtx.adam(lr).update(tensors(p=1), state, params)
        return gtx.apply_updates(params, updates), state

    params = tensors(p=0)
    state = gtx.adam().init(params)
    for n in range(10):
        params, state = step(params, state, torch.tensor(float(n)))
    close(params["p"], -45, 1e-6)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gtx.adam(-1), "lr must be in [0, inf); got -1"),
        # A value on another device is not read, as the host would have to wait for it.
        (lambda: gtx.adam(torch.tensor(-1.0, device="cpu")), "lr must be in [0, inf); got -1"),
        (lambda: gtx.adam(betas=(1.5, 0.9)), "betas[0] must be in [0, 1); got 1.5"),
        (lambda: gtx.adam(betas=0.9), "betas must be 2 values"),
        (lambda: gtx.adam("1e-3"), "lr must be a number, but got the text '1e-3'"),
        (lambda: gtx.adam("low"), "lr must be a number, a 0-d tensor or a schedule; got 'low'"),
        (lambda: gtx.adam(torch.ones(3)), "0-d tensor; got shape (3,)"),
        (lambda: gtx.adam(amsgrad="false"), "amsgrad must be one of [False, True]"),
        (lambda: gtx.clip_by_global_norm(NAN), "max_norm must be in [0, inf]; got nan"),
        (lambda: gtx.clip_by_global_norm(1, norm_type=0), "norm_type must be a plain number"),
        (lambda: gtx.accumulate(gtx.sgd(), 0), "every must be a whole number, 1 or more; got 0"),
        (lambda: gtx.scale_by_lr({"a": 1}), "no labels"),
        (lambda: gtx.chain(gtx.scale_by_adam), "has not been called"),
    ],
)
def test_bad_hyperparameters_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        make()


@every_way
def test_a_misspelt_input_or_event_is_named(way):
    run = way(gtx.accumulate(descend(gtx.add_proximal_term(1.0)), 2), tensors(p=0))
    with pytest.raises(TypeError, match="'wieght'; this chain takes 'flush', 'weight'"):
        run.step(tensors(p=1), wieght=2)
    with pytest.raises(TypeError, match="'ankor'; this chain listens for 'anchor'"):
        run.observe(ankor=None)


def test_a_closure_runs_before_the_clip():
    p = nn.Parameter(torch.zeros(2, dtype=F64))
    opt = gtx.Optimizer([p], descend(gtx.clip_by_global_norm(1.0)))

    def closure():
        loss = 7 + p @ torch.tensor([3.0, 4.0], dtype=F64)
        loss.backward()
        return loss

    with torch.no_grad():
        assert opt.step(closure) == 7
    close(p, [-0.6, -0.8], 1e-6)
    close(p.grad, [3, 4])


@every_way
def test_complex_adam_treats_the_parts_separately(way):
    run = way(gtx.adam(0.1), tensors(torch.complex128, p=[0]))
    close(run.step(tensors(torch.complex128, p=[3 + 4j]))["p"], [-0.1 - 0.1j], 1e-8)


@pytest.mark.not_simulated("sparse tensors")
@every_way
def test_sparse_gradients(way):
    start = {"table": torch.randn(5, 2, dtype=F64)}
    run, p = way(gtx.sgd(0.1, momentum=0.9), start), nn.Parameter(start["table"].clone())
    opt = torch.optim.SGD([p], lr=0.1, momentum=0.9)
    for rows in ([0, 3, 3], [1]):
        opt.zero_grad()
        nn.functional.embedding(torch.tensor(rows), p, sparse=True).sum().backward()
        run.step({"table": p.grad.clone()})
        opt.step()
        close(run.params["table"], p)
    with pytest.raises(TypeError, match=r"'table' is sparse.*sparse=False"):
        way(gtx.adam(), start).step({"table": p.grad})


@every_way
def test_a_long_norm_is_accurate(way):
    grads = {"w": torch.full((40_000_000,), 0.01)}
    run = way(descend(gtx.clip_by_global_norm(1.0)), {"w": torch.zeros(40_000_000)}, copy=False)
    run.step(grads)
    assert run.metrics()["grad_norm"].item() == pytest.approx(63.2456, abs=5e-4)


def test_a_group_added_under_torchs_plateau():
    a, b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    a.grad, b.grad = torch.ones(()), torch.ones(())
    opt = gtx.Optimizer([a], gtx.sgd(0.1))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    opt.step()
    plateau.step(1)
    opt.add_param_group({"params": [b], "lr": 0.5})
    plateau.step(1)
    opt.step()
    assert [group["lr"] for group in opt.param_groups] == pytest.approx([0.01, 0.05])
    close(torch.stack([a, b]), [-0.11, -0.05], 1e-6)
    saved_and_loaded(opt.state_dict())


@every_way
def test_a_scalar_leaf_beside_a_vector(way):
    run = way(gtx.adam(0.1), tensors(torch.float32, a=1, b=[1]))
    expected = tensors(torch.float32, a=0.9, b=[1.1])
    close(run.step(tensors(torch.float32, a=2, b=[-2])), expected, 1e-6)


def test_a_callable_tree_is_a_tree():
    class Mask(dict):
        def __call__(self, *args):
            raise AssertionError("called")

    tx, params = gtx.add_decayed_weights(1.0, Mask(a=True, b=False)), tensors(a=1, b=1)
    close(tx.update(tensors(a=0, b=0), tx.init(params), params)[0], tensors(a=1, b=0))
