"""Programs and files from a release keep working. `record.py` made the fixtures."""

import functools
import io
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradtx as gtx
from tests.catalogue import ROWS
from tests.released import record
from tests.ways import Adapter, InPlace, Pure, cloned, close, identical

pytestmark = pytest.mark.cpu_only
RELEASE = Path(__file__).parents[1] / "fixtures" / "b5bff23"
STAGES = json.loads((RELEASE / "stages.json").read_text())
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text())
saved = functools.cache(lambda name: record.load(RELEASE / f"{name}.pt.gz"))


def test_stages_keep_their_names():
    assert {name: record.stage_names(ROWS[name].tx) for name in STAGES} == STAGES


def test_every_call_still_means_the_same():
    signatures = record.signatures()
    for name, released in SIGNATURES.items():
        # `fused=False` still means what it did, but the default is now to choose by device.
        released = [[n, kind, "None" if n == "fused" else default] for n, kind, default in released]
        now = signatures[name]
        added = [p for p in now if p[0] not in [old[0] for old in released]]
        assert [p for p in now if p not in added] == released, name
        for parameter in added:
            assert parameter[1] == "KEYWORD_ONLY" and "_empty" not in parameter[2], name


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("way", [Pure, InPlace, Adapter])
def test_a_saved_run_goes_on(name, way):
    row, old = ROWS[name], saved("runs")[name]
    run = way(row.tx, old["params"])
    if way is Adapter:
        run.opt.load_state_dict(old["checkpoint"])
        identical(run.opt.state_dict()["state"], old["checkpoint"]["state"])
    else:
        run.state = cloned(old["state"])
    close(run.step(record.gradients_of(row)[-1], **row.inputs), old["next"], 1e-9)


@pytest.mark.parametrize("name", ["Optimizer", "wrap"])
def test_a_pickled_optimizer_goes_on(name):
    old = saved("pickles")[name]
    opt = torch.load(io.BytesIO(old["file"]), weights_only=False)
    close(record.train(opt, [record.STEPS]), old["next"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", record.SHARDED)
def test_a_checkpoint_from_two_ranks_goes_on_in_one(name):
    model = record.model()
    opt = gtx.Optimizer(model, record.SHARDED[name])
    states = dict(zip(("model", "opt"), get_state_dict(model, opt)))
    dcp.load({name: states}, checkpoint_id=RELEASE / "sharded")
    set_state_dict(model, opt, model_state_dict=states["model"], optim_state_dict=states["opt"])
    close(record.train(opt, [record.STEPS]), saved("sharded_next")[name])
