"""Gloo ranks over loopback, against one process."""

from types import ModuleType

import pytest

import gradtx as gtx
from tests.integrations import (
    buffer_ranks,
    deepspeed_ranks,
    guard_ranks,
    matrix_ranks,
    memory_ranks,
    ranks,
    torch_engine_ranks,
)
from tests.integrations.world import launch
from tests.ways import case, close

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
SIZES = pytest.mark.parametrize(
    "sizes", [case((2,), id="two", usual=True), case((2, 4), id="two then four", usual=False)]
)


@SIZES
def test_whole_leaves_on_several_ranks_then_one(sizes, tmp_path):
    for size in sizes:  # Each loads the checkpoints of all that came before it.
        assert launch(matrix_ranks, size, tmp_path) == len(matrix_ranks.scenarios(size))
    matrix_ranks.resumes("plain", tmp_path)


@SIZES
def test_small_state_and_masters_on_several_ranks_then_one(sizes, tmp_path):
    for size in sizes:
        assert launch(memory_ranks, size, tmp_path) == len(memory_ranks.scenarios(size))
    memory_ranks.reshards("plain", tmp_path)


@pytest.mark.parametrize("size", [case(size, id=str(size), usual=size == 2) for size in (1, 2)])
def test_fsdp2_with_offload(size, tmp_path):
    module = ModuleType("tests.integrations.offload_ranks")  # To import it would change torch.
    assert launch(module, size, tmp_path) == 9


def test_two_ranks_and_resharding_to_one(tmp_path):
    assert launch(ranks, 2, tmp_path) == 2 * len(ranks.SCENARIOS)
    for fused in (False, True):
        model = ranks.Net()
        opt = gtx.Optimizer(model, ranks.scheduled(), fused=fused)
        ranks.load(model, opt, tmp_path / f"saved-{fused}" / "3")
        close(ranks.train(model, opt, range(3, 6)), ranks.single())


def test_guards_on_two_ranks(tmp_path):
    assert launch(guard_ranks, 2, tmp_path) == len(guard_ranks.SCENARIOS)


def test_ddp_zero_and_fsdp1(tmp_path):
    assert launch(torch_engine_ranks, 2, tmp_path) == len(torch_engine_ranks.SCENARIOS)


@pytest.mark.parametrize("size", [case(size, id=str(size), usual=size == 2) for size in (1, 2)])
def test_deepspeed(size, tmp_path):
    assert launch(deepspeed_ranks, size, tmp_path) == len(deepspeed_ranks.SCENARIOS)


def test_trainers_feed_all_ranks_one_metric(tmp_path):
    module = ModuleType("tests.integrations.trainer_ranks")  # To import it would take long.
    assert launch(module, 2, tmp_path) == 2


def test_averaged_buffers(tmp_path):
    assert launch(buffer_ranks, 2, tmp_path) == len(buffer_ranks.SCENARIOS)
