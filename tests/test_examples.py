"""The examples, run as their docstrings say."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples/pretrain_gpt.py"
TINY = "--steps 20 --validate-every 3 --width 32 --layers 1 --context 16 --batch 16 --accumulate 2"


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    return f"-m torch.distributed.run --nproc-per-node 2 {address}"


def pretrain(out, *flags, launcher=""):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *launcher.split(), SCRIPT, *TINY.split(), *flags]
    command += ["--optimizer", "normuon", "--lr", "1e-2", "--device", "cpu", "--out", out]
    subprocess.run(command, env=env, check=True, timeout=300)
    rows = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    return zip(*((row["step"], row["validation_loss"]) for row in rows))


@pytest.mark.cpu_only
@pytest.mark.slow
def test_pretraining_on_two_ranks_resumes_in_one_process(tmp_path):
    _, straight = pretrain(tmp_path / "straight")
    assert straight[-1] < straight[0] - 0.5

    steps, sharded = pretrain(tmp_path / "resumed", "--stop-after", "10", launcher=torchrun())
    assert steps == (3, 6, 9)
    steps, resumed = pretrain(tmp_path / "resumed")
    assert steps == (3, 6, 9, 12, 15, 18, 20)
    assert resumed[:3] == sharded
    assert resumed == pytest.approx(straight, rel=1e-3)


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.exhaustive
def test_pretraining_in_five_bytes_resumes_exactly(tmp_path):
    flags = "--bytes", "5", "--accumulate", "1"
    _, straight = pretrain(tmp_path / "straight", *flags)
    assert straight[-1] < straight[0] - 0.5
    pretrain(tmp_path / "resumed", *flags, "--stop-after", "10")
    assert tuple(pretrain(tmp_path / "resumed", *flags))[1] == straight
