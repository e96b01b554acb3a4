"""When Triton's kernels are compiled, what they compile to, and what is said if they cannot be."""

import json
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import gradtx as gtx
from gradtx.backends.triton import jit
from tests.devices.common import F32, on
from tests.devices.test_triton import DEVICE, python_without_the_interpreter
from tests.ways import InPlace, case, cloned, identical, random_tree

pytestmark = pytest.mark.cpu_only

SCHEDULE = gtx.linear_schedule(0.1, 0.0, 9)
CHAINS = {
    "counted on the host": gtx.accumulate(gtx.adamw(SCHEDULE), 2),
    "clipped": gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(lambda step: 0.1)),
    "in batches": gtx.chain(gtx.clip_by_global_norm(1.0), gtx.muon(SCHEDULE)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_failed_compile_changes_nothing(name, monkeypatch):
    """Each compile of a step fails once, and the step is tried until all have passed."""
    real, failed = jit.function, set()

    def function(text):
        if text not in failed:
            failed.add(text)
            raise MemoryError
        return real(text)

    monkeypatch.setattr(jit, "function", function)
    # No other test has these leaves, so none has left its kernels in a cache.
    grads = on(DEVICE, random_tree({f"{name}.weight": (4, 6), "bias": (4,)}, F32))
    run = InPlace(CHAINS[name], grads, "triton")
    before = on("cpu", cloned((run.params, run.state)))
    while True:
        try:
            run.step(grads)
            break
        except MemoryError:
            identical(on("cpu", (run.params, run.state)), before)
    assert len(failed) >= 2


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"need Triton.*fused=None"):
        gtx.Optimizer([torch.ones(1, device=DEVICE)], gtx.sgd(), fused="triton").step()


@pytest.mark.parametrize(
    ("compiler", "error", "message"),
    [
        (None, RuntimeError("Failed to find C compiler"), "need a C compiler.*fused=None"),
        ("no-such-compiler", FileNotFoundError(), "need a C compiler"),
        (sys.executable, subprocess.CalledProcessError(1, "cc"), "Python's headers"),
        (sys.executable, RuntimeError("out of memory"), "^out of memory$"),
    ],
    ids=["none", "wrong name", "no headers", "another fault"],
)
def test_a_missing_c_compiler_is_named(compiler, error, message, monkeypatch):
    class Compiled:
        def __getitem__(self, grid):  # Triton builds a launcher only here.
            raise error

    function = SimpleNamespace(arg_names=[], warmup=lambda **_: Compiled())
    monkeypatch.setattr(jit, "function", lambda text: function)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(warp_size=32))
    monkeypatch.setattr("torch.cuda.device", nullcontext)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    with pytest.raises(RuntimeError, match=message):
        jit.Kernel("", 256, torch.device("cuda"))


#: The most that a thread may take for sm_80.
REGISTERS = {"adamw": 104, "int8": 168, "masters": 168}
PRESETS = "sgd,adamax,adagrad,adadelta,rmsprop,lion,lamb,madgrad,nadam,radam,yogi,adan"


def is_on_totals(kernel):
    """Whether it walks through float64 totals, of which there is one for each row or column."""
    loads = {name for loop in kernel["loops"] for name in loop if name.startswith("ld.")}
    return "ld.global.v2.b64" in loads or loads == {"ld.global.b64"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "chains",
    [
        case("adamw,int8,masters,noise,centralize", id="some", usual=True),
        case("five stages,bfloat16,float16 masters,axes,adafactor", id="others", usual=False),
        case(PRESETS, id="presets", usual=False),
    ],
)
def test_kernels_take_few_registers_and_no_float64_for_each_element(chains):
    arguments = "-m", "tests.devices.compile_ahead", chains, "sm_80", "--passes"
    kernels = json.loads(python_without_the_interpreter(*arguments))["sm_80"]
    assert {kernel["chain"] for kernel in kernels} == set(chains.split(","))
    for kernel in kernels:
        name = kernel["chain"]
        assert kernel["loops"]
        if name in REGISTERS:
            assert kernel["registers"] <= REGISTERS[name] and not kernel["stack"], name
        assert not any(kernel["float64"]) or is_on_totals(kernel), name
