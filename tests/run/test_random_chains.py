"""Programs against direct runs, over seeded random chains, trees, dtypes and strides."""

import math
import random

import pytest
import torch
from torch.func import grad, vmap

import gradtx as gtx
from gradtx.backends.foreach import launch as foreach
from gradtx.backends.llvm import chunks
from tests.rows.basic import average_init, average_update
from tests.ways import Adapter, InPlace, Pure, case, cloned, identical

SHAPES = [
    (),
    (0,),
    (1,),
    (7,),
    (64,),
    (3, 5),
    (16, 8),
    (2, 0, 3),
    (4, 3, 2, 2),
    (33, 31),
    (8, 16, 3, 3),
]


class Centre(gtx.Rule):
    """Not elementwise: has a slot of another shape, and measures."""

    elementwise = False

    def slots(self, param):
        return {"mean": param.new_zeros(param.shape[:1])}

    def measure(self, g, x):
        return {"norm": gtx.Norm(g)}

    def apply(self, g, x):
        if g.ndim < 2 or not g.numel():
            return g / (1 + x.norm), {}
        mean = (x.mean + g.flatten(1).mean(1)) / 2
        return g - mean.reshape(-1, *[1] * (g.ndim - 1)), {"mean": mean}


class Trust(gtx.Rule):
    """Elementwise: statistics per leaf and over the tree, and slots that trade places."""

    def slots(self, param):
        return {"a": 0.5, "b": param}

    def shared(self):
        return {"seen": 0.0}

    def measure(self, g, x):
        return {"own": gtx.Norm(x.a + 1, per_leaf=True), "all": gtx.Sum((g * x.param).cos())}

    def derive(self, x):
        seen = x.seen + x.all.abs()
        return {"seen": seen, "gain": 1 / (1 + x.own) + 1 / (9 + seen)}

    def apply(self, g, x):
        return (g + x.b * 0.1) * x.gain, {"a": x.b, "b": x.a}


def without_norms(state):
    return {
        stage: {key: entry for key, entry in held.items() if not key.startswith("grad_norm")}
        for stage, held in state.items()
    }


def laid_out(rng, values):
    """The same values with other strides."""
    layout = rng.choice(["plain", "plain", "permuted", "gaps", "offset"])
    if layout == "permuted" and values.ndim > 1:
        order = rng.sample(range(values.ndim), values.ndim)
        return (
            values.permute(order).contiguous().permute([order.index(d) for d in range(values.ndim)])
        )
    if layout == "gaps":
        return torch.stack([values, values], -1)[..., 0]
    return torch.stack([values, values])[1] if layout == "offset" else values


def random_chain(rng, paths, depth=0):
    def mask():
        return {path: rng.random() < 0.6 for path in paths}

    def labels():
        return {path: rng.choice("ab") for path in paths}

    def rate():
        return rng.choice([0.1, torch.tensor(0.05), gtx.linear_schedule(0.1, 0.01, 4)])

    makers = [
        lambda: gtx.clip_by_global_norm(1.0, norm_type=rng.choice([1, 2, 3.5, math.inf])),
        lambda: gtx.clip_by_group_norm({"a": 2.0, "b": rng.choice([None, 0.5])}, labels()),
        lambda: gtx.add_proximal_term(rate()),
        lambda: gtx.add_decayed_weights(rate(), mask()),
        lambda: gtx.scale_by_adam(eps=0.1, amsgrad=rng.random() < 0.5),
        lambda: gtx.trace(0.9, nesterov=rng.random() < 0.5),
        lambda: gtx.masked(rng.choice(makers)(), mask()),
        lambda: gtx.freeze({path: rng.random() < 0.2 for path in paths}),
        lambda: gtx.transform(average_init, average_update),
        Centre,
        Trust,
    ]
    endings = [
        lambda: gtx.scale_by_lr(rate()),
        lambda: gtx.scale_by_lr({"a": rate(), "b": rate()}, labels()),
        lambda: gtx.partition({k: random_chain(rng, paths, depth + 1) for k in "ab"}, labels()),
        lambda: gtx.accumulate(random_chain(rng, paths, depth + 1), rng.choice([1, 2, 3])),
        lambda: gtx.skip_nonfinite(random_chain(rng, paths, depth + 1)),
    ]
    stages = [rng.choice(makers)() for _ in range(rng.randint(0, 3 - depth))]
    return gtx.chain(*stages, rng.choice(endings[: 5 if depth < 2 else 2])())


def check(seed, fused, monkeypatch):
    rng = random.Random(seed)
    # Small limits, so that small leaves reach every kind of piece.
    monkeypatch.setattr(foreach, "CPU_BATCH", rng.choice([64, 200, 5000]))
    monkeypatch.setattr(chunks, "CHUNK", rng.choice([128, 512, 1 << 17]))
    dtypes = rng.sample([torch.float64, torch.float32, torch.bfloat16, torch.float16], 2)
    dtypes = [torch.float64] if seed % 2 else dtypes
    start = {
        f"p{n}": torch.randn(rng.choice(SHAPES)).to(rng.choice(dtypes))
        for n in range(rng.randint(1, 6))
    }
    tx = random_chain(rng, list(start))
    if rng.random() < 0.3:
        tx = gtx.skip_nonfinite(tx)
    reference = Pure(tx, start)
    params = {path: laid_out(rng, p.clone()) for path, p in start.items()}
    run = rng.choice([InPlace, Adapter])(tx, params, fused, copy=False)
    memory = [(p.data_ptr(), p.stride()) for p in run.params.values()]
    exact = dtypes == [torch.float64]
    for _ in range(6):
        grads = {k: laid_out(rng, torch.randn_like(p)) for k, p in start.items()}
        for path, g in grads.items():
            luck = rng.random()
            if luck < 0.2:
                grads[path] = None
            elif luck < 0.3:
                grads[path] = g.new_full((), 0.5).expand(g.shape)
            elif luck < 0.35 and isinstance(tx, gtx.skip_nonfinite):
                g.fill_(math.nan)
        before = cloned(grads)
        actual, expected = run.step(grads), reference.step(grads)
        identical(grads, before)
        for path, p in expected.items():
            tol = 1e-10 if exact else max(2e-5, torch.finfo(p.dtype).eps)
            torch.testing.assert_close(actual[path].detach(), p, rtol=tol, atol=tol)
        # One rounding of a 16-bit parameter may go either way; it must not add up.
        reference.params = cloned(dict(actual))
        tol = 1e-10 if exact else 1e-4
        # A skipped step's norm may be NaN. No other entry of the state may.
        torch.testing.assert_close(
            run.metrics(), reference.metrics(), rtol=tol, atol=tol, equal_nan=True
        )
        if isinstance(run, InPlace):
            own, expected = without_norms(run.state), without_norms(reference.state)
            torch.testing.assert_close(own, expected, rtol=tol, atol=tol)
    assert memory == [(p.data_ptr(), p.stride()) for p in run.params.values()]


@pytest.mark.parametrize("seed", [case(s, id=str(s), usual=s < 30) for s in range(300)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_program_follows_the_direct_way(seed, fused, monkeypatch):
    check(seed, fused, monkeypatch)


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", [case(s, id=str(s), usual=s < 10) for s in range(200)])
def test_so_do_its_derivatives(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK", rng.choice([128, 512, 1 << 17]))
    dtypes = [torch.float32, torch.float32, torch.float64]
    start = {
        f"p{n}": laid_out(rng, torch.randn(rng.choice(SHAPES), dtype=rng.choice(dtypes)))
        for n in range(rng.randint(1, 4))
    }
    tx = random_chain(rng, list(start))

    def loss(params, scale):
        state = tx.init(params)
        for _ in range(3):
            grads = {path: (p * scale).sin() + p for path, p in params.items()}
            updates, state = tx.update(grads, state, params)
            params = gtx.apply_updates(params, updates)
        return sum([p.cos().sum() for p in params.values()])

    def slopes():
        mapped = grad(lambda p: vmap(loss, (None, 0))(p, torch.tensor([0.5, 1.0])).sum())
        return grad(loss)(start, 0.5), mapped(start)

    with gtx.interpreting():
        expected = slopes()
    torch.testing.assert_close(slopes(), expected, rtol=1e-4, atol=1e-4)
