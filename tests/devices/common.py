"""Runs on an accelerator, beside a direct run on the CPU."""

import importlib
import warnings
from contextlib import contextmanager
from functools import partial

import optree
import torch

from tests.ways import Adapter, InPlace, Pure, close, random_tree

F32 = torch.float32
WAYS = {
    "pure": Pure,
    "pure-fused": partial(Pure, fused=True),
    "inplace": partial(InPlace, fused=None),
    "adapter": partial(Adapter, fused=None),
}
#: `inplace_step` has the adapter's programs, so the tests of every row leave it out.
BOTH = {name: WAYS[name] for name in ("pure", "adapter")}


def on(device, tree):
    return optree.tree_map(lambda t: t.detach().to(device) if torch.is_tensor(t) else t, tree)


def start(device="cpu"):
    return on(device, random_tree(dtype=F32))


def agree(actual, expected, tol=2e-5):
    close(on("cpu", actual), on("cpu", expected), tol)


def tolerance(row):
    """A last bit can tip a stochastic rounding, and decompositions and line searches magnify it."""
    return 2e-2 if row.narrow else 1e-3 if row.refuses else 2e-5


def second(device):
    """Another device, of the same kind if there is one."""
    several = torch.get_device_module(device).device_count() > 1
    return torch.device(device.type, 1) if several else torch.device("cpu")


def strict():
    return importlib.import_module("tests.devices.strict")


def simulate_graphs(monkeypatch):
    """Let `gradtx.check` capture steps on the simulated device."""

    def captured(work, device):
        with strict().Graph() as graph:
            work()
        return graph.replay

    monkeypatch.setattr("gradtx.check.running.has_graphs", lambda device: True)
    monkeypatch.setattr("gradtx.check.running.captured", captured)


@contextmanager
def waits(device):
    """Yields a list that has an entry for each time that the host waited for the device."""
    if device.type == "strict":
        with strict().waits() as log:
            yield log
        return
    log = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield log
    finally:
        torch.cuda.set_sync_debug_mode("default")
    log += [(str(w.message), w.filename) for w in caught if "synchronizing" in str(w.message)]
