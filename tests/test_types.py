"""What a user's editor and type checker see."""

import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gradtx as gtx

pytestmark = pytest.mark.cpu_only
SCRIPT = """
import torch
from torch import Tensor
from typing_extensions import assert_type

import gradtx as gtx


class Halved(gtx.Descent):
    def apply(self, g: Tensor, x: gtx.View) -> tuple[Tensor, dict[str, Tensor]]:
        return -x.lr * g / 2, {}


rate: gtx.Schedule = gtx.cosine_decay_schedule(1e-3, 100)
rate = lambda step: 1 / (1 + step)
tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(rate))
tx = gtx.accumulate(tx, 4)
preset = gtx.sgd(0.1)
preset = gtx.skip_nonfinite(Halved(0.1))
params = {"w": torch.ones(2)}
state: gtx.State = tx.init(params)
updates, state = tx.update(params, state, params)
assert_type(updates, dict[str, Tensor])
assert_type(gtx.apply_updates(params, updates), dict[str, Tensor])
gtx.accumulate(tx)  # wrong
gtx.clip_by_global_norm()  # wrong
gtx.linear_schedule(1.0, 0.0)  # wrong
gtx.partition({"a": tx})  # wrong
gtx.chain(tx, 3)  # wrong
gtx.multi_transform  # wrong
Halved()  # wrong
"""


@pytest.mark.slow
def test_mypy_on_a_users_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "script.py"]
    out = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    found = {int(line) for line in re.findall(r"script\.py:(\d+): error", out.stdout)}
    wrong = {n for n, line in enumerate(SCRIPT.split("\n"), 1) if line.endswith("# wrong")}
    assert found == wrong, out.stdout + out.stderr


@pytest.mark.parametrize("stage", [gtx.scale_by_adam, gtx.scale_by_adam(), gtx.adam])
def test_help_starts_with_the_arguments_and_the_maths(stage):
    start = "\n".join(pydoc.plain(pydoc.render_doc(stage)).splitlines()[:14])
    assert "betas" in start
    assert ("scale_by_adam`" if stage is gtx.adam else "m = b1 m + (1 - b1) g") in start
