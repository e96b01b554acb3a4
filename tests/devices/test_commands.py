"""`python -m gradtx.check`, and the demo's `--device`."""

import importlib.util
import re

import pytest

from gradtx.backends.foreach import values
from gradtx.check import __main__ as check, trials
from gradtx.demo import __main__ as demo


def output_of(command, monkeypatch, capsys, *flags):
    monkeypatch.setattr("sys.argv", ["command", *flags])
    monkeypatch.setattr(check, "transformer", lambda *_: trials.transformer(4, 3))
    monkeypatch.setattr(check, "ROUNDS", 1)
    command.main()
    return capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.cpu_only
def test_the_check_passes_on_the_cpu(monkeypatch, capsys):
    out = output_of(check, monkeypatch, capsys, "--device", " CPU")
    interpreted = importlib.util.find_spec("triton") and check.is_interpreting()
    for name in ("llvm", "foreach", *(["triton"] if interpreted else [])):
        assert len(re.findall(rf" {name} +ok ", out)) == len(trials.trials())


def test_the_check_passes_on_an_accelerator(accelerator, monkeypatch, capsys):
    out = output_of(check, monkeypatch, capsys, "--device", str(accelerator))
    assert len(re.findall(r" foreach +ok +\S+ +[\d.e+]+ +[\d.]+", out)) == len(trials.trials())


@pytest.mark.cpu_only
@pytest.mark.parametrize(("wrong", "verdict"), [("floor", "MISMATCH"), ("nothing", "FAILED")])
@pytest.mark.cases(1)
def test_the_check_fails_when_a_back_end_does(wrong, verdict, monkeypatch, capsys):
    real = values.foreach
    monkeypatch.setattr(values, "foreach", lambda name: real(name.replace("sqrt", wrong)))
    monkeypatch.setattr(check, "trials", lambda: trials.trials()[:1])
    with pytest.raises(SystemExit) as stopped:
        output_of(check, monkeypatch, capsys, "--device", "cpu")
    out = capsys.readouterr().out
    assert (
        stopped.value.code and re.search(f"foreach +{verdict}", out) and re.search("llvm +ok", out)
    )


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
