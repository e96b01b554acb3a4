"""`describe` gives the rate that each leaf really gets."""

import pytest
import torch

import gradtx as gtx

LAYERS = gtx.layerwise_lr_decay(0.5, ["a"])
BY_RANK = gtx.scale_by_leaf(lambda path, leaf: 1 / leaf.ndim)


def rates(table):
    header, rule, *lines = str(table).splitlines()
    start, end = header.index(" lr ") + 1, rule.index(" ", header.index(" lr ") + 1)
    found, last = {}, None
    for line in lines[:-1]:
        last = line[start:end].strip() or last
        found[line.split()[0]] = last
    return found


@pytest.mark.parametrize(
    "tx, a, b",
    [
        (gtx.muon(0.02, adamw_lr_ratio=0.1), "0.02", "0.002"),
        (gtx.chain(gtx.sgd(1.0), LAYERS), "0.5", "1"),
        (gtx.chain(LAYERS, gtx.sgd(1.0, 0.9, weight_decay=0.1)), "0.5", "1"),
        (gtx.chain(gtx.adamw(0.1), LAYERS, BY_RANK, gtx.scale(3.0)), "0.075", "0.3"),
        (gtx.average_params(gtx.chain(gtx.adam(0.1), gtx.masked(gtx.scale(2), "b"))), "0.1", "0.2"),
        (gtx.chain(gtx.scale_by_adam(), gtx.scale(-0.01), BY_RANK), "0.005", "0.01"),
        (gtx.sgd(0.1, maximize=True), "0.1", "0.1"),
        (gtx.chain(gtx.scale_by_adam(), LAYERS, gtx.zero_nans(), gtx.sgd(0.1)), "0.05", "0.1"),
        (gtx.chain(gtx.sgd(0.1), gtx.masked(gtx.set_to_zero(), "a")), "0", "0.1"),
        (gtx.chain(gtx.sgd(0.1), gtx.conditionally_transform(LAYERS)), "0.1 * (0.5 or 1)", "0.1"),
        # Adam undoes a factor that comes before it.
        (gtx.chain(LAYERS, gtx.adam(0.1)), "0.1", "0.1"),
        (gtx.chain(gtx.sgd(lambda step: 0.1), LAYERS), "0.5 * <lambda>", "<lambda>"),
    ],
)
def test_the_rate_has_all_its_factors(tx, a, b):
    params = {"a": torch.nn.Parameter(torch.ones(2, 2)), "b": torch.nn.Parameter(torch.ones(2))}
    assert rates(tx.describe(params)) == {"a": a, "b": b}
    assert rates(gtx.Optimizer(params.items(), tx).describe()) == {"a": a, "b": b}


def test_a_groups_rate_is_multiplied_too():
    params = {"a": torch.nn.Parameter(torch.ones(2, 2)), "b": torch.nn.Parameter(torch.ones(2))}
    opt = gtx.Optimizer(params.items(), gtx.chain(gtx.sgd(1.0), LAYERS))
    opt.param_groups[0]["lr"] = 0.1
    assert rates(opt.describe()) == {"a": "0.05", "b": "0.1"}
