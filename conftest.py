"""Set-up for the tests and for the examples in docstrings.

Each test runs on the CPU, and again with an accelerator as torch's default device if there is one.
"""

import gc
import importlib
import os
import sys
import traceback
import zlib
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch

import gradtx

SIMULATED = {"strict": True, "strict-without-float64": False}
TESTS = Path(__file__).parent / "tests"


def pytest_ignore_collect(collection_path):
    """The search for doctests would import the tests' scripts, some of which change torch."""
    is_script = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return True if is_script and collection_path.is_relative_to(TESTS) else None


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help=f"run on this device alone: cpu, cuda, mps, or a simulated one of {list(SIMULATED)}",
    )
    parser.addoption(
        "--cases",
        type=int,
        help="mark all but this many cases of each test as exhaustive",
    )


def pytest_configure(config):
    # Workers that each take every core spend most of their time spinning on each other.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if workers > 1:
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if not torch.cuda.is_available():  # Triton reads it on import.
        os.environ["TRITON_INTERPRET"] = "1"
    if not config.option.device:
        found = torch.accelerator.current_accelerator(check_available=True)
        config.option.device = ["cpu"] if found is None else ["cpu", found.type]
    simulated = SIMULATED.keys() & config.option.device
    if len(simulated) > 1:  # No real device gains or loses float64, and gradtx counts on that.
        raise pytest.UsageError("give one simulated --device at a time")
    for name in simulated:
        importlib.import_module("tests.devices.strict").has_float64 = SIMULATED[name]


def pytest_generate_tests(metafunc):
    """Tests that take `accelerator` place their tensors themselves. Others get a default device."""
    names = metafunc.config.option.device
    if "accelerator" in metafunc.fixturenames:
        metafunc.parametrize("accelerator", [n for n in names if n != "cpu"], indirect=True)
    elif names != ["cpu"]:
        if metafunc.definition.get_closest_marker("cpu_only"):
            names = [name for name in names if name == "cpu"]
        metafunc.parametrize("default_device", names, indirect=True)


def sample_cases(items, most):
    """The sample follows from the cases' names, so it is the same in each run."""
    tests = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("exhaustive"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        count = len(cases) if most is None or cases[0].get_closest_marker("slow") else most
        if mark := cases[0].get_closest_marker("cases"):
            count = min(count, *mark.args)
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        for item in cases[count:]:
            item.add_marker("exhaustive")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    """Leave out, rather than skip, the tests for devices that were not asked for."""
    names = ("accelerator", "default_device")
    chosen = {item: getattr(getattr(item, "callspec", None), "params", {}) for item in items}
    items[:] = [i for i in items if all(isinstance(chosen[i].get(n, ""), str) for n in names)]
    sample_cases(items, config.option.cases)


def pytest_collection_finish(session):
    if (
        "tests.devices.strict" in sys.modules
        and not SIMULATED.keys() & session.config.option.device
    ):
        raise pytest.UsageError("a test module imports the simulated device, which changes torch")
    # Otherwise each full collection of garbage walks all that JAX and the trainers have imported.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report a leak as the process ends.


def own_need_of_float64(error):
    """Whether a device refused float64 to a test's own code, with none of gradtx on the stack."""
    if isinstance(error, AssertionError) and error.__context__:  # `pytest.raises` caught it.
        error = error.__context__
    package = Path(gradtx.__file__).parent
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    refused = isinstance(error, TypeError) and "doesn't support float64" in str(error)
    return refused and not any(file.is_relative_to(package) for file in files)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if own_need_of_float64(error):
            pytest.skip("the test needs float64, which the device lacks")
        raise


pytest_runtest_setup = pytest_runtest_call  # A fixture may need float64 too.


def device_named(name):
    return torch.device("strict", 0) if name in SIMULATED else torch.empty(0, device=name).device


@pytest.fixture
def accelerator(request):
    return device_named(request.param)


@pytest.fixture(autouse=True)
def default_device(request):
    name = getattr(request, "param", "cpu")
    if name == "cpu":
        yield torch.device("cpu")
        return
    if name in SIMULATED and (mark := request.node.get_closest_marker("not_simulated")):
        pytest.skip(f"the simulated device lacks {mark.args[0]}")
    with device_named(name) as device:
        yield device


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning leaves a rank there, which would send a later test's Trainer looking for others."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(gtx=gradtx, torch=torch)
    torch.manual_seed(0)
