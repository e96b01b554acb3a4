"""Programs and files from each release keep working. `record.py` made the fixtures."""

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner

import gradtx as gtx
from tests.catalogue import ROWS
from tests.released import record
from tests.released.files import RELEASES, distributed, listed, load_distributed, saved
from tests.released.old_noise import OLD_SEEDS, draw_as_released
from tests.released.runs import named_params
from tests.ways import UNFUSED, Adapter, Pure, cloned, close, identical, over

pytestmark = pytest.mark.cpu_only
every_release = pytest.mark.parametrize("release", RELEASES)
every_saved_row = pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in listed(release, "stages")],
)


@every_release
def test_stages_keep_their_names(release):
    stages = listed(release, "stages")
    assert {name: record.stage_names(ROWS[name].tx) for name in stages} == stages


@every_release
def test_every_call_still_means_the_same(release):
    signatures = record.signatures()
    for name, released in listed(release, "signatures").items():
        # `fused=False` still means what it did, but the default is now to choose by device.
        released = [[n, kind, "None" if n == "fused" else default] for n, kind, default in released]
        if name in OLD_SEEDS:  # With no seed, the key is now the operating system's.
            released = [[n, kind, "None" if n == "seed" else d] for n, kind, d in released]
        if name.endswith(".update"):  # The parameters may now be left out.
            released = [[n, kind, "None" if n == "params" else d] for n, kind, d in released]
        now = signatures[name]
        added = [p for p in now if p[0] not in [old[0] for old in released]]
        assert [p for p in now if p not in added] == released, name
        for parameter in added:
            assert parameter[1] == "KEYWORD_ONLY" and "_empty" not in parameter[2], name


@every_saved_row
@over(UNFUSED, usual=("pure", "adapter"))
@pytest.mark.cases(200)
def test_a_saved_run_goes_on(release, name, way, monkeypatch):
    draw_as_released(name, monkeypatch)
    row, old = ROWS[name], saved(release, "runs")[name]
    run = way(row.tx, old["params"])
    if way is Adapter:
        run.opt.load_state_dict(old["checkpoint"])
        now = run.opt.state_dict()["state"]
        for entry in now.values():
            entry.pop("training_weights", None)
        identical(now, old["checkpoint"]["state"])
    else:
        run.state = cloned(old["state"])
    close(run.step(record.gradients_of(row)[-1], **row.inputs), old["next"], 1e-9)


@pytest.mark.parametrize("name", listed("fe6e140", "stages"))
def test_a_pickled_chain_goes_on(name, monkeypatch):
    draw_as_released(name, monkeypatch)
    row, old = ROWS[name], saved("fe6e140", "runs")[name]
    run = Pure(record.unpickled(saved("fe6e140", "chains")[name]), old["params"])
    run.state = cloned(old["state"])
    close(run.step(record.gradients_of(row)[-1], **row.inputs), old["next"], 1e-9)


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in saved(release, "pickles")],
)
def test_a_pickled_optimizer_goes_on(release, name):
    old = saved(release, "pickles")[name]
    found = record.unpickled(old["file"])
    objects = found if isinstance(found, tuple) else (found,)
    close(record.advance(objects, [record.STEPS]), old["next"])


def test_a_pickled_optimizer_still_steps_in_backward():
    opt = record.unpickled(saved("fe6e140", "pickles")["in_backward"]["file"])
    params = opt.param_groups[0]["params"]
    sum(p.sum() for p in params).backward()
    assert sum(p.grad is not None for p in params) == 1  # The smallest waits for step().


def test_a_pickled_step_with_a_required_input_still_runs():
    step = record.unpickled(saved("fe6e140", "others")["inplace_step"])
    params = {"w": torch.ones(2)}
    state = gtx.transform(record.no_state, record.boosted).init(params)
    close(step({"w": torch.ones(2)}, state, params, boost=0.25)[0], {"w": [0.75, 0.75]})


def test_a_pickled_deterministic_loss_still_runs():
    loss = record.unpickled(saved("fe6e140", "others")["deterministic"])
    identical(loss.value_and_grad(torch.full((2,), 3.0)), (torch.tensor(6.0), torch.ones(2)))


def test_a_pickled_private_optimizer_with_no_seed_still_steps():
    opt = record.unpickled(saved("fe6e140", "others")["private class"])
    assert "seed" not in opt.defaults
    params = named_params(opt)
    expected = {path: p.detach() - 0.5 for path, p in params.items()}
    opt.step(per_example_grads={path: p.new_ones(2, *p.shape) for path, p in params.items()})
    close(params, expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", record.SHARDED)
@pytest.mark.parametrize(
    ("release", "layout"),
    [("b5bff23", "sharded"), ("fe6e140", "sharded"), ("fe6e140", "flattened")],
)
def test_a_checkpoint_from_two_ranks_goes_on_in_one(release, layout, name):
    model = record.model()
    opt = gtx.Optimizer(model, record.SHARDED[name])
    options = record.FLATTENED if layout == "flattened" else None
    # The changelog's step for a chain with evaluation weights.
    planner = DefaultLoadPlanner(allow_partial_load="evaluating" in opt.param_groups[0]["gradtx"])
    load_distributed(distributed(release, layout), model, opt, options, name, planner)
    close(record.train(opt, [record.STEPS]), saved(release, "sharded_next")[name])
