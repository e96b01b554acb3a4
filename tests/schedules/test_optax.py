"""Schedules against the real Optax."""

import jax
import optax
import pytest
import torch

import gradtx as gtx

jax.config.update("jax_enable_x64", True)

CASES = [
    ("linear_schedule", (1.0, 0.1, 10), {}),
    ("linear_schedule", (0.0, 2.0, 10), {"transition_begin": 5}),
    ("linear_schedule", (1.0, 0.1, 0), {}),
    ("cosine_decay_schedule", (1.0, 20), {}),
    ("cosine_decay_schedule", (0.5, 20), {"alpha": 0.1, "exponent": 1.5}),
    ("warmup_cosine_decay_schedule", (0.0, 1.0, 5, 20), {}),
    ("warmup_cosine_decay_schedule", (0.1, 1.0, 0, 20), {"end_value": 0.2, "exponent": 2.0}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CASES)
def test_matches_optax(name, args, kwargs):
    ours, theirs = (getattr(library, name)(*args, **kwargs) for library in (gtx, optax.schedules))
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
