"""Presets, stages and wrappers against the real Optax."""

import inspect

import optax
import pytest
import torch

import gradtx as gtx
from gradtx.core import spelling
from tests.peers import RANKS, matches_optax, to_jax, to_torch
from tests.ways import Adapter, Pure, Together, case, close, gradients, random_tree

MASK = {path: len(shape) > 1 for path, shape in RANKS.items()}
BETAS, EPS, ROOT = {"betas": (0.7, 0.8)}, {"eps": 1e-2}, {"eps_root": 1e-2}
DECAY = {"weight_decay": 0.1, "mask": MASK}
ADAM = [BETAS, EPS, ROOT, DECAY]
MOMO = [
    EPS,
    {"lower_bound": -3.0},
    {"weight_decay": 0.1},
    {"adapt_lower_bound": True, "lower_bound": -9.0},
]

# Each preset runs with its defaults, and with each of these changes.
PRESETS = {
    "adabelief": [*ADAM, {"nesterov": True}],
    "adamaxw": [BETAS, EPS, DECAY],
    "adan": [{"betas": (0.7, 0.8, 0.6)}, *ADAM[1:]],
    "fromage": [{"min_norm": 3.0}],
    "lamb": ADAM,
    "lars": [
        DECAY,
        EPS,
        {"trust_coefficient": 0.1, "trust_ratio_mask": MASK},
        {"momentum": 0.5, "nesterov": True},
    ],
    "lion": [BETAS, DECAY],
    "nadamw": [*ADAM, {"nesterov": False}],
    "novograd": [*ADAM[:3], {"weight_decay": 0.1}],
    "optimistic_adam": [*ADAM[:3], {"alpha": 0.5, "beta": 0.3}, {"nesterov": False}],
    "optimistic_gradient_descent": [{"alpha": 0.5, "beta": 0.3}],
    "polyak_sgd": [
        {"lr": 0.1},
        {"scaling": 0.5},
        EPS,
        {"f_min": 5.0, "variant": "sps+"},
        {"f_min": -1.0},
    ],
    "sign_sgd": [],
    "signum": [{"beta": 0.5}],
    "yogi": [BETAS, EPS],
    "acprop": ADAM,
    "ademamix": [{"betas": (0.7, 0.8, 0.9), "alpha": 2.0}, *ADAM[1:]],
    "simplified_ademamix": [*ADAM, {"alpha": 2.0}],
    "adopt": [
        BETAS,
        {"eps": 0.5},
        {"nesterov": True},
        {"use_clipping": False},
        {"clip_value_fn": lambda t: t / 20},
    ],
    "cocob": [{"lr": 0.5, "alpha": 10.0}, EPS, DECAY],
    "dadapt_adamw": [BETAS, EPS, DECAY, {"lr": 0.5, "estim_lr0": 1e-3}],
    "dog": [
        {"init_step": ("distance", 0.1)},
        {"init_step": ("learning_rate", 0.1), "lr": 0.5},
        EPS,
        DECAY,
    ],
    "dowg": [{"init_estim_sq_dist": 0.1, "lr": 0.5}, EPS, DECAY],
    "madgrad": [{"momentum": 0.5}, EPS, {"weight_decay": 0.1}],
    "momo": [{"beta": 0.5, "lr": 0.2}, *MOMO[1:]],
    "momo_adam": [{**BETAS, "lr": 5.0}, *MOMO],
    "prodigy": [
        BETAS,
        EPS,
        DECAY,
        {"beta3": 0.8, "estim_lr0": 1e-3, "estim_lr_coef": 0.5},
        {"safeguard_warmup": True, "lr": 0.5},
    ],
    "schedule_free_sgd": [
        {"lr": 0.3, "warmup_steps": 8},
        {"b1": 0.5, "weight_decay": 0.1},
        {"warmup_steps": 8, "weight_lr_power": 1.0},
    ],
    "schedule_free_adamw": [
        BETAS,
        EPS,
        {"weight_decay": 0.1},
        {"warmup_steps": 8, "weight_lr_power": 1.0},
    ],
}


def cases_of(name, changes):
    """The defaults. Each change alone, and all of them at once, are exhaustive."""
    yield case(name, {}, id=name, usual=True)
    at_once = {key: value for options in changes for key, value in options.items()}
    if len(changes) > 1:
        yield case(name, at_once, id=f"{name}-all", usual=False)
    for options in changes:
        yield case(name, options, id=f"{name}-{'-'.join(options)}", usual=False)


CASES = [one for name, changes in PRESETS.items() for one in cases_of(name, changes)]


def optax_twin(name, options):
    name = {"optimistic_adam": "optimistic_adam_v2"}.get(name, name)
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    takes, theirs = inspect.signature(make).parameters, {}
    others = {"lr": ["learning_rate", "max_learning_rate"], "mask": ["mask", "weight_decay_mask"]}
    for key, value in options.items():
        if key == "betas" and key not in takes:
            theirs |= dict(zip(("b1", "b2", "b3"), value))
        else:
            theirs[next(k for k in others.get(key, [key]) if k in takes)] = value
    return make(**theirs)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_preset_matches_optax(name, options):
    preset = getattr(gtx, name)
    if inspect.signature(preset).parameters["lr"].default is inspect.Parameter.empty:
        options = {"lr": 0.01, **options}
    loss = name.startswith(("polyak", "momo"))
    run, state, params = matches_optax(
        Pure, preset(**options), optax_twin(name, options), loss=loss
    )
    if name.startswith("schedule_free"):
        close(
            run.evaluated(), to_torch(optax.contrib.schedule_free_eval_params(state, params)), 1e-9
        )


def odd(step):
    return step % 2 == 1


STAGES = {
    "scale": lambda lib: lib.scale(0.5),
    "scale_by_schedule": lambda lib: lib.scale_by_schedule(
        lambda step: 1 / (1 + step * 2.0) if lib is gtx else 1 / (1 + step.astype(float) * 2)
    ),
    "scale_by_trust_ratio": lambda lib: lib.scale_by_trust_ratio(0.5, 0.3, 0.1),
    "clip": lambda lib: lib.clip(0.5),
    "clip_by_block_rms": lambda lib: lib.clip_by_block_rms(0.5),
    "ema": lambda lib: lib.ema(0.7),
    "ema without debias": lambda lib: lib.ema(0.7, debias=False),
    "normalize_by_update_norm": lambda lib: lib.normalize_by_update_norm(2.0, 0.1),
    "smooth lion": lambda lib: lib.scale_by_lion(mode="smooth", smooth_beta=2.0),
    "refined lion": lambda lib: lib.scale_by_lion(mode="refined"),
    "yogi": lambda lib: lib.scale_by_yogi(eps_root=0.1, initial_accumulator_value=0.5),
    "conditionally_transform": lambda lib: lib.conditionally_transform(lib.ema(0.7), odd),
}
OTHERS = {
    **{
        name: lambda lib, make=make: lib.chain(make(lib), lib.sgd(0.1))
        for name, make in STAGES.items()
    },
    "keep_params_nonnegative": lambda lib: lib.chain(lib.sgd(0.5), lib.keep_params_nonnegative()),
    "conditionally_mask": lambda lib: lib.conditionally_mask(lib.adam(0.1), odd),
}
CONTRIB = optax.contrib
PAIRS = {
    **{name: (make(gtx), make(optax)) for name, make in OTHERS.items()},
    "mechanize": (gtx.mechanize(gtx.adam(1.0)), CONTRIB.mechanize(optax.adam(1.0))),
    "mechanize with options": (
        gtx.mechanize(gtx.sgd(1.0), 0.1, 1e-5, 1e-3, 3),
        CONTRIB.mechanize(optax.sgd(1.0), 0.1, 1e-5, 1e-3, 3),
    ),
    "schedule_free": (
        gtx.schedule_free(gtx.lion(0.01), 0.01, 0.8),
        CONTRIB.schedule_free(optax.lion(0.01), 0.01, 0.8),
    ),
    # Optax's variants of names that torch has too.
    "amsgrad": (
        gtx.chain(gtx.scale_by_adam(amsgrad=True, max_after_correction=True), gtx.sgd(0.1)),
        optax.amsgrad(0.1),
    ),
    "nadam": (gtx.nadam(0.1, momentum_decay=1e6), optax.nadam(0.1)),
    "radam": (gtx.radam(0.1, eps=0.1, eps_after_correction=True), optax.radam(0.1, eps=0.1)),
    "adagrad": (
        gtx.adagrad(0.1, initial_accumulator_value=0.1, eps=1e-7, eps_in_sqrt=True),
        optax.adagrad(0.1),
    ),
    "rmsprop": (gtx.rmsprop(0.01, 0.9, eps_in_sqrt=True), optax.rmsprop(0.01)),
    "rmsprop with options": (
        gtx.chain(
            gtx.scale_by_rms(0.9, 0.1, centered=True, bias_correction=True, initial_scale=1.0),
            gtx.scale_by_lr(0.01),
            gtx.trace(0.5),
        ),
        optax.rmsprop(0.01, 0.9, 0.1, 1.0, False, True, 0.5, bias_correction=True),
    ),
}


@pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)
@pytest.mark.cases(12)
def test_a_chain_matches_optax(ours, theirs):
    matches_optax(Adapter, ours, theirs)


def test_lookahead_matches_optax():
    run, theirs = (
        Pure(gtx.lookahead(gtx.adam(0.1), 4, 0.3), random_tree()),
        optax.lookahead(optax.adam(0.1), 4, 0.3),
    )
    params = optax.LookaheadParams.init_synced(to_jax(random_tree()))
    state = theirs.init(params)
    for grads in gradients(50, gaps=False):
        updates, state = theirs.update(to_jax(grads), state, params)
        params = optax.apply_updates(params, updates)
        close(run.step(grads), to_torch(params.fast), 1e-9)


def test_dpsgd_without_noise_matches_optax():
    ours = gtx.dpsgd(0.1, 9.0, 0.0, seed=0, momentum=0.9, nesterov=True)
    ways = Together({"pure": Pure, "adapter": Adapter}, ours, random_tree(RANKS))
    params = to_jax(random_tree(RANKS))
    theirs = CONTRIB.dpsgd(0.1, 9.0, 0.0, key=0, momentum=0.9, nesterov=True)
    state = theirs.init(params)
    for grads in gradients(50, {path: (4, *shape) for path, shape in RANKS.items()}, gaps=False):
        updates, state = theirs.update(to_jax(grads), state, params)
        params = optax.apply_updates(params, updates)
        ways.step(grads)
    ways.reached(to_torch(params), 1e-9)
    for run in ways.runs.values():
        with pytest.raises(ValueError, match="one gradient for each example"):
            run.step({path: torch.ones_like(p) for path, p in run.params.items()})


def test_the_names_that_get_a_hint_are_optaxs_and_not_ours():
    for name in spelling._NAMES:
        assert hasattr(optax, name) or hasattr(optax.contrib, name), name
        assert not hasattr(gtx, name), name
