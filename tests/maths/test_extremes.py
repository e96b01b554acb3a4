"""Huge gradients and infinite weights, for every rule."""

import inspect
import math

import jax.numpy as jnp
import optax
import pytest
import torch

import gradtx as gtx
from gradtx.presets.preset import PRESETS
from tests.catalogue import ROWS
from tests.peers import to_jax
from tests.ways import (
    WAYS,
    Pure,
    cloned,
    close,
    every_way,
    give,
    identical,
    random_tree,
    tensors,
    torch_params,
)

F32, BF16 = torch.float32, torch.bfloat16
SHAPES = {"w": (3, 4)}
#: What one element's gradient is at each step.
SPIKES = [
    [2e19, 1, 1],
    [1e30, 1, 1],
    [1, 1e30, 1, 1, 1, 1, 1],
    [3e38, 3e38, -3e38, 1],
    [1, math.inf, 1],
]
IN_TORCH = {name.lower(): cls for name, cls in vars(torch.optim).items() if inspect.isclass(cls)}


def spiked(spikes):
    for step, spike in enumerate(spikes):
        grads = random_tree(SHAPES, F32, seed=step + 1)
        grads["w"][0, 0] = spike
        yield grads


def by_torch(name, lr, spikes):
    params = torch_params(random_tree(SHAPES, F32))
    opt = IN_TORCH[name](params.values(), lr)
    for grads in spiked(spikes):
        give(params, grads)
        opt.step()
    return params["w"].isfinite().all()


def optax_preset(name):
    name = {"optimistic_adam": "optimistic_adam_v2"}.get(name, name)
    return getattr(optax, name, None) or getattr(optax.contrib, name, None)


def by_optax(name, lr, spikes, inputs):
    make, params = optax_preset(name), to_jax(random_tree(SHAPES, F32))
    tx = make(learning_rate=lr) if "learning_rate" in inspect.signature(make).parameters else make()
    state = tx.init(params)
    for grads in spiked(spikes):
        updates, state = tx.update(to_jax(grads), state, params, **inputs)
        params = optax.apply_updates(params, updates)
    return jnp.isfinite(params["w"]).all()


# These three need more than gradients, and their peers draw noise or search by other numbers.
@pytest.mark.parametrize("name", sorted(set(PRESETS) - {"dpsgd", "lbfgs", "sophia"}))
@pytest.mark.cases(20)
def test_a_preset_is_finite_wherever_a_peer_is(name):
    lr = inspect.signature(getattr(gtx, name)).parameters["lr"].default
    lr = 0.01 if lr is inspect.Parameter.empty else lr
    takes_loss = name.startswith(("momo", "polyak"))
    for spikes in SPIKES:
        run = Pure(getattr(gtx, name)(lr), random_tree(SHAPES, F32))
        for grads in spiked(spikes):
            run.step(grads, **({"loss": 1.0} if takes_loss else {}))
        if run.params["w"].isfinite().all():
            continue
        assert not (name in IN_TORCH and by_torch(name, lr, spikes)), spikes
        inputs = {"value": 1.0} if takes_loss else {}
        assert not (optax_preset(name) and by_optax(name, lr, spikes, inputs)), spikes


@every_way
@pytest.mark.parametrize("name", ["adam", "adamw", "rmsprop", "nadam", "radam", "adadelta"])
def test_a_square_that_would_overflow_gives_torchs_float64_result(way, name):
    run, theirs = way(getattr(gtx, name)(0.1), tensors(F32, p=[0])), torch_params(tensors(p=[0]))
    opt = IN_TORCH[name](theirs.values(), 0.1)
    for spike in (2e19, 1, 1):
        give(theirs, tensors(p=[spike]))
        opt.step()
        run.step(tensors(F32, p=[spike]))
    close(dict(run.params), theirs, 1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rmsprop", {"centered": True}),
        ("rmsprop", {"centered": True, "momentum": 0.9}),
        ("adam", {"amsgrad": True}),
        ("adamw", {"maximize": True}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("radam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
@pytest.mark.parametrize("spike", [1e21, 1e25])
def test_torchs_options_outlive_a_spike(name, options, spike):
    run = Pure(getattr(gtx, name)(0.01, **options), random_tree(SHAPES, F32))
    for grads in spiked([spike, spike, 1, 1]):
        assert run.step(grads)["w"].isfinite().all()


@every_way
@pytest.mark.parametrize("storage", [BF16, "int8"])
def test_an_infinite_moment_in_small_state_spoils_no_weight(way, storage):
    run = way(gtx.store_state(gtx.adam(0.1), storage), random_tree(SHAPES, F32))
    for grads in spiked([1e30, 1, 1]):
        assert run.step(grads)["w"].isfinite().all()


#: They add up squares or products of whole gradients, which overflow in float32, as Optax's do.
OVERFLOWING = {"mechanize", "momo", "shampoo", "soap"}


@pytest.mark.parametrize("name", [name for name in ROWS if name not in OVERFLOWING])
def test_every_other_rule_outlives_a_gradient_whose_square_overflows(name):
    row, run = ROWS[name], Pure(ROWS[name].tx, random_tree(dtype=F32))
    for step, grads in enumerate(row.gradients(3, dtype=F32, gaps=False)):
        if not step:
            grads["visual.w"][..., 0, 0] = 2e19
        run.step(grads, **row.inputs)
    assert all(weights.isfinite().all() for weights in run.params.values())


def with_infinities(dtype):
    params = random_tree(dtype=dtype)
    params["visual.w"][0, 0], params["text.w"][1, 1, 1] = -math.inf, math.inf
    return params


def masked_loss(params):
    return sum(p.nan_to_num(0.0, 0.0, 0.0).float().cosh().sum() for p in params.values())


def keeps_infinities(row, way, dtype):
    start = with_infinities(dtype)
    run = way(row.tx, start)
    inputs = {**row.inputs, **({"value_fn": masked_loss} if "value_fn" in row.inputs else {})}
    for grads in row.gradients(3, dtype=dtype):
        run.step(grads, **inputs)
    for weights in (cloned(run.params), run.evaluated()):
        for path, first in start.items():
            assert weights[path][first.isfinite()].isfinite().all(), path
            identical(weights[path][first.isinf()], first[first.isinf()])


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_an_infinite_weight_stays_and_spoils_no_other(row):
    keeps_infinities(row, Pure, F32)


@every_way
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", ["adamw", "lamb", "round_stochastically", "schedule_free_adamw"])
@pytest.mark.cases(24)
def test_and_so_on_every_way(way, name, dtype):
    keeps_infinities(ROWS[name], way, dtype)


def test_an_infinite_anchor_pulls_nothing():
    run = WAYS["adapter-fused"](ROWS["add_proximal_term"].tx, tensors(p=[-math.inf, 1]))
    run.observe(anchor=tensors(p=[-math.inf, 0]))
    close(run.step(tensors(p=[0, 0]))["p"], [-math.inf, 1 - 0.1 * 0.2])


def test_a_target_network_keeps_an_infinite_weight():
    new, old = tensors(p=[-math.inf, 1]), tensors(p=[-math.inf, 0])
    identical(gtx.incremental_update(new, old, 0.25), tensors(p=[-math.inf, 0.25]))


@every_way
def test_a_probe_sees_an_infinite_weight(way):
    run = way(gtx.chain(gtx.track_norm("weights", of="params"), gtx.sgd()), tensors(p=[math.inf]))
    run.step(tensors(p=[1]))
    assert run.metrics()["weights"] == math.inf


@every_way
def test_a_micro_batch_of_no_weight_adds_nothing(way):
    run = way(gtx.accumulate(gtx.sgd(1.0), 2), tensors(p=0))
    run.step(tensors(p=math.nan), weight=0)
    assert run.step(tensors(p=2), weight=3)["p"] == -2
