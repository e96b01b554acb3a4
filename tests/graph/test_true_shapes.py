"""A rule sees its leaf's true shape, and fuses if it can."""

import math

import pytest
import torch

import gradtx as gtx
from gradtx.backends.llvm import jit
from tests.ways import F64, InPlace, close, every_way, random_tree

SHAPES = {"vector": (4,), "matrix": (2, 70), "tall": (70, 3), "cube": (2, 3, 5)}


def rule_of(body):
    class Mine(gtx.Rule):
        def apply(self, g, x):
            return body(g), {}

    return Mine()


AS_NUMBERS = {
    "last": lambda g: g / g.shape[-1],
    "size": lambda g: g / g.size(0),
    "len": lambda g: g * len(g),
    "numel": lambda g: g / math.sqrt(g.numel()),
    "torch.numel": lambda g: g / torch.numel(g * 2),
    "rank": lambda g: g * g.ndim,
    "branch": lambda g: g.sign() if g.shape[0] > 3 else g * g,
}
ON_WHOLE_LEAVES = {
    "centre": lambda g: g - g.mean(-1)[..., None],
    "median": lambda g: g - g.median(),
    "first row": lambda g: g - g[:1],
    "flip": lambda g: g.flip(0),
    "cumsum": lambda g: g.flatten().cumsum(0).view(g.shape),
    "some": lambda g: g @ g.mT @ g if g.ndim == 2 else g,
    "made": lambda g: g * torch.arange(g.shape[-1]),
    "listed": lambda g: g * sum(g.flatten().tolist()),
    "if": lambda g: g if g.sum() > 0 else -g,
}


@every_way
def test_a_rule_divides_by_the_last_axis(way):
    run = way(gtx.chain(rule_of(AS_NUMBERS["last"]), gtx.sgd(1.0)), {"p": torch.zeros(4)})
    close(run.step({"p": torch.full((4,), 8.0)})["p"], [-2] * 4)


@every_way
@pytest.mark.parametrize("name", [*AS_NUMBERS, *ON_WHOLE_LEAVES])
def test_every_path_computes_what_the_rule_says(way, name):
    body, params = {**AS_NUMBERS, **ON_WHOLE_LEAVES}[name], random_tree(SHAPES)
    tx, grads = gtx.chain(gtx.scale(2.0), rule_of(body), gtx.sgd(1.0)), random_tree(SHAPES, seed=1)
    close(way(tx, params).step(grads), {k: params[k] - body(2 * g) for k, g in grads.items()})
    assert ("does not fuse" in tx.explain(params)) == (name in ON_WHOLE_LEAVES)


@pytest.mark.cpu_only
def test_one_kernel_serves_every_shape():
    tx = gtx.chain(rule_of(AS_NUMBERS["last"]), gtx.sgd(1.0))
    InPlace(tx, random_tree({"p": (9,)}), True).step(random_tree({"p": (9,)}))
    before = len(jit._addresses)
    InPlace(tx, random_tree(SHAPES), True).step(random_tree(SHAPES))
    assert len(jit._addresses) == before


@every_way
def test_slots_and_statistics_of_other_shapes_need_no_declaration(way):
    class Rows(gtx.Rule):
        def slots(self, param):
            return {"rows": param.new_zeros(param.shape[0])}

        def measure(self, g, x):
            return {"corner": gtx.Sum(g[:, 2])}

        def apply(self, g, x):
            rows = x.rows + g.sum(1)
            return g * x.corner + rows[:, None], {"rows": rows}

    ones = {"p": torch.ones(2, 3, dtype=F64)}
    run = way(gtx.chain(Rows(), gtx.sgd(1.0)), {"p": torch.zeros(2, 3, dtype=F64)})
    run.step({"p": None})
    run.step(ones)
    close(run.step(ones)["p"], [[-(2 + 3) - (2 + 6)] * 3] * 2)


@every_way
def test_a_slots_first_value_sees_the_shape(way):
    class Start(gtx.Rule):
        def slots(self, param):
            return {"m": 1 / param.shape[-1], **({"v": 1.0} if param.shape[0] > 3 else {})}

        def apply(self, g, x):
            if g.shape[0] > 3:
                return g * x.m + x.v, {"m": x.m, "v": x.v}
            return g * x.m, {"m": x.m}

    params = {"a": torch.zeros(4), "b": torch.zeros(2)}
    run = way(gtx.chain(Start(), gtx.sgd(1.0)), params)
    close(run.step({k: p + 1 for k, p in params.items()}), {"a": [-1.25] * 4, "b": [-0.5] * 2})


@every_way
@pytest.mark.parametrize("leaves", [1, 3, 4])
def test_a_shared_vector_is_the_same_for_every_leaf(way, leaves):
    class Summed(gtx.Rule):
        def shared(self):
            return {"h": torch.tensor([1.0, 2.0, 3.0])}

        def apply(self, g, x):
            return g * x.h.sum(), {}

    ones = {str(n): torch.ones(2) for n in range(leaves)}
    close(way(gtx.chain(Summed(), gtx.sgd(1.0)), ones).step(ones), {k: [-5, -5] for k in ones})


@every_way
def test_a_slot_keeps_its_own_dtype_on_a_leaf_of_any_rank(way):
    class Counting(gtx.Rule):
        def slots(self, param):
            return {"n": torch.zeros_like(param, dtype=torch.int64)}

        def apply(self, g, x):
            n = x.n + (g > 0)
            return g * n, {"n": n}

    ones = {"scalar": torch.ones(()), "vector": torch.ones(2)}
    run = way(gtx.chain(Counting(), gtx.sgd(1.0)), ones)
    run.step(ones)
    close(run.step(ones), {"scalar": -2, "vector": [-2, -2]})


@every_way
def test_a_tensor_that_a_rule_holds_is_read_at_each_step(way):
    gain = torch.tensor(1.0)

    class Gained(gtx.Rule):
        def derive(self, x):
            return {"twice": gain * 2}

        def apply(self, g, x):
            return g * gain + x.twice, {}

    run = way(gtx.chain(Gained(), gtx.sgd(1.0)), {"p": torch.zeros(2)})
    run.step({"p": torch.ones(2)})
    gain.mul_(2)
    close(run.step({"p": torch.ones(2)})["p"], [-9, -9])
