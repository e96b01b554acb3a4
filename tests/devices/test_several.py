"""Triton's kernels on two GPUs and in a graph. On the simulated device they are interpreted."""

from functools import partial

import pytest

import gradtx as gtx
from gradtx.backends.triton import jit
from gradtx.backends.triton.kernel import CHUNK
from gradtx.check.running import expected_of
from gradtx.check.trials import trials
from gradtx.check.verdicts import verdict_on
from tests.devices.common import F32, agree, second, simulate_graphs, strict, waits
from tests.ways import Adapter, InPlace, Pure, case, gradients, random_tree

pytest.importorskip("triton", reason="Triton is built for Linux only")

#: The leaves take turns on the two devices. Each has one of several chunks, or of several slices.
SHAPES = {"a": (7, 5), "b": (2, CHUNK // 2 + 3), "c": (2100, 3), "d": (2100, 2)}
CHAINS = {
    "sums": gtx.chain(gtx.clip_by_global_norm(30.0), gtx.lars(100.0)),
    "maxima": gtx.chain(gtx.clip_by_global_norm(1.0, norm_type="inf"), gtx.sm3(0.1)),
}


@pytest.fixture
def device(accelerator, monkeypatch):
    if accelerator.type == "cuda":
        return accelerator
    if accelerator.type != "strict" or not strict().has_float64:
        pytest.skip("Triton has no kernels for this device")
    real = jit.Kernel.__call__

    def launch(kernel, programs, *tensors):
        strict().launch(partial(real, kernel, programs), kernel._device, tensors)

    monkeypatch.setattr(jit.Kernel, "__call__", launch)
    monkeypatch.setattr("gradtx.program.choice._backend_for", lambda *_: "triton")
    simulate_graphs(monkeypatch)
    return accelerator


@pytest.mark.parametrize(
    ("name", "way"),
    [case("sums", Adapter, id="sums", usual=True), case("maxima", InPlace, id="axes", usual=False)],
)
def test_every_gpus_leaves_get_the_kernels(name, way, device, monkeypatch):
    devices, passes, real = [device, second(device)], set(), jit.Kernel.__call__
    if devices[1].type == "cpu":
        pytest.skip("it needs two GPUs")

    def spread(tree):
        return {path: leaf.to(devices[n % 2]) for n, (path, leaf) in enumerate(tree.items())}

    def launch(kernel, programs, *tensors):
        if "table" in kernel._function.arg_names:
            passes.add(tensors[0].device)
        real(kernel, programs, *tensors)

    monkeypatch.setattr(jit.Kernel, "__call__", launch)
    tx, start = CHAINS[name], random_tree(SHAPES, F32)
    reference, run = Pure(tx, start), way(tx, spread(start), "triton")
    for step, grads in enumerate(gradients(2, SHAPES, F32, gaps=False)):
        placed = spread(grads)
        with waits(device) as log:
            run.step(placed)
        assert not (step and log)
        agree(run.params, reference.step(grads))
    agree(run.metrics(), reference.metrics())
    assert passes == set(devices) and "foreach" not in tx.explain(spread(start), fused="triton")


def test_the_kernels_pass_the_checks_replay(device):
    [trial] = [trial for trial in trials() if trial.setting == "graph"]
    verdict = verdict_on(trial, expected_of(trial), "triton", device)
    assert verdict.word == "ok", verdict.detail
