"""Set-up for the tests and for the examples in docstrings."""

import pytest
import torch

import gradtx


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(gtx=gradtx, torch=torch)
    torch.manual_seed(0)
