"""Per-example stages on two ranks: each step is that of one process, or is refused."""

import pytest
import torch
import torch.distributed as dist

import gradtx as gtx
from tests.integrations.world import serve
from tests.ways import Adapter, InPlace, Pure, cloned, close, identical

START = {"a": torch.zeros(3), "b": torch.zeros(2)}


def batch(examples):
    torch.manual_seed(examples)
    return {name: torch.randn(examples, *param.shape) for name, param in START.items()}


def share(grads, sizes):
    return {name: g.split(sizes)[dist.get_rank()] for name, g in grads.items()}


def the_step_is_that_of_one_process(_):
    for way in (Pure, InPlace, Adapter):
        for expected in (None, 4):
            options = {"seed": 7, "expected_batch_size": expected}
            one = Pure(gtx.dpsgd(1, 1, 1, alone=True, **options), START)
            tx = gtx.dpsgd(1, 1, 1, process_group=dist.group.WORLD, **options)
            run, windowed = way(tx, START), way(gtx.accumulate(tx, 2), START)
            for first, second in ([(1, 2), (3, 1)], [(0, 1), (0, 2)]):
                parts = batch(sum(first)), batch(sum(second))
                whole = {name: torch.cat([part[name] for part in parts]) for name in START}
                one.step(whole)
                sizes = [first[0] + second[0], first[1] + second[1]]
                close(cloned(run.step(share(whole, sizes))), one.params, 1e-6)
                windowed.step(share(parts[0], first))
                close(cloned(windowed.step(share(parts[1], second))), one.params, 1e-6)


def ranks_agree_without_a_seed_and_without_a_gradient(_):
    run = Adapter(gtx.dpsgd(1, 1, 1, process_group=dist.group.WORLD), START)
    run.step({**batch(2), "ab"[dist.get_rank()]: None})
    both = [None, None]
    dist.all_gather_object(both, cloned(run.params))
    identical(*both)


def what_would_part_the_ranks_is_refused(_):
    for tx in (gtx.dpsgd(1, 1, 1), gtx.chain(gtx.clip_per_example(1), gtx.sgd(1))):
        for run in (Pure(tx, START), Adapter(gtx.accumulate(tx, 2), START)):
            with pytest.raises(RuntimeError, match=r"process_group=.*alone=True"):
                run.step(batch(2))
            identical(cloned(run.params), START)
    run = Pure(gtx.accumulate(gtx.dpsgd(1, 1, 1, process_group=dist.group.WORLD), 2), START)
    with pytest.raises(RuntimeError, match="on some ranks only"):
        run.step(batch(2), flush=dist.get_rank() == 0)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        the_step_is_that_of_one_process,
        ranks_agree_without_a_seed_and_without_a_gradient,
        what_would_part_the_ranks_is_refused,
    )
}

if __name__ == "__main__":
    serve(SCENARIOS)
