"""Opens the files that `record.py` saved."""

import functools
import json
import tarfile
import tempfile
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

from tests.released import record

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ("b5bff23", "fe6e140")


def listed(release, name):
    return json.loads((FIXTURES / release / f"{name}.json").read_text())


@functools.cache
def saved(release, name):
    """All tests share the result, so they must copy what they change."""
    return record.load(FIXTURES / release, name)


@functools.cache
def _unpacked(archive):
    scratch = tempfile.TemporaryDirectory()  # The cache keeps it until the process ends.
    with tarfile.open(archive) as files:
        files.extractall(scratch.name, filter="data")
    return scratch


def distributed(release, name):
    """The folder of a distributed checkpoint."""
    archive = FIXTURES / release / "distributed.tar.xz"
    return Path(_unpacked(archive).name if archive.exists() else FIXTURES / release) / name


def load_distributed(folder, model, opt, options=None, key=None, planner=None):
    """As a program resumes. `key` picks a run from a checkpoint that holds several."""
    states = record.states_of(model, opt, options)
    dcp.load(states if key is None else {key: states}, checkpoint_id=folder, planner=planner)
    set_state_dict(
        model,
        opt,
        model_state_dict=states["model"],
        optim_state_dict=states["opt"],
        options=options,
    )
