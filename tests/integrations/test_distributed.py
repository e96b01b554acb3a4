"""Two gloo ranks over loopback, against a hand-written loop in one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gradtx as gtx
from tests.integrations import ranks
from tests.ways import close


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_and_resharding_to_one(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", ranks.__name__]
    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, str(r), tmp_path], env=env, cwd=root) for r in (0, 1)]
    try:
        for worker in workers:
            worker.wait(timeout=600)
    finally:
        for worker in workers:
            worker.kill()
    for name in [
        f"{s.__name__}-{f}-{r}" for s in ranks.SCENARIOS for f in (False, True) for r in "01"
    ]:
        assert (tmp_path / name).read_text() == "passed", name

    for fused in (False, True):
        model = ranks.Net()
        opt = gtx.Optimizer(model, ranks.scheduled(), fused=fused)
        ranks.load(model, opt, tmp_path / f"saved-{fused}" / "3")
        close(ranks.train(model, opt, range(3, 6)), ranks.single())
