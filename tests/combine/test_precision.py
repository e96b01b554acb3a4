"""Stochastic rounding keeps means, and small state keeps training."""

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import (
    Adapter,
    InPlace,
    Pure,
    close,
    gradients,
    identical,
    random_tree,
    two_ways,
)

STORAGES = pytest.mark.parametrize("storage", [torch.bfloat16, "int8"])


@two_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.cases(2)
def test_small_updates_do_not_stall(way, dtype):
    ones = {"small": torch.ones(1000, dtype=dtype), "large": torch.ones(131, 131, dtype=dtype).T}
    run = way(gtx.chain(gtx.sgd(1e-4), gtx.round_stochastically()), ones)
    for _ in range(1000):
        run.step(ones)
    assert [p.float().mean().item() for p in run.params.values()] == pytest.approx(
        [0.9] * 2, abs=5e-3
    )


class Keep(gtx.Rule):
    def slots(self, param):
        return {"kept": 0.0}

    def apply(self, g, x):
        return g, {"kept": g}


def check_bfloat16_rounding(fused, device=None):
    """The result is the value or a neighbour of it, and a direct run picks the same one."""
    rng = torch.Generator("cpu").manual_seed(0)
    powers = torch.randint(-118, 100, (20_000,), generator=rng, device="cpu")
    sizes = (1 + torch.rand(20_000, generator=rng, device="cpu")) * 2.0**powers
    odd_nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32, device="cpu")
    exact = sizes.new_tensor([0.0, 1.0, 1.5, torch.inf, torch.nan])
    values = torch.cat([sizes, -sizes, exact, -exact, odd_nans.view(torch.float32)])
    tree = {"w": values.to(device or torch.get_default_device())}
    tx = gtx.store_state(Keep(), "bfloat16")
    runs = InPlace(tx, tree, fused), Pure(tx, tree)
    for run in runs:
        run.step(tree)
    kept, expected = [run.state["Keep"]["kept"]["w"].cpu().float() for run in runs]
    identical(kept, expected)
    identical(kept[40_000:], values[40_000:])
    assert ((kept - values)[:40_000].abs() < 2.0 ** (powers - 7).repeat(2)).all()


@pytest.mark.parametrize("fused", [False, True])
def test_back_ends_round_to_bfloat16_alike(fused):
    check_bfloat16_rounding(fused)


@STORAGES
def test_a_slow_average_is_not_lost_to_rounding(storage):
    grad = {"w": torch.linspace(0.01, 1, 4096).flip(0).reshape(64, 64).T}
    run = InPlace(
        gtx.store_state(gtx.ema(0.999, debias=False), storage), {"w": grad["w"] * 0}, True
    )
    for _ in range(2000):
        run.step(grad)
    mean = run.tx.update(grad, run.state, run.params)[0]["w"] / grad["w"]
    assert mean.mean().item() == pytest.approx(1 - 0.999**2001, abs=5e-3)


@pytest.mark.parametrize(("share", "slower"), [(1e-3, 1.0), (1e-5, 127**-2 / 1e-5)])
def test_int8_slows_an_element_far_below_its_blocks_largest(share, slower):
    """The smallest level of the second moment is 127^-4 of the largest."""
    grad = {"w": torch.tensor([1.0] + [share] * 63)}
    run = InPlace(gtx.store_state(gtx.adam(1.0, eps=0.0), "int8"), {"w": torch.zeros(64)}, True)
    for _ in range(500):
        moved = run.step(grad)["w"]
    assert (moved[0] / moved[1:].mean()).item() == pytest.approx(slower, rel=0.1)


@pytest.mark.parametrize(("storage", "most"), [(torch.bfloat16, 4.01), ("int8", 2.2)])
@pytest.mark.parametrize("fused", [False, True])
def test_bytes_an_element_and_exact_resume(storage, most, fused):
    shapes = {"large": (301, 301), "small": (99,)}
    tx, start = gtx.store_state(gtx.adamw(0.1), storage), random_tree(shapes, torch.float32)
    straight, resumed = Adapter(tx, start, fused), Adapter(tx, start, fused)
    for grads in gradients(4, shapes, torch.float32):
        resumed.resume()
        identical(resumed.step(grads), straight.step(grads))
    held = [t for entries in straight.state[0].values() for t in entries.values()]
    assert sum(t.untyped_storage().nbytes() for t in held) / (301**2 + 99) < most


@STORAGES
@pytest.mark.parametrize(
    "make", [gtx.adafactor, gtx.muon, lambda lr: gtx.lookahead(gtx.lion(lr), 2)]
)
def test_any_rule_follows_its_float_version(storage, make):
    exact, *stored = (
        Pure(make(0.01), random_tree()),
        *(way(gtx.store_state(make(0.01), storage), random_tree()) for way in (Pure, InPlace)),
    )
    for grads in gradients(5):
        exact.step(grads)
        close(stored[1].step(grads), stored[0].step(grads))
    moved = [
        torch.cat([(r.params[k] - p).flatten() for k, p in random_tree().items()])
        for r in (exact, stored[0])
    ]
    assert nn.functional.cosine_similarity(*moved, dim=0) > 0.95


@pytest.mark.parametrize("storage", [torch.bfloat16, "int8"])
@pytest.mark.parametrize(
    ("tx", "grad"),
    [
        (gtx.rmsprop(1e-3, centered=True), torch.linspace(0.5, 1, 64)),
        (gtx.shampoo(1.0, eps=1e-12), torch.tensor([[10.0, 7.0], [7.0, 5.0]])),
        (gtx.soap(1e-3, eps=1e-3), torch.linspace(0.5, 1, 16).view(4, 4)),
        (gtx.madgrad(0.01), torch.linspace(0.5, 1, 64)),
    ],
)
@pytest.mark.cases(4)
def test_slots_that_cannot_bear_rounding_stay_in_float32(tx, grad, storage):
    grad = grad.to(torch.get_default_device())
    start = {"p": torch.zeros_like(grad)}
    small, full = Pure(gtx.store_state(tx, storage), start, True), Pure(tx, start, True)
    for step in range(60):
        grads = {"p": grad * (1.1 if step % 2 else 0.9)}
        small.step(grads), full.step(grads)
    assert (small.params["p"] - full.params["p"]).norm() < 0.03 * full.params["p"].norm()
