"""Schedules against the real Optax."""

import inspect
import math

import jax
import optax
import pytest
import torch
from omegaconf import OmegaConf

import gradtx as gtx

jax.config.update("jax_enable_x64", True)

CYCLES = [
    {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 3, "decay_steps": 10},
    {"init_value": 0.1, "peak_value": 0.5, "warmup_steps": 0, "decay_steps": 20, "end_value": 0.1},
]
CASES = [
    ("linear_schedule", (1.0, 0.1, 10), {}),
    ("linear_schedule", (0.0, 2.0, 10), {"transition_begin": 5}),
    ("linear_schedule", (1.0, 0.1, 0), {}),
    ("cosine_decay_schedule", (1.0, 20), {}),
    ("cosine_decay_schedule", (0.5, 20), {"alpha": 0.1, "exponent": 1.5}),
    ("warmup_cosine_decay_schedule", (0.0, 1.0, 5, 20), {}),
    ("warmup_cosine_decay_schedule", (0.1, 1.0, 0, 20), {"end_value": 0.2, "exponent": 2.0}),
    ("linear_schedule", (1.0, 0.1, 10, -5), {}),
    ("linear_schedule", (1.0, 0.1, -3), {}),
    ("cosine_decay_schedule", (1.0, 20), {"exponent": 0.0}),
    ("constant_schedule", (0.3,), {}),
    *[("polynomial_schedule", (1.0, 0.1, power, 10), {}) for power in (0, 0.5, 2)],
    *[
        ("polynomial_schedule", (0.1, 1.0, 3, *steps), {})
        for steps in ((9, 4), (9, -4), (0,), (-1,))
    ],
    *[
        (name, (*start, steps, rate), options)
        for name, start in [
            ("exponential_decay", (1.0,)),
            ("warmup_exponential_decay_schedule", (0.1, 1.0, 6)),
        ]
        for steps, rate, options in [
            (7, 0.5, {}),
            (7, 0.5, {"transition_begin": 5, "staircase": True}),
            (7, 0.5, {"transition_begin": -5, "end_value": 0.1}),
            (7, 0.5, {"end_value": 2.0}),
            (7, 1.5, {"end_value": 3.0}),
            (7, 1.0, {"end_value": 0.5}),
            (7, 0.0, {"end_value": 0.5}),
            (0, 0.5, {"end_value": 2.0}),
            (-1, 0.5, {}),
        ]
    ],
    *[
        (name, (*start, scales), {})
        for name, start in [
            ("piecewise_constant_schedule", (0.7,)),
            ("piecewise_interpolate_schedule", ("linear", 0.7)),
            ("piecewise_interpolate_schedule", ("cosine", 0.7)),
        ]
        for scales in (None, {}, {30: 0.1, 10: 3.0}, {0: 2.0, 1: 0.5, 20: 0.0})
    ],
    *[
        (name, (steps, 2.0), options)
        for name in ("linear_onecycle_schedule", "cosine_onecycle_schedule")
        for steps, options in [
            (41, {}),
            (1, {}),
            (30, {"pct_start": 0.0}),
            (30, {"pct_start": 0.5, "div_factor": 4.0, "final_div_factor": 10.0}),
        ]
    ],
    *[("linear_onecycle_schedule", (30, 2.0), {"pct_final": share}) for share in (0.6, 1.0)],
    ("sgdr_schedule", (CYCLES,), {}),
    ("sgdr_schedule", (CYCLES[:1],), {}),
    ("warmup_constant_schedule", (0.1, 1.0, 10), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CASES)
@pytest.mark.cases(30)
def test_matches_optax(name, args, kwargs):
    ours, theirs = (getattr(library, name)(*args, **kwargs) for library in (gtx, optax.schedules))
    assert eval(repr(ours), vars(gtx)) == ours
    for step in range(50):
        value = ours(torch.tensor(step, dtype=torch.float64))
        assert value.dtype == torch.float64
        assert value.item() == pytest.approx(float(theirs(step)), abs=1e-12)


def test_a_users_schedule_gets_the_count_as_a_float64_tensor():
    seen = []
    tx, p = gtx.sgd(lambda step: seen.append(step) or 0.1), torch.ones(1)
    state = tx.init(p)
    seen.clear()
    for _ in range(2):
        _, state = tx.update(None, state, p)
    assert seen == [0, 1] and {(s.dtype, s.ndim) for s in seen} == {(torch.float64, 0)}


def values(schedule, steps=12):
    return pytest.approx([schedule(step).item() for step in range(steps)], abs=1e-12)


@pytest.mark.parametrize("name", [n for n in dir(optax.schedules) if n.islower() and n[0] != "_"])
def test_has_optaxs_arguments_and_defaults(name):
    def arguments(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.default) for p in parameters]

    assert name.startswith("inject_") or arguments(gtx) == arguments(optax.schedules)


@pytest.mark.parametrize("boundaries", [[3, 8], [0, 4], [5, 5]])
def test_join_matches_optax(boundaries):
    ours, theirs = (
        lib.join_schedules(
            [
                lib.linear_schedule(0.0, 1.0, 4),
                lambda t: 2.0 + t,
                lib.cosine_decay_schedule(1.0, 9),
            ],
            boundaries,
        )
        for lib in (gtx, optax.schedules)
    )
    assert [float(theirs(step)) for step in range(12)] == values(ours)


@pytest.mark.parametrize(
    ("kind", "left"),
    [
        ("linear", lambda done: 1 - done),
        ("cosine", lambda done: (1 + math.cos(math.pi * done)) / 2),
        ("1-sqrt", lambda done: 1 - math.sqrt(done)),
    ],
)
def test_warmup_stable_decay(kind, left):
    expected = [0, 1, 2, 2, 2, *(0.5 + 1.5 * left(t / 4) for t in range(4)), 0.5, 0.5, 0.5]
    assert expected == values(gtx.warmup_stable_decay_schedule(0.0, 2.0, 2, 3, 4, 0.5, kind))


def test_inverse_sqrt():
    expected = [0, 1, *(2 * math.sqrt(2 / t) for t in range(2, 12))]
    assert expected == values(gtx.inverse_sqrt_schedule(0.0, 2.0, 2))
    assert [t**-0.5 for t in range(1, 13)] == values(gtx.inverse_sqrt_schedule(0.0, 1.0, 0))
    assert gtx.inverse_sqrt_schedule(0.0, 1.0, 2, timescale=10)(32) == 0.5


def test_no_warmup_starts_at_the_peak():
    assert [1.0] * 12 == values(gtx.warmup_constant_schedule(0.0, 1.0, 0))


def test_growth_behind_its_ceiling_has_finite_derivatives():
    def value(h):
        return gtx.exponential_decay(h, 1, 1 + h, end_value=3 * h)(10**6)

    assert torch.func.grad(value)(torch.tensor(1.0)) == 3


def test_containers_are_copied_and_may_come_from_a_config():
    config = OmegaConf.create({"scales": {5: 0.5}, "cycles": CYCLES, "at": [2], "of": [1.0, 2.0]})
    plain = OmegaConf.to_container(config)

    def built(c):
        return (
            gtx.piecewise_constant_schedule(1.0, c["scales"]),
            gtx.sgdr_schedule(c["cycles"]),
            gtx.join_schedules(c["of"], c["at"]),
        )

    expected = repr(built(plain))
    for source in (config, plain):
        schedules = built(source)
        source["scales"][5] = source["cycles"][0]["peak_value"] = source["at"][0] = 9
        assert repr(schedules) == expected
    assert gtx.piecewise_constant_schedule(1.0, {"5": 0.5}) == schedules[0]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("linear_schedule", (1.0, 0.0, 2.5), "transition_steps must be a whole"),
        ("piecewise_constant_schedule", (1.0, {3: -1.0}), r"scales\[3\] must be in"),
        ("piecewise_constant_schedule", (1.0, [3]), "must be a dict"),
        ("piecewise_constant_schedule", (1.0, {-1: 0.5}), "step 0 or later"),
        ("piecewise_interpolate_schedule", ("cubic", 1.0), "interpolate_type"),
        ("join_schedules", ([1.0, 2.0], [1, 2]), "one boundary for each"),
        ("join_schedules", ([1.0, 2.0, 3.0], [5, 2]), "must not decrease"),
        ("join_schedules", ([gtx.reduce_on_plateau(1.0)], []), "around a schedule"),
        ("linear_onecycle_schedule", (10, 1.0, 0.9), "below pct_final"),
        ("cosine_onecycle_schedule", (10, 1.0, 30), "pct_start"),
        ("sgdr_schedule", ([],), "one or more"),
        ("sgdr_schedule", ([CYCLES[0], {"peak": 1.0}],), r"cosine_kwargs\[1\].*peak"),
    ],
)
def test_bad_arguments_are_named(name, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(gtx, name)(*args)
