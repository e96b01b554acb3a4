"""Runs a module's scenarios on gloo ranks over loopback: python -m MODULE RANK SIZE FOLDER"""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def serve(scenarios):
    """On one rank. `scenarios` has functions of a shared folder, by name."""
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=180)
    )
    for name, scenario in scenarios.items():
        scenario(folder)
        with (folder / f"passed-{size}-{rank}").open("a") as file:
            print(name, file=file)
    dist.destroy_process_group()


def launch(module, size, folder):
    """Returns how many scenarios passed on every rank."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-m", module.__name__], Path(__file__).parents[2]
    workers = [
        subprocess.Popen([*command, str(rank), str(size), folder], env=env, cwd=root)
        for rank in range(size)
    ]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0] * size
    finally:
        for worker in workers:
            worker.kill()
    return min(len(file.read_text().splitlines()) for file in folder.glob(f"passed-{size}-*"))
