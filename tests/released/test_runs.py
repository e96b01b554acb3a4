"""Each run of `runs.py` opens from each of the forms that fe6e140 saved, and goes on."""

import copy
import math

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import gradtx as gtx
from tests.released import record
from tests.released.files import distributed, load_distributed, saved
from tests.released.old_noise import draw_as_released
from tests.released.runs import (
    EMBEDDINGS,
    FORMS,
    RUNS,
    SIXTEEN_BIT_WEIGHTS,
    STEPS,
    pure_weights,
    weights,
)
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


#: For each run, the int8 slots that are now kept in float32.
NOW_EXACT = {
    "centered_rmsprop-int8_state": ("scale_by_rms/",),
    "shampoo-int8_state": ("scale_by_shampoo/gram", "scale_by_shampoo/root"),
    "soap-int8_state": ("scale_by_soap/m", "scale_by_soap/gram", "scale_by_soap/basis"),
}
#: The runs that have state which the release did not keep.
EVALUATED = [name for name in RUNS if name.startswith(("schedule_free", "average_params"))]
GROWN = [*SIXTEEN_BIT_WEIGHTS, *EVALUATED, *[name for name in RUNS if name.endswith("-scheduled")]]
#: It is refused now, and goes on with 32 bits.
COARSE = "prodigy-24_bit_masters"
SAVED_FORMS = [form for form in FORMS if form != "functional"]


def chain_for(name):
    if name in EMBEDDINGS:
        return RUNS[name].make(matrices=lambda path, leaf: leaf.ndim == 2)
    return RUNS["prodigy-32_bit_masters" if name == COARSE else name].make()


def make_room_for_scales(model, opt, slots):
    get_optimizer_state_dict(model, opt)
    for entry in opt.state.values():
        for key in [key for key in entry if key.startswith(slots) and entry[key].ndim]:
            entry[key + "#scale"] = torch.zeros(math.ceil(entry[key].numel() / 64))


def load(name, form, model, opt, partial):
    options = record.FLATTENED if form == "dcp_flattened" else None
    folder = distributed(RELEASE, recorded(name, form)["saved"])
    planner = DefaultLoadPlanner(allow_partial_load=partial)
    load_distributed(folder, model, opt, options, planner=planner)


def opened(name, form, **options):
    """An optimizer that has resumed from one of `SAVED_FORMS`, by the changelog's steps."""
    run, old = RUNS[name], recorded(name, form)
    if form == "pickle":
        opt = record.unpickled(old["saved"])
        if name == COARSE:
            assert not opt.set_chain(chain_for(name))
        return opt
    if form == "checkpoint":
        opt = gtx.Optimizer(run.model(old["at_save"]["params"]), chain_for(name), **options)
        opt.load_state_dict(copy.deepcopy(old["saved"]))
        return opt
    model = run.model()
    opt = gtx.Optimizer(model, chain_for(name), **options)
    if name in NOW_EXACT:
        make_room_for_scales(model, opt, NOW_EXACT[name])
    load(name, form, model, opt, partial=name in (EVALUATED if options else (*GROWN, COARSE)))
    return opt


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.cases(60)
def test_an_optimizer_goes_on(name, form, monkeypatch):
    draw_as_released(name, monkeypatch)
    opt, old = opened(name, form), recorded(name, form)
    identical(weights(opt)["params"], old["at_save"]["params"])
    if name == COARSE:  # A distributed load keeps the count of 255ths of a gap, as 256ths.
        torch.testing.assert_close(weights(opt), old["at_save"], rtol=2**-15, atol=0)
    else:
        agree(name, weights(opt), old["at_save"])
    RUNS[name].train(opt, [STEPS])
    found, expected = weights(opt), dict(old["next"])
    if name in SIXTEEN_BIT_WEIGHTS or name == COARSE:  # The masters keep more than the release did.
        del found["masters"], expected["masters"]
    agree(name, found, expected)


@pytest.mark.parametrize("name", SIXTEEN_BIT_WEIGHTS)
@pytest.mark.parametrize("form", ["checkpoint", "dcp_plain", "dcp_flattened"])
def test_with_masters_turned_off_it_goes_on_as_it_was(name, form):
    opt = opened(name, form, master_weights=False)
    RUNS[name].train(opt, [STEPS])
    agree(name, weights(opt), recorded(name, form)["next"])


@pytest.mark.parametrize("name", ["adamw-bfloat16_weights", "ema-scheduled"])
@pytest.mark.parametrize("form", ["dcp_plain", "dcp_flattened"])
def test_what_the_file_lacks_does_not_stay_from_an_earlier_run(name, form):
    model, fresh = RUNS[name].model(), opened(name, form)
    opt = gtx.Optimizer(model, chain_for(name))
    RUNS[name].train(opt, range(2))
    load(name, form, model, opt, partial=True)
    for one in (opt, fresh):
        RUNS[name].train(one, [STEPS])
    identical(weights(opt), weights(fresh))


@pytest.mark.parametrize("name", NOW_EXACT)
def test_int8_levels_are_not_taken_for_values(name):
    model = RUNS[name].model()
    with pytest.raises(ValueError, match="left their scales out"):
        load(name, "dcp_plain", model, gtx.Optimizer(model, chain_for(name)), partial=False)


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


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_an_old_private_key_is_dropped(form):
    name = "dpsgd-seed" if form == "pickle" else "dpsgd-no_seed"
    first, second = opened(name, form), opened(name, form)
    assert "/seed" not in repr(first.state_dict()) and "seed=7" not in repr(first)
    for opt in (first, second):
        RUNS[name].train(opt, [STEPS])
    ours, theirs = weights(first)["params"], weights(second)["params"]
    assert not any(torch.equal(ours[path], theirs[path]) for path in ours)
