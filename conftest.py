"""Set-up for the tests and for the examples in docstrings."""

import os

import pytest
import torch

import gradtx


def pytest_configure():
    # Workers that each take every core spend most of their time spinning on each other.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if workers > 1:
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(gtx=gradtx, torch=torch)
    torch.manual_seed(0)
