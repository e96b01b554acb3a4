"""Each run of `runs.py` opens from each of the forms that fe6e140 saved, and goes on."""

import copy

import pytest
import torch

import gradtx as gtx
from tests.released import record
from tests.released.files import distributed, load_distributed, saved
from tests.released.old_noise import draw_as_released
from tests.released.runs import EMBEDDINGS, FORMS, RUNS, STEPS, pure_weights, weights
from tests.ways import cloned, identical

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
RELEASE = "fe6e140"


def recorded(name, form):
    """What was `saved`, and the run's `weights` both `at_save` and after the `next` step."""
    return saved(RELEASE, "forms")[name][form]


def agree(name, actual, expected):
    # Muon iterates in bfloat16, whose products round differently from one processor to the next.
    tolerance = {"rtol": 0, "atol": 5e-5} if name in EMBEDDINGS else {}
    torch.testing.assert_close(actual, expected, **tolerance)


def opened(name, form, planner=None):
    """An optimizer that has resumed from a form other than the functional one."""
    run, old = RUNS[name], recorded(name, form)
    if form == "pickle":
        return record.unpickled(old["saved"])
    tx = run.make(matrices=lambda path, leaf: leaf.ndim == 2) if name in EMBEDDINGS else run.make()
    if form == "checkpoint":
        opt = gtx.Optimizer(run.model(old["at_save"]["params"]), tx)
        opt.load_state_dict(copy.deepcopy(old["saved"]))
        return opt
    model = run.model()
    opt = gtx.Optimizer(model, tx)
    options = record.FLATTENED if form == "dcp_flattened" else None
    load_distributed(distributed(RELEASE, old["saved"]), model, opt, options, planner=planner)
    return opt


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("form", [form for form in FORMS if form != "functional"])
def test_an_optimizer_goes_on(name, form, monkeypatch):
    draw_as_released(name, monkeypatch)
    opt, old = opened(name, form), recorded(name, form)
    identical(weights(opt)["params"], old["at_save"]["params"])
    agree(name, weights(opt), old["at_save"])
    RUNS[name].train(opt, [STEPS])
    agree(name, weights(opt), old["next"])


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_run_that_gave_embeddings_to_muon_is_told_to_say_so(name):
    opt = gtx.Optimizer(RUNS[name].model(), RUNS[name].make())
    with pytest.raises(ValueError, match=r"matrices=lambda path, leaf: leaf.ndim == 2"):
        opt.load_state_dict(recorded(name, "checkpoint")["saved"])


@pytest.mark.parametrize("name", RUNS)
def test_a_functional_state_goes_on(name, monkeypatch):
    draw_as_released(name, monkeypatch)
    run, old = RUNS[name], recorded(name, "functional")
    tx, state, params = run.make(), cloned(old["saved"]), old["at_save"]["params"]
    agree(name, pure_weights(tx, state, params), old["at_save"])
    state, params = run.train_purely(tx, state, params, [STEPS])
    agree(name, pure_weights(tx, state, params), old["next"])


@pytest.mark.parametrize("form", [form for form in FORMS if form != "functional"])
def test_an_old_private_key_is_dropped(form):
    name = "dpsgd-seed" if form == "pickle" else "dpsgd-no_seed"
    first, second = opened(name, form), opened(name, form)
    assert "/seed" not in repr(first.state_dict()) and "seed=7" not in repr(first)
    for opt in (first, second):
        RUNS[name].train(opt, [STEPS])
    ours, theirs = weights(first)["params"], weights(second)["params"]
    assert not any(torch.equal(ours[path], theirs[path]) for path in ours)
