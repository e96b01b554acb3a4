"""`python -m gradtx.check`, and the demo's `--device`."""

import importlib.util
import re
import sys

import pytest
import torch

from gradtx.backends.foreach import values
from gradtx.backends.triton import jit
from gradtx.check import __main__ as check, speed, trials
from gradtx.demo import __main__ as demo
from tests.devices.common import simulate_graphs, strict
from tests.ways import case


def output_of(command, monkeypatch, capsys, *flags):
    monkeypatch.setattr("sys.argv", ["command", *flags])
    monkeypatch.setattr(check, "transformer", lambda *_: speed.transformer(4, 3))
    monkeypatch.setattr(speed, "ROUNDS", 1)
    command.main()
    return capsys.readouterr().out


def keep_trials(monkeypatch, *names):
    monkeypatch.setattr(check, "trials", lambda: [t for t in trials.trials() if t.name in names])


NAMES = [trial.name for trial in trials.trials()]
NEED_GPUS = ["graph replay", "two GPUs"]
SELECTIONS = [
    case(["adamw", "offset views", "GradScaler", *NEED_GPUS], id="some", usual=True),
    case(NAMES, id="all", usual=False),
]
TIMES = r"[\d.e+]+ ms / [\d.e+]+ ms = [\d.]+"


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("names", SELECTIONS)
def test_the_check_passes_on_the_cpu(names, monkeypatch, capsys):
    keep_trials(monkeypatch, *names)
    out = output_of(check, monkeypatch, capsys, "--device", " CPU")
    interpreted = importlib.util.find_spec("triton") and jit.is_interpreting()
    passed = r" +ok \S+" * 2 + (r" +ok \S+" if interpreted else " +not run")
    for name in names:
        assert re.search(
            f"^{name}{' +not run' * 3 if name in NEED_GPUS else passed}$", out, re.MULTILINE
        )
    assert re.search(f"^adamw +{TIMES} +{TIMES}$", out, re.MULTILINE)
    assert f"torch {torch.__version__}" in out and "Device: cpu" in out
    assert "two GPUs: not run, since it needs two GPUs" in out


@pytest.mark.parametrize("names", SELECTIONS)
def test_the_check_passes_on_an_accelerator(names, accelerator, monkeypatch, capsys):
    keep_trials(monkeypatch, *names)
    simulates_all = accelerator.type == "strict" and strict().has_float64
    if simulates_all:
        simulate_graphs(monkeypatch)
    out = output_of(check, monkeypatch, capsys, "--device", str(accelerator))
    for name in names:
        may_lack = not simulates_all and name in ("GradScaler", *NEED_GPUS)
        assert re.search(f"^{name} +(ok{'|not run' * may_lack}) ", out, re.MULTILINE)
    assert re.search(f"^adamw +{TIMES}", out, re.MULTILINE)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("wrong", "verdict"), [("floor", "MISMATCH"), ("nothing", "FAILED")])
@pytest.mark.cases(1)
def test_the_check_fails_when_a_back_end_does(wrong, verdict, monkeypatch, capsys):
    real = values.foreach
    monkeypatch.setattr(values, "foreach", lambda name: real(name.replace("sqrt", wrong)))
    monkeypatch.setitem(sys.modules, "triton", None)
    keep_trials(monkeypatch, "adamw")
    with pytest.raises(SystemExit) as stopped:
        output_of(check, monkeypatch, capsys, "--device", "cpu")
    out = capsys.readouterr().out
    assert stopped.value.code and re.search(rf"adamw +ok \S+ +{verdict} +not run", out)
    assert "adamw on foreach: " in out and "triton: not run" in out and "no triton" in out


@pytest.mark.cpu_only
@pytest.mark.parametrize("command", [check, demo])
@pytest.mark.parametrize("name", ["gpu", "meta", "cuda:99"])
def test_a_device_that_cannot_be_used_is_named(command, name, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        output_of(command, monkeypatch, capsys, "--device", name)
    assert f"cannot use {name!r}" in capsys.readouterr().err


def test_the_demo_learns_on_an_accelerator(accelerator, monkeypatch, capsys):
    out = output_of(demo, monkeypatch, capsys, "--device", str(accelerator), "--epochs", "1")
    accuracies = [float(found) for found in re.findall(r"([\d.]+)% +[\d.]+$", out, re.MULTILINE)]
    assert len(accuracies) == 4 and min(accuracies) > 70 and f"on {accelerator}" in out
