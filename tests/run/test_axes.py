"""Sums and maxima along axes, and tensors in any dense order, on every back end."""

import itertools
import math

import pytest
import torch

import gradtx as gtx
from gradtx.backends.foreach import launch as foreach
from gradtx.backends.llvm import chunks
from tests.ways import F64, InPlace, Pure, close, every_way, identical, random_tree

SHAPES = {"wide": (2, 70), "twin": (2, 70), "tall": (70, 3), "cube": (3, 2, 5), "row": (1, 4)}
REDUCING = {
    "mean": lambda g, p: g - g.mean(1, keepdim=True),
    "leading": lambda g, p: g - p.mean(0),
    "both": lambda g, p: g.sum(-1, keepdim=True) * torch.sum(p, dim=-2, keepdim=True) + g,
    "numpy's words": lambda g, p: g * g.sum(axis=(0, -1), keepdims=True),
    "whole": lambda g, p: g / g.norm() * p.norm(1) + g.max() - p.min(),
    "negative maxima": lambda g, p: g + (-g.abs() - 1).amax(0, keepdim=True),
    "minima": lambda g, p: g - torch.amin(g, 1, True),
    "norms": lambda g, p: g / torch.linalg.vector_norm(g, math.inf, -1, keepdim=True),
    "spread": lambda g, p: g / g.std(1, keepdim=True) + p.var(unbiased=False) + g.var(correction=2),
    "of totals": lambda g, p: g * (g * g).sum(1, keepdim=True).sqrt().mean(),
    "in turn": lambda g, p: g * (g - g.mean(0)).abs().sum(1, keepdim=True),
    "shapes": lambda g, p: g * g.mean(0).ndim * len(g.sum(1, keepdim=True)) * g.sum().numel(),
}


def rule_of(body):
    class Mine(gtx.Rule):
        def apply(self, g, x):
            return body(g, x.param), {}

    return Mine()


def in_order(tensor, axes):
    """The same values, with these axes from the outermost in memory to the innermost."""
    return torch.empty_permuted(tensor.shape, axes, dtype=tensor.dtype).copy_(tensor)


def is_all_on_the_kernel(text):
    return "does not fuse" not in text and "not all on the kernel" not in text


@every_way
@pytest.mark.parametrize("name", REDUCING)
def test_torchs_reductions_fuse(way, name):
    body, params, grads = REDUCING[name], random_tree(SHAPES), random_tree(SHAPES, seed=1)
    tx = gtx.chain(gtx.scale(2.0), rule_of(body), gtx.sgd(1.0))
    close(way(tx, params).step(grads), {k: p - body(2 * grads[k], p) for k, p in params.items()})
    assert is_all_on_the_kernel(tx.explain(params))


@pytest.mark.parametrize("name", ["adafactor", "adam_mini", "sm3"])
def test_presets_that_go_by_axes_fuse(name):
    assert is_all_on_the_kernel(getattr(gtx, name)(0.1).explain(random_tree(SHAPES)))


class EveryTotal(gtx.Rule):
    """Keeps the sums and the largest sizes along each set of axes."""

    def _sets(self, leaf):
        sets = [
            c for n in range(leaf.ndim) for c in itertools.combinations(range(leaf.ndim), n + 1)
        ]
        return {"".join(map(str, axes)): axes for axes in sets}

    def slots(self, param):
        sets = self._sets(param).items()
        shapes = {k: [1 if n in axes else m for n, m in enumerate(param.shape)] for k, axes in sets}
        return {kind + k: param.new_zeros(shape) for k, shape in shapes.items() for kind in "sm"}

    def measure(self, g, x):
        sets = self._sets(g).items()
        sums = {f"new_s{k}": gtx.Sum(g, axis=axes) for k, axes in sets}
        return sums | {f"new_m{k}": gtx.Norm(g, math.inf, axis=axes) for k, axes in sets}

    def apply(self, g, x):
        names = [kind + k for k in self._sets(g) for kind in "sm"]
        return g, {name: getattr(x, f"new_{name}") for name in names}


def check_every_total(shape, axes, fused, device=None):
    # Whole numbers, so that every order of addition gives the same.
    grad = in_order(torch.randint(-9, 10, shape).float(), axes).to(device)
    run = InPlace(EveryTotal(), {"p": torch.zeros_like(grad)}, fused)
    run.step({"p": grad})
    for name, summed in EveryTotal()._sets(grad).items():
        identical(run.state["EveryTotal"][f"s{name}"]["p"], grad.sum(summed, keepdim=True))
        identical(run.state["EveryTotal"][f"m{name}"]["p"], grad.abs().amax(summed, keepdim=True))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1031, 67), (0, 1)),
        ((1031, 67), (1, 0)),
        ((4099, 2), (0, 1)),
        ((2, 4099), (1, 0)),
        ((300, 5, 33), (0, 1, 2)),
        ((300, 5, 33), (2, 0, 1)),
        ((37, 1, 40), (0, 2, 1)),
    ],
)
def test_totals_of_leaves_of_several_chunks(shape, axes, fused, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 512)
    monkeypatch.setattr(foreach, "CPU_BATCH", 3000)
    check_every_total(shape, axes, fused)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("place", [(0, 0), (39, 49), (17, 20)])
def test_a_maximum_keeps_nan(place, fused):
    grad = torch.ones(40, 50)
    grad[place] = torch.nan
    run = InPlace(EveryTotal(), {"p": torch.zeros(40, 50)}, fused)
    run.step({"p": grad})
    for axis in (0, 1):
        identical(run.state["EveryTotal"][f"m{axis}"]["p"], grad.amax(axis, keepdim=True))


@every_way
def test_equal_numbers_have_no_variance(way):
    rule, zeros = rule_of(lambda g, p: p + g.var(0)), {"p": torch.zeros(37, 2)}
    identical(way(rule, zeros).step({"p": torch.full((37, 2), 0.1)})["p"].detach(), zeros["p"])


@pytest.mark.cpu_only
def test_long_sums_keep_their_digits():
    run = InPlace(EveryTotal(), {"p": torch.zeros(1_000_000, 2)}, True)
    run.step({"p": torch.full((1_000_000, 2), 0.1)})
    close(run.state["EveryTotal"]["s0"]["p"], [[1e5, 1e5]], 1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["adafactor", "sm3", "adam_mini"])
def test_no_total_depends_on_the_threads(name):
    shapes, results, before = {"a": (2000, 300), "b": (70, 9000)}, [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        run = InPlace(getattr(gtx, name)(0.1), random_tree(shapes, torch.float32), True)
        results.append(run.step(random_tree(shapes, torch.float32, seed=1)))
    torch.set_num_threads(before)
    identical(*results)


@every_way
def test_a_slot_of_the_wrong_shape_is_refused(way):
    class Mixed(gtx.Rule):
        def slots(self, param):
            return {"rows": param.new_zeros(len(param), 1)}

        def apply(self, g, x):
            return g, {"rows": g.sum(0, keepdim=True)}

    with pytest.raises(ValueError, match=r"returned shape \(1, 3\) as 'rows'"):
        way(Mixed(), {"p": torch.ones(2, 3)}).step({"p": torch.ones(2, 3)})
    with pytest.raises(ValueError, match=r"returned shape \(2, 1\) as 'update'"):
        rule = rule_of(lambda g, p: g.sum(1, keepdim=True))
        way(rule, {"p": torch.ones(2, 3)}).step({"p": torch.ones(2, 3)})


@every_way
def test_a_method_that_does_not_fuse_still_gets_the_totals(way):
    class Flipped(gtx.Rule):
        def measure(self, g, x):
            return {"rows": gtx.Sum(g, axis=1)}

        def apply(self, g, x):
            return g.flip(0) * x.rows, {}

    grad = torch.tensor([[1.0, 2], [3, 4]], dtype=F64)
    run = way(gtx.chain(Flipped(), gtx.sgd(1.0)), {"p": 0 * grad})
    close(run.step({"p": grad})["p"], [[-9, -12], [-7, -14]])


ORDERED = {
    "noise": gtx.noisy_sgd(0.1),
    "bfloat16": gtx.store_state(gtx.adamw(0.1), torch.bfloat16),
    "int8": gtx.store_state(gtx.chain(gtx.clip_by_global_norm(1e9), gtx.adamw(0.1)), "int8"),
    "adafactor": gtx.adafactor(),
}


def check_order(name, fused, of_params, of_grads, device=None):
    shapes = {"a": (5, 40, 3, 3), "b": (2, 3, 4, 5)}
    trees = [random_tree(shapes, torch.float32, seed) for seed in range(3)]
    usual, other = [
        {k: in_order(t, axes).to(device) for k, t in trees[0].items()}
        for axes in ((0, 1, 2, 3), of_params)
    ]
    runs = [InPlace(ORDERED[name], params, fused, copy=False) for params in (usual, other)]
    for grads in trees[1:]:
        runs[0].step({k: g.to(device) for k, g in grads.items()})
        runs[1].step({k: in_order(g, of_grads).to(device) for k, g in grads.items()})
    if name == "adafactor":  # Its sums go in the order of the memory.
        close(other, usual, 1e-6)
    else:
        identical(runs[1].state, runs[0].state)
        identical(other, usual)
    assert is_all_on_the_kernel(ORDERED[name].explain(other, fused=fused))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ORDERED)
@pytest.mark.parametrize("of_params", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
@pytest.mark.parametrize("of_grads", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_the_order_in_memory_changes_no_result(name, of_params, of_grads):
    check_order(name, True, of_params, of_grads)


def test_slots_in_any_order_are_read_and_written():
    tx, params = gtx.adafactor(), random_tree({"p": (4, 5, 6)})
    reference = Pure(tx, params)
    reference.step(params)
    for run in (InPlace(tx, params, True), Pure(tx, params, True)):
        run.step(params)
        for slot in [run.state["scale_by_adafactor"][name] for name in ("rows", "columns")]:
            slot["p"] = in_order(slot["p"], (2, 1, 0))
        run.step(params)
    reference.step(params)
    close(run.step(params), reference.step(params))
